"""Hands each part of an executor's Step to the request that it concerns."""

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError


class Receiver:
    """One id's listener. Each kind of work overrides what it can hear. No method may raise."""

    def started(self, cached_tokens: int, queue_seconds: float) -> None:
        """Comes before a sequence's first token on this executor."""

    def token(self, token_id: int, scores: executor_pb2.TokenScores | None, now: float) -> None:
        """A sequence has grown."""

    def finished(self, reason: inference_pb2.FinishReason) -> None:
        """A sequence has ended."""

    def answered(self, answer: executor_pb2.Answer) -> None:
        """A scoring or an embedding has ended."""

    def responded(self, answer: executor_pb2.SessionResponse) -> None:
        """A session has answered one request."""

    def failed(self, error: RequestError) -> None:
        """The work has ended, and the executor says why."""

    def lost(self, crashed: bool) -> None:
        """The link has ended. `crashed` is false if the executor had said that it was stopping."""


def deliver(step: executor_pb2.Step, receivers: dict[int, Receiver], now: float) -> None:
    """Forgets the ids that end. An unknown id was aborted while its results were on their way."""
    find = receivers.get
    for number, cached, seconds in zip(step.started_ids, step.cached_tokens, step.queue_seconds, strict=True):
        if receiver := find(number):
            receiver.started(cached, seconds)
    scores = {entry.entry: entry for entry in step.scores}
    for entry, (number, token_id) in enumerate(zip(step.sequence_ids, step.token_ids, strict=True)):
        if receiver := find(number):
            receiver.token(token_id, scores.get(entry), now)
    for number, reason in zip(step.finished_ids, step.finish_reasons, strict=True):
        if receiver := receivers.pop(number, None):
            receiver.finished(reason)
    for number, failure in zip(step.failed_ids, step.failures, strict=True):
        if receiver := receivers.pop(number, None):
            receiver.failed(RequestError.from_failure(failure))
    for answer in step.answers:
        if receiver := receivers.pop(answer.id, None):
            if answer.HasField("failure"):
                receiver.failed(RequestError.from_failure(answer.failure))
            else:
                receiver.answered(answer)
    for response in step.session_responses:
        if receiver := find(response.session_id):
            receiver.responded(response)
    for end in step.session_ends:
        if receiver := receivers.pop(end.session_id, None):
            receiver.failed(RequestError.from_failure(end.failure))

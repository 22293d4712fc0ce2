"""The executor's end of one frontend's stream, and the only writer of its results."""

import queue
from collections import deque
from collections.abc import Iterator
from functools import cached_property

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_executor.constraints.grammars import Grammars, grammars_for
from tokenloom_executor.jobs.embedding import EmbedWork
from tokenloom_executor.jobs.generation import GenerationJob
from tokenloom_executor.jobs.results import Ending, Results
from tokenloom_executor.jobs.scoring import ScoreWork
from tokenloom_executor.scheduling.sampling import TokenRange
from tokenloom_executor.sessions.session import ServedSession

# A session's response above this ends its message, which many of them together could make too large.
_LARGE_BYTES = 1 << 16
# A frontend reads a message without a pause, in which its streams wait.
_MOST_JOINED_TOKENS = 1024


class FrontendLink:
    """The outbox can't grow without bound: sequences pause without credit, and the rest is asked for."""

    def __init__(self, hello: executor_pb2.Hello) -> None:
        self.hello = hello
        self.token_range = TokenRange(hello.token_count, hello.missing_token_ids)
        # All that the frontend has started and not yet heard the end of, by id.
        self.work: dict[int, GenerationJob | ScoreWork | EmbedWork | ServedSession] = {}
        self.results = Results()
        # Those that have come ahead of their work.
        self.pixels: deque[bytes] = deque()
        self._outbox: queue.SimpleQueue[executor_pb2.LinkResponse | None] = queue.SimpleQueue()

    @cached_property
    def grammars(self) -> Grammars:
        return grammars_for(self.hello)

    def flush(self) -> None:
        """Sends the results since the last call, as one message unless sessions' responses are large."""
        results = self.results
        if not (results.token_ids or results.ended or results.session_responses):
            return
        response = executor_pb2.LinkResponse()
        for answer in results.session_responses:
            response.step.session_responses.add(**answer._asdict())
            if answer.response.ByteSize() > _LARGE_BYTES:
                self.send(response)
                response = executor_pb2.LinkResponse()
        step = response.step
        step.SetInParent()
        step.sequence_ids.extend(results.sequence_ids)
        step.token_ids.extend(results.token_ids)
        for sequence_id, cached_tokens in results.started.items():
            step.started_ids.append(sequence_id)
            step.cached_tokens.append(cached_tokens)
            step.queue_seconds.append(_queue_seconds(self.work.get(sequence_id)))
        for entry, logprobs in results.logprobs.items():
            step.scores.add(entry=entry, **logprobs._asdict())
        for work_id, ending in results.ended.items():
            _write_ending(step, work_id, self.work.pop(work_id, None), ending)
        results.clear()
        self.send(response)

    def send(self, response: executor_pb2.LinkResponse) -> None:
        self._outbox.put(response)

    def hang_up(self, error: RequestError | None = None) -> None:
        """Ends the stream after what is already queued, failing all open work if there is an error.

        Any thread may call it, even while the engine's is stuck.
        """
        if error is not None:
            response = executor_pb2.LinkResponse(step={})
            for work_id, work in list(self.work.items()):
                _write_ending(response.step, work_id, work, error)
            self.send(response)
        self._outbox.put(None)

    def responses(self) -> Iterator[executor_pb2.LinkResponse]:
        """Steps that wait for a busy frontend are joined, since one message costs it less than two."""
        response = self._outbox.get()
        while response is not None:
            if self._outbox.empty():
                yield response
                response = self._outbox.get()
            elif not _join(response, later := self._outbox.get()):
                yield response
                response = later


def _join(response: executor_pb2.LinkResponse, later: executor_pb2.LinkResponse | None) -> bool:
    count = len(response.step.token_ids)
    if later is None or not later.step.token_ids or not 0 < count < _MOST_JOINED_TOKENS:
        return False
    for scores in later.step.scores:
        scores.entry += count
    response.step.MergeFrom(later.step)
    return True


def _queue_seconds(work: object) -> float:
    return work.request.queue_seconds if isinstance(work, GenerationJob | ScoreWork | EmbedWork) else 0.0


def _write_ending(step: executor_pb2.Step, work_id: int, work: object, ending: Ending) -> None:
    if isinstance(ending, inference_pb2.ScoreResponse):
        step.answers.add(id=work_id, score=ending, queue_seconds=_queue_seconds(work))
    elif isinstance(ending, inference_pb2.EmbedResponse):
        step.answers.add(id=work_id, embed=ending, queue_seconds=_queue_seconds(work))
    elif not isinstance(ending, RequestError):
        step.finished_ids.append(work_id)
        step.finish_reasons.append(ending)
    elif isinstance(work, GenerationJob):
        step.failed_ids.append(work_id)
        step.failures.append(ending.to_failure())
    elif isinstance(work, ServedSession):
        step.session_ends.add(session_id=work_id, failure=ending.to_failure())
    else:
        step.answers.add(id=work_id, failure=ending.to_failure())

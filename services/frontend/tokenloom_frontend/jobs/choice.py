"""One choice of a generation: its tokens, and what of them the caller has yet to get."""

from typing import TYPE_CHECKING

import structlog

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom.v1 import inference_pb2
from tokenloom_frontend.executors.link import Link
from tokenloom_frontend.executors.receiver import Receiver
from tokenloom_frontend.text.interface import Assembler

if TYPE_CHECKING:
    from tokenloom_frontend.jobs.generation import Generation

log = structlog.get_logger()


class Choice(Receiver):
    def __init__(self, generation: "Generation", index: int, assembler: Assembler, window: int) -> None:
        """The executor may run `window` tokens ahead of what the caller has taken."""
        self.index = index
        self.output: list[int] = []
        self.finish_reason = inference_pb2.FINISH_REASON_UNSPECIFIED
        # Whether `take` has anything to write.
        self.has_news = False
        self._generation = generation
        self._assembler = assembler
        self._gaps = generation.call.metrics.token_gap_seconds
        self._last_token_at = 0.0
        self._logprobs: list[inference_pb2.TokenLogprob] = []
        self._taken = 0
        self._window = self._credit = window
        self._link: Link | None = None
        self._id = 0

    def attach(self, link: Link) -> executor_pb2.Sequence:
        self._link, self._id = link, link.attach(self)
        return executor_pb2.Sequence(id=self._id, choice=self.index, output=self.output, credit=self._credit)

    def started(self, cached_tokens: int) -> None:
        if not self.output:
            self._generation.note_start(cached_tokens)

    def token(self, token_id: int, scores: executor_pb2.TokenScores | None, now: float) -> None:
        generation = self._generation
        if self.output:
            self._gaps.observe(now - self._last_token_at)
        self._last_token_at = now
        self.output.append(token_id)
        if not self.has_news:
            self.has_news = True
            generation.note_news()
        try:
            if scores is not None:
                self._logprobs.append(self._describe(token_id, scores))
            stopped = token_id not in generation.ending_ids and self._assembler.push(token_id)
        except Exception:
            # The link carries everyone's tokens, so a fault in one request's text must end here.
            log.exception("a token could not be assembled", request_id=generation.call.request_id)
            self.failed(RequestError("FRONTEND_FAILED", "the frontend failed to assemble the output"))
            return
        if stopped and self._link is not None:
            self._link.abort(self._id)
            self.finished(inference_pb2.FINISH_REASON_STOP)

    def finished(self, reason: inference_pb2.FinishReason) -> None:
        self.finish_reason, self.has_news = reason, True
        self._generation.note_finish()

    def failed(self, error: RequestError) -> None:
        self._generation.failed(error)

    def lost(self, crashed: bool) -> None:
        self._generation.lost(crashed)

    def take(self, delta: inference_pb2.Choice) -> None:
        """Writes all that is new since the last call."""
        delta.index = self.index
        delta.token_ids.extend(self.output[self._taken :])
        self._taken, self.has_news = len(self.output), False
        if self._logprobs:
            delta.logprobs.extend(self._logprobs)
            self._logprobs.clear()
        if self.finish_reason:
            self._assembler.finish(delta, self.finish_reason)
            return
        self._assembler.take(delta)
        if self._credit - self._taken <= self._window // 2:
            self._credit = self._taken + self._window
            if self._link is not None and self._id in self._link.receivers:
                self._link.send(executor_pb2.LinkRequest(credit_ids=[self._id], credits=[self._credit]))

    def _describe(self, token_id: int, scores: executor_pb2.TokenScores) -> inference_pb2.TokenLogprob:
        piece = self._generation.model.piece
        entry = inference_pb2.TokenLogprob(token_id=token_id, piece=piece(token_id), logprob=scores.logprob)
        for top_id, logprob in zip(scores.top_ids, scores.top_logprobs, strict=True):
            entry.top.add(token_id=top_id, piece=piece(top_id), logprob=logprob)
        return entry

"""One Generate or GenerateStream call, from its submission to its last delta."""

import asyncio
import time

import structlog
from google.rpc import code_pb2

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.core.jobs.job import ResumableJob
from tokenloom_frontend.core.jobs.pacer import Pacer
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.executors.receiver import Receiver
from tokenloom_frontend.text.output.assembler import Assembler

# How far a stream's choice may run ahead of its reader.
WINDOW_TOKENS = 256
_NO_WINDOW = 2**32 - 1

Response = inference_pb2.GenerateResponse | inference_pb2.GenerateStreamResponse
log = structlog.get_logger()


class GenerateJob(ResumableJob):
    def __init__(
        self,
        model: ServedModel,
        call: Call,
        work: executor_pb2.Generation,
        assemblers: list[Assembler],
        pacer: Pacer | None,
    ) -> None:
        """`work` has no sequences yet. Without a pacer, the caller wants nothing before the end."""
        super().__init__(model, call, work.cache_scope, work.prompt)
        self.ending_ids = frozenset(work.ending_ids)
        self.error: RequestError | None = None
        self._work = work
        self._pacer = pacer
        window = WINDOW_TOKENS if pacer else _NO_WINDOW
        self._choices = [_ChoiceStream(self, index, each, window) for index, each in enumerate(assemblers)]
        self._open = len(assemblers)
        self._cached_tokens: int | None = None
        self._ready = asyncio.Event()
        self._wake_asked = False
        self._header_sent = False

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.call.usage = self._usage()
        # They refer back to this, and a prompt shouldn't have to wait for the cycle collector.
        self._choices.clear()

    async def next(self, response: Response) -> bool:
        """Waits for output, and writes all that there is. True if it is the last."""
        await self._ready.wait()
        self._ready.clear()
        self._wake_asked = False
        if self.error is not None and self._was_refused(self.error):
            raise self.error
        if not self._header_sent:
            self._header_sent = True
            response.request_id, response.model = self.call.request_id, self.model.name
            response.seed = self._work.sampling.seed
        for choice in self._choices:
            if choice.has_delta:
                choice.take(response.choices.add())
        if not self._open:
            response.usage.CopyFrom(self._usage())
        return not self._open

    def note_start(self, cached_tokens: int) -> None:
        if self._cached_tokens is None:
            self.call.metrics.first_token_seconds.observe(time.monotonic() - self.call.started)
            self._cached_tokens = cached_tokens
        # The least is the true figure: the other choices hit what the first one computed.
        self._cached_tokens = min(self._cached_tokens, cached_tokens)

    def note_delta(self) -> None:
        if self._pacer is not None and not self._wake_asked:
            self._wake_asked = True
            self._pacer.wake(self._ready)

    def note_finish(self) -> None:
        self._open -= 1
        if self._open:
            self.note_delta()
        else:
            self._ready.set()

    def _length(self) -> int:
        longest = max(len(choice.output) for choice in self._choices if not choice.finish_reason)
        return len(self._work.prompt) + longest + 1

    def _submit(self, peer: Peer) -> tuple[ExecutorLink, list[int]]:
        request = executor_pb2.LinkRequest(generations=[self._work])
        sequences = request.generations[0].sequences
        sequences.extend(choice.attach(peer.tokens) for choice in self._choices if not choice.finish_reason)
        peer.tokens.send(request)
        return peer.tokens, [sequence.id for sequence in sequences]

    def _end(self, error: RequestError) -> None:
        for choice in self._choices:
            if not choice.finish_reason:
                self.error = error
                choice.finished(inference_pb2.FINISH_REASON_ERROR)

    def _was_refused(self, error: RequestError) -> bool:
        """Some faults of a request are found only by the executor. They leave no partial output either."""
        by_server = error.code in (code_pb2.INTERNAL, code_pb2.UNAVAILABLE)
        return not by_server and not any(choice.output for choice in self._choices)

    def _usage(self) -> inference_pb2.Usage:
        return inference_pb2.Usage(
            prompt_tokens=len(self._work.prompt),
            completion_tokens=sum(len(choice.output) for choice in self._choices),
            cached_tokens=self._cached_tokens,
        )


class _ChoiceStream(Receiver):
    """One choice's tokens, and how many of them the caller has taken."""

    def __init__(self, generation: GenerateJob, index: int, assembler: Assembler, window: int) -> None:
        """The executor may run `window` tokens ahead of what the caller has taken."""
        self.index = index
        self.output: list[int] = []
        self.finish_reason = inference_pb2.FINISH_REASON_UNSPECIFIED
        # Whether `take` has anything to write.
        self.has_delta = False
        self._generation = generation
        self._assembler = assembler
        self._gaps = generation.call.metrics.token_gap_seconds
        self._last_token_at = 0.0
        self._logprobs: list[inference_pb2.TokenLogprob] = []
        self._taken = 0
        self._window = self._credit = window
        self._link: ExecutorLink | None = None
        self._id = 0

    def attach(self, link: ExecutorLink) -> executor_pb2.Sequence:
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
        if not self.has_delta:
            self.has_delta = True
            generation.note_delta()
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
        self.finish_reason, self.has_delta = reason, True
        self._generation.note_finish()

    def failed(self, error: RequestError) -> None:
        self._generation.failed(error)

    def lost(self, crashed: bool) -> None:
        self._generation.lost(crashed)

    def take(self, delta: inference_pb2.Choice) -> None:
        """Writes all that is new since the last call."""
        delta.index = self.index
        delta.token_ids.extend(self.output[self._taken :])
        self._taken, self.has_delta = len(self.output), False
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

"""One Generate or GenerateStream call, from its submission to its last delta."""

import asyncio
import time
from array import array
from collections.abc import Sequence

import structlog
from google.rpc import code_pb2

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.failures import RequestError
from tokenloom_frontend.core.budget import LOGPROB_BYTES, TOKEN_BYTES
from tokenloom_frontend.core.call import Call
from tokenloom_frontend.core.catalog import ServedModel
from tokenloom_frontend.core.images import routing_ids
from tokenloom_frontend.core.jobs.job import ResumableJob
from tokenloom_frontend.core.jobs.pacer import Pacer
from tokenloom_frontend.core.workers import Workers
from tokenloom_frontend.executors.link import ExecutorLink
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.executors.receiver import Receiver
from tokenloom_frontend.text.output.assembler import Assembler

# How far a stream's choice may run ahead of its reader, if its stream's unread output stays within the bytes.
WINDOW_TOKENS = 256
_WINDOW_BYTES = 4 << 20
_NO_WINDOW = 2**32 - 1
# A choice is charged to its tenant's quota and to the byte budget in runs of this many tokens.
_CHARGE_TOKENS = 16
_ID_BYTES = 4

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
        workers: Workers,
        pixels: Sequence[bytes] = (),
    ) -> None:
        """`work` has no sequences yet. Without a pacer, the caller wants nothing before the end."""
        super().__init__(model, call, work.cache_scope, routing_ids(work))
        self.ending_ids = frozenset(work.ending_ids)
        self.error: RequestError | None = None
        self._work, self._pixels = work, pixels
        self._pacer = pacer
        self._workers = workers
        self._logprob_bytes = (work.logprobs + 1) * LOGPROB_BYTES * work.HasField("logprobs")
        token_bytes = TOKEN_BYTES + self._logprob_bytes
        # Of a token that has been written, a stream keeps only the id.
        self._kept_bytes = _ID_BYTES if pacer else token_bytes
        window, ahead = _NO_WINDOW, _CHARGE_TOKENS
        if pacer:
            # Windows narrow as the budget fills, so that it goes round.
            room = min(_WINDOW_BYTES, call.holding.room / 16) / (token_bytes * len(assemblers))
            window = ahead = max(2, min(int(room), WINDOW_TOKENS))
        call.holding.grow(min(ahead, work.max_tokens or ahead) * token_bytes * len(assemblers))
        self._choices = [_ChoiceStream(self, index, each, window) for index, each in enumerate(assemblers)]
        self._open = len(assemblers)
        self._cached_tokens: int | None = None
        self._ready = asyncio.Event()
        self._wake_asked = False
        self._header_sent = False

    def __exit__(self, *_: object) -> None:
        super().__exit__()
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
            response.seed, response.fingerprint = self._work.sampling.seed, self.call.facts.fingerprint
        scored = []
        for choice in self._choices:
            if choice.has_delta:
                choice.take(delta := response.choices.add())
                if choice.scores:
                    scored.append((delta, choice.scores))
                    choice.scores = []
        if last := not self._open:
            response.usage.CopyFrom(self._usage())
        if scored:
            size = sum(len(scores) for _, scores in scored) * self._logprob_bytes
            await self._workers.build(size, lambda: _add_logprobs(scored, self.model))
        return last

    def note_start(self, cached_tokens: int, queue_seconds: float) -> None:
        if self._cached_tokens is None:
            self.bound, facts = True, self.call.facts
            facts.queue_seconds, facts.first_token_seconds = (
                queue_seconds,
                time.monotonic() - self.call.started,
            )
            self.call.metrics.first_token_seconds.observe(facts.first_token_seconds)
            self._cached_tokens = cached_tokens
        # The least is the true figure: the other choices hit what the first one computed.
        self._cached_tokens = min(self._cached_tokens, cached_tokens)

    def note_growth(self) -> None:
        self._prepay(_CHARGE_TOKENS)
        try:
            self.call.holding.grow(_CHARGE_TOKENS * self._kept_bytes)
        except RequestError as error:
            self._fail(error)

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
        peer.tokens.send(request, self._pixels)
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
        if self.error is not None and not self.bound:
            return inference_pb2.Usage()
        return inference_pb2.Usage(
            prompt_tokens=len(self._work.prompt),
            completion_tokens=sum(len(choice.output) for choice in self._choices),
            cached_tokens=self._cached_tokens,
            reasoning_tokens=sum(choice.assembler.reasoning_tokens for choice in self._choices),
        )


class _ChoiceStream(Receiver):
    """One choice's tokens, and how many of them the caller has taken."""

    def __init__(self, generation: GenerateJob, index: int, assembler: Assembler, window: int) -> None:
        """The executor may run `window` tokens ahead of what the caller has taken."""
        self.index = index
        self.output = array("I")
        self.finish_reason = inference_pb2.FINISH_REASON_UNSPECIFIED
        # Whether `take` has anything to write.
        self.has_delta = False
        self._generation = generation
        self.assembler = assembler
        self._gaps = generation.call.metrics.token_gap_seconds
        self._last_token_at = 0.0
        # For each token not yet taken, its TokenScores. Serialized, they are small and keep no step alive.
        self.scores: list[bytes] = []
        self._taken = 0
        self._window = self._credit = window
        self._link: ExecutorLink | None = None
        self._id = 0

    def attach(self, link: ExecutorLink) -> executor_pb2.Sequence:
        self._link, self._id = link, link.attach(self)
        return executor_pb2.Sequence(id=self._id, choice=self.index, output=self.output, credit=self._credit)

    def started(self, cached_tokens: int, queue_seconds: float) -> None:
        if not self.output:
            self._generation.note_start(cached_tokens, queue_seconds)

    def token(self, token_id: int, scores: executor_pb2.TokenScores | None, now: float) -> None:
        generation = self._generation
        if self.output:
            self._gaps.observe(now - self._last_token_at)
        self._last_token_at = now
        self.output.append(token_id)
        if not self.has_delta:
            self.has_delta = True
            generation.note_delta()
        if scores is not None:
            self.scores.append(scores.SerializeToString())
        try:
            stopped = token_id not in generation.ending_ids and self.assembler.push(token_id)
        except Exception:
            # The link carries everyone's tokens, so a fault in one request's text must end here.
            log.exception("a token could not be assembled", request_id=generation.call.request_id)
            self.failed(RequestError("FRONTEND_FAILED", "the frontend failed to assemble the output"))
            return
        if stopped and self._link is not None:
            self._link.abort(self._id)
            self.finished(inference_pb2.FINISH_REASON_STOP)
        elif not len(self.output) % _CHARGE_TOKENS:
            generation.note_growth()

    def finished(self, reason: inference_pb2.FinishReason) -> None:
        self.finish_reason, self.has_delta = reason, True
        self._generation.note_finish()

    def failed(self, error: RequestError) -> None:
        self._generation.failed(error)

    def lost(self, crashed: bool) -> None:
        self._generation.lost(crashed)

    def take(self, delta: inference_pb2.Choice) -> None:
        """Writes all that is new since the last call, but for log-probabilities."""
        delta.index = self.index
        delta.token_ids.extend(self.output[self._taken :].tolist())
        self._taken, self.has_delta = len(self.output), False
        if self.finish_reason:
            self.assembler.finish(delta, self.finish_reason)
            self._generation.call.facts.finish_reasons[self.index] = delta.finish_reason
            return
        self.assembler.take(delta)
        if self._credit - self._taken <= self._window // 2:
            self._credit = self._taken + self._window
            if self._link is not None and self._id in self._link.receivers:
                self._link.send(executor_pb2.LinkRequest(credit_ids=[self._id], credits=[self._credit]))


def _add_logprobs(scored: list[tuple[inference_pb2.Choice, list[bytes]]], model: ServedModel) -> None:
    piece = model.piece
    for delta, serialized in scored:
        all_scores = map(executor_pb2.TokenScores.FromString, serialized)
        for token_id, scores in zip(delta.token_ids, all_scores, strict=True):
            add = delta.logprobs.add(token_id=token_id, piece=piece(token_id), logprob=scores.logprob).top.add
            for top_id, logprob in zip(scores.top_ids, scores.top_logprobs, strict=True):
                add(token_id=top_id, piece=piece(top_id), logprob=logprob)

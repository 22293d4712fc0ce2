"""One Generate or GenerateStream call, from its submission to its last delta."""

import asyncio
import time

from grpc import StatusCode

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError
from tokenloom.v1 import inference_pb2
from tokenloom_frontend.catalog import ServedModel
from tokenloom_frontend.executors.link import Link
from tokenloom_frontend.executors.peer import Peer
from tokenloom_frontend.jobs.choice import Choice
from tokenloom_frontend.jobs.job import Job
from tokenloom_frontend.jobs.pacer import Pacer
from tokenloom_frontend.rpc.call import Call
from tokenloom_frontend.text.interface import Assembler

# How far a stream's choice may run ahead of its reader.
WINDOW_TOKENS = 256
_NO_WINDOW = 2**32 - 1

Response = inference_pb2.GenerateResponse | inference_pb2.GenerateStreamResponse


class Generation(Job):
    def __init__(
        self,
        model: ServedModel,
        call: Call,
        work: executor_pb2.Generation,
        assemblers: list[Assembler],
        pacer: Pacer | None,
    ) -> None:
        """`work` has no sequences yet. Without a pacer, the caller wants no news before the end."""
        super().__init__(model, call, work.cache_scope, work.prompt)
        self.ending_ids = frozenset(work.ending_ids)
        self.error: RequestError | None = None
        self._work = work
        self._pacer = pacer
        window = WINDOW_TOKENS if pacer else _NO_WINDOW
        self._choices = [Choice(self, index, assembler, window) for index, assembler in enumerate(assemblers)]
        self._open = len(assemblers)
        self._cached_tokens: int | None = None
        self._news = asyncio.Event()
        self._wake_asked = False
        self._introduced = False

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.call.usage = self._usage()
        # They refer back to this, and a prompt shouldn't have to wait for the cycle collector.
        self._choices.clear()

    async def next(self, response: Response) -> bool:
        """Waits for news, and writes all that there are. True if they are the last."""
        await self._news.wait()
        self._news.clear()
        self._wake_asked = False
        if self.error is not None and self._was_refused(self.error):
            raise self.error
        if not self._introduced:
            self._introduced = True
            response.request_id, response.model = self.call.request_id, self.model.name
            response.seed = self._work.sampling.seed
        for choice in self._choices:
            if choice.has_news:
                choice.take(response.choices.add())
        if not self._open:
            response.usage.CopyFrom(self._usage())
        return not self._open

    def note_start(self, cached_tokens: int) -> None:
        if self._cached_tokens is None:
            self.call.metrics.first_token_seconds.observe(time.monotonic() - self.call.started)
            self._cached_tokens = cached_tokens
        # The other choices found the prompt where the first had just left it.
        self._cached_tokens = min(self._cached_tokens, cached_tokens)

    def note_news(self) -> None:
        if self._pacer is not None and not self._wake_asked:
            self._wake_asked = True
            self._pacer.wake(self._news)

    def note_finish(self) -> None:
        self._open -= 1
        if self._open:
            self.note_news()
        else:
            self._news.set()

    def _length(self) -> int:
        longest = max(len(choice.output) for choice in self._choices if not choice.finish_reason)
        return len(self._work.prompt) + longest + 1

    def _submit(self, peer: Peer) -> tuple[Link, list[int]]:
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
        by_server = error.code in (StatusCode.INTERNAL, StatusCode.UNAVAILABLE)
        return not by_server and not any(choice.output for choice in self._choices)

    def _usage(self) -> inference_pb2.Usage:
        return inference_pb2.Usage(
            prompt_tokens=len(self._work.prompt),
            completion_tokens=sum(len(choice.output) for choice in self._choices),
            cached_tokens=self._cached_tokens,
        )

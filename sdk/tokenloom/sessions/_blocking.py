"""Session and Context: the methods of AsyncSession and AsyncContext, which describe them, without `await`."""

import contextlib
from collections.abc import Awaitable, Collection, Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, cast

import grpc

from tokenloom.sessions._context import AsyncContext, SamplingOptions
from tokenloom.sessions._lane import Lane
from tokenloom.sessions._session import AsyncSession
from tokenloom.sessions._stream import Reply
from tokenloom.sessions._transports import BlockingStream
from tokenloom.v1 import common_pb2, inference_pb2, session_pb2

T = TypeVar("T")


def _finish(work: Awaitable[T]) -> T:
    try:
        next(work.__await__())
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking stream never suspends")


class Context:
    """A sequence of tokens whose KV lives on the server. One thread at a time may use it.

    A call that doesn't wait reports its failure through the next one that does.
    """

    def __init__(self, lane: Lane, adapter: common_pb2.Adapter | None) -> None:
        self._inner = AsyncContext(lane, adapter)

    @classmethod
    def _around(cls, inner: AsyncContext) -> Self:
        context = cls.__new__(cls)
        context._inner = inner
        return context

    @property
    def tokens(self) -> list[int]:
        return self._inner.tokens

    @property
    def draws(self) -> int:
        """The next draw's index."""
        return self._inner.draws

    @draws.setter
    def draws(self, index: int) -> None:
        self._inner.draws = index

    def __len__(self) -> int:
        return len(self._inner)

    def fill(self, tokens: Iterable[int]) -> None:
        """Appends tokens, without waiting."""
        _finish(self._inner.fill(tokens))

    def step(self, **sampling: Unpack[SamplingOptions]) -> session_pb2.SampledToken:
        """Samples the next token, and appends it."""
        return _finish(self._inner.step(**sampling))

    def generate(
        self, max_tokens: int, stop_ids: Collection[int] = (), **sampling: Unpack[SamplingOptions]
    ) -> Generator[session_pb2.SampledToken, None, None]:
        """Steps with no round trip between tokens, up to and including the first of `stop_ids`."""
        samples = self._inner.generate(max_tokens, stop_ids, **sampling)
        try:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield _finish(anext(samples))
        finally:
            _finish(samples.aclose())

    def distribution(
        self, top_k: int = 32, *, temperature: float = 1.0, token_ids: Iterable[int] = ()
    ) -> dict[int, float]:
        """The log-probabilities of the best next tokens, best first, and of `token_ids`."""
        return _finish(self._inner.distribution(top_k, temperature=temperature, token_ids=token_ids))

    def ask(self, *outputs: Mapping[str, Any]) -> Reply:
        """Sends a pass for these Outputs of the last token. To share a step, ask all, then `wait`."""
        return _finish(self._inner.ask(*outputs))

    def forward(
        self,
        tokens: Sequence[int],
        outputs: Iterable[Mapping[str, Any]] = (),
        *,
        positions: Iterable[int] = (),
        mask: Iterable[Iterable[int]] = (),
    ) -> Sequence[session_pb2.OutputResult]:
        """Appends tokens and runs them as the rows of one pass. If it fails, they aren't appended."""
        return _finish(self._inner.forward(tokens, outputs, positions=positions, mask=mask))

    def wait(self, reply: Reply) -> Sequence[session_pb2.OutputResult]:
        return _finish(self._inner.wait(reply))

    def roll_back(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        _finish(self._inner.roll_back(count))

    def keep(self, start: int, slots: Iterable[int], *, position_shift: int = 0) -> None:
        """Of the tokens from `start` on, keeps only those at `slots`, with the KV that they have."""
        _finish(self._inner.keep(start, slots, position_shift=position_shift))

    def fork(self) -> "Context":
        """A second context with the same tokens, which shares their pages until either side writes."""
        return self._around(_finish(self._inner.fork()))

    def export(self, name: str, ttl_seconds: int = 0) -> session_pb2.Snapshot:
        """Publishes the KV as a snapshot, for `Session.context(snapshot=name)` in the tenant's sessions."""
        return _finish(self._inner.export(name, ttl_seconds))

    def close(self) -> None:
        """Frees its pages."""
        _finish(self._inner.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Session:
    """Threads may share it. When it closes, the server frees all that it holds but snapshots."""

    def __init__(
        self,
        channel: grpc.Channel,
        call_arguments: Mapping[str, Any],
        models: Sequence[inference_pb2.Model],
        model: str,
        near_snapshot: str,
    ) -> None:
        stream = BlockingStream(channel, call_arguments)
        self._inner = _finish(AsyncSession._start(stream, models, model, near_snapshot))
        self.info, self.model = self._inner.info, self._inner.model

    def send(self, *, after: Iterable[Reply] = (), **fields: Any) -> Reply:
        """Sends an OpenRequest with these fields, as messages or dicts, and doesn't wait for it."""
        return _finish(self._inner.send(after=after, **fields))

    def context(
        self,
        tokens: Iterable[int] = (),
        *,
        snapshot: str | None = None,
        adapter: str | common_pb2.Adapter | None = None,
        priority: Literal["low", "normal", "high"] = "normal",
    ) -> Context:
        """A new sequence: what `Context.export` stored as `snapshot`, if anything, and then `tokens`."""
        opening = self._inner.context(tokens, snapshot=snapshot, adapter=adapter, priority=priority)
        return Context._around(_finish(opening))

    def drop_snapshot(self, name: str) -> None:
        _finish(self._inner.drop_snapshot(name))

    def close(self) -> None:
        """Waits for the requests that have been sent."""
        _finish(self._inner.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        _finish(self._inner.__aexit__(*error))

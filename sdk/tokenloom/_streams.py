"""Iterators over a generation's deltas."""

import asyncio
import collections
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple, Self

import grpc

from tokenloom._callbacks import Event
from tokenloom._errors import TokenloomError, client_closed, from_rpc_error, make_error
from tokenloom._results import Delta, Generation, Usage, join_deltas, read_delta, read_usage
from tokenloom.v1 import inference_pb2

Response = inference_pb2.GenerateStreamResponse


class Restart(NamedTuple):
    # Raises the error unless the call is to be tried again.
    pause_after: Callable[[TokenloomError], float]
    # Gives the new call, or None if the client has been closed.
    start: Callable[[], Any]


class _BaseStream:
    """Everything but the waiting, which is all that sync and async differ in."""

    def __init__(self, call: Any, choices: int, restart: Restart) -> None:
        self._call = call
        self._restart = restart
        self._choices = choices
        self._closed = False
        self._first: Response | None = None
        self._usage: Usage | None = None
        self._unread: collections.deque[Event] = collections.deque()
        self._read: dict[int, list[Delta]] = collections.defaultdict(list)

    @property
    def result(self) -> Generation:
        """The deltas read so far, joined. After the last one it equals what `generate` returns."""
        first = self._first or Response()
        started = range(self._choices if self._first else 0)
        return Generation(
            request_id=first.request_id,
            model=first.model,
            seed=first.seed,
            choices=tuple(join_deltas(index, self._read[index]) for index in started),
            usage=None if self._unread else self._usage,
            fingerprint=first.fingerprint,
        )

    def __del__(self) -> None:
        # A loop left by `break` must not keep the model working. The event loop may be gone by now.
        with contextlib.suppress(RuntimeError):
            self._cancel()

    def _cancel(self) -> None:
        self._closed = True
        self._call.cancel()

    def _needs_message(self) -> bool:
        return not self._unread and not self._closed

    def _receive(self, message: Response | None) -> None:
        if message is None:
            self._closed = True
            if self._usage is None:
                problem = "the stream ended without its last message"
                raise make_error(grpc.StatusCode.INTERNAL, problem, partial=self._partial())
            return
        self._first = self._first or message
        deltas = [read_delta(choice) for choice in message.choices]
        if message.HasField("usage"):
            self._usage = read_usage(message.usage)
            deltas = deltas or [Delta()]
        for delta in deltas:
            self._unread.append(Event(delta, finished=self._usage is not None and delta is deltas[-1]))

    def _pause_after(self, error: grpc.RpcError) -> float:
        """Raises unless the call is to be tried again. Once it has given output, it never is."""
        # After `close`, the error is our own cancellation.
        if self._closed:
            return 0
        failure = from_rpc_error(error, self._partial())
        try:
            if any(self._read.values()):
                raise failure
            return self._restart.pause_after(failure)
        except TokenloomError:
            self._closed = True
            raise failure from None

    def _start_again(self) -> None:
        if self._closed:
            return
        if (call := self._restart.start()) is None:
            self._closed = True
            raise client_closed()
        self._call, self._first = call, None
        # Another thread may have closed the stream meanwhile, and cancelled the old call.
        if self._closed:
            call.cancel()

    def _partial(self) -> Generation | None:
        return self.result if self._first else None

    def _take(self) -> Event | None:
        if self._closed:
            return None
        event = self._unread.popleft()
        self._read[event.delta.index].append(event.delta)
        return event


class Stream(_BaseStream):
    """Yields deltas. Closing it, which any thread may do, cancels the request."""

    def __init__(self, call: Any, choices: int, restart: Restart) -> None:
        super().__init__(call, choices, restart)
        self._wake = threading.Event()

    def close(self) -> None:
        self._cancel()
        self._wake.set()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        event = self._next_event()
        if event is None:
            raise StopIteration
        return event.delta

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next_event(self) -> Event | None:
        while self._needs_message():
            try:
                self._receive(next(self._call, None))
            except grpc.RpcError as error:
                self._wake.wait(self._pause_after(error))
                self._start_again()
        return self._take()


class AsyncStream(_BaseStream):
    """Yields deltas. Closing it, or cancelling the task that is waiting on it, cancels the request."""

    def __init__(self, call: Any, choices: int, restart: Restart) -> None:
        super().__init__(call, choices, restart)
        self._messages: AsyncIterator[Response] = aiter(call)
        self._wake = asyncio.Event()

    async def aclose(self) -> None:
        self._cancel()
        self._wake.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        event = await self._next_event()
        if event is None:
            raise StopAsyncIteration
        return event.delta

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _next_event(self) -> Event | None:
        while self._needs_message():
            try:
                await self._read_or_restart()
            except asyncio.CancelledError:
                closed_by_caller = self._closed
                self._cancel()
                if task_is_cancelled():
                    raise
                if not closed_by_caller:
                    raise client_closed(self._partial()) from None
        return self._take()

    async def _read_or_restart(self) -> None:
        try:
            self._receive(await anext(self._messages, None))
        except grpc.RpcError as error:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._pause_after(error)):
                    await self._wake.wait()
            self._start_again()
            self._messages = aiter(self._call)


def task_is_cancelled() -> bool:
    """gRPC raises CancelledError when only its call was cancelled, and that must not end the task."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0

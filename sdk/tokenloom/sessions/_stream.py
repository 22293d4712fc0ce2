"""The session's gRPC stream: numbers requests, handles and queues, and matches responses to requests."""

import asyncio
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any

import grpc

from tokenloom._errors import TokenloomError, from_failure, make_error
from tokenloom._naming import naming
from tokenloom.v1 import inference_pb2, session_pb2

# Contexts number their handles and queues from here, and leave the lower numbers to `Session.send`.
FIRST_NUMBER = 1 << 31


class Reply(Future[session_pb2.OpenResponse]):
    """`result()` waits for the response, and raises TokenloomError if the request or the session failed.

    Under asyncio, await the reply instead.
    """

    def __init__(self, request_id: int) -> None:
        super().__init__()
        self.id = request_id
        # A request that has been sent can't be cancelled.
        self.set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, session_pb2.OpenResponse]:
        return asyncio.wrap_future(self).__await__()


class SessionStream(ABC):
    """Everything but the waiting, which is all that threads and asyncio differ in."""

    # Set once the session has started.
    model: inference_pb2.Model
    # Held by whoever takes handles.
    numbering: AbstractAsyncContextManager[None]

    def __init__(self, outbox: Any) -> None:
        """`outbox` is a queue of requests, which None ends."""
        self.max_in_flight = 1
        self.next_handle = FIRST_NUMBER
        self.idle_queues: list[int] = []
        self._new_queues = itertools.count(FIRST_NUMBER)
        self._outbox = outbox
        self._lock = threading.RLock()
        self._last_id = 0
        self._replies: dict[int, Reply] = {}
        self._ending: TokenloomError | None = None

    async def send(self, after: Iterable[Reply] = (), **fields: Any) -> Reply:
        """Waits only while the server has all the requests that it takes at once."""
        with naming("request"):
            request = session_pb2.OpenRequest(after=[reply.id for reply in after], **fields)
        while (reply := self._try_to_send(request)) is None:
            await self._wait_for_room()
        return reply

    async def new_handles(self, count: int) -> list[int]:
        async with self.numbering:
            return self.take_handles(count)

    def take_handles(self, count: int) -> list[int]:
        self.next_handle += count
        return list(range(self.next_handle - count, self.next_handle))

    def take_queue(self) -> int:
        with self._lock:
            return self.idle_queues.pop() if self.idle_queues else next(self._new_queues)

    @abstractmethod
    async def failure(self, reply: Reply) -> BaseException | None:
        """Waits for the reply."""

    @abstractmethod
    async def close(self, wait: bool) -> None: ...

    @abstractmethod
    async def _wait_for_room(self) -> None: ...

    @abstractmethod
    def _room_made(self) -> None:
        """Called with the lock held."""

    def _has_room(self) -> bool:
        return len(self._replies) < self.max_in_flight

    def _try_to_send(self, request: session_pb2.OpenRequest) -> Reply | None:
        with self._lock:
            if not self._has_room():
                return None
            request.id = self._last_id = self._last_id + 1
            reply = Reply(request.id)
            if self._ending is not None:
                reply.set_exception(self._ending)
            else:
                self._replies[reply.id] = reply
                self._outbox.put_nowait(request)
            return reply

    def _receive(self, response: session_pb2.OpenResponse) -> None:
        with self._lock:
            reply = self._replies.pop(response.id)
            self._room_made()
        if response.HasField("failure"):
            reply.set_exception(from_failure(response.failure, None))
        else:
            reply.set_result(response)

    def _end(self, error: TokenloomError | None) -> None:
        ending = error or make_error(grpc.StatusCode.CANCELLED, "the session is closed")
        self._outbox.put_nowait(None)
        with self._lock:
            self._ending, unanswered, self._replies = ending, self._replies, {}
            self._room_made()
        for reply in unanswered.values():
            reply.set_exception(ending)

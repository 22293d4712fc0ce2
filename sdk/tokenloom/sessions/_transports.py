"""A session's stream on a thread, and on an event loop."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Mapping
from typing import Any

import grpc

from tokenloom._errors import TokenloomError, from_rpc_error, make_error
from tokenloom.sessions._stream import Reply, SessionStream
from tokenloom.v1 import session_pb2, session_pb2_grpc


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class BlockingStream(SessionStream):
    """Its coroutines block the thread and never suspend, so they need no event loop."""

    def __init__(self, channel: grpc.Channel, call_arguments: Mapping[str, Any]) -> None:
        super().__init__(queue.SimpleQueue())
        self.numbering = _ThreadLock()
        self._changed = threading.Condition(self._lock)
        stub = session_pb2_grpc.SessionServiceStub(channel)
        self._call = stub.Open(iter(self._outbox.get, None), **call_arguments)
        self._reader = threading.Thread(target=self._read, name="tokenloom-session", daemon=True)
        self._reader.start()

    async def failure(self, reply: Reply) -> BaseException | None:
        return reply.exception()

    async def close(self, wait: bool) -> None:
        self._outbox.put(None)
        try:
            if wait:
                self._reader.join()
        finally:
            self._call.cancel()

    async def _wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(self._has_room)

    def _room_made(self) -> None:
        self._changed.notify_all()

    def _read(self) -> None:
        ending = None
        try:
            for response in self._call:
                self._receive(response)
        except grpc.RpcError as error:
            ending = from_rpc_error(error)
        finally:
            self._end(ending)


class AsyncioStream(SessionStream):
    def __init__(self, channel: grpc.aio.Channel, call_arguments: Mapping[str, Any]) -> None:
        super().__init__(asyncio.Queue())
        self.numbering = asyncio.Lock()
        self._changed = asyncio.Event()
        self._call = session_pb2_grpc.SessionServiceStub(channel).Open(self._requests(), **call_arguments)
        self._reader = asyncio.create_task(self._read(), name="tokenloom-session")

    async def failure(self, reply: Reply) -> BaseException | None:
        if not reply.done():
            with contextlib.suppress(TokenloomError):
                await reply
        return reply.exception()

    async def close(self, wait: bool) -> None:
        self._outbox.put_nowait(None)
        try:
            if wait:
                await asyncio.wait([self._reader])
        finally:
            self._call.cancel()

    async def _wait_for_room(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _room_made(self) -> None:
        self._changed.set()

    async def _requests(self) -> AsyncIterator[session_pb2.OpenRequest]:
        while (request := await self._outbox.get()) is not None:
            yield request

    async def _read(self) -> None:
        ending = None
        try:
            async for response in self._call:
                self._receive(response)
        except grpc.RpcError as error:
            ending = from_rpc_error(error)
            # When a write fails first, grpc.aio makes up this status in place of the true one.
            if ending.code is grpc.StatusCode.INTERNAL and not ending.reason:
                ending = make_error(grpc.StatusCode.UNAVAILABLE, f"the session was cut off: {ending.message}")
        finally:
            self._end(ending)

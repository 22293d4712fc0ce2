"""A context's queue and pages, and how to get back in step with the server after a failure."""

import contextlib
from collections import deque
from typing import Any, NamedTuple

from tokenloom._errors import TokenloomError
from tokenloom.sessions._stream import Reply, SessionStream
from tokenloom.v1 import common_pb2, session_pb2


class _Sent(NamedTuple):
    reply: Reply
    # What is left if it fails: these pages, and at most this many slots.
    pages: list[int]
    stored: int


def kv_pages(handles: list[int]) -> session_pb2.Resources:
    return session_pb2.Resources(kind=session_pb2.RESOURCE_KIND_KV_PAGE, handles=handles)


class Lane:
    def __init__(self, session: SessionStream, priority: common_pb2.Priority) -> None:
        self.session = session
        self.page_size = session.model.page_size
        # Replaced, never changed, since unanswered requests keep the list that they found.
        self.pages: list[int] = []
        # The slots that will be good if all that has been sent succeeds.
        self.stored = 0
        self._priority = priority
        self._queue: int | None = session.take_queue()
        self._sent: deque[_Sent] = deque()
        self._after: list[Reply] = []

    async def send(self, first_changed: int, **command: Any) -> Reply:
        if self._queue is None:
            raise RuntimeError("the context is closed")
        while self._sent and self._sent[0].reply.done() and not self._sent[0].reply.exception():
            self._sent.popleft()
        # The server forgets old requests, so a fork that has succeeded is no longer named.
        self._after = [reply for reply in self._after if not reply.done() or reply.exception()]
        reply = await self.session.send(
            queue=self._queue, after=self._after, priority=self._priority, **command
        )
        self._after = []
        self._sent.append(_Sent(reply, self.pages, min(first_changed, self.stored)))
        return reply

    async def wait(self, reply: Reply) -> session_pb2.OpenResponse:
        """Raises the failure that halted the queue, which may be that of a request that nobody waited for."""
        if await self.session.failure(reply):
            await self.settle()
        return reply.result()

    async def settle(self) -> None:
        while self._sent:
            if error := await self.session.failure(self._sent[0].reply):
                await self.session.send(queue=self._queue, resume_queue={})
                self.pages = self._sent[0].pages
                self.stored = min(self.stored, *(sent.stored for sent in self._sent))
                self._sent.clear()
                self._after = []
                raise error
            self._sent.popleft()

    async def covering(self, slots: int) -> list[int]:
        """The pages of the first `slots` slots, allocated if need be."""
        count = -(-slots // self.page_size)
        if count > len(self.pages):
            handles = await self.session.new_handles(count - len(self.pages))
            await self.send(self.stored, allocate=kv_pages(handles))
            self.pages = self.pages + handles
        return self.pages[:count]

    async def shrink(self, slots: int) -> None:
        self.stored, count = min(self.stored, slots), -(-slots // self.page_size)
        if count < len(self.pages):
            await self.send(self.stored, free=kv_pages(self.pages[count:]))
            self.pages = self.pages[:count]

    async def fork(self) -> "Lane":
        source = await self.covering(self.stored)
        child = Lane(self.session, self._priority)
        child.pages, child.stored = await self.session.new_handles(len(source)), self.stored
        reply = await self.send(self.stored, fork={"source": kv_pages(source), "handles": child.pages})
        child._sent.append(_Sent(reply, [], 0))
        child._after = [reply]
        return child

    async def restore(self, snapshot: str) -> None:
        # Only the answer says how many handles it takes.
        async with self.session.numbering:
            request = {"name": snapshot, "first_handle": self.session.next_handle}
            reply = await self.send(0, import_snapshot=request)
            try:
                await self.wait(reply)
            finally:
                # The server takes those handles even if our caller has given up.
                if not await self.session.failure(reply):
                    await self._adopt(snapshot, reply.result().snapshot)

    async def _adopt(self, name: str, found: session_pb2.Snapshot) -> None:
        handles = self.session.take_handles(found.count)
        if found.kind != session_pb2.RESOURCE_KIND_KV_PAGE:
            await self.send(0, free={"kind": found.kind, "handles": handles})
            raise ValueError(f"snapshot {name!r} holds embeddings, and not KV pages")
        self.pages, self.stored = handles, (found.count - 1) * self.page_size + found.last_page_len

    async def close(self) -> None:
        if self._queue is None:
            return
        # Which pages there are to free depends on how the last requests fare.
        with contextlib.suppress(TokenloomError):
            await self.settle()
        await self.shrink(0)
        self.session.idle_queues.append(self._queue)
        self._queue = None

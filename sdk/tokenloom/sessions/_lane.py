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

    def send(self, first_changed: int, **command: Any) -> Reply:
        if self._queue is None:
            raise RuntimeError("the context is closed")
        while self._sent and self._sent[0].reply.done() and not self._sent[0].reply.exception():
            self._sent.popleft()
        # The server forgets old requests, so a fork that has succeeded is no longer named.
        self._after = [reply for reply in self._after if not reply.done() or reply.exception()]
        reply = self.session.send(queue=self._queue, after=self._after, priority=self._priority, **command)
        self._after = []
        self._sent.append(_Sent(reply, self.pages, min(first_changed, self.stored)))
        return reply

    def wait(self, reply: Reply) -> session_pb2.OpenResponse:
        """Raises the failure that halted the queue, which may be that of a request that nobody waited for."""
        if reply.exception():
            self.settle()
        return reply.result()

    def settle(self) -> None:
        while self._sent:
            if error := self._sent[0].reply.exception():
                self.pages = self._sent[0].pages
                self.stored = min(self.stored, *(sent.stored for sent in self._sent))
                self._sent.clear()
                self._after = []
                self.session.send(queue=self._queue, resume_queue={})
                raise error
            self._sent.popleft()

    def covering(self, slots: int) -> list[int]:
        """The pages of the first `slots` slots, allocated if need be."""
        count = -(-slots // self.page_size)
        if count > len(self.pages):
            handles = self.session.new_handles(count - len(self.pages))
            self.send(self.stored, allocate=kv_pages(handles))
            self.pages = self.pages + handles
        return self.pages[:count]

    def shrink(self, slots: int) -> None:
        self.stored, count = min(self.stored, slots), -(-slots // self.page_size)
        if count < len(self.pages):
            self.send(self.stored, free=kv_pages(self.pages[count:]))
            self.pages = self.pages[:count]

    def fork(self) -> "Lane":
        source, child = self.covering(self.stored), Lane(self.session, self._priority)
        child.pages, child.stored = self.session.new_handles(len(source)), self.stored
        reply = self.send(self.stored, fork={"source": kv_pages(source), "handles": child.pages})
        child._sent.append(_Sent(reply, [], 0))
        child._after = [reply]
        return child

    def restore(self, snapshot: str) -> None:
        session = self.session
        # Only the answer says how many handles it takes.
        with session.numbering:
            first = session.next_handle
            sent = self.send(0, import_snapshot={"name": snapshot, "first_handle": first})
            found = self.wait(sent).snapshot
            session.next_handle += found.count
        handles = list(range(first, first + found.count))
        if found.kind != session_pb2.RESOURCE_KIND_KV_PAGE:
            self.send(0, free={"kind": found.kind, "handles": handles})
            raise ValueError(f"snapshot {snapshot!r} holds embeddings, and not KV pages")
        self.pages, self.stored = handles, (found.count - 1) * self.page_size + found.last_page_len

    def close(self) -> None:
        if self._queue is None:
            return
        # Which pages there are to free depends on how the last requests fare.
        with contextlib.suppress(TokenloomError):
            self.settle()
        self.shrink(0)
        self.session.idle_queues.append(self._queue)
        self._queue = None

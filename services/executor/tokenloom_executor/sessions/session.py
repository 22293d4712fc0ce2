"""One client's stream."""

import time
from typing import TYPE_CHECKING

import structlog

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.failures import RequestError, bad_field
from tokenloom.internal.field_checks import check_enum
from tokenloom.v1 import common_pb2, session_pb2
from tokenloom_executor.link import Link
from tokenloom_executor.sessions.command import Command
from tokenloom_executor.sessions.history import History
from tokenloom_executor.sessions.queues import Queue
from tokenloom_executor.sessions.transaction import Locked, Table

if TYPE_CHECKING:
    from tokenloom_executor.sessions.registry import Sessions

MAX_QUEUES = 1 << 14
# A response above this ends its message, which many of them together could make too large.
_LARGE_BYTES = 1 << 16
# Checking takes time in step with a request's size. After this much, the engine gets to run a step.
_BYTES_A_TURN = 1 << 16

log = structlog.get_logger()


class Session:
    def __init__(self, registry: "Sessions", link: Link, message: executor_pb2.NewSession) -> None:
        self.registry = registry
        self.scheduler = registry.engine.scheduler
        self.link = link
        self.id, self.name, self.tenant = message.id, message.name, message.tenant
        self.pages, self.embeddings = Table(registry.pages), Table(registry.embeddings)
        self.history = History()
        self.unanswered = 0
        self.last_active = time.monotonic()
        self._queues: dict[int, Queue] = {}
        # Queues with a request to start, the one that has waited longest first.
        self.pending: dict[Queue, None] = {}

    def table(self, kind: session_pb2.ResourceKind, field: str) -> Table:
        if kind == session_pb2.RESOURCE_KIND_KV_PAGE:
            return self.pages
        if kind == session_pb2.RESOURCE_KIND_EMBEDDING:
            return self.embeddings
        raise bad_field(field, f"must be RESOURCE_KIND_KV_PAGE or RESOURCE_KIND_EMBEDDING, not {kind}")

    def receive(self, message: session_pb2.OpenRequest) -> None:
        queue = self._queues.get(message.queue) or Queue(self, message.queue)
        command = Command(queue, message)
        command.named = message.id > self.history.last_id
        try:
            self._check(command)
        except RequestError as error:
            command.refusal = error
        if command.named:
            self.history.open(message.id)
        if len(self._queues) < MAX_QUEUES:
            self._queues[queue.number] = queue
        self.unanswered += 1
        queue.waiting.append(command)
        self.wake(queue)

    def wake(self, queue: Queue) -> None:
        self.pending[queue] = self.registry.pending[self] = None

    def advance(self) -> None:
        """Starts all that can start, or a turn's worth of it."""
        moved, room = True, _BYTES_A_TURN
        while moved:
            # Queues stop running ahead while another waits for a handle, or it might never be free.
            moved, ahead = False, True
            for queue in list(self.pending):
                count = len(queue.waiting)
                try:
                    while queue.waiting and room > 0:
                        size = queue.waiting[0].size
                        if not queue.advance(ahead):
                            break
                        room -= size
                except Locked:
                    ahead = False
                if len(queue.waiting) < count:
                    moved = True
                    del self.pending[queue]
                    if queue.waiting:
                        self.pending[queue] = None
        if room <= 0:
            self.registry.engine.post(lambda: None)

    def respond(self, command: Command, error: RequestError | None) -> None:
        response = command.response
        if error is not None:
            response = session_pb2.OpenResponse(id=response.id, failure=error.to_failure())
        if command.named:
            self.history.close(response.id, error is None)
        self.unanswered -= 1
        self.last_active = time.monotonic()
        self.link.news.session_responses.add(session_id=self.id, response=response)
        if response.ByteSize() > _LARGE_BYTES:
            self.link.flush()

    def end(self, error: RequestError) -> None:
        self.report(self.link.news, error.to_failure())
        self.abort(error.reason)

    def abort(self, reason: str = "") -> None:
        del self.link.work[self.id]
        self.registry.forget(self)
        for queue in self._queues.values():
            queue.take_back()
            while queue.waiting:
                queue.waiting.pop().release()
        for table in (self.pages, self.embeddings):
            while table.cells:
                table.cells.popitem()[1].disown()
        self._queues, self.pending = {}, {}
        log.info("session ended", session=self.name, **({"reason": reason} if reason else {}))

    def report(self, news: executor_pb2.Step, failure: common_pb2.Failure) -> None:
        news.session_ends.add(session_id=self.id, failure=failure)

    def _check(self, command: Command) -> None:
        """What depends on the order of arrival, and the fields that all requests have."""
        message, last_id = command.message, self.history.last_id
        if message.queue not in self._queues and len(self._queues) >= MAX_QUEUES:
            raise bad_field("queue", f"is new, but a session can use at most {MAX_QUEUES} queues")
        if not command.named:
            raise bad_field("id", f"must be greater than that of the request before, {last_id}")
        kind = message.WhichOneof("command")
        if kind is None:
            raise bad_field("command", "must be set, to one that this server knows")
        if kind == "start" and last_id >= 0:
            raise bad_field("start", "can only be a session's first request")
        if message.priority:
            check_enum(message.priority, common_pb2.Priority, "priority")
        self.history.check_known(message.after)

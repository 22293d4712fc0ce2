"""One client's stream."""

import time
from collections.abc import Iterable
from itertools import islice

import structlog

from tokenloom.v1 import common_pb2, session_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_common.field_checks import check_enum
from tokenloom_executor.jobs.results import Results, SessionResult
from tokenloom_executor.sessions.command import Command, Envelope
from tokenloom_executor.sessions.outputs import Samples
from tokenloom_executor.sessions.parking import Parking
from tokenloom_executor.sessions.queues import CommandQueue
from tokenloom_executor.sessions.state import SessionState
from tokenloom_executor.sessions.transaction import Locked

MAX_QUEUES = 1 << 14
# Checking a request takes time in proportion to its size. After this much, the engine gets to run a step.
_BYTES_A_TURN = 1 << 16

log = structlog.get_logger()


class SessionLists:
    """An executor's open sessions, and those of them that have a request to start."""

    def __init__(self) -> None:
        self.open: dict[ServedSession, None] = {}
        self.pending: dict[ServedSession, None] = {}


class ServedSession:
    def __init__(self, work_id: int, state: SessionState, results: Results, registry: SessionLists) -> None:
        self.id, self.state, self.history = work_id, state, state.history
        self._results, self._registry = results, registry
        registry.open[self] = None
        self.unanswered = 0
        self.last_active = time.monotonic()
        self._queues: dict[int, CommandQueue] = {}
        # Queues with a request to start, the one that has waited longest first.
        self.pending: dict[CommandQueue, None] = {}
        stored = state.shared.stored_pages
        self._parking = Parking(state, stored, self._lose_pages) if stored else None

    def restore_queues(self, queues: Iterable[tuple[int, Samples, int | None]]) -> None:
        """Takes each one's number, its samples, and the request that halted it. No request is open."""
        self._queues.clear()
        for number, samples, halted_by in islice(queues, MAX_QUEUES):
            queue = self._queues[number] = CommandQueue(self, self.state, number)
            queue.samples, queue.halted_by = samples, halted_by

    def receive(
        self,
        message: session_pb2.OpenRequest,
        envelope: Envelope,
        refusal: RequestError | None,
        last_id: int | None,
    ) -> None:
        """`refusal` is the frontend's, for a request that its tenant may not make.

        `last_id` is for one that is sent again after a replay: later ones may have been answered by now.
        """
        if self not in self._registry.open:
            return
        queue = self._queues.get(message.queue) or CommandQueue(self, self.state, message.queue)
        command = Command(queue, message, envelope)
        last_id = self.history.last_id if last_id is None else last_id
        command.named = message.id > last_id
        try:
            self._check(command, last_id)
        except RequestError as error:
            command.refusal = error
        command.refusal = refusal or command.refusal
        if command.named:
            self.history.open(message.id)
        if len(self._queues) < MAX_QUEUES:
            self._queues[queue.number] = queue
        self.unanswered += 1
        queue.waiting.append(command)
        self.wake(queue)

    def park_if_idle(self, now: float) -> None:
        if self._parking and not self.unanswered:
            since = self.last_active
            self._parking.park_if_due(now, since, lambda: self.last_active == since and not self.unanswered)

    def require_pages(self, command: Command) -> None:
        if self._parking:
            self._parking.require_pages(command)

    def wake(self, queue: CommandQueue) -> None:
        self.pending[queue] = self._registry.pending[self] = None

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
            self.state.shared.engine.post(lambda: None)

    def respond(self, command: Command, error: RequestError | None) -> None:
        response = command.response
        if error is not None:
            response = session_pb2.OpenResponse(id=response.id, failure=error.to_failure())
        if command.named:
            self.history.close(response.id, error is None)
        self.unanswered -= 1
        self.last_active = time.monotonic()
        self._results.session_responses.append(
            SessionResult(self.id, response, command.envelope.serial, command.order, command.snapshot_id)
        )

    def end(self, error: RequestError) -> None:
        self._results.ended[self.id] = error
        self.abort(error.reason)

    def abort(self, reason: str = "") -> None:
        if self not in self._registry.open:
            return
        del self._registry.open[self]
        self._registry.pending.pop(self, None)
        for queue in self._queues.values():
            queue.take_back()
            while queue.waiting:
                queue.waiting.pop().release()
        for table in (self.state.pages, self.state.embeddings):
            while table.resources:
                table.resources.popitem()[1].disown()
        if self._parking:
            self._parking.close()
        self._queues, self.pending = {}, {}
        log.info("session ended", session=self.state.name, **({"reason": reason} if reason else {}))

    def _lose_pages(self) -> None:
        if self in self._registry.open:
            self.end(RequestError("EXECUTOR_LOST", "the KV store has lost the session's parked pages"))

    def _check(self, command: Command, last_id: int) -> None:
        """What depends on the order of arrival, and the fields that all requests have."""
        message = command.message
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
        self.history.check_known(message.after, last_id)

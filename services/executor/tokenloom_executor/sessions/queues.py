"""A session's requests in order: started ahead of their turn, answered in it, and taken back on a failure."""

from collections import deque
from typing import Protocol

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.resources import PoolBusy
from tokenloom_executor.sessions import forward, handles, transfers
from tokenloom_executor.sessions.command import Command, CommandJob, as_failure
from tokenloom_executor.sessions.outputs import Samples
from tokenloom_executor.sessions.room import make_room
from tokenloom_executor.sessions.state import SessionState
from tokenloom_executor.sessions.tasks import spawn
from tokenloom_executor.sessions.transaction import Locked, NotYet

# Each checks its request, and makes its changes or starts a job that will.
_HANDLERS = {
    "start": handles.start,
    "allocate": handles.allocate,
    "free": handles.free,
    "fork": handles.fork,
    "export_snapshot": handles.export_snapshot,
    "import_snapshot": handles.import_snapshot,
    "drop_snapshot": handles.drop_snapshot,
    "copy_slots": transfers.copy_slots,
    "write_embeddings": transfers.write_embeddings,
    "read_embeddings": transfers.read_embeddings,
    "forward": forward.forward,
}
# Other sessions see what these do, so they can't be taken back and never start ahead of their turn.
_IRREVOCABLE = ("export_snapshot", "drop_snapshot")
# These wait for a parked session's pages. The others don't, so that a client can always free some.
_WAKING = ("allocate", "copy_slots", "export_snapshot", "forward", "import_snapshot")


class QueueOwner(Protocol):
    def respond(self, command: Command, error: RequestError | None) -> None: ...

    def require_pages(self, command: Command) -> None:
        """Raises NotYet until the session's parked pages are back, and RequestError if they can't be."""

    def wake(self, queue: "CommandQueue") -> None:
        """The queue has a request to start."""


class CommandQueue:
    def __init__(self, owner: QueueOwner, session: SessionState, number: int) -> None:
        self._owner, self.session = owner, session
        self.number = number
        self.waiting: deque[Command] = deque()
        self.started: list[Command] = []
        self.samples = Samples(0, None)
        # The id of the request that failed.
        self.halted_by: int | None = None
        self._last_job: CommandJob | None = None

    def advance(self, ahead: bool) -> bool:
        """Starts the next request if it can, with `ahead` even before the last is answered. Raises Locked."""
        last, command = self._last_job, self.waiting[0]
        kind = command.message.WhichOneof("command")
        if self.started and not (ahead and last and last.final_step and kind not in _IRREVOCABLE):
            return False
        command.samples, command.changes.ahead = self.samples, bool(self.started)
        try:
            self._start(command, kind)
        except Exception as error:
            self._undo(command)
            command.changes.release()
            if isinstance(error, Locked):
                raise
            # It isn't refused while requests are ahead of it, since they may yet fail or give pages back.
            if self.started or isinstance(error, NotYet):
                return False
            if isinstance(error, PoolBusy) and self._waits_for_room(command, error):
                return False
            self.waiting.popleft().release()
            self._refuse(command, as_failure(error))
            return True
        command.order = next(self.session.order)
        self.started.append(self.waiting.popleft())
        if command.job is not None:
            command.job.previous, self._last_job = last, command.job
        self.answer_finished()
        return True

    def answer_finished(self) -> None:
        while self.started and ((job := self.started[0].job) is None or job.done):
            command = self.started.pop(0)
            command.changes.commit()
            if job is None:
                command.release()
            self._owner.respond(command, None)
        if not self.started:
            self._last_job = None

    def fail(self, error: RequestError) -> None:
        """Fails the oldest request that has started: steps retire in order, so it is the one at fault."""
        first, *later = self.take_back()
        self._refuse(first, error)
        # They wait again instead of failing here, since one of them may resume the queue.
        self.waiting.extendleft(Command(self, each.message, each.envelope) for each in reversed(later))
        if later:
            self._owner.wake(self)

    def take_back(self) -> list[Command]:
        """Undoes and returns all that has started."""
        commands, self.started, self._last_job = self.started, [], None
        for command in reversed(commands):
            self._undo(command)
            if command.job is None:
                command.release()
            else:
                self.session.shared.scheduler.remove(command.job)
        return commands

    def _start(self, command: Command, kind: str | None) -> None:
        if self.halted_by is not None and kind != "resume_queue":
            raise self._halted()
        if command.refusal is not None:
            raise command.refusal
        self.session.history.require(command.message.after)
        if command.room is not None:
            if not command.room.done():
                raise NotYet
            command.room.result()
        if kind in _WAKING:
            self._owner.require_pages(command)
        if kind == "resume_queue":
            self.halted_by = None
        else:
            _HANDLERS[kind or ""](command)

    def _waits_for_room(self, command: Command, busy: PoolBusy) -> bool:
        engine, scheduler = self.session.shared.engine, self.session.shared.scheduler
        # An import would have lost the room again by the time that it had asked the store.
        patient = command.envelope.resent and not command.message.HasField("import_snapshot")
        if waits := patient and busy.manager is scheduler.cache:
            count = scheduler.cache.available + busy.missing
            command.room = spawn(engine, make_room(scheduler, command.flow, count))
        return waits

    def _undo(self, command: Command) -> None:
        command.changes.undo(ran=command.job is not None and command.job.ran)
        self.samples = command.samples

    def _refuse(self, command: Command, error: RequestError) -> None:
        if self.halted_by is None:
            self.halted_by = command.message.id
        self._owner.respond(command, error)

    def _halted(self) -> RequestError:
        message = f"queue {self.number} is halted, since request {self.halted_by} failed: send resume_queue"
        return RequestError("QUEUE_HALTED", message, failed_id=self.halted_by)

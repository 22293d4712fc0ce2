"""One request of a session, from its arrival to its response."""

from abc import abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

import structlog

from tokenloom.v1 import session_pb2
from tokenloom_common.failures import RequestError
from tokenloom_executor.scheduling.job import Flow, Job
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.leases import SharedLease
from tokenloom_executor.sessions.outputs import Samples
from tokenloom_executor.sessions.state import SessionState
from tokenloom_executor.sessions.tasks import spawn
from tokenloom_executor.sessions.transaction import NotYet, Transaction

T = TypeVar("T")
log = structlog.get_logger()


class OwningQueue(Protocol):
    """What a command needs of the queue that it is on."""

    session: SessionState
    number: int
    samples: Samples

    def answer_finished(self) -> None: ...

    def fail(self, error: RequestError) -> None: ...


class Envelope(NamedTuple):
    """What the frontend says about a request."""

    serial: int
    # If it replays an import: the snapshot that it must find.
    snapshot_id: bytes
    # Whether it rebuilds or repeats what a lost executor had, and so waits for pages instead of failing.
    resent: bool


class Command:
    def __init__(self, queue: OwningQueue, message: session_pb2.OpenRequest, envelope: Envelope) -> None:
        self.queue = queue
        self.session = queue.session
        self.message, self.envelope = message, envelope
        self.size = message.ByteSize()
        self.response = session_pb2.OpenResponse(id=message.id)
        # For the frontend's log: its place in the order in which requests started, and what it imported.
        self.order, self.snapshot_id = 0, b""
        self.changes = Transaction(queue.number)
        # Found on arrival, and reported in the request's turn.
        self.refusal: RequestError | None = None
        # False if its id was out of order, so that `after` can't refer to it.
        self.named = True
        # What the queue had sampled before it.
        self.samples = queue.samples
        self.lease: SharedLease | None = None
        self.job: CommandJob | None = None
        # The wait for pages that its last try lacked.
        self.room: Future[None] | None = None
        self._task: Future[Any] | None = None

    @property
    def origin(self) -> str:
        """The same on any executor that it is sent to."""
        return f"{self.session.name} {self.message.id}"

    @property
    def flow(self) -> Flow:
        return self.session.flow(self.message.priority)

    def wait_for(self, start: Callable[[], Coroutine[Any, None, T]]) -> T:
        """Starts a task at the first call, and raises NotYet until it has ended."""
        task: Future[T] = self._task or spawn(self.session.shared.engine, start())
        self._task = None if task.done() else task
        if self._task:
            raise NotYet
        return task.result()

    def release(self) -> None:
        self.changes.release()
        if self.lease is not None:
            self.lease.users -= 1
        self.lease = self.job = None


def as_failure(error: Exception) -> RequestError:
    """An exception that left the engine's thread would end every request, and not only this one."""
    if isinstance(error, RequestError):
        return error
    log.error("a session's request failed", exc_info=error)
    return RequestError("MODEL_FAILED", f"the executor failed on this request with {type(error).__name__}")


# Takes what a step did for a part of the work.
OnRetire = Callable[[StepOutput], None]


class CommandJob(Job[OnRetire]):
    """The part of a request that needs steps. It runs in later steps than the one before it on its queue."""

    def __init__(self, command: Command) -> None:
        super().__init__(command.flow)
        self.command = command
        self.scheduler = command.session.shared.scheduler
        self.previous: CommandJob | None = None
        # Whether any of it has ever been planned.
        self.ran = False
        # The step that holds the last of it, once there is one.
        self.final_step: Step | None = None
        self._steps_in_flight = 0

    @property
    def prefilling(self) -> bool:
        return False

    @property
    def answering(self) -> bool:
        return True

    def start(self, admitted: bool = True) -> None:
        self.command.job = self
        # Each command is a new job, which would otherwise always go before running generations.
        self.scheduler.add(self, admitted, had_turn=True)

    @abstractmethod
    def add_work(self, step: Step) -> OnRetire | None:
        """Adds what fits, if anything, and sets `final_step` if that was all."""

    def add_copies(self, step: Step) -> None:
        step.copy_blocks(self.command.changes.copies)

    def plan(self, step: Step) -> OnRetire | None:
        # The queue starts a job only after the one before is planned, but a lost step can take that back.
        previous = self.previous
        if self.final_step or (previous and not previous.done and previous.final_step in (None, step)):
            return None
        on_retire: OnRetire | None
        try:
            on_retire = self.add_work(step)
        except Exception as error:
            # The step may hold part of it by now, so its resources must be held until that retires.
            failure, self.final_step = as_failure(error), step
            on_retire = lambda _: self.fail(failure)  # noqa: E731
        if on_retire is not None:
            self.ran = True
            self._steps_in_flight += 1
        return on_retire

    def retire(self, output: StepOutput, part: OnRetire) -> None:
        self._steps_in_flight -= 1
        try:
            part(output)
        except Exception as error:
            self.fail(as_failure(error))
        if not (self.done or self._steps_in_flight or self.final_step is None):
            self.scheduler.remove(self)
            self.command.queue.answer_finished()

    def rewind(self) -> None:
        self.final_step, self._steps_in_flight = None, 0

    def fail(self, error: RequestError) -> None:
        self.command.queue.fail(error)

    def close(self) -> None:
        self.previous = self.final_step = None
        self.command.release()

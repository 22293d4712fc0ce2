"""One request of a session, from its arrival to its response."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog

from tokenloom.internal.failures import RequestError
from tokenloom.v1 import session_pb2
from tokenloom_executor.scheduling.job import Job
from tokenloom_executor.scheduling.plan import Outcome
from tokenloom_executor.scheduling.scheduler import AGEING_STEPS
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.leases import SharedLease
from tokenloom_executor.sessions.transaction import Transaction

if TYPE_CHECKING:
    from tokenloom_executor.sessions.queues import Queue

log = structlog.get_logger()


class Command:
    def __init__(self, queue: "Queue", message: session_pb2.OpenRequest) -> None:
        self.queue = queue
        self.session = queue.session
        self.message = message
        self.size = message.ByteSize()
        self.response = session_pb2.OpenResponse(id=message.id)
        self.changes = Transaction(queue.number)
        # Found on arrival, and reported in the request's turn.
        self.refusal: RequestError | None = None
        # False if its id was out of order, and so doesn't name it.
        self.named = True
        # What the queue had sampled before it.
        self.samples = queue.samples
        self.lease: SharedLease | None = None
        self.job: DeviceJob | None = None

    def release(self) -> None:
        self.changes.release()
        if self.lease is not None:
            self.lease.users -= 1
        self.lease = self.job = None


def internal_error(error: Exception) -> RequestError:
    """An exception that left the engine's thread would end every request, and not only this one."""
    log.error("a session's request failed", exc_info=error)
    return RequestError("MODEL_FAILED", f"the executor failed on this request with {type(error).__name__}")


def not_finite() -> RequestError:
    return RequestError("MODEL_FAILED", "the model's output is not finite, or no token is allowed")


# Takes what a step did for a part of the work.
Receiver = Callable[[Outcome], None]


class DeviceJob(Job):
    """The part of a request that needs steps. It runs in later steps than the one before it on its queue."""

    def __init__(self, command: Command) -> None:
        super().__init__(command.message.priority)
        self.command = command
        self.scheduler = command.session.scheduler
        self.previous: DeviceJob | None = None
        # Whether any of it has ever been planned.
        self.ran = False
        # The step that holds the last of it, once there is one.
        self.final_step: int | None = None
        self._receivers: deque[Receiver] = deque()

    @property
    def bulk(self) -> bool:
        return False

    @property
    def answering(self) -> bool:
        return True

    def start(self, admitted: bool = True) -> None:
        self.command.job = self
        self.scheduler.add(self, admitted)
        # As if it had just had a turn. A new job would otherwise always go before running generations.
        self.served = self.rank[0] + self.level * AGEING_STEPS - 1

    @abstractmethod
    def add_work(self, step: Step) -> Receiver | None:
        """Adds what fits, if anything, and sets `final_step` if that was all."""

    def add_copies(self, step: Step) -> None:
        for target, source in self.command.changes.copies:
            step.copy_page(target, source)

    def plan(self, step: Step) -> bool:
        previous = self.previous
        if self.final_step is not None:
            return True
        if previous and not previous.done and previous.final_step in (None, step.number):
            return True
        receiver: Receiver | None
        try:
            receiver = self.add_work(step)
        except Exception as error:
            # The step may hold part of it by now, so its cells must be held until that retires.
            failure, self.final_step = internal_error(error), step.number
            receiver = lambda _: self.fail(failure)  # noqa: E731
        if receiver is not None:
            self.ran = True
            self._receivers.append(receiver)
            step.entries.append((self, 0, 0))
        return True

    def retire(self, outcome: Outcome, first: int, end: int) -> None:
        try:
            self._receivers.popleft()(outcome)
        except RequestError as error:
            self.fail(error)
        except Exception as error:
            self.fail(internal_error(error))
        if not (self.done or self._receivers or self.final_step is None):
            self.scheduler.remove(self)
            self.command.queue.answer_finished()

    def rewind(self) -> None:
        self.final_step = None
        self._receivers.clear()

    def fail(self, error: RequestError) -> None:
        self.command.queue.fail(error)

    def close(self) -> None:
        self.previous = None
        self.command.release()

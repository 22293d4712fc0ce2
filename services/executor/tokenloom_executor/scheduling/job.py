"""What the scheduler needs from a producer of passes."""

from abc import ABC, abstractmethod
from enum import Enum

from tokenloom.internal.failures import RequestError
from tokenloom.v1 import common_pb2
from tokenloom_executor.scheduling.plan import Draws, Outcome
from tokenloom_executor.scheduling.step import Step

_LEVELS = {common_pb2.PRIORITY_LOW: -1, common_pb2.PRIORITY_HIGH: 1}


class Admission(Enum):
    ADMITTED = "admitted"
    # Those behind it must wait too, or a large job would never get its pages.
    NEEDS_PAGES = "needs pages"
    # It waits for something else, and others may overtake it.
    NOT_YET = "not yet"


class Job(ABC):
    """Every method runs on the engine's thread. A job ends by calling `Scheduler.remove`."""

    def __init__(self, priority: common_pb2.Priority) -> None:
        self.level = _LEVELS.get(priority, 0)
        # These three are the scheduler's: the place in line, the last step that the job was in, and
        # whether it has been removed.
        self.rank = (0, 0)
        self.served = -1
        self.done = False

    @property
    def bulk(self) -> bool:
        """Whether it has many rows to go. Jobs with few go first: someone waits on each of their steps."""
        return True

    @property
    def paused(self) -> bool:
        """Whether it is waiting on its reader."""
        return False

    @property
    def answering(self) -> bool:
        """Whether it has produced anything yet."""
        return False

    @property
    def evictable(self) -> bool:
        """Whether `evict` would give pages back."""
        return False

    def admit(self, headroom: int) -> Admission:
        """Takes the pages that it needs to start, if `headroom` more would still be available."""
        return Admission.ADMITTED

    def evict(self) -> None:  # noqa: B027
        """Gives its pages back, to be admitted again later. Never called while it is in flight."""

    @abstractmethod
    def plan(self, step: Step) -> bool:
        """Adds what fits, if anything, with one entry. False if it can't go on without another page.

        The step has room for at least one row and one draw.
        """

    def finish_draws(self, draws: Draws, first: int, end: int) -> None:  # noqa: B027
        """Called after the step before has retired, while this one's forward pass runs."""

    @abstractmethod
    def retire(self, outcome: Outcome, first: int, end: int) -> None:
        """Takes a step's outcome, with the two numbers of its entry. Not called once it is done."""

    @abstractmethod
    def rewind(self) -> None:
        """Forgets all that it has planned and not retired: those steps were lost."""

    @abstractmethod
    def fail(self, error: RequestError) -> None:
        """Reports the error and ends. Not called once it is done."""

    @abstractmethod
    def close(self) -> None:
        """Frees what it holds. Called once, when it is done and no step in flight touches its pages."""

"""What the scheduler needs from anything that puts work into steps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tokenloom.v1 import common_pb2
from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.manager import Admission
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.step import Step

_LEVELS = {common_pb2.PRIORITY_LOW: -1, common_pb2.PRIORITY_HIGH: 1}

# A job's own note of what it put into one step. The scheduler hands it back with the step's output.
Part = TypeVar("Part")


@dataclass(eq=False)
class Flow:
    """The jobs of one call. They get one share of the executor between them, however many they are."""

    tenant: str
    weight: float
    priority: common_pb2.Priority
    # The longest sequence that it is sure of room for.
    promised_tokens: int = 0
    # The blocks of the prompt that its jobs have in common.
    shared_blocks: int = 0
    # The prefill queue sets these: its jobs there, its place in line, and how much of its turn it has used.
    waiting: list["AnyJob"] = field(default_factory=list)
    prefilling: list["AnyJob"] = field(default_factory=list)
    rank: tuple[int, int] = (0, 0)
    turn: int = 0

    def __post_init__(self) -> None:
        self.level = _LEVELS.get(self.priority, 0)


class Job(ABC, Generic[Part]):
    """Every method runs on the engine's thread. A job ends by calling `Scheduler.remove`."""

    # Whether its draws depend on the step before, so that `finish_draws` must be called.
    finishes_draws = False
    # What its recurrent state counts for in `blocks`. Without that, many short jobs could hold every state.
    state_blocks = 0

    def __init__(self, flow: Flow) -> None:
        self.flow, self.level = flow, flow.level
        # The scheduler sets these: its place in line, the last step that it was in, and whether it has ended.
        self.rank = (0, 0)
        self.last_step = -1
        self.done = False

    @property
    def prefilling(self) -> bool:
        """Whether it has many rows to go. Jobs with few go first: someone waits on each of their steps."""
        return True

    @property
    def paused(self) -> bool:
        """Whether it is waiting on its reader."""
        return False

    @property
    def restoring(self) -> bool:
        """Whether it has been admitted, and is waiting for pages from a tier."""
        return False

    @property
    def answering(self) -> bool:
        """Whether it has produced anything yet."""
        return False

    @property
    def starved(self) -> bool:
        """Whether it is running, and its next row needs a page that the cache can't give."""
        return False

    @property
    def blocks(self) -> int:
        """How many it holds that `evict` would let go of."""
        return 0

    @property
    def length(self) -> int:
        """How many tokens it needs room for, to be admitted now."""
        return 0

    def admit(self, headroom: int) -> Admission:
        """Takes the pages that it needs to start, if `headroom` more would still be available."""
        return Admission.ADMITTED

    def evict(self) -> None:
        """Gives its pages back, to be admitted again later. Never called while it is in flight."""

    @abstractmethod
    def plan(self, step: Step) -> Part | None:
        """Adds what fits, or returns None. The step has room for at least one row and one draw."""

    def finish_draws(self, step: Step, part: Part) -> None:
        """Called after the step before has retired, while this one's forward pass runs."""

    @abstractmethod
    def retire(self, output: StepOutput, part: Part) -> None:
        """Takes a step's output. Not called once it is done."""

    @abstractmethod
    def rewind(self) -> None:
        """Forgets all that it has planned and not retired, because those steps were lost."""

    @abstractmethod
    def fail(self, error: RequestError) -> None:
        """Reports the error and ends. Not called once it is done."""

    @abstractmethod
    def close(self) -> None:
        """Frees what it holds. Called once, when it is done and no step in flight touches its pages."""


AnyJob = Job[Any]


def not_finite() -> RequestError:
    return RequestError("MODEL_FAILED", "the model's output is not finite, or no token is allowed")

"""What the engine needs from whatever runs its plans."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_common.capabilities import OF_DECODERS
from tokenloom_common.failures import RequestError, StartupError
from tokenloom_executor.cache.tiers.memory import PoolMemory
from tokenloom_executor.pooling import Pooler
from tokenloom_executor.scheduling.plan import Draws, Limits, Plan, StepOutput

if TYPE_CHECKING:
    from tokenloom_executor.adapters.arena import Lease
    from tokenloom_executor.adapters.store import AdapterStore


@dataclass(frozen=True)
class ModelFacts:
    config_digest: bytes = b""
    reproducible: bool = True
    rotary: bool = True
    pooler: Pooler = field(default_factory=Pooler)
    # See `models/identity.py`.
    fingerprint: str = ""
    arithmetic: str = ""
    capabilities: tuple[inference_pb2.Capability, ...] = OF_DECODERS
    # Its inputs run whole, with no pages.
    encoder: bool = False


class Runner(ABC):
    """Each step is a `submit`, a `sample` and a `collect`. Steps run, and are collected, in order."""

    limits: Limits
    facts: ModelFacts
    adapters: "AdapterStore | None" = None
    # Of the draft model, if there is one.
    draft: "Runner | None" = None
    # Whether `submit` returns before the work is done. The engine then submits a step before it collects
    # the one before.
    overlaps: bool

    def require_adapters(self) -> "AdapterStore":
        if self.adapters is None:
            raise RequestError("ADAPTER", "the executor has no adapters: it was given no --adapter-dir")
        return self.adapters

    def lease(self, adapter: common_pb2.Adapter) -> "Future[Lease]":
        try:
            return self.require_adapters().acquire(adapter)
        except RequestError as error:
            refusal: Future[Lease] = Future()
            refusal.set_exception(error)
            return refusal

    def pool_memory(self) -> PoolMemory:
        """For the cache's tiers. Called at most once."""
        raise StartupError("--kv-host-megabytes and --kv-store need a model that has a KV cache")

    @abstractmethod
    def submit(self, plan: Plan) -> None: ...

    @abstractmethod
    def sample(self, draws: Draws) -> None:
        """Completes the newest step."""

    @abstractmethod
    def collect(self) -> StepOutput:
        """Waits for the oldest step."""

    @abstractmethod
    def recover(self, error: Exception) -> bool:
        """Lets go of every step after one has raised. True if a smaller step might succeed.

        Raises if the device can't be used again.
        """

    def close(self) -> None:  # noqa: B027
        """Ends its threads and processes."""

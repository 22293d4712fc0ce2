"""What the jobs of one request share."""

import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import structlog

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.jobs.images import PromptImages
from tokenloom_executor.jobs.results import Results
from tokenloom_executor.scheduling.job import AnyJob, Flow
from tokenloom_executor.scheduling.sampling import TokenRange
from tokenloom_executor.scheduling.scheduler import Scheduler
from tokenloom_executor.stats import Stats

log = structlog.get_logger()


@dataclass(eq=False)
class Request:
    """A request has one job for each choice, continuation or input, and they fail together."""

    scheduler: Scheduler
    stats: Stats
    results: Results
    token_range: TokenRange
    id: str
    flow: Flow
    # Those that have not closed, with the id that each reports under.
    jobs: dict[AnyJob, int] = field(default_factory=dict)
    images: PromptImages | None = None
    # These two are set once any adapter has loaded, before the jobs start.
    adapter_slot: int = 0
    keys: PrefixKeys = field(init=False)
    # What the first job to be admitted found in the cache. The others find what that one computed.
    cached_tokens: int | None = None
    arrived: float = field(default_factory=time.monotonic)
    # From then until its first job was admitted.
    queue_seconds: float = 0.0
    error: RequestError | None = None
    # Called when the last job has closed.
    cleanups: list[Callable[[], object]] = field(default_factory=list)

    def fail(self, error: RequestError) -> None:
        self.error = error
        for job, work_id in list(self.jobs.items()):
            if not job.done:
                self.results.ended[work_id] = error
                self.scheduler.remove(job)

    def job_closed(self, job: AnyJob) -> None:
        del self.jobs[job]
        if self.jobs:
            return
        for cleanup in self.cleanups:
            cleanup()
        log.info(
            "request ended",
            request_id=self.id,
            seconds=round(time.monotonic() - self.arrived, 3),
            cached_tokens=self.cached_tokens or 0,
            **({"reason": self.error.reason} if self.error else {}),
        )
        self.cleanups.clear()


def token_array(ids: Iterable[int]) -> "array[int]":
    # From a list, which is several times as fast as from any other iterable.
    return array("i", list(ids))

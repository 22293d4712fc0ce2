"""What the jobs of one request share."""

import time
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import structlog

from tokenloom.internal.failures import RequestError
from tokenloom.v1 import common_pb2
from tokenloom_executor.link import Link
from tokenloom_executor.scheduling.prefix import PrefixKeys
from tokenloom_executor.scheduling.scheduler import Scheduler
from tokenloom_executor.stats import Stats

if TYPE_CHECKING:
    from tokenloom_executor.jobs.cached import CachedJob

log = structlog.get_logger()


class Request:
    """A request has one job for each choice, continuation or input, and they fail together."""

    def __init__(
        self, scheduler: Scheduler, stats: Stats, link: Link, request_id: str, priority: common_pb2.Priority
    ) -> None:
        self.scheduler = scheduler
        self.stats = stats
        self.link = link
        self.id = request_id
        self.priority = priority
        # Those that have not closed.
        self.jobs: dict[CachedJob, None] = {}
        self.adapter_slot = 0
        # What the first job to be admitted found in the cache. The others find what that one computed.
        self.cached_tokens: int | None = None
        self.arrived = time.monotonic()
        self.error: RequestError | None = None
        # Called when the last job has closed.
        self.cleanups: list[Callable[[], object]] = []
        self._keys: PrefixKeys

    def start(self, scope: bytes, adapter_digest: bytes) -> None:
        self._keys = PrefixKeys.start(scope, adapter_digest)
        for job in self.jobs:
            if not job.done:
                self.enqueue(job)

    def enqueue(self, job: "CachedJob") -> None:
        if job.shares_prompt:
            # Hashes the prompt for the first job, and finds it done for the others.
            self._keys.end(job.tokens, job.prompt_length)
        job.keys = self._keys.fork()
        self.scheduler.add(job)

    def fail(self, error: RequestError) -> None:
        self.error = error
        for job in list(self.jobs):
            if not job.done:
                job.failed(error)
                self.scheduler.remove(job)

    def job_closed(self, job: "CachedJob") -> None:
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


def token_array(*parts: Sequence[int]) -> "array[int]":
    tokens = array("i")
    for part in parts:
        tokens.fromlist(list(part))
    return tokens

"""Pages for a session that had them before. It waits in line, so running jobs give them up if need be."""

from collections.abc import Callable
from concurrent.futures import Future

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.manager import Admission, SequenceCache
from tokenloom_executor.scheduling.job import Flow, Job
from tokenloom_executor.scheduling.plan import StepOutput
from tokenloom_executor.scheduling.scheduler import Scheduler
from tokenloom_executor.scheduling.step import Step
from tokenloom_executor.sessions.tasks import result
from tokenloom_kernels.layout import PAGE_SIZE


async def wait_for_pages(scheduler: Scheduler, flow: Flow, count: int, take: Callable[[], object]) -> None:
    """Calls `take` at a moment when that many are available. Raises RequestError if they can't be."""
    scheduler.add(job := _RoomJob(scheduler, flow, count, take))
    try:
        await result(job.outcome)
    finally:
        scheduler.remove(job)


async def make_room(scheduler: Scheduler, flow: Flow, count: int) -> None:
    """Ends with that many available until the next plan, which sessions' requests start before."""
    held = SequenceCache(cache := scheduler.cache)
    # Meanwhile they count as sessions' pages, or other sessions could leave too few for it ever to go on.
    cache.pinned += count
    try:
        await wait_for_pages(scheduler, flow, count, lambda: held.grow(count * PAGE_SIZE))
    finally:
        cache.pinned -= count
        held.free()


class _RoomJob(Job[None]):
    """It never joins a step."""

    def __init__(self, scheduler: Scheduler, flow: Flow, count: int, take: Callable[[], object]) -> None:
        super().__init__(flow)
        self._scheduler, self._count, self._take = scheduler, count, take
        self.outcome: Future[None] = Future()

    def admit(self, headroom: int) -> Admission:
        if self._count > self._scheduler.cache.available:
            return Admission.NEEDS_PAGES
        self._take()
        self.outcome.set_result(None)
        return Admission.ADMITTED

    def plan(self, step: Step) -> None:
        return None

    def retire(self, output: StepOutput, part: None) -> None:
        raise AssertionError("it was in no step")

    def rewind(self) -> None:
        raise AssertionError("it was in no step")

    def fail(self, error: RequestError) -> None:
        self._scheduler.remove(self)
        if not self.outcome.done():
            self.outcome.set_exception(error)

    def close(self) -> None:
        pass

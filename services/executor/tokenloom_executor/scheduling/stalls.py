"""What to say when there is work and none of it can be scheduled."""

from tokenloom_common.failures import RequestError
from tokenloom_executor.scheduling.job import AnyJob
from tokenloom_executor.scheduling.scheduler import Scheduler


def stalled_jobs(scheduler: Scheduler) -> list[AnyJob]:
    """After an empty plan: the jobs that should have run. One that waits on its reader isn't stalled."""
    return [job for job in (*scheduler.running, *scheduler.waiting) if not job.paused]


def diagnose(scheduler: Scheduler) -> RequestError:
    running = [job for job in scheduler.running if not job.paused]
    active = len(scheduler.running) + len(scheduler.waiting)
    counts = {
        "active": active,
        "ready_to_decode": sum(not job.prefilling and job.answering for job in running),
        "ready_to_prefill": sum(job.prefilling for job in running),
        "decoding_with_no_first_token": sum(not (job.prefilling or job.answering) for job in running),
        "waiting_for_pages": sum(not job.paused for job in scheduler.waiting),
        "waiting_on_their_reader": active - len(stalled_jobs(scheduler)),
    }
    summary = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
    cache = scheduler.cache
    pages = f"{cache.available} of {cache.total} pages are available, and sessions hold {cache.pinned}"
    return RequestError("NO_PROGRESS", f"no work can be scheduled: {summary}; {pages}", **counts)

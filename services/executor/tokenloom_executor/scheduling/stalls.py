"""What to say when there is work and none of it can be scheduled."""

from tokenloom.internal.failures import RequestError
from tokenloom_executor.scheduling.job import Job
from tokenloom_executor.scheduling.scheduler import Scheduler


def stalled_jobs(scheduler: Scheduler) -> list[Job]:
    """Those that an empty plan has left standing. A job that waits on its reader isn't stalled."""
    return [job for job in (*scheduler.running, *scheduler.waiting) if not job.paused]


def diagnose(scheduler: Scheduler) -> RequestError:
    running = [job for job in scheduler.running if not job.paused]
    active = len(scheduler.running) + len(scheduler.waiting)
    counts = {
        "active": active,
        "ready_to_decode": sum(not job.bulk and job.answering for job in running),
        "ready_to_prefill": sum(job.bulk for job in running),
        "decoding_with_no_first_token": sum(not (job.bulk or job.answering) for job in running),
        "waiting_for_pages": sum(not job.paused for job in scheduler.waiting),
        "waiting_on_their_reader": active - len(stalled_jobs(scheduler)),
    }
    summary = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
    pool = scheduler.pool
    pages = f"{pool.available} of {pool.total} pages are available, and sessions hold {pool.pinned}"
    return RequestError("NO_PROGRESS", f"no work can be scheduled: {summary}; {pages}", **counts)

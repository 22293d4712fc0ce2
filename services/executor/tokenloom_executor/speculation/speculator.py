"""Decides before each step who drafts, and how much."""

from itertools import islice

from tokenloom_executor.running.interface import Runner
from tokenloom_executor.scheduling.scheduler import Scheduler
from tokenloom_executor.speculation.drafters import ModelDrafter, NgramDrafter
from tokenloom_executor.speculation.generation import SpeculativeGeneration

# Up to about this many rows a step is bound by reading the weights, so rows that miss cost little.
CHEAP_ROWS_ON_CPU = 8
CHEAP_ROWS_ON_CUDA = 128


class Speculator:
    """One of the engine's chores."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._drafter = ModelDrafter(runner.draft, scheduler) if runner.draft else NgramDrafter()
        self._cheap_rows = CHEAP_ROWS_ON_CUDA if runner.overlaps else CHEAP_ROWS_ON_CPU

    def __call__(self) -> None:
        scheduler = self._scheduler
        cheap_rows = min(self._cheap_rows, scheduler.budget)
        decoding = list(islice((job for job in scheduler.steady if not job.paused), cheap_rows))
        spare = cheap_rows - len(decoding)
        jobs = [
            job
            for job in (decoding if spare else ())
            if isinstance(job, SpeculativeGeneration) and job.rested and self._drafter.hopeful(job)
        ]
        # A draft follows from the newest token, so it is worth more than planning ahead of that token.
        scheduler.plans_ahead = all(job.settled for job in jobs)
        if scheduler.in_flight and not scheduler.plans_ahead:
            return
        jobs = [job for job in jobs if job.settled][:spare]
        counts = {job: count for job in jobs if (count := job.reserve(spare // len(jobs)))}
        if counts:
            self._drafter.draft(counts)

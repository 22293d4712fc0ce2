"""Decides before each step who drafts, and how much."""

from tokenloom_executor.running.interface import Runner
from tokenloom_executor.scheduling.scheduler import Scheduler
from tokenloom_executor.speculation.drafters import ModelDrafter, NgramDrafter
from tokenloom_executor.speculation.generation import SpeculativeJob

# Up to about this many rows a step is bound by reading the weights, so rows that miss cost little.
CHEAP_ROWS_ON_CPU = 8
CHEAP_ROWS_ON_CUDA = 128


class Speculator:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._drafter = ModelDrafter(runner.draft, scheduler) if runner.draft else NgramDrafter()
        self._cheap_rows = CHEAP_ROWS_ON_CUDA if runner.overlaps else CHEAP_ROWS_ON_CPU
        if recurrent := runner.limits.recurrent:
            # Each drafted row takes a recurrent state, and must not crowd out the checkpoints.
            self._cheap_rows = min(self._cheap_rows, recurrent.states // 2)

    def __call__(self) -> bool:
        """Drafts for the next step. False if that step should wait for the one in flight."""
        cheap_rows = min(self._cheap_rows, self._scheduler.budget)
        decoding = self._scheduler.ready_to_decode(cheap_rows)
        spare = cheap_rows - len(decoding)
        jobs = [
            job
            for job in (decoding if spare else ())
            if isinstance(job, SpeculativeJob) and not job.backing_off and self._drafter.may_draft(job)
        ]
        # A draft follows from the newest token, and is worth more than planning ahead of that token.
        if self._scheduler.in_flight and not all(job.ready_to_draft for job in jobs):
            return False
        jobs = [job for job in jobs if job.ready_to_draft][:spare]
        if counts := {job: count for job in jobs if (count := job.reserve(spare // len(jobs)))}:
            self._drafter.draft(counts)
        return True

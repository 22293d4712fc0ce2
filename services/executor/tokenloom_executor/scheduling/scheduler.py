"""Packs jobs' passes into steps, under one token budget."""

import bisect
import itertools
from collections import deque
from operator import attrgetter
from typing import Any

from tokenloom_executor.cache.manager import Admission, CacheManager
from tokenloom_executor.scheduling.job import Job
from tokenloom_executor.scheduling.plan import Limits, StepOutput
from tokenloom_executor.scheduling.step import Step

# Waiting this many steps is worth one level of priority.
AGEING_STEPS = 200
# The share of the budget that prefill may take in a step that also decodes.
PREFILL_SHARES = {"latency": 1 / 16, "balanced": 1 / 4, "throughput": 1.0}

_rank = attrgetter("rank")
AnyJob = Job[Any]


class ScheduledStep(Step):
    def __init__(self, number: int, limits: Limits, rows: int) -> None:
        super().__init__(limits, rows)
        self.number = number
        self.parts: dict[AnyJob, object] = {}


class Scheduler:
    def __init__(self, limits: Limits, policy: str = "balanced") -> None:
        self.limits = limits
        self.cache = CacheManager(limits.layout, limits.pages)
        # Rows in a step. It is below the limit for a while after a step was too large.
        self.budget = limits.rows
        self.preemptions = 0
        self.in_flight: deque[ScheduledStep] = deque()
        # A job is in one of these. Waiting jobs hold no pages, and the two lists are in order of rank.
        self.waiting: list[AnyJob] = []
        self.prefilling: list[AnyJob] = []
        self.decoding: dict[AnyJob, None] = {}
        self._prefill_share = PREFILL_SHARES[policy]
        self._next_step = 0
        self._serials = itertools.count()
        self._crowded = False
        self._leaving: list[AnyJob] = []
        # From the last plan: running jobs that lacked a page, and the waiting job that lacked its pages.
        self._starved: list[AnyJob] = []
        self._blocked: AnyJob | None = None

    @property
    def running(self) -> list[AnyJob]:
        return [*self.decoding, *self.prefilling]

    @property
    def prefill_rows(self) -> int:
        """How many may join a step that also decodes."""
        return max(1, int(self.budget * self._prefill_share))

    @property
    def has_spare_pages(self) -> bool:
        """Whether a page could go to a draft token, and every decoding job still get one."""
        return self.cache.available > len(self.decoding)

    def ready_to_decode(self, most: int) -> list[AnyJob]:
        return list(itertools.islice((job for job in self.decoding if not job.paused), most))

    def room_for(self, job: AnyJob, step: Step) -> tuple[int, int]:
        """The rows and draws that a job may take. One that takes several in a decoding turn must ask."""
        if job in self.decoding and (self.waiting or self.prefilling):
            return max(0, step.rows_left - self.budget // 8), max(0, step.draws_left - self.limits.draws // 8)
        return step.rows_left, step.draws_left

    def set_budget(self, rows: int) -> None:
        self.budget = min(max(1, rows), self.limits.rows)

    def add(self, job: AnyJob, admitted: bool = False, had_turn: bool = False) -> None:
        """`admitted` is for a job that brings its own pages. With `had_turn`, running jobs go before it."""
        if had_turn:
            job.last_step = self._next_step - 1
        job.rank = (self._next_step - job.level * AGEING_STEPS, next(self._serials))
        if admitted and not job.prefilling:
            self.decoding[job] = None
        else:
            bisect.insort(self.prefilling if admitted else self.waiting, job, key=_rank)

    def remove(self, job: AnyJob) -> None:
        """Ends a job, which need not have been added. Harmless to repeat."""
        if job.done:
            return
        job.done = True
        self._unlist(job)
        self._leaving.append(job)
        if not self.in_flight:
            self._close_leavers()

    def plan(self) -> ScheduledStep | None:
        """The next step, which is in flight until `retire` or `abandon`. None if nothing can run now."""
        if self.in_flight and self._victim():
            return None
        while True:
            preempted = self._preempt()
            step = self._pack()
            if step.parts:
                break
            if self.in_flight or not (preempted or self._victim()):
                return None
        for job in step.parts:
            job.last_step = step.number
        self._next_step += 1
        self.in_flight.append(step)
        return step

    def retire(self, output: StepOutput) -> None:
        """Hands the oldest step's output to its jobs."""
        for job, part in self.in_flight[0].parts.items():
            if not job.done:
                job.retire(output, part)
        self.in_flight.popleft()
        self._close_leavers()

    def abandon(self) -> None:
        """Takes back every step in flight, once the runner has let go of them."""
        for job in {job: None for step in self.in_flight for job in step.parts}:
            if not job.done:
                job.rewind()
        self.in_flight.clear()
        self._close_leavers()

    def _pack(self) -> ScheduledStep:
        step = ScheduledStep(self._next_step, self.limits, self.budget)
        self._starved, self._blocked = [], None
        decoding = list(self.decoding)
        room = min(step.rows_left, step.draws_left)
        # Decoding goes first, but leaves an eighth of the step for new work.
        share = max(1, room * 7 // 8) if self.waiting or self.prefilling else room
        if len(decoding) > share or self._crowded:
            decoding = [job for job in decoding if not job.paused]
            decoding.sort(key=lambda job: job.last_step - job.level * AGEING_STEPS)
        self._plan_each(step, decoding[:share])

        allowance = self.prefill_rows if step.parts else step.rows_left
        withheld = max(0, step.rows_left - allowance)
        step.rows_left -= withheld
        self._plan_prefill(step)
        step.rows_left += withheld

        self._plan_each(step, decoding[share:])
        self._crowded = step.crowded
        return step

    def _plan_each(self, step: ScheduledStep, jobs: list[AnyJob]) -> None:
        for job in jobs:
            if not (step.rows_left and step.draws_left):
                return
            if job.done:
                continue
            if (part := job.plan(step)) is not None:
                step.parts[job] = part
            elif job.starved:
                self._starved.append(job)

    def _plan_prefill(self, step: ScheduledStep) -> None:
        """Goes on with admitted jobs and admits waiting ones, in one order of rank."""
        admitted = deque(self.prefilling)
        # Running jobs need the next free pages more than new ones do.
        place = len(self.waiting) if self._starved else 0
        while step.rows_left and step.draws_left:
            head = self.waiting[place] if place < len(self.waiting) else None
            if admitted and (head is None or admitted[0].rank < head.rank):
                job = admitted.popleft()
            elif head is None:
                return
            elif (admission := self._admit(head)) is Admission.ADMITTED:
                job = self.waiting.pop(place)
                bisect.insort(self.prefilling, job, key=_rank)
            else:
                place = place + 1 if admission is Admission.NOT_YET else len(self.waiting)
                continue
            self._plan_each(step, [job])
            if not (job.done or job.prefilling):
                self._unlist(job)
                self.decoding[job] = None

    def _admit(self, job: AnyJob) -> Admission:
        # Headroom for decoding to grow into, or a job might be preempted as soon as it was admitted.
        admission = job.admit(headroom=min(len(self.decoding) // 4, self.cache.total // 32))
        if admission is Admission.NEEDS_PAGES:
            self._blocked = job
        return admission

    def _victim(self) -> AnyJob | None:
        """The job to take pages from, if one that lacked pages in the last plan has the better claim."""
        starved = any(not job.done and job.starved for job in self._starved)
        blocked = self._blocked if self._blocked and not self._blocked.done else None
        if not (starved or blocked):
            return None
        victims = [
            job
            for job in self.running
            if starved or job.paused or (blocked and job.level < blocked.level and job.rank > blocked.rank)
        ]
        return max((job for job in victims if job.evictable), key=lambda j: (j.paused, j.rank), default=None)

    def _preempt(self) -> bool:
        victim = self._victim()
        if victim is None:
            return False
        self._unlist(victim)
        victim.evict()
        bisect.insort(self.waiting, victim, key=_rank)
        self.preemptions += 1
        return True

    def _unlist(self, job: AnyJob) -> None:
        self.decoding.pop(job, None)
        for jobs in (self.prefilling, self.waiting):
            place = bisect.bisect_left(jobs, job.rank, key=_rank)
            if place < len(jobs) and jobs[place] is job:
                del jobs[place]

    def _close_leavers(self) -> None:
        oldest = self.in_flight[0].number if self.in_flight else self._next_step
        leaving, self._leaving = self._leaving, []
        for job in leaving:
            if job.last_step < oldest:
                job.close()
            else:
                self._leaving.append(job)

"""Packs jobs' passes into steps, under one token budget."""

import bisect
import itertools
from collections import deque
from operator import attrgetter

from tokenloom_executor.scheduling.job import Admission, Job
from tokenloom_executor.scheduling.pages import PagePool
from tokenloom_executor.scheduling.plan import Limits, Outcome
from tokenloom_executor.scheduling.step import Step

# Waiting this many steps is worth one level of priority.
AGEING_STEPS = 200
# The share of the budget that prefill may take in a step that also decodes.
PREFILL_SHARES = {"latency": 1 / 16, "balanced": 1 / 4, "throughput": 1.0}

_rank = attrgetter("rank")


class Scheduler:
    def __init__(self, limits: Limits, policy: str = "balanced") -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        # The engine lowers this to retry a step that was too large.
        self.budget = limits.rows
        # Whether a step may be planned while another is in flight.
        self.plans_ahead = True
        self.preemptions = 0
        self.in_flight: deque[Step] = deque()
        # A job is in one of these. Waiting jobs hold no pages, and the two lists are in order of rank.
        self.waiting: list[Job] = []
        self.filling: list[Job] = []
        self.steady: dict[Job, None] = {}
        self._prefill_share = PREFILL_SHARES[policy]
        self._next_step = 0
        self._serials = itertools.count()
        self._short_of_words = False
        self._leaving: list[Job] = []
        # From the last plan: running jobs that lacked a page, and the waiting job that lacked its pages.
        self._starved: list[Job] = []
        self._blocked: Job | None = None

    @property
    def running(self) -> list[Job]:
        return [*self.steady, *self.filling]

    @property
    def prefill_rows(self) -> int:
        """How many may join a step that also decodes."""
        return max(1, int(self.budget * self._prefill_share))

    def add(self, job: Job, admitted: bool = False) -> None:
        """`admitted` is for a job that brings its own pages."""
        job.rank = (self._next_step - job.level * AGEING_STEPS, next(self._serials))
        if admitted and not job.bulk:
            self.steady[job] = None
        else:
            bisect.insort(self.filling if admitted else self.waiting, job, key=_rank)

    def remove(self, job: Job) -> None:
        """Ends a job, which need not have been added. Harmless to repeat."""
        if job.done:
            return
        job.done = True
        self._unlist(job)
        self._leaving.append(job)
        if not self.in_flight:
            self._close_leavers()

    def plan(self) -> Step | None:
        """The next step, which is in flight until `retire` or `abandon`. None if nothing can run now."""
        if self.in_flight and (not self.plans_ahead or self._victim()):
            return None
        while True:
            preempted = self._preempt()
            step = self._pack()
            if step.entries:
                break
            if self.in_flight or not (preempted or self._victim()):
                return None
        for job, _, _ in step.entries:
            job.served = step.number
        self._next_step += 1
        self.in_flight.append(step)
        return step

    def retire(self, outcome: Outcome) -> None:
        """Hands the oldest step's outcome to its jobs."""
        for job, first, end in self.in_flight[0].entries:
            if not job.done:
                job.retire(outcome, first, end)
        self.in_flight.popleft()
        self._close_leavers()

    def abandon(self) -> None:
        """Takes back every step in flight, once the runner has let go of them."""
        for job in {job: None for step in self.in_flight for job, _, _ in step.entries}:
            if not job.done:
                job.rewind()
        self.in_flight.clear()
        self._close_leavers()

    def _pack(self) -> Step:
        step = Step(self._next_step, self.limits, self.budget)
        self._starved, self._blocked = [], None
        steady = list(self.steady)
        room = min(step.rows_left, step.draws_left)
        # Decoding goes first, but never shuts new work out altogether.
        share = max(1, room * 7 // 8) if self.waiting or self.filling else room
        if len(steady) > share or self._short_of_words:
            steady = [job for job in steady if not job.paused]
            steady.sort(key=lambda job: job.served - job.level * AGEING_STEPS)
        self._plan_each(step, steady[:share])

        allowance = self.prefill_rows if step.entries else step.rows_left
        withheld = max(0, step.rows_left - allowance)
        step.rows_left -= withheld
        self._plan_bulk(step)
        step.rows_left += withheld

        self._plan_each(step, steady[share:])
        self._short_of_words = step.words_left < self.limits.words // 2
        return step

    def _plan_each(self, step: Step, jobs: list[Job]) -> None:
        for job in jobs:
            if not (step.rows_left and step.draws_left):
                return
            if not (job.done or job.plan(step)):
                self._starved.append(job)

    def _plan_bulk(self, step: Step) -> None:
        """Goes on with admitted jobs and admits waiting ones, in one order of rank."""
        admitted = deque(self.filling)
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
                bisect.insort(self.filling, job, key=_rank)
            else:
                place = place + 1 if admission is Admission.NOT_YET else len(self.waiting)
                continue
            self._plan_each(step, [job])
            if not (job.done or job.bulk):
                self._unlist(job)
                self.steady[job] = None

    def _admit(self, job: Job) -> Admission:
        # Headroom for decoding to grow into, or a job might be preempted as soon as it was admitted.
        admission = job.admit(headroom=min(len(self.steady) // 4, self.pool.total // 32))
        if admission is Admission.NEEDS_PAGES:
            self._blocked = job
        return admission

    def _victim(self) -> Job | None:
        """The job to take pages from, if one that lacked pages in the last plan has the better claim."""
        starved = not self.pool.available and any(not job.done for job in self._starved)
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

    def _unlist(self, job: Job) -> None:
        self.steady.pop(job, None)
        for jobs in (self.filling, self.waiting):
            place = bisect.bisect_left(jobs, job.rank, key=_rank)
            if place < len(jobs) and jobs[place] is job:
                del jobs[place]

    def _close_leavers(self) -> None:
        oldest = self.in_flight[0].number if self.in_flight else self._next_step
        leaving, self._leaving = self._leaving, []
        for job in leaving:
            if job.served < oldest:
                job.close()
            else:
                self._leaving.append(job)

"""Packs jobs' passes into steps, under one token budget."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from tokenloom_executor.cache.manager import Admission, CacheManager
from tokenloom_executor.scheduling.images import FeatureCache
from tokenloom_executor.scheduling.job import AnyJob, Flow
from tokenloom_executor.scheduling.pages import Holdings
from tokenloom_executor.scheduling.plan import Limits, StepOutput
from tokenloom_executor.scheduling.rows import AGEING_STEPS, PrefillQueue, VirtualClock, decode_order
from tokenloom_executor.scheduling.step import Step

# The share of the budget that prefill may take in a step that also decodes.
PREFILL_SHARES = {"latency": 1 / 16, "balanced": 1 / 4, "throughput": 1.0}
# Steps are kept short for this many after two tenants met, so that neither waits long for the other's.
SHARED_STEPS = 1000
# Fewer rows than this would leave a short step bound by reading the weights.
SHORT_STEP_ROWS = 64


class ScheduledStep(Step):
    def __init__(self, number: int, limits: Limits, rows: int) -> None:
        super().__init__(limits, rows)
        self.number = number
        self.parts: dict[AnyJob, object] = {}


class Scheduler:
    def __init__(self, limits: Limits, policy: str = "balanced") -> None:
        self.limits = limits
        self.cache = CacheManager(limits.layout, limits.pages, limits.recurrent)
        self.features = FeatureCache(limits.tower) if limits.tower else None
        # Rows in a step. It is below the limit for a while after a step was too large.
        self.budget = limits.rows
        self.preemptions = 0
        self.in_flight: deque[ScheduledStep] = deque()
        self._queue = PrefillQueue(max(2048, 4 * limits.rows), self._new_rank)
        # A job is in one of these. Waiting jobs hold no pages.
        self.waiting, self.prefilling = self._queue.waiting, self._queue.prefilling
        self.decoding: dict[AnyJob, None] = {}
        self._decode_clock = VirtualClock()
        self._prefill_share = PREFILL_SHARES[policy]
        self._next_step = 0
        self._serials = itertools.count()
        self._crowded = False
        self._leaving: list[AnyJob] = []
        self._last_tenant: str | None = None
        self._shared_until = 0
        # Whether the last step was long enough that a newcomer should have the next one to itself.
        self._busy = False
        # The running jobs that lacked a page in the last plan.
        self._starved: list[AnyJob] = []
        # The waiting job with the best claim to the next pages, and whether the last plan found too few.
        self._blocked: AnyJob | None = None
        self._short = False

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

    def promised_pages(self) -> int:
        """How many sessions must leave, or a job that was accepted could never finish."""
        jobs = itertools.chain(self.decoding, self.prefilling, self.waiting)
        longest = max((max(job.length, job.flow.promised_tokens) for job in jobs), default=0)
        layout = self.limits.layout
        return -(-layout.blocks_needed(longest) // layout.groups) if longest else 0

    def set_budget(self, rows: int) -> None:
        self.budget = min(max(1, rows), self.limits.rows)

    def add(self, job: AnyJob, admitted: bool = False, had_turn: bool = False) -> None:
        """`admitted` is for a job that brings its own pages. With `had_turn`, running jobs go before it."""
        if had_turn:
            job.last_step = self._next_step - 1
        if self._last_tenant not in (None, job.flow.tenant):
            self._shared_until = self._next_step + SHARED_STEPS
        self._last_tenant, job.rank = job.flow.tenant, self._new_rank(job.level)
        if admitted and not job.prefilling:
            self.decoding[job] = None
        else:
            self._queue.add(job, admitted)

    def remove(self, job: AnyJob) -> None:
        """Ends a job, which need not have been added. Harmless to repeat."""
        if job.done:
            return
        job.done = True
        self._unlist(job)
        if job is self._blocked:
            self._blocked = None
        self._leaving.append(job)
        if not self.in_flight:
            self._close_leavers()

    def requeue(self, job: AnyJob) -> None:
        """Takes a running job's pages. It waits to be admitted again."""
        self._unlist(job)
        job.evict()
        self._queue.add(job, admitted=False)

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
        if self.features:
            step.plan.dropped_features = self.features.take_dropped()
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
        if self.features:
            self.features.forget_all()
        self.in_flight.clear()
        self._close_leavers()

    def _new_rank(self, level: int) -> tuple[int, int]:
        return self._next_step - level * AGEING_STEPS, next(self._serials)

    def _pack(self) -> ScheduledStep:
        step = ScheduledStep(self._next_step, self.limits, self.budget)
        self._starved, self._short = [], False
        shared, short_step = (
            self._next_step < self._shared_until,
            max(SHORT_STEP_ROWS, self.prefill_rows // 2),
        )
        if shared and self._busy and self.waiting:
            running = {job.flow.tenant for job in self.running}
            self._plan_prefill(step, self.prefill_rows, self._queue.flows.keys() - running)
            if step.parts:
                self._busy = False
                return step

        room = min(step.rows_left, step.draws_left)
        most = short_step if shared else len(self.decoding)
        # Decoding goes first, but leaves an eighth of the step for new work.
        share = min(most, max(1, room * 7 // 8) if self.waiting or self.prefilling else room)
        decoding: Iterator[AnyJob] = iter(list(self.decoding))
        if len(self.decoding) > share or self._crowded:
            decoding = decode_order([job for job in decoding if not job.paused], self._decode_clock)
        self._plan_each(step, itertools.islice(decoding, share))
        if self._queue.flows:
            self._plan_prefill(
                step, self.prefill_rows if step.parts or shared else self.budget, self._queue.flows
            )
        self._plan_each(step, itertools.islice(decoding, most - share))
        self._crowded, self._busy = step.crowded, len(step.plan.tokens) >= short_step
        return step

    def _plan_each(self, step: ScheduledStep, jobs: Iterable[AnyJob]) -> None:
        for job in jobs if step.rows_left and step.draws_left else ():
            if job.done:
                continue
            if (part := job.plan(step)) is not None:
                step.parts[job] = part
                if not (step.rows_left and step.draws_left):
                    return
            elif job.starved:
                self._starved.append(job)

    def _plan_prefill(self, step: ScheduledStep, rows: int, tenants: Iterable[str]) -> None:
        """Goes on with admitted jobs and admits waiting ones, for up to this many rows."""
        withheld = max(0, step.rows_left - rows)
        holdings: Holdings | None = None
        # False once a job that would only have joined its flow's prompt has found no room either.
        joining = True
        step.rows_left -= withheld

        def may_start(flow: Flow) -> bool:
            """Only one that holds less may overtake a blocked job, or a large job would never get in."""
            nonlocal holdings
            if self._blocked is None:
                return True
            if flow is self._blocked.flow:
                return not self._short
            holdings = holdings or self._holdings()
            if holdings.goes_before(flow, self._blocked.flow):
                return True
            return joining and holdings.may_join(flow, self._blocked)

        for job in self._queue.in_order(tenants, may_start) if step.rows_left and step.draws_left else ():
            if job in self.waiting:
                blocked = self._blocked
                if not self._admit(job):
                    took_place = blocked and self._blocked is job and job.flow is not blocked.flow
                    if (
                        holdings
                        and blocked
                        and took_place
                        and not holdings.goes_before(job.flow, blocked.flow)
                    ):
                        self._blocked, joining = blocked, False
                    continue
                if holdings:
                    holdings.add(job)
            if job.restoring:
                continue
            rows, draws = step.rows_left, step.draws_left
            self._plan_each(step, [job])
            if not (job.done or job.prefilling):
                self._queue.discard(job)
                self.decoding[job] = None
            if job in step.parts:
                self._queue.charge(job.flow, max(rows - step.rows_left, draws - step.draws_left))
            if not (step.rows_left and step.draws_left):
                break
        step.rows_left += withheld

    def _admit(self, job: AnyJob) -> bool:
        # Headroom for decoding to grow into, or a job might be preempted as soon as it was admitted.
        headroom = min(len(self.decoding) // 4, self.cache.total // 32)
        # Running jobs need the next free pages more than new ones do.
        admission = job.admit(self.cache.total if self._starved else headroom)
        if admission is Admission.ADMITTED:
            self._queue.admit(job)
        if admission is Admission.NEEDS_PAGES:
            self._blocked, self._short = job, True
        elif job is self._blocked:
            self._blocked = None
        return admission is Admission.ADMITTED

    def _victim_of_blocked(self) -> AnyJob | None:
        return self._holdings().victim(self._blocked) if self._short and self._blocked else None

    def _victim(self) -> AnyJob | None:
        """The job to take pages from, if one that lacked pages in the last plan has the better claim."""
        if any(not job.done and job.starved for job in self._starved):
            return self._holdings().victim(None)
        return self._victim_of_blocked()

    def _preempt(self) -> bool:
        before = self.preemptions
        # All at once, or running jobs would grow into each page as it was freed.
        while (victim := self._victim_of_blocked()) and self._blocked:
            self.requeue(victim)
            self.preemptions += 1
            self._starved = []
            self._admit(self._blocked)
        if victim := self._victim():
            self.requeue(victim)
            self.preemptions += 1
        return self.preemptions > before

    def _holdings(self) -> Holdings:
        return Holdings(self.running, self.limits.layout)

    def _unlist(self, job: AnyJob) -> None:
        if job in self.decoding:
            del self.decoding[job]
        else:
            self._queue.discard(job)

    def _close_leavers(self) -> None:
        oldest = self.in_flight[0].number if self.in_flight else self._next_step
        leaving, self._leaving = self._leaving, []
        for job in leaving:
            if job.last_step < oldest:
                job.close()
            else:
                self._leaving.append(job)

"""Whose turn it is, when there are more rows to run than fit in a step."""

import bisect
import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter

from tokenloom_executor.scheduling.job import AnyJob, Flow

# Within a tenant, waiting this many steps is worth one level of priority.
AGEING_STEPS = 200
# Between tenants, a level of priority multiplies the weight by this.
LEVEL_WEIGHT = 4.0
# A flow's turn at prefill lasts for this many jobs, or else for the queue's `turn_rows`.
TURN_JOBS = 8

_rank = attrgetter("rank")


class VirtualClock:
    """Start-time fair queueing over tenants. One that was idle goes first, but has saved nothing up."""

    def __init__(self) -> None:
        self._now = 0.0
        self._finish: dict[str, float] = {}

    def charge(self, flow: Flow, rows: int) -> None:
        self._now = max(self._now, self._finish.get(flow.tenant, 0.0))
        self._finish[flow.tenant] = self._now + rows / (flow.weight * LEVEL_WEIGHT**flow.level)

    def interleave(self, lines: Mapping[str, Iterator[AnyJob]]) -> Iterator[AnyJob]:
        """Merges each tenant's jobs. Charge for a job before asking for the next."""
        self._finish = {tenant: time for tenant, time in self._finish.items() if time > self._now}
        heap = sorted((self._finish.get(tenant, 0.0), tenant) for tenant in lines)
        while heap:
            tenant = heap[0][1]
            if (job := next(lines[tenant], None)) is None:
                heapq.heappop(heap)
            else:
                yield job
                heapq.heapreplace(heap, (self._finish.get(tenant, 0.0), tenant))


def decode_order(jobs: Iterable[AnyJob], clock: VirtualClock) -> Iterator[AnyJob]:
    """A tenant's flows take turns, and so do a flow's jobs. Each job that is taken is charged a row."""
    by_flow: dict[Flow, list[AnyJob]] = defaultdict(list)
    by_tenant: dict[str, list[tuple[int, AnyJob]]] = defaultdict(list)
    for job in sorted(jobs, key=attrgetter("last_step")):
        by_flow[job.flow].append(job)
    for flow, own in by_flow.items():
        last_turn = own[-1].last_step - flow.level * AGEING_STEPS
        by_tenant[flow.tenant] += enumerate(own, last_turn)
    lines = {
        tenant: (job for _, job in sorted(turns, key=lambda turn: turn[0]))
        for tenant, turns in by_tenant.items()
    }
    for job in clock.interleave(lines):
        clock.charge(job.flow, 1)
        yield job


class PrefillQueue:
    """The jobs that wait for pages or have prompts to run. A tenant's flows stand in order of rank."""

    def __init__(self, turn_rows: int, new_rank: Callable[[int], tuple[int, int]]) -> None:
        self.waiting: dict[AnyJob, None] = {}
        self.prefilling: dict[AnyJob, None] = {}
        self.flows: dict[str, list[Flow]] = {}
        self._turn_rows, self._new_rank = turn_rows, new_rank
        self._clock = VirtualClock()

    def add(self, job: AnyJob, admitted: bool) -> None:
        flow = job.flow
        if not (flow.waiting or flow.prefilling):
            self._enter(flow, job.rank)
        (self.prefilling if admitted else self.waiting)[job] = None
        bisect.insort(flow.prefilling if admitted else flow.waiting, job, key=_rank)

    def admit(self, job: AnyJob) -> None:
        del self.waiting[job]
        job.flow.waiting.remove(job)
        # A choice that finds its prompt cached runs no row, so rows alone would never end the turn.
        job.flow.turn += self._turn_rows // TURN_JOBS
        self.prefilling[job] = None
        bisect.insort(job.flow.prefilling, job, key=_rank)

    def discard(self, job: AnyJob) -> None:
        flow = job.flow
        for jobs, own in ((self.waiting, flow.waiting), (self.prefilling, flow.prefilling)):
            if job in jobs:
                del jobs[job]
                own.remove(job)
                if not (flow.waiting or flow.prefilling):
                    self._leave(flow)

    def in_order(self, tenants: Iterable[str], may_start: Callable[[Flow], bool]) -> Iterator[AnyJob]:
        """Charge for a job before asking for the next. Waiting jobs come only while `may_start` holds."""
        return self._clock.interleave({each: self._line(self.flows[each][:], may_start) for each in tenants})

    def charge(self, flow: Flow, rows: int) -> None:
        self._clock.charge(flow, rows)
        flow.turn += rows
        if flow.turn >= self._turn_rows and (flow.waiting or flow.prefilling):
            self._leave(flow)
            self._enter(flow, self._new_rank(flow.level))

    def _line(self, flows: list[Flow], may_start: Callable[[Flow], bool]) -> Iterator[AnyJob]:
        line = deque((flow, self._jobs(flow, may_start)) for flow in flows)
        while line:
            flow, jobs = line.popleft()
            rank = flow.rank
            for job in jobs:
                yield job
                if flow.rank != rank:
                    line.append((flow, jobs))
                    break

    def _jobs(self, flow: Flow, may_start: Callable[[Flow], bool]) -> Iterator[AnyJob]:
        yield from flow.prefilling[:]
        for job in flow.waiting[:] if may_start(flow) else ():
            if not may_start(flow):
                return
            if not job.done:
                yield job

    def _enter(self, flow: Flow, rank: tuple[int, int]) -> None:
        flow.rank, flow.turn = rank, 0
        bisect.insort(self.flows.setdefault(flow.tenant, []), flow, key=_rank)

    def _leave(self, flow: Flow) -> None:
        line = self.flows[flow.tenant]
        del line[bisect.bisect_left(line, flow.rank, key=_rank)]
        if not line:
            del self.flows[flow.tenant]

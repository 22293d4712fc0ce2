"""Who holds the pages, and so who gets the next ones and who gives some up."""

from collections import defaultdict

from tokenloom_executor.cache.specs import CacheLayout
from tokenloom_executor.scheduling.job import AnyJob, Flow


class Holdings:
    """The blocks of the running jobs, by tenant and by flow.

    The prompt that a flow's jobs share counts once for the tenant, and not at all between its flows.
    Otherwise each call would be cut down to one choice, which frees next to nothing.
    """

    def __init__(self, running: list[AnyJob], layout: CacheLayout) -> None:
        self._layout = layout
        # Each job's blocks, without the shared ones.
        self._own: dict[AnyJob, int] = {}
        self._held: dict[str | Flow, int] = defaultdict(int)
        for job in running:
            self.add(job)

    def add(self, job: AnyJob) -> None:
        if blocks := job.blocks:
            flow, held = job.flow, self._held
            own = self._own[job] = blocks - flow.shared_blocks
            held[flow.tenant] += own if held[flow] else blocks
            held[flow] += own

    def goes_before(self, flow: Flow, other: Flow) -> bool:
        """Whether it has the better claim to the next pages."""
        if _outranks(flow, other) or _outranks(other, flow):
            return flow.level > other.level
        return self._claim(flow) < self._claim(other)

    def may_join(self, flow: Flow, blocked: AnyJob) -> bool:
        """Whether its prompt is there for one more job, which `blocked` wouldn't then preempt."""
        has_prompt = flow.shared_blocks and self._held[flow]
        return bool(has_prompt) and not self._yields(flow, 0, blocked.flow, self._needed(blocked))

    def victim(self, blocked: AnyJob | None) -> AnyJob | None:
        """The job that should make room for `blocked`, or with None for a running job that needs a page."""
        own, jobs = self._own, list(self._own)
        if paused := [job for job in jobs if job.paused]:
            return max(paused, key=lambda job: job.rank)
        if blocked is not None:
            needed = self._needed(blocked)
            jobs = [job for job in jobs if self._yields(job.flow, own[job], blocked.flow, needed)]
        if not jobs:
            return None
        # Leaving out each one's largest job lets every tenant and flow keep one, for as long as all can.
        largest: dict[str | Flow, int] = defaultdict(int)
        for job in jobs:
            flow = job.flow
            largest[flow] = max(largest[flow], own[job])
            largest[flow.tenant] = max(largest[flow.tenant], own[job] + flow.shared_blocks)
        spare = {holder: self._held[holder] - blocks for holder, blocks in largest.items()}
        last = max(jobs, key=lambda job: (spare[job.flow.tenant] / job.flow.weight, job.rank))
        peers = [job for job in jobs if job.flow.tenant == last.flow.tenant and job.level <= last.level]
        return max(peers, key=lambda job: (spare[job.flow], job.rank))

    def _claim(self, flow: Flow) -> tuple[float, int, tuple[int, int]]:
        return self._held[flow.tenant] / flow.weight, self._held[flow], flow.rank

    def _needed(self, job: AnyJob) -> int:
        shared = job.flow.shared_blocks if self._held[job.flow] else 0
        return self._layout.blocks_needed(job.length) + job.state_blocks - shared

    def _yields(self, flow: Flow, blocks: int, other: Flow, needed: int) -> bool:
        """A share is taken only from one that would still hold more, so that it is never taken back."""
        held, left = self._held, self._held[flow] - blocks
        if flow.tenant != other.tenant:
            # A flow's last job takes the prompt with it.
            kept = held[flow.tenant] - blocks - (0 if left else flow.shared_blocks)
            return kept / flow.weight >= (held[other.tenant] + needed) / other.weight
        if _outranks(other, flow):
            return True
        return flow is not other and flow.level <= other.level and left >= held[other] + needed


def _outranks(flow: Flow, other: Flow) -> bool:
    """Within a tenant a higher priority comes first, until the lower has waited long enough."""
    return flow.level > other.level and flow.tenant == other.tenant and flow.rank < other.rank

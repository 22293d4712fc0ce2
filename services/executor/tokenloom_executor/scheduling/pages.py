"""Who holds the pages, and so who gets the next ones and who gives some up."""

from collections import defaultdict

from tokenloom_executor.cache.specs import CacheLayout
from tokenloom_executor.scheduling.job import AnyJob, Flow


class Holdings:
    """The blocks of the running jobs, by tenant and by flow. A shared block counts for each holder."""

    def __init__(self, running: list[AnyJob], layout: CacheLayout) -> None:
        self._layout = layout
        self._jobs: list[AnyJob] = []
        self._held: dict[str | Flow, int] = defaultdict(int)
        for job in running:
            self.add(job)

    def add(self, job: AnyJob) -> None:
        if blocks := job.blocks:
            self._jobs.append(job)
            self._held[job.flow.tenant] += blocks
            self._held[job.flow] += blocks

    def claim(self, flow: Flow) -> tuple[float, int, tuple[int, int]]:
        """The lower it is, the better the flow's claim to more."""
        return self._held[flow.tenant] / flow.weight, self._held[flow], flow.rank

    def victim(self, blocked: AnyJob | None) -> AnyJob | None:
        """The job that should make room for `blocked`, or with None for a running job that needs a page."""
        jobs = self._jobs
        if paused := [job for job in jobs if job.paused]:
            return max(paused, key=lambda job: job.rank)
        if blocked is not None:
            needed = self._layout.blocks_needed(blocked.length) + blocked.state_blocks
            jobs = [job for job in jobs if self._yields_to(job, blocked, needed)]
        if not jobs:
            return None
        # Leaving out each one's largest job lets every tenant and flow keep one, for as long as all can.
        largest: dict[str | Flow, int] = defaultdict(int)
        for job in jobs:
            for holder in (job.flow.tenant, job.flow):
                largest[holder] = max(largest[holder], job.blocks)
        spare = {holder: self._held[holder] - blocks for holder, blocks in largest.items()}
        last = max(jobs, key=lambda job: (spare[job.flow.tenant] / job.flow.weight, job.rank))
        peers = [job for job in jobs if job.flow.tenant == last.flow.tenant and job.level <= last.level]
        return max(peers, key=lambda job: (spare[job.flow], job.rank))

    def _yields_to(self, job: AnyJob, blocked: AnyJob, needed: int) -> bool:
        """A share is taken only from one that would still hold more, so that it is never taken back."""
        held, own, other = self._held, job.flow, blocked.flow
        if own.tenant != other.tenant:
            return (held[own.tenant] - job.blocks) / own.weight >= (
                held[other.tenant] + needed
            ) / other.weight
        if job.level < blocked.level and job.rank > blocked.rank:
            return True
        return (
            own is not other and job.level <= blocked.level and held[own] - job.blocks >= held[other] + needed
        )

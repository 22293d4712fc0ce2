"""What a session's commands read and change."""

from concurrent.futures import Future
from itertools import count

from tokenloom.v1 import common_pb2, session_pb2
from tokenloom_common.failures import bad_field
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.manager import CacheManager
from tokenloom_executor.cache.resources import ResourcePool
from tokenloom_executor.cache.specs import AttentionSpec, CacheLayout
from tokenloom_executor.engine import Engine
from tokenloom_executor.scheduling.job import Flow
from tokenloom_executor.scheduling.sampling import TokenRange
from tokenloom_executor.sessions.history import History
from tokenloom_executor.sessions.imports import ImportedSnapshots
from tokenloom_executor.sessions.leases import Leases
from tokenloom_executor.sessions.snapshot_store import SnapshotStore
from tokenloom_executor.sessions.snapshots import Snapshots
from tokenloom_executor.sessions.stored_pages import StoredPages
from tokenloom_executor.sessions.transaction import HandleTable

MAX_IN_FLIGHT = 256


class SharedState:
    """What all of an executor's sessions have in common."""

    def __init__(self, engine: Engine, settings: ExecutorSettings) -> None:
        self.engine, self.scheduler = engine, engine.scheduler
        self.idle_seconds = settings.session_idle_seconds
        limits = engine.runner.limits
        self.max_pages = int(limits.pages * settings.session_share)
        self._pages: dict[str, ResourcePool] = {}
        # A manager with no KV memory behind it hands out the spare states. An embedding is never overwritten
        # where it is, so half of them are for the new values.
        states = CacheManager(CacheLayout.of([AttentionSpec(1, 1)]), limits.spare_states)
        self.embeddings = ResourcePool("embedding", states, states.total // 2, first_state=limits.blocks)
        self.park_seconds = settings.session_park_seconds
        # None with no store.
        self.stored_pages: StoredPages | None = None
        store, cache = None, self.scheduler.cache
        if cache.tiers and cache.tiers.store:
            self.stored_pages = StoredPages(cache, cache.tiers)
            store = SnapshotStore(
                cache.tiers.store, self.stored_pages, self.scheduler, settings.snapshot_seconds
            )
        self.snapshots = Snapshots(engine, settings.snapshot_seconds, store)
        # Ends at the registry's next look at all sessions, a few times a second.
        self.next_sweep: Future[None] = Future()
        self.leases = Leases(engine)
        # The rows of those open passes that have several, and are still scheduled as decoding.
        self.small_rows = 0

    def pages_of(self, tenant: str) -> ResourcePool:
        if tenant not in self._pages:
            cache, promised = self.scheduler.cache, self.scheduler.promised_pages
            self._pages[tenant] = ResourcePool("page", cache, self.max_pages, promised=promised)
        return self._pages[tenant]

    def describe(self) -> session_pb2.SessionInfo:
        return session_pb2.SessionInfo(
            max_pages=self.max_pages, max_in_flight=MAX_IN_FLIGHT, idle_timeout_seconds=self.idle_seconds
        )


class SessionState:
    def __init__(
        self, shared: SharedState, name: str, tenant: str, weight: float, token_range: TokenRange
    ) -> None:
        self.shared, self.name, self.tenant, self.token_range = shared, name, tenant, token_range
        self.pages, self.embeddings = HandleTable(shared.pages_of(tenant)), HandleTable(shared.embeddings)
        self.history, self.imports = History(), ImportedSnapshots()
        self.order = count(1)
        # Whether its frontend could replay it.
        self.logged = True
        self._weight = weight
        self._flows: dict[int, Flow] = {}

    def flow(self, priority: common_pb2.Priority) -> Flow:
        """A session gets one share at each priority, however many queues it has."""
        if priority not in self._flows:
            self._flows[priority] = Flow(self.tenant, self._weight, priority)
        return self._flows[priority]

    def table(self, kind: session_pb2.ResourceKind, field: str) -> HandleTable:
        if kind == session_pb2.RESOURCE_KIND_KV_PAGE:
            return self.pages
        if kind == session_pb2.RESOURCE_KIND_EMBEDDING:
            return self.embeddings
        raise bad_field(field, f"must be RESOURCE_KIND_KV_PAGE or RESOURCE_KIND_EMBEDDING, not {kind}")

"""All of an executor's sessions and snapshots."""

import time
from dataclasses import dataclass

from tokenloom.executor.v1 import executor_pb2
from tokenloom.internal.executor_settings import ExecutorSettings
from tokenloom.internal.failures import RequestError
from tokenloom.v1 import session_pb2
from tokenloom_executor.engine import Engine
from tokenloom_executor.link import Link
from tokenloom_executor.scheduling.pages import PagePool
from tokenloom_executor.sessions.cells import Store
from tokenloom_executor.sessions.leases import Leases
from tokenloom_executor.sessions.session import Session
from tokenloom_executor.sessions.snapshots import Snapshots

MAX_IN_FLIGHT = 256
SWEEP_SECONDS = 0.2


@dataclass(frozen=True)
class SessionLimits:
    share: float = ExecutorSettings.session_share
    idle_seconds: int = ExecutorSettings.session_idle_seconds
    snapshot_seconds: int = ExecutorSettings.snapshot_seconds

    @classmethod
    def of(cls, settings: ExecutorSettings) -> "SessionLimits":
        return cls(settings.session_share, settings.session_idle_seconds, settings.snapshot_seconds)


class Sessions:
    """Lives on the engine's thread, but for `describe` and `add_stats`."""

    def __init__(self, engine: Engine, limits: SessionLimits) -> None:
        self.engine = engine
        pool, states = engine.scheduler.pool, engine.runner.limits.spare_states
        self.pages = Store("page", pool, int(pool.total * limits.share))
        # An embedding is never overwritten where it is, so half of the rows are for the new values.
        self.embeddings = Store("embedding", PagePool(states), states // 2, first=pool.total)
        self.snapshots = Snapshots(limits.snapshot_seconds)
        self.leases = Leases(engine)
        # The rows of open passes that have several, and still go with decoding.
        self.small_rows = 0
        self._idle_seconds = limits.idle_seconds
        self._open: dict[Session, None] = {}
        # Those with a request to start.
        self.pending: dict[Session, None] = {}
        self._next_sweep = 0.0
        engine.chores.append(self._advance)

    def describe(self) -> session_pb2.SessionInfo:
        return session_pb2.SessionInfo(
            max_pages=self.pages.quota, max_in_flight=MAX_IN_FLIGHT, idle_timeout_seconds=self._idle_seconds
        )

    def add_stats(self, response: executor_pb2.GetStatsResponse) -> None:
        # Each copy of a dict is one operation, which the engine's thread can't interrupt.
        for session in self._open.copy():
            response.stats.sessions[session.name] = len(set(session.pages.cells.copy().values()))
        for (tenant, _), snapshot in self.snapshots.held.copy().items():
            response.stats.snapshots.append(snapshot.description)
            response.snapshot_tenants.append(tenant)

    def receive(self, link: Link, message: executor_pb2.LinkRequest) -> None:
        for new in message.new_sessions:
            link.work[new.id] = opened = Session(self, link, new)
            self._open[opened] = None
        for entry in message.session_requests:
            if isinstance(session := link.work.get(entry.session_id), Session):
                session.receive(entry.request)

    def close(self, name: str) -> None:
        session = next((session for session in self._open if session.name == name), None)
        if session is None:
            raise RequestError("SESSION", f"there is no session {name!r}")
        session.end(RequestError("CLOSED", "an operator closed the session"))

    def forget(self, session: Session) -> None:
        del self._open[session]
        self.pending.pop(session, None)

    def _advance(self) -> None:
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + SWEEP_SECONDS
            self._sweep(now)
        for session in list(self.pending):
            session.advance()
            if not session.pending:
                del self.pending[session]
        self.leases.release_unused()

    def _sweep(self, now: float) -> None:
        self.snapshots.expire(now)
        for session in list(self._open):
            if not session.unanswered and now - session.last_active > self._idle_seconds:
                session.end(RequestError("IDLE", f"the session sent no request in {self._idle_seconds} s"))

"""All of an executor's sessions."""

import time
from concurrent.futures import Future

from tokenloom.v1 import admin_pb2
from tokenloom_common.failures import RequestError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.engine import Engine
from tokenloom_executor.sessions.session import SessionLists
from tokenloom_executor.sessions.state import SharedState

SWEEP_SECONDS = 0.2


class SessionRegistry(SessionLists):
    """Lives on the engine's thread, but for `add_stats`."""

    def __init__(self, engine: Engine, settings: ExecutorSettings) -> None:
        super().__init__()
        self.shared = SharedState(engine, settings)
        self._next_sweep = 0.0
        engine.chores.append(self._advance)

    def close(self, name: str) -> None:
        session = next((session for session in self.open if session.state.name == name), None)
        if session is None:
            raise RequestError("SESSION", f"there is no session {name!r}")
        session.end(RequestError("CLOSED", "an operator closed the session"))

    def add_stats(self, stats: admin_pb2.ExecutorStats) -> None:
        # Each copy of a dict is one operation, which the engine's thread can't interrupt.
        for session in self.open.copy():
            stats.sessions[session.state.name] = len(set(session.state.pages.resources.copy().values()))
        stats.snapshots.extend(each.description for each in self.shared.snapshots.held.copy().values())

    def _advance(self) -> None:
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + SWEEP_SECONDS
            self._sweep(now)
        for session in list(self.pending):
            session.advance()
            if not session.pending:
                del self.pending[session]
        self.shared.leases.release_unused()

    def _sweep(self, now: float) -> None:
        self.shared.snapshots.expire(now)
        swept, self.shared.next_sweep = self.shared.next_sweep, Future()
        swept.set_result(None)
        seconds = self.shared.idle_seconds
        for session in list(self.open):
            if not session.unanswered and now - session.last_active > seconds:
                session.end(RequestError("IDLE", f"the session sent no request in {seconds} s"))
            else:
                session.park_if_idle(now)

"""Adapters for passes. Taking one from the store needs another thread, so a run of passes shares a lease."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenloom.v1 import common_pb2
from tokenloom_executor.engine import Engine
from tokenloom_executor.sessions.transaction import NotYet

if TYPE_CHECKING:
    from tokenloom_executor.adapters.arena import Lease


@dataclass
class SharedLease:
    future: "Future[Lease]"
    users: int = 0

    def slot(self) -> int:
        if not self.future.done():
            raise NotYet
        return self.future.result().slot


class Leases:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held: dict[bytes, SharedLease] = {}

    def take(self, adapter: common_pb2.Adapter) -> SharedLease:
        """The caller is one of its `users`, until it counts itself out."""
        key = adapter.SerializeToString()
        if key not in self._held:
            self._held[key] = SharedLease(self._engine.runner.lease(adapter))
            self._held[key].future.add_done_callback(lambda _: self._engine.post(lambda: None))
        self._held[key].users += 1
        return self._held[key]

    def release_unused(self) -> None:
        for key in [key for key, lease in self._held.items() if not lease.users]:
            future = self._held.pop(key).future
            if not (future.cancel() or future.exception()):
                future.result().release()

"""One request's changes to its session's handles, which can be taken back until it has succeeded.

A queue starts a request while the one before is still on the device. Three rules make that safe:
- Only that queue sees a changed handle. Others wait until the change is final.
- A written slot isn't written again. The handle moves to a copy, so a lost step can always be run again.
- A request holds every resource that it touches until its last step has retired.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from google.rpc import code_pb2

from tokenloom_common.failures import RequestError, bad_field
from tokenloom_executor.cache.resources import Resource, ResourcePool

# Forks take no pages, so the quota alone doesn't bound a session's memory.
MAX_HANDLES = 1 << 18

T = TypeVar("T")


class NotYet(Exception):
    """The request must be tried again after the next step."""


class Locked(NotYet):
    """It names a handle that another queue is changing."""


@dataclass
class HandleTable:
    """A session's handles of one kind."""

    pool: ResourcePool
    resources: dict[int, Resource] = field(default_factory=dict)
    # For each handle with changes that aren't final: their queue, and how many there are.
    locks: dict[int, tuple[int, int]] = field(default_factory=dict)


class Transaction:
    def __init__(self, queue: int) -> None:
        self._queue = queue
        # Whether a request before it on its queue may still fail.
        self.ahead = False
        # Block copies to make before anything else, as (target, source).
        self.copies: list[tuple[int, int]] = []
        # Handles that were moved, with the resource that each had.
        self._moves: list[tuple[HandleTable, int, Resource | None]] = []
        # Resources that are written where they are, with the slots that each had and those that it loses.
        self._writes: list[tuple[Resource, int, int]] = []
        self._locked: list[tuple[HandleTable, int]] = []
        self._used: list[Resource] = []
        self._freed: list[Resource] = []

    @property
    def destructive(self) -> bool:
        return any(spoiled for _, _, spoiled in self._writes)

    def find(self, table: HandleTable, handles: Sequence[int], name: str) -> list[Resource]:
        handles = bounded(handles, MAX_HANDLES, name)
        self._check_locks(table, handles)
        try:
            return [table.resources[handle] for handle in handles]
        except KeyError as error:
            message = f"{name} names {table.pool.noun} {error.args[0]}, which this session doesn't hold"
            raise RequestError("HANDLE", message, field=name, handle=error.args[0]) from None

    def use(self, resources: list[Resource]) -> None:
        for resource in resources:
            resource.users += 1
        self._used += resources

    def require_new(self, table: HandleTable, handles: Sequence[int], name: str) -> None:
        handles = bounded(handles, MAX_HANDLES, name)
        require_distinct(handles, name)
        self._check_locks(table, handles)
        if taken := table.resources.keys() & handles:
            message = f"{name} names {table.pool.noun} {min(taken)}, which this session already holds"
            raise RequestError("HANDLE", message, code_pb2.ALREADY_EXISTS, field=name, handle=min(taken))
        if len(table.resources) + len(handles) > MAX_HANDLES:
            message = f"a session can have at most {MAX_HANDLES} handles of a kind"
            raise RequestError("OUT_OF_PAGES", message, limit=MAX_HANDLES)

    def bind(self, table: HandleTable, handle: int, resource: Resource | None) -> None:
        if (old := table.resources.get(handle)) is not None:
            self.use([old])
            old.recallable += 1
            if resource is None:
                # It may yet come back, so its place in the quota can't go to anyone else.
                old.own()
                self._freed.append(old)
        self._lock(table, handle)
        self._moves.append((table, handle, old))
        _rebind(table, handle, resource)

    def write(
        self, table: HandleTable, handle: int, filled: int, cleared: int = 0, in_place: bool = True
    ) -> Resource:
        """The resource to write the `filled` slots to. Comes before `use`, and after `find`.

        With `in_place`, written slots are overwritten after all when the pool has no resource to spare.
        """
        old, pool = table.resources[handle], table.pool
        touched = filled | cleared
        kept, spoiled = old.written & ~touched, old.written & touched
        if old.owners > 1:
            pool.require_room(1)
        if old.owners > 1 or ((spoiled or old.recallable) and pool.manager.available):
            resource = pool.take()
            self.bind(table, handle, resource)
            if kept:
                self.copies += resource.copies_from(old)
                if resource.inputs and old.inputs:
                    resource.inputs.copy(old.inputs, kept)
        elif old.recallable and any(moved is old for _, _, moved in self._moves):
            # Two of its own handles shared the resource, so there is nobody to wait for.
            raise pool.shortage(1, "other requests leave none free")
        elif old.recallable or (spoiled and (old.users or self.ahead or not in_place)):
            raise NotYet
        else:
            resource, old.record = old, None
            self._lock(table, handle)
            self._writes.append((resource, resource.written, spoiled))
        resource.written = kept | filled
        return resource

    def commit(self) -> None:
        for table, handle in self._locked:
            queue, count = table.locks.pop(handle)
            if count > 1:
                table.locks[handle] = queue, count - 1
        for _, _, old in self._moves:
            if old is not None:
                old.recallable -= 1
        for resource in self._freed:
            resource.disown()
        self._locked, self._moves, self._writes, self._freed = [], [], [], []

    def undo(self, ran: bool) -> None:
        """Later transactions of the queue must have been undone."""
        for resource, written, spoiled in self._writes:
            resource.written = written & ~spoiled if ran else written
        for table, handle, old in reversed(self._moves):
            _rebind(table, handle, old)
        self.copies = []
        self.commit()

    def release(self) -> None:
        for resource in self._used:
            resource.stop_using()
        self._used = []

    def _check_locks(self, table: HandleTable, handles: Sequence[int]) -> None:
        if table.locks and any(table.locks[h][0] != self._queue for h in table.locks.keys() & handles):
            raise Locked

    def _lock(self, table: HandleTable, handle: int) -> None:
        _, count = table.locks.get(handle, (0, 0))
        table.locks[handle] = self._queue, count + 1
        self._locked.append((table, handle))


def bounded(entries: Sequence[T], most: int, name: str) -> Sequence[T]:
    """Comes before any walk over a client's list, which the engine's thread would spend seconds on."""
    if len(entries) > most:
        raise bad_field(name, f"must have at most {most} entries, not {len(entries)}")
    return entries[:]


def require_distinct(handles: Sequence[int], name: str) -> None:
    if len(set(handles)) < len(handles):
        raise bad_field(name, f"names handle {Counter(handles).most_common(1)[0][0]} twice")


def unwritten(name: str, what: str) -> RequestError:
    return RequestError("UNWRITTEN", f"{name} reads {what}, which hasn't been written", field=name)


def unsupported(name: str, deed: str) -> RequestError:
    message = (
        f"{name} {deed}, but this model has recurrent layers, whose state sums up all rows in their order"
    )
    return RequestError("UNSUPPORTED", message, field=name)


def _rebind(table: HandleTable, handle: int, resource: Resource | None) -> None:
    old = table.resources.pop(handle, None)
    if resource is not None:
        table.resources[handle] = resource
        resource.own()
    if old is not None:
        old.disown()

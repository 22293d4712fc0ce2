"""One request's changes to its session's handles, which can be taken back until it has succeeded.

A queue starts a request while the one before is still on the device. Three rules make that safe:
- Only that queue sees a changed handle. Others wait until the change is final.
- A written slot isn't written again. The handle moves to a copy, so a lost step can always be run again.
- A request holds every cell that it touches until its last step has retired.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from grpc import StatusCode

from tokenloom.internal.failures import RequestError, bad_field
from tokenloom_executor.sessions.cells import Cell, Store, stop_using

# Forks take no pages, so the quota alone doesn't bound a session's memory.
MAX_HANDLES = 1 << 18

T = TypeVar("T")


class NotYet(Exception):
    """The request must be tried again after the next step."""


class Locked(NotYet):
    """It names a handle that another queue is changing."""


@dataclass
class Table:
    """A session's handles of one kind."""

    store: Store
    cells: dict[int, Cell] = field(default_factory=dict)
    # For each handle with changes that aren't final: their queue, and how many there are.
    locks: dict[int, tuple[int, int]] = field(default_factory=dict)


class Transaction:
    def __init__(self, queue: int) -> None:
        self._queue = queue
        # Whether a request before it on its queue may still fail.
        self.ahead = False
        # Page copies to make before anything else, as (target, source).
        self.copies: list[tuple[int, int]] = []
        # Handles that were moved, with the cell that each had.
        self._moves: list[tuple[Table, int, Cell | None]] = []
        # Cells that are written where they are, with the slots that each had and those that it loses.
        self._writes: list[tuple[Cell, int, int]] = []
        self._locked: list[tuple[Table, int]] = []
        self._used: list[Cell] = []
        self._freed: list[Cell] = []

    @property
    def destructive(self) -> bool:
        return any(spoiled for _, _, spoiled in self._writes)

    def find(self, table: Table, handles: Sequence[int], name: str) -> list[Cell]:
        handles = bounded(handles, MAX_HANDLES, name)
        self._check_locks(table, handles)
        try:
            return [table.cells[handle] for handle in handles]
        except KeyError as error:
            message = f"{name} names {table.store.noun} {error.args[0]}, which this session doesn't hold"
            raise RequestError("HANDLE", message, field=name, handle=error.args[0]) from None

    def use(self, cells: list[Cell]) -> None:
        for cell in cells:
            cell.users += 1
        self._used += cells

    def require_new(self, table: Table, handles: Sequence[int], name: str) -> None:
        handles = bounded(handles, MAX_HANDLES, name)
        require_distinct(handles, name)
        self._check_locks(table, handles)
        if taken := table.cells.keys() & handles:
            message = f"{name} names {table.store.noun} {min(taken)}, which this session already holds"
            raise RequestError("HANDLE", message, StatusCode.ALREADY_EXISTS, field=name, handle=min(taken))
        if len(table.cells) + len(handles) > MAX_HANDLES:
            message = f"a session can have at most {MAX_HANDLES} handles of a kind"
            raise RequestError("OUT_OF_PAGES", message, limit=MAX_HANDLES)

    def bind(self, table: Table, handle: int, cell: Cell | None) -> None:
        if (old := table.cells.get(handle)) is not None:
            self.use([old])
            old.recallable += 1
            if cell is None:
                # It may yet come back, so its place in the quota can't go to anyone else.
                old.own()
                self._freed.append(old)
        self._lock(table, handle)
        self._moves.append((table, handle, old))
        _rebind(table, handle, cell)

    def write(self, table: Table, handle: int, filled: int, cleared: int = 0, in_place: bool = True) -> Cell:
        """The cell to write the `filled` slots to. Comes before `use`, and after `find`.

        With `in_place`, written slots are overwritten after all when the pool has no cell to spare.
        """
        old, store = table.cells[handle], table.store
        touched = filled | cleared
        kept, spoiled = old.written & ~touched, old.written & touched
        if old.owners > 1:
            store.require_room(1)
        if old.owners > 1 or ((spoiled or old.recallable) and store.pool.available):
            cell = store.take()
            self.bind(table, handle, cell)
            if kept:
                self.copies.append((cell.index, old.index))
        elif old.recallable and any(moved is old for _, _, moved in self._moves):
            # Two of its own handles shared the cell, so there is nobody to wait for.
            raise store.shortage(1, "other requests leave none free")
        elif old.recallable or (spoiled and (old.users or self.ahead or not in_place)):
            raise NotYet
        else:
            cell = old
            self._lock(table, handle)
            self._writes.append((cell, cell.written, spoiled))
        cell.written = kept | filled
        return cell

    def commit(self) -> None:
        for table, handle in self._locked:
            queue, count = table.locks.pop(handle)
            if count > 1:
                table.locks[handle] = queue, count - 1
        for _, _, old in self._moves:
            if old is not None:
                old.recallable -= 1
        for cell in self._freed:
            cell.disown()
        self._locked, self._moves, self._writes, self._freed = [], [], [], []

    def undo(self, ran: bool) -> None:
        """Later transactions of the queue must have been undone."""
        for cell, written, spoiled in self._writes:
            cell.written = written & ~spoiled if ran else written
        for table, handle, old in reversed(self._moves):
            _rebind(table, handle, old)
        self.copies = []
        self.commit()

    def release(self) -> None:
        stop_using(self._used)
        self._used = []

    def _check_locks(self, table: Table, handles: Sequence[int]) -> None:
        if table.locks and any(table.locks[h][0] != self._queue for h in table.locks.keys() & handles):
            raise Locked

    def _lock(self, table: Table, handle: int) -> None:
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


def _rebind(table: Table, handle: int, cell: Cell | None) -> None:
    old = table.cells.pop(handle, None)
    if cell is not None:
        table.cells[handle] = cell
        cell.own()
    if old is not None:
        old.disown()

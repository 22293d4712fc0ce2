"""What a handle stands for: a KV page, or a row of the state table."""

from collections.abc import Iterable

from tokenloom.internal.failures import RequestError
from tokenloom_executor.scheduling.pages import PagePool


class Cell:
    __slots__ = ("index", "owners", "recallable", "store", "users", "written")

    def __init__(self, store: "Store", index: int) -> None:
        self.store = store
        self.index = index
        # One bit for each slot that may be read. The others hold whatever the last holder left.
        self.written = 0
        # Handles and snapshots.
        self.owners = 0
        # Requests that haven't left the device yet, and those among them whose failure would give the cell
        # back to a handle.
        self.users = 0
        self.recallable = 0

    @property
    def leading_slots(self) -> int:
        """How many are written before the first that isn't."""
        return (self.written ^ (self.written + 1)).bit_length() - 1

    def own(self) -> None:
        if not self.owners:
            self.store.pool.pinned += 1
        self.owners += 1

    def disown(self) -> None:
        self.owners -= 1
        if not self.owners:
            self.store.pool.pinned -= 1
            self.release_if_unheld()

    def release_if_unheld(self) -> None:
        if not (self.owners or self.users):
            self.store.pool.release([self.index - self.store.first])


def stop_using(cells: Iterable[Cell]) -> None:
    for cell in cells:
        cell.users -= 1
        if not cell.owners:
            cell.release_if_unheld()


class Store:
    """The cells of one kind. At most `quota` have an owner, among all sessions and snapshots."""

    def __init__(self, noun: str, pool: PagePool, quota: int, first: int = 0) -> None:
        self.noun = noun
        self.pool = pool
        self.quota = quota
        self.first = first

    def take(self) -> Cell:
        return Cell(self, self.first + self.pool.take())

    def require_room(self, count: int) -> None:
        pinned, available = self.pool.pinned, self.pool.available
        if pinned + count > self.quota:
            raise self.shortage(
                count, f"sessions and snapshots hold {pinned} of the {self.quota} that they may"
            )
        if count > available:
            raise self.shortage(count, f"other requests leave {available} free")

    def shortage(self, count: int, cause: str) -> RequestError:
        message = f"no room for {count} more {self.noun}{'' if count == 1 else 's'}: {cause}"
        return RequestError("OUT_OF_PAGES", message, limit=self.quota)

"""What a session's handle stands for: a KV page, or the hidden state of an embedding.

A session's page keeps its block in every group, windowed or not, since its client may go back to any slot.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.inputs import PageInputs
from tokenloom_executor.cache.manager import BlockTables, CacheManager
from tokenloom_kernels.layout import PAGE_SIZE


class PoolBusy(RequestError):
    """Sessions may have the pages, but running requests hold some of them."""

    def __init__(self, error: RequestError, manager: CacheManager, missing: int) -> None:
        super().__init__(error.reason, error.message, **error.metadata)
        self.manager, self.missing = manager, missing


class PageRecord(NamedTuple):
    """A copy of a page in the store."""

    key: bytes
    # Until this time, it will outlast a session that goes idle.
    fresh: float


class Resource:
    __slots__ = (
        "_manager",
        "_pool",
        "blocks",
        "inputs",
        "owners",
        "parked",
        "recallable",
        "record",
        "users",
        "written",
    )

    def __init__(self, pool: "ResourcePool") -> None:
        self._pool = pool
        self._manager = manager = pool.manager
        self.take_blocks()
        # One bit for each slot that may be read. The others hold whatever the last holder left.
        self.written = 0
        # On a recurrent model: what was run in each slot.
        self.inputs = None if manager.states is None else PageInputs(manager.states)
        # How many handles and snapshots name it.
        self.owners = 0
        # How many commands in flight touch it, and how many would give it back to a handle by failing.
        self.users = 0
        self.recallable = 0
        # A parked page has no blocks, and doesn't count as pinned. A write makes its record out of date.
        self.parked = False
        self.record: PageRecord | None = None

    @property
    def leading_slots(self) -> int:
        """How many are written before the first that isn't."""
        return (self.written ^ (self.written + 1)).bit_length() - 1

    def copies_from(self, source: "Resource") -> Iterable[tuple[int, int]]:
        """For `Step.copy_blocks`."""
        return zip(self.blocks, source.blocks, strict=True)

    def take_blocks(self) -> None:
        self.blocks = [self._manager.pool.take() for _ in range(self._manager.layout.groups)]

    def park(self) -> None:
        """Its blocks stay cached under its record's key."""
        for address, block in zip(self._addresses(), self.blocks, strict=False):
            self._manager.pool.publish(address, block)
        self._manager.pool.release(self.blocks)
        self._manager.pinned -= bool(self.owners)
        self.blocks, self.parked = [], True

    def unpark(self) -> None:
        """It counts as pinned again. It gets blocks from `reclaim` or `take_blocks`."""
        self._manager.pinned += bool(self.owners)
        self.parked = False

    def reclaim(self) -> bool:
        """Takes back the blocks that it had, if all are still cached."""
        pool = self._manager.pool
        found = [block for block in map(pool.find, self._addresses()) if block is not None]
        if len(found) == self._manager.layout.groups:
            self.blocks = found
            for block in found:
                pool.share(block)
        pool.forget(found)
        return bool(self.blocks)

    def own(self) -> None:
        self._manager.pinned += not (self.owners or self.parked)
        self._pool.owned += not self.owners
        self.owners += 1

    def disown(self) -> None:
        self.owners -= 1
        self._manager.pinned -= not (self.owners or self.parked)
        self._pool.owned -= not self.owners
        self._release_if_unheld()

    def stop_using(self) -> None:
        self.users -= 1
        if not self.owners:
            self._release_if_unheld()

    def _release_if_unheld(self) -> None:
        if not (self.owners or self.users):
            self._manager.pool.release(self.blocks)
            for address in self._addresses():
                self._manager.pool.forget_key(address)
            if self.inputs:
                self.inputs.clear()

    def _addresses(self) -> list[tuple[bytes, int]]:
        groups = range(self._manager.layout.groups)
        return [(self.record.key, group) for group in groups] if self.record else []


class ResourcePool:
    """The resources of one kind. At most `quota` have an owner, among all sessions and snapshots.

    Each tenant takes pages through a pool of its own, from the same manager, and may own at most `limit`.
    """

    def __init__(
        self,
        noun: str,
        manager: CacheManager,
        quota: int,
        first_state: int = 0,
        promised: Callable[[], int] = int,
    ) -> None:
        self.noun = noun
        self.manager = manager
        self.quota = quota
        self.limit: int | None = None
        self.owned = 0
        self._first_state, self._promised = first_state, promised

    def take(self) -> Resource:
        return Resource(self)

    def state_of(self, embedding: Resource) -> int:
        return self._first_state + embedding.blocks[0]

    def require_room(self, count: int) -> None:
        if self.limit is not None and self.owned + count > self.limit:
            cause = f"the tenant's sessions and snapshots hold {self.owned} of its {self.limit} session_pages"
            raise RequestError("QUOTA", self.shortage(count, cause).message, limit=self.limit)
        self.require_share(count)
        if count > (available := self.manager.available):
            raise PoolBusy(
                self.shortage(count, f"other requests leave {available} free"),
                self.manager,
                count - available,
            )

    def require_share(self, count: int) -> None:
        """Whether sessions may hold this many more, even if other requests have them just now."""
        if (pinned := self.manager.pinned) + count > self.quota:
            raise self.shortage(count, f"sessions and snapshots hold {pinned} of their {self.quota}")
        if pinned + count + (promised := self._promised()) > self.manager.total:
            raise self.shortage(
                count, f"a request that is under way needs {promised} of the {self.manager.total}"
            )

    def shortage(self, count: int, cause: str) -> RequestError:
        message = f"no room for {count} more {self.noun}{'' if count == 1 else 's'}: {cause}"
        return RequestError("OUT_OF_PAGES", message, limit=self.quota)


def block_tables(pages: Iterable[Resource]) -> BlockTables:
    return BlockTables(zip(*(page.blocks for page in pages), strict=True))


def pool_slots(places: Sequence[tuple[Resource, int]]) -> list[list[int]]:
    """For each group, where each (page, offset) lies in the pool."""
    slots = ([block * PAGE_SIZE + offset for block in page.blocks] for page, offset in places)
    return list(map(list, zip(*slots, strict=True)))

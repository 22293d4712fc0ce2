"""What a session's handle stands for: a KV page, or the hidden state of an embedding.

A session's page keeps its block in every group, windowed or not, since its client may go back to any slot.
"""

from collections.abc import Callable, Iterable, Sequence

from tokenloom_common.failures import RequestError
from tokenloom_executor.cache.inputs import PageInputs
from tokenloom_executor.cache.manager import BlockTables, CacheManager
from tokenloom_kernels.layout import PAGE_SIZE


class Resource:
    __slots__ = ("_manager", "_pool", "blocks", "inputs", "owners", "recallable", "users", "written")

    def __init__(self, pool: "ResourcePool") -> None:
        self._pool = pool
        self._manager = manager = pool.manager
        self.blocks = [manager.pool.take() for _ in range(manager.layout.groups)]
        # One bit for each slot that may be read. The others hold whatever the last holder left.
        self.written = 0
        # On a recurrent model: what was run in each slot.
        self.inputs = manager.states and PageInputs(manager.states)
        # How many handles and snapshots name it.
        self.owners = 0
        # How many commands in flight touch it, and how many would give it back to a handle by failing.
        self.users = 0
        self.recallable = 0

    @property
    def leading_slots(self) -> int:
        """How many are written before the first that isn't."""
        return (self.written ^ (self.written + 1)).bit_length() - 1

    def copies_from(self, source: "Resource") -> Iterable[tuple[int, int]]:
        """For `Step.copy_blocks`."""
        return zip(self.blocks, source.blocks, strict=True)

    def own(self) -> None:
        self._manager.pinned += not self.owners
        self._pool.owned += not self.owners
        self.owners += 1

    def disown(self) -> None:
        self.owners -= 1
        self._manager.pinned -= not self.owners
        self._pool.owned -= not self.owners
        self._release_if_unheld()

    def stop_using(self) -> None:
        self.users -= 1
        if not self.owners:
            self._release_if_unheld()

    def _release_if_unheld(self) -> None:
        if not (self.owners or self.users):
            self._manager.pool.release(self.blocks)
            if self.inputs:
                self.inputs.clear()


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
        pinned, available = self.manager.pinned, self.manager.available
        if self.limit is not None and self.owned + count > self.limit:
            cause = f"the tenant's sessions and snapshots hold {self.owned} of its {self.limit} session_pages"
            raise RequestError("QUOTA", self.shortage(count, cause).message, limit=self.limit)
        if pinned + count > self.quota:
            raise self.shortage(count, f"sessions and snapshots hold {pinned} of their {self.quota}")
        if count > available:
            raise self.shortage(count, f"other requests leave {available} free")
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

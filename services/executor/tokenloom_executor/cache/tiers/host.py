"""The host tier: slots of host memory, found by address and evicted least recently used first."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenloom_executor.cache.pool import BlockPool, Fence
from tokenloom_executor.cache.tiers.counts import TierCounts
from tokenloom_executor.cache.tiers.memory import STATE, Address, Bytes, Item, PoolMemory, kind_of


class _HostCopy(NamedTuple):
    kind: int
    to_host: bool
    place: int
    slot: int


class HostTier:
    """Copies are noted, and start together in `flush`. They keep their order, so no slot is held for one."""

    def __init__(self, memory: PoolMemory, device: Sequence[BlockPool], slots: Sequence[int]) -> None:
        self._memory, self._device = memory, device
        self._rows = memory.allocate(slots)
        self.pools = [BlockPool(count) for count in slots]
        self.overlaps = memory.overlaps
        self.counts = TierCounts("host")
        # Whether it could hold all that the pool does.
        self.covers_pool = slots[0] >= device[0].total
        # Goes up with each `clear`, so that what was on its way by then isn't kept.
        self.epoch = 0
        self._copies: list[_HostCopy] = []
        self._actions: list[Callable[[], object]] = []
        self._flushed: deque[tuple[Fence | None, list[Callable[[], object]]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._actions or self._flushed)

    def pool(self, group: int) -> BlockPool:
        return self.pools[kind_of(group)]

    def size(self, group: int) -> int:
        return self._memory.sizes[kind_of(group)]

    def row(self, group: int, slot: int) -> Bytes:
        """Another thread may use it from `after_copies` on, for as long as the slot is held."""
        row: Bytes = self._rows[kind_of(group)][slot]
        return row

    def find(self, address: Address) -> int | None:
        return self.pool(address[1]).find(address)

    def find_in_device(self, address: Address) -> int | None:
        key, group = address
        name: Hashable = key if group == STATE else address
        return self._device[kind_of(group)].find(name)

    def hold(self, address: Address) -> int | None:
        """The record's slot, if it has one."""
        if (slot := self.find(address)) is not None:
            self.pool(address[1]).share(slot)
        return slot

    def release(self, group: int, slot: int) -> None:
        self.pool(group).release([slot])

    def save(self, item: Item) -> int | None:
        """Holds the record's slot, and fills it from the pool if it is new. None if every slot is held."""
        pool = self.pool(item.group)
        if (slot := self.hold(item.address)) is None and pool.available:
            pool.publish(item.address, slot := pool.take())
            self._copies.append(_HostCopy(kind_of(item.group), True, item.place, slot))
            self.counts.written_bytes += self.size(item.group)
        return slot

    def load(self, item: Item, slot: int) -> None:
        """Copies a held slot to the pool, and releases it."""
        self._copies.append(_HostCopy(kind_of(item.group), False, item.place, slot))
        self.release(item.group, slot)

    def forget(self, address: Address) -> None:
        self.pool(address[1]).forget_key(address)

    def clear(self) -> None:
        self.epoch += 1
        for pool in self.pools:
            pool.forget_all()

    def after_copies(self, action: Callable[[], object]) -> None:
        """Runs `action` in a `flush`, once every copy noted so far has ended."""
        self._actions.append(action)

    def flush(self) -> None:
        copies, actions, self._copies, self._actions = self._copies, self._actions, [], []
        for (kind, to_host), group in groupby(copies, key=lambda copy: (copy.kind, copy.to_host)):
            run = list(group)
            self._memory.copy(kind, [copy.place for copy in run], [copy.slot for copy in run], to_host)
        fence = self._memory.fence() if copies or actions else None
        if fence is not None:
            for copy in copies:
                self._device[copy.kind].fences[copy.place] = fence
        if actions:
            self._flushed.append((fence, actions))
        while self._flushed and ((fence := self._flushed[0][0]) is None or fence.passed()):
            for action in self._flushed.popleft()[1]:
                action()

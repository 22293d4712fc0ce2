"""Takes records from the pool to host memory and the store, behind the step loop."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice

from tokenloom_executor.cache.tiers.client import BATCH_BYTES, Space, StoreClient
from tokenloom_executor.cache.tiers.host import HostTier
from tokenloom_executor.cache.tiers.loads import Post
from tokenloom_executor.cache.tiers.memory import Address, Item, kind_of

# The most records to mark as used in one call.
_TOUCH_BATCH = 2048

Batch = list[tuple[Address, int]]


@dataclass(eq=False)
class SessionSave:
    """Blocks that a session holds until it hears whether all of them are in the store."""

    unwritten: deque[Item]
    seconds: float
    done: Callable[[bool], None]
    writes: int = 0
    failed: bool = False


class Saver:
    """A prefix waits in line by its address alone and holds no memory. If it is evicted first, it is lost."""

    def __init__(
        self, host: HostTier, store: StoreClient | None, post: Post, eager: bool, most_waiting: int
    ) -> None:
        """With `eager`, host memory is a tier in its own right, and doesn't wait for the store."""
        self._host, self._store, self._post = host, store, post
        self._eager, self._most_waiting = eager, most_waiting
        self._to_copy: dict[Address, None] = {}
        self._to_write: OrderedDict[Address, None] = OrderedDict()
        self._to_touch: OrderedDict[Address, None] = OrderedDict()
        self._touching = False
        self.sessions: list[SessionSave] = []
        # By kind: how many more slots may be with the store's writer. This bounds its queue.
        self._room = [pool.total // 2 for pool in host.pools]

    @property
    def waiting(self) -> bool:
        writable = self._store and self._store.writable
        return bool(self._to_copy or self.sessions or (writable and (self._to_write or self._to_touch)))

    def add(self, address: Address) -> None:
        """It has been computed, and published in the pool."""
        if self._eager:
            self._to_copy[address] = None
        self._write_later(address)

    def keep(self, addresses: Iterable[Address]) -> None:
        """Marks records as used, the last most recently. One that a tier has lost is written again."""
        host = self._host
        for address in addresses:
            if (slot := host.hold(address)) is not None:
                host.release(address[1], slot)
            elif host.find_in_device(address) is None:
                continue
            elif self._eager and host.covers_pool:
                self._to_copy[address] = None
            if self._store:
                self._to_touch[address] = None
                self._to_touch.move_to_end(address)
                if len(self._to_touch) > self._most_waiting:
                    self._to_touch.popitem(last=False)

    def clear(self) -> None:
        for line in (self._to_copy, self._to_write, self._to_touch):
            line.clear()

    def pump(self) -> None:
        host, copying, self._to_copy = self._host, self._to_copy, {}
        for address in copying:
            if (slot := self._hold(address)) is None:
                host.counts.dropped_writes += 1
            else:
                host.release(address[1], slot)
        if not (store := self._store):
            return
        for save in self.sessions[:]:
            self._pump_session(save, store.writable)
        while store.writable and (batch := self._next_prefixes()):
            host.after_copies(partial(self._write, Space.PREFIXES, batch))
        # After the writes, or a sequence's last pages would seem more recently used than its first.
        if self._to_touch and store.writable and not (self._to_write or self._touching):
            self._touching, addresses = True, list(islice(self._to_touch, _TOUCH_BATCH))
            for address in addresses:
                del self._to_touch[address]
            host.after_copies(partial(self._touch, addresses))

    def _write_later(self, address: Address) -> None:
        if self._store:
            self._to_write[address] = None
            if len(self._to_write) > self._most_waiting:
                self._to_write.popitem(last=False)
                self._store.counts.dropped_writes += 1

    def _hold(self, address: Address) -> int | None:
        if (place := self._host.find_in_device(address)) is None:
            return self._host.hold(address)
        return self._host.save(Item(*address, place))

    def _has_room(self, group: int, batch_size: int) -> bool:
        fits = not batch_size or batch_size + self._host.size(group) <= BATCH_BYTES
        return bool(fits and self._room[kind_of(group)] and self._host.pool(group).available)

    def _next_prefixes(self) -> Batch:
        assert self._store
        batch, size = [], 0
        while self._to_write and self._has_room(next(iter(self._to_write))[1], size):
            address, _ = self._to_write.popitem(last=False)
            if (slot := self._hold(address)) is None:
                self._store.counts.dropped_writes += 1
                continue
            self._room[kind_of(address[1])] -= 1
            batch.append((address, slot))
            size += self._host.size(address[1])
        return batch

    def _pump_session(self, save: SessionSave, writable: bool) -> None:
        if save.unwritten and (save.failed or not writable):
            save.failed = True
            save.unwritten.clear()
        while save.unwritten and self._has_room(save.unwritten[0].group, 0):
            batch, size = [], 0
            while save.unwritten and self._has_room(save.unwritten[0].group, size):
                item = save.unwritten.popleft()
                slot = self._host.save(item)
                assert slot is not None
                self._room[kind_of(item.group)] -= 1
                batch.append((item.address, slot))
                size += self._host.size(item.group)
            save.writes += 1
            self._host.after_copies(partial(self._write, Space.SESSIONS, batch, save))
        if not (save.unwritten or save.writes):
            self.sessions.remove(save)
            self._host.after_copies(partial(save.done, not save.failed))

    def _write(self, space: Space, batch: Batch, save: SessionSave | None = None) -> None:
        host, store = self._host, self._store
        assert store

        def answered(answer: "Future[bool | None]") -> None:
            if save:
                save.writes -= 1
                save.failed |= not answer.result()
            elif not answer.result():
                store.counts.dropped_writes += len(batch)

        def finished() -> None:
            for (_, group), slot in batch:
                self._room[kind_of(group)] += 1
                host.release(group, slot)

        rows = [(address, host.row(address[1], slot)) for address, slot in batch]
        writing = store.write(space, rows, save.seconds if save else None, partial(self._post, finished))
        writing.add_done_callback(lambda answer: self._post(partial(answered, answer)))

    def _touch(self, addresses: list[Address]) -> None:
        assert self._store

        def answered(answer: "Future[list[bool] | None]") -> None:
            self._touching = False
            # A sequence is touched from its end, and is better written from its start.
            for address, there in reversed(list(zip(addresses, answer.result() or (), strict=False))):
                if not there:
                    self._write_later(address)

        self._store.touch(addresses).add_done_callback(lambda answer: self._post(partial(answered, answer)))

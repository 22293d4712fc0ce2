"""Brings records into the pool, from host memory or through it."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from tokenloom_executor.cache.tiers.client import BATCH_BYTES, Space, StoreClient
from tokenloom_executor.cache.tiers.host import HostTier
from tokenloom_executor.cache.tiers.memory import Item, kind_of

# These bound how long a step waits: for the copies to be started, and unless they overlap it, to be made.
_TURN_RECORDS = 512
_TURN_BYTES = 128 << 20

Post = Callable[[Callable[[], None]], None]


class TierLoad:
    """The records that one sequence or session is waiting for. It ends at the first that is missing."""

    def __init__(self, space: Space, epoch: int, done: Callable[["TierLoad"], None]) -> None:
        # If the host tier's epoch has moved on, the cache has been cleared, and must not get these back.
        self.space, self.epoch, self.done = space, epoch, done
        # An item goes from `unread`, through a read, to a held slot in `ready`, and then has `arrived`.
        self.unread: deque[Item] = deque()
        self.reads = 0
        self.ready: deque[tuple[Item, int]] = deque()
        self.arrived: list[Item] = []
        self.missing: list[Item] = []
        self.cancelled = False


class Loader:
    def __init__(self, host: HostTier, store: StoreClient | None, post: Post) -> None:
        self._host, self._store, self._post = host, store, post
        self.loads: list[TierLoad] = []
        # By kind: how many more slots may be with the store's readers.
        self._room = [pool.total // 2 for pool in host.pools]

    def start(self, space: Space, items: Iterable[Item], done: Callable[[TierLoad], None]) -> TierLoad:
        self.loads.append(load := TierLoad(space, self._host.epoch, done))
        for item in items:
            if (slot := self._host.hold(item.address)) is None:
                load.unread.append(item)
            else:
                load.ready.append((item, slot))
                self._host.counts.hits += 1
                self._host.counts.read_bytes += self._host.size(item.group)
        return load

    def cancel(self, load: TierLoad) -> None:
        """No later copy goes to its blocks, and `done` isn't called."""
        load.cancelled = True
        for item, slot in load.ready:
            self._host.release(item.group, slot)
        load.ready.clear()
        if load in self.loads:
            self.loads.remove(load)

    def pump(self) -> None:
        records = size = 0
        for load in self.loads[:]:
            while load.ready and records < _TURN_RECORDS and (self._host.overlaps or size < _TURN_BYTES):
                item, slot = load.ready.popleft()
                self._host.load(item, slot)
                load.arrived.append(item)
                records, size = records + 1, size + self._host.size(item.group)
            if load.unread and not (self._store and self._store.readable):
                load.missing += load.unread
            if load.missing:
                load.unread.clear()
            while batch := self._next_batch(load):
                load.reads += 1
                self._host.after_copies(partial(self._read, load, batch))
            if not (load.unread or load.reads or load.ready):
                self.loads.remove(load)
                self._host.after_copies(partial(_finish, load))

    def _next_batch(self, load: TierLoad) -> list[tuple[Item, int]]:
        batch, size = [], 0
        while load.unread and size < BATCH_BYTES:
            group = load.unread[0].group
            if not (self._room[kind_of(group)] and self._host.pool(group).available):
                break
            self._room[kind_of(group)] -= 1
            batch.append((load.unread.popleft(), self._host.pool(group).take()))
            size += self._host.size(group)
        return batch

    def _read(self, load: TierLoad, batch: list[tuple[Item, int]]) -> None:
        assert self._store
        host = self._host

        def answered(answer: "Future[list[bool] | None]") -> None:
            load.reads -= 1
            for (item, slot), hit in zip(batch, answer.result() or [False] * len(batch), strict=True):
                if hit and load.epoch == host.epoch:
                    host.pool(item.group).publish(item.address, slot)
                if hit and not load.cancelled:
                    load.ready.append((item, slot))
                    continue
                host.release(item.group, slot)
                load.missing.append(item)

        def finished() -> None:
            for item, slot in batch:
                self._room[kind_of(item.group)] += 1
                host.release(item.group, slot)

        # The reader has a hold of its own, since it may still write to a slot after its deadline.
        for item, slot in batch:
            host.pool(item.group).share(slot)
        rows = [(item.address, host.row(item.group, slot)) for item, slot in batch]
        reading = self._store.read(load.space, rows, partial(self._post, finished))
        reading.add_done_callback(lambda answer: self._post(partial(answered, answer)))


def _finish(load: TierLoad) -> None:
    if not load.cancelled:
        load.done(load)

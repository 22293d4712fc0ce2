"""The tiers as the cache manager, sessions and the engine use them."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial

from tokenloom_executor.cache.tiers.client import Space, StoreClient
from tokenloom_executor.cache.tiers.counts import TierCounts
from tokenloom_executor.cache.tiers.host import HostTier
from tokenloom_executor.cache.tiers.loads import Loader, TierLoad
from tokenloom_executor.cache.tiers.memory import Address, Item
from tokenloom_executor.cache.tiers.saves import Saver, SessionSave

Search = Future[set[Address] | None]


class Tiers:
    """Used on the engine's thread, but for `store`. Callbacks run in a later `pump`, never in the call."""

    def __init__(
        self, host: HostTier, store: StoreClient | None, wake: Callable[[], None], eager: bool, pool_size: int
    ) -> None:
        """Any thread may call `wake`, which asks for a `pump`. `pool_size` counts blocks and states."""
        self.host, self.store, self._wake = host, store, wake
        self.restored_tokens = 0
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._loader = Loader(host, store, self._post)
        self._saver = Saver(
            host, store, self._post, eager, pool_size + sum(pool.total for pool in host.pools)
        )
        # Those under way, by their first and last records. A request's choices ask the same.
        self._searches: dict[tuple[Address, Address], Search] = {}
        # How many clearings of the store are under way. What it holds meanwhile must not come back.
        self._clearings = 0

    @property
    def counts(self) -> list[TierCounts]:
        return [self.host.counts, *([self.store.counts] if self.store else [])]

    @property
    def awaited(self) -> bool:
        """Whether some job is waiting for records, which have a deadline of their own."""
        return bool(self._loader.loads or self._searches or self._saver.sessions or self.host.busy)

    @property
    def needs_pump(self) -> bool:
        """Whether copies are to start or to end, of which no other thread will tell."""
        return self.host.busy or any(load.ready for load in self._loader.loads)

    @property
    def idle(self) -> bool:
        busy = self.awaited or self._saver.waiting or (self.store and not self.store.idle)
        return not busy and self._inbox.empty()

    def pump(self) -> None:
        """Runs before each plan, and a few times a second when there is none."""
        if self.store:
            self.store.watch()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        self._loader.pump()
        self._saver.pump()
        self.host.flush()

    def drain(self, seconds: float) -> None:
        """Before an exit: gives the writes that are waiting this long."""
        deadline = time.monotonic() + seconds
        while not self.idle and time.monotonic() < deadline:
            self.pump()
            time.sleep(0.001)

    # The prefix cache.

    def write_behind(self, address: Address) -> None:
        self._saver.add(address)

    def keep(self, addresses: Iterable[Address]) -> None:
        self._saver.keep(addresses)

    def search(self, pages: Sequence[Sequence[Address]], least: int) -> Search | None:
        """See `StoreClient.search`. None if there is no store to ask just now."""
        if not (self.store and self.store.readable) or self._clearings:
            return None
        if (search := self._searches.get(ends := (pages[0][0], pages[-1][0]))) is None:
            search = self._searches[ends] = self.store.search(pages, least)
            search.add_done_callback(lambda _: self._post(partial(self._searches.__delitem__, ends)))
        return search

    def restore(self, items: Iterable[Item], done: Callable[[TierLoad], None]) -> TierLoad:
        self._wake()
        return self._loader.start(Space.PREFIXES, items, done)

    def cancel(self, load: TierLoad) -> None:
        self._loader.cancel(load)

    def withdraw(self, addresses: Sequence[Address], space: Space = Space.PREFIXES) -> None:
        for address in addresses:
            self.host.forget(address)
        if store := self.store:
            self._after_writes(partial(store.remove, space, addresses))

    def clear(self) -> "Future[bool]":
        """Empties host memory, and the store of this model's prefixes. False if the store failed."""
        self.host.clear()
        self._saver.clear()
        cleared: Future[bool] = Future()

        def answered(answer: "Future[bool | None]") -> None:
            self._clearings -= 1
            cleared.set_result(bool(answer.result()))

        if store := self.store:
            self._clearings += 1
            self._after_writes(
                lambda: store.clear().add_done_callback(lambda answer: self._post(partial(answered, answer)))
            )
        else:
            cleared.set_result(True)
        return cleared

    # Sessions' pages. What a key stands for must never change, since host memory may still have it.

    def save(self, items: Iterable[Item], seconds: float, done: Callable[[bool], None]) -> None:
        """Keeps blocks in the store for this long. They must stay held and unwritten until `done`."""
        assert self.store
        self._saver.sessions.append(SessionSave(deque(items), seconds, done))
        self._wake()

    def load(self, items: Iterable[Item], done: Callable[[bool], None]) -> None:
        """Fills blocks with what `save` kept. They must stay held, and out of any step, until `done`."""
        self._loader.start(Space.SESSIONS, items, lambda load: done(not load.missing))
        self._wake()

    def delete(self, items: Iterable[Item]) -> None:
        self.withdraw([item.address for item in items], Space.SESSIONS)

    def _after_writes(self, change: Callable[[], object]) -> None:
        """A write is handed to the store only when its copies have ended, and this must not overtake it."""
        self.host.after_copies(change)
        self._wake()

    def _post(self, action: Callable[[], None]) -> None:
        self._inbox.put(action)
        self._wake()

"""Takes sessions' pages, and the recurrent states that go with them, to the store and back."""

from collections.abc import Iterable, Sequence
from functools import partial

from tokenloom_executor.cache.manager import CacheManager
from tokenloom_executor.cache.resources import Resource
from tokenloom_executor.cache.tiers.memory import STATE, Item
from tokenloom_executor.cache.tiers.tiers import Tiers
from tokenloom_executor.sessions.tasks import callback, result

# A page, and the key of its record.
Keyed = tuple[bytes, Resource]


class StoredPages:
    """The caller holds the pages until a call ends."""

    def __init__(self, cache: CacheManager, tiers: Tiers) -> None:
        self._states, self._groups, self._tiers = cache.states, cache.layout.groups, tiers

    async def save(self, pages: Sequence[Keyed], seconds: float) -> bool:
        return not pages or await result(callback(partial(self._tiers.save, _items(pages), seconds)))

    async def load(self, pages: Sequence[Keyed]) -> bool:
        return not pages or await result(callback(partial(self._tiers.load, _items(pages))))

    def delete(self, keys: Iterable[bytes]) -> None:
        if items := [Item(key, group, 0) for key in keys for group in range(self._groups)]:
            self._tiers.delete(items)

    async def save_states(self, owner: bytes, pages: Sequence[Resource], seconds: float) -> list[int]:
        """Those at the ends of the pages' sequences, if they are cached. Returns their rows' serials.

        They only save time: a pass that finds none computes it again from the pages' inputs.
        """
        pool, saved = self._states, []
        for serial in _last_rows(pages):
            # One that is held may be one that a step has yet to write.
            if pool and pool.spare and (state := pool.find(serial)) is not None and not pool.holders(state):
                pool.share(state)
                if await result(callback(partial(self._tiers.save, [_state(owner, serial, state)], seconds))):
                    saved.append(serial)
                pool.release([state])
        return saved

    async def load_states(self, owner: bytes, serials: Iterable[int]) -> None:
        pool = self._states
        for serial in serials:
            if pool and pool.spare and pool.find(serial) is None:
                state = pool.take()
                if await result(callback(partial(self._tiers.load, [_state(owner, serial, state)]))):
                    pool.publish(serial, state)
                pool.release([state])

    def delete_states(self, owner: bytes, serials: Iterable[int]) -> None:
        if items := [_state(owner, serial, 0) for serial in serials]:
            self._tiers.delete(items)


def _items(pages: Sequence[Keyed]) -> list[Item]:
    return [Item(key, group, block) for key, page in pages for group, block in enumerate(page.blocks)]


def _state(owner: bytes, serial: int, state: int) -> Item:
    return Item(owner + b"state %d" % serial, STATE, state)


def _last_rows(pages: Sequence[Resource]) -> set[int]:
    rows = [
        row
        for page in pages
        if page.inputs
        for slot, row in enumerate(page.inputs.slots)
        if row and page.written >> slot & 1
    ]
    return {row.serial for row in rows} - {row.previous for row in rows}

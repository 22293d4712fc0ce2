"""One sequence's search of the tiers, and the loading of what it finds there."""

from array import array
from collections.abc import Callable

from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.cache.tiers.loads import TierLoad
from tokenloom_executor.cache.tiers.memory import Address, Item
from tokenloom_executor.cache.tiers.tiers import Search, Tiers

# In a lookup's result, it stands for a block or a state that only a tier has.
IN_TIER = -1
# A sequence gives up on the store after this many loads have fallen short.
_MOST_FAILURES = 3


class Restorer:
    def __init__(self, tiers: Tiers, keys: PrefixKeys, groups: list[int]) -> None:
        """`groups` ends with STATE on a recurrent model."""
        self._tiers, self._keys, self._groups = tiers, keys, groups
        self._load: TierLoad | None = None
        # Records that the store claimed to have and didn't give.
        self._missing: set[Address] = set()
        self._failures = 0
        # The question put to the store, the pages that it is about, and the answer.
        self._search: Search | None = None
        self._searched = range(0)
        self._stored: set[Address] = set()
        self._epoch = tiers.host.epoch

    @property
    def loading(self) -> bool:
        return self._load is not None

    def find(self, address: Address, in_pool: int | None) -> int | None:
        """The record's place in the pool, or else IN_TIER if a tier has it."""
        if in_pool is None and (address in self._stored or self._tiers.host.find(address) is not None):
            return IN_TIER
        return in_pool

    def update(self) -> bool:
        """Takes the store's answer, if one has come. False while it is awaited."""
        if self._epoch != self._tiers.host.epoch:
            self._forget_search()
        if self._search is not None and self._search.done():
            self._stored, self._search = (self._search.result() or set()) - self._missing, None
        return self._search is None

    def search(self, tokens: "array[int]", pages: range, known: int) -> bool:
        """Asks the store for these pages, unless it has been asked. True if an answer is now awaited.

        The search doesn't stop within the first `known` pages, which this executor has records of.
        """
        if pages.start in self._searched or self._failures >= _MOST_FAILURES:
            return False
        self._searched = pages
        self._search = self._tiers.search(
            [self.addresses(tokens, page) for page in pages], known - pages.start
        )
        return self._search is not None

    def addresses(self, tokens: "array[int]", page: int) -> list[Address]:
        key = self._keys.page(tokens, page)
        return [(key, group) for group in self._groups]

    def load(self, items: list[Item], done: Callable[[list[Item], bool], None]) -> None:
        """`done` gets the items to publish, and whether all have arrived."""

        def finished(load: TierLoad) -> None:
            self._load = None
            self._failures += bool(load.missing)
            self._missing.update(item.address for item in load.missing)
            done(load.arrived if load.epoch == self._tiers.host.epoch else [], not load.missing)

        self._load = self._tiers.restore(items, finished)

    def release(self, tokens: "array[int]", pages: int) -> None:
        """The sequence has left the pool. The tiers will evict it from its end, as the pool does."""
        if self._load is not None:
            self._tiers.cancel(self._load)
        self._load = None
        self._forget_search()
        self._tiers.keep(each for page in reversed(range(pages)) for each in self.addresses(tokens, page))

    def withdraw(self, tokens: "array[int]", pages: int) -> None:
        self._tiers.withdraw([each for page in range(pages) for each in self.addresses(tokens, page)])

    def _forget_search(self) -> None:
        self._search, self._searched, self._stored = None, range(0), set()
        self._epoch = self._tiers.host.epoch

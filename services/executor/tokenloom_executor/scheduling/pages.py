"""The KV pages: who holds them, and which can be found again by key."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible


class PagePool:
    """A page is free, held, or cached: held by nobody but still under a key, until its space is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        # Keys that running jobs are about to publish, with each job's level of priority.
        self.promised: dict[bytes, int] = {}
        # Pages that preemption can't win back, because sessions and snapshots hold them.
        self.pinned = 0
        self._holders = [0] * total
        # A stack, so that memory which was never needed is never touched.
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}
        self._keys_by_page: dict[int, list[bytes]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def take(self) -> int:
        """A page to write to, evicting the least recently used if need be. One must be available."""
        if not self._free:
            self.forget([next(iter(self._cached))])
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        if not self._holders[page]:
            del self._cached[page]
        self._holders[page] += 1

    def release(self, pages: Reversible[int]) -> None:
        # Last page first, so that a sequence is evicted from its end and the rest stays usable.
        for page in reversed(pages):
            if not self._holders[page]:
                raise AssertionError(f"page {page} was released twice")
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys_by_page:
                self._cached[page] = None
            else:
                self._free.append(page)

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def publish(self, key: bytes, page: int) -> None:
        """Offers a held page, whose writes have all retired, to later requests."""
        self.promised.pop(key, None)
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._keys_by_page.setdefault(page, []).append(key)

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            for key in self._keys_by_page.pop(page, ()):
                del self._page_by_key[key]
            if page in self._cached:
                del self._cached[page]
                self._free.append(page)

    def forget_all(self) -> None:
        self.forget(list(self._keys_by_page))

"""The pool, and one sequence's hold on it."""

from array import array
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import chain, zip_longest

from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.cache.pool import BlockPool
from tokenloom_executor.cache.specs import CacheLayout, FullSpec, WindowSpec, pages_for
from tokenloom_kernels.layout import PAGE_SIZE


class Admission(Enum):
    ADMITTED = auto()
    # Those behind it must wait too, or a large job would never get its pages.
    NEEDS_PAGES = auto()
    # It waits for something else, and others may overtake it.
    NOT_YET = auto()


class CacheManager:
    """Its counts are in pages, each of which is a block in every group."""

    def __init__(self, layout: CacheLayout, pages: int) -> None:
        self.layout = layout
        self.total = pages
        self.pool = BlockPool(pages * layout.groups)
        # A block of zeros that stands in for those given back. Kernels may read it, with a weight of zero.
        self.null_block = self.pool.total
        # Pages that preemption can't win back, because sessions and snapshots hold them.
        self.pinned = 0
        # Keys that running jobs are about to publish, with each job's level of priority.
        self.promised: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return self.pool.available // self.layout.groups

    @property
    def free(self) -> int:
        return self.pool.free // self.layout.groups

    def find(self, key: bytes) -> list[int | None]:
        return [self.pool.find((key, group)) for group in range(self.layout.groups)]

    def publish(self, key: bytes, blocks: Iterable[int]) -> None:
        self.promised.pop(key, None)
        for group, block in enumerate(blocks):
            self.pool.publish((key, group), block)

    def clear(self) -> None:
        """Empties the prefix cache. Running sequences keep their blocks."""
        self.pool.forget_all()


class BlockTables:
    """For each group, the block that holds each page of a sequence. Only a step looks inside."""

    def __init__(self, by_group: Iterable[Iterable[int]]) -> None:
        self.by_group = [array("i", blocks) for blocks in by_group]
        self.size = sum(map(len, self.by_group))


class SequenceCache(BlockTables):
    """The blocks of one sequence. With no `keys`, it neither reads nor feeds the prefix cache."""

    def __init__(self, manager: CacheManager, keys: PrefixKeys | None = None, level: int = 0) -> None:
        self._manager, self._pool, self._specs = manager, manager.pool, manager.layout.specs
        self._keys, self._level = keys, level
        # The next key that it lacks, which another sequence may have promised.
        self._awaited = b""
        self._reset()

    def _reset(self) -> None:
        super().__init__([()] * len(self._specs))
        # How many tokens it has blocks for, and how many of those have been written.
        self.capacity = self.written = 0
        # After an exact repeat of a prompt, until its first commit: the cached last page's blocks.
        self._repeated: list[int] = []
        self._promises: list[bytes] = []

    def admit(self, tokens: "array[int]", prompt_length: int, first_output: int, headroom: int) -> Admission:
        """Takes the longest cached prefix before `first_output`, if the rest and `headroom` pages fit."""
        assert self._keys
        manager, pool, groups = self._manager, self._pool, len(self._specs)
        if self._should_wait() or not self.could_fit(len(tokens)):
            return Admission.NOT_YET
        hits, repeated = self._look_up(self._keys, tokens, prompt_length, first_output)
        if self._should_wait():
            return Admission.NOT_YET
        firsts, total = [spec.first_page(len(hits)) for spec in self._specs], pages_for(len(tokens))
        found = [[page[group] for page in hits[first:]] for group, first in enumerate(firsts)]
        shared = [*chain(*found), *repeated]
        needed = sum(spec.most_pages(total - first) for spec, first in zip(self._specs, firsts, strict=True))
        spare = pool.available - headroom * groups - needed + sum(map(bool, map(pool.holders, shared)))
        # The rest of a part-filled page is about to be written, so it must be this sequence's own.
        partial = bool(repeated and prompt_length % PAGE_SIZE)
        copies = partial and (spare >= groups or any(map(pool.holders, repeated)))
        if spare < copies * groups:
            return Admission.NEEDS_PAGES

        for block in shared:
            pool.share(block)
        for table, first, blocks in zip(self.by_group, firsts, found, strict=True):
            table.extend([manager.null_block] * first + blocks)
        if repeated and not copies:
            for table, block in zip(self.by_group, repeated, strict=True):
                pool.share(block)
                table.append(block)
            if partial:
                pool.forget(repeated)
                manager.publish(self._keys.end(tokens, prompt_length), repeated)
        self._repeated, self._awaited = repeated, b""
        self.written = prompt_length if repeated else len(hits) * PAGE_SIZE
        # Windowed groups take their blocks chunk by chunk, as they give others back.
        for spec, table in zip(self._specs, self.by_group, strict=True):
            pages = pages_for(self.written) if isinstance(spec, WindowSpec) else total
            table.extend([pool.take() for _ in range(pages - len(table))])
        self.size, self.capacity = sum(map(len, self.by_group)), min(map(len, self.by_group)) * PAGE_SIZE
        if self.written < prompt_length:
            to_come = range(len(hits), prompt_length // PAGE_SIZE)
            self._promises = [self._keys.page(tokens, page) for page in to_come]
            self._promises.append(self._keys.end(tokens, prompt_length))
            manager.promised.update(dict.fromkeys(self._promises, self._level))
        return Admission.ADMITTED

    def could_fit(self, tokens: int) -> bool:
        """Whether preempting every other job would make room."""
        manager = self._manager
        return manager.layout.blocks_needed(tokens) <= (manager.total - manager.pinned) * len(self._specs)

    @property
    def can_grow(self) -> bool:
        return self._pool.available >= len(self._short_tables())

    def grow(self, tokens: int) -> int:
        """Takes blocks for up to this many tokens in all, and returns how many of them it has room for."""
        while self.capacity < tokens and self._pool.available >= len(short := self._short_tables()):
            for table in short:
                table.append(self._pool.take())
            self.capacity += PAGE_SIZE
            self.size += len(short)
        return min(self.capacity, tokens)

    def prompt_state(self, prompt_length: int) -> int:
        """Where to save the prompt's last hidden state, so that an exact repeat finds it."""
        return self.by_group[0][(prompt_length - 1) // PAGE_SIZE]

    def repeat(self) -> tuple[int, list[tuple[int, int]]] | None:
        """After an exact repeat: the saved hidden state, and the (target, source) blocks to copy first."""
        if not self._repeated:
            return None
        pairs = zip(self._page(pages_for(self.written) - 1), self._repeated, strict=True)
        return self._repeated[0], [(own, source) for own, source in pairs if own != source]

    def commit(self, tokens: "array[int]", prompt_length: int, end: int) -> None:
        """The first `end` tokens are written. Publishes full pages, and frees those that left a window."""
        done, full = self.written // PAGE_SIZE, end // PAGE_SIZE
        self._pool.release(self._repeated)
        if self._keys and self.written < prompt_length <= end:
            last_page = self._page(pages_for(prompt_length) - 1)
            self._manager.publish(self._keys.end(tokens, prompt_length), last_page)
        if self._keys:
            for page in range(done, full):
                self._manager.publish(self._keys.page(tokens, page), self._page(page))
        null = self._manager.null_block
        for spec, table in zip(self._specs, self.by_group, strict=True):
            # From one page earlier, since an exact repeat starts past the page that it was admitted for.
            for page in range(spec.first_page(max(0, done - 1)), spec.first_page(full)):
                if table[page] != null:
                    self._pool.release([table[page]])
                    table[page] = null
        self._repeated, self.written = [], end

    def discard(self, tokens: "array[int]") -> None:
        """Withdraws all of its pages from the prefix cache, since they may hold NaN."""
        keys = [self._keys.page(tokens, page) for page in range(self.written // PAGE_SIZE) if self._keys]
        given_back = [block for key in keys for block in self._manager.find(key) if block is not None]
        self._pool.forget([*given_back, *chain(*self.by_group)])

    def free(self) -> None:
        """Published blocks stay cached. It can be admitted again."""
        for key in self._promises:
            self._manager.promised.pop(key, None)
        null = self._manager.null_block
        by_page = chain.from_iterable(zip_longest(*self.by_group, fillvalue=null))
        self._pool.release([*(block for block in by_page if block != null), *self._repeated])
        self._reset()

    def _page(self, page: int) -> list[int]:
        return [table[page] for table in self.by_group]

    def _short_tables(self) -> "Sequence[array[int]]":
        return [table for table in self.by_group if len(table) * PAGE_SIZE == self.capacity]

    def _should_wait(self) -> bool:
        """Whether a job that is at least as urgent is about to compute the next page."""
        level = self._manager.promised.get(self._awaited)
        return level is not None and level >= self._level

    def _look_up(
        self, keys: PrefixKeys, tokens: "array[int]", prompt_length: int, first_output: int
    ) -> tuple[list[list[int]], list[int]]:
        """The blocks of each page of the longest usable prefix, and those that make this an exact repeat.

        A prefix is usable if every group has the pages that the next token attends to.
        """
        limit, null = first_output // PAGE_SIZE, self._manager.null_block
        pages, usable = [], 0
        # By spec: the page after the last one that is missing.
        gaps: dict[FullSpec, int] = {}
        for page in range(limit):
            blocks = self._manager.find(keys.page(tokens, page))
            if None in blocks:
                gaps |= {self._specs[group]: page + 1 for group, block in enumerate(blocks) if block is None}
                if any(gap > spec.first_page(limit) for spec, gap in gaps.items()):
                    break
            pages.append([null if block is None else block for block in blocks])
            if not gaps or all(gap <= spec.first_page(page + 1) for spec, gap in gaps.items()):
                usable = page + 1
        self._awaited = keys.page(tokens, usable) if usable < limit else b""
        if usable < limit or first_output != prompt_length - 1:
            return pages[:usable], []
        last = [block for block in self._manager.find(keys.end(tokens, prompt_length)) if block is not None]
        if len(last) == len(self._specs):
            return pages, last
        self._awaited = keys.end(tokens, prompt_length)
        return pages, []

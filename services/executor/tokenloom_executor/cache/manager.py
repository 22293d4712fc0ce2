"""The pool, and one sequence's hold on it."""

from array import array
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial
from itertools import chain, zip_longest

from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.cache.lookup import usable_prefix
from tokenloom_executor.cache.pool import BlockPool
from tokenloom_executor.cache.recurrent import RecurrentSpec, SequenceStates, StatePool
from tokenloom_executor.cache.restoring import IN_TIER, Restorer
from tokenloom_executor.cache.specs import AttentionSpec, CacheLayout, WindowSpec, pages_for
from tokenloom_executor.cache.tiers.memory import STATE, Item
from tokenloom_executor.cache.tiers.tiers import Tiers
from tokenloom_kernels.layout import PAGE_SIZE


class Admission(Enum):
    ADMITTED = auto()
    # Those behind it must wait too, or a large job would never get its pages.
    NEEDS_PAGES = auto()
    # It waits for something else, and others may overtake it.
    NOT_YET = auto()


class CacheManager:
    """Its counts are in pages, each of which is a block in every group."""

    def __init__(self, layout: CacheLayout, pages: int, recurrent: RecurrentSpec | None = None) -> None:
        self.layout = layout
        self.total = pages
        self.pool = BlockPool(pages * layout.groups)
        self.states = StatePool(recurrent) if recurrent else None
        assert not (recurrent and any(isinstance(spec, WindowSpec) for spec in layout.specs))
        # A block of zeros that stands in for those given back. Kernels may read it, with a weight of zero.
        self.null_block = self.pool.total
        # Pages that preemption can't win back, because sessions and snapshots hold them.
        self.pinned = 0
        # Keys that running jobs are about to publish, with each job's priority.
        self.pending_keys: dict[bytes, int] = {}
        self.tiers: Tiers | None = None

    def attach(self, tiers: Tiers) -> None:
        self.tiers = tiers
        if self.states:
            self.states.write_behind = lambda key: tiers.write_behind((key, STATE))

    @property
    def available(self) -> int:
        return self.pool.available // self.layout.groups

    @property
    def free(self) -> int:
        return self.pool.free // self.layout.groups

    def find(self, key: bytes) -> list[int | None]:
        return [self.pool.find((key, group)) for group in range(self.layout.groups)]

    def publish(self, key: bytes, blocks: Iterable[int]) -> None:
        self.pending_keys.pop(key, None)
        for group, block in enumerate(blocks):
            self.pool.publish((key, group), block)

    def publish_page(self, key: bytes, blocks: list[int]) -> None:
        """A full page goes to the tiers too."""
        self.publish(key, blocks)
        if self.tiers:
            for group in range(len(blocks)):
                self.tiers.write_behind((key, group))

    def clear(self) -> None:
        """Empties the pool's prefix cache, but not the tiers. Running sequences keep their blocks."""
        self.pool.forget_all()
        if self.states:
            self.states.forget_prefixes()


class BlockTables:
    """For each group, the block that holds each page of a sequence. Only a step looks inside."""

    def __init__(self, by_group: Iterable[Iterable[int]]) -> None:
        self.by_group = [array("i", blocks) for blocks in by_group]
        self.size = sum(map(len, self.by_group))


class SequenceCache(BlockTables):
    """The blocks of one sequence. With no `keys`, it neither reads nor feeds the prefix cache."""

    def __init__(self, manager: CacheManager, keys: PrefixKeys | None = None, priority: int = 0) -> None:
        self._manager, self._pool, self._specs = manager, manager.pool, manager.layout.specs
        self._keys, self._priority = keys, priority
        self.states = SequenceStates(manager.states, keys) if manager.states and keys else None
        # The next key that it lacks, which another sequence may be about to publish.
        self._missing_key = b""
        groups = [*range(len(self._specs)), *([STATE] if manager.states else [])]
        self._restorer = Restorer(manager.tiers, keys, groups) if manager.tiers and keys else None
        # Called when `restoring` ends. With False, some pages didn't come, and it must be freed.
        self.on_restored: Callable[[bool], None] | None = None
        # From the start of a restore until it can run: how many tokens the pool itself had.
        self._found_in_pool: int | None = None
        self._tokens = array("i")
        self._reset()

    def _reset(self) -> None:
        super().__init__([()] * len(self._specs))
        groups = zip(self._specs, self.by_group, strict=True)
        self._windowed = [(spec, table) for spec, table in groups if isinstance(spec, WindowSpec)]
        # How many tokens it has blocks for, and how many of those have been written.
        self.capacity = self.written = 0
        # How many places in its tables hold the null block.
        self._given_back = 0
        # How many pages it has in common with an earlier sequence, such as those of a system prompt.
        self._common_pages = 0
        # If the whole prompt was cached, and until the first commit: the blocks of its last page.
        self._full_hit: list[int] = []
        self._pending_keys: list[bytes] = []

    def admit(self, tokens: "array[int]", prompt_length: int, next_output: int, headroom: int) -> Admission:
        """Takes the longest cached prefix before token `next_output`, if the rest and `headroom` fit.

        If part of it is in a tier, the sequence is `restoring` until that has been copied to its blocks.
        """
        assert self._keys
        manager, pool, groups, restorer = self._manager, self._pool, len(self._specs), self._restorer
        if self._should_wait() or not self.could_fit(len(tokens)) or (restorer and not restorer.update()):
            return Admission.NOT_YET
        hits, full_hit, checkpoint = self._longest_prefix(tokens, prompt_length, next_output)
        if self._should_wait():
            return Admission.NOT_YET
        in_pool, limit = len(hits), next_output // PAGE_SIZE
        if restorer and in_pool < limit:
            hits, full_hit, checkpoint = self._longest_prefix(tokens, prompt_length, next_output, restorer)
            if len(hits) < limit and restorer.search(tokens, range(in_pool, limit), self._common_pages):
                return Admission.NOT_YET
        if self.states and not self.states.pool.admits(checkpoint):
            return Admission.NEEDS_PAGES
        starts, total = [spec.first_page(len(hits)) for spec in self._specs], pages_for(len(tokens))
        reused = [[page[group] for page in hits[start:]] for group, start in enumerate(starts)]
        needed = sum(spec.most_pages(total - start) for spec, start in zip(self._specs, starts, strict=True))
        shared = [block for block in chain(*reused, full_hit) if block != IN_TIER]
        held_by_others = sum(pool.holders(block) > 0 for block in shared)
        spare = pool.available + held_by_others - needed - headroom * groups
        # The rest of a part-filled page is about to be written, so it must be this sequence's own.
        part_filled = bool(full_hit and prompt_length % PAGE_SIZE)
        copies_last_page = part_filled and (spare >= groups or any(map(pool.holders, full_hit)))
        if spare < (groups if copies_last_page else 0):
            return Admission.NEEDS_PAGES

        for block in shared:
            pool.share(block)
        for table, start, blocks in zip(self.by_group, starts, reused, strict=True):
            table.extend([manager.null_block] * start + blocks)
        if full_hit and not copies_last_page:
            for table, block in zip(self.by_group, full_hit, strict=True):
                pool.share(block)
                table.append(block)
            if part_filled:
                pool.forget(full_hit)
                for block in full_hit:
                    pool.before_overwriting(block)
                manager.publish(self._keys.end(tokens, prompt_length), full_hit)
        self._full_hit, self._missing_key, self._given_back = full_hit, b"", sum(starts)
        self.written = prompt_length if full_hit else len(hits) * PAGE_SIZE
        if self.states:
            self.states.admit(tokens, prompt_length, self.written, checkpoint)
        # Windowed groups take their blocks chunk by chunk, as they give others back.
        for spec, table in zip(self._specs, self.by_group, strict=True):
            pages = pages_for(self.written) if isinstance(spec, WindowSpec) else total
            table.extend([pool.take() for _ in range(pages - len(table))])
        self.size, self.capacity = sum(map(len, self.by_group)), min(map(len, self.by_group)) * PAGE_SIZE
        if self.written < prompt_length:
            to_come = [self._keys.page(tokens, page) for page in range(len(hits), prompt_length // PAGE_SIZE)]
            self._pending_keys = [*to_come, self._keys.end(tokens, prompt_length)]
            manager.pending_keys.update(dict.fromkeys(self._pending_keys, self._priority))
        self._tokens = tokens
        if len(hits) > in_pool:
            self._restore(range(in_pool, len(hits)), checkpoint == IN_TIER)
        else:
            self._count_restored()
        return Admission.ADMITTED

    @property
    def restoring(self) -> bool:
        """No step may use its blocks meanwhile."""
        return self._restorer is not None and self._restorer.loading

    def could_fit(self, tokens: int, extra_blocks: int = 0) -> bool:
        """Whether preempting every other job would make room."""
        unpinned = (self._manager.total - self._manager.pinned) * len(self._specs)
        return self._manager.layout.blocks_needed(tokens) + extra_blocks <= unpinned

    @property
    def blocks(self) -> int:
        return self.size - self._given_back

    @property
    def can_grow(self) -> bool:
        return self._pool.available >= len(self._short_tables())

    def grow(self, tokens: int) -> int:
        """Takes blocks for up to this many tokens in all, and returns how many of them it has room for."""
        if self._common_pages and self.capacity < tokens and not self.can_grow:
            kept = sum(len(self._kept_window(spec)) for spec, _ in self._windowed)
            if not self.could_fit(max(tokens, len(self.by_group[0]) * PAGE_SIZE), kept):
                self._common_pages = 0
                self._slide_windows(0)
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
        if not self._full_hit:
            return None
        pairs = zip(self._page(pages_for(self.written) - 1), self._full_hit, strict=True)
        return self._full_hit[0], [(own, source) for own, source in pairs if own != source]

    def commit(self, tokens: "array[int]", prompt_length: int, end: int) -> None:
        """The first `end` tokens are written. Publishes full pages, and frees those that left a window."""
        done = self.written // PAGE_SIZE
        if self._full_hit:
            self._pool.release(self._full_hit)
        if self._keys:
            if self.written < prompt_length <= end:
                last_page = self._page(pages_for(prompt_length) - 1)
                self._manager.publish(self._keys.end(tokens, prompt_length), last_page)
                # Another sequence may come to compute them again, and they are then that one's.
                self._pending_keys = []
            for page in range(done, end // PAGE_SIZE):
                self._manager.publish_page(self._keys.page(tokens, page), self._page(page))
        self._full_hit, self.written = [], end
        if self.states:
            self.states.commit(tokens, end)
        if self._windowed:
            # An exact repeat holds the window of its prompt's last page, which can start one page earlier.
            self._slide_windows(max(0, done - 1))

    def discard(self, tokens: "array[int]") -> None:
        """Withdraws all of its pages from the prefix cache, since they may hold NaN."""
        keys = [self._keys.page(tokens, page) for page in range(self.written // PAGE_SIZE) if self._keys]
        given_back = [block for key in keys for block in self._manager.find(key) if block is not None]
        self._pool.forget([*given_back, *chain(*self.by_group)])
        if self.states:
            self.states.discard(keys)
        if self._restorer:
            self._restorer.withdraw(tokens, len(keys))

    def free(self) -> None:
        """Published blocks stay cached. It can be admitted again."""
        for key in self._pending_keys:
            self._manager.pending_keys.pop(key, None)
        null = self._manager.null_block
        by_page = chain.from_iterable(zip_longest(*self.by_group, fillvalue=null))
        self._pool.release([*(block for block in by_page if block != null), *self._full_hit])
        if self.states:
            self.states.free()
        if self._restorer:
            self._restorer.release(self._tokens, self.written // PAGE_SIZE)
        self._reset()

    def _restore(self, pages: range, with_checkpoint: bool) -> None:
        """Takes a block for each record that a tier has, and starts to fill them."""
        assert self._keys and self._restorer
        key_of, items = partial(self._keys.page, self._tokens), []
        for page in range(pages.stop):
            for group, table in enumerate(self.by_group):
                if table[page] == IN_TIER:
                    table[page] = self._pool.take()
                    items.append(Item(key_of(page), group, table[page]))
        if with_checkpoint and self.states:
            items.append(Item(key_of(pages[-1]), STATE, self.states.checkpoint_at(self.written)))
        # Others wait for these pages, as they do for those that are about to be computed.
        keys = list(map(key_of, pages))
        self._pending_keys += keys
        self._manager.pending_keys.update(dict.fromkeys(keys, self._priority))
        if self._found_in_pool is None:
            self._found_in_pool = pages.start * PAGE_SIZE
        self._restorer.load(items, partial(self._restored, keys))

    def _restored(self, keys: list[bytes], items: list[Item], complete: bool) -> None:
        for key, group, place in items:
            if group != STATE:
                self._pool.publish((key, group), place)
            elif self.states:
                self.states.pool.publish(key, place)
        del self._pending_keys[-len(keys) :]
        for key in keys:
            self._manager.pending_keys.pop(key, None)
        if complete:
            self._count_restored()
        if self.on_restored:
            self.on_restored(complete)

    def _count_restored(self) -> None:
        if self._manager.tiers and self._found_in_pool is not None:
            self._manager.tiers.restored_tokens += max(0, self.written - self._found_in_pool)
        self._found_in_pool = None

    def _kept_window(self, spec: AttentionSpec) -> range:
        """The window at the end of a common prefix stays held, since the next hit on that prefix needs it."""
        return range(spec.first_page(self._common_pages), self._common_pages)

    def _slide_windows(self, since_page: int) -> None:
        null, page_now = self._manager.null_block, self.written // PAGE_SIZE
        for spec, table in self._windowed:
            for page in range(spec.first_page(since_page), spec.first_page(page_now)):
                if table[page] != null and page not in self._kept_window(spec):
                    self._pool.release([table[page]])
                    table[page] = null
                    self._given_back += 1

    def _page(self, page: int) -> list[int]:
        return [table[page] for table in self.by_group]

    def _short_tables(self) -> "list[array[int]]":
        return [table for table in self.by_group if len(table) * PAGE_SIZE == self.capacity]

    def _should_wait(self) -> bool:
        """Whether a job that is at least as urgent is about to compute the next page."""
        priority = self._manager.pending_keys.get(self._missing_key)
        return priority is not None and priority >= self._priority

    def _longest_prefix(
        self, tokens: "array[int]", prompt_length: int, next_output: int, tiers: Restorer | None = None
    ) -> tuple[list[list[int]], list[int], int | None]:
        """What `_look_up` finds, and the checkpoint at its end. With `tiers`, any of them may be IN_TIER.

        Recurrent layers can only go on from a checkpoint. It waits for one that may soon be made.
        """
        assert self._keys
        hits, full_hit = self._look_up(self._keys, tokens, prompt_length, next_output, tiers)
        if not (states := self.states):
            return hits, full_hit, None
        if full_hit:
            self._missing_key = self._keys.end(tokens, prompt_length)
            if (checkpoint := states.pool.find(self._missing_key)) is not None:
                self._missing_key = b""
                return hits, full_hit, checkpoint

        def find(key: bytes) -> int | None:
            state = states.pool.find(key)
            return tiers.find((key, STATE), state) if tiers else state

        pages, checkpoint = states.last_checkpoint(tokens, len(hits), find)
        if pages < len(hits) and not self._should_wait():
            self._missing_key = self._keys.page(tokens, len(hits) - 1)
        return hits[:pages], [], checkpoint

    def _look_up(
        self,
        keys: PrefixKeys,
        tokens: "array[int]",
        prompt_length: int,
        next_output: int,
        tiers: Restorer | None,
    ) -> tuple[list[list[int]], list[int]]:
        """The blocks of each page of the longest usable prefix, and those that make this an exact repeat."""
        manager, limit = self._manager, next_output // PAGE_SIZE

        def find(page: int) -> list[int | None]:
            blocks = manager.find(key := keys.page(tokens, page))
            return [tiers.find((key, group), each) for group, each in enumerate(blocks)] if tiers else blocks

        pages, self._common_pages = usable_prefix(self._specs, map(find, range(limit)), manager.null_block)
        self._missing_key = keys.page(tokens, len(pages)) if len(pages) < limit else b""
        # A prompt's last hidden state stays in the pool, and serves only if all of the prompt is there.
        if len(pages) < limit or next_output != prompt_length - 1 or tiers:
            return pages, []
        last = [block for block in manager.find(keys.end(tokens, prompt_length)) if block is not None]
        if len(last) == len(self._specs):
            return pages, last
        self._missing_key = keys.end(tokens, prompt_length)
        return pages, []

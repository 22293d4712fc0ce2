"""Random sequences of operations on the cache manager, with an integrity check after each."""

import random
from array import array
from collections import Counter

import pytest

from tests.support.toy_runner import toy_layout
from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.cache.manager import Admission, CacheManager, SequenceCache
from tokenloom_executor.cache.recurrent import RecurrentSpec
from tokenloom_executor.cache.resources import ResourcePool
from tokenloom_executor.cache.specs import AttentionSpec, CacheLayout, WindowSpec
from tokenloom_kernels.layout import PAGE_SIZE


class World:
    """Plays the jobs and the kernels. A slot holds its group and all the tokens up to its own."""

    def __init__(self, seed, windows, recurrent):
        self.rng = rng = random.Random(seed)
        self.windows, self.manager = (
            windows,
            CacheManager(toy_layout(windows), rng.choice([6, 14, 60]), recurrent),
        )
        self.stems = [rng.choices(range(9), k=130) for _ in range(2)]
        self.sequences, self.resources, self.memory, self.seen = {}, [], {}, Counter()
        # A recurrent state is the tokens that it has seen.
        self.states = {recurrent.states: array("i")} if recurrent else {}

    def admit(self):
        rng = self.rng
        prompt = rng.choice(self.stems)[: rng.choice([1, 16, 17, 48, 50, 96, 130])]
        tokens = array("i", prompt + [9] * rng.choice([0, 0, 5]))
        cache = SequenceCache(self.manager, PrefixKeys.start(b"", b""))
        admission = cache.admit(tokens, len(tokens), len(tokens) - 1, rng.choice([0, 1]))
        self.seen[admission] += 1
        if admission is not Admission.ADMITTED:
            assert cache.size == 0
            return
        self.sequences[cache] = tokens, len(tokens)
        self.seen["hits"] += cache.written > 0
        if repeat := cache.repeat():
            self.seen["repeats"] += 1
            for target, source in repeat[1]:
                for offset in range(PAGE_SIZE):
                    self.memory[target, offset] = self.memory.get((source, offset))
            cache.commit(tokens, len(tokens), cache.written)

    def run(self):
        if not self.sequences:
            return
        cache = self.rng.choice(list(self.sequences))
        tokens, prompt_length = self.sequences[cache]
        if cache.written == len(tokens):
            tokens.extend(self.rng.choices(range(2), k=self.rng.choice([1, 20])))
        end = cache.grow(min(len(tokens), cache.written + self.rng.choice([1, 7, 40])))
        for slot in range(cache.written, end):
            for group, table in enumerate(cache.by_group):
                assert table[slot // PAGE_SIZE] != self.manager.null_block
                self.memory[table[slot // PAGE_SIZE], slot % PAGE_SIZE] = group, tokens[: slot + 1]
        if end > cache.written:
            if cache.states:
                self.recur(cache, tokens, end)
            cache.commit(tokens, prompt_length, end)

    def recur(self, cache, tokens, end):
        """Sometimes with drafts, which are all rejected."""
        drafts = [7] * min(self.rng.choice([0, 3]), self.manager.states.spare) if end == len(tokens) else []
        source, targets = cache.states.advance(cache.written, end + len(drafts), len(tokens))
        state = self.states[source]
        assert state == tokens[: cache.written]
        for token, target in zip([*tokens[cache.written : end], *drafts], targets, strict=True):
            state = self.states[target] = state + array("i", [token])

    def free(self):
        if self.sequences:
            cache = self.rng.choice(list(self.sequences))
            if self.rng.random() < 0.1:
                cache.discard(self.sequences[cache][0])
            cache.free()
            del self.sequences[cache]

    def pin(self):
        if len(self.resources) > 1:
            self.resources.pop(0).disown()
        elif self.manager.available:
            self.resources.append(page := ResourcePool("page", self.manager, 2).take())
            page.own()
            self.memory |= {(block, offset): None for block in page.blocks for offset in range(PAGE_SIZE)}

    def clear(self):
        self.manager.clear()

    def check(self):
        pool = self.manager.pool
        holds = Counter(block for cache in self.sequences for table in cache.by_group for block in table)
        holds.update(block for page in self.resources for block in page.blocks)
        self.seen["given back"] += holds.pop(self.manager.null_block, 0)
        assert [pool.holders(block) for block in range(pool.total)] == [holds[b] for b in range(pool.total)]
        assert pool.available + len(holds) == pool.total
        assert self.manager.pinned == len(self.resources)
        for cache, (tokens, _) in self.sequences.items():
            for group, (table, window) in enumerate(zip(cache.by_group, self.windows, strict=True)):
                # All that the next token attends to.
                for slot in range(max(0, cache.written + 1 - window) if window else 0, cache.written):
                    place = table[slot // PAGE_SIZE], slot % PAGE_SIZE
                    assert self.memory.get(place) == (group, tokens[: slot + 1])


@pytest.mark.parametrize(
    ("windows", "recurrent"),
    [
        *((windows, None) for windows in [(None,), (None, 8, 8), (40,), (None, 17, 33)]),
        *(((None,), RecurrentSpec(*each)) for each in [(7, 1), (30, 4)]),
    ],
    ids=str,
)
def test_every_sequence_reads_its_own_keys_and_no_block_leaks(windows, recurrent):
    seen = Counter()
    for seed in range(30):
        world = World(seed, windows, recurrent)
        operations = [world.admit, world.run, world.free, world.pin, world.clear]
        for operation in world.rng.choices(operations, [20, 60, 14, 4, 1], k=150):
            operation()
            world.check()
        while world.sequences:
            world.free()
        world.check()
        assert not world.manager.pending_keys
        assert not recurrent or world.manager.states.available == recurrent.states
        seen += world.seen
    assert {*Admission, "hits", "repeats"} <= set(seen)
    assert ("given back" in seen) == any(windows)


@pytest.mark.parametrize(("layers", "window"), [(26, 512), (34, 1024), (48, 1024), (62, 1024)])
def test_gemma_3_holds_over_four_times_the_tokens_at_a_long_context(layers, window):
    """At the depths of its 1B, 4B, 12B and 27B, where one layer in six has no window."""
    layout = CacheLayout.of(
        [WindowSpec(1, 1, window) if (n + 1) % 6 else AttentionSpec(1, 1) for n in range(layers)]
    )
    assert sorted(layer for group in layout.layers for layer in group) == list(range(layers))
    tokens = 32_768
    assert layout.blocks_needed(tokens) * layout.slices * 4 < layers * tokens // PAGE_SIZE

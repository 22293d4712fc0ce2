"""Random sequences of operations on the cache manager, with an integrity check after each."""

import random
from array import array
from collections import Counter
from functools import partial

import pytest

from tests.support.toy_runner import toy_layout
from tests.support.toy_tiers import DictStore, HandLanes, ToyMemory
from tokenloom_executor.cache.keys import PrefixKeys
from tokenloom_executor.cache.manager import Admission, CacheManager, SequenceCache
from tokenloom_executor.cache.recurrent import RecurrentSpec
from tokenloom_executor.cache.resources import ResourcePool
from tokenloom_executor.cache.specs import AttentionSpec, CacheLayout, WindowSpec
from tokenloom_executor.cache.tiers.client import StoreClient
from tokenloom_executor.cache.tiers.host import HostTier
from tokenloom_executor.cache.tiers.tiers import Tiers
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
        self.try_to_admit(SequenceCache(self.manager, PrefixKeys.start(b"", b"")), tokens)

    def try_to_admit(self, cache, tokens):
        admission = cache.admit(tokens, len(tokens), len(tokens) - 1, self.rng.choice([0, 1]))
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

    @property
    def runnable(self):
        return [cache for cache in self.sequences if not cache.restoring]

    def run(self):
        if not self.runnable:
            return
        cache = self.rng.choice(self.runnable)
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
        for cache in self.runnable:
            tokens, _ = self.sequences[cache]
            for group, (table, window) in enumerate(zip(cache.by_group, self.windows, strict=True)):
                # All that the next token attends to.
                for slot in range(max(0, cache.written + 1 - window) if window else 0, cache.written):
                    place = table[slot // PAGE_SIZE], slot % PAGE_SIZE
                    assert self.memory.get(place) == (group, tokens[: slot + 1])


class TieredWorld(World):
    """Copies end late, the store answers late or badly, and a sequence that must wait asks again."""

    def __init__(self, seed, windows, recurrent, store):
        """Worlds have the same prompts, so each finds in `store` what those before it left."""
        super().__init__(seed, windows, recurrent)
        self.stems = [random.Random(stem).choices(range(9), k=130) for stem in range(2)]
        rng, manager, self.waiting = self.rng, self.manager, {}
        self.store, self.lanes = store, HandLanes(rng)
        pools = [manager.pool, *([manager.states] if recurrent else [])]
        memory = ToyMemory(self.memory, self.states, 8 * PAGE_SIZE, lag=rng.choice([0, 1, 6]))
        host = HostTier(memory, pools, [rng.choice([2, 4, 9, 200]) for _ in pools])
        with self.lanes.installed:
            client = StoreClient(self.store, "fp", "", timeout=60) if seed % 4 else None
        self.tiers = Tiers(host, client, lambda: None, not client or rng.random() < 0.5, manager.pool.total)
        manager.attach(self.tiers)
        # It starts with its prompts in the tiers alone.
        for stem in self.stems:
            self.try_to_admit(SequenceCache(manager, PrefixKeys.start(b"", b"")), array("i", stem[:90]))
            for operation in [self.ask_again, self.run, self.pump] * 12 + [self.free, self.pump]:
                operation()
        manager.clear()

    def try_to_admit(self, cache, tokens):
        cache.on_restored = partial(self.restored, cache)
        super().try_to_admit(cache, tokens)
        if cache not in self.sequences:
            self.waiting[cache] = tokens
        elif cache.restoring and self.rng.random() < 0.4:
            self.store.delete(list(self.store.records)[self.rng.randrange(3) :: 3])

    def ask_again(self):
        for cache in list(self.waiting)[-3:]:
            self.try_to_admit(cache, self.waiting.pop(cache))

    def restored(self, cache, complete):
        self.seen["restored" if complete else "fell short"] += 1
        if not complete:
            cache.free()
            self.waiting[cache] = self.sequences.pop(cache)[0]

    def pump(self):
        for _ in range(self.rng.choice([1, 2, 12])):
            self.lanes.serve_some()
            self.tiers.pump()

    def misbehave(self):
        self.store.misbehave(self.rng)

    def clear(self):
        super().clear()
        if self.rng.random() < 0.05:
            self.tiers.clear()

    def check(self):
        """Whatever the pool offers under a page's key is that page, wherever it came from."""
        super().check()
        for stem in self.stems:
            keys, tokens = PrefixKeys.start(b"", b""), array("i", stem)
            for page in range(len(stem) // PAGE_SIZE):
                key, prefix = keys.page(tokens, page), tokens[: (page + 1) * PAGE_SIZE]
                for group, block in enumerate(self.manager.find(key)):
                    assert block is None or self.memory[block, PAGE_SIZE - 1] == (group, prefix)
                if self.manager.states and (state := self.manager.states.find(key)) is not None:
                    assert self.states[state] == prefix


MODELS = pytest.mark.parametrize(
    ("windows", "recurrent"),
    [
        *((windows, None) for windows in [(None,), (None, 8, 8), (40,), (None, 17, 33)]),
        *(((None,), RecurrentSpec(*each)) for each in [(7, 1), (30, 4)]),
    ],
    ids=str,
)


@MODELS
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


@MODELS
def test_so_it_is_with_tiers_and_no_slot_of_host_memory_leaks(windows, recurrent):
    seen, store = Counter(), DictStore()
    for seed in range(10):
        world = TieredWorld(seed, windows, recurrent, store)
        weights = {world.admit: 12, world.ask_again: 20, world.run: 40, world.pump: 40, world.free: 14}
        weights |= {world.pin: 2, world.clear: 10, world.misbehave: 8}
        for operation in world.rng.choices(list(weights), weights.values(), k=200):
            operation()
            world.check()
        while world.sequences:
            world.free()
        for _ in range(1000):
            if not world.tiers.idle:
                world.pump()
        world.check()
        assert world.tiers.idle and not world.manager.pending_keys
        assert all(pool.available == pool.total for pool in world.tiers.host.pools)
        assert not recurrent or world.manager.states.available == recurrent.states
        seen += world.seen
    assert {*Admission} <= set(seen) and seen["restored"] > 10 and seen["fell short"], seen


@pytest.mark.parametrize(("layers", "window"), [(26, 512), (34, 1024), (48, 1024), (62, 1024)])
def test_gemma_3_holds_over_four_times_the_tokens_at_a_long_context(layers, window):
    """At the depths of its 1B, 4B, 12B and 27B, where one layer in six has no window."""
    layout = CacheLayout.of(
        [WindowSpec(1, 1, window) if (n + 1) % 6 else AttentionSpec(1, 1) for n in range(layers)]
    )
    assert sorted(layer for group in layout.layers for layer in group) == list(range(layers))
    tokens = 32_768
    assert layout.blocks_needed(tokens) * layout.slices * 4 < layers * tokens // PAGE_SIZE

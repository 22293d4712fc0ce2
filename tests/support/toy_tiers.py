"""Tiers for the toy runner: copies that end as late as a GPU's might, and a store that fails on demand."""

import random
from collections import deque
from functools import partial
from unittest import mock

import numpy as np

from tests.support.processes import wait_until
from tests.support.toy_runner import Rig
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.pool import Fence
from tokenloom_executor.cache.tiers import client, lane
from tokenloom_executor.cache.tiers.memory import PoolMemory
from tokenloom_executor.cache.tiers.opening import open_store
from tokenloom_executor.cache.tiers.store import Store
from tokenloom_executor.tiering import attach_tiers
from tokenloom_kernels.layout import PAGE_SIZE

# A toy's slot holds a Python object, and a record holds that object's place here.
_OBJECTS = [None]


class ToyMemory(PoolMemory):
    """`slots` is by (block, offset), and `states` by state. A fence passes when it is asked `lag` times."""

    def __init__(self, slots, states, size=1 << 13, lag=0):
        self._slots, self._states, self._lag = slots, states, lag
        self.sizes = [size, size] if states else [size]
        self._waiting, self._started = deque(), 0

    def allocate(self, counts):
        self._rows = [np.zeros(shape, np.uint8) for shape in zip(counts, self.sizes, strict=True)]
        return self._rows

    def copy(self, kind, places, slots, to_host):
        self._waiting.extend((kind, *pair, to_host) for pair in zip(places, slots, strict=True))
        self._started += len(places)
        if not self._lag:
            self.finish(self._started)

    def fence(self):
        return _ToyFence(partial(self.finish, self._started), self._lag) if self._waiting else None

    def finish(self, count):
        while self._started - len(self._waiting) < count:
            kind, place, slot, to_host = self._waiting.popleft()
            row = self._rows[kind][slot].view(np.int64)
            memory = self._states if kind else self._slots
            for index, name in enumerate([place] if kind else [(place, each) for each in range(PAGE_SIZE)]):
                if to_host:
                    row[index] = len(_OBJECTS)
                    _OBJECTS.append(memory.get(name))
                else:
                    memory[name] = _OBJECTS[row[index]]


class _ToyFence(Fence):
    def __init__(self, finish, lag):
        self._finish, self._lag = finish, lag

    def passed(self):
        self._lag -= 1
        if self._lag < 0:
            self._finish()
        return self._lag < 0

    def delay_steps(self):
        self._finish()


class DictStore(Store):
    """Each call first runs `trouble`, with the call's name."""

    location = "a dict"

    def __init__(self):
        self.records, self.trouble = {}, lambda _: None

    def ping(self):
        self.trouble("ping")

    def contains(self, names):
        self.trouble("contains")
        return [name in self.records for name in names]

    touch = contains

    def read(self, names, limits):
        self.trouble("read")
        return [
            self.records.get(name, b"")[:limit] or None for name, limit in zip(names, limits, strict=True)
        ]

    def write(self, records, seconds):
        self.trouble("write")
        self.records |= {each.name: each.preamble + each.payload for each in records}

    def delete(self, names):
        for name in names:
            self.records.pop(name, None)

    def clear(self, space):
        self.trouble("clear")
        self.delete([name for name in self.records if name.startswith(f"{space}/")])

    def misbehave(self, rng):
        """Loses or damages a record, restarts, or fails its next call."""

        def fail_once(_):
            self.trouble = lambda _: None
            raise ConnectionError("reset")

        names, fault = list(self.records), rng.randrange(24)
        if fault == 0:
            self.records.clear()
        elif fault < 3:
            self.trouble = fail_once
        elif names and fault < 6:
            del self.records[rng.choice(names)]
        elif names:
            record = bytearray(self.records[name := rng.choice(names)])
            record[rng.randrange(min(len(record), 168))] ^= 1
            self.records[name] = rng.choice(
                [bytes(record), bytes(record[:50]), self.records[rng.choice(names)]]
            )


class HandLanes:
    """Lanes with no threads and no rest, so that a seed decides when the store answers."""

    def __init__(self, rng):
        self._rng, self._lanes = rng, []
        self.installed = mock.patch.object(client, "StoreLane", self._new_lane)

    def _new_lane(self, name, threads, ping, report):
        self._lanes.append(lane.StoreLane(name, 0, ping, report, rest_seconds=-1))
        return self._lanes[-1]

    def serve_some(self):
        for each in self._lanes:
            if not each.idle and self._rng.random() < 0.5:
                each.serve_one()


class TieredRig(Rig):
    """With no `store`, the settings name any. With a `seed`, that store is served by hand."""

    def __init__(
        self, runner=None, policy="throughput", store=None, seed=None, size=1 << 13, lag=0, **settings
    ):
        super().__init__(runner, policy, **settings)
        runner, parsed = self.runner, ExecutorSettings(model="toy", **settings)
        runner.pool_memory = lambda: ToyMemory(runner._cache, runner._recurrent, size, lag)
        self._by_hand = seed is not None
        if self._by_hand:
            lanes = HandLanes(random.Random(seed))
            self.engine.chores.append(lanes.serve_some)
            with lanes.installed:
                attach_tiers(self.engine, parsed, store)
        else:
            attach_tiers(self.engine, parsed, store or open_store(parsed))
        self.tiers = self.cache.tiers

    def settle(self, writes=True):
        """Without `writes`, it waits only for what a job is waiting for."""

        def at_rest():
            for _ in range(100_000 if self._by_hand else 20):
                super(TieredRig, self).settle()
                if (self.tiers.idle if writes else not self.tiers.awaited) and not self.engine.turn():
                    return self.tiers.idle if writes else not self.tiers.awaited
            assert not self._by_hand, "the tiers never came to rest"
            return False

        wait_until(at_rest)

    def assert_at_rest(self):
        super().assert_at_rest()
        assert all(pool.available == pool.total for pool in self.tiers.host.pools)

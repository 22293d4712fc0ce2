"""What was run in the slots of a session's pages, so that a recurrent state can be computed again."""

import secrets
from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy.typing as npt

from tokenloom.v1 import common_pb2
from tokenloom_executor.cache.recurrent import StatePool
from tokenloom_kernels.layout import PAGE_SIZE

# A stored snapshot's rows keep their serials, so those of two executors must not meet.
_serials = count(1 + secrets.randbits(62))


class SlotInput:
    """One row that was run. The state after it, while there is one, has its `serial` as the key."""

    __slots__ = ("adapter", "kept", "pages", "previous", "serial", "token", "vector")

    def __init__(self, previous: int, token: int | None, adapter: common_pb2.Adapter | None) -> None:
        # `previous` is the serial of the row before it, or 0 for a sequence's first.
        self.serial, self.previous, self.adapter = next(_serials), previous, adapter
        # A sampled token or an embedding is known only once the row's step has retired.
        self.token = token
        self.vector: npt.NDArray[Any] | None = None
        # Whether its state stays cached when its own sequence has moved on.
        self.kept = False
        # How many pages have it.
        self.pages = 0


class PageInputs:
    def __init__(self, pool: StatePool) -> None:
        self._pool = pool
        self.slots: list[SlotInput | None] = [None] * PAGE_SIZE

    def put(self, offset: int, inputs: Iterable[SlotInput | None]) -> None:
        """A state is dropped with the last page that could go on from it."""
        for slot, new in enumerate(inputs, offset):
            old, self.slots[slot] = self.slots[slot], new
            if new is not None:
                new.pages += 1
            if old is not None:
                old.pages -= 1
                if not old.pages:
                    self._pool.forget_key(old.serial)

    def copy(self, source: "PageInputs", slots: int) -> None:
        """`slots` has a bit for each."""
        self.put(0, [each if slots >> slot & 1 else None for slot, each in enumerate(source.slots)])

    def keep(self) -> None:
        for each in filter(None, self.slots):
            each.kept = True

    def clear(self) -> None:
        self.put(0, [None] * PAGE_SIZE)

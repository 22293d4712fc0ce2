"""What the tiers need from a runner: copies between the pool and host memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tokenloom_executor.cache.pool import Fence

# Stands for the group of a recurrent state.
STATE = -1

Bytes = npt.NDArray[np.uint8]
# A record's key and group.
Address = tuple[bytes, int]


class Item(NamedTuple):
    """A record, and the block or state of the pool that it is copied from or to."""

    key: bytes
    group: int
    place: int

    @property
    def address(self) -> Address:
        return self.key, self.group


def kind_of(group: int) -> int:
    """0 for a block and 1 for a recurrent state. Each kind has its own size, and its own pools."""
    return int(group == STATE)


class PoolMemory(ABC):
    """Used on the engine's thread. Copies run in the order of the calls, and may end after them."""

    # A record's bytes, for each kind that the model has.
    sizes: Sequence[int]
    # Whether copies run beside the steps. Otherwise the next step waits for them.
    overlaps = False

    @abstractmethod
    def allocate(self, counts: Sequence[int]) -> list[Bytes]:
        """The host's side: [slots, size] for each kind."""

    @abstractmethod
    def copy(self, kind: int, places: list[int], slots: list[int], to_host: bool) -> None: ...

    def fence(self) -> Fence | None:
        """Stands for the copies so far. None if they have ended."""
        return None

"""The blocks: who holds them, and which can be found again by key."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Reversible


class Fence(ABC):
    """Stands for copies between the pool and host memory that run beside the steps."""

    @abstractmethod
    def passed(self) -> bool: ...

    @abstractmethod
    def delay_steps(self) -> None:
        """Steps that are submitted from now on start after the copies. It returns at once."""


class BlockPool:
    """A block is free, held, or cached: held by nobody but still under a key, until its space is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        # A stack, so that memory which was never needed is never touched.
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_by_key: dict[Hashable, int] = {}
        self._keys_by_block: dict[int, list[Hashable]] = {}
        # By block: its last copy to or from host memory, for which nobody holds it.
        self.fences: dict[int, Fence] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def take(self) -> int:
        """A block to write to, evicting the least recently used if need be. One must be available."""
        if not self._free:
            self.forget([next(iter(self._cached))])
        block = self._free.pop()
        self._holders[block] = 1
        self.before_overwriting(block)
        return block

    def before_overwriting(self, block: int) -> None:
        if fence := self.fences.pop(block, None):
            fence.delay_steps()

    def share(self, block: int) -> None:
        if not self._holders[block]:
            del self._cached[block]
        self._holders[block] += 1

    def release(self, blocks: Reversible[int]) -> None:
        # Last block first, so that a sequence is evicted from its end and the rest stays usable.
        for block in reversed(blocks):
            if not self._holders[block]:
                raise AssertionError(f"block {block} was released twice")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys_by_block:
                self._cached[block] = None
            else:
                self._free.append(block)

    def find(self, key: Hashable) -> int | None:
        return self._block_by_key.get(key)

    def publish(self, key: Hashable, block: int) -> None:
        """Offers a held block, whose writes have all retired, to later requests."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._keys_by_block.setdefault(block, []).append(key)

    def forget(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            for key in self._keys_by_block.pop(block, ()):
                del self._block_by_key[key]
            if block in self._cached:
                del self._cached[block]
                self._free.append(block)

    def forget_key(self, key: Hashable) -> None:
        if (block := self.find(key)) is not None:
            self.forget([block])

    def forget_all(self) -> None:
        self.forget(list(self._keys_by_block))

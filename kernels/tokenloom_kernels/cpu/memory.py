"""Memory for weights, the KV cache and a step's intermediate results."""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .vectors import CACHE_LINE

HUGE_PAGE = 2 << 20
Block = npt.NDArray[np.uint8]


def reserve(size: int) -> Block:
    """Zeros that cost nothing until touched, with a readable cache line after them.

    They are on huge pages if possible: a step reads every weight once, which is a TLB miss a small page.
    """
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE + CACHE_LINE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"can't allocate {size >> 20} MiB: {error.strerror}") from error
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(mapping, np.uint8)
    return block[-block.ctypes.data % HUGE_PAGE :][:size]


class Arena:
    """Puts weights end to end, so that small ones share huge pages."""

    BLOCK_BYTES = 256 << 20

    def __init__(self) -> None:
        self._free: Block = np.empty(0, np.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = reserve(max(size, self.BLOCK_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return torch.from_numpy(taken)


class Pool:
    """Lends blocks to the steps being recorded, and never frees one, since tapes hold its address.

    A tape runs in the order of its recording, so a block is free again once Python drops its tensor.
    """

    SMALLEST_BYTES = HUGE_PAGE

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[Block]] = defaultdict(list)
        self._loans: weakref.WeakValueDictionary[int, npt.NDArray[np.float32]] = weakref.WeakValueDictionary()

    def take(self, rows: int, width: int) -> Tensor:
        size = max(self.SMALLEST_BYTES, 1 << (4 * rows * width - 1).bit_length())
        block = next((block for block in self._blocks[size] if id(block) not in self._loans), None)
        if block is None:
            self._blocks[size].append(block := reserve(size))
        # The tensor and all its views keep this array alive.
        loan = self._loans[id(block)] = np.ndarray((rows, width), np.float32, block)
        return torch.from_numpy(loan)

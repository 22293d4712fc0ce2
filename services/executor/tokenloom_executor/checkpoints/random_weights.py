"""Seeded weights of any shape, for benchmarks."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_executor.checkpoints.interface import Checkpoint, Entry

# A standard deviation of 0.02, the usual initial one. Uniform numbers are the quickest to draw.
_BOUND = 0.02 * 3**0.5


class RandomCheckpoint(Checkpoint):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator(device)
        self._dtype = dtype

    def has(self, name: str) -> bool:
        return False

    def check(self, entries: Sequence[Entry]) -> None:
        """Any shape will do."""

    def read(self, entry: Entry) -> Tensor:
        self._generator.manual_seed(zlib.crc32(entry.name.encode()))
        tensor = torch.empty(entry.shape, dtype=self._dtype, device=self._generator.device)
        is_norm_scale = len(entry.shape) == 1 and entry.name.endswith(".weight")
        centre = 1 if is_norm_scale else 0
        return tensor.uniform_(centre - _BOUND, centre + _BOUND, generator=self._generator)

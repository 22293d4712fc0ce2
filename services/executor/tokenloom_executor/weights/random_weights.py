"""Seeded weights of any shape, for benchmarks."""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_executor.weights.checkpoint import Checkpoint, Part, TensorSpec

# A standard deviation of 0.02, the usual initial one. Uniform numbers are the quickest to draw.
_BOUND = 0.02 * 3**0.5


class RandomCheckpoint(Checkpoint):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator(device)
        self._dtype = dtype

    def has(self, name: str) -> bool:
        return False

    def check(self, specs: Sequence[TensorSpec]) -> None:
        """Any shape will do."""

    def stored_bytes(self, specs: Sequence[TensorSpec]) -> int:
        return sum(math.prod(spec.shape) for spec in specs) * self._dtype.itemsize

    def read(self, spec: TensorSpec, part: Part) -> Tensor:
        self._generator.manual_seed(zlib.crc32(spec.name.encode()))
        tensor = torch.empty(spec.shape, dtype=self._dtype, device=self._generator.device)
        is_norm_scale = len(spec.shape) == 1 and spec.name.endswith(".weight")
        center = 1 if is_norm_scale else 0
        return part.of(tensor.uniform_(center - _BOUND, center + _BOUND, generator=self._generator))

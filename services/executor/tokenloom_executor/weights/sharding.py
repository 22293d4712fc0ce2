"""Cuts out one rank's part of a tensor. Each layer says how its own are cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_executor.weights.checkpoint import QuantizedMatrix, TensorSpec
from tokenloom_kernels.blocks import BLOCK_SIZE


@dataclass(frozen=True)
class Shard:
    """The default is the whole model."""

    rank: int = 0
    ranks: int = 1
    # Sums a tensor over all ranks, in place.
    all_reduce: Callable[[Tensor], None] = lambda _: None

    def divide(self, count: int, what: str) -> int:
        if count % self.ranks:
            raise StartupError(f"--tensor-parallel {self.ranks} doesn't divide the model's {count} {what}")
        return count // self.ranks

    def cut(self, spec: TensorSpec, stored: Tensor | QuantizedMatrix) -> Tensor | QuantizedMatrix:
        if self.ranks == 1 or not (spec.split_outputs or spec.split_inputs):
            return stored
        if isinstance(stored, Tensor):
            return self._cut(stored, spec.split_outputs)
        if spec.split_inputs:
            self.divide(spec.shape[1] // BLOCK_SIZE, f"quantized blocks in a row of {spec.name}")
        return replace(stored, data=self._cut(stored.data, spec.split_outputs))

    def _cut(self, tensor: Tensor, widths: Sequence[int]) -> Tensor:
        if widths:
            return torch.cat([part.chunk(self.ranks)[self.rank] for part in tensor.split(list(widths))])
        if tensor.ndim == 2:
            return tensor.chunk(self.ranks, 1)[self.rank].contiguous()
        # The ranks' results are summed, so only one may add the bias.
        return tensor * (self.rank == 0)

"""Cuts out one rank's part of a tensor. Each layer says how its own are cut."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_executor.weights.checkpoint import Part, TensorSpec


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

    def part(self, spec: TensorSpec) -> Part:
        """What this rank reads of a matrix, or of a tensor of several."""
        whole = Part.whole(spec.shape)
        rows, columns = whole.rows, whole.columns
        if spec.split_outputs:
            rows = self.cut(spec, rows)
        if spec.held is not None:
            rows = rows.view(spec.shape[0], -1)[spec.held.start : spec.held.stop].flatten()
        if spec.split_inputs:
            width = self.divide(len(columns), f"inputs of {spec.name}")
            columns = range(self.rank * width, (self.rank + 1) * width)
        return Part(rows, columns)

    def cut(self, spec: TensorSpec, vector: Tensor) -> Tensor:
        """This rank's share of a small tensor that was read whole."""
        if spec.split_outputs:
            shares = []
            for run in vector.split(list(spec.split_outputs)):
                count = min(self.ranks, len(run) // spec.head_size)
                shares.append(run.chunk(count)[self.rank * count // self.ranks])
            return torch.cat(shares)
        # The ranks' results are summed, so only one may add the bias.
        return vector * (self.rank == 0) if spec.split_inputs else vector

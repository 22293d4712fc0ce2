"""Moves a checkpoint's tensors into a kernel set, one at a time: reads, shards, quantizes and packs them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_executor.weights.checkpoint import Checkpoint, Part, QuantizedMatrix, TensorSpec
from tokenloom_executor.weights.quantization import format_of, join, quantize, to_floats
from tokenloom_executor.weights.sharding import Shard
from tokenloom_kernels.blocks import BLOCK_SIZE
from tokenloom_kernels.interface import Kernels, Weight, WeightFormat


@dataclass(frozen=True)
class WeightLoader:
    checkpoint: Checkpoint
    kernels: Kernels
    shard: Shard
    # What --quantize asks for.
    format: WeightFormat | None

    def vector(self, spec: TensorSpec) -> Tensor:
        """Or any other small tensor, as float32."""
        stored = self.checkpoint.read(spec, Part.whole(spec.shape))
        return self.shard.cut(spec, to_floats(stored).view(spec.shape))

    def matrix(self, spec: TensorSpec, format: WeightFormat | None) -> Tensor | QuantizedMatrix:
        """This rank's part. A tensor of several matrices comes as one, joined by rows."""
        stored = self.checkpoint.read(spec, self.shard.part(spec))
        if format and isinstance(stored, QuantizedMatrix):
            raise StartupError("--quantize needs float weights, and this model is already quantized")
        if format and isinstance(stored, Tensor) and stored.shape[1] % BLOCK_SIZE == 0:
            return quantize(stored, format)
        return stored

    def pack(self, stored: Tensor | QuantizedMatrix, bias: Tensor | None = None) -> Weight:
        try:
            if isinstance(stored, QuantizedMatrix):
                return self.kernels.pack_blocks(stored.data, stored.format, bias)
            return self.kernels.pack(stored, bias)
        except ValueError as error:
            raise StartupError(f"this model can't be served: {error}") from error

    def pack_joined(self, matrices: Sequence[Tensor | QuantizedMatrix], bias: Tensor | None) -> Weight:
        """Joins them by rows. Each keeps its format, as v does in Q6_K after q and k in Q4_K."""
        runs = [join(list(run)) for _, run in groupby(matrices, format_of)]
        biases = [None] * len(runs) if bias is None else torch.split(bias, [len(run.data) for run in runs])
        weight = None
        for run, own in reversed(list(zip(runs, biases, strict=True))):
            weight = replace(self.pack(run, own), rest=weight)
        assert weight is not None
        return weight

"""Moves a checkpoint's tensors into a kernel set, one at a time: reads, shards, quantizes and packs them."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_executor.weights.checkpoint import Checkpoint, QuantizedMatrix, TensorSpec
from tokenloom_executor.weights.quantization import quantize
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
        stored = self.shard.cut(spec, self.checkpoint.read(spec))
        assert isinstance(stored, Tensor)
        return stored.float()

    def matrix(self, spec: TensorSpec, format: WeightFormat | None) -> Tensor | QuantizedMatrix:
        """A tensor of several matrices comes as one, joined by rows."""
        stored = self.shard.cut(spec, self.checkpoint.read(spec))
        if isinstance(stored, Tensor) and stored.ndim == 3:
            stored = stored.flatten(0, 1)
        if format and isinstance(stored, QuantizedMatrix):
            raise StartupError("--quantize needs float weights, and this GGUF file is already quantized")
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

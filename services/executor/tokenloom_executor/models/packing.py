"""Moves a checkpoint's tensors into a kernel set, one at a time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.internal.startup import StartupError
from tokenloom_executor.checkpoints.interface import Blocks, Checkpoint, Entry
from tokenloom_executor.checkpoints.quantization import join, quantize
from tokenloom_executor.models.blueprint import Blueprint, Matrix, NormStyle
from tokenloom_kernels.blocks import BLOCK_SIZE
from tokenloom_kernels.interface import Kernels, Norm, Weight, WeightFormat


def vocabulary_tables(blueprint: Blueprint, checkpoint: Checkpoint) -> list[Matrix]:
    """The embedding and the output layer, or the only one that a tied checkpoint holds."""
    tables = [blueprint.embedding, replace(blueprint.embedding, name="lm_head")]
    if not blueprint.tied:
        return tables
    return [table for table in tables if checkpoint.has(table.weight.name)] or tables[:1]


class Packer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        quantize_to: WeightFormat | None,
        on_read: Callable[[Entry], None],
    ) -> None:
        self._checkpoint = checkpoint
        self._kernels = kernels
        self._quantize_to = quantize_to
        self._on_read = on_read
        # How many of the layers' weights each format holds.
        self.formats: Counter[WeightFormat] = Counter()

    def linear(self, *parts: Matrix) -> Weight:
        stored = join([self._matrix(part, self._quantize_to) for part in parts])
        bias = torch.cat([self._vector(part.bias) for part in parts]) if parts[0].has_bias else None
        weight = self._pack(stored, bias)
        self.formats[weight.format] += weight.outputs * weight.inputs
        return weight

    def table(self, matrix: Matrix) -> Weight:
        return self._pack(self._matrix(matrix, None))

    def embedding_and_head(self, blueprint: Blueprint) -> tuple[Weight, Weight]:
        # Four bits in the output layer cost far more accuracy than they save memory.
        format = self._quantize_to and WeightFormat.Q8_0
        tables = [self._matrix(table, format) for table in vocabulary_tables(blueprint, self._checkpoint)]
        if blueprint.tied and len(tables) == 2 and torch.equal(*map(_data, tables)):
            del tables[1]
        packed = [self._pack(tables.pop(0)) for _ in range(len(tables))]
        return packed[0], packed[-1]

    def norm(self, name: str, size: int, style: NormStyle) -> Norm:
        scale, *bias = (self._vector(entry).to(self._kernels.device) for entry in style.entries(name, size))
        return Norm(scale + style.offset, bias[0] if bias else None, style.epsilon, style.centered)

    def _vector(self, entry: Entry) -> Tensor:
        self._on_read(entry)
        return _data(self._checkpoint.read(entry)).float()

    def _matrix(self, matrix: Matrix, format: WeightFormat | None) -> Tensor | Blocks:
        stored = self._checkpoint.read(matrix.weight)
        if format and isinstance(stored, Blocks):
            raise StartupError("--quantize needs float weights, and this GGUF file is already quantized")
        if format and isinstance(stored, Tensor) and matrix.inputs % BLOCK_SIZE == 0:
            stored = quantize(stored, format)
        self._on_read(matrix.weight)
        return stored

    def _pack(self, stored: Tensor | Blocks, bias: Tensor | None = None) -> Weight:
        try:
            if isinstance(stored, Blocks):
                return self._kernels.pack_blocks(stored.data, stored.format, bias)
            return self._kernels.pack(stored, bias)
        except ValueError as error:
            raise StartupError(f"this model can't be served: {error}") from error


def _data(stored: Tensor | Blocks) -> Tensor:
    return stored.data if isinstance(stored, Blocks) else stored

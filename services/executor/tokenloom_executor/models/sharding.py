"""One rank's part of a model: some attention heads and some of the MLP's width, in every layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.internal.startup import StartupError
from tokenloom_executor.checkpoints.interface import Blocks, Checkpoint, Entry
from tokenloom_executor.models.blueprint import Blueprint, LayerPlan, Matrix
from tokenloom_kernels.blocks import BLOCK_SIZE


@dataclass(frozen=True)
class Shard:
    rank: int
    ranks: int
    # Sums a tensor over all ranks, in place.
    add_up: Callable[[Tensor], None]


class ShardedCheckpoint(Checkpoint):
    """Gives the tensors of `blueprint`, the shard's own. Only one whole tensor is in memory at a time."""

    def __init__(self, whole: Checkpoint, blueprint: Blueprint, shard: Shard) -> None:
        self._whole = whole
        self._shard = shard
        # By name: the whole tensor, and either the widths that its outputs consist of or None to cut inputs.
        self._cuts: dict[str, tuple[Entry, Sequence[int] | None]] = {}
        self.blueprint = blueprint.with_layers(self._cut_layer)

    def has(self, name: str) -> bool:
        return self._whole.has(name)

    def check(self, entries: Sequence[Entry]) -> None:
        self._whole.check([self._cuts.get(entry.name, (entry,))[0] for entry in entries])

    def read(self, entry: Entry) -> Tensor | Blocks:
        if entry.name not in self._cuts:
            return self._whole.read(entry)
        whole, widths = self._cuts[entry.name]
        stored = self._whole.read(whole)
        if not isinstance(stored, Blocks):
            return self._cut(stored, widths)
        if widths is None and entry.shape[1] % BLOCK_SIZE:
            raise self._refusal(f"{whole.shape[1] // BLOCK_SIZE} quantized blocks in a row of {entry.name}")
        return replace(stored, data=self._cut(stored.data, widths))

    def _cut(self, tensor: Tensor, widths: Sequence[int] | None) -> Tensor:
        rank, ranks = self._shard.rank, self._shard.ranks
        if widths is not None:
            return torch.cat([part.chunk(ranks)[rank] for part in tensor.split(list(widths))])
        if tensor.ndim == 2:
            return tensor.chunk(ranks, 1)[rank].contiguous()
        # The ranks' results are summed, so only one may add the bias.
        return tensor * (rank == 0)

    def _cut_layer(self, _: int, layer: LayerPlan) -> LayerPlan:
        heads, inner, ranks = layer.heads, layer.mlp_out.inputs, self._shard.ranks
        counts = {"attention heads": heads.queries, "key-value heads": heads.keys, "MLP columns": inner}
        for name, count in counts.items():
            if count % ranks:
                raise self._refusal(f"{count} {name}")
        qkv = [count * heads.size for count in (heads.queries, heads.keys, heads.keys)]
        mlp = [inner] * (sum(matrix.outputs for matrix in layer.mlp_in) // inner)
        return replace(
            layer,
            heads=replace(heads, queries=heads.queries // ranks, keys=heads.keys // ranks),
            qkv=self._by_outputs(layer.qkv, qkv),
            attention_out=self._by_inputs(layer.attention_out),
            mlp_in=self._by_outputs(layer.mlp_in, mlp),
            mlp_out=self._by_inputs(layer.mlp_out),
        )

    def _by_outputs(self, matrices: tuple[Matrix, ...], widths: list[int]) -> tuple[Matrix, ...]:
        """A checkpoint has either one matrix for each width, or one that joins them all."""
        for matrix in matrices:
            self._note(matrix, widths if len(matrices) == 1 else [matrix.outputs])
        return tuple(replace(matrix, outputs=matrix.outputs // self._shard.ranks) for matrix in matrices)

    def _by_inputs(self, matrix: Matrix) -> Matrix:
        self._note(matrix, None)
        return replace(matrix, inputs=matrix.inputs // self._shard.ranks)

    def _note(self, matrix: Matrix, widths: Sequence[int] | None) -> None:
        for entry in (matrix.weight, matrix.bias):
            self._cuts[entry.name] = (entry, widths)

    def _refusal(self, what: str) -> StartupError:
        return StartupError(f"--tensor-parallel {self._shard.ranks} doesn't divide the model's {what}")

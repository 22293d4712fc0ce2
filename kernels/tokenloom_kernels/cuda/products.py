"""Launches our own matrix product."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..blocks import SCHEMES
from ..experts import Groups
from ..interface import Weight, WeightFormat
from .bricks import macros_of
from .launcher import Launcher
from .program import Program


@dataclass(frozen=True)
class ProductTile:
    program: Program
    rows: int
    columns: int


@cache
def embedding(format: WeightFormat) -> Program:
    return Program("embed", macros=tuple(macros_of(format).items()))


@cache
def tiles(format: WeightFormat) -> list[ProductTile]:
    """Largest first. All fit the 99 KB of shared memory that the smallest supported GPUs allow."""
    scheme = SCHEMES.get(format)

    def tile(rows: int, columns: int, warps_down: int, depth: int, stages: int) -> ProductTile:
        row_bytes = (depth + 8) * 2
        weight_bytes = row_bytes
        if scheme:
            weight_bytes = depth * scheme.bits // 8 + max(1, depth // scheme.size) * len(scheme.head)
        macros = macros_of(format) | {"TILE_ROWS": rows, "TILE_COLUMNS": columns, "WARPS_DOWN": warps_down}
        shared_bytes = stages * (rows * row_bytes + columns * weight_bytes)
        macros |= {"DEPTH": depth, "STAGES": stages, "RESIDENT_BLOCKS": 2}
        return ProductTile(Program("linear", 128, shared_bytes, tuple(macros.items())), rows, columns)

    if scheme is None:
        return [tile(128, 128, 2, 32, 4), tile(64, 128, 2, 64, 3), tile(16, 32, 1, 128, 5)]
    # Warps side by side, so that no weight is dequantized twice in a block.
    return [tile(64, 128, 1, 64, 4), tile(16, 32, 1, 256, 4)]


def multiply(
    launch: Launcher, x: Tensor, weight: Weight, dtype: torch.dtype, groups: Groups | None = None
) -> Tensor:
    rows, inputs = x.shape
    if inputs != weight.inputs:
        raise ValueError(f"linear: x has {inputs} columns, and the weight {weight.inputs} inputs")
    widths = [part.outputs // (groups.count if groups else 1) for part in weight.parts]
    out = launch.empty(rows, sum(widths), dtype=dtype)
    for part, columns in zip(weight.parts, torch.split(out, widths, 1), strict=True):
        _launch_tiles(launch, columns, x, part, groups)
    return out


def _launch_tiles(launch: Launcher, out: Tensor, x: Tensor, weight: Weight, groups: Groups | None) -> None:
    (rows, outputs), count = out.shape, len(groups.matrices) if groups else 0
    # The largest tile that a group's rows half fill and that leaves few processors idle.
    for tile in tiles(weight.format):
        # Each group may end in a tile that is part full.
        grid = (rows // tile.rows + count if count else -(-rows // tile.rows), -(-outputs // tile.columns))
        if 2 * rows >= tile.rows * max(count, 1) and 3 * grid[0] * grid[1] >= 2 * launch.gpu.processors:
            break
    targets = (None, out) if out.dtype == torch.float32 else (out, None)
    tables = (groups.starts, groups.matrices) if groups else (None, None)
    data = weight.data.view(torch.uint8)
    launch(tile.program, grid, *targets, x, data, weight.bias, rows, outputs, weight.inputs, *tables, count)

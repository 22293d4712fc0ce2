"""Launches our own matrix product, and lays quantized weights out for it."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ..blocks import split_blocks
from ..experts import Groups
from ..interface import Weight, WeightFormat
from .launcher import Launcher
from .program import Program

BITS = {WeightFormat.BF16: 16, WeightFormat.F16: 16, WeightFormat.Q8_0: 8, WeightFormat.Q4_0: 4}


@dataclass(frozen=True)
class ProductTile:
    program: Program
    rows: int
    columns: int


@cache
def tiles(bits: int) -> list[ProductTile]:
    """Largest first. All fit the 99 KB of shared memory that the smallest supported GPUs allow."""

    def tile(rows: int, columns: int, warps_down: int, depth: int, stages: int) -> ProductTile:
        row_bytes = (depth + 8) * 2
        weight_bytes = row_bytes if bits == 16 else depth // 32 * (2 + 4 * bits)
        macros = {"BITS": bits, "TILE_ROWS": rows, "TILE_COLUMNS": columns, "WARPS_DOWN": warps_down}
        macros |= {"DEPTH": depth, "STAGES": stages}
        shared_bytes = stages * (rows * row_bytes + columns * weight_bytes)
        return ProductTile(Program("linear", 128, shared_bytes, tuple(macros.items())), rows, columns)

    if bits == 16:
        return [tile(128, 128, 2, 32, 4), tile(64, 128, 2, 64, 3), tile(16, 32, 1, 128, 5)]
    # Warps side by side, so that no weight is dequantized twice in a block.
    return [tile(64, 128, 1, 64, 4), tile(16, 32, 1, 256, 4)]


def multiply(
    launch: Launcher, x: Tensor, weight: Weight, dtype: torch.dtype, groups: Groups | None = None
) -> Tensor:
    rows, inputs = x.shape
    if inputs != weight.inputs:
        raise ValueError(f"linear: x has {inputs} columns, and the weight {weight.inputs} inputs")
    outputs, count = weight.outputs, 0
    tables: tuple[Tensor | None, ...] = None, None
    if groups is not None:
        outputs, count = outputs // groups.count, len(groups.matrices)
        tables = groups.starts, groups.matrices
    # The largest tile that a group's rows half fill and that leaves few processors idle.
    for tile in tiles(BITS[weight.format]):
        # Each group may end in a tile that is part full.
        grid = (rows // tile.rows + count if count else -(-rows // tile.rows), -(-outputs // tile.columns))
        if 2 * rows >= tile.rows * max(count, 1) and 3 * grid[0] * grid[1] >= 2 * launch.gpu.processors:
            break
    out = launch.empty(rows, outputs, dtype=dtype)
    targets = (None, out) if dtype == torch.float32 else (out, None)
    data = weight.data.view(torch.uint8)
    launch(tile.program, grid, *targets, x, data, weight.bias, rows, outputs, inputs, *tables, count)
    return out


def to_bricks(blocks: Tensor, format: WeightFormat) -> Tensor:
    """uint8 [outputs / 8, inputs / 32, a brick's bytes], as `quantized.cuh` describes."""
    scales, values = split_blocks(functional.pad(blocks, (0, 0, 0, -len(blocks) % 8)), format)
    stored = values.view(torch.uint8) + (1 << BITS[format] - 1)
    # From [band, output, block, vector, lane, pair] to [band, block, output, lane, vector, pair].
    by_lane = stored.reshape(len(stored) // 8, 8, -1, 4, 4, 2).permute(0, 2, 1, 4, 3, 5)
    if format is WeightFormat.Q4_0:
        by_lane = by_lane[..., 0] | by_lane[..., 1] << 4
    scale_bytes = scales.unflatten(0, (-1, 8)).transpose(1, 2).contiguous().view(torch.uint8)
    return torch.cat([scale_bytes, by_lane.flatten(2)], 2)

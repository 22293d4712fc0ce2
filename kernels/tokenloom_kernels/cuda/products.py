"""What every method of multiplying takes, and the method that serves any product: tiles of `linear.cu`."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..blocks import SCHEMES
from ..experts import Groups
from ..interface import Weight, WeightFormat
from .bricks import arrays_of, band_bytes, macros_of
from .launcher import Argument, Launcher
from .program import Program

SUM_PARTS = Program("linear_sum", threads=256)


@dataclass(frozen=True)
class Matmul:
    """`x` times one part of a weight."""

    x: Tensor
    weight: Weight
    dtype: torch.dtype
    groups: Groups | None = None
    # Where the result must go, if it is some columns of a wider one.
    out: Tensor | None = None

    @property
    def rows(self) -> int:
        sources = None if self.groups is None else self.groups.sources
        return len(self.x if sources is None else sources)

    @property
    def outputs(self) -> int:
        """Of one matrix."""
        return self.weight.outputs // (self.groups.count if self.groups else 1)

    def target(self, launch: Launcher) -> Tensor:
        return launch.empty(self.rows, self.outputs, dtype=self.dtype) if self.out is None else self.out

    def row_tiles(self, size: int) -> int:
        # Each group may end in a tile that is part full.
        return self.rows // size + len(self.groups.matrices) if self.groups else -(-self.rows // size)

    def arguments(self, out: Tensor, bias: Tensor | None) -> list[Argument]:
        """Those that `linear.cu` and `linear_few.cu` begin with."""
        groups, sizes = self.groups, (self.rows, self.outputs, self.weight.inputs)
        tables: list[Argument] = [None, None, None, 0]
        if groups:
            tables = [groups.starts, groups.matrices, groups.sources, len(groups.matrices)]
        return [*_by_type(out), self.x, *arrays_of(self.weight), bias, *sizes, *tables]


@dataclass(frozen=True)
class ProductTile:
    program: Program
    rows: int
    columns: int
    depth: int

    def multiply(self, launch: Launcher, product: Matmul, parts: int = 1) -> Tensor:
        """With several `parts`, each takes a share of the inputs, and a second kernel adds them up."""
        out, bias = product.target(launch), product.weight.bias
        rows, outputs = out.shape
        grid = product.row_tiles(self.rows) * parts, -(-outputs // self.columns)
        if parts == 1:
            launch(self.program, grid, *product.arguments(out, bias), 1)
            return out
        sums = launch.empty(parts * rows, outputs, dtype=torch.float32)
        launch(self.program, grid, *product.arguments(sums, None), parts)
        launch(
            SUM_PARTS, (rows, -(-outputs // SUM_PARTS.threads)), *_by_type(out), sums, bias, outputs, parts
        )
        return out


@cache
def embedding(format: WeightFormat) -> Program:
    return Program("embed", macros=tuple(macros_of(format).items()))


@cache
def tiles(format: WeightFormat) -> list[ProductTile]:
    """Tallest first, then widest. All fit the 99 KB of shared memory of the smallest supported GPUs."""

    def tile(rows: int, columns: int, warps_down: int, depth: int, stages: int) -> ProductTile:
        stage_bytes = rows * (depth + 8) * 2 + columns // 8 * band_bytes(format, depth)
        shared_bytes = max(stages * stage_bytes, rows * (columns + 8) * 4)
        macros = macros_of(format) | {"TILE_ROWS": rows, "TILE_COLUMNS": columns, "WARPS_DOWN": warps_down}
        macros |= {"DEPTH": depth, "STAGES": stages, "RESIDENT_BLOCKS": 2}
        return ProductTile(Program("linear", 128, shared_bytes, tuple(macros.items())), rows, columns, depth)

    if format in SCHEMES:
        # The largest tile has no registers to spare for a second brick's bytes, or its packed scales.
        scheme = SCHEMES[format]
        depth, stages = (32, 5) if scheme.bits == 8 or scheme.size > scheme.group else (64, 3)
        # Warps side by side, so that no weight is unpacked twice in a block.
        shapes = [(128, 128, 1, depth, stages), (64, 128, 1, 64, 4), (64, 64, 1, 64, 4), (32, 128, 1, 64, 4)]
        shapes += [(32, 32, 1, 128, 4), (16, 128, 1, 128, 4), (16, 32, 1, 256, 4)]
    else:
        shapes = [(128, 128, 2, 32, 4), (64, 128, 2, 64, 3), (64, 64, 2, 64, 4), (32, 128, 1, 64, 4)]
        shapes += [(32, 32, 2, 128, 4), (16, 128, 1, 64, 4), (16, 32, 1, 128, 5)]
    return [tile(*shape) for shape in shapes]


def _by_type(out: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A kernel's `out` and `float_out`."""
    return (None, out) if out.dtype == torch.float32 else (out, None)

"""Which methods can do a product, and which one does it unless the tuner finds a faster."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..blocks import SCHEMES
from ..interface import WeightFormat
from . import few_rows, library_products
from .bricks import BandedWeight
from .launcher import Launcher
from .products import Matmul, ProductTile, tiles

# Beyond this many rows, or this many for each expert, the best method no longer changes.
_MOST_ROWS, _MOST_GROUP_ROWS = 2048, 128
# From here on, arithmetic takes longer than reading the weights.
_MANY_ROWS = 128
_MOST_WIDENED_ELEMENTS = 1 << 28
_PART_COUNTS = (16, 8, 4, 2)


class Method(NamedTuple):
    run: Callable[[Launcher, Matmul], Tensor]
    # Whether it sums in the one order that --reproducible allows.
    same_bits: bool = False


@dataclass(frozen=True)
class ProductShape:
    """All that the choice of a method depends on."""

    format: WeightFormat
    outputs: int
    inputs: int
    # Rounded up to a power of two.
    rows: int
    # In a stack of experts, or 0.
    matrices: int
    float_result: bool
    biased: bool
    fp8: bool

    @classmethod
    def of(cls, product: Matmul) -> "ProductShape":
        weight, groups = product.weight, product.groups
        matrices = groups.count if groups else 0
        rows = 1 << max(0, min(product.rows, most_rows_for(matrices)) - 1).bit_length()
        fp8 = isinstance(weight, BandedWeight) and weight.output_scales is not None
        flags = product.dtype == torch.float32, weight.bias is not None, fp8
        return cls(weight.format, product.outputs, weight.inputs, rows, matrices, *flags)

    def __str__(self) -> str:
        sizes = "x".join(str(size) for size in (self.matrices, self.outputs, self.inputs) if size)
        flags = [name for name in ("float_result", "biased", "fp8") if getattr(self, name)]
        return " ".join([self.format.name, sizes, f"rows={self.rows}", *flags])

    @property
    def active_matrices(self) -> int:
        return min(self.matrices, self.rows) or 1

    @property
    def group_rows(self) -> int:
        """On average."""
        return -(-self.rows // self.active_matrices)

    @property
    def has_few_rows(self) -> bool:
        return self.group_rows <= few_rows.most_rows(self.format, self.inputs)

    def blocks(self, tile: ProductTile) -> int:
        return self.active_matrices * -(-self.group_rows // tile.rows) * -(-self.outputs // tile.columns)


def most_rows_for(matrices: int) -> int:
    """A power of two. A larger product gets the method of one with this many rows."""
    return _MOST_GROUP_ROWS << (matrices - 1).bit_length() if matrices else _MOST_ROWS


@cache
def methods_for(shape: ProductShape, processors: int, reproducible: bool) -> dict[str, Method]:
    """By name, with the default first."""
    whole = {_name(tile): Method(tile.multiply, same_bits=True) for tile in _whole_tiles(shape, processors)}
    if reproducible:
        return whole
    quantized, alone = shape.format in SCHEMES, not shape.matrices
    suits_cublas = alone and not (shape.float_result and shape.biased)
    first: dict[str, Method] = {}
    last: dict[str, Method] = {}
    if shape.fp8 and alone and not shape.float_result:
        (first if shape.rows >= _MANY_ROWS else last)["fp8"] = Method(library_products.in_fp8)
    if suits_cublas and not quantized:
        first["cublas"] = Method(library_products.by_cublas)
    if shape.has_few_rows:
        # Experts' shares of the rows are uneven, so the default leaves them room.
        (first if alone or shape.group_rows == 1 else last)["few"] = Method(few_rows.multiply)
    fits = shape.outputs * shape.inputs <= _MOST_WIDENED_ELEMENTS
    if suits_cublas and quantized and fits and shape.rows >= _MANY_ROWS:
        last["widened"] = Method(library_products.widened)
    return first | (_split_tiles(shape, processors) if alone else {}) | whole | last


def _height(shape: ProductShape) -> int:
    """That of the lowest tiles that take all rows, so that each weight is read and unpacked once."""
    heights = [tile.rows for tile in tiles(shape.format)]
    return min((height for height in heights if height >= shape.group_rows), default=max(heights))


def _whole_tiles(shape: ProductShape, processors: int) -> list[ProductTile]:
    """First the largest that leaves few processors idle, but never one under half the height."""
    height = _height(shape)
    near = [tile for tile in tiles(shape.format) if height // 4 <= tile.rows <= height]
    tall = [tile for tile in near if 2 * tile.rows >= height]
    busy = (tile for tile in tall if 3 * shape.blocks(tile) >= 2 * processors)
    default = next(busy, max(tall, key=shape.blocks))
    return [default, *(tile for tile in near if tile is not default)]


def _split_tiles(shape: ProductShape, processors: int) -> dict[str, Method]:
    """A tile of the full height can fill the GPU if blocks share its inputs. The most parts come first."""
    tile = next(tile for tile in tiles(shape.format) if tile.rows == _height(shape))
    most = min(2 * processors // shape.blocks(tile), shape.inputs // (2 * tile.depth))
    return {
        f"{_name(tile)}/{parts}": Method(partial(tile.multiply, parts=parts))
        for parts in _PART_COUNTS
        if parts <= most
    }


def _name(tile: ProductTile) -> str:
    return f"{tile.rows}x{tile.columns}"

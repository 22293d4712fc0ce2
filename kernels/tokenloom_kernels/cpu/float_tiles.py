"""A register tile of a product with float weights.

Lanes are outputs, and each adds its inputs one by one in order. So the tile's shape can't change a bit.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tokenloom_kernels.cpu.emit import F32, Value, Variable, loop
from tokenloom_kernels.cpu.panels import typed, widen
from tokenloom_kernels.cpu.unit import LANES
from tokenloom_kernels.cpu.vectors import CACHE_LINE, fma, load, prefetch, splat
from tokenloom_kernels.interface import WeightFormat

Sums = list[list[Variable]]


class Lookahead(NamedTuple):
    """What a tile prefetches: from `start` bytes past each panel, `pace` bytes for each line that it reads."""

    start: Value
    pace: Value


def zeros(rows: int, width: int) -> Sums:
    return [[Variable(splat(0.0)) for _ in range(width)] for _ in range(rows)]


def accumulate(sums: Sums, factors: list[Value], vectors: list[Value]) -> None:
    """Adds an outer product: a number for each row, by a vector for each column."""
    for row, factor in zip(sums, factors, strict=True):
        for total, vector in zip(row, vectors, strict=True):
            total.set(fma(vector, factor, total))


def float_tile(
    rows: list[Value], panels: list[Value], format: WeightFormat, inputs: Value, ahead: Lookahead
) -> Sums:
    sums = zeros(len(rows), len(panels))
    per_line = CACHE_LINE // (LANES * format.value.itemsize)

    def columns() -> Iterator[Value]:
        unrolled = inputs - inputs % 4
        fetched = Variable(ahead.start)
        for first in loop(0, unrolled, 4):
            for offset in range(4):
                if offset % per_line == 0:
                    for panel in panels:
                        prefetch(panel + fetched)
                    fetched.set(fetched + ahead.pace)
                yield first + offset
        yield from loop(unrolled, inputs)

    for column in columns():
        weights = [widen(load(typed(panel, format) + column * LANES), format) for panel in panels]
        accumulate(sums, [row.to(F32)[column] for row in rows], weights)
    return sums

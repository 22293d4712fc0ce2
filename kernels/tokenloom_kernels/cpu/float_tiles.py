"""A register tile of a product with float weights.

Lanes are outputs, and each adds its inputs one by one in order. So the tile's shape can't change a bit.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

from ..interface import WeightFormat
from .emit import F32, I8, I16, I32, Value, Variable, loop, opaque, unit
from .unit import LANES
from .vectors import CACHE_LINE, fma, from_half, in_order, join, load, prefetch, splat, split

UNROLL = 4
Multiply = Callable[[Value, Value, Value], Value]


class Lookahead(NamedTuple):
    """A tile prefetches from `start` bytes past each panel: `pace` bytes for each line that it reads."""

    start: Any
    pace: Any


def place_of(panel: Value, format: WeightFormat, first: Value, offset: int = 0) -> Value:
    """Where the lanes of input `first + offset` start. bfloat16 inputs lie in pairs, a word for each lane."""
    if format is WeightFormat.BF16:
        return panel.to(I32) + first // 2 * LANES + offset // 2 * LANES
    return panel.to(F32 if format is WeightFormat.F32 else I16) + first * LANES + offset * LANES


def widen(stored: Value, format: WeightFormat, odd: Value | int = 0) -> Value:
    if format is WeightFormat.BF16:
        # One instruction, where it is known which of the pair is wanted.
        return (stored >> odd * 16 << 16).cast("bitcast", F32)
    return from_half(stored) if format is WeightFormat.F16 else stored


class Sums:
    """Rows of logical vectors, held a register at a time."""

    def __init__(self, initial: list[list[Value]], multiply: Multiply = fma) -> None:
        self._multiply = multiply
        self._rows = [[Variable(part) for vector in row for part in split(vector)] for row in initial]
        self._lanes = unit().bits // 32

    def add(self, factors: list[Value], columns: list[Value], format: WeightFormat, odd: Any = 0) -> None:
        """Adds an outer product: the number at each of `factors`, by the vector at each of `columns`."""
        places = [column + lane for column in columns for lane in range(0, LANES, self._lanes)]
        number = cache(lambda row: factors[row][0])
        vector = cache(lambda column: widen(load(places[column], self._lanes), format, odd))
        cells = list(product(range(len(factors)), range(len(places))))
        # The side that takes fewer registers stays in them, and the other passes through one at a time.
        for row, column in sorted(cells, key=itemgetter(len(factors) < len(places))):
            total = self._rows[row][column]
            total.set(in_order(self._multiply(vector(column), number(row), total)))

    def totals(self) -> list[list[Value]]:
        count = LANES // self._lanes
        return [[join(row[n : n + count]) for n in range(0, len(row), count)] for row in self._rows]


def float_tile(
    rows: list[Value],
    panels: list[Value],
    format: WeightFormat,
    inputs: Value,
    ahead: Lookahead,
    multiply: Multiply = fma,
) -> list[list[Value]]:
    sums = Sums([[splat(0.0)] * len(panels)] * len(rows), multiply)
    rows, panels = [opaque(row) for row in rows], [opaque(panel) for panel in panels]
    lines = UNROLL * LANES * format.value.itemsize // CACHE_LINE
    unrolled, fetched = inputs - inputs % UNROLL, Variable(ahead.start)
    for start, end, step in ((0, unrolled, UNROLL), (unrolled, inputs, 1)):
        for first in loop(start, end, step):
            if step == UNROLL:
                for panel in panels:
                    for line in range(lines):
                        prefetch(panel.to(I8) + fetched + line * CACHE_LINE)
                fetched.set(fetched + ahead.pace * lines)
            for n in range(step):
                columns = [place_of(panel, format, first, n) for panel in panels]
                sums.add(
                    [row + first + n for row in rows], columns, format, n % 2 if step == UNROLL else first % 2
                )
    return sums.totals()

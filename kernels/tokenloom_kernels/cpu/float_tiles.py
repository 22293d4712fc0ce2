"""A register tile of a product with float weights.

Lanes are outputs, and each adds its inputs one by one in order. So the tile's shape can't change a bit.
"""

from functools import cache
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

from ..interface import WeightFormat
from .emit import I8, Value, Variable, loop, opaque, unit
from .panels import typed, widen
from .unit import LANES
from .vectors import CACHE_LINE, fma, in_order, join, load, prefetch, splat, split

UNROLL = 4


class Lookahead(NamedTuple):
    """A tile prefetches from `start` bytes past each panel: `pace` bytes for each line that it reads."""

    start: Any
    pace: Any


class Sums:
    """Rows of logical vectors, held a register at a time."""

    def __init__(self, initial: list[list[Value]]) -> None:
        self._rows = [[Variable(part) for vector in row for part in split(vector)] for row in initial]
        self._lanes = unit().bits // 32

    def add(self, factors: list[Value], columns: list[Value], format: WeightFormat) -> None:
        """Adds an outer product: the number at each of `factors`, by the vector at each of `columns`."""
        places = [column + lane for column in columns for lane in range(0, LANES, self._lanes)]
        number = cache(lambda row: factors[row][0])
        vector = cache(lambda column: widen(load(places[column], self._lanes), format))
        cells = list(product(range(len(factors)), range(len(places))))
        # The side that takes fewer registers stays in them, and the other passes through one at a time.
        for row, column in sorted(cells, key=itemgetter(len(factors) < len(places))):
            total = self._rows[row][column]
            total.set(in_order(fma(vector(column), number(row), total)))

    def totals(self) -> list[list[Value]]:
        count = LANES // self._lanes
        return [[join(row[n : n + count]) for n in range(0, len(row), count)] for row in self._rows]


def float_tile(
    rows: list[Value], panels: list[Value], format: WeightFormat, inputs: Value, ahead: Lookahead
) -> list[list[Value]]:
    sums = Sums([[splat(0.0)] * len(panels)] * len(rows))
    rows, panels = [opaque(row) for row in rows], [opaque(typed(panel, format)) for panel in panels]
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
                columns = [panel + first * LANES + n * LANES for panel in panels]
                sums.add([row + first + n for row in rows], columns, format)
    return sums.totals()

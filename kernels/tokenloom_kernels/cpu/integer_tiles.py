"""A register tile of a product with quantized weights, in any of their layouts.

Inputs come rounded to integers, with a scale for each 32. The sum of a group's products is then exact, and
groups are added in order, so the tile's shape can't change a bit. FP8's inputs stay floats, added one by one.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba.core import cgutils

from ..blocks import BLOCK_SIZE, Codes
from .emit import F32, I32, Spilled, Value, Variable, builder, loop, unit
from .float_tiles import Lookahead
from .integer_dots import add_pairs, add_quads, has_vnni, in_halves, total_of_halves
from .panels import Layout, Multiple, PanelBlock
from .rounding import INTEGERS, OFFSETS, SCALE, SUM, block_words
from .unit import LANES, Unit
from .vectors import CACHE_LINE, fma, in_order, join, load, prefetch, splat, split, store


class Shift(NamedTuple):
    """x86 multiplies 8-bit inputs only by unsigned bytes, so weights are shifted, and the sums corrected."""

    added: int
    # What a weight of 0 is after that, and the largest that one can be.
    zero: int
    largest: int


def shift_for(layout: Layout, unit: Unit) -> Shift:
    scheme = layout.scheme
    if layout.input_bits != 8:
        return Shift(0, scheme.zero, 0)
    lowest = -128 if scheme.codes is Codes.SIGNED else min(scheme.table, default=0)
    largest = max(scheme.table, default=lowest + (1 << scheme.bits) - 1) - lowest
    # Without VNNI, wide weights are made signed instead.
    added = -lowest if largest < 128 or has_vnni(unit) else -128 * (lowest == 0)
    return Shift(added, scheme.zero + added, largest)


class GroupScales:
    """One block's scales and minimums, unpacked once onto the stack, and looked up by group."""

    def __init__(self, block: PanelBlock, layout: Layout) -> None:
        scales, minimums = zip(*layout.scheme.scales(block), strict=True)
        self.scale = _table(
            [each * 256.0 for each in scales] if layout.scheme.codes is Codes.E4M3 else scales
        )
        self.minimum = None if minimums[0] is None else _table(minimums)


def _table(entries: Sequence[Any]) -> Callable[[Any], Value]:
    if isinstance(entries[0], Multiple):
        factor, counts = Spilled(entries[0].factor), _table([each.times for each in entries])
        return lambda group: factor * counts(group).cast("sitofp", F32)
    kind = entries[0].type
    memory = Value(cgutils.alloca_once(builder(), kind, size=len(entries))).to(kind.element)
    for n, vector in enumerate(entries):
        store(memory + n * LANES, vector)
    return lambda group: load(memory + group * LANES)


class Fetcher:
    """Prefetches the panels while a tile reads them, a span at a time."""

    def __init__(self, panels: list[Value], layout: Layout, ahead: Lookahead, alone: bool) -> None:
        self._panels, self._layout, self._pace, self._alone = panels, layout, ahead.pace, alone
        self._bytes = LANES * layout.scheme.block_bytes * layout.span // layout.scheme.size
        self._fetched = Variable(ahead.start)
        self._lines: list[deque[Value]] = [deque() for _ in panels]

    def begin_span(self) -> None:
        fetched, read = self._fetched, self._bytes
        end = fetched + (read if self._alone else (self._pace * read + (CACHE_LINE - 1)) // CACHE_LINE)
        if self._alone:
            # One row must fetch all that it reads. In a burst, that would stall its arithmetic.
            lines = range(0, read, CACHE_LINE)
            self._lines = [deque(panel + fetched + line for line in lines) for panel in self._panels]
        else:
            for offset in loop(fetched + (CACHE_LINE - 1) & -CACHE_LINE, end, CACHE_LINE):
                for panel in self._panels:
                    prefetch(panel + offset)
        fetched.set(end)

    def keep_up(self, column: int, inputs: int) -> None:
        """Before a panel's codes are read, up to this many of the span's inputs."""
        lines, span = self._lines[column], self._layout.span
        while len(lines) > self._bytes * (span - inputs) // (span * CACHE_LINE):
            prefetch(lines.popleft())


def integer_tile(
    rows: list[Value], panels: list[Value], layout: Layout, inputs: Value, ahead: Lookahead
) -> Sequence[Sequence[Value]]:
    total = Spilled if _few_registers() and len(rows) > 2 else Variable
    scheme, sums = layout.scheme, [[total(splat(0.0)) for _ in panels] for _ in rows]
    span, words, count = layout.span, block_words(layout.input_bits), min(scheme.group, BLOCK_SIZE)
    fetcher = Fetcher(panels, layout, ahead, alone=len(rows) == 1)
    # Moved on by each span, so that every address is one of these plus a constant.
    starts = [Variable(row.to(I32)) for row in rows]
    for index in loop(0, inputs // scheme.size):
        blocks = [PanelBlock(panel, index, layout) for panel in panels]
        scales = [GroupScales(block, layout) for block in blocks]
        start: Any
        for start in loop(0, scheme.size, span) if scheme.size > span else [0]:
            fetcher.begin_span()
            for first in range(0, span, count):
                rounded = [row + first // BLOCK_SIZE * words for row in starts]
                dots = _dots(rounded, blocks, layout, start, range(first, first + count), fetcher)
                _add_group(sums, dots, rounded, scales, layout, start // scheme.group + first // scheme.group)
            for row in starts:
                row.set(row + span // BLOCK_SIZE * words)
    return sums


def _few_registers() -> bool:
    return unit().bits < 512


def _dots(
    rounded: list[Value],
    blocks: list[PanelBlock],
    layout: Layout,
    start: Any,
    inputs: range,
    fetcher: Fetcher,
) -> list[list[Value]]:
    """The unscaled sums of one group, or of 32 inputs of a longer one, counted from `start` in the blocks."""
    width, shift, run = layout.width, shift_for(layout, unit()), layout.planes[0].run
    halves = width == 4 and in_halves(shift.largest)
    word = OFFSETS if len(inputs) == BLOCK_SIZE else OFFSETS + 1 + inputs[0] // len(inputs) % 2
    nothing = splat(0, F32 if width == 1 else I32)
    offsets = [splat(x[word], I32) if shift.zero else nothing for x in rounded]
    dots = [[nothing if halves else offset for _ in blocks] for offset in offsets]
    # Inputs that share their bytes are taken together. With few registers, only two vectors at a time.
    places = sorted(inputs[::width], key=lambda place: place % run)
    turn = 2 if _few_registers() or width < 4 else 8
    for first in range(0, len(places), turn):
        some = places[first : first + turn]
        dots = [[_in_order(dot) if first and not _few_registers() else dot for dot in row] for row in dots]
        for column, block in enumerate(blocks):
            fetcher.keep_up(column, inputs.start + (first + len(some)) * width)
            weights = [_weights(block, block.codes(start, place), layout) for place in some]
            for row, x in zip(dots, rounded, strict=True):
                factors = x.to(F32) if width == 1 else x + INTEGERS
                own = [factors[place % BLOCK_SIZE // width] for place in some]
                dot = row[column]
                if width == 4:
                    dot = add_quads(dot, weights, own, shift.largest)
                else:
                    for vector, factor in zip(weights, own, strict=True):
                        dot = add_pairs(dot, vector, factor) if width == 2 else fma(vector, factor, dot)
                row[column] = _in_order(dot) if _few_registers() else dot
    if halves:
        return [
            [total_of_halves(dot) + offset for dot in row] for row, offset in zip(dots, offsets, strict=True)
        ]
    return dots


def _weights(block: PanelBlock, codes: Value, layout: Layout) -> Value:
    if layout.width == 4:
        return block.integers(codes, shift_for(layout, unit()).added)
    return block.pairs(codes) if layout.width == 2 else block.floats(codes)


def _add_group(
    sums: list[list[Variable]],
    dots: list[list[Value]],
    rounded: list[Value],
    scales: list[GroupScales],
    layout: Layout,
    group: Any,
) -> None:
    factors = [(each.scale(group), each.minimum(group) if each.minimum else None) for each in scales]
    for totals, row, x in zip(sums, dots, rounded, strict=True):
        own, negated_sum = (x.to(F32)[word] for word in (SCALE, SUM))
        for total, dot, (scale, minimum) in zip(totals, row, factors, strict=True):
            floats = layout.input_bits == 32
            added = fma(dot, scale, total) if floats else fma(dot.cast("sitofp", F32), scale * own, total)
            added = added if minimum is None else fma(minimum, negated_sum, added)
            total.set(_in_order(added))


def _in_order(vector: Value) -> Value:
    return join([in_order(register) for register in split(vector)])

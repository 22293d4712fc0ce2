"""A register tile of a product with quantized weights, in any of their layouts.

Inputs come rounded to integers, with a scale for each 32. The sum of a group's products is then exact, and
groups are added in order, so the tile's shape can't change a bit. FP8's inputs stay floats, added one by one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numba.core import cgutils

from ..blocks import BLOCK_SIZE, Codes
from .emit import F32, I32, Value, Variable, builder, loop, unit
from .float_tiles import Lookahead
from .integer_dots import add_pairs, add_quads, has_vnni, in_halves, total_of_halves
from .panels import Layout, PanelBlock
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
    """One block's scales and minimums, worked out once and kept on the stack."""

    def __init__(self, block: PanelBlock, layout: Layout) -> None:
        groups = list(layout.scheme.scales(block))
        self.has_minimums = groups[0][1] is not None
        self._memory = Value(cgutils.alloca_once(builder(), splat(0.0).type, size=2 * len(groups))).to(F32)
        for n, (scale, minimum) in enumerate(groups):
            store(self._memory + 2 * n * LANES, scale * 256.0 if layout.scheme.codes is Codes.E4M3 else scale)
            if minimum is not None:
                store(self._memory + (2 * n + 1) * LANES, minimum)

    def scale(self, group: Any) -> Value:
        return load(self._memory + 2 * LANES * group)

    def minimum(self, group: Any) -> Value:
        return load(self._memory + 2 * LANES * group + LANES)


def integer_tile(
    rows: list[Value], panels: list[Value], layout: Layout, inputs: Value, ahead: Lookahead
) -> Sequence[Sequence[Value]]:
    scheme, sums = layout.scheme, [[Variable(splat(0.0)) for _ in panels] for _ in rows]
    span, words, count = layout.span, block_words(layout.input_bits), min(scheme.group, BLOCK_SIZE)
    fetched, span_bytes = Variable(ahead.start), LANES * scheme.block_bytes * span // scheme.size
    # Moved on by each span, so that every address is one of these plus a constant.
    starts = [Variable(row.to(I32)) for row in rows]
    for index in loop(0, inputs // scheme.size):
        blocks = [PanelBlock(panel, index, layout) for panel in panels]
        scales = [GroupScales(block, layout) for block in blocks]
        start: Any
        for start in loop(0, scheme.size, span) if scheme.size > span else [0]:
            _fetch_ahead(panels, fetched, ahead, span_bytes, alone=len(rows) == 1)
            for first in range(0, span, count):
                rounded = [row + first // BLOCK_SIZE * words for row in starts]
                dots = _dots(rounded, blocks, layout, start, range(first, first + count))
                _add_group(sums, dots, rounded, scales, layout, start // scheme.group + first // scheme.group)
            for row in starts:
                row.set(row + span // BLOCK_SIZE * words)
    return sums


def _fetch_ahead(panels: list[Value], fetched: Variable, ahead: Lookahead, read: int, alone: bool) -> None:
    """Before a tile reads so many bytes of each panel. If it is `alone`, it must fetch as many."""
    end = fetched + (read if alone else (ahead.pace * read + (CACHE_LINE - 1)) // CACHE_LINE)
    lines = (fetched + line for line in range(0, read, CACHE_LINE))
    for offset in lines if alone else loop(fetched + (CACHE_LINE - 1) & -CACHE_LINE, end, CACHE_LINE):
        for panel in panels:
            prefetch(panel + offset)
    fetched.set(end)


def _dots(
    rounded: list[Value], blocks: list[PanelBlock], layout: Layout, start: Any, inputs: range
) -> list[list[Value]]:
    """The unscaled sums of one group, or of 32 inputs of a longer one, counted from `start` in the blocks."""
    width, shift, run = layout.width, shift_for(layout, unit()), layout.planes[0].run
    halves = width == 4 and in_halves(shift.largest)
    word = OFFSETS if len(inputs) == BLOCK_SIZE else OFFSETS + 1 + inputs[0] // len(inputs) % 2
    nothing = splat(0, F32 if width == 1 else I32)
    offsets = [splat(x[word], I32) if shift.zero else nothing for x in rounded]
    dots = [[nothing if halves else offset for _ in blocks] for offset in offsets]
    # Inputs that share their bytes are taken together. With few registers, only two vectors at a time.
    places, turn = (
        sorted(inputs[::width], key=lambda place: place % run),
        8 if unit().bits == 512 and width == 4 else 2,
    )
    for first in range(0, len(places), turn):
        some = places[first : first + turn]
        dots = [[_in_order(dot) if first else dot for dot in row] for row in dots]
        for column, block in enumerate(blocks):
            weights = [_weights(block, block.codes(start, place), layout) for place in some]
            for row, x in zip(dots, rounded, strict=True):
                factors = x.to(F32) if width == 1 else x + INTEGERS
                own = [factors[place % BLOCK_SIZE // width] for place in some]
                if width == 4:
                    row[column] = add_quads(row[column], weights, own, shift.largest)
                    continue
                for vector, factor in zip(weights, own, strict=True):
                    dot = row[column]
                    row[column] = add_pairs(dot, vector, factor) if width == 2 else fma(vector, factor, dot)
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
    factors = [(each.scale(group), each.minimum(group) if each.has_minimums else None) for each in scales]
    for totals, row, x in zip(sums, dots, rounded, strict=True):
        own, negated_sum = (x.to(F32)[word] for word in (SCALE, SUM))
        for total, dot, (scale, minimum) in zip(totals, row, factors, strict=True):
            floats = layout.input_bits == 32
            added = fma(dot, scale, total) if floats else fma(dot.cast("sitofp", F32), scale * own, total)
            added = added if minimum is None else fma(minimum, negated_sum, added)
            total.set(_in_order(added))


def _in_order(vector: Value) -> Value:
    return join([in_order(register) for register in split(vector)])

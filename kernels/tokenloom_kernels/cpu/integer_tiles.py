"""A register tile of a product with quantized weights, in any of their layouts.

Inputs come rounded to integers, with a scale for each 32. The sum of a group's products is then exact, and
groups are added in order, so the tile's shape can't change a bit. FP8's inputs stay floats, added one by one.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numba.core import cgutils

from ..blocks import BLOCK_SIZE, Codes
from .emit import F32, I32, Value, Variable, builder, loop, unit
from .float_tiles import Lookahead, fetch_ahead
from .integer_dots import add_pairs, add_quads, has_vnni, in_halves, total_of_halves
from .panels import Layout, PanelBlock
from .rounding import INTEGERS, OFFSETS, SCALE, SUM, block_words
from .unit import LANES, Unit
from .vectors import fma, in_order, join, load, splat, split, store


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
    # Where the nibbles of a byte are 32 inputs apart, both are taken in one turn, so that shifts are known.
    span = 2 * BLOCK_SIZE if scheme.planes[0][1:] == (4, BLOCK_SIZE) else BLOCK_SIZE
    fetched, span_bytes = Variable(ahead.start), LANES * scheme.block_bytes * span // scheme.size
    words = block_words(layout.input_bits)
    for index in loop(0, inputs // scheme.size):
        blocks = [PanelBlock(panel, index, layout) for panel in panels]
        scales = [GroupScales(block, layout) for block in blocks]
        for number in _turns(scheme.size // span):
            fetch_ahead(panels, fetched, ahead, span_bytes)
            for start in range(0, span, min(scheme.group, BLOCK_SIZE)):
                first = number * span + start
                step = index * (scheme.size // BLOCK_SIZE) + first // BLOCK_SIZE
                rounded = [row.to(I32) + step * words for row in rows]
                dots = _dots(rounded, blocks, layout, first, start % BLOCK_SIZE)
                _add_group(sums, dots, rounded, scales, layout, first // scheme.group)
    return sums


def _turns(count: int) -> Iterable[Any]:
    return [0] if count == 1 else loop(0, count)


def _dots(
    rounded: list[Value], blocks: list[PanelBlock], layout: Layout, first: Any, start: int
) -> list[list[Value]]:
    """The unscaled sums of one group, or of 32 inputs of a longer one. `start` is its place in `rounded`."""
    width, count, shift = layout.width, min(layout.scheme.group, BLOCK_SIZE), shift_for(layout, unit())
    halves = width == 4 and in_halves(shift.largest)
    offsets = [
        splat(x[OFFSETS + (count < BLOCK_SIZE) + start // count] if shift.zero else 0, I32) for x in rounded
    ]
    nothing = splat(0.0) if width == 1 else splat(0, I32)
    dots = [[Variable(nothing if halves or width == 1 else each) for _ in blocks] for each in offsets]
    # A turn takes some vectors of weights that share their bytes, or else neighbours. With few registers,
    # LLVM would spill if it saw more than two at once.
    run = min(layout.planes[0].run, count)
    stride = min(run, width * max(1, (8 if unit().bits == 512 else 2) * run // count))
    places = [(part, n) for n in range(0, stride, width) for part in range(0, count, run)]
    for turn in _turns(run // stride):
        for column, block in enumerate(blocks):
            codes = [block.codes(first + part, turn * stride + n) for part, n in places]
            words = [turn * (stride // width) + (start + part + n) // width for part, n in places]
            if width == 4:
                weights = [block.integers(each, shift.added) for each in codes]
                for row, x in zip(dots, rounded, strict=True):
                    quads = [x[INTEGERS + word] for word in words]
                    row[column].set(add_quads(row[column], weights, quads, shift.largest))
                continue
            for each, word in zip(codes, words, strict=True):
                vector = block.pairs(each) if width == 2 else block.floats(each)
                for row, x in zip(dots, rounded, strict=True):
                    if width == 2:
                        row[column].set(add_pairs(row[column], vector, x[INTEGERS + word]))
                    else:
                        row[column].set(fma(vector, x.to(F32)[word], row[column]))
    return [
        [total_of_halves(dot) + offset if halves else dot for dot in row]
        for row, offset in zip(dots, offsets, strict=True)
    ]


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
            total.set(join([in_order(register) for register in split(added)]))

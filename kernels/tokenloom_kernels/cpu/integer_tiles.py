"""Products with Q8_0 and Q4_0 weights: each block of inputs is rounded to integers with a scale of its own.

Inputs get 16 bits for Q8_0, which costs AVX2 no more than 8 would, and 8 bits for Q4_0. A block's sum is
exact, and blocks are added in order, so the tile's shape can't change a bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..blocks import BLOCK_BYTES, BLOCK_SIZE
from ..interface import WeightFormat
from .emit import F32, I8, I16, I32, Value, Variable, cases, loop, select
from .float_tiles import Lookahead
from .integer_dots import add_quads, dot_pairs, total_of_quads
from .native import Longs, Matrix, emitted, operation, read, row_of, share
from .panels import FORMATS, SCALE_BYTES, block_scales
from .tape import Recorder
from .unit import LANES
from .vectors import CACHE_LINE, ROUNDER, fma, larger, load, magnitude, prefetch, reduce, splat, store

INPUT_TYPES = {WeightFormat.Q8_0: I16, WeightFormat.Q4_0: I8}
# A rounded block is these 32-bit words: its scale, what Q4_0's offset of 8 takes from a sum, its integers.
SCALE, OFFSET, INTEGERS = range(3)
BLOCK_WORDS = {format: INTEGERS + BLOCK_SIZE * kind.width // 32 for format, kind in INPUT_TYPES.items()}


def integer_tile(
    rows: list[Value], panels: list[Value], format: WeightFormat, inputs: Value, ahead: Lookahead
) -> Sequence[Sequence[Value]]:
    sums = [[Variable(splat(0.0)) for _ in panels] for _ in rows]
    fetched = Variable(ahead.start)
    lines = (BLOCK_BYTES[format] - SCALE_BYTES) * LANES // CACHE_LINE
    for index in loop(0, inputs // BLOCK_SIZE):
        rounded = [row.to(I32) + index * BLOCK_WORDS[format] for row in rows]
        blocks = [panel + index * (LANES * BLOCK_BYTES[format]) for panel in panels]
        dots = [[Variable(splat(0, I32)) for _ in panels] for _ in rows]
        # The scales are half a line.
        fetched.set(fetched + (ahead.pace >> 1))
        for line in loop(0, lines):
            for column, (panel, block) in enumerate(zip(panels, blocks, strict=True)):
                prefetch(panel + fetched)
                weights = block + (LANES * SCALE_BYTES + line * CACHE_LINE)
                add_line = _add_q8_line if format is WeightFormat.Q8_0 else _add_q4_line
                add_line([row[column] for row in dots], weights, [x + INTEGERS for x in rounded], line)
            fetched.set(fetched + ahead.pace)
        for column, block in enumerate(blocks):
            scales = block_scales(block)
            for row, x in enumerate(rounded):
                dot: Value = dots[row][column]
                if format is WeightFormat.Q4_0:
                    dot = total_of_quads(dot) + x[OFFSET]
                total = sums[row][column]
                total.set(fma(dot.cast("sitofp", F32), scales * x.to(F32)[SCALE], total))
    return sums


def _add_q8_line(dots: list[Variable], weights: Value, rows: list[Value], line: Value) -> None:
    for half in range(2):
        pairs = load(weights + half * 2 * LANES, 2 * LANES).cast("sext", I16)
        for dot, x in zip(dots, rows, strict=True):
            dot.set(dot + dot_pairs(pairs, x[2 * line + half]))


def _add_q4_line(dots: list[Variable], weights: Value, rows: list[Value], line: Value) -> None:
    packed = load(weights, 4 * LANES)
    # The high nibbles belong to the block's second half, four words on.
    for word, quads in ((line, packed & 15), (line + 4, packed >> 4)):
        for dot, x in zip(dots, rows, strict=True):
            dot.set(add_quads(dot, quads, x[word]))


@emitted()
def _round_row(target: Value, x: Value, inputs: Value, format: Value) -> None:
    for code in cases(format, map(FORMATS.index, INPUT_TYPES)):
        kind, words = INPUT_TYPES[FORMATS[code]], BLOCK_WORDS[FORMATS[code]]
        limit = 2.0 ** (kind.width - 1) - 1
        for index in loop(0, inputs // BLOCK_SIZE):
            block = target.to(I32) + index * words
            halves = [load(x + index * BLOCK_SIZE + start) for start in (0, LANES)]
            # As integers, sizes keep their order and NaN is the largest: so it reaches the result.
            low, high = (magnitude(half).cast("bitcast", I32) for half in halves)
            largest = reduce(larger(low, high), larger).cast("bitcast", F32)
            factor = select(largest > 1e-30, limit / largest, 0.0)
            low, high = (fma(x, factor, ROUNDER).cast("bitcast", I32).cast("trunc", kind) for x in halves)
            block.to(F32)[SCALE] = largest * (1 / limit)
            block[OFFSET] = reduce(low.cast("sext", I32) + high.cast("sext", I32)) * -8
            store((block + INTEGERS).to(kind), low)
            store((block + INTEGERS).to(kind) + LANES, high)


class Rounding(NamedTuple):
    result: Matrix
    x: Matrix
    inputs: int
    format: int
    rows: int
    tasks: int


@operation
def _round(args: Longs, task: int, thread: int) -> None:
    job = read(Rounding, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        _round_row(row_of(job.result, row), row_of(job.x, row), job.inputs, job.format)


def round_inputs(recorder: Recorder, x: Tensor, format: WeightFormat) -> Tensor:
    rows, inputs = x.shape
    result = recorder.empty(rows, inputs // BLOCK_SIZE * BLOCK_WORDS[format])
    tasks = recorder.row_tasks(rows, 2 * inputs)
    recorder.run(_round, tasks, Rounding(result, x, inputs, FORMATS.index(format), rows, tasks))
    return result

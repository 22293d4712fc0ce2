"""Rounds a product's inputs: to integers, each 32 with a scale of their own, or to bfloat16."""

import math
from typing import NamedTuple

from torch import Tensor

from ..blocks import BLOCK_SIZE
from .bfloat16_dots import to_bfloat16
from .emit import F32, I8, I16, I32, Value, cases, loop, select
from .native import Longs, Matrix, emitted, operation, read, row_of, share
from .tape import Recorder
from .unit import LANES
from .vectors import ROUNDER, chunks, fma, larger, load, magnitude, reduce, store

# A rounded block is these 32-bit words: its scale; its sum, negated, for the weights' minimums; what the
# weights' zero takes from the sum of the whole block, and of each half; and its integers.
SCALE, SUM, OFFSETS, INTEGERS = 0, 1, 2, 5
ROUNDER_BITS = 0x4B400000


def block_words(bits: int) -> int:
    return BLOCK_SIZE if bits == 32 else INTEGERS + BLOCK_SIZE * bits // 32


class Rounding(NamedTuple):
    result: Matrix
    x: Matrix
    inputs: int
    bits: int
    zero: int
    # Whether the weights' groups are half blocks.
    halves: int
    rows: int
    tasks: int


@emitted()
def _round_row(job: Rounding, row: Value) -> None:
    target, x = row_of(job.result, row).to(I32), row_of(job.x, row)
    for bits in cases(job.bits, (8, 16)):
        kind, limit = I8 if bits == 8 else I16, 2.0 ** (bits - 1) - 1
        for index in loop(0, job.inputs // BLOCK_SIZE):
            block = target + index * block_words(bits)
            halves = [load(x + index * BLOCK_SIZE + start) for start in (0, LANES)]
            # As integers, sizes keep their order and NaN is the largest: so it reaches the result.
            low, high = (magnitude(half).cast("bitcast", I32) for half in halves)
            largest = reduce(larger(low, high), larger).cast("bitcast", F32)
            factor, scale = select(largest > 1e-30, limit / largest, 0.0), largest * (1 / limit)
            low, high = (fma(x, factor, ROUNDER).cast("bitcast", I32) - ROUNDER_BITS for x in halves)
            total = 0 - reduce(low + high)
            block.to(F32)[SCALE], block.to(F32)[SUM], block[OFFSETS] = scale, scale * total, total * job.zero
            for _ in cases(job.halves, [True]):
                first = 0 - reduce(low)
                block[OFFSETS + 1], block[OFFSETS + 2] = first * job.zero, (total - first) * job.zero
            store((block + INTEGERS).to(kind), low.cast("trunc", kind))
            store((block + INTEGERS).to(kind) + LANES, high.cast("trunc", kind))


@operation
def _round(args: Longs, task: int, thread: int) -> None:
    job = read(Rounding, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        _round_row(job, row)


def round_inputs(recorder: Recorder, x: Tensor, bits: int, zero: int, halves: bool) -> Tensor:
    rows, inputs = x.shape
    result = recorder.empty(rows, inputs // BLOCK_SIZE * block_words(bits))
    tasks = recorder.row_tasks(rows, 2 * inputs)
    recorder.run(_round, tasks, Rounding(result, x, inputs, bits, zero, halves, rows, tasks))
    return result


@emitted()
def _narrow_row(job: Rounding, row: Value) -> None:
    target, x = row_of(job.result, row).to(I16), row_of(job.x, row)
    # Whole vectors, so that an odd last input is paired with 0.
    for chunk in chunks(job.inputs):
        store(target + chunk.start, to_bfloat16(chunk.load(x)).cast("trunc", I16))


def _narrow(args: Longs, task: int, thread: int) -> None:
    job = read(Rounding, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        _narrow_row(job, row)


def narrow_inputs(recorder: Recorder, x: Tensor) -> Tensor:
    """Few hosts need this, so it isn't declared an `operation`, and is compiled when it is first run."""
    rows, inputs = x.shape
    result, tasks = (
        recorder.empty(rows, math.ceil(inputs / LANES) * LANES // 2),
        recorder.row_tasks(rows, inputs),
    )
    recorder.run(_narrow, tasks, Rounding(result, x, inputs, 16, 0, 0, rows, tasks))
    return result

"""Attention in both directions, with no cache. A task is one head of a block of rows.

Lanes are queries. So a softmax needs no sum across lanes, any head size fills its vectors, and a row's bits
can't depend on which rows share its panel. Keys come in spans at fixed offsets from their sequence's start.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..interface import Heads, WeightFormat
from .attention_tiles import NO_SCORE, transposed
from .emit import Value, Variable, cases, loop, select, unit, when
from .float_tiles import UNROLL, Sums
from .native import Floats, Ints, Longs, Matrix, Rows, compiled, emitted, read, row_of
from .rowwise import copy_row
from .tape import Recorder
from .unit import LANES
from .vectors import chunks, exp, lane_numbers, larger, load, prefetch, smaller, splat, store

# A span's values and weights should stay in the first-level cache.
SPAN = 64
# Every panel of a task uses each span that the task has copied.
TASK_ROWS = 128


class BothWays(NamedTuple):
    result: Matrix
    qkv: Matrix
    starts: Ints
    # A row for each thread: a span's keys, values and scores, then the task's panels.
    scratch: Matrix
    sequences: int
    first_row: int
    end_row: int
    queries: int
    keys: int
    size: int
    window: int
    scale: float


class SpanCopy(NamedTuple):
    keys: Any
    values: Any
    scores: Any


class Coming(NamedTuple):
    """One cache line of each key and value of the next span. Each panel fetches another."""

    keys: Any
    values: Any
    stride: Any


class Panel(NamedTuple):
    """LANES queries and their running softmax. The first two are [size][LANES], and the others [LANES]."""

    queries: Any
    sums: Any
    highest: Any
    total: Any


@compiled
def _panel(panels: Floats, row: int, size: int) -> Panel:
    """The one that begins at this row of a task. It has room for whole vectors of a head's elements."""
    room = size + -size % LANES
    start = panels + row * (2 * room + 2)
    return Panel(start, start + room * LANES, start + 2 * room * LANES, start + (2 * room + 1) * LANES)


def _multiply(
    result: Value,
    count: Value,
    factor: Callable[[Value, Value], Value],
    vectors: Value,
    depth: Value,
    initial: Callable[[Value], Value],
) -> None:
    """For n below `count`: result[n] = initial(result[n]) + the sum of factor(n, k) * vectors[k]."""
    tallest = unit().float_tiling.rows
    tiles = (count + (tallest - 1)) // tallest
    short, taller = count // tiles, count % tiles
    top, unrolled = Variable(count * 0), depth - depth % UNROLL
    for tile in loop(0, tiles):
        for height in cases(select(tile < taller, short + 1, short), range(1, tallest + 1)):
            lines = [top + n for n in range(height)]
            sums = Sums([[initial(result + line * LANES)] for line in lines])
            for start, end, step in ((0, unrolled, UNROLL), (unrolled, depth, 1)):
                for first in loop(start, end, step):
                    for k in (first + n for n in range(step)):
                        sums.add([factor(line, k) for line in lines], [vectors + k * LANES], WeightFormat.F32)
            for line, (total,) in zip(lines, sums.totals(), strict=True):
                store(result + line * LANES, total)
            top.set(top + height)


@emitted()
def _add_span(
    panel: Panel, span: SpanCopy, count: Value, size: Value, lead: Value, window: Value, coming: Coming
) -> None:
    """Adds `count` keys to a panel, whose first query lies `lead` rows after the first of them."""
    keys, values, scores = span
    _multiply(scores, count, lambda key, n: keys + key * size + n, panel.queries, size, lambda _: splat(0.0))
    with when((lead + LANES > window) | (count - lead > window)):
        for key in loop(0, count):
            distances = lane_numbers() + (lead - key)
            near = (distances < window) & (distances > 0 - window)
            store(scores + key * LANES, select(near, load(scores + key * LANES), -math.inf))
    before = load(panel.highest)
    highest = Variable(before)
    for key in loop(0, count):
        highest.set(larger(highest, load(scores + key * LANES)))
    shrink = exp(before - highest)
    total = Variable(load(panel.total) * shrink)
    for key in loop(0, count):
        weights = exp(load(scores + key * LANES) - highest)
        store(scores + key * LANES, weights)
        total.set(total + weights)
        prefetch(coming.keys + key * coming.stride)
        prefetch(coming.values + key * coming.stride)
    store(panel.highest, highest)
    store(panel.total, total)
    _multiply(
        panel.sums, size, lambda n, key: values + n + key * size, scores, count, lambda at: load(at) * shrink
    )


@emitted()
def _begin(panel: Panel, rows: Any, count: Value, size: Value, scale: Value) -> None:
    """Takes `count` queries. Spare lanes repeat the last."""
    for chunk in chunks(size):
        lines = [chunk.load(row_of(rows, smaller(count - 1, n))) * scale for n in range(LANES)]
        for n, column in enumerate(transposed(lines)):
            store(panel.queries + (chunk.start + n) * LANES, column)
            store(panel.sums + (chunk.start + n) * LANES, splat(0.0))
    store(panel.highest, splat(NO_SCORE))
    store(panel.total, splat(0.0))


@emitted()
def _end(panel: Panel, rows: Any, count: Value, size: Value) -> None:
    inverse = 1.0 / load(panel.total)
    for chunk in chunks(size):
        columns = [load(panel.sums + (chunk.start + n) * LANES) * inverse for n in range(LANES)]
        # Last to first, so that what the spare lanes write to the last row is overwritten.
        for n, line in reversed(list(enumerate(transposed(columns)))):
            chunk.store(row_of(rows, smaller(count - 1, n)), line)


@emitted()
def _gather(target: Value, rows: Any, count: Value, size: Value) -> None:
    for n in loop(0, count):
        copy_row(target + n * size, row_of(rows, n), size)


@compiled
def _attend_rows(
    job: Any, head: int, rows: tuple[int, int], sequence: tuple[int, int], scratch: Floats
) -> None:
    (first, end), size = rows, job.size
    span = SpanCopy(scratch, scratch + SPAN * size, scratch + 2 * SPAN * size)
    panels = span.scores + SPAN * LANES
    for row in range(first, end, LANES):
        queries = Rows(row_of(job.qkv, row) + head * size, job.qkv.stride)
        _begin(_panel(panels, row - first, size), queries, end - row, size, job.scale)
    column = (job.queries + head * job.keys // job.queries) * size
    skipped = max(0, first + 1 - job.window - sequence[0]) // SPAN * SPAN
    for start in range(sequence[0] + skipped, min(sequence[1], end - 1 + job.window), SPAN):
        count = min(SPAN, sequence[1] - start)
        # In `qkv` they lie so far apart that they would evict each other.
        keys = row_of(job.qkv, start) + column
        _gather(span.keys, Rows(keys, job.qkv.stride), count, size)
        _gather(span.values, Rows(keys + job.keys * size, job.qkv.stride), count, size)
        for row in range(first, end, LANES):
            if start < row + LANES - 1 + job.window and start + count > row + 1 - job.window:
                line = keys + count * job.qkv.stride + min(row - first, size - 1)
                coming = Coming(line, line + job.keys * size, job.qkv.stride)
                _add_span(
                    _panel(panels, row - first, size), span, count, size, row - start, job.window, coming
                )
    for row in range(first, end, LANES):
        results = Rows(row_of(job.result, row - job.first_row) + head * size, job.result.stride)
        _end(_panel(panels, row - first, size), results, end - row, size)


@compiled
def _sequence_of(row: int, starts: Ints, count: int) -> int:
    """`count` for a padding row."""
    low, high = 0, count
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if starts[middle] <= row else (low, middle - 1)
    return low


def _attend_both_ways(args: Longs, task: int, thread: int) -> None:
    """Not an `@operation`, so that only the models that use it wait for it to compile."""
    job = read(BothWays, args)
    block, head = divmod(task, job.queries)
    top = job.first_row + block * TASK_ROWS
    bottom = min(top + TASK_ROWS, job.end_row)
    for number in range(_sequence_of(top, job.starts, job.sequences), job.sequences):
        start, stop = job.starts[number] + 0, job.starts[number + 1] + 0
        if start >= min(bottom, job.starts[job.sequences]):
            break
        # Panels count from the sequence's first query, and the task takes those that begin in its block.
        origin = max(start, job.first_row)
        first = max(origin, top + (origin - top) % LANES)
        end = min(bottom + (origin - bottom) % LANES, stop, job.end_row)
        if first < end:
            _attend_rows(job, head, (first, end), (start, stop), row_of(job.scratch, thread))
    for row in range(max(top, job.starts[job.sequences]), bottom):
        for n in range(head * job.size, (head + 1) * job.size):
            row_of(job.result, row - job.first_row)[n] = 0


def attend_both_ways(
    recorder: Recorder, qkv: Tensor, starts: Tensor, heads: Heads, rows: range | None = None
) -> Tensor:
    rows, size = range(qkv.shape[0]) if rows is None else rows, heads.size
    result = recorder.empty(len(rows), heads.query_columns)
    scratch = recorder.empty(recorder.threads, SPAN * (2 * size + LANES) + TASK_ROWS * 2 * (size + LANES))
    window = min(heads.window or 1 << 30, 1 << 30)
    shape = starts.shape[0] - 1, rows.start, rows.stop, heads.queries, heads.keys, size, window
    job = BothWays(result, qkv, starts, scratch, *shape, heads.scale)
    recorder.run(_attend_both_ways, math.ceil(len(rows) / TASK_ROWS) * heads.queries, job)
    return result

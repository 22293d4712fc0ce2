"""Paged attention. A task is a few rows, and the query heads that share one key head."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..interface import Batch, Heads
from ..layout import PADDING_SLOT, PAGE_SIZE
from .attention_tiles import (
    SPAN,
    STRANDS,
    VALUES,
    Head,
    Span,
    add_values,
    clear,
    merge,
    prefetch_keys,
    scale_row,
    score,
    weigh,
)
from .native import Floats, Halves, Ints, Longs, Matrix, Rows, compiled, operation, read, row_of, share
from .tape import Recorder
from .unit import HOST, LANES

TILE_ROWS = HOST.float_tiling.rows
MOST_TASK_ROWS = 16
NO_WINDOW = 1 << 30


class Attending(NamedTuple):
    result: Matrix
    queries: Matrix
    cache: Halves
    page_stride: int
    sinks: Floats
    # A row for each thread: a tile's scores, then its task's scaled queries.
    scratch: Matrix
    # [queries][STRANDS] partials: each thread's own, or with `split` those of the whole batch.
    partials: Matrix
    slots: Ints
    cache_slots: Ints
    page_starts: Ints
    mask_starts: Ints
    mask_counts: Ints
    lists: Ints
    keys: int
    group: int
    size: int
    query_stride: int
    window: int
    scale: float
    rows: int
    task_rows: int
    # 1, or STRANDS if each strand is a task of its own.
    split: int


@compiled
def _hide(scores: Floats, runs: Ints, count: int, span: Span) -> None:
    slot = 0
    for n in range(count):
        if n % 2:
            for hidden in range(max(slot, span.first), min(slot + runs[n], span.end)):
                scores[hidden - span.start] = -math.inf
        slot += runs[n]
        if slot >= span.end:
            break


@compiled
def _attend_pass(
    job: Any, rows: tuple[int, int], key: int, strand: int, partial: int, scores: Floats
) -> None:
    """Adds to the partials, from number `partial` on, of some rows of one pass."""
    first_row, end_row = rows
    group, size, queries = job.group, job.size, scores + TILE_ROWS * SPAN
    count = (end_row - first_row) * group
    for n in range(count):
        query = row_of(job.queries, first_row + n // group) + (key * group + n % group) * job.query_stride
        scale_row(queries + n * size, query, size, job.scale)
    first_slot, last_slot = max(0, job.slots[first_row] + 1 - job.window), job.slots[end_row - 1]
    values_offset, pages = job.keys * PAGE_SIZE * size, job.lists + job.page_starts[first_row]
    keys = job.cache + key * PAGE_SIZE * size
    head = Head(keys, job.page_stride, values_offset, size, pages, last_slot // PAGE_SIZE)
    tiles, step = (count + TILE_ROWS - 1) // TILE_ROWS, job.split * SPAN
    first_start = (first_slot // SPAN + (strand - first_slot // SPAN) % job.split) * SPAN
    for start in range(first_start, last_slot + 1, step):
        for tile in range(tiles):
            top, bottom = share(count, tiles, tile)
            first = max(start, job.slots[first_row + top // group] + 1 - job.window)
            end = min(start + SPAN, job.slots[first_row + (bottom - 1) // group] + 1)
            if first >= end:
                continue
            span = Span(start, first, end, start + step)
            if start == first_start and tile == 0:
                prefetch_keys(head, span)
            score(scores, Rows(queries + top * size, size), bottom - top, head, span)
            own_strand = row_of(job.partials, partial + top * STRANDS + start // SPAN % STRANDS)
            partials = Rows(own_strand, STRANDS * job.partials.stride)
            for n in range(bottom - top):
                row = first_row + (top + n) // group
                if job.mask_counts[row]:
                    _hide(scores + n * SPAN, job.lists + job.mask_starts[row], job.mask_counts[row], span)
                own = job.slots[row]
                weigh(scores + n * SPAN, row_of(partials, n), size, span, own + 1 - job.window, own)
            add_values(partials, scores, bottom - top, head, span)


@compiled
def _merge_rows(job: Any, rows: tuple[int, int], key: int, partial: int) -> None:
    for row in range(rows[0], rows[1]):
        for head in range(key * job.group, (key + 1) * job.group):
            strands = Rows(row_of(job.partials, partial), job.partials.stride)
            merge(row_of(job.result, row) + head * job.size, strands, job.size, job.sinks, head)
            partial += STRANDS


@operation
def _attend(args: Longs, task: int, thread: int) -> None:
    job = read(Attending, args)
    blocks = (job.rows + job.task_rows - 1) // job.task_rows
    strand, key, block = task // (job.keys * blocks), task // blocks % job.keys, task % blocks
    # The last rows of a prompt see the most, and the longest tasks should start first.
    first_row = (blocks - 1 - block) * job.task_rows
    end_row = min(first_row + job.task_rows, job.rows)
    per_row = job.group * STRANDS
    partial = (thread * job.task_rows if job.split == 1 else key * job.rows + first_row) * per_row
    for n in range(strand, (end_row - first_row) * per_row, job.split):
        clear(row_of(job.partials, partial + n), job.size)
    row = first_row
    while row < end_row and job.cache_slots[row] != PADDING_SLOT:
        end = row + 1
        while end < end_row and job.page_starts[end] == job.page_starts[row]:
            if job.cache_slots[end] == PADDING_SLOT:
                break
            end += 1
        own = partial + (row - first_row) * per_row
        _attend_pass(job, (row, end), key, strand, own, row_of(job.scratch, thread))
        row = end
    if job.split == 1:
        _merge_rows(job, (first_row, end_row), key, partial)


@operation
def _merge(args: Longs, task: int, thread: int) -> None:
    job = read(Attending, args)
    for key in range(job.keys):
        _merge_rows(job, (0, job.rows), key, key * job.rows * job.group * STRANDS)


def attend(
    recorder: Recorder,
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    heads: Heads,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, threads, group = queries.shape[0], recorder.threads, heads.queries // heads.keys
    task_rows = max(1, min(MOST_TASK_ROWS, rows // (4 * threads)))
    tasks = math.ceil(rows / task_rows) * heads.keys
    split = STRANDS if threads > 1 and tasks < 4 * threads else 1
    padded_size = math.ceil(heads.size / LANES) * LANES
    result = recorder.empty(rows, heads.queries * heads.size)
    scratch = recorder.empty(threads, TILE_ROWS * SPAN + task_rows * group * padded_size)
    owners = threads * task_rows if split == 1 else heads.keys * rows
    partials = recorder.empty(owners * group * STRANDS, VALUES + padded_size)
    lists = batch.slots, batch.cache_slots, batch.page_starts, batch.mask_starts, batch.mask_counts
    tensors = result, queries, cache[0], cache.stride(0), sinks, scratch, partials, *lists, batch.lists
    window = min(heads.window or NO_WINDOW, NO_WINDOW)
    shape = heads.keys, group, heads.size, heads.query_stride, window, heads.scale
    job = Attending(*tensors, *shape, rows, task_rows, split)
    recorder.run(_attend, tasks * split, job)
    if split > 1:
        recorder.run(_merge, 1, job)
    return result

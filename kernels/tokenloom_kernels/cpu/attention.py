"""Paged attention. A task is a few rows, and a group of query heads that share one key head."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..interface import Batch, Heads
from ..layout import PADDING_SLOT, PAGE_SIZE
from .attention_tiles import (
    SPAN,
    STRANDS,
    VALUES,
    KvHead,
    Span,
    add_values,
    clear,
    latent_values,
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
# Latent heads are large and many, and a task's queries should stay in the second-level cache.
LARGEST_GROUP, MOST_LATENT_ROWS = 32, 2
# The page list of one span's worth of scratch.
SPAN_PAGES = torch.arange(SPAN // PAGE_SIZE, dtype=torch.int32)


class Attending(NamedTuple):
    result: Matrix
    queries: Matrix
    cache: Halves
    page_stride: int
    sinks: Floats
    # A row for each thread: a tile's scores, a span's latent values, then its task's scaled queries.
    scratch: Matrix
    span_pages: Ints
    # [queries][STRANDS] partials: each thread's own, or with `split` those of the whole batch.
    partials: Matrix
    slots: Ints
    cache_slots: Ints
    page_starts: Ints
    mask_starts: Ints
    mask_counts: Ints
    lists: Ints
    keys: int
    # The query heads are `groups` of `group` each. A key head has one group, or several.
    groups: int
    group: int
    size: int
    value_size: int
    # The elements that a slot's latent value takes in `scratch`, or 0 if the cache has values.
    latent: int
    query_stride: int
    window: int
    scale: float
    rows: int
    task_rows: int
    # 1, or STRANDS if each strand is a task of its own.
    split: int
    merges: int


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
    job: Any, rows: tuple[int, int], number: int, strand: int, partial: int, scores: Floats
) -> None:
    """Adds to the partials, from `partial` on, of some rows of one pass in the group of that `number`."""
    first_row, end_row = rows
    group, size, room = job.group, job.size, scores + TILE_ROWS * SPAN
    queries = room + SPAN * job.latent // 2
    count = (end_row - first_row) * group
    for n in range(count):
        query = row_of(job.queries, first_row + n // group) + (number * group + n % group) * job.query_stride
        scale_row(queries + n * size, query, size, job.scale)
    first_slot, last_slot = max(0, job.slots[first_row] + 1 - job.window), job.slots[end_row - 1]
    values_offset = 0 if job.latent else job.keys * PAGE_SIZE * size
    pages = job.lists + job.page_starts[first_row]
    keys = job.cache + number * job.keys // job.groups * PAGE_SIZE * size
    head = KvHead(keys, job.page_stride, values_offset, size, pages, last_slot // PAGE_SIZE)
    tiles, step = (count + TILE_ROWS - 1) // TILE_ROWS, job.split * SPAN
    first_start = (first_slot // SPAN + (strand - first_slot // SPAN) % job.split) * SPAN
    for start in range(first_start, last_slot + 1, step):
        values = head
        if job.latent:
            whole = Span(start, max(start, first_slot), min(start + SPAN, last_slot + 1), start + step)
            turned = latent_values(room, head, job.value_size, whole)
            own_pages, last_page = job.span_pages + -start // PAGE_SIZE, (whole.end - 1) // PAGE_SIZE
            values = KvHead(turned, PAGE_SIZE * job.latent, 0, job.latent, own_pages, last_page)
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
                weigh(scores + n * SPAN, row_of(partials, n), job.value_size, span, own + 1 - job.window, own)
            add_values(partials, scores, bottom - top, values, span)


@compiled
def _merge_rows(job: Any, rows: tuple[int, int], number: int, partial: int) -> None:
    for row in range(rows[0], rows[1]):
        for head in range(number * job.group, (number + 1) * job.group):
            strands = Rows(row_of(job.partials, partial), job.partials.stride)
            merge(row_of(job.result, row) + head * job.value_size, strands, job.value_size, job.sinks, head)
            partial += STRANDS


@operation
def _attend(args: Longs, task: int, thread: int) -> None:
    job = read(Attending, args)
    blocks = (job.rows + job.task_rows - 1) // job.task_rows
    strand, number, block = task // (job.groups * blocks), task // blocks % job.groups, task % blocks
    # The last rows of a prompt see the most, and the longest tasks should start first.
    first_row = (blocks - 1 - block) * job.task_rows
    end_row = min(first_row + job.task_rows, job.rows)
    per_row = job.group * STRANDS
    partial = (thread * job.task_rows if job.split == 1 else number * job.rows + first_row) * per_row
    for n in range(strand, (end_row - first_row) * per_row, job.split):
        clear(row_of(job.partials, partial + n), job.value_size)
    row = first_row
    while row < end_row and job.cache_slots[row] != PADDING_SLOT:
        end = row + 1
        while end < end_row and job.page_starts[end] == job.page_starts[row]:
            if job.cache_slots[end] == PADDING_SLOT:
                break
            end += 1
        own = partial + (row - first_row) * per_row
        _attend_pass(job, (row, end), number, strand, own, row_of(job.scratch, thread))
        row = end
    if job.split == 1:
        _merge_rows(job, (first_row, end_row), number, partial)


@operation
def _merge(args: Longs, task: int, thread: int) -> None:
    job = read(Attending, args)
    first, end = share(job.groups, job.merges, task)
    for number in range(first, end):
        _merge_rows(job, (0, job.rows), number, number * job.rows * job.group * STRANDS)


def attend(
    recorder: Recorder,
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    heads: Heads,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, threads, sharing = queries.shape[0], recorder.threads, heads.queries // heads.keys
    # Heads that share a key are parted only if there are too many, or if a thread would have no task.
    largest = max(1, min(LARGEST_GROUP, rows * heads.queries * STRANDS // threads))
    group = max(n for n in range(1, largest + 1) if sharing % n == 0)
    groups = heads.queries // group
    task_rows = max(1, min(MOST_LATENT_ROWS if heads.latent else MOST_TASK_ROWS, rows // (4 * threads)))
    tasks = math.ceil(rows / task_rows) * groups
    split = STRANDS if threads > 1 and tasks < 4 * threads else 1
    size, value_size, latent = (n + -n % LANES for n in (heads.size, heads.value_size, heads.latent))
    result = recorder.empty(rows, heads.queries * heads.value_size)
    scratch = recorder.empty(threads, SPAN * (TILE_ROWS + latent // 2) + task_rows * group * size)
    owners = threads * task_rows if split == 1 else groups * rows
    partials = recorder.empty(owners * group * STRANDS, VALUES + value_size)
    lists = batch.slots, batch.cache_slots, batch.page_starts, batch.mask_starts, batch.mask_counts
    tensors = result, queries, cache[0], cache.stride(0), sinks, scratch, SPAN_PAGES, partials, *lists
    window = min(heads.window or NO_WINDOW, NO_WINDOW)
    shape = heads.keys, groups, group, heads.size, heads.value_size, latent, heads.query_stride, window
    merges = recorder.row_tasks(groups, rows * group * STRANDS * value_size)
    job = Attending(*tensors, batch.lists, *shape, heads.scale, rows, task_rows, split, merges)
    recorder.run(_attend, tasks * split, job)
    if split > 1:
        recorder.run(_merge, merges, job)
    return result

"""Rotates queries and keys, and writes the cache.

A head's keys lie in a page as [size][PAGE_SIZE], like a panel of weights. Its values are [PAGE_SIZE][size].
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..interface import Batch, Heads, Norm, head_norm_fields
from ..layout import PADDING_SLOT, PAGE_SIZE
from .emit import Value, loop
from .native import Floats, Halves, Ints, Longs, Matrix, emitted, operation, present, read, row_of, share
from .rowwise import copy_row, normalize_row
from .tape import Recorder
from .vectors import chunks, to_half


class Rotation(NamedTuple):
    qkv: Matrix
    cache: Halves
    page_stride: int
    positions: Ints
    cache_slots: Ints
    rotary: Matrix
    rotary_positions: int
    rotary_width: int
    query_scale: Floats
    query_epsilon: float
    key_scale: Floats
    key_epsilon: float
    value_scale: Floats
    value_epsilon: float
    queries: int
    keys: int
    values: int
    size: int
    query_stride: int
    values_column: int
    rows: int
    tasks: int


@emitted()
def _rotate(head: Value, angles: Value, half: Value) -> None:
    for chunk in chunks(half):
        cos, sin = chunk.load(angles), chunk.load(angles + half)
        first, second = chunk.load(head), chunk.load(head + half)
        chunk.store(head, first * cos - second * sin)
        chunk.store(head + half, second * cos + first * sin)


@emitted()
def _store_key(column: Value, key: Value, size: Value) -> None:
    for n in loop(0, size):
        column[n * PAGE_SIZE] = to_half(key[n])


@operation
def _rotate_and_store(args: Longs, task: int, thread: int) -> None:
    job = read(Rotation, args)
    size = job.size
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        qkv, stored = row_of(job.qkv, row), job.cache_slots[row] != PADDING_SLOT
        keys = qkv + job.queries * job.query_stride
        page = job.cache + job.cache_slots[row] // PAGE_SIZE * job.page_stride
        slot = job.cache_slots[row] % PAGE_SIZE
        # Values come first, since they may share their columns with the keys.
        for n in range(job.values if stored else 0):
            value = qkv + job.values_column + n * size
            target = page + ((job.keys + n) * PAGE_SIZE + slot) * size
            if present(job.value_scale):
                normalize_row(target, value, size, job.value_scale, job.value_epsilon, 0.0)
            else:
                copy_row(target, value, size)
        for n in range(job.queries + job.keys):
            is_query = n < job.queries
            head = qkv + n * job.query_stride if is_query else keys + (n - job.queries) * size
            scale = job.query_scale if is_query else job.key_scale
            if present(scale):
                epsilon = job.query_epsilon if is_query else job.key_epsilon
                normalize_row(head, head, size, scale, epsilon, 0.0)
            if job.rotary_width:
                position = min(max(job.positions[row], 0), job.rotary_positions - 1)
                _rotate(head, row_of(job.rotary, position), job.rotary_width // 2)
            if stored and not is_query:
                _store_key(page + (n - job.queries) * PAGE_SIZE * size + slot, head, size)


def rotate_and_store(
    recorder: Recorder,
    qkv: Tensor,
    rotary: Tensor | None,
    cache: Tensor,
    batch: Batch,
    heads: Heads,
    head_norms: Sequence[Norm] | None = None,
) -> None:
    rows, width = qkv.shape
    tasks = recorder.row_tasks(rows, 4 * width)
    positions, rotary_width = (0, 0) if rotary is None else rotary.shape
    places = qkv, cache[0], cache.stride(0), batch.positions, batch.cache_slots
    values_column = heads.columns - heads.keys * heads.size
    shape = heads.queries, heads.keys, heads.values, heads.size, heads.query_stride, values_column
    fields = *places, rotary, positions, rotary_width, *head_norm_fields(head_norms), *shape, rows, tasks
    recorder.run(_rotate_and_store, tasks, Rotation._make(fields))


class Turning(NamedTuple):
    x: Matrix
    positions: Ints
    rotary: Matrix
    rotary_width: int
    heads: int
    size: int
    rows: int
    tasks: int


@operation
def _rotate_rows(args: Longs, task: int, thread: int) -> None:
    job = read(Turning, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        angles = row_of(job.rotary, job.positions[row] if present(job.positions) else row)
        for head in range(job.heads):
            _rotate(row_of(job.x, row) + head * job.size, angles, job.rotary_width // 2)


def rotate(recorder: Recorder, x: Tensor, size: int, rotary: Tensor, positions: Tensor | None = None) -> None:
    rows, width = x.shape
    tasks = recorder.row_tasks(rows, width)
    job = Turning(x, positions, rotary, rotary.shape[1], width // size, size, rows, tasks)
    recorder.run(_rotate_rows, tasks, job)

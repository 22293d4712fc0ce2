"""Rotates queries and keys, and writes the cache.

A head's keys lie in a page as [size][PAGE_SIZE], like a panel of weights. Its values are [PAGE_SIZE][size].
"""

from typing import NamedTuple

from torch import Tensor

from ..interface import Batch, Heads, Norm
from ..layout import PADDING_SLOT, PAGE_SIZE
from .emit import Value, loop
from .native import Floats, Halves, Ints, Longs, Matrix, emitted, operation, present, read, row_of, share
from .rowwise import copy_row, normalize_row
from .tape import Recorder
from .vectors import chunks, to_half


class Rotation(NamedTuple):
    qkv: Matrix
    cache: Halves
    positions: Ints
    cache_slots: Ints
    rotary: Matrix
    rotary_positions: int
    rotary_width: int
    query_scale: Floats
    query_epsilon: float
    key_scale: Floats
    key_epsilon: float
    queries: int
    keys: int
    size: int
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
        qkv = row_of(job.qkv, row)
        for n in range(job.queries + job.keys):
            head = qkv + n * size
            if present(job.query_scale):
                scale = job.query_scale if n < job.queries else job.key_scale
                epsilon = job.query_epsilon if n < job.queries else job.key_epsilon
                normalize_row(head, head, size, scale, epsilon, 0.0)
            if job.rotary_width:
                position = min(max(job.positions[row], 0), job.rotary_positions - 1)
                _rotate(head, row_of(job.rotary, position), job.rotary_width // 2)
        if job.cache_slots[row] != PADDING_SLOT:
            page, slot = divmod(job.cache_slots[row], PAGE_SIZE)
            for n in range(job.keys):
                keys = job.cache + (page * 2 * job.keys + n) * PAGE_SIZE * size
                values = keys + job.keys * PAGE_SIZE * size
                _store_key(keys + slot, qkv + (job.queries + n) * size, size)
                copy_row(values + slot * size, qkv + (job.queries + job.keys + n) * size, size)


def rotate_and_store(
    recorder: Recorder,
    qkv: Tensor,
    rotary: Tensor | None,
    cache: Tensor,
    batch: Batch,
    heads: Heads,
    head_norms: tuple[Norm, Norm] | None = None,
) -> None:
    rows, width = qkv.shape
    tasks = recorder.row_tasks(rows, 4 * width)
    positions, rotary_width = (0, 0) if rotary is None else rotary.shape
    query, key = head_norms or (None, None)
    query_norm: tuple[Tensor | None, float] = (query.scale, query.epsilon) if query else (None, 0.0)
    key_norm: tuple[Tensor | None, float] = (key.scale, key.epsilon) if key else (None, 0.0)
    places = qkv, cache, batch.positions, batch.cache_slots, rotary, positions, rotary_width
    shape = heads.queries, heads.keys, heads.size, rows, tasks
    recorder.run(_rotate_and_store, tasks, Rotation(*places, *query_norm, *key_norm, *shape))

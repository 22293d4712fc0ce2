"""What latent attention does before and after it attends: products with a matrix for each head."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Adapters, Weight, WeightFormat
from .adapters import MAX_RANK, project_down, project_up
from .emit import I8, I64, Value, cases, loop, unit
from .float_tiles import Lookahead, float_tile
from .native import Halves, Ints, Longs, Matrix, emitted, operation, read, row_of, share
from .rowwise import copy_row
from .tape import Recorder
from .unit import HOST, LANES
from .vectors import CACHE_LINE, Chunk, lane_numbers, smaller

TILE_ROWS = HOST.float_tiling.rows
TASK_ROWS = 64


def pack_heads(_: Recorder, matrices: Tensor) -> Weight:
    """[heads, panels, inputs, LANES] of float16, like the keys that the results meet."""
    heads, outputs, inputs = matrices.shape
    padded = functional.pad(matrices.to(torch.float16), (0, 0, 0, -outputs % LANES))
    return Weight(
        padded.reshape(heads, -1, LANES, inputs).mT.contiguous(), None, WeightFormat.F16, outputs, inputs
    )


class HeadProduct(NamedTuple):
    result: Matrix
    # Each row's first head.
    x: Matrix
    head_stride: int
    weights: Halves
    heads: int
    panels: int
    inputs: int
    outputs: int
    rows: int


@emitted()
def _multiply_rows(job: HeadProduct, head: Value, row: Value, count: Value) -> None:
    tiling, panel_size = unit().float_tiling, job.inputs * LANES
    inputs: Any = job.inputs
    for height in cases(count, range(1, tiling.rows + 1)):
        width = tiling.width(height)
        rows = [row_of(job.x, row + n) + head * job.head_stride for n in range(height)]
        ahead = Lookahead(panel_size * (2 * width), Value(I64(CACHE_LINE)))
        for first in loop(0, job.panels, width):
            panels = [smaller(first + n, job.panels - 1) for n in range(width)]
            starts = [(job.weights + (head * job.panels + panel) * panel_size).to(I8) for panel in panels]
            for n, sums in enumerate(float_tile(rows, starts, WeightFormat.F16, inputs, ahead)):
                for total, panel in zip(sums, panels, strict=True):
                    chunk = Chunk(panel * LANES, lane_numbers() + panel * LANES < job.outputs)
                    chunk.store(row_of(job.result, row + n) + head * job.outputs, total)


@operation
def _multiply_heads(args: Longs, task: int, thread: int) -> None:
    job = read(HeadProduct, args)
    first = task // job.heads * TASK_ROWS
    count = min(TASK_ROWS, job.rows - first)
    tiles = (count + TILE_ROWS - 1) // TILE_ROWS
    for tile in range(tiles):
        top, bottom = share(count, tiles, tile)
        _multiply_rows(job, task % job.heads, first + top, bottom - top)


def multiply_heads(recorder: Recorder, x: Tensor, weight: Weight) -> Tensor:
    rows, heads, inputs = x.shape
    result = recorder.empty(rows, heads * weight.outputs)
    shape = heads, weight.data.shape[1], inputs, weight.outputs, rows
    job = HeadProduct(result, x[:, 0], x.stride(1), weight.data, *shape)
    recorder.run(_multiply_heads, heads * math.ceil(rows / TASK_ROWS), job)
    return result


class HeadAdapting(NamedTuple):
    y: Matrix
    x: Matrix
    head_stride: int
    scratch: Matrix
    row_slots: Ints
    table: Ints
    memory: Halves
    sites: int
    site: int
    heads: int
    width: int
    transposed: int
    inputs: int
    outputs: int


@operation
def _adapt_heads(args: Longs, row: int, thread: int) -> None:
    job = read(HeadAdapting, args)
    thin, entry = row_of(job.scratch, thread), job.table + (job.row_slots[row] * job.sites + job.site) * 2
    rank, latent = entry[1], job.outputs if job.transposed else job.inputs
    down, up_stride = job.memory + entry[0], job.heads * job.width
    for head in range(job.heads if 0 < rank <= MAX_RANK else 0):
        x, y = row_of(job.x, row) + head * job.head_stride, row_of(job.y, row) + head * job.outputs
        up = down + rank * latent + head * job.width
        if job.transposed:
            project_down(thin, x, up, rank, job.inputs, up_stride)
            project_up(y, thin, down, rank, latent, latent)
        else:
            project_down(thin, x, down, rank, latent, latent)
            project_up(y, thin, up + (job.width - job.outputs), rank, job.outputs, up_stride)


def add_head_adapters(
    recorder: Recorder, y: Tensor, x: Tensor, adapters: Adapters, site: int, width: int, transposed: bool
) -> None:
    rows, heads, inputs = x.shape
    scratch = recorder.empty(recorder.threads, 2 * MAX_RANK)
    tables = adapters.row_slots, adapters.table, adapters.memory, adapters.table.shape[1], site
    shape = heads, width, transposed, inputs, y.shape[1] // heads
    recorder.run(_adapt_heads, rows, HeadAdapting(y, x[:, 0], x.stride(1), scratch, *tables, *shape))


class Joining(NamedTuple):
    result: Matrix
    turning: Matrix
    head_stride: int
    absorbed: Matrix
    key: Matrix
    latent: Matrix
    heads: int
    width: int
    rank: int
    interleaved: int


@operation
def _join_latents(args: Longs, row: int, thread: int) -> None:
    job = read(Joining, args)
    for head in range(job.heads + 1):
        target = row_of(job.result, row) + head * (job.width + job.rank)
        turning, rest = row_of(job.key, row), row_of(job.latent, row)
        if head < job.heads:
            turning = row_of(job.turning, row) + head * job.head_stride
            rest = row_of(job.absorbed, row) + head * job.rank
        for n in range(job.width):
            target[n // 2 + n % 2 * (job.width // 2) if job.interleaved else n] = turning[n]
        copy_row(target + job.width, rest, job.rank)


def join_latents(
    recorder: Recorder, turning: Tensor, absorbed: Tensor, key: Tensor, latent: Tensor, interleaved: bool
) -> Tensor:
    (rows, heads, width), rank = turning.shape, latent.shape[1]
    result = recorder.empty(rows, (heads + 1) * (width + rank))
    parts = turning[:, 0], turning.stride(1), absorbed, key, latent
    recorder.run(_join_latents, rows, Joining(result, *parts, heads, width, rank, interleaved))
    return result

"""Cuts a matrix product into tasks, and a task into register tiles."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..blocks import BLOCK_BYTES
from ..interface import Weight, WeightFormat
from .emit import Variable, cases, loop, unit, when
from .float_tiles import Lookahead, float_tile
from .integer_tiles import integer_tile, round_inputs
from .native import Bytes, Floats, Longs, Matrix, emitted, operation, present, read, row_of, share
from .panels import FORMATS
from .tape import Recorder
from .unit import HOST, LANES, Tiling, Unit
from .vectors import CACHE_LINE, load, smaller, splat, store

# The rows that a task multiplies by each of its panels should stay in the second-level cache.
BAND_BYTES = 256 << 10
# How far ahead of a lone tile to fetch, over all its streams.
PREFETCH_BYTES = 2048
# Multiplications in a task: enough to pay for its cold start, and no more than another thread can wait for.
SMALLEST_TASK = 1 << 17
LARGEST_TASK = 1 << 23
# Fewer rows than this take no less time, since they wait for memory.
FREE_ROWS = 4


class Product(NamedTuple):
    result: Matrix
    x: Matrix
    weights: Bytes
    bias: Floats
    format: int
    inputs: int
    panels: int
    panel_bytes: int
    rows: int
    # The rows are cut into tiles, and a task is one band of tiles by one part of the panels.
    tiles: int
    bands: int
    parts: int
    # A part is read as this many sequential streams, a panel from each at a time.
    streams: int


class Tile(NamedTuple):
    row: Any
    height: Any
    # Its panels are `panel`, `panel + spacing` and so on. Any past `last_panel` repeat that one.
    panel: Any
    spacing: Any
    last_panel: Any


def tiling_for(format: WeightFormat, unit: Unit) -> Tiling:
    return unit.integer_tiling if format in BLOCK_BYTES else unit.float_tiling


def emit_tile(job: Product, tile: Tile, ahead: Lookahead, format: WeightFormat, height: int) -> None:
    width = tiling_for(format, unit()).width(height)
    multiply = integer_tile if format in BLOCK_BYTES else float_tile
    rows = [row_of(job.x, tile.row + n) for n in range(height)]
    for stream in loop(0, job.streams, width):
        panels = [smaller(tile.panel + (stream + n) * tile.spacing, tile.last_panel) for n in range(width)]
        inputs: Any = job.inputs
        sums = multiply(rows, [job.weights + n * job.panel_bytes for n in panels], format, inputs, ahead)
        for column, panel in enumerate(panels):
            bias = Variable(splat(0.0))
            with when(present(job.bias)):
                bias.set(load(job.bias + panel * LANES))
            for n, row in enumerate(sums):
                store(row_of(job.result, tile.row + n) + panel * LANES, row[column] + bias)


@emitted()
def _multiply_tile(job: Product, tile: Tile, ahead: Lookahead) -> None:
    for code in cases(job.format, range(len(FORMATS))):
        for height in cases(tile.height, range(1, tiling_for(FORMATS[code], unit()).rows + 1)):
            emit_tile(job, tile, ahead, FORMATS[code], height)


@operation
def _multiply(args: Longs, task: int, thread: int) -> None:
    job = read(Product, args)
    first_tile, end_tile = share(job.tiles, job.bands, task // job.parts)
    first, end = share(job.panels, job.parts, task % job.parts)
    steps = (end - first + job.streams - 1) // job.streams
    tiles = end_tile - first_tile
    # Several tiles fetch the next panel between them, so that memory is busy while they all compute.
    start = PREFETCH_BYTES // job.streams if tiles == 1 else job.panel_bytes
    portion = 0 if tiles == 1 else job.panel_bytes // tiles
    pace = (CACHE_LINE + tiles - 1) // tiles
    for step in range(steps):
        for n in range(tiles):
            row, end_row = share(job.rows, job.tiles, first_tile + n)
            tile = Tile(row, end_row - row, first + step, steps, end - 1)
            _multiply_tile(job, tile, Lookahead(start + n * portion, pace))


def linear(recorder: Recorder, x: Tensor, weight: Weight) -> Tensor:
    rows, inputs = x.shape
    if inputs != weight.inputs:
        raise ValueError(f"the weight takes {weight.inputs} inputs, not {inputs}")
    panels, panel_bytes = weight.data.shape
    result = recorder.empty(rows, panels * LANES)
    if rows:
        if weight.format in BLOCK_BYTES:
            x = round_inputs(recorder, x, weight.format)
        tiling = tiling_for(weight.format, HOST)
        tiles = math.ceil(rows / tiling.rows)
        streams = tiling.width(rows // tiles)
        bands = math.ceil(tiles / max(8, BAND_BYTES // (tiling.rows * x.shape[1] * 4)))
        work = max(rows, FREE_ROWS) * inputs * weight.outputs // bands
        parts = min(_parts(work, recorder.threads), math.ceil(panels / streams))
        matrix = weight.data, weight.bias, FORMATS.index(weight.format), inputs, panels, panel_bytes
        job = Product(result, x, *matrix, rows, tiles, bands, parts, streams)
        recorder.run(_multiply, bands * parts, job)
    return result if panels * LANES == weight.outputs else result[:, : weight.outputs]


def _parts(work: int, threads: int) -> int:
    if work < threads * SMALLEST_TASK:
        return max(1, work // SMALLEST_TASK)
    return threads * math.ceil(work / (threads * LARGEST_TASK))

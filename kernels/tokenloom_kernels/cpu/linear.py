"""Cuts a matrix product into tasks, and a task into register tiles."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..blocks import BLOCK_BYTES
from ..experts import Groups
from ..interface import Weight, WeightFormat
from .emit import I64, Variable, cases, loop, unit, when
from .float_tiles import Lookahead, float_tile
from .integer_tiles import integer_tile, round_inputs
from .native import Bytes, Floats, Ints, Longs, Matrix, emitted, operation, present, read, row_of, share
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
    # As in `Groups`, where `panels` counts one matrix's. Without them, all the rows are one group.
    starts: Ints
    matrices: Ints
    sources: Ints
    # A group's rows are cut into tiles, and a task is one band of its tiles by one part of the panels.
    bands: int
    parts: int
    # As in `Tiling`.
    tile_rows: int
    tile_sums: int


class Tile(NamedTuple):
    row: Any
    height: Any
    # Its panels are `panel`, `panel + spacing` and so on. Any past `last_panel` repeat that one.
    panel: Any
    spacing: Any
    last_panel: Any
    # A part is read as this many sequential streams, a panel from each at a time.
    streams: Any
    # Where its matrix starts in a stack, in panels.
    base: Any


def tiling_for(format: WeightFormat, unit: Unit) -> Tiling:
    return unit.integer_tiling if format in BLOCK_BYTES else unit.float_tiling


def _input_row(job: Product, row: Any) -> Any:
    source = Variable(row)
    with when(present(job.sources)):
        source.set(job.sources[row].cast("sext", I64))
    return row_of(job.x, source)


def emit_tile(job: Product, tile: Tile, ahead: Lookahead, format: WeightFormat, height: int) -> None:
    width = tiling_for(format, unit()).width(height)
    multiply = integer_tile if format in BLOCK_BYTES else float_tile
    rows = [_input_row(job, tile.row + n) for n in range(height)]
    for stream in loop(0, tile.streams, width):
        panels = [smaller(tile.panel + (stream + n) * tile.spacing, tile.last_panel) for n in range(width)]
        inputs: Any = job.inputs
        weights = [job.weights + (tile.base + n) * job.panel_bytes for n in panels]
        sums = multiply(rows, weights, format, inputs, ahead)
        for column, panel in enumerate(panels):
            bias = Variable(splat(0.0))
            with when(present(job.bias)):
                bias.set(load(job.bias + (tile.base + panel) * LANES))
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
    group, band = divmod(task // job.parts, job.bands)
    first_row, rows, base = 0, job.rows, 0
    if present(job.starts):
        first_row, base = job.starts[group], job.matrices[group] * job.panels
        rows = job.starts[group + 1] - first_row
    all_tiles = (rows + job.tile_rows - 1) // job.tile_rows
    first_tile, end_tile = share(all_tiles, job.bands, band)
    if first_tile == end_tile:
        return
    room = job.tile_sums // (rows // all_tiles)
    streams = 4 if room >= 4 else min(room, 2)
    first, end = share(job.panels, job.parts, task % job.parts)
    steps = (end - first + streams - 1) // streams
    tiles = end_tile - first_tile
    # Several tiles fetch the next panel between them, so that memory is busy while they all compute.
    start = PREFETCH_BYTES // streams if tiles == 1 else job.panel_bytes
    portion = 0 if tiles == 1 else job.panel_bytes // tiles
    pace = (CACHE_LINE + tiles - 1) // tiles
    for step in range(steps):
        for n in range(tiles):
            row, end_row = share(rows, all_tiles, first_tile + n)
            tile = Tile(first_row + row, end_row - row, first + step, steps, end - 1, streams, base)
            _multiply_tile(job, tile, Lookahead(start + n * portion, pace))


def linear(recorder: Recorder, x: Tensor, weight: Weight, groups: Groups | None = None) -> Tensor:
    rows, inputs = x.shape
    if inputs != weight.inputs:
        raise ValueError(f"the weight takes {weight.inputs} inputs, not {inputs}")
    panels, panel_bytes = weight.data.shape
    outputs, count = weight.outputs, 1
    tables: tuple[Tensor | None, ...] = None, None, None
    if groups is not None:
        panels, outputs, count = panels // groups.count, outputs // groups.count, groups.matrices.shape[0]
        rows = rows if groups.sources is None else groups.sources.shape[0]
        tables = groups.starts, groups.matrices, groups.sources
    result = recorder.empty(rows, panels * LANES)
    if rows:
        if weight.format in BLOCK_BYTES:
            x = round_inputs(recorder, x, weight.format)
        tiling = tiling_for(weight.format, HOST)
        # The tasks are cut for a group of average size.
        average = math.ceil(rows / count)
        tiles = math.ceil(average / tiling.rows)
        streams = tiling.width(average // tiles)
        bands = math.ceil(tiles / max(8, BAND_BYTES // (tiling.rows * x.shape[1] * 4)))
        work = max(average, FREE_ROWS) * inputs * outputs // bands
        parts = min(_parts(work, recorder.threads), math.ceil(panels / streams))
        matrix = weight.data, weight.bias, FORMATS.index(weight.format), inputs, panels, panel_bytes
        job = Product(result, x, *matrix, rows, *tables, bands, parts, tiling.rows, tiling.sums)
        recorder.run(_multiply, count * bands * parts, job)
    return result if panels * LANES == outputs else result[:, :outputs]


def _parts(work: int, threads: int) -> int:
    if work < threads * SMALLEST_TASK:
        return max(1, work // SMALLEST_TASK)
    return threads * math.ceil(work / (threads * LARGEST_TASK))

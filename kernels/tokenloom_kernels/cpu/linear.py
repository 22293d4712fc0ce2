"""Cuts a matrix product into tasks, and a task into register tiles."""

import math
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from ..blocks import BLOCK_SIZE, SCHEMES
from ..experts import Groups
from ..interface import Weight, WeightFormat
from .bfloat16_dots import add_bfloat16_pairs
from .emit import I64, Variable, cases, loop, unit, when
from .float_tiles import Lookahead, float_tile
from .integer_tiles import integer_tile, shift_for
from .native import (
    Bytes,
    Constant,
    Floats,
    Ints,
    Longs,
    Matrix,
    Operation,
    emitted,
    present,
    read,
    row_of,
    share,
    variant,
)
from .panels import LAYOUTS, Layout, layout_of
from .rounding import narrow_inputs, round_inputs
from .tape import Recorder
from .unit import HOST, LANES, Tiling, Unit
from .vectors import CACHE_LINE, load, smaller, splat, store

# The rows that a task multiplies by each of its panels should stay in the second-level cache.
BAND_BYTES = 256 << 10
# How far ahead of a lone tile to fetch, over all its streams.
PREFETCH_BYTES = 4096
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


def tiling_for(layout: Layout, unit: Unit) -> Tiling:
    return unit.integer_tiling if layout.format in SCHEMES else unit.float_tiling


def _input_row(job: Product, row: Any) -> Any:
    source = Variable(row)
    with when(present(job.sources)):
        source.set(job.sources[row].cast("sext", I64))
    return row_of(job.x, source)


def emit_tile(job: Product, tile: Tile, ahead: Lookahead, layout: Layout, height: int) -> None:
    width = tiling_for(layout, unit()).width(height)
    rows = [_input_row(job, tile.row + n) for n in range(height)]
    for stream in loop(0, tile.streams, width):
        panels = [smaller(tile.panel + (stream + n) * tile.spacing, tile.last_panel) for n in range(width)]
        inputs: Any = job.inputs
        weights = [job.weights + (tile.base + n) * job.panel_bytes for n in panels]
        if layout.format in SCHEMES:
            sums = integer_tile(rows, weights, layout, inputs, ahead)
        elif layout.input_bits == 16:
            # Pairs of inputs and of weights lie as single floats would.
            sums = float_tile(rows, weights, WeightFormat.F32, (inputs + 1) // 2, ahead, add_bfloat16_pairs)
        else:
            sums = float_tile(rows, weights, layout.format, inputs, ahead)
        for column, panel in enumerate(panels):
            bias = Variable(splat(0.0))
            with when(present(job.bias)):
                bias.set(load(job.bias + (tile.base + panel) * LANES))
            for n, row in enumerate(sums):
                store(row_of(job.result, tile.row + n) + panel * LANES, row[column] + bias)


@emitted()
def _multiply_tile(job: Product, tile: Tile, ahead: Lookahead, code: Constant) -> None:
    for height in cases(tile.height, range(1, tiling_for(LAYOUTS[code], unit()).rows + 1)):
        emit_tile(job, tile, ahead, LAYOUTS[code], height)


@cache
def _operation(layout: Layout) -> Operation:
    code = LAYOUTS.index(layout)
    # A block whose scales come last, as Q6_K's do, is read from its end, so all of it must have been fetched.
    lead = LANES * layout.scheme.block_bytes if layout.format in SCHEMES and layout.scheme.head.start else 0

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
        # Every part but the last gives each stream as many panels, so that no tile is part empty.
        first, end = share((job.panels + streams - 1) // streams, job.parts, task % job.parts)
        steps, last_panel, tiles = end - first, min(end * streams, job.panels) - 1, end_tile - first_tile
        # Several tiles fetch the next panel between them, so that memory is busy while they all compute.
        start = lead + PREFETCH_BYTES // streams if tiles == 1 else job.panel_bytes
        portion = 0 if tiles == 1 else job.panel_bytes // tiles
        pace = (CACHE_LINE + tiles - 1) // tiles
        for step in range(steps):
            for n in range(tiles):
                row, end_row = share(rows, all_tiles, first_tile + n)
                tile = Tile(
                    first_row + row, end_row - row, first * streams + step, steps, last_panel, streams, base
                )
                _multiply_tile(job, tile, Lookahead(start + n * portion, pace), code)

    return variant(_multiply, layout)


def linear(recorder: Recorder, x: Tensor, weight: Weight, groups: Groups | None = None) -> Tensor:
    rows, inputs = x.shape
    if inputs != weight.inputs:
        raise ValueError(f"the weight takes {weight.inputs} inputs, not {inputs}")
    matrices = 1 if groups is None else groups.count
    if groups is not None and groups.sources is not None:
        rows = groups.sources.shape[0]
    width = sum(part.data.shape[0] for part in weight.parts) // matrices * LANES
    result, column = recorder.empty(rows, width), 0
    # In order, since a part overwrites the padding of the one before.
    for part in weight.parts:
        if rows:
            _add_tasks(recorder, result[:, column:] if column else result, x, part, groups)
        column += part.outputs // matrices
    return result if column == width else result[:, :column]


def _add_tasks(recorder: Recorder, result: Tensor, x: Tensor, weight: Weight, groups: Groups | None) -> None:
    rows, (panels, panel_bytes), layout = result.shape[0], weight.data.shape, layout_of(weight)
    count = 1
    tables: tuple[Any, Any, Any] = None, None, None
    if groups is not None:
        panels, count = panels // groups.count, groups.matrices.shape[0]
        tables = groups.starts, groups.matrices, groups.sources
    if layout == (WeightFormat.BF16, 16):
        x = narrow_inputs(recorder, x)
    elif layout.input_bits < 32:
        zero, halves = shift_for(layout, HOST).zero, layout.scheme.group < BLOCK_SIZE
        x = round_inputs(recorder, x, layout.input_bits, zero, halves)
    # The tasks are cut for a group of average size.
    tiling, average = tiling_for(layout, HOST), math.ceil(rows / count)
    tiles = math.ceil(average / tiling.rows)
    streams = tiling.width(average // tiles)
    bands = math.ceil(tiles / max(8, BAND_BYTES // (tiling.rows * x.shape[1] * 4)))
    work = max(average, FREE_ROWS) * weight.inputs * panels * LANES // bands
    parts = min(_parts(work, recorder.threads), math.ceil(panels / streams))
    matrix = weight.data, weight.bias, weight.inputs, panels, panel_bytes
    job = Product(result, x, *matrix, rows, *tables, bands, parts, tiling.rows, tiling.sums)
    recorder.run(_operation(layout), count * bands * parts, job)


def _parts(work: int, threads: int) -> int:
    if work < threads * SMALLEST_TASK:
        return max(1, work // SMALLEST_TASK)
    return threads * math.ceil(work / (threads * LARGEST_TASK))

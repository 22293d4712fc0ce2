"""Reads rows of a matrix out of its panels."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from ..blocks import SCHEMES, Codes
from ..interface import Weight
from .emit import Value, builder, loop
from .float_tiles import place_of, widen
from .integer_tiles import GroupScales
from .native import Bytes, Constant, Ints, Longs, Matrix, Operation, emitted, read, row_of, share, variant
from .panels import LAYOUTS, Layout, PanelBlock, layout_of
from .tape import Recorder
from .unit import LANES


class Lookup(NamedTuple):
    result: Matrix
    ids: Ints
    panels: Bytes
    panel_bytes: int
    outputs: int
    inputs: int
    scale: float
    rows: int
    tasks: int


def _lane(vector: Value, lane: Value) -> Value:
    return Value(builder().extract_element(vector.ir, lane.ir))


def _copy_blocks(result: Value, panel: Value, lane: Value, job: Lookup, layout: Layout) -> None:
    scheme, width = layout.scheme, layout.width
    for index in loop(0, job.inputs // scheme.size):
        block = PanelBlock(panel, index, layout)
        scales = GroupScales(block, layout)
        for first in loop(0, scheme.size, width):
            codes, group = block.codes(0, first), first // scheme.group
            values = block.floats(codes) if scheme.codes is Codes.E4M3 else block.pairs(codes) - scheme.zero
            for n in range(width):
                weight = _lane(scales.scale(group), lane) * _lane(values, lane * width + n)
                if scales.minimum:
                    weight = weight - _lane(scales.minimum(group), lane)
                result[index * scheme.size + first + n] = weight * job.scale


@emitted()
def _copy_row(job: Lookup, row: Value, token: Value, code: Constant) -> None:
    layout, lane = LAYOUTS[code], token % LANES
    result, panel = row_of(job.result, row), job.panels + token // LANES * job.panel_bytes
    if layout.format in SCHEMES:
        _copy_blocks(result, panel, lane, job, layout)
        return
    for column in loop(0, job.inputs):
        stored = place_of(panel, layout.format, column)[lane]
        result[column] = widen(stored, layout.format, column % 2) * job.scale


@cache
def _operation(layout: Layout) -> Operation:
    code = LAYOUTS.index(layout)

    def _embed(args: Longs, task: int, thread: int) -> None:
        job = read(Lookup, args)
        first, end = share(job.rows, job.tasks, task)
        for row in range(first, end):
            # A row may be fed the NO_TOKEN of a failed draw, before the scheduler has seen it.
            _copy_row(job, row, min(max(job.ids[row], 0), job.outputs - 1), code)

    return variant(_embed, layout)


def embed(recorder: Recorder, table: Weight, ids: Tensor, scale: float = 1.0) -> Tensor:
    rows = ids.shape[0]
    result, tasks = recorder.empty(rows, table.inputs), recorder.row_tasks(rows, table.inputs * LANES)
    job = Lookup(
        result, ids, table.data, table.data.shape[1], table.outputs, table.inputs, scale, rows, tasks
    )
    recorder.run(_operation(layout_of(table)), tasks, job)
    return result

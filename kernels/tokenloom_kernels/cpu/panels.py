"""How weights lie in memory: in panels of LANES outputs, each holding all its inputs in order.

A float panel is [inputs][LANES]. A quantized panel is a run of blocks: LANES scales, then the integers as
[groups][LANES][a group's bytes], where a group is what one lane of an integer dot product takes.
"""

from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor
from torch.nn import functional

from ..blocks import BLOCK_BYTES, BLOCK_SIZE
from ..interface import Weight, WeightFormat
from .emit import F32, I16, I32, Value, Variable, cases
from .memory import Arena
from .native import Bytes, Ints, Longs, Matrix, emitted, operation, read, row_of, share
from .tape import Recorder
from .unit import LANES
from .vectors import from_half, load

# Compiled code knows a format by its place here.
FORMATS = list(WeightFormat)
GROUP_BYTES = {WeightFormat.Q8_0: 2, WeightFormat.Q4_0: 4}
SCALE_BYTES = 2


def pack(arena: Arena, rows: Tensor, format: WeightFormat, inputs: int, bias: Tensor | None) -> Weight:
    """`rows` is uint8 [outputs, a row's bytes]. The weight's data is uint8 [panels, a panel's bytes]."""
    outputs, row_bytes = rows.shape
    whole, padding = outputs // LANES, -outputs % LANES
    data = arena.take((outputs + padding) * row_bytes).view(-1, LANES * row_bytes)
    _interleave(data[:whole], rows[: whole * LANES], format)
    if padding:
        _interleave(data[whole:], functional.pad(rows[whole * LANES :], (0, 0, 0, padding)), format)
    bias = None if bias is None else functional.pad(bias.float(), (0, padding))
    return Weight(data, bias, format, outputs, inputs)


def _interleave(panels: Tensor, rows: Tensor, format: WeightFormat) -> None:
    if len(panels) == 0:
        return
    if format not in BLOCK_BYTES:
        source = rows.view(format.value).view(len(panels), LANES, -1)
        panels.view(format.value).view(len(panels), -1, LANES).copy_(source.transpose(1, 2))
        return
    # Moved two bytes at a time: [panels, blocks, LANES, a block's pairs of bytes].
    source = rows.view(torch.int16).view(len(panels), LANES, -1, BLOCK_BYTES[format] // 2).transpose(1, 2)
    target = panels.view(torch.int16).view(*source.shape[:2], -1)
    target[..., :LANES] = source[..., 0]
    groups = torch.unflatten(source[..., 1:], 3, (-1, GROUP_BYTES[format] // 2)).transpose(2, 3)
    target[..., LANES:].view(groups.shape).copy_(groups)


def typed(panel: Value, format: WeightFormat) -> Value:
    return panel.to(F32 if format is WeightFormat.F32 else I16)


def widen(stored: Value, format: WeightFormat) -> Value:
    if format is WeightFormat.BF16:
        return (stored.cast("zext", I32) << 16).cast("bitcast", F32)
    return from_half(stored) if format is WeightFormat.F16 else stored


def block_scales(block: Value) -> Value:
    return from_half(load(block.to(I16)))


def _element(panel: Value, format: WeightFormat, lane: Value, column: Value) -> Any:
    if format not in BLOCK_BYTES:
        return widen(typed(panel, format)[column * LANES + lane], format)
    block = panel + column // BLOCK_SIZE * (LANES * BLOCK_BYTES[format])
    group, place = GROUP_BYTES[format], column % (BLOCK_BYTES[format] - SCALE_BYTES)
    integer = block[LANES * SCALE_BYTES + (place // group * LANES + lane) * group + place % group]
    if format is WeightFormat.Q4_0:
        integer = (integer >> (column % BLOCK_SIZE // (BLOCK_SIZE // 2) * 4) & 15) - 8
    return from_half(block.to(I16)[lane]) * integer


@emitted(types.float32)
def _weight_at(panel: Value, format: Value, lane: Value, column: Value) -> Value:
    result = Variable(Value(F32(0)))
    for code in cases(format, range(len(FORMATS))):
        result.set(_element(panel, FORMATS[code], lane, column))
    return result


class Lookup(NamedTuple):
    result: Matrix
    ids: Ints
    panels: Bytes
    panel_bytes: int
    format: int
    outputs: int
    inputs: int
    scale: float
    rows: int
    tasks: int


@operation
def _embed(args: Longs, task: int, thread: int) -> None:
    job = read(Lookup, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        # A row may be fed the NO_TOKEN of a failed draw, before the scheduler has seen it.
        token = min(max(job.ids[row], 0), job.outputs - 1)
        panel, result = job.panels + token // LANES * job.panel_bytes, row_of(job.result, row)
        for column in range(job.inputs):
            result[column] = _weight_at(panel, job.format, token % LANES, column) * job.scale


def embed(recorder: Recorder, table: Weight, ids: Tensor, scale: float = 1.0) -> Tensor:
    rows = ids.shape[0]
    result, tasks = recorder.empty(rows, table.inputs), recorder.row_tasks(rows, table.inputs * LANES)
    shape = table.data.shape[1], FORMATS.index(table.format), table.outputs, table.inputs
    recorder.run(_embed, tasks, Lookup(result, ids, table.data, *shape, scale, rows, tasks))
    return result

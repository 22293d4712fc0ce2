"""Short causal convolutions. A state is the inputs of the last taps - 1 rows, oldest first."""

from typing import NamedTuple

from torch import Tensor

from ..interface import Batch
from ..recurrence import Convolution
from .emit import Value, Variable, cases, loop, when
from .native import Floats, Ints, Longs, Matrix, emitted, operation, present, read, row_of
from .tape import Recorder
from .unit import LANES
from .vectors import chunks, exp, fma, smaller, splat

# A task's weights and state then stay in the nearest cache from row to row.
MOST_TASK_CHANNELS = 768


class Convolving(NamedTuple):
    result: Matrix
    x: Matrix
    weight: Floats
    bias: Floats
    states: Matrix
    pass_starts: Ints
    sources: Ints
    targets: Ints
    gated: int
    taps: int
    channels: int
    rows: int
    task_channels: int


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(smaller(0.0 - x, 80.0)))


@emitted()
def clear_row(row: Value, width: Value) -> None:
    for chunk in chunks(width):
        chunk.store(row, splat(0.0))


@emitted()
def _convolve_row(job: Convolving, row: Value, source: Value, first: Value, width: Value) -> None:
    channels, newest = job.channels, (job.taps - 1) * job.channels
    result, x, weight = row_of(job.result, row) + first, row_of(job.x, row) + first, job.weight + first
    before = row_of(job.states, source) + first
    after = row_of(job.states, job.targets[row].cast("sext", row.type)) + first
    for gated in cases(job.gated, [False, True]):
        for chunk in chunks(width):
            total = Variable(chunk.load(before) * chunk.load(weight))
            with when(present(job.bias)):
                total.set(total + chunk.load(job.bias + first))
            for tap in loop(channels, newest, channels):
                earlier = chunk.load(before + tap)
                total.set(fma(earlier, chunk.load(weight + tap), total))
                chunk.store(after + (tap - channels), earlier)
            own = chunk.load(x) * chunk.load(x + 2 * channels) if gated else chunk.load(x)
            chunk.store(after + (newest - channels), own)
            y = fma(own, chunk.load(weight + newest), total)
            chunk.store(result, y * (chunk.load(x + channels) if gated else sigmoid(y)))


@operation
def _convolve(args: Longs, task: int, thread: int) -> None:
    job = read(Convolving, args)
    first = task * job.task_channels
    width = min(job.task_channels, job.channels - first)
    for number in range(job.rows):
        start = job.pass_starts[number]
        for row in range(start, job.pass_starts[number + 1]):
            _convolve_row(job, row, job.sources[row] if row == start else job.targets[row - 1], first, width)
    for row in range(job.pass_starts[job.rows], job.rows):
        clear_row(row_of(job.result, row) + first, width)


def convolve(recorder: Recorder, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
    rows, channels = len(x), convolution.channels
    result = recorder.empty(rows, channels)
    lists = batch.pass_starts, batch.state_sources, batch.state_targets
    vectors = -(-channels // LANES)
    task_channels = min(MOST_TASK_CHANNELS, -(-vectors // recorder.row_tasks(vectors, rows * LANES)) * LANES)
    shape = convolution.gated, convolution.taps, channels, rows, task_channels
    job = Convolving(result, x, convolution.weight, convolution.bias, states, *lists, *shape)
    recorder.run(_convolve, -(-channels // task_channels), job)
    return result

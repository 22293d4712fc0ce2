"""LoRA: each row's own pair of thin matrices."""

from typing import NamedTuple

from torch import Tensor

from ..interface import Adapters
from .emit import Value, Variable, loop
from .native import Halves, Ints, Longs, Matrix, emitted, operation, read, row_of, share
from .tape import Recorder
from .vectors import chunks, fma, prefetch, reduce, smaller, splat

MAX_RANK = 256
# Ranks taken in one walk along a row.
GROUP = 4


class Adapting(NamedTuple):
    y: Matrix
    x: Matrix
    scratch: Matrix
    row_slots: Ints
    table: Ints
    memory: Halves
    sites: int
    site: int
    inputs: int
    outputs: int
    rows: int
    tasks: int


@emitted()
def project_down(thin: Value, x: Value, down: Value, rank: Value, inputs: Value, stride: Value) -> None:
    """Pads `thin` with zeros to whole groups."""
    for first in loop(0, rank, GROUP):
        rows = [down + smaller(first + n, rank - 1) * stride for n in range(GROUP)]
        sums = [Variable(splat(0.0)) for _ in rows]
        for chunk in chunks(inputs):
            for total, row in zip(sums, rows, strict=True):
                prefetch(row + (GROUP * stride + chunk.start))
                total.set(fma(chunk.load(row), chunk.load(x), total))
        for n, total in enumerate(sums):
            thin[first + n] = reduce(total)
    for n in range(GROUP - 1):
        thin[rank + n] = 0.0


@emitted()
def project_up(y: Value, thin: Value, up: Value, rank: Value, outputs: Value, stride: Value) -> None:
    for first in loop(0, rank, GROUP):
        rows = [up + smaller(first + n, rank - 1) * stride for n in range(GROUP)]
        factors = [splat(thin[first + n]) for n in range(GROUP)]
        for chunk in chunks(outputs):
            total = chunk.load(y)
            for factor, row in zip(factors, rows, strict=True):
                prefetch(row + (GROUP * stride + chunk.start))
                total = fma(chunk.load(row), factor, total)
            chunk.store(y, total)


@operation
def _adapt(args: Longs, task: int, thread: int) -> None:
    job = read(Adapting, args)
    thin = row_of(job.scratch, thread)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        entry = job.table + (job.row_slots[row] * job.sites + job.site) * 2
        down, rank = job.memory + entry[0], entry[1]
        if 0 < rank <= MAX_RANK:
            project_down(thin, row_of(job.x, row), down, rank, job.inputs, job.inputs)
            project_up(row_of(job.y, row), thin, down + rank * job.inputs, rank, job.outputs, job.outputs)


def add_adapters(recorder: Recorder, y: Tensor, x: Tensor, adapters: Adapters, site: int) -> None:
    (rows, inputs), outputs = x.shape, y.shape[1]
    tasks = recorder.row_tasks(rows, 4 * (inputs + outputs))
    scratch = recorder.empty(recorder.threads, 2 * MAX_RANK)
    tables = adapters.row_slots, adapters.table, adapters.memory, adapters.table.shape[1]
    recorder.run(_adapt, tasks, Adapting(y, x, scratch, *tables, site, inputs, outputs, rows, tasks))

"""The operations that take one row at a time: norms, activations and copies."""

import math
from typing import NamedTuple

from torch import Tensor

from ..interface import Activation, Norm
from .emit import F32, I64, Value, Variable, call, cases, when
from .native import Floats, Ints, Longs, Matrix, emitted, operation, present, read, row_of, share
from .tape import SMALLEST_TASK, Recorder
from .vectors import chunks, exp, fma, larger, magnitude, reduce, smaller, splat

ACTIVATIONS = list(Activation)
# erfc(x / sqrt(2)) is this polynomial to the power of -16, within 3e-7: Abramowitz and Stegun, 7.1.28.
ERFC_SERIES = [
    term / math.sqrt(2) ** degree
    for degree, term in enumerate(
        [1, 0.0705230784, 0.0422820123, 0.0092705272, 1.520143e-4, 2.765672e-4, 4.30638e-5]
    )
]


@emitted()
def normalize_row(result: Value, x: Value, width: Value, scale: Value, epsilon: Value, mean: Value) -> None:
    squares = Variable(splat(0.0))
    for chunk in chunks(width):
        centered = chunk.only(chunk.load(x) - mean, 0.0)
        squares.set(fma(centered, centered, squares))
    factor = 1.0 / call("llvm.sqrt.f32", F32, reduce(squares) / width + epsilon)
    for chunk in chunks(width):
        chunk.store(result, (chunk.load(x) - mean) * factor * chunk.load(scale))


def _add_to(target: Value, source: Value, width: int, scale: float = 1.0) -> None:
    for chunk in chunks(width):
        chunk.store(target, chunk.load(target) + chunk.load(source) * scale)


class Normalization(NamedTuple):
    result: Matrix
    residual: Matrix
    add: Matrix
    scale: Floats
    bias: Floats
    epsilon: float
    centered: int
    add_scale: float
    width: int
    rows: int
    tasks: int


@emitted()
def _add_and_normalize(job: Normalization, row: Value) -> None:
    result, residual = row_of(job.result, row), row_of(job.residual, row)
    with when(present(job.add.data)):
        _add_to(residual, row_of(job.add, row), job.width, job.add_scale)
    total = Variable(splat(0.0))
    for _ in cases(job.centered, [True]):
        for chunk in chunks(job.width):
            total.set(total + chunk.load(residual))
    normalize_row(result, residual, job.width, job.scale, job.epsilon, reduce(total) / job.width)
    with when(present(job.bias)):
        _add_to(result, job.bias, job.width)


@operation
def _norm(args: Longs, task: int, thread: int) -> None:
    job = read(Normalization, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        _add_and_normalize(job, row)


def norm(recorder: Recorder, residual: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
    rows, width = residual.shape
    result, tasks = recorder.empty(rows, width), recorder.row_tasks(rows, width)
    settings = norm.scale, norm.bias, norm.epsilon, norm.centered, norm.add_scale
    recorder.run(_norm, tasks, Normalization(result, residual, add, *settings, width, rows, tasks))
    return result


class Adding(NamedTuple):
    residual: Matrix
    update: Matrix
    scale: float
    width: int
    rows: int
    tasks: int


@emitted()
def _add_row(job: Adding, row: Value) -> None:
    residual, update = row_of(job.residual, row), row_of(job.update, row)
    for chunk in chunks(job.width):
        chunk.store(residual, (chunk.load(residual) + chunk.load(update)) * job.scale)


@operation
def _add(args: Longs, task: int, thread: int) -> None:
    job = read(Adding, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        _add_row(job, row)


def add(recorder: Recorder, residual: Tensor, update: Tensor, scale: float = 1.0) -> None:
    rows, width = residual.shape
    tasks = recorder.row_tasks(rows, width)
    recorder.run(_add, tasks, Adding(residual, update, scale, width, rows, tasks))


class Activating(NamedTuple):
    result: Matrix
    # Each row's first run. A row has `runs` of `width` columns, `run_stride` apart.
    x: Matrix
    factors: Matrix
    activation: int
    runs: int
    run_stride: int
    width: int
    rows: int
    tasks: int


def _gelu(x: Value) -> Value:
    """By the normal distribution's tail, which is below 1e-8 from 6 on."""
    distance, root = smaller(magnitude(x), 6.0), splat(ERFC_SERIES[-1])
    for coefficient in reversed(ERFC_SERIES[:-1]):
        root = fma(root, distance, coefficient)
    for _ in range(4):
        root = root * root
    return larger(x, 0.0) - distance * 0.5 / root


def _activated(x: Value, activation: Activation) -> Value:
    if activation is Activation.GELU:
        return _gelu(x)
    # The rest come from a sigmoid, since 1 + tanh(y) = 2 * sigmoid(2 * y).
    gelu = activation is Activation.GELU_TANH
    inner = fma(x * x, 0.044715, 1.0) * x * math.sqrt(8 / math.pi) if gelu else x
    return (1.0 if activation is Activation.SIGMOID else x) / (1.0 + exp(smaller(0.0 - inner, 80.0)))


@emitted()
def _activate_run(job: Activating, row: Value, run: Value) -> None:
    result, factors = (row_of(each, row) + run * job.width for each in (job.result, job.factors))
    x = row_of(job.x, row) + run * job.run_stride
    for code in cases(job.activation, range(len(ACTIVATIONS))):
        for gated in cases(present(job.factors.data).cast("zext", I64), [False, True]):
            for chunk in chunks(job.width):
                value = _activated(chunk.load(x), ACTIVATIONS[code])
                chunk.store(result, value * chunk.load(factors) if gated else value)


@operation
def _activate(args: Longs, task: int, thread: int) -> None:
    job = read(Activating, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        for run in range(job.runs):
            _activate_run(job, row, run)


def gate(recorder: Recorder, x: Tensor | None, gates: Tensor, activation: Activation) -> Tensor:
    rows, runs, width = gates.shape
    result, tasks = recorder.empty(rows, runs * width), recorder.row_tasks(rows, 2 * runs * width)
    shape = runs, gates.stride(1), width, rows, tasks
    recorder.run(_activate, tasks, Activating(result, gates[:, 0], x, ACTIVATIONS.index(activation), *shape))
    return result


def activate(recorder: Recorder, x: Tensor, activation: Activation, gated: bool) -> Tensor:
    width = x.shape[1] // (1 + gated)
    return gate(recorder, x[:, width:] if gated else None, x[:, None, :width], activation)


class LogitScaling(NamedTuple):
    logits: Matrix
    scale: float
    capped: int
    cap: float
    width: int
    # A row is cut into this many tasks, since one alone is long.
    parts: int


@emitted()
def _scale_run(job: LogitScaling, logits: Value, count: Value) -> None:
    for capped in cases(job.capped, [False, True]):
        for chunk in chunks(count):
            x = chunk.load(logits) * job.scale
            if capped:
                growth = exp(larger(smaller(x * (2.0 / job.cap), 80.0), -80.0))
                x = (growth - 1.0) / (growth + 1.0) * job.cap
            chunk.store(logits, x)


@operation
def _scale_logits(args: Longs, task: int, thread: int) -> None:
    job = read(LogitScaling, args)
    first, end = share(job.width, job.parts, task % job.parts)
    _scale_run(job, row_of(job.logits, task // job.parts) + first, end - first)


def scale_logits(recorder: Recorder, logits: Tensor, scale: float, cap: float | None) -> None:
    rows, width = logits.shape
    parts = math.ceil(width / (4 * SMALLEST_TASK))
    recorder.run(
        _scale_logits, rows * parts, LogitScaling(logits, scale, bool(cap), cap or 0.0, width, parts)
    )


class Copy(NamedTuple):
    target: Matrix
    target_rows: Ints
    source: Matrix
    source_rows: Ints
    width: int
    rows: int
    tasks: int


@emitted()
def copy_row(target: Value, source: Value, width: Value) -> None:
    for chunk in chunks(width):
        chunk.store(target, chunk.load(source))


@operation
def _copy(args: Longs, task: int, thread: int) -> None:
    job = read(Copy, args)
    first, end = share(job.rows, job.tasks, task)
    for n in range(first, end):
        copy_row(row_of(job.target, job.target_rows[n]), row_of(job.source, job.source_rows[n]), job.width)


def copy_rows(
    recorder: Recorder, target: Tensor, target_rows: Tensor, source: Tensor, source_rows: Tensor
) -> None:
    rows, width = len(source_rows), source.shape[1]
    tasks = recorder.row_tasks(rows, width)
    recorder.run(_copy, tasks, Copy(target, target_rows, source, source_rows, width, rows, tasks))

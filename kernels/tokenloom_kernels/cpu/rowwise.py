"""The operations that take one row at a time: norms, activations and copies."""

import math
from typing import NamedTuple

from torch import Tensor

from ..interface import Activation, Norm
from .emit import F32, Value, Variable, call, cases, when
from .native import Floats, Ints, Longs, Matrix, emitted, operation, present, read, row_of, share
from .tape import Recorder
from .vectors import chunks, exp, fma, reduce, smaller, splat

ACTIVATIONS = list(Activation)


@emitted()
def normalize_row(result: Value, x: Value, width: Value, scale: Value, epsilon: Value, mean: Value) -> None:
    squares = Variable(splat(0.0))
    for chunk in chunks(width):
        centered = chunk.only(chunk.load(x) - mean, 0.0)
        squares.set(fma(centered, centered, squares))
    factor = 1.0 / call("llvm.sqrt.f32", F32, reduce(squares) / width + epsilon)
    for chunk in chunks(width):
        chunk.store(result, (chunk.load(x) - mean) * factor * chunk.load(scale))


def _add_to(target: Value, source: Value, width: int) -> None:
    for chunk in chunks(width):
        chunk.store(target, chunk.load(target) + chunk.load(source))


class Normalization(NamedTuple):
    result: Matrix
    residual: Matrix
    add: Matrix
    scale: Floats
    bias: Floats
    epsilon: float
    centered: int
    width: int
    rows: int
    tasks: int


@emitted()
def _add_and_normalize(job: Normalization, row: Value) -> None:
    result, residual = row_of(job.result, row), row_of(job.residual, row)
    with when(present(job.add.data)):
        _add_to(residual, row_of(job.add, row), job.width)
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
    settings = norm.scale, norm.bias, norm.epsilon, norm.centered
    recorder.run(_norm, tasks, Normalization(result, residual, add, *settings, width, rows, tasks))
    return result


class Activating(NamedTuple):
    result: Matrix
    x: Matrix
    activation: int
    gated: int
    width: int
    rows: int
    tasks: int


def _activated(x: Value, activation: Activation) -> Value:
    """Both are x times a sigmoid, since 1 + tanh(y) = 2 * sigmoid(2 * y)."""
    inner = x if activation is Activation.SILU else fma(x * x, 0.044715, 1.0) * x * math.sqrt(8 / math.pi)
    return x / (1.0 + exp(smaller(0.0 - inner, 80.0)))


@emitted()
def _activate_row(job: Activating, row: Value) -> None:
    result, x = row_of(job.result, row), row_of(job.x, row)
    for code in cases(job.activation, range(len(ACTIVATIONS))):
        for gated in cases(job.gated, [False, True]):
            for chunk in chunks(job.width):
                value = _activated(chunk.load(x), ACTIVATIONS[code])
                chunk.store(result, value * chunk.load(x + job.width) if gated else value)


@operation
def _activate(args: Longs, task: int, thread: int) -> None:
    job = read(Activating, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        _activate_row(job, row)


def activate(recorder: Recorder, x: Tensor, activation: Activation, gated: bool) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // (1 + gated)
    result, tasks = recorder.empty(rows, width), recorder.row_tasks(rows, 2 * width)
    job = Activating(result, x, ACTIVATIONS.index(activation), gated, width, rows, tasks)
    recorder.run(_activate, tasks, job)
    return result


class Copy(NamedTuple):
    target: Matrix
    target_rows: Ints
    source: Matrix
    source_rows: Ints
    width: int
    rows: int


@emitted()
def copy_row(target: Value, source: Value, width: Value) -> None:
    for chunk in chunks(width):
        chunk.store(target, chunk.load(source))


@operation
def _copy(args: Longs, task: int, thread: int) -> None:
    job = read(Copy, args)
    for n in range(job.rows):
        copy_row(row_of(job.target, job.target_rows[n]), row_of(job.source, job.source_rows[n]), job.width)


def copy_rows(
    recorder: Recorder, target: Tensor, target_rows: Tensor, source: Tensor, source_rows: Tensor
) -> None:
    recorder.run(_copy, 1, Copy(target, target_rows, source, source_rows, source.shape[1], len(source_rows)))

"""Routes rows to experts, sorts the pairs by expert, and adds up the results. `linear.py` multiplies."""

import math
from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from ..experts import Groups, Router, Routing
from ..interface import Batch
from .emit import I32, I64, Value, Variable, loop, select, when
from .native import Floats, Ints, Longs, Matrix, compiled, emitted, operation, present, read, row_of, share
from .tape import Recorder
from .vectors import chunks, exp, fma, lane_numbers, larger, reduce, smaller, splat


def _sigmoid(x: Value) -> Any:
    return 1.0 / (1.0 + exp(smaller(0.0 - x, 80.0)))


class Choosing(NamedTuple):
    chosen: Ints
    weights: Floats
    # For each row: the experts' scores, their shares (weights before any division), and the groups' scores.
    scratch: Matrix
    logits: Matrix
    correction: Floats
    scales: Floats
    experts: int
    top_k: int
    sigmoid: int
    normalize: int
    groups: int
    top_groups: int
    rows: int
    tasks: int


def _largest(values: Value, count: Any) -> Value:
    largest = Variable(splat(-math.inf))
    for chunk in chunks(count):
        largest.set(larger(largest, chunk.only(chunk.load(values), -math.inf)))
    return reduce(largest, larger)


@emitted(types.float32)
def _score(job: Choosing, logits: Value, scores: Value, shares: Value) -> Value:
    """Returns the sum of the shares."""
    top, total = _largest(logits, job.experts), Variable(splat(0.0))
    sigmoid: Any = job.sigmoid > 0
    for chunk in chunks(job.experts):
        x = chunk.load(logits)
        part = chunk.only(select(sigmoid, _sigmoid(x), exp(x - top)), 0.0)
        chunk.store(scores, select(sigmoid, part, x) + chunk.load(job.correction))
        chunk.store(shares, part)
        total.set(total + part)
    return reduce(total)


@emitted(types.int64)
def _best(scores: Value, count: Value) -> Value:
    """The first of the best. Always a valid index, even among NaNs."""
    top, first = _largest(scores, count), Variable(splat(count - 1, I32))
    for chunk in chunks(count):
        first.set(smaller(first, select(chunk.load(scores).equals(top), lane_numbers() + chunk.start, first)))
    return reduce(first, smaller).cast("sext", I64)


@compiled
def _keep_best_groups(job: Choosing, scores: Floats, group_scores: Floats) -> None:
    size = job.experts // job.groups
    for group in range(job.groups):
        first = second = scores[group * size]
        for n in range(1, size):
            score = scores[group * size + n]
            second = min(first, score) if n == 1 else max(second, min(first, score))
            first = max(first, score)
        group_scores[group] = first + second
    for _ in range(job.top_groups):
        group_scores[_best(group_scores, job.groups)] = -math.inf
    for expert in range(job.experts):
        if group_scores[expert // size] != -math.inf:
            scores[expert] = -math.inf


@operation
def _choose(args: Longs, task: int, thread: int) -> None:
    job = read(Choosing, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        chosen, scores = job.chosen + row * job.top_k, row_of(job.scratch, row)
        shares = scores + job.experts
        whole = _score(job, row_of(job.logits, row), scores, shares)
        if job.top_groups < job.groups:
            _keep_best_groups(job, scores, shares + job.experts)
        taken = 1e-20
        for n in range(job.top_k):
            chosen[n] = expert = _best(scores, job.experts)
            scores[expert] = -math.inf
            taken += shares[expert]
        divisor = taken if job.normalize else 1.0 if job.sigmoid else whole
        for n in range(job.top_k):
            job.weights[row * job.top_k + n] = shares[chosen[n]] / divisor * job.scales[chosen[n]]


class Sorting(NamedTuple):
    starts: Ints
    matrices: Ints
    sources: Ints
    places: Ints
    # One for each matrix, and one for the pairs that have none.
    counters: Ints
    chosen: Ints
    pass_starts: Ints
    first_held: int
    held: int
    groups: int
    top_k: int
    rows: int


@operation
def _sort(args: Longs, task: int, thread: int) -> None:
    job = read(Sorting, args)
    pairs, real_pairs = job.rows * job.top_k, job.pass_starts[job.rows] * job.top_k
    for matrix in range(job.held + 1):
        job.counters[matrix] = 0
    for pair in range(pairs):
        matrix = job.chosen[pair] - job.first_held
        job.places[pair] = matrix if 0 <= matrix < job.held and pair < real_pairs else job.held
        job.counters[job.places[pair]] += 1
    group = start = 0
    for matrix in range(job.held):
        size, job.counters[matrix] = job.counters[matrix], start
        if size:
            job.starts[group], job.matrices[group] = start, matrix
            group, start = group + 1, start + size
    for empty in range(group, job.groups):
        job.starts[empty], job.matrices[empty] = start, 0
    job.starts[job.groups] = job.counters[job.held] = start
    for pair in range(pairs):
        place = job.counters[job.places[pair]]
        job.counters[job.places[pair]] = place + 1
        job.places[pair], job.sources[place] = place, pair // job.top_k


def route(recorder: Recorder, logits: Tensor, router: Router, batch: Batch) -> Routing:
    rule, rows, count = router.rule, logits.shape[0], len(router.held)
    pairs = rows * rule.top_k
    groups = min(count, pairs)
    sizes = [pairs, pairs, pairs, groups + 1, groups, count + 1]
    table = recorder.empty(1, sum(sizes)).view(torch.int32)[0]
    chosen, sources, places, starts, matrices, counters = table.split_with_sizes(sizes)
    weights, scratch = recorder.empty(rows, rule.top_k), recorder.empty(rows, 2 * rule.experts + rule.groups)
    tasks = recorder.row_tasks(rows, rule.experts * rule.top_k)
    tensors = chosen, weights, scratch, logits, router.correction, router.scales
    settings = rule.experts, rule.top_k, rule.sigmoid, rule.normalize, rule.groups, rule.top_groups
    recorder.run(_choose, tasks, Choosing(*tensors, *settings, rows, tasks))
    tables = starts, matrices, sources, places, counters, chosen, batch.pass_starts
    recorder.run(_sort, 1, Sorting(*tables, router.held.start, count, groups, rule.top_k, rows))
    return Routing(Groups(starts, matrices, count, sources), places.view(rows, rule.top_k), weights)


class Clamping(NamedTuple):
    result: Matrix
    x: Matrix
    alpha: float
    limit: float
    width: int
    rows: int
    tasks: int


@emitted()
def _clamp_row(job: Clamping, row: Value) -> None:
    result, x, least = row_of(job.result, row), row_of(job.x, row), 0.0 - job.limit
    for chunk in chunks(job.width):
        gate = smaller(chunk.load(x), job.limit)
        up = larger(smaller(chunk.load(x + job.width), job.limit), least)
        chunk.store(result, gate * _sigmoid(gate * job.alpha) * (up + 1.0))


@operation
def _clamp(args: Longs, task: int, thread: int) -> None:
    job = read(Clamping, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        _clamp_row(job, row)


def clamped_swiglu(recorder: Recorder, x: Tensor, alpha: float, limit: float) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    result, tasks = recorder.empty(rows, width), recorder.row_tasks(rows, 2 * width)
    recorder.run(_clamp, tasks, Clamping(result, x, alpha, limit, width, rows, tasks))
    return result


class Combining(NamedTuple):
    result: Matrix
    y: Matrix
    shared: Matrix
    gate: Matrix
    places: Ints
    weights: Floats
    starts: Ints
    groups: int
    top_k: int
    width: int
    rows: int
    tasks: int


@emitted()
def _combine_row(job: Combining, row: Value) -> None:
    result, computed, gate = row_of(job.result, row), job.starts[job.groups], Variable(splat(1.0))
    with when(present(job.gate.data)):
        gate.set(_sigmoid(splat(row_of(job.gate, row)[0])))
    for chunk in chunks(job.width):
        total = Variable(splat(0.0))
        for pair in loop(row * job.top_k, (row + 1) * job.top_k):
            with when(job.places[pair] < computed):
                y = row_of(job.y, job.places[pair].cast("sext", I64))
                total.set(fma(chunk.load(y), job.weights[pair], total))
        with when(present(job.shared.data)):
            total.set(fma(chunk.load(row_of(job.shared, row)), gate, total))
        chunk.store(result, total)


@operation
def _combine(args: Longs, task: int, thread: int) -> None:
    job = read(Combining, args)
    first, end = share(job.rows, job.tasks, task)
    for row in range(first, end):
        _combine_row(job, row)


def combine(
    recorder: Recorder, y: Tensor, routing: Routing, shared: Tensor | None, gate: Tensor | None
) -> Tensor:
    (rows, top_k), width, starts = routing.places.shape, y.shape[1], routing.groups.starts
    result, tasks = recorder.empty(rows, width), recorder.row_tasks(rows, top_k * width)
    tables = routing.places, routing.weights, starts, starts.shape[0] - 1
    recorder.run(_combine, tasks, Combining(result, y, shared, gate, *tables, top_k, width, rows, tasks))
    return result

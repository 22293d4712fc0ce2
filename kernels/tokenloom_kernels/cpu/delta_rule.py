"""The gated delta rule, token by token, so that prefill and decoding are the same arithmetic.

A head's state is panels of [key size][16 values]. Its columns don't depend on one another, so a few panels
go through all of a pass's rows while they are in the nearest cache.
"""

from typing import NamedTuple

from torch import Tensor

from ..interface import Batch
from ..recurrence import LENGTH_EPSILON, DeltaRule
from .convolution import clear_row, sigmoid
from .emit import F32, Value, Variable, call, cases, loop, select
from .native import Floats, Ints, Longs, Matrix, compiled, emitted, operation, read, row_of, share
from .rowwise import normalize_row
from .tape import Recorder
from .unit import HOST, LANES
from .vectors import (
    Chunk,
    chunks,
    exp,
    fma,
    lane_numbers,
    larger,
    load,
    magnitude,
    prefetch,
    reduce,
    splat,
    store,
)

# A panel takes two sums, and this many panels' sums fill the registers.
STRIP = 4 if HOST.bits == 512 else 2
# A smaller decay is taken as 0, which keeps slow subnormal numbers out of the state.
LEAST_LOG_DECAY = -40.0


class DeltaJob(NamedTuple):
    result: Matrix
    qkv: Matrix
    z: Matrix
    ba: Matrix
    # For each row: every value head's strength, every one's decay, and every key head's query times key.
    factors: Matrix
    rate: Floats
    rate_bias: Floats
    norm_scale: Floats
    norm_epsilon: float
    query_scale: float
    states: Matrix
    pass_starts: Ints
    sources: Ints
    targets: Ints
    keys: int
    key_size: int
    values: int
    value_size: int
    rows: int
    # How many tasks share the rows, or one head's passes.
    shares: int


def _softplus(x: Value) -> Value:
    """log(1 + t) is 2 * atanh(t / (2 + t)), whose series is short for t up to 1."""
    small = exp(0.0 - magnitude(x))
    ratio = small / (small + 2.0)
    series = splat(2 / 15)
    for degree in range(13, 0, -2):
        series = fma(series, ratio * ratio, 2 / degree)
    return fma(series, ratio, larger(x, 0.0))


@emitted()
def _prepare_row(job: DeltaJob, row: Value) -> None:
    """Scales the queries and keys in place, and fills in the factors."""
    factors, ba = row_of(job.factors, row), row_of(job.ba, row)
    for chunk in chunks(job.values):
        step = _softplus(chunk.load(ba + job.values) + chunk.load(job.rate_bias))
        log_decay = 0.0 - chunk.load(job.rate) * step
        chunk.store(factors, sigmoid(chunk.load(ba)))
        chunk.store(factors + job.values, select(log_decay < LEAST_LOG_DECAY, splat(0.0), exp(log_decay)))
    for head in loop(0, job.keys):
        query = row_of(job.qkv, row) + head * job.key_size
        key = query + job.keys * job.key_size
        sums = [Variable(splat(0.0)) for _ in range(3)]
        for chunk in chunks(job.key_size):
            q, k = chunk.load(query), chunk.load(key)
            for total, (a, b) in zip(sums, [(q, q), (k, k), (q, k)], strict=True):
                total.set(fma(a, b, total))
        lengths = [call("llvm.sqrt.f32", F32, reduce(total) + LENGTH_EPSILON) for total in sums[:2]]
        query_scale, key_scale = job.query_scale / lengths[0], 1.0 / lengths[1]
        factors[2 * job.values + head] = reduce(sums[2]) * query_scale * key_scale
        for chunk in chunks(job.key_size):
            chunk.store(query, chunk.load(query) * query_scale)
            chunk.store(key, chunk.load(key) * key_scale)


@operation
def _prepare(args: Longs, task: int, thread: int) -> None:
    job = read(DeltaJob, args)
    first, end = share(job.pass_starts[job.rows], job.shares, task)
    for row in range(first, end):
        _prepare_row(job, row)


@emitted()
def _advance(
    job: DeltaJob,
    row: Value,
    head: Value,
    panel: Value,
    count: Value,
    before: Value,
    after: Value,
    soon: Value,
) -> None:
    """Takes `count` panels through one row. `soon` is memory to fetch meanwhile, as much as they hold.

    The output is the new state times the query. It follows from the old state's product, so one reading of
    the state gives both sums.
    """
    key_head, length = head // (job.values // job.keys), job.key_size * LANES
    inputs, factors = row_of(job.qkv, row), row_of(job.factors, row)
    query, key = inputs + key_head * job.key_size, inputs + (job.keys + key_head) * job.key_size
    value = inputs + 2 * job.keys * job.key_size + head * job.value_size
    result = row_of(job.result, row) + head * job.value_size
    strength, decay, overlap = factors[head], factors[job.values + head], factors[2 * job.values + key_head]
    # A prefill's rows are too far apart for the processor to foresee.
    for start in loop(0, job.key_size, LANES):
        prefetch(query + job.qkv.stride + start)
        prefetch(key + job.qkv.stride + start)
    for width in cases(count, {1, STRIP}):
        recalled, output = ([Variable(splat(0.0)) for _ in range(width)] for _ in range(2))
        for n in range(width):
            prefetch(value + job.qkv.stride + (panel + n) * LANES)
        for i in loop(0, job.key_size):
            for n in range(width):
                state = load(before + n * length + i * LANES)
                recalled[n].set(fma(state, key[i], recalled[n]))
                output[n].set(fma(state, query[i], output[n]))
        changes = []
        for n in range(width):
            start = (panel + n) * LANES
            chunk = Chunk(start, lane_numbers() < job.value_size - start)
            changes.append(fma(recalled[n], 0.0 - decay, chunk.load(value)) * strength)
            chunk.store(result, fma(changes[n], overlap, output[n] * decay))
        for i in loop(0, job.key_size):
            states, k = [load(before + n * length + i * LANES) for n in range(width)], key[i]
            for n in range(width):
                prefetch(soon + n * length + i * LANES)
                store(after + n * length + i * LANES, fma(changes[n], k, states[n] * decay))


@compiled
def _scan_pass(job: DeltaJob, head: int, first: int, end: int, next_first: int) -> None:
    panels, length = -(-job.value_size // LANES), job.key_size * LANES
    panel = 0
    while panel < panels:
        count = STRIP if panel + STRIP <= panels else 1
        offset = (head * panels + panel) * length
        before = row_of(job.states, job.sources[first]) + offset
        upcoming = before + count * length
        if panel + count == panels and next_first >= 0:
            upcoming = row_of(job.states, job.sources[next_first]) + head * panels * length
        for row in range(first, end):
            after = row_of(job.states, job.targets[row]) + offset
            _advance(job, row, head, panel, count, before, after, upcoming if row == end - 1 else after)
            before = after
        panel += count


@operation
def _scan(args: Longs, task: int, thread: int) -> None:
    job = read(DeltaJob, args)
    head, number = divmod(task, job.shares)
    real = job.pass_starts[job.rows]
    while number < job.rows and job.pass_starts[number] < real:
        following = job.pass_starts[min(number + job.shares, job.rows)]
        first, end = job.pass_starts[number], job.pass_starts[number + 1]
        _scan_pass(job, head, first, end, following if following < real else -1)
        number += job.shares


@emitted()
def _finish_row(job: DeltaJob, row: Value) -> None:
    result, z, size = row_of(job.result, row), row_of(job.z, row), job.value_size
    for start in loop(0, job.values * size, size):
        normalize_row(result + start, result + start, size, job.norm_scale, job.norm_epsilon, Value(F32(0)))
    for chunk in chunks(job.values * size):
        gate = chunk.load(z)
        chunk.store(result, chunk.load(result) * gate * sigmoid(gate))


@operation
def _finish(args: Longs, task: int, thread: int) -> None:
    job = read(DeltaJob, args)
    first, end = share(job.rows, job.shares, task)
    for row in range(first, end):
        if row < job.pass_starts[job.rows]:
            _finish_row(job, row)
        else:
            clear_row(row_of(job.result, row), job.values * job.value_size)


def delta_rule(
    recorder: Recorder, qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
) -> Tensor:
    heads, (rows, width) = rule.heads, z.shape
    result, factors = recorder.empty(rows, width), recorder.empty(rows, 2 * heads.values + heads.keys)
    weights = rule.rate, rule.rate_bias, rule.norm_scale, rule.norm_epsilon, heads.key_size**-0.5
    lists = batch.pass_starts, batch.state_sources, batch.state_targets
    shape = heads.keys, heads.key_size, heads.values, heads.value_size, rows, recorder.row_tasks(rows, width)
    job = DeltaJob(result, qkv, z, ba, factors, *weights, states, *lists, *shape)
    by_head = job._replace(shares=min(rows, -(-4 * recorder.threads // heads.values)))
    recorder.run(_prepare, job.shares, job)
    recorder.run(_scan, heads.values * by_head.shares, by_head)
    recorder.run(_finish, job.shares, job)
    return result

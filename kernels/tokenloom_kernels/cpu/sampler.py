"""Draws as `reference_sampler.py` does, a row a task."""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from torch import Tensor

from ..layout import MAX_TOP_LOGPROBS, NO_TOKEN, SAMPLE_RESULT, SAMPLE_SETTINGS, split_mix
from .emit import F32, I8, I32, Value
from .native import Ints, Longs, Matrix, compiled, emitted, operation, read, row_of
from .scores import adjust, exponentiate, first_equal, highest
from .selection import BUCKETS, keep_best, list_best
from .tape import Recorder
from .unit import LANES

_split_mix: Any = compiled(split_mix)

RESULT_WORDS = SAMPLE_RESULT.itemsize // 4
TOKEN, LOGPROB, TOP_IDS, TOP_LOGPROBS = (
    SAMPLE_RESULT.fields[name][1] // 4  # type: ignore[index]
    for name in ("token", "logprob", "top_ids", "top_logprobs")
)
# The race's times lie within a factor of 2e11, so a smaller weight than this can't win.
LEAST_WEIGHT = 1e-12


class Sampling(NamedTuple):
    logits: Matrix
    # Five rows for each thread: see `Room`.
    scratch: Matrix
    settings: Ints
    lists: Ints
    results: Ints
    width: int


class Room(NamedTuple):
    scores: Any
    weights: Any
    ids: Any
    spare_ids: Any
    masses: Any


def _pointer_cast(kind: Any, element: Any) -> Any:
    return emitted(types.CPointer(kind))(lambda pointer: pointer.to(element))


_ints, _floats = _pointer_cast(types.int32, I32), _pointer_cast(types.float32, F32)
_doubles = _pointer_cast(types.float64, ir.DoubleType())


@emitted(from_dtype(SAMPLE_SETTINGS))
def _settings_of(records: Value, row: Value) -> Any:
    return records.to(ir.ArrayType(I8, SAMPLE_SETTINGS.itemsize)) + row


@emitted(types.CPointer(types.float32))
def _all_ones() -> Value:
    return Value(F32.as_pointer()(None))


@compiled
def _draw(room: Room, settings: Any, best: float) -> int:
    scores, weights, ids, count = room.scores, room.weights, room.ids, settings.token_count
    total: float = np.float64(exponentiate(weights, scores, count, best, settings.temperature))
    top_k, top_p = 0 < settings.top_k < count, settings.top_p < 1
    # Dropping hopeless ids saves most of the work. All under the last bound together fit in top_p's tail.
    least = LEAST_WEIGHT
    if not top_k:
        least = max(least, settings.min_p, (1 - settings.top_p) * total / (2 * count))
    left = 0
    for token in range(count):
        ids[left] = token
        left += weights[token] >= least
        spare = room.spare_ids, room.masses
    if top_k:
        left = keep_best(ids, left, scores, _all_ones(), np.float64(settings.top_k), spare)
        total = 0.0
        for n in range(left):
            total += weights[ids[n]]
    if top_p:
        left = keep_best(ids, left, scores, weights, settings.top_p * total, spare)
    winner, lead = NO_TOKEN, 0.0
    for n in range(left):
        weight = weights[ids[n]]
        bits = _split_mix(settings.key, np.uint64(ids[n])) >> np.uint64(32)
        uniform = min((np.int64(bits) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # The time is at least `uniform`, so few ids need the logarithm.
        if weight > lead * uniform and weight >= settings.min_p:
            pace = weight / -math.log1p(-uniform)
            if pace > lead:
                winner, lead = ids[n], pace
    return winner


@operation
def _sample(args: Longs, row: int, thread: int) -> None:
    job = read(Sampling, args)
    logits, settings = row_of(job.logits, row), _settings_of(job.settings, row)
    result, stride = job.results + row * RESULT_WORDS, job.scratch.stride
    own = row_of(job.scratch, thread * 5)
    room = Room(
        own, own + stride, _ints(own + 2 * stride), _ints(own + 3 * stride), _doubles(own + 4 * stride)
    )
    result[TOKEN] = NO_TOKEN
    count, top = settings.token_count, highest(logits, job.width)
    if not math.isfinite(top) or not 0 < count <= job.width:
        return
    adjust(room.scores, logits, settings, job.lists, room.ids)
    best = highest(room.scores, count)
    if best == -math.inf:
        return
    token = _draw(room, settings, best) if settings.temperature else first_equal(room.scores, count, best)
    result[TOKEN] = token
    if settings.logprob_count and token != NO_TOKEN:
        log_total = math.log(np.float64(exponentiate(room.weights, logits, job.width, top, 1.0)))
        listed = min(settings.logprob_count - 1, count, MAX_TOP_LOGPROBS)
        list_best(result + TOP_IDS, listed, logits, count)
        _floats(result)[LOGPROB] = np.float64(logits[token]) - top - log_total
        for n in range(listed):
            _floats(result)[TOP_LOGPROBS + n] = np.float64(logits[result[TOP_IDS + n]]) - top - log_total


def sample(recorder: Recorder, logits: Tensor, settings: Tensor, lists: Tensor, results: Tensor) -> None:
    rows, width = logits.shape
    scratch = recorder.empty(recorder.threads * 5, max(width + -width % LANES, 2 * BUCKETS))
    recorder.run(_sample, rows, Sampling(logits, scratch, settings, lists, results, width))

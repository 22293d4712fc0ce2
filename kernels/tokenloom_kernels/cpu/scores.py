"""The sampler's passes over a whole row, and the adjustments that turn logits into scores."""

import math
from typing import Any

from numba import types

from ..reference_sampler import SCORE_LIMIT
from .emit import F32, I32, Value, Variable, select
from .native import Floats, Ints, compiled, emitted
from .rowwise import copy_row
from .vectors import chunks, exp, lane_numbers, larger, reduce, smaller, splat


@emitted(types.float32)
def highest(scores: Value, count: Value) -> Value:
    """NaN counts as +inf."""
    highs = Variable(splat(-math.inf))
    for chunk in chunks(count):
        score = chunk.only(chunk.load(scores), -math.inf)
        highs.set(larger(highs, select(score < math.inf, score, math.inf)))
    return reduce(highs, larger)


@emitted(types.int32)
def first_equal(scores: Value, count: Value, target: Value) -> Value:
    firsts = Variable(splat(count - 1, I32))
    for chunk in chunks(count):
        found = select(chunk.load(scores).equals(target), lane_numbers() + chunk.start, count)
        firsts.set(smaller(firsts, found))
    return reduce(firsts, smaller)


@emitted(types.float32)
def exponentiate(weights: Value, scores: Value, count: Value, best: Value, temperature: Value) -> Value:
    """Writes exp((score - best) / temperature), and returns the sum."""
    total, lost = Variable(splat(0.0)), Variable(splat(0.0))
    for chunk in chunks(count):
        weight = chunk.only(exp((chunk.load(scores) - best) / temperature), 0.0)
        chunk.store(weights, weight)
        # Kahan's sum: a long tail of small weights would otherwise vanish beside the best one.
        addend = weight + lost
        rounded = total + addend
        lost.set(addend - (rounded - total))
        total.set(rounded)
    return reduce(total)


@emitted()
def _clamp_all(scores: Value, count: Value) -> None:
    for chunk in chunks(count):
        chunk.store(scores, _clamp(chunk.load(scores)))


@emitted(types.float32)
def _clamp(score: Value) -> Value:
    """Leaves a ban as it is."""
    return select(score > -math.inf, _limit(score), -math.inf)


@emitted(types.float32)
def _limit(score: Value) -> Value:
    return larger(smaller(score, SCORE_LIMIT), -SCORE_LIMIT)


@emitted(types.float32)
def _as_float(bits: Value) -> Value:
    return bits.cast("trunc", I32).cast("bitcast", F32)


@emitted()
def _ban_others(scores: Value, count: Value, allowed: Value) -> None:
    for chunk in chunks(count):
        bits = splat(allowed[chunk.start // 32] >> chunk.start % 32, I32) >> lane_numbers()
        chunk.store(scores, select((bits & 1) > 0, chunk.load(scores), -math.inf))


@compiled
def adjust(scores: Floats, logits: Floats, settings: Any, lists: Ints, counts: Ints) -> None:
    """As `reference_sampler.adjusted_scores`. `counts` is room for a number for each id."""
    count = settings.token_count
    copy_row(scores, logits, count)
    biases = lists + settings.bias_start
    for n in range(settings.bias_count):
        if 0 <= biases[2 * n] < count:
            scores[biases[2 * n]] += _as_float(biases[2 * n + 1])
    if settings.allowed_count:
        _ban_others(scores, count, lists + settings.allowed_start)
    history = lists + settings.history_start
    for n in range(settings.history_count):
        if 0 <= history[n] < count:
            counts[history[n]] = 0
    for n in range(settings.prompt_count, settings.history_count):
        if 0 <= history[n] < count:
            counts[history[n]] += 1
    for n in range(settings.history_count):
        token = history[n]
        if 0 <= token < count and counts[token] >= 0 and scores[token] > -math.inf:
            score, penalty = scores[token], settings.repetition_penalty
            score = _limit(score / penalty if score > 0 else score * penalty)
            if counts[token]:
                score -= settings.frequency_penalty * types.float32(counts[token]) + settings.presence_penalty
            scores[token] = _limit(score)
            counts[token] = -1
    _clamp_all(scores, count)

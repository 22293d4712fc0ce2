"""Finds the best ids without sorting them all. Of equal scores, the lower id is the better."""

from numba import types

from .emit import I32, Value, select
from .native import Floats, Ints, compiled, emitted, present

DIGIT_BITS = 11
BUCKETS = 1 << DIGIT_BITS


@emitted(types.int64)
def _digit(score: Value, shift: Value) -> Value:
    """Some bits of a number that falls as the score rises. Adding 0 makes -0 and 0 one score."""
    bits = (score + 0.0).cast("bitcast", I32)
    return (select(bits < 0, bits, 0x7FFFFFFF - bits) >> shift & (BUCKETS - 1)).cast("zext", shift.type)


@compiled
def keep_best(
    ids: Ints, count: int, scores: Floats, weights: Floats, goal: float, room: tuple[Ints, Floats]
) -> int:
    """Moves to the front of `ids` the fewest best ones whose weights reach `goal`, and counts them.

    It is a radix select. Equal scores must come in order of id, and stay so. Null weights are all 1.
    `room` has space for `count` ids, and for BUCKETS doubles.
    """
    undecided, masses = room
    source, kept = ids, 0
    for shift in (32 - DIGIT_BITS, 32 - 2 * DIGIT_BITS, 0):
        for bucket in range(BUCKETS):
            masses[bucket] = 0.0
        last = 0
        for n in range(count):
            digit = _digit(scores[source[n]], shift)
            masses[digit] += weights[source[n]] if present(weights) else 1.0
            last = max(last, digit)
        edge = 0
        while edge < last and (masses[edge] < goal or masses[edge] == 0):
            goal -= masses[edge]
            edge += 1
        tied = 0
        for n in range(count):
            token = source[n]
            digit = _digit(scores[token], shift)
            if digit < edge:
                ids[kept] = token
                kept += 1
            elif digit == edge:
                undecided[tied] = token
                tied += 1
        source, count = undecided, tied
    for n in range(count):
        ids[kept] = source[n]
        kept += 1
        goal -= weights[source[n]] if present(weights) else 1.0
        if goal <= 0:
            break
    return kept


@compiled
def list_best(best: Ints, top: int, scores: Floats, count: int) -> None:
    """Writes the ids of the `top` best of `count` scores, best first. For short lists."""
    for token in range(count if top else 0):
        score, place = scores[token], min(token, top)
        while place > 0 and scores[best[place - 1]] < score:
            if place < top:
                best[place] = best[place - 1]
            place -= 1
        if place < top:
            best[place] = token

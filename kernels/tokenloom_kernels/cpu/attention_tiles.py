"""Attention's inner loops: a few queries against one span of one head's slots.

A query's running softmax is a *partial*: LANES sums of weights, the highest score so far (alone in its
vector), and the weighted sum of values. A slot with no weight leaves every bit of it as it was.
"""

import math
from typing import Any, NamedTuple

from numba import types

from ..interface import WeightFormat
from ..layout import PAGE_SIZE
from .emit import I8, I16, I64, Value, Variable, cases, loop, select, unit, when
from .float_tiles import Lookahead, Sums, float_tile
from .native import emitted, present, row_of
from .unit import LANES
from .vectors import (
    CACHE_LINE,
    chunks,
    exp,
    fma,
    lane_numbers,
    larger,
    load,
    prefetch,
    reduce,
    shuffle,
    smaller,
    splat,
    store,
)

# Spans start at multiples of SPAN, and span n adds to the partial of strand n % STRANDS. Threads may take
# a strand each, and the result is the same as if one took all.
SPAN = 128
STRANDS = 4
WEIGHTS, HIGHEST, VALUES = 0, LANES, 2 * LANES
NO_SCORE = -3e38


class KvHead(NamedTuple):
    """One key head's part of the cache, as one pass sees it."""

    keys: Any
    # In halves: from a page to the next, and from its keys to its values.
    page_stride: Any
    values_offset: Any
    size: Any
    pages: Any
    last_page: Any


class Span(NamedTuple):
    """The slots from `first` to `end` of the span that begins at `start`."""

    start: Any
    first: Any
    end: Any
    # Where the span that this thread takes next begins.
    following: Any


def _keys(head: KvHead, page: Value) -> Any:
    return head.keys + head.page_stride * head.pages[smaller(page, head.last_page)]


def _pages(span: Span) -> tuple[Value, Value]:
    return span.first // PAGE_SIZE, (span.end + (PAGE_SIZE - 1)) // PAGE_SIZE


@emitted()
def prefetch_keys(head: KvHead, span: Span) -> None:
    for page in loop(*_pages(span)):
        keys = _keys(head, page)
        for offset in loop(0, head.size * PAGE_SIZE, CACHE_LINE // 2):
            prefetch(keys + offset)


@emitted()
def score(scores: Value, queries: Any, count: Value, head: KvHead, span: Span) -> None:
    """Fills whole pages of `scores`, which is [count][SPAN], and meanwhile fetches those pages' values."""
    tiling, (first, end) = unit().float_tiling, _pages(span)
    ahead = Lookahead(head.values_offset * 2, Value(I64(CACHE_LINE)))
    for height in cases(count, range(1, tiling.rows + 1)):
        rows = [row_of(queries, n) for n in range(height)]
        for page in loop(first, end, tiling.width(height)):
            pages = [smaller(page + n, end - 1) for n in range(tiling.width(height))]
            keys = [_keys(head, n).to(I8) for n in pages]
            sums = float_tile(rows, keys, WeightFormat.F16, head.size, ahead)
            for n, row in enumerate(sums):
                for total, each in zip(row, pages, strict=True):
                    store(scores + (n * SPAN + each * PAGE_SIZE - span.start), total)


@emitted()
def weigh(scores: Value, partial: Value, size: Value, span: Span, first_seen: Value, own: Value) -> None:
    """Turns one query's scores into weights, and rescales its partial to match."""
    first, end = (page * PAGE_SIZE - span.start for page in _pages(span))
    before = partial[HIGHEST]
    highs = Variable(splat(before))
    for offset in loop(first, end, LANES):
        slots = lane_numbers() + (span.start + offset)
        seen = select((slots >= first_seen) & (slots < own + 1), load(scores + offset), -math.inf)
        store(scores + offset, seen)
        highs.set(larger(highs, seen))
    highest = reduce(highs, larger)
    total = Variable(load(partial + WEIGHTS))
    with when((highest > before) & (before > NO_SCORE)):
        shrink = exp(splat(before - highest))
        total.set(total * shrink)
        for column in loop(VALUES, VALUES + size, LANES):
            store(partial + column, load(partial + column) * shrink)
    for offset in loop(first, end, LANES):
        weights = exp(load(scores + offset) - highest)
        store(scores + offset, weights)
        total.set(total + weights)
    store(partial + WEIGHTS, total)
    partial[HIGHEST] = highest


@emitted()
def add_values(partials: Any, weights: Value, count: Value, head: KvHead, span: Span) -> None:
    """Reads no slot outside the span's range, and meanwhile fetches the keys of the following span.

    If the size isn't whole vectors, the last reads past its slot into lanes that nothing uses.
    """
    tiling, last_column = unit().float_tiling, (head.size - 1) // LANES * LANES
    for height in cases(count, range(1, tiling.rows + 1)):
        width = tiling.width(height)
        for column in loop(0, head.size, width * LANES):
            columns = [smaller(column + n * LANES, last_column) for n in range(width)]
            places = [[row_of(partials, n) + (VALUES + each) for each in columns] for n in range(height)]
            sums = Sums([[load(place) for place in row] for row in places])
            for page in loop(*_pages(span)):
                values = _keys(head, page) + head.values_offset
                coming = _keys(head, page + (span.following - span.start) // PAGE_SIZE)
                base = page * PAGE_SIZE
                for slot in loop(larger(span.first - base, 0), smaller(span.end - base, PAGE_SIZE)):
                    for each in columns[::2]:
                        prefetch(coming + (slot * head.size + each))
                    factors = [weights + (base - span.start + slot) + n * SPAN for n in range(height)]
                    vectors = [values + slot * head.size + each for each in columns]
                    sums.add(factors, vectors, WeightFormat.F16)
            for row, totals in zip(places, sums.totals(), strict=True):
                for place, total in zip(row, totals, strict=True):
                    store(place, total)


@emitted(types.CPointer(types.int16))
def latent_values(room: Value, head: KvHead, latent: Value, span: Span) -> Value:
    """Turns the last `latent` elements of the span's keys into pages of values, and returns where they are.

    A slot takes whole vectors. If the keys have fewer elements, the last is repeated.
    """
    pages, size = room.to(I16), (latent + (LANES - 1)) // LANES * LANES
    for page in loop(*_pages(span)):
        keys = _keys(head, page) + (head.size - latent) * PAGE_SIZE
        target = pages + (page * PAGE_SIZE - span.start) * size
        for column in loop(0, latent, LANES):
            lines = [load(keys + smaller(column + n, latent - 1) * PAGE_SIZE) for n in range(LANES)]
            for slot, line in enumerate(transposed(lines)):
                store(target + (size * slot + column), line)
    return pages


def transposed(lines: list[Value]) -> list[Value]:
    """Four riffles of sixteen lines turn them into columns."""
    half = LANES // 2
    riffles = [[start + n // 2 + n % 2 * LANES for n in range(LANES)] for start in (0, half)]
    for _ in range(4):
        lines = [shuffle(lines[n], riffle, lines[n + half]) for n in range(half) for riffle in riffles]
    return lines


@emitted()
def clear(partial: Value, size: Value) -> None:
    for column in loop(0, VALUES + size, LANES):
        store(partial + column, splat(0.0))
    partial[HIGHEST] = NO_SCORE


@emitted()
def merge(result: Value, partials: Any, size: Value, sinks: Value, head: Value) -> None:
    """Joins one query's strands. A query that saw nothing gets zeros."""
    strands = [row_of(partials, n) for n in range(STRANDS)]
    highs = splat(NO_SCORE)
    for n, strand in enumerate(strands):
        highs = select(lane_numbers().equals(n), splat(strand[HIGHEST]), highs)
    highest = reduce(highs, larger)
    shrinks = exp(highs - highest)
    factors = [shuffle(shrinks, [n] * LANES) for n in range(STRANDS)]

    def joined(column: Any) -> Value:
        total = splat(0.0)
        for strand, factor in zip(strands, factors, strict=True):
            total = fma(load(strand + column), factor, total)
        return total

    weight = Variable(splat(reduce(joined(WEIGHTS))))
    with when(present(sinks)):
        weight.set(weight + exp(smaller(splat(sinks[head] - highest), 80.0)))
    # The highest score has a weight of 1, so only an empty sum is smaller.
    inverse = 1.0 / larger(weight, 1.0)
    for chunk in chunks(size):
        chunk.store(result, joined(VALUES + chunk.start) * inverse)


@emitted()
def scale_row(target: Value, source: Value, size: Value, scale: Value) -> None:
    for chunk in chunks(size):
        chunk.store(target, chunk.load(source) * scale)

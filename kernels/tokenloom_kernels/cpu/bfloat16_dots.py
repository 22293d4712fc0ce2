"""Dot products of pairs of bfloat16, for --fast-products. A pair is held as the 32 bits of a float."""

from .emit import F32, I32, Value, call, convert, select, unit
from .unit import Unit
from .vectors import fma, magnitude


def has_bfloat16_dots(unit: Unit) -> bool:
    return unit.has("avx512bf16")


def add_bfloat16_pairs(weights: Value, pair: Value, sums: Value) -> Value:
    """Takes the place of `fma`. Without the instruction it is written out, so that tests run anywhere."""
    weights, inputs = (Value(convert(each, sums.type)).cast("bitcast", I32) for each in (weights, pair))
    if has_bfloat16_dots(unit()):
        return call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, weights, inputs)
    for shift in (16, 0):
        a, b = ((each >> shift << 16).cast("bitcast", F32) for each in (weights, inputs))
        sums = fma(a, b, sums)
    return sums


def to_bfloat16(x: Value) -> Value:
    """The bits of the nearest, or of the even one of two, in each word's lower half. NaN stays NaN."""
    bits = x.cast("bitcast", I32)
    rounded = bits + (bits >> 16 & 1) + 0x7FFF >> 16
    return select(magnitude(x).cast("bitcast", I32) > 0x7F800000, bits >> 16 | 0x40, rounded)

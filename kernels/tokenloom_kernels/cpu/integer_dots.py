"""Dot products of small integers within each 32-bit lane. They are exact, so all units agree."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from llvmlite import ir

from .emit import I8, I16, I32, Value, builder, call, select, unit
from .unit import LANES, Unit
from .vectors import join, shuffle, splat, split


def reinterpret(vector: Value, element: Any) -> Value:
    count = vector.type.count * vector.type.element.width // element.width
    return Value(builder().bitcast(vector.ir, ir.VectorType(element, count)))


def _instruction(name: str, element: Any, *vectors: Value) -> Value:
    """Applies one of the unit's instructions to each register's worth of logical vectors."""
    returns = ir.VectorType(element, unit().bits // element.width)
    return join([call(name, returns, *registers) for registers in zip(*map(split, vectors), strict=True)])


def _portable_dot(a: Value, b: Value) -> Value:
    products, group = a.cast("sext", I32) * b.cast("sext", I32), a.type.count // LANES
    return reduce(Value.__add__, (shuffle(products, range(n, a.type.count, group)) for n in range(group)))


def has_vnni(unit: Unit) -> bool:
    return unit.has("avx512vnni" if unit.bits == 512 else "avxvnni")


def _multiply_pairs(a: Value, b: Value) -> Value:
    name = "llvm.x86.avx512.pmaddw.d.512" if unit().bits == 512 else "llvm.x86.avx2.pmadd.wd"
    return _instruction(name, I32, a, b)


def add_pairs(sums: Value, weights: Value, pair: Value) -> Value:
    """Adds each lane's two int16 weights, by the two in the 32 bits of `pair`."""
    inputs = reinterpret(splat(pair, I32), I16)
    if has_vnni(unit()):
        # The saturating form, though no sum comes near that: LLVM splits the plain one in two on Intel's.
        return _instruction(f"llvm.x86.avx512.vpdpwssds.{unit().bits}", I32, sums, weights, inputs)
    return sums + (_multiply_pairs if unit().has("avx2") else _portable_dot)(weights, inputs)


def add_quads(sums: Value, weights: Sequence[Value], quads: Sequence[Value], largest: int) -> Value:
    """Adds each lane's four weights, by the four int8 in a quad, for each of a few vectors of weights.

    Weights go from 0 to `largest`. If that is over 127 and the unit lacks VNNI, they are int8 instead.
    """
    halves = []
    for vector, quad in zip(weights, quads, strict=True):
        inputs = reinterpret(splat(quad, I32), I8)
        if has_vnni(unit()):
            name = f"llvm.x86.avx512.vpdpbusd.{unit().bits}"
            sums = _instruction(name, I32, sums, reinterpret(vector, I32), reinterpret(inputs, I32))
        elif unit().has("dotprod"):
            sums = _instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, sums, vector, inputs)
        elif unit().has("avx2"):
            if largest > 127:
                vector, inputs = (select(vector < 0, 0 - each, each) for each in (vector, inputs))
            name = "llvm.x86.avx512.pmaddubs.w.512" if unit().bits == 512 else "llvm.x86.avx2.pmadd.ub.sw"
            halves.append(_instruction(name, I16, vector, inputs))
        else:
            sums = sums + _portable_dot(vector, inputs)
    if halves and in_halves(largest):
        return reinterpret(sum(halves, reinterpret(sums, I16)), I32)
    # As many at a time as can't overflow.
    step = 2 if largest < 64 else 1
    for first in range(0, len(halves), step):
        sums = sums + total_of_halves(reduce(Value.__add__, halves[first : first + step]))
    return sums


def in_halves(largest: int) -> bool:
    """Whether `add_quads` leaves a lane as two int16 sums. 32 inputs just fit them: 16 * 15 * 127."""
    return unit().has("avx2") and not has_vnni(unit()) and largest < 16


def total_of_halves(sums: Value) -> Value:
    return _multiply_pairs(reinterpret(sums, I16), reinterpret(splat(0x0001_0001, I32), I16))


def look_up(table: Sequence[int], codes: Value) -> Value:
    """Each byte's entry in a table of sixteen bytes."""
    count = codes.type.count
    if not unit().has("avx2", "neon"):
        result = codes
        for code, entry in enumerate(table):
            result = select(codes.equals(code), Value(codes.type([entry] * count)), result)
        return result
    size = min(count, unit().bits // 8)
    names = {16: "aarch64.neon.tbl1.v16i8", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}
    entries = Value(ir.VectorType(I8, size)(list(table) * (size // 16)))
    parts = (shuffle(codes, range(start, start + size)) for start in range(0, count, size))
    return join([call(f"llvm.{names[size]}", entries.type, entries, part) for part in parts])

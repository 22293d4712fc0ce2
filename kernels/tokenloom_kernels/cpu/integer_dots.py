"""Dot products of small integers within each 32-bit lane. They are exact, so all units agree."""

from functools import reduce
from typing import Any

from llvmlite import ir

from .emit import I8, I16, I32, Value, builder, call, unit
from .unit import LANES
from .vectors import join, shuffle, splat, split


def _as(vector: Value, element: Any) -> Value:
    count = vector.type.count * vector.type.element.width // element.width
    return Value(builder().bitcast(vector.ir, ir.VectorType(element, count)))


def _instruction(name: str, element: Any, *vectors: Value) -> Value:
    """Applies one of the unit's instructions to each register's worth of logical vectors."""
    returns = ir.VectorType(element, unit().bits // element.width)
    return join([call(name, returns, *registers) for registers in zip(*map(split, vectors), strict=True)])


def _portable_dot(a: Value, b: Value) -> Value:
    products, group = a.cast("sext", I32) * b.cast("sext", I32), a.type.count // LANES
    return reduce(Value.__add__, (shuffle(products, range(n, a.type.count, group)) for n in range(group)))


def dot_pairs(weights: Value, pair: Value) -> Value:
    """Each lane's two int16 weights, by the two in the 32 bits of `pair`. With VNNI, LLVM fuses the sum."""
    inputs = _as(splat(pair, I32), I16)
    if not unit().has("avx2"):
        return _portable_dot(weights, inputs)
    name = "llvm.x86.avx512.pmaddw.d.512" if unit().bits == 512 else "llvm.x86.avx2.pmadd.wd"
    return _instruction(name, I32, weights, inputs)


def _has_vnni() -> bool:
    return unit().has("avx512vnni" if unit().bits == 512 else "avxvnni")


def add_quads(sums: Value, weights: Value, quad: Value) -> Value:
    """Adds each lane's four weights of 0 to 15, by the four int8 in `quad`. `total_of_quads` ends the sum.

    Without a dot product instruction a lane is two int16 sums, and a block just fits: 16 * 15 * 127.
    """
    inputs = _as(splat(quad, I32), I8)
    if _has_vnni():
        name = f"llvm.x86.avx512.vpdpbusd.{unit().bits}"
        return _instruction(name, I32, sums, _as(weights, I32), _as(inputs, I32))
    if unit().has("dotprod"):
        return _instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, sums, weights, inputs)
    if unit().has("avx2"):
        name = "llvm.x86.avx512.pmaddubs.w.512" if unit().bits == 512 else "llvm.x86.avx2.pmadd.ub.sw"
        return _as(_as(sums, I16) + _instruction(name, I16, weights, inputs), I32)
    return sums + _portable_dot(weights, inputs)


def total_of_quads(sums: Value) -> Value:
    if unit().has("avx2") and not _has_vnni():
        return dot_pairs(_as(sums, I16), Value(I32(0x0001_0001)))
    return sums

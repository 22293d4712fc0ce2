"""Loads, stores and arithmetic on logical vectors, for emitted code. A half is held as its 16 bits."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from .emit import F32, I8, I16, I32, VOID, Operand, Value, builder, call, convert, loop, select, unit, when
from .unit import LANES

CACHE_LINE = 64
LARGEST_HALF = 65504.0
# Adding this to a small float rounds it to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23


def splat(value: Operand, element: Any = F32) -> Value:
    return Value(convert(value, ir.VectorType(element, LANES)))


def lane_numbers() -> Value:
    return Value(ir.VectorType(I32, LANES)(list(range(LANES))))


def shuffle(first: Value, lanes: Iterable[int], second: Value | None = None) -> Value:
    order = list(lanes)
    other = first if second is None else second
    return Value(builder().shuffle_vector(first.ir, other.ir, ir.VectorType(I32, len(order))(order)))


def split(vector: Value) -> list[Value]:
    """The registers that a logical vector of 32-bit lanes, or as many bits, takes."""
    count = vector.type.count * unit().bits // (LANES * 32)
    return [shuffle(vector, range(start, start + count)) for start in range(0, vector.type.count, count)]


def join(parts: Sequence[Value]) -> Value:
    while len(parts) > 1:
        parts = [shuffle(a, range(2 * a.type.count), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def in_order(register: Value) -> Value:
    """Has LLVM finish this value before any later load, which would need a register that a tile lacks."""
    if not unit().has("sse2", "neon"):
        return register
    kind = "w" if unit().has("neon") else "v" if unit().bits == 512 else "x"
    signature = ir.FunctionType(register.type, [register.type])
    return Value(builder().asm(signature, "", f"={kind},0,~{{memory}}", [register.ir], side_effect=True))


def load(pointer: Value, count: int = LANES) -> Value:
    return Value(builder().load(pointer.to(ir.VectorType(pointer.type.pointee, count)).ir, align=1))


def store(pointer: Value, vector: Value) -> None:
    builder().store(vector.ir, pointer.to(vector.type).ir, align=1)


def prefetch(pointer: Value) -> None:
    for_reading, keep_close, as_data = (Value(I32(flag)) for flag in (0, 3, 1))
    call("llvm.prefetch.p0", VOID, pointer.to(I8), for_reading, keep_close, as_data)


def larger(a: Value, b: Operand) -> Value:
    """`a` if either is NaN. So is `smaller`."""
    return select(a < b, Value(convert(b, a.type)), a)


def smaller(a: Value, b: Operand) -> Value:
    return select(a > b, Value(convert(b, a.type)), a)


def magnitude(x: Value) -> Value:
    return (x.cast("bitcast", I32) & 0x7FFFFFFF).cast("bitcast", F32)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c for a vector `a`, rounded once where the processor can."""
    if not unit().has("fma", "neon"):
        return a * b + c
    return call(f"llvm.fma.v{a.type.count}f32", a.type, a, *(Value(convert(x, a.type)) for x in (b, c)))


def reduce(vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Folds the lanes in halves: one order on every unit."""
    while (half := vector.type.count // 2) > 0:
        vector = combine(shuffle(vector, range(half)), shuffle(vector, range(half, 2 * half)))
    return Value(builder().extract_element(vector.ir, I32(0)))


def exp(x: Value) -> Value:
    """For x <= 80. Exactly 1 at 0, and 0 below -80, which keeps slow subnormal numbers out of products."""
    shifted = fma(x, math.log2(math.e), ROUNDER)
    power = shifted - ROUNDER
    coarse_log = 355 / 512
    rest = fma(power, coarse_log - math.log(2), fma(power, -coarse_log, x))
    series = splat(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = fma(series, rest, 1 / math.factorial(degree))
    scale = ((shifted.cast("bitcast", I32) + 127) << 23).cast("bitcast", F32)
    return select(x < -80.0, splat(0.0), series * scale)


def from_half(bits: Value) -> Value:
    if unit().has("f16c", "neon"):
        return bits.cast("bitcast", ir.HalfType()).cast("fpext", F32)
    wide = bits.cast("zext", I32)
    size = (((wide & 0x7FFF) << 13).cast("bitcast", F32) * 2.0**112).cast("bitcast", I32)
    size = select((wide & 0x7C00).equals(0x7C00), size | 0x7F800000, size)
    return (size | (wide >> 15 << 31)).cast("bitcast", F32)


def to_half(x: Value) -> Value:
    """Saturates, since an infinite value would spoil even the rows that give it no weight."""
    x = larger(smaller(x, LARGEST_HALF), -LARGEST_HALF)
    if unit().has("f16c", "neon"):
        return x.cast("fptrunc", ir.HalfType()).cast("bitcast", I16)
    # Adding a power of two 13 places up rounds away the bits that a half lacks.
    size = magnitude(x)
    above = (larger(size, 2.0**-14).cast("bitcast", I32) & 0x7F800000).cast("bitcast", F32) * 2.0**13
    bits = (((size + above) - above) * 2.0**-112).cast("bitcast", I32) >> 13
    return ((bits & 0x7FFF) | (x.cast("bitcast", I32) >> 31 << 15)).cast("trunc", I16)


@dataclass(frozen=True)
class Chunk:
    """One vector's worth of a row. The last of a row may be partial: then `mask` has its lanes."""

    start: Value
    mask: Value | None

    def load(self, row: Value) -> Value:
        """Floats, from floats or halves. Lanes past the row's end are 0."""
        if self.mask is None:
            vector = load(row + self.start)
        else:
            zeros = splat(0, row.type.pointee)
            name = f"llvm.masked.load.v{LANES}{row.type.pointee.intrinsic_name}.p0"
            address = (row + self.start).to(zeros.type)
            vector = call(name, zeros.type, address, Value(I32(1)), self.mask, zeros)
        return from_half(vector) if row.type.pointee == I16 else vector

    def store(self, row: Value, vector: Value) -> None:
        vector = to_half(vector) if row.type.pointee == I16 else vector
        if self.mask is None:
            store(row + self.start, vector)
        else:
            name = f"llvm.masked.store.v{LANES}{row.type.pointee.intrinsic_name}.p0"
            call(name, VOID, vector, (row + self.start).to(vector.type), Value(I32(1)), self.mask)

    def only(self, vector: Value, otherwise: float) -> Value:
        return vector if self.mask is None else select(self.mask, vector, otherwise)


def chunks(length: Any) -> Iterator[Chunk]:
    """Walks a row of any length. The body is compiled twice: for whole vectors, and for the rest."""
    rest = length % LANES
    for start in loop(0, length - rest, LANES):
        yield Chunk(start, None)
    with when(rest > 0):
        yield Chunk(length - rest, lane_numbers() < rest)

"""The quantized formats. A row of a matrix is a run of blocks, and GGUF's are exactly as in its files.

A block holds a small *code* for each of its inputs, and a *head*, which gives each group of those inputs a
scale and perhaps a minimum. A weight is scale * value(code) - minimum. Every kernel set works from `SCHEMES`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .interface import WeightFormat

# Every block is a multiple of this many inputs.
BLOCK_SIZE = 32


class Plane(NamedTuple):
    """Some bits of every code. `run` bytes hold as many inputs in their lowest bits, the next above those."""

    offset: int
    bits: int
    run: int

    def place(self, index: Any) -> tuple[Any, Any]:
        """The byte of the plane that holds an input's bits, and how far up in it they lie."""
        period = self.run * 8 // self.bits
        return index // period * self.run + index % self.run, index % period // self.run * self.bits

    def unpack(self, packed: Tensor) -> Tensor:
        """From the plane's bytes to one byte an input, along the last dimension."""
        if self.bits == 8:
            return packed
        runs, mask = torch.unflatten(packed, -1, (-1, self.run)), (1 << self.bits) - 1
        return torch.stack([runs >> shift & mask for shift in range(0, 8, self.bits)], -2).flatten(-3)

    def pack(self, codes: Tensor) -> Tensor:
        fields = torch.unflatten(codes, -1, (-1, 8 // self.bits, self.run)).unbind(-2)
        return sum((field << n * self.bits for n, field in enumerate(fields[1:], 1)), fields[0]).flatten(-2)


class Head(Protocol):
    """Reads the heads of many blocks at once, as tensors or as a kernel's vectors. Integers have 32 bits."""

    def byte(self, at: int) -> Any: ...
    def half(self, at: int) -> Any: ...
    def number(self, integer: Any) -> Any: ...
    def from_bits(self, integer: Any) -> Any: ...
    def times(self, at: int, multiple: Any) -> Any:
        """The half at `at`, times an integer that fits a signed byte."""


# Each group's scale, and its minimum or None.
Scales = Iterator[tuple[Any, Any]]


def one_half(head: Head) -> Scales:
    yield head.half(0), None


def power_of_two(head: Head) -> Scales:
    """Halved, since the table's values are doubled to make them integers."""
    yield head.from_bits(head.byte(0) << 23) * 0.5, None


def six_bit_pairs(head: Head) -> Scales:
    """Two halves, and eight 6-bit multiples of each. The last four borrow the top bits of the first four."""

    def multiple(group: int, which: int) -> Any:
        first = head.byte(4 + 4 * which + group % 4)
        return first & 63 if group < 4 else head.byte(8 + group) >> 4 * which & 15 | first >> 6 << 4

    for group in range(8):
        yield head.times(0, multiple(group, 0)), head.times(2, multiple(group, 1))


def signed_bytes(head: Head) -> Scales:
    """Sixteen signed multiples, then the half that they multiply."""
    for group in range(16):
        yield head.times(16, (head.byte(group) + 128 & 255) - 128), None


def signed_six_bits(head: Head) -> Scales:
    """A half, then its multiples' top two bits, then their low four. Each is stored plus 32."""
    for group in range(8):
        high = head.byte(2 + group // 4) >> group % 4 * 2 & 3
        low = head.byte(4 + group // 2) >> group % 2 * 4 & 15
        yield head.times(0, (high << 4 | low) - 32), None


def float_and_zero(head: Head) -> Scales:
    """A float32 whose lowest byte is the code that stands for 0. It holds any 16-bit scale exactly."""
    scale = head.from_bits(head.byte(1) << 8 | head.byte(2) << 16 | head.byte(3) << 24)
    yield scale, scale * head.number(head.byte(0))


def one_float(head: Head) -> Scales:
    yield head.from_bits(head.byte(0) | head.byte(1) << 8 | head.byte(2) << 16 | head.byte(3) << 24), None


class Codes(IntEnum):
    """What value a code has."""

    # The code less the scheme's `zero`.
    UNSIGNED = 0
    SIGNED = 1
    # The code's entry in the scheme's `table`.
    TABLE = 2
    # An 8-bit float, of the kind with no infinity.
    E4M3 = 3


@dataclass(frozen=True)
class Scheme:
    # Inputs in a block, and in a group.
    size: int
    group: int
    # The head's bytes in a block.
    head: range
    scales: Callable[[Head], Scales]
    # From a code's lowest bits to its highest.
    planes: tuple[Plane, ...]
    codes: Codes = Codes.UNSIGNED
    zero: int = 0
    table: tuple[int, ...] = ()

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def block_bytes(self) -> int:
        return len(self.head) + self.size * self.bits // 8

    def bytes_of(self, plane: Plane) -> slice:
        return slice(plane.offset, plane.offset + self.size * plane.bits // 8)


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _integers(bits: int, size: int) -> Scheme:
    return Scheme(size, size, range(4), float_and_zero, (Plane(4, bits, 16),))


def _floats(size: int) -> Scheme:
    return Scheme(size, size, range(4), one_float, (Plane(4, 8, 32),), Codes.E4M3)


SCHEMES = {
    WeightFormat.Q8_0: Scheme(32, 32, range(2), one_half, (Plane(2, 8, 32),), Codes.SIGNED),
    WeightFormat.Q4_0: Scheme(32, 32, range(2), one_half, (Plane(2, 4, 16),), zero=8),
    WeightFormat.Q5_0: Scheme(32, 32, range(2), one_half, (Plane(6, 4, 16), Plane(2, 1, 1)), zero=16),
    WeightFormat.Q4_K: Scheme(256, 32, range(16), six_bit_pairs, (Plane(16, 4, 32),)),
    WeightFormat.Q5_K: Scheme(256, 32, range(16), six_bit_pairs, (Plane(48, 4, 32), Plane(16, 1, 32))),
    WeightFormat.Q6_K: Scheme(
        256, 16, range(192, 210), signed_bytes, (Plane(0, 4, 64), Plane(128, 2, 32)), zero=32
    ),
    WeightFormat.IQ4_NL: Scheme(
        32, 32, range(2), one_half, (Plane(2, 4, 16),), Codes.TABLE, table=_NONLINEAR
    ),
    WeightFormat.IQ4_XS: Scheme(
        256, 32, range(8), signed_six_bits, (Plane(8, 4, 16),), Codes.TABLE, table=_NONLINEAR
    ),
    WeightFormat.MXFP4: Scheme(
        32, 32, range(1), power_of_two, (Plane(1, 4, 16),), Codes.TABLE, table=_TWICE_E2M1
    ),
    WeightFormat.INT4_32: _integers(4, 32),
    WeightFormat.INT4_64: _integers(4, 64),
    WeightFormat.INT4_128: _integers(4, 128),
    WeightFormat.INT8_32: _integers(8, 32),
    WeightFormat.INT8_128: _integers(8, 128),
    WeightFormat.FP8_32: _floats(32),
    WeightFormat.FP8_128: _floats(128),
}
BLOCK_BYTES = {format: scheme.block_bytes for format, scheme in SCHEMES.items()}


def inputs_of(blocks: Tensor, format: WeightFormat) -> int:
    return blocks.shape[1] // BLOCK_BYTES[format] * SCHEMES[format].size


class _TensorHead:
    def __init__(self, heads: Tensor) -> None:
        self._heads = heads

    def byte(self, at: int) -> Tensor:
        return self._heads[..., at].int()

    def half(self, at: int) -> Tensor:
        return self._heads[..., at : at + 2].view(torch.float16)[..., 0].float()

    def number(self, integer: Tensor) -> Tensor:
        return integer.float()

    def from_bits(self, integer: Tensor) -> Tensor:
        return integer.view(torch.float32)

    def times(self, at: int, multiple: Tensor) -> Tensor:
        return self.half(at) * multiple


def heads_of(blocks: Tensor, format: WeightFormat) -> Tensor:
    """uint8 [outputs, blocks, a head's bytes]."""
    head = SCHEMES[format].head
    return torch.unflatten(blocks, 1, (-1, BLOCK_BYTES[format]))[..., head.start : head.stop]


def scales_of(blocks: Tensor, format: WeightFormat) -> Scales:
    """Each is float32 [outputs, blocks]."""
    return SCHEMES[format].scales(_TensorHead(heads_of(blocks, format)))


def codes_of(blocks: Tensor, format: WeightFormat) -> Tensor:
    """uint8 [outputs, blocks, a block's inputs]."""
    scheme, by_block = SCHEMES[format], torch.unflatten(blocks, 1, (-1, BLOCK_BYTES[format]))
    codes, *high = (plane.unpack(by_block[..., scheme.bytes_of(plane)]) for plane in scheme.planes)
    return codes | high[0] << scheme.planes[0].bits if high else codes


def make_blocks(heads: Tensor, codes: Tensor, format: WeightFormat) -> Tensor:
    """The inverse of `heads_of` and `codes_of`."""
    scheme, shift = SCHEMES[format], 0
    blocks = torch.empty(*heads.shape[:2], scheme.block_bytes, dtype=torch.uint8)
    blocks[..., scheme.head.start : scheme.head.stop] = heads
    for plane in scheme.planes:
        blocks[..., scheme.bytes_of(plane)] = plane.pack(codes >> shift & (1 << plane.bits) - 1)
        shift += plane.bits
    return blocks.flatten(1)


def dequantize(blocks: Tensor, format: WeightFormat) -> Tensor:
    scheme, codes = SCHEMES[format], codes_of(blocks, format)
    if scheme.codes is Codes.TABLE:
        values = torch.tensor(scheme.table, dtype=torch.float32, device=blocks.device)[codes.int()]
    else:
        kinds = {Codes.UNSIGNED: torch.uint8, Codes.SIGNED: torch.int8, Codes.E4M3: torch.float8_e4m3fn}
        values = codes.view(kinds[scheme.codes]).float() - scheme.zero
    for group, (scale, minimum) in zip(
        torch.split(values, scheme.group, -1), scales_of(blocks, format), strict=True
    ):
        group.mul_(scale[..., None])
        if minimum is not None:
            group.sub_(minimum[..., None])
    return values.flatten(1)

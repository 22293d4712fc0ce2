"""How weights lie in memory: in panels of LANES outputs, each holding all its inputs in order.

A float panel is [inputs][LANES], or in bfloat16 [pairs of inputs][LANES][2].

A quantized panel is a run of blocks, each made of LANES outputs' blocks. Their parts keep their places, and
each is interleaved: the heads a byte or two at a time, and the codes in as many bytes as one lane of a dot
product takes inputs. So packing only moves bits, and takes no more room.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..blocks import BLOCK_SIZE, SCHEMES, Codes, Plane, Scheme
from ..interface import Weight, WeightFormat
from .bfloat16_dots import has_bfloat16_dots
from .emit import F32, I8, I16, I32, Value, convert
from .integer_dots import has_vnni, look_up, reinterpret
from .memory import Arena
from .unit import HOST, LANES
from .vectors import from_half, load

# Packed at a time, so that the temporary copies stay in the cache.
_CHUNK_BYTES = 1 << 19
_UNITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Layout(NamedTuple):
    """Each has products of its own, compiled when a model first needs them."""

    format: WeightFormat
    # What a product rounds its inputs to: 8 or 16 bits of integer or of bfloat16, or 32 for not at all.
    input_bits: int

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.format]

    @property
    def width(self) -> int:
        """The inputs that a lane takes at a time."""
        return 32 // self.input_bits

    @property
    def head_width(self) -> int:
        """A long head is mostly small integers, which are quickest to unpack as vectors of bytes."""
        return 2 if len(self.scheme.head) in (2, 4) else 1

    @property
    def planes(self) -> list[Plane]:
        """The scheme's, with shorter runs where that lets a tile know each shift as it is compiled."""
        low, *high = self.scheme.planes
        if self.scheme.group < BLOCK_SIZE:
            low = low._replace(run=self.scheme.group // 2)
        return [low, *(plane._replace(run=self.width) for plane in high)]

    @property
    def span(self) -> int:
        """The inputs after which every plane's pattern repeats."""
        return max(BLOCK_SIZE, *(plane.run * 8 // plane.bits for plane in self.planes))

    def __str__(self) -> str:
        return f"{self.format.name}_{self.input_bits}".lower()


# Compiled code knows a layout by its place here.
LAYOUTS = [Layout(format, bits) for format in WeightFormat for bits in (8, 16, 32)]
# llama.cpp rounds the inputs of these to 8 bits too, which costs little beside what their weights have lost.
_COARSE = {WeightFormat[name] for name in ("Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")}


def choose_layout(format: WeightFormat, fast: bool = False) -> Layout:
    """`fast` narrows the inputs only where the unit has an instruction that gains by it."""
    if format is WeightFormat.BF16 and fast and has_bfloat16_dots(HOST):
        return Layout(format, 16)
    if format not in SCHEMES or SCHEMES[format].codes is Codes.E4M3:
        return Layout(format, 32)
    narrow = fast and (has_vnni(HOST) or HOST.has("dotprod") or SCHEMES[format].bits < 8)
    return Layout(format, 8 if narrow or format in _COARSE else 16)


@dataclass(frozen=True)
class Panels(Weight):
    """The data is uint8 [panels, a panel's bytes]."""

    input_bits: int = 32


def layout_of(weight: Weight) -> Layout:
    assert isinstance(weight, Panels), "packed by another kernel set"
    return Layout(weight.format, weight.input_bits)


def pack(
    arena: Arena, rows: Tensor, layout: Layout, inputs: int, bias: Tensor | None, threads: int = 1
) -> Weight:
    """`rows` is uint8 [outputs, a row's bytes]."""
    if layout.format is WeightFormat.BF16 and inputs % 2:
        rows = functional.pad(rows, (0, 2))
    (outputs, row_bytes), padding = rows.shape, -len(rows) % LANES
    data = arena.take((outputs + padding) * row_bytes).view(-1, LANES * row_bytes)
    step = max(1, _CHUNK_BYTES // data.shape[1])
    chunks = torch.split(data, step), torch.split(rows, step * LANES)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(functools.partial(_interleave, layout), *chunks))
    bias = None if bias is None else functional.pad(bias.float(), (0, padding))
    return Panels(data, bias, layout.format, outputs, inputs, input_bits=layout.input_bits)


def _interleave(layout: Layout, panels: Tensor, rows: Tensor) -> None:
    if len(rows) % LANES:
        rows = functional.pad(rows, (0, 0, 0, -len(rows) % LANES))
    if layout.format not in SCHEMES:
        kind = torch.int16 if layout.format is WeightFormat.F16 else torch.int32
        source = rows.view(kind).view(len(panels), LANES, -1)
        panels.view(kind).view(len(panels), -1, LANES).copy_(source.transpose(1, 2))
        return
    blocks = rows.view(len(panels), LANES, -1, layout.scheme.block_bytes)
    for offset, part in _interleaved_parts(blocks, layout):
        panels.view(*part.shape[:2], -1).narrow(2, offset * LANES, part.shape[2]).copy_(part)


def _interleaved_parts(blocks: Tensor, layout: Layout) -> Iterator[tuple[int, Tensor]]:
    """The head and each plane: its offset in a block, and uint8 [panels, blocks, every lane's bytes]."""

    def interleaved(part: Tensor, size: int) -> Tensor:
        return (
            part.contiguous().view(_UNITS[size]).permute(0, 2, 3, 1).flatten(2).contiguous().view(torch.uint8)
        )

    scheme = layout.scheme
    yield (
        scheme.head.start,
        interleaved(blocks[..., scheme.head.start : scheme.head.stop], layout.head_width),
    )
    for stored, ours in zip(scheme.planes, layout.planes, strict=True):
        part = blocks[..., scheme.bytes_of(stored)]
        if stored.run < layout.width:
            part, stored = _permute_bits(part, stored, ours), ours
        part = interleaved(part, layout.width)
        if stored != ours:
            # Now that each run is LANES times as long, torch moves its bits quickly.
            part = ours._replace(run=ours.run * LANES).pack(
                stored._replace(run=stored.run * LANES).unpack(part)
            )
        yield ours.offset, part


def _permute_bits(words: Tensor, stored: Plane, ours: Plane) -> Tensor:
    """Repacks a plane of four bytes, by looking up where each byte's bits go."""
    alone = torch.eye(4, dtype=torch.uint8)[:, None] * torch.arange(256).byte()[:, None]
    tables = ours.pack(stored.unpack(alone)).view(torch.int32)
    return functools.reduce(torch.add, (tables[n][words[..., n].int()] for n in range(4))).view(torch.uint8)


class Multiple(NamedTuple):
    """A product that is left to be made. All of a block's groups have the same `factor`."""

    factor: Value
    times: Value


class PanelBlock:
    """Reads one block of a quantized panel, in emitted code. It is the scheme's `Head`, for every lane."""

    def __init__(self, panel: Value, index: Value, layout: Layout) -> None:
        self._layout, self._scheme = layout, layout.scheme
        self._start = panel + index * (LANES * self._scheme.block_bytes)
        self._head = self._start + LANES * self._scheme.head.start

    def byte(self, at: int) -> Value:
        if self._layout.head_width == 1:
            return load(self._head + at * LANES).cast("zext", I32)
        return load(self._head.to(I16) + at // 2 * LANES).cast("zext", I32) >> at % 2 * 8 & 255

    def half(self, at: int) -> Value:
        if self._layout.head_width == 1:
            return from_half((self.byte(at) | self.byte(at + 1) << 8).cast("trunc", I16))
        return from_half(load(self._head.to(I16) + at // 2 * LANES))

    def times(self, at: int, multiple: Value) -> Multiple:
        return Multiple(self.half(at), multiple.cast("trunc", I8))

    def number(self, integer: Value) -> Value:
        return integer.cast("sitofp", F32)

    def from_bits(self, integer: Value) -> Value:
        return integer.cast("bitcast", F32)

    def codes(self, start: Any, offset: Any) -> Value:
        """[LANES][width] bytes, for the inputs from `start + offset` on. `start` is whole spans."""
        result, below = None, 0
        for plane in self._layout.planes:
            byte, shift = plane.place(offset)
            address = self._start + start * (plane.bits * LANES // 8) + (plane.offset + byte) * LANES
            field = load(address, LANES * self._layout.width)
            if plane.bits < 8:
                field = _shifted(field, shift, below) & ((1 << plane.bits) - 1 << below)
            result, below = field if result is None else result | field, below + plane.bits
        assert result is not None
        return result

    def integers(self, codes: Value, plus: int = 0) -> Value:
        """The codes' values before `zero` is taken off, as bytes, each with `plus` added."""
        if self._scheme.codes is Codes.TABLE:
            return look_up([entry + plus & 255 for entry in self._scheme.table], codes)
        return codes + (plus & 255) if plus else codes

    def pairs(self, codes: Value) -> Value:
        """The same as int16."""
        return self.integers(codes).cast("zext" if self._scheme.codes is Codes.UNSIGNED else "sext", I16)

    def floats(self, codes: Value) -> Value:
        """E4M3 codes over 256: their bits, moved into a half's fields."""
        return from_half(codes.cast("sext", I16) << 7 & 0xBF80)


def _shifted(field: Value, down: Any, up: int) -> Value:
    """x86 can't shift bytes, so words are shifted. The caller masks away what comes from a neighbour."""
    words = reinterpret(field, I32)
    return reinterpret(words >> Value(convert(down, I32)) << up, I8)

"""Turns a quantized matrix of a safetensors checkpoint into blocks, with every code and scale as it is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_executor.weights.checkpoint import Part, QuantizedMatrix, TensorSpec
from tokenloom_executor.weights.quantization import join, quantize
from tokenloom_executor.weights.quantization_config import Packing, Piece
from tokenloom_executor.weights.stored import Stored
from tokenloom_kernels.blocks import BLOCK_SIZE, SCHEMES, Plane, make_blocks
from tokenloom_kernels.interface import WeightFormat

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
# Longest blocks first.
_FORMATS = {
    ("int", 4): (WeightFormat.INT4_128, WeightFormat.INT4_64, WeightFormat.INT4_32),
    ("int", 8): (WeightFormat.INT8_128, WeightFormat.INT8_32),
    ("fp8", 8): (WeightFormat.FP8_128, WeightFormat.FP8_32),
    ("mxfp4", 4): (WeightFormat.MXFP4,),
}
# Weights converted at a time. Each takes a few bytes meanwhile.
_CHUNK_ELEMENTS = 1 << 24
# These take over a dozen: a float, and a scale and a zero point of their own.
_WIDENED_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class PackedMatrix:
    """A spec, read as if the checkpoint's `tensors` held it in this packing."""

    spec: TensorSpec
    packing: Packing
    tensors: Mapping[str, Stored]

    def name_of(self, piece: Piece) -> str:
        names = [self._expand(name) for name in piece.names]
        return next((name for name in names if name in self.tensors), names[0])

    @property
    def pieces(self) -> list[Piece]:
        return [piece for piece in (self.packing.codes, self.packing.scales, self.packing.zeros) if piece]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What its tensors' shapes must be."""
        shapes = {}
        for piece in self.pieces:
            name, (rows, columns) = self.name_of(piece), self._words(piece)
            own = (columns, rows) if piece.transposed else (rows, columns)
            shape = (
                *self.spec.shape[:-2],
                *((rows, columns // piece.folded, piece.folded) if piece.folded else own),
            )
            # Writers differ in which axes of length 1 they keep.
            found = self.tensors[name].shape if name in self.tensors else shape
            shapes[name] = found if [n for n in found if n != 1] == [n for n in shape if n != 1] else shape
        if (groups := self._expand(self.packing.groups)) in self.tensors:
            shapes[groups] = self.spec.shape[-1:]
        return shapes

    def fit(self) -> int:
        """How much of the checkpoint agrees with this packing."""
        shapes, found = (
            self.shapes(),
            [(self.tensors.get(self.name_of(piece)), piece) for piece in self.pieces],
        )
        agreed = [
            (each.kind in piece.kinds, each.shape == shapes[self.name_of(piece)])
            for each, piece in found
            if each
        ]
        return sum(1 + 2 * kind + shape for kind, shape in agreed) - 4 * (len(found) - len(agreed))

    def spare_zeros(self) -> list[str]:
        """Some writers add a bias or zero points of all zeros where the model has none."""
        names = [
            name for name in map(self._expand, ("{stem}.bias", "{name}_zero_point")) if name in self.tensors
        ]
        whole = ((name, self.tensors[name]) for name in names)
        return [
            name
            for name, each in whole
            if each.size and not each.read_bytes(1, torch.arange(1), range(each.size)).any()
        ]

    def check_kinds(self) -> None:
        if self.spec.transposed and self.spec.name in self.tensors:
            raise self.tensors[self.spec.name].error(
                "is both quantized and transposed, which isn't supported"
            )
        for piece in self.pieces:
            self.tensors[self.name_of(piece)].require_kind(piece.kinds)
        if groups := self.tensors.get(self._expand(self.packing.groups)):
            groups.require_kind(("I32", "I64"))

    def read(self, part: Part) -> Tensor | QuantizedMatrix:
        """As Q8_0 or as floats, if no format's blocks fit its groups."""
        groups = self._groups()[part.columns.start : part.columns.stop]
        for format in _FORMATS[self.packing.kind, self.packing.bits]:
            size = SCHEMES[format].size
            if len(groups) % size == 0 and (groups.view(-1, size) == groups[::size, None]).all():
                data = torch.empty(
                    len(part.rows), len(groups) // size * SCHEMES[format].block_bytes, dtype=torch.uint8
                )
                step = max(1, _CHUNK_ELEMENTS // len(groups))
                for rows, target in zip(torch.split(part.rows, step), torch.split(data, step), strict=True):
                    target.copy_(self._blocks(Part(rows, part.columns), groups[::size], format))
                return QuantizedMatrix(data, format)
        chunks = torch.split(part.rows, max(1, _WIDENED_CHUNK_ELEMENTS // len(groups)))
        return join([self._widened(Part(rows, part.columns), groups) for rows in chunks])

    def _widened(self, part: Part, groups: Tensor) -> Tensor | QuantizedMatrix:
        codes = self._codes(part)
        values = codes.view(torch.float8_e4m3fn).float() if self.packing.kind == "fp8" else codes.float()
        dense = values.sub_(self._zeros(part.rows, groups)).mul_(self._scales(part.rows, groups))
        return dense if len(groups) % BLOCK_SIZE else quantize(dense, WeightFormat.Q8_0)

    def _blocks(self, part: Part, groups: Tensor, format: WeightFormat) -> Tensor:
        scales = self._scales(part.rows, groups)
        if self.packing.kind == "mxfp4":
            heads = scales.to(torch.float8_e8m0fnu)
        elif self.packing.kind == "int":
            heads = scales.view(torch.int32) + 128 & -256 | self._zeros(part.rows, groups)
        else:
            heads = scales
        codes = self._codes(part).reshape(*heads.shape, -1)
        return make_blocks(heads.unsqueeze(-1).view(torch.uint8), codes, format)

    def _codes(self, part: Part) -> Tensor:
        codes = self._read(self.packing.codes, part.rows, part.columns).view(torch.uint8)
        if self.packing.kind == "fp8" and int((codes & 127).max()) == 127:
            raise self.tensors[self.name_of(self.packing.codes)].error("holds NaN")
        return codes

    def _scales(self, rows: Tensor, groups: Tensor) -> Tensor:
        scales = self._by_group(self.packing.scales, rows, groups)
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()
        self.tensors[self.name_of(self.packing.scales)].require_finite(scales)
        return scales

    def _zeros(self, rows: Tensor, groups: Tensor) -> Tensor | int:
        packing = self.packing
        if packing.zeros is None:
            return 1 << packing.bits - 1 if packing.kind == "int" else 0
        return self._by_group(packing.zeros, rows, groups) + packing.zeros_less & (1 << packing.bits) - 1

    def _by_group(self, piece: Piece, rows: Tensor, groups: Tensor) -> Tensor:
        outputs, span = self.spec.shape[-2], range(int(groups.min()), int(groups.max()) + 1)
        own = rows // outputs * self._size(piece)[0] + rows % outputs // (self.packing.block[0] or outputs)
        return self._read(piece, own, span)[:, groups - span.start]

    def _groups(self) -> Tensor:
        """Each input's column of scales."""
        inputs = self.spec.shape[-1]
        if (stored := self.tensors.get(self._expand(self.packing.groups))) is None:
            return torch.arange(inputs) // (self.packing.block[1] or inputs)
        groups = stored.read_matrix(DTYPES[stored.kind], inputs, torch.arange(1), range(inputs))[0].long()
        if groups.min() < 0 or groups.max() >= self._size(self.packing.scales)[1]:
            raise stored.error("names a group that has no scale")
        return groups

    def _read(self, piece: Piece, rows: Tensor, columns: range) -> Tensor:
        """Numbers by output and input, whatever their order in the file. Integers come as unsigned bytes."""
        stored, bits, (down, across) = (
            self.tensors[self.name_of(piece)],
            self.packing.bits,
            self._per_word(piece),
        )
        height, dtype, shape = self._size(piece)[0], DTYPES[stored.kind], self._words(piece)
        word_rows = rows // height * shape[0] + rows % height // down
        span = range(columns.start // across, math.ceil(columns.stop / across))
        word_rows, places = torch.unique(word_rows, return_inverse=True) if down > 1 else (word_rows, rows)
        if piece.transposed:
            words = stored.read_transposed(dtype, shape, word_rows, span)
        else:
            words = stored.read_matrix(dtype, shape[1], word_rows, span)
        if piece.packed == "inputs":
            return (
                Plane(0, bits, 1)
                .unpack(words.view(torch.uint8))
                .narrow(1, columns.start % across, len(columns))
            )
        if piece.packed == "outputs":
            first_bits = torch.tensor(piece.slots or range(down))[rows % height % down] * bits
            packed = words.unsqueeze(-1).view(torch.uint8)[places, :, first_bits // 8]
            return packed >> (first_bits % 8).byte()[:, None] & (1 << bits) - 1
        return words.view(torch.uint8) ^ 128 if dtype is torch.int8 else words

    def _size(self, piece: Piece) -> tuple[int, int]:
        """How many numbers the piece has down and across one matrix."""
        *_, outputs, inputs = self.spec.shape
        rows, columns = (1, 1) if piece is self.packing.codes else self.packing.block
        return math.ceil(outputs / (rows or outputs)), math.ceil(inputs / (columns or inputs))

    def _per_word(self, piece: Piece) -> tuple[int, int]:
        count = DTYPES[piece.kinds[0]].itemsize * 8 // self.packing.bits
        return count if piece.packed == "outputs" else 1, count if piece.packed == "inputs" else 1

    def _words(self, piece: Piece) -> tuple[int, int]:
        (rows, columns), (down, across) = self._size(piece), self._per_word(piece)
        return math.ceil(rows / down), math.ceil(columns / across)

    def _expand(self, template: str) -> str:
        return template.format(name=self.spec.name, stem=self.spec.name.rpartition(".")[0])

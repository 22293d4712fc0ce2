"""GGUF's types of tensor: which are held as they are, which are widened, and how a part of one is read."""

import math

import gguf
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from tokenloom_common.gguf_file import GgufFile
from tokenloom_executor.weights.checkpoint import Listing, Part, QuantizedMatrix
from tokenloom_executor.weights.quantization import to_floats, widen
from tokenloom_executor.weights.stored import Stored
from tokenloom_kernels.blocks import BLOCK_BYTES, BLOCK_SIZE, SCHEMES, scales_of
from tokenloom_kernels.interface import WeightFormat

FLOAT_TYPES: dict[int, torch.dtype]
FLOAT_TYPES = {GgmlType.F32: torch.float32, GgmlType.F16: torch.float16, GgmlType.BF16: torch.bfloat16}
_NATIVE = {format.name: format for format in SCHEMES if format.name in GgmlType.__members__}
_WIDENED = ("Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


def list_tensor(file: GgufFile, name: str) -> Stored:
    """Refuses it unless it is all there, and of a type that can be read."""
    info = file.tensors[name]
    listing = Listing(info.path, name, info.shape)
    kind = next((kind.name for kind in GgmlType if kind == info.ggml_type), str(info.ggml_type))
    if info.ggml_type not in FLOAT_TYPES and (kind not in (*_NATIVE, *_WIDENED) or len(info.shape) < 2):
        raise listing.error(f"has the unsupported type {kind}")
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[GgmlType[kind]]
    if 0 in info.shape or info.shape[-1] % block_size:
        raise listing.error(f"has shape {list(info.shape)}, which isn't made of whole blocks")
    size = math.prod(info.shape) // block_size * block_bytes
    stored = Stored(info.path, name, info.shape, kind, info.offset, size)
    stored.require_within(info.file_size)
    return stored


def held_bytes(stored: Stored) -> int:
    if stored.kind not in _WIDENED:
        return stored.size
    return math.prod(stored.shape) // BLOCK_SIZE * BLOCK_BYTES[WeightFormat.Q8_0]


def read_vector(stored: Stored) -> Tensor:
    return to_floats(read_part(stored, stored.shape[-1], Part.whole(stored.shape))).flatten()


def read_part(stored: Stored, width: int, part: Part) -> Tensor | QuantizedMatrix:
    """Of the tensor cut into rows of `width`."""
    kind, columns = GgmlType[stored.kind], part.columns
    if kind in FLOAT_TYPES:
        floats = stored.read_matrix(FLOAT_TYPES[kind], width, part.rows, columns)
        stored.require_finite(floats)
        return floats
    if len(columns) % BLOCK_SIZE:
        raise stored.error(
            f"can't be cut by --tensor-parallel: {len(columns)} inputs aren't whole quantized blocks"
        )
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    first, end = columns.start // size, math.ceil(columns.stop / size)
    height = math.prod(stored.shape) // width
    data = stored.read_bytes(height, part.rows, range(first * block_bytes, end * block_bytes))
    if stored.kind in _NATIVE and len(columns) % size == 0:
        matrix = QuantizedMatrix(data, _NATIVE[stored.kind])
    else:
        # Q8_0's blocks are the shortest, so it can also hold a rank's share of a longer one.
        skipped, kept = (
            n // BLOCK_SIZE * BLOCK_BYTES[WeightFormat.Q8_0] for n in (columns.start % size, len(columns))
        )
        matrix = QuantizedMatrix(widen(data, kind).data.narrow(1, skipped, kept), WeightFormat.Q8_0)
    # A block's first group has a factor from each of the floats in its head.
    for factors in next(scales_of(matrix.data, matrix.format)):
        if factors is not None:
            stored.require_finite(factors)
    return matrix

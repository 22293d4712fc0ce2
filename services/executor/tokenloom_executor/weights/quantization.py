"""Converts matrices between floats and the quantized formats."""

from collections.abc import Callable, Sequence

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from tokenloom_executor.weights.checkpoint import QuantizedMatrix
from tokenloom_executor.weights.stored import empty_bytes
from tokenloom_kernels.blocks import BLOCK_BYTES, SCHEMES, dequantize, inputs_of, make_blocks
from tokenloom_kernels.interface import WeightFormat

# By the value of --quantize.
QUANTIZED_AS = {"q8_0": WeightFormat.Q8_0, "q4_0": WeightFormat.Q4_0, "fp8": WeightFormat.FP8_128}
# A matrix is converted a few rows at a time, so that it never exists whole in float32.
_CHUNK_ELEMENTS = 1 << 20


def quantize(matrix: Tensor, format: WeightFormat) -> QuantizedMatrix:
    """GGUF's formats get the same bytes as llama.cpp makes without an importance matrix."""
    inputs = matrix.shape[1]
    if format is WeightFormat.FP8_128:
        format = WeightFormat.FP8_32 if inputs % 128 else format
        return _by_rows(matrix, inputs, format, lambda rows: _as_fp8(rows.float(), format).numpy())
    kind = GgmlType[format.name]
    return _by_rows(matrix, inputs, format, lambda rows: gguf.quantize(rows.cpu().float().numpy(), kind))


def format_of(matrix: Tensor | QuantizedMatrix) -> WeightFormat | None:
    return None if isinstance(matrix, Tensor) else matrix.format


def to_floats(matrix: Tensor | QuantizedMatrix) -> Tensor:
    return matrix.float() if isinstance(matrix, Tensor) else dequantize(matrix.data, matrix.format)


def join(parts: Sequence[Tensor | QuantizedMatrix]) -> Tensor | QuantizedMatrix:
    """Stacks matrices' rows into one matrix. If their formats differ, Q8_0 holds them all."""
    if len(parts) == 1:
        return parts[0]
    if len({format_of(part) for part in parts}) > 1:
        parts = [_as_q8_0(part) for part in parts]
    data, format = [part.data for part in parts], format_of(parts[0])
    if format is None:
        return torch.cat(data)
    return QuantizedMatrix(torch.cat(data, out=empty_bytes(sum(map(len, data)), data[0].shape[1])), format)


def widen(data: Tensor, kind: GgmlType) -> QuantizedMatrix:
    """From any of GGUF's types to the nearest Q8_0."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]

    def convert(rows: Tensor) -> np.ndarray:
        return gguf.quantize(gguf.dequantize(rows.numpy(), kind), GgmlType.Q8_0)

    return _by_rows(data, data.shape[1] // block_bytes * block_size, WeightFormat.Q8_0, convert)


def _as_q8_0(matrix: Tensor | QuantizedMatrix) -> QuantizedMatrix:
    if isinstance(matrix, Tensor):
        return quantize(matrix, WeightFormat.Q8_0)

    def convert(rows: Tensor) -> np.ndarray:
        return gguf.quantize(dequantize(rows, matrix.format).numpy(), GgmlType.Q8_0)

    return _by_rows(matrix.data, inputs_of(matrix.data, matrix.format), WeightFormat.Q8_0, convert)


def _as_fp8(rows: Tensor, format: WeightFormat) -> Tensor:
    """With one scale for each row, which is what a GPU's FP8 products take."""
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    codes = (rows / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    codes = torch.unflatten(codes, 1, (-1, SCHEMES[format].size))
    return make_blocks(scales.view(torch.uint8)[:, None].expand(-1, codes.shape[1], -1), codes, format)


def _by_rows(
    source: Tensor, inputs: int, format: WeightFormat, convert: Callable[[Tensor], np.ndarray]
) -> QuantizedMatrix:
    result = torch.empty(len(source), inputs // SCHEMES[format].size * BLOCK_BYTES[format], dtype=torch.uint8)
    step = max(1, _CHUNK_ELEMENTS // inputs)
    # A damaged scale is found in the result, and reported once.
    with np.errstate(all="ignore"):
        for rows, target in zip(torch.split(source, step), torch.split(result, step), strict=True):
            target.copy_(torch.from_numpy(convert(rows)))
    return QuantizedMatrix(result, format)

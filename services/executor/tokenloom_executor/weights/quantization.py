"""Turns matrices into the two quantized formats that the kernels multiply by."""

from collections.abc import Callable, Sequence

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from tokenloom_executor.weights.checkpoint import QuantizedMatrix
from tokenloom_kernels.blocks import BLOCK_BYTES, BLOCK_SIZE
from tokenloom_kernels.interface import WeightFormat

# A matrix is converted a few rows at a time, so that it never exists whole in float32.
_CHUNK_ELEMENTS = 1 << 20
_FLOAT16_ONE = np.ones(1, np.float16).view(np.uint8)


def quantize(matrix: Tensor, format: WeightFormat) -> QuantizedMatrix:
    """The same bytes as llama.cpp makes without an importance matrix."""
    kind = GgmlType[format.name]
    return _by_rows(matrix, matrix.shape[1], format, lambda rows: gguf.quantize(rows.float().numpy(), kind))


def from_ggml(data: Tensor, kind: GgmlType) -> QuantizedMatrix:
    """Q4_0 and Q8_0 stay as they are, and every other quantized type becomes Q8_0."""
    if kind in (GgmlType.Q4_0, GgmlType.Q8_0):
        return QuantizedMatrix(data, WeightFormat[kind.name])
    return _to_q8_0(data, kind)


def join(parts: Sequence[Tensor | QuantizedMatrix]) -> Tensor | QuantizedMatrix:
    """Stacks matrices' rows. A GGUF file can give q, k and v different types, and Q8_0 can hold them all."""
    if len(parts) == 1:
        return parts[0]
    if len(floats := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return torch.cat(floats)
    blocks = [quantize(part, WeightFormat.Q8_0) if isinstance(part, Tensor) else part for part in parts]
    if len({part.format for part in blocks}) > 1:
        blocks = [_to_q8_0(part.data, GgmlType[part.format.name]) for part in blocks]
    return QuantizedMatrix(torch.cat([part.data for part in blocks]), blocks[0].format)


def _to_q8_0(data: Tensor, kind: GgmlType) -> QuantizedMatrix:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]

    def requantize(rows: Tensor) -> np.ndarray:
        return gguf.quantize(gguf.dequantize(rows.numpy(), kind), GgmlType.Q8_0)

    def widen(rows: Tensor) -> np.ndarray:
        """Exact, for a type that is one scale times 32 small integers: a scale of 1 bares the integers."""
        blocks = rows.numpy().reshape(-1, block_bytes)
        unscaled = blocks.copy()
        unscaled[:, :2] = _FLOAT16_ONE
        integers = gguf.dequantize(unscaled.reshape(rows.shape), kind).astype(np.int8).reshape(-1, BLOCK_SIZE)
        return np.hstack([blocks[:, :2], integers.view(np.uint8)]).reshape(len(rows), -1)

    exact = kind in (GgmlType.Q4_0, GgmlType.Q5_0, GgmlType.Q8_0)
    inputs = data.shape[1] // block_bytes * block_size
    return _by_rows(data, inputs, WeightFormat.Q8_0, widen if exact else requantize)


def _by_rows(
    source: Tensor, inputs: int, format: WeightFormat, convert: Callable[[Tensor], np.ndarray]
) -> QuantizedMatrix:
    result = torch.empty(len(source), inputs // BLOCK_SIZE * BLOCK_BYTES[format], dtype=torch.uint8)
    step = max(1, _CHUNK_ELEMENTS // inputs)
    # A damaged scale is found in the result, and reported once.
    with np.errstate(all="ignore"):
        for rows, target in zip(torch.split(source, step), torch.split(result, step), strict=True):
            target.copy_(torch.from_numpy(convert(rows.cpu())))
    return QuantizedMatrix(result, format)

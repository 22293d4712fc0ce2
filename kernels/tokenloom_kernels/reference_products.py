"""The reference's products. A quantized matrix stays so, and is widened only while it is used."""

import torch
from torch import Tensor
from torch.nn import functional

from .blocks import SCHEMES, dequantize
from .interface import Weight

# Quantized weights that are widened at a time.
_CHUNK_ELEMENTS = 1 << 24


def rows_of(weight: Weight, rows: Tensor | slice, dtype: torch.dtype) -> Tensor:
    data = weight.data[rows]
    return dequantize(data, weight.format).to(dtype) if weight.format in SCHEMES else data


def multiply(x: Tensor, weight: Weight, outputs: range | None = None) -> Tensor:
    outputs, results = outputs or range(weight.outputs), []
    step = max(1, _CHUNK_ELEMENTS // weight.inputs) if weight.format in SCHEMES else len(outputs)
    for first in outputs[::step]:
        some = slice(first, min(first + step, outputs.stop))
        bias = None if weight.bias is None else weight.bias[some]
        results.append(functional.linear(x, rows_of(weight, some, x.dtype), bias))
    return torch.cat(results, -1)

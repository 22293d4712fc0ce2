"""The methods that multiply through torch, whose libraries have the newer GPUs' faster instructions."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Weight, WeightFormat
from .bricks import BandedWeight, arrays_of, macros_of
from .launcher import Launcher
from .products import Matmul
from .program import Program

ROUND_ROWS = Program("round_rows", threads=256)
# The first with FP8 tensor cores.
FP8_CAPABILITY = (8, 9)
# Bricks that a block widens.
_RUN = 16


@cache
def widening(format: WeightFormat) -> Program:
    return Program("widen_weights", macros=(*macros_of(format).items(), ("RUN", _RUN)))


def by_cublas(launch: Launcher, product: Matmul) -> Tensor:
    """A float32 result can have no bias."""
    x, weight = product.x, product.weight
    if product.dtype == torch.float32:
        return _delivered(product, torch.mm(x, weight.data.T, out_dtype=torch.float32))
    return _delivered(product, functional.linear(x, weight.data, weight.bias))


def widened(launch: Launcher, product: Matmul) -> Tensor:
    """Unpacks a quantized matrix into scratch memory, once for all rows."""
    weight = product.weight
    shape = weight.outputs, weight.inputs
    matrix, grid = launch.empty(*shape), (len(weight.data), -(-weight.inputs // (32 * _RUN)))
    launch(widening(weight.format), grid, matrix, *arrays_of(weight), *shape)
    plain = Weight(matrix, weight.bias, WeightFormat(launch.dtype), *shape)
    return by_cublas(launch, replace(product, weight=plain))


def in_fp8(launch: Launcher, product: Matmul) -> Tensor:
    """Rounds x to FP8 too. Both have each 32 inputs in the same shuffled order, which no sum minds."""
    weight, (rows, inputs) = product.weight, product.x.shape
    assert isinstance(weight, BandedWeight) and weight.output_scales is not None
    codes, scales = launch.empty(rows, inputs, dtype=torch.uint8), launch.empty(rows, 1, dtype=torch.float32)
    launch(ROUND_ROWS, (rows,), codes, scales, product.x, inputs // 8)
    x, matrix = (each.view(-1, inputs).view(torch.float8_e4m3fn) for each in (codes, weight.data))
    result = torch._scaled_mm(
        x, matrix.T, scales, weight.output_scales[None], weight.bias, out_dtype=product.dtype
    )
    return _delivered(product, result)


def rounded_rows(x: Tensor) -> Tensor:
    """The reference for `round_rows.cu`: the float32 values that an FP8 product sees."""
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-30) * (1 / 448)
    return (x.float() * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales


def _delivered(product: Matmul, result: Tensor) -> Tensor:
    return result if product.out is None else product.out.copy_(result)

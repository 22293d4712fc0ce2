"""The start-up check of the products that are fused, grouped, or chosen by the tuner."""

from dataclasses import replace

import torch

from .comparison import Comparison
from .cuda.linear import CudaProducts
from .cuda.product_trials import check_methods
from .experts import RoutingRule
from .interface import Activation, Norm, Normed, Weight, WeightFormat
from .self_check_experts import compare_products
from .synthetic import random_blocks


def check_products(check: Comparison, format: WeightFormat | None) -> None:
    if isinstance(check.kernels, CudaProducts):
        check_methods(check.kernels, format)
    for rows in (2, 21):
        compare_products(check, RoutingRule(4, 2), rows, 48, 256, format)
    weights = random_weights(check, 144, 512, format)
    compare_fused(check, weights, 3, Activation.SILU, gated=True)
    compare_fused(check, weights, 1, Activation.GELU_TANH, centered=True)
    compare_fused(check, (replace(weights[0], rest=weights[0]), replace(weights[1], rest=weights[1])), 2)


def random_weights(
    check: Comparison, outputs: int, inputs: int, format: WeightFormat | None
) -> tuple[Weight, Weight]:
    """The set's and the reference's, with a bias."""
    bias = check.random(outputs).cpu()
    if format is None:
        matrix = check.random(outputs, inputs).cpu() / inputs**0.5
        return check.kernels.pack(matrix, bias), check.reference.pack(matrix, bias)
    blocks = random_blocks(outputs, inputs, format, check.generator)
    return check.kernels.pack_blocks(blocks, format, bias), check.reference.pack_blocks(blocks, format, bias)


def compare_fused(
    check: Comparison,
    weights: tuple[Weight, Weight],
    rows: int,
    activation: Activation | None = None,
    gated: bool = False,
    centered: bool = False,
    added: bool = True,
) -> None:
    ours, theirs = weights
    scale, bias = check.random(2, ours.inputs, dtype=torch.float32) / 4
    norm = Norm(1 + scale, bias if centered else None, 0.1, centered, 0.5 if centered else 1)
    residual, add = (check.random(2, rows, ours.inputs + 8) + 1)[..., 8:]
    total = residual + add * norm.add_scale if added else residual.clone()
    got = check.kernels.fused_linear(Normed(residual, norm, add if added else None), ours, activation, gated)
    name = f"fused_linear ({ours.format.name})"
    check.expect(name, residual, total, exactly=True)
    x = check.reference.norm(total.float(), norm).to(check.kernels.dtype)
    check.expect_activated(name, got, check.reference.linear(x.float(), theirs), activation, gated)

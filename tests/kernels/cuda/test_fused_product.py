"""The product for few rows, with its norm, residual and activation."""

from dataclasses import replace

import pytest
import torch

from tests.support.host_cuda import host_kernels
from tokenloom_kernels.comparison import Comparison, KernelMismatch
from tokenloom_kernels.interface import Activation, Norm, Normed, WeightFormat
from tokenloom_kernels.self_check_products import compare_fused, random_weights


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation)
def test_each_activation_matches_the_reference(check, activation, gated):
    compare_fused(check, random_weights(check, 48, 72, None), 2, activation, gated)


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("centered", [False, True])
def test_each_norm_matches_the_reference_and_the_residual_is_added_to_once(check, centered, added):
    # More pairs of bands than blocks, and more vectors than threads.
    weights = random_weights(check, 16 * 9 + 3, 2080, WeightFormat.Q4_0)
    for rows in (1, 4):
        compare_fused(check, weights, rows, centered=centered, added=added)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation)
def test_an_activation_that_is_off_only_where_it_is_flat_is_noticed(activation, gated):
    check = Comparison(host_kernels())
    product = check.random(8, 256, dtype=torch.float32)
    product[0, 0], product[0, 128] = -4, 3
    got = check.reference.activate(product, activation, gated)
    check.expect_activated("fused", got, product, activation, gated)
    got[0, 0] += 2 * check.tolerance
    with pytest.raises(KernelMismatch):
        check.expect_activated("fused", got, product, activation, gated)


def test_a_weight_of_two_formats_is_normed_once_and_gated_across_both(check):
    first, second = random_weights(check, 24, 256, WeightFormat.Q4_K), random_weights(check, 24, 256, None)
    joined = tuple(replace(one, rest=other) for one, other in zip(first, second, strict=True))
    compare_fused(check, joined, 3, Activation.SILU, gated=True)


@pytest.mark.parametrize(
    ("rows", "reproducible", "launches"),
    [
        (4, False, ["linear_few"]),
        (8, False, ["norm_rows", "linear_few", "activate"]),
        (1, True, ["norm_rows", "linear", "activate"]),
    ],
)
def test_what_is_launched(rows, reproducible, launches):
    check = Comparison(host_kernels(reproducible=reproducible))
    compare_fused(check, random_weights(check, 32, 64, WeightFormat.Q8_0), rows, Activation.SILU, gated=True)
    assert [program.name for program in check.kernels._gpu.launched] == launches


def test_a_graph_adds_to_the_residual_once_in_each_replay(check):
    kernels, (weight, _) = check.kernels, random_weights(check, 160, 64, None)
    residual, ones = (
        torch.full((2, 64), value, dtype=kernels.dtype, device=kernels.device) for value in (0, 1)
    )
    normed = Normed(residual, Norm(ones[0].float(), None, 0.1, False), ones)
    for _ in range(5):
        kernels.replay(2, "step", lambda: kernels.fused_linear(normed, weight))
    assert torch.equal(residual, 5 * ones)

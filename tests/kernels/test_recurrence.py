"""Convolutions and the delta rule, in the CPU set and in the CUDA set's host build."""

import random

import pytest
import torch

from tests.support.cpu_kernels import cpu, noise
from tests.support.host_cuda import host_kernels
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.recurrence import Convolution, DeltaHeads, DeltaRule
from tokenloom_kernels.self_check_recurrence import check_convolve, check_delta_rule, compare_steps
from tokenloom_kernels.synthetic import recurrent_batch

SETS = {"cpu": cpu, "cuda source": host_kernels, "gpu": lambda: CudaKernels(torch.bfloat16, True)}
HEADS = DeltaHeads(2, 16, 4, 80)


@pytest.fixture(params=["cpu", "cuda source", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    return SETS[request.param]()


@pytest.mark.parametrize(("channels", "taps"), [(3, 4), (800, 3), (41, 2)])
def test_convolutions_match_the_reference(kernels, channels, taps):
    check_convolve(Comparison(kernels), channels, taps)


@pytest.mark.parametrize("heads", [HEADS, DeltaHeads(1, 128, 1, 128), DeltaHeads(5, 16, 15, 6)], ids=str)
def test_the_delta_rule_matches_the_reference(kernels, heads):
    check_delta_rule(Comparison(kernels), heads)


def test_gates_far_from_zero_match_the_reference():
    check = Comparison(cpu())
    rates, biases = torch.tensor([[1e-4, 1, 16, 1e3], [-100, 100, 4, -8]])
    rule = DeltaRule(HEADS, rates, biases, torch.ones(80), 1e-6)
    compare_steps(check, "delta_rule", [sum(HEADS.widths), 320, 8], rule, HEADS.state_size)


@pytest.mark.parametrize("operation", ["convolve", "delta_rule"])
def test_any_chunking_and_company_give_the_same_bits(kernels, operation):
    def floats(*shape, seed):
        return noise(*shape, seed=seed).to(kernels.device)

    if operation == "convolve":
        widths, size, weights = [40], 3 * 40, Convolution(floats(4, 40, seed=1), None, False)
    else:
        weights = DeltaRule(HEADS, floats(4, seed=1).abs(), floats(4, seed=2), floats(80, seed=3), 1e-6)
        widths, size = [sum(HEADS.widths), 320, 8], HEADS.state_size
    inputs = [floats(20, width, seed=4).to(kernels.dtype) for width in widths]

    def run(ends, rng):
        states, results, source = kernels.new_states(30, size), [], 0
        for start, end in zip([0, *ends], ends, strict=False):
            targets = sorted(rng.choices([source or 2, *range(start + 3, end + 3)], k=end - start))
            company = [(1, [1] * rows) for rows in rng.choice([[], [1], [3]])]
            before = sum(len(each) for _, each in company)
            batch = recurrent_batch([*company, (source, targets)], kernels.device)
            rows = [torch.cat([x[:before], x[start:end]]) for x in inputs]
            results.append(getattr(kernels, operation)(*rows, weights, states, batch)[before:])
            source = targets[-1]
        return torch.cat(results), states[source]

    whole = run([20], random.Random(0))
    for seed, ends in enumerate([range(1, 21), [1, 3, 12, 20]]):
        assert all(map(torch.equal, run(list(ends), random.Random(seed)), whole))

import pytest
import torch

from tests.support.cpu_kernels import REFERENCE, cpu, ints, noise
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.interface import Activation, Norm

any_width = pytest.mark.parametrize("width", [3, 16, 41, 576])


@any_width
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_norms_match_the_reference(width, centered, adds):
    norm = Norm(noise(width, seed=1), noise(width, seed=2) if centered else None, 0.01, centered)
    add = noise(70, width, seed=3) if adds else None
    ours, theirs = noise(70, width + 2) + 3, noise(70, width + 2) + 3
    torch.testing.assert_close(
        cpu().norm(ours[:, 1:-1], norm, add), REFERENCE.norm(theirs[:, 1:-1], norm, add)
    )
    assert torch.equal(ours, theirs)


@any_width
@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("gated", [False, True])
def test_activations_match_the_reference(width, activation, gated):
    x = noise(70, 2 * width) * 4
    x[:7, 0] = torch.tensor([0, 90, -90, 1e4, -1e4, 1e15, torch.nan])
    ours, theirs = (kernels.activate(x, activation, gated) for kernels in (cpu(), REFERENCE))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@any_width
def test_rows_are_copied_by_index(width):
    source, ours, theirs = noise(9, width), noise(6, width, seed=1), noise(6, width, seed=1)
    for kernels, target in ((cpu(), ours), (REFERENCE, theirs)):
        kernels.copy_rows(target, ints([5, 0, 2]), source, ints([8, 8, 1]))
    assert torch.equal(ours, theirs)


@any_width
def test_gates_sums_and_logit_scales_match_the_reference(width):
    check = Comparison(cpu())
    check.tolerance = 1e-5
    check.activate(width)
    check.norm(width)
    check.add(width)
    check.scale_logits(100 * width)

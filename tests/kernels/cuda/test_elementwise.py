import pytest
import torch

from tokenloom_kernels.interface import Activation, Heads, Norm
from tokenloom_kernels.synthetic import make_batch, scattered_passes


@pytest.mark.parametrize("width", [8, 576, 4104])
def test_norms_and_activations_match_the_reference(check, width):
    check.norm(width)
    check.activate(width)
    check.add(width)
    check.scale_logits(width + 3)


def test_layer_norm_survives_a_large_mean(check):
    x = check.random(2, 256) * 4 + 1000
    norm = Norm(torch.ones(256, device=x.device), None, 1e-5, centered=True)
    check.expect("norm", check.kernels.norm(x, norm), check.reference.norm(x.float(), norm))


@pytest.mark.parametrize("activation", [Activation.SILU, Activation.GELU_TANH])
def test_activations_stay_finite_at_the_extremes(kernels, activation):
    x = torch.tensor([[-3e38, -1e4, -200, 0, 0, 200, 1e4, 3e38]], device=kernels.device).bfloat16()
    assert torch.equal(kernels.activate(x, activation, gated=False), x.clamp(min=0))


@pytest.mark.parametrize(
    ("size", "width", "head_norms"), [(64, 64, False), (256, 256, True), (96, 70, True), (16, 0, True)]
)
def test_rotation_and_the_cache_write_match_the_reference(check, size, width, head_norms):
    passes, pages = scattered_passes([(14, 5), (0, 1)])
    batch = make_batch(passes, check.kernels.device, padding=2)
    check.rotate_and_store(batch, pages, Heads(3, 1, size, 1.0), width, head_norms)


def test_rows_and_pages_are_copied(check):
    check.copies(Heads(4, 2, 128, 1.0))


def test_single_tokens_are_copied_from_a_column_of_records(kernels):
    records = torch.arange(12, dtype=torch.int32, device=kernels.device).view(4, 3)
    tokens, rows = torch.zeros_like(records[0]), records[0, :2]
    kernels.copy_rows(tokens, rows, records[:, 1], rows + 2)
    assert tokens.tolist() == [7, 10, 0]

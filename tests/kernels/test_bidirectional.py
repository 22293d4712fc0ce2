"""Attention in both directions, in all three kernel sets."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn import functional

from tests.support.cpu_kernels import REFERENCE, cpu, ints, noise
from tests.support.host_cuda import host_kernels
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.interface import Heads
from tokenloom_kernels.self_check_bidirectional import check_bidirectional

LENGTHS = [5, 1, 0, 150, 16, 65]
STARTS = list(accumulate([0, *LENGTHS]))
each_window = pytest.mark.parametrize("window", [None, 1, 33])


@each_window
def test_the_reference_matches_torchs_attention(window):
    heads = Heads(4, 2, 8, 0.3, window)
    qkv = noise(STARTS[-1], heads.columns)
    result = REFERENCE.attend_both_ways(qkv, ints(STARTS), heads)
    for first, end in pairwise(STARTS):
        parts = qkv[first:end].unflatten(1, (8, 8)).transpose(0, 1).split([4, 2, 2])
        band = torch.ones(end - first, end - first, dtype=torch.bool)
        mask = band.triu(1 - window).tril(window - 1) if window else None
        expected = functional.scaled_dot_product_attention(*parts, mask, scale=0.3, enable_gqa=True)
        torch.testing.assert_close(result[first:end], expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("size", [4, 26, 32, 72, 128])
def test_the_cpu_matches_the_reference(size):
    check = Comparison(cpu())
    check.tolerance = 1e-5
    check_bidirectional(check, Heads(4, 2, size, size**-0.5), [3, 300, 1, 1, 17, 128, 20])


@pytest.mark.large
@pytest.mark.parametrize("size", [8, 32, 64, 80, 128, 256])
def test_cuda_matches_the_reference_at_other_head_sizes(size):
    check_bidirectional(Comparison(host_kernels(backwards=size > 64)), Heads(2, 2, size, size**-0.5))


@each_window
@pytest.mark.parametrize("make", [cpu, host_kernels])
def test_a_row_has_the_same_bits_alone_in_company_and_in_pieces(make, window):
    kernels, heads = make(), Heads(2, 1, 72, 0.125, window)
    qkv = noise(STARTS[-1] + 3, heads.columns).to(kernels.dtype)
    # Neither another sequence nor padding may spoil a row, whatever it holds.
    qkv[5], qkv[STARTS[-1] :] = torch.nan, torch.nan
    whole = kernels.attend_both_ways(qkv, ints(STARTS), heads)
    assert not whole[STARTS[-1] :].any()
    for first, end in pairwise(STARTS[3:]):
        alone = kernels.attend_both_ways(qkv[first:end], ints([0, end - first]), heads)
        assert torch.equal(alone, whole[first:end])
    for piece in (range(5), range(77, 170)):
        part = kernels.attend_both_ways(qkv, ints(STARTS), heads, piece)
        assert torch.equal(part, whole[piece.start : piece.stop])

"""The FP8 KV cache. torch's own conversions say what each byte means."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import mostly_large
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.attention import HEAD_SIZES, LATENT_SIZES
from tokenloom_kernels.interface import FP8, Heads
from tokenloom_kernels.self_check import check_attention
from tokenloom_kernels.synthetic import make_batch, scattered_passes

HEADS = Heads(1, 1, 64, 0.125)
SHAPES = [Heads(4, 2, size, size**-0.5) for size in HEAD_SIZES]
SHAPES += [Heads(5, 1, width + rank, 0.1, latent=rank) for width, rank in LATENT_SIZES]


def test_every_half_is_stored_as_torch_rounds_it_and_read_back_exactly(gpu, dtype):
    kernels = CudaKernels(dtype, False, gpu, fp8_cache=True)
    halves = torch.arange(1 << 16, device=gpu.device).to(torch.int16).view(dtype).view(-1, 64)
    halves = halves.nan_to_num(posinf=torch.inf, neginf=-torch.inf)
    passes, pages = scattered_passes([(0, len(halves))])
    batch, cache = make_batch(passes, gpu.device), kernels.new_cache(1, pages, HEADS)
    kernels.rotate_and_store(halves.repeat(1, 3), None, cache[0], batch, HEADS)
    expected = halves.float().clamp(-448, 448).to(FP8)
    for stored in kernels.by_slot(cache.view(torch.uint8)):
        assert torch.equal(stored.flatten(0, 3)[batch.cache_slots], expected.view(torch.uint8))
    # With a window of one, a row's result is its own value.
    values = kernels.attend(torch.zeros_like(halves), cache[0], batch, replace(HEADS, window=1))
    assert torch.equal(values, expected.to(dtype))


@pytest.mark.parametrize(
    "heads", mostly_large(SHAPES, Heads(4, 2, 64, 0.125)), ids=lambda heads: str(heads.size)
)
def test_attention_has_the_bits_that_it_has_on_the_same_values_in_16_bits(gpu, heads):
    narrow, wide = (CudaKernels(torch.bfloat16, False, gpu, fp8) for fp8 in (True, False))
    check = Comparison(narrow)
    check_attention(check, heads)
    passes, pages = scattered_passes([(200, 1), (50, 37), (0, 3)])
    batch, cache = make_batch(passes, gpu.device, padding=2), check.caches(pages, heads)[0]
    for part in narrow.by_slot(cache):
        part[0, passes[2].pages[0], 3:] = torch.nan
    queries = check.random(len(batch.slots), heads.query_columns)
    expected = wide.attend(queries, cache[0].bfloat16(), batch, heads)
    assert torch.equal(narrow.attend(queries, cache[0], batch, heads), expected)

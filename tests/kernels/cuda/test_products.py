import pytest
import torch

from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.products import BITS, tiles
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.self_check import Comparison
from tokenloom_kernels.synthetic import random_blocks

FORMATS = [None, WeightFormat.Q8_0, WeightFormat.Q4_0]


@pytest.mark.parametrize("format", FORMATS)
def test_every_tile_matches_the_reference_at_ragged_edges(gpu, format):
    gpu.processors = 8
    check = Comparison(CudaKernels(torch.bfloat16, True, gpu))
    # Deeper than any tile's pipeline, and a multiple of no tile's depth.
    check.products((1, 17, 70, 131), 259, 1056 if format else 712, format)
    check.products((3,), 5, 32, format)
    if gpu.device.type == "cpu":
        assert {tile.program for tile in tiles(BITS[format or WeightFormat.BF16])} <= set(gpu.launched)


def test_cublas_products_match_the_reference(check):
    check.products((1, 33), 259, 112, None)


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_has_the_same_bits_in_every_tile(gpu, format):
    gpu.processors = 8
    kernels = CudaKernels(torch.bfloat16, True, gpu)
    check = Comparison(kernels)
    if format:
        weight = kernels.pack_blocks(random_blocks(259, 160, format, check.generator), format)
    else:
        weight = kernels.pack(check.random(259, 160))
    x = check.random(131, 160)
    whole = kernels.logits(x, weight)
    for rows in (slice(130, 131), slice(5, 75)):
        assert torch.equal(kernels.logits(x[rows], weight), whole[rows])


@pytest.mark.parametrize(("format", "bits"), [(WeightFormat.Q8_0, 8.5), (WeightFormat.Q4_0, 4.5)])
def test_quantized_weights_stay_quantized(check, format, bits):
    weight = check.kernels.pack_blocks(random_blocks(64, 128, format, check.generator), format)
    assert weight.data.nbytes == 64 * 128 * bits / 8


def test_adapters_of_different_ranks_share_a_batch(check):
    check.adapters(1032, 1048, ranks=(1, 256))


def test_a_width_that_is_no_multiple_of_8_is_refused_at_load(kernels):
    with pytest.raises(ValueError, match="multiples of 8, not 100"):
        kernels.pack(torch.zeros(8, 100))

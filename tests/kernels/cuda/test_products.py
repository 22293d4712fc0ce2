from dataclasses import replace

import pytest
import torch

from tests.support.formats import each_of
from tokenloom_kernels.blocks import SCHEMES
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.products import tiles
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.synthetic import random_blocks

FORMATS = [None, *SCHEMES]
USUAL = [WeightFormat.Q8_0, WeightFormat.Q4_0, WeightFormat.Q4_K]


def whole_blocks(inputs, format):
    return inputs + -inputs % SCHEMES[format].size if format else inputs


@each_of(SCHEMES)
def test_each_format_matches_the_reference(gpu, format):
    Comparison(CudaKernels(torch.bfloat16, True, gpu)).products((3,), 21, whole_blocks(288, format), format)


def test_a_weights_parts_may_differ_in_format(check):
    kernels, x = check.kernels, check.random(3, 256)
    first = kernels.pack_blocks(random_blocks(21, 256, WeightFormat.Q4_K, check.generator), WeightFormat.Q4_K)
    second = kernels.pack_blocks(random_blocks(7, 256, WeightFormat.Q6_K, check.generator), WeightFormat.Q6_K)
    apart = torch.cat([kernels.linear(x, first), kernels.linear(x, second)], 1)
    assert torch.equal(kernels.linear(x, replace(first, rest=second)), apart)


@each_of(FORMATS, USUAL)
def test_every_tile_matches_the_reference_at_ragged_edges(gpu, format):
    gpu.processors = 8
    check = Comparison(CudaKernels(torch.bfloat16, True, gpu))
    # Deeper than any tile's pipeline, and a multiple of no tile's depth.
    check.products((1, 17, 70, 131), 259, whole_blocks(1056, format) if format else 712, format)
    check.products((3,), 5, whole_blocks(32, format), format)
    if gpu.device.type == "cpu":
        assert {tile.program for tile in tiles(format or WeightFormat.BF16)} <= set(gpu.launched)


def test_cublas_products_match_the_reference(check):
    check.products((1, 33), 259, 112, None)


@each_of(FORMATS, USUAL)
def test_a_row_has_the_same_bits_in_every_tile(gpu, format):
    gpu.processors = 8
    kernels = CudaKernels(torch.bfloat16, True, gpu)
    check, inputs = Comparison(kernels), whole_blocks(160, format)
    if format:
        weight = kernels.pack_blocks(random_blocks(259, inputs, format, check.generator), format)
    else:
        weight = kernels.pack(check.random(259, inputs))
    x = check.random(131, inputs)
    whole = kernels.logits(x, weight)
    for rows in (slice(130, 131), slice(5, 75)):
        assert torch.equal(kernels.logits(x[rows], weight), whole[rows])


@pytest.mark.parametrize("format", SCHEMES)
def test_a_quantized_matrix_keeps_its_size(check, format):
    blocks = random_blocks(64, 256, format, check.generator)
    assert check.kernels.pack_blocks(blocks, format).data.nbytes == blocks.nbytes


def test_adapters_of_different_ranks_share_a_batch(check):
    check.adapters(1032, 1048, ranks=(1, 256))


def test_a_width_that_is_no_multiple_of_8_is_refused_at_load(kernels):
    with pytest.raises(ValueError, match="multiples of 8, not 100"):
        kernels.pack(torch.zeros(8, 100))

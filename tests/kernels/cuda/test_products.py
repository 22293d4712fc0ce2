"""Every method of multiplying, against the reference."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import mostly_large
from tests.support.formats import each_of
from tokenloom_kernels.blocks import SCHEMES, Codes, codes_of, dequantize, heads_of, make_blocks
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels, few_rows, library_products
from tokenloom_kernels.cuda.launcher import Launcher
from tokenloom_kernels.cuda.product_methods import ProductShape, methods_for
from tokenloom_kernels.cuda.products import Matmul, tiles
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.self_check_products import random_weights
from tokenloom_kernels.synthetic import random_blocks

FORMATS = [None, *SCHEMES]


def whole_blocks(inputs, format):
    return inputs + -inputs % SCHEMES[format].size if format else inputs


def every_code(format, inputs, generator):
    """Random blocks, in whose first outputs every code stands at every place of a brick."""
    scheme = SCHEMES[format]
    blocks = random_blocks(259, inputs, format, generator)
    codes = codes_of(blocks, format).clone()
    codes[:256] = ((torch.arange(256)[:, None] + 7 * torch.arange(inputs)) % 2**scheme.bits).view_as(
        codes[:256]
    )
    if scheme.codes is Codes.E4M3:
        codes[codes & 127 == 127] = 0
    return make_blocks(heads_of(blocks, format), codes, format)


def assert_unpacked_exactly(gpu, dtype, format):
    kernels, inputs = CudaKernels(dtype, False, gpu), whole_blocks(544, format)
    blocks = every_code(format, inputs, torch.Generator().manual_seed(0))
    weight, expected = kernels.pack_blocks(blocks, format), dequantize(blocks, format).to(gpu.device, dtype)
    identity = torch.eye(inputs, dtype=dtype, device=gpu.device)
    assert torch.equal(
        library_products.widened(Launcher(gpu, dtype), Matmul(identity, weight, dtype)).T, expected
    )


@each_of(SCHEMES)
def test_every_code_is_unpacked_with_one_rounding(gpu, format):
    assert_unpacked_exactly(gpu, torch.bfloat16, format)


@each_of(SCHEMES, [WeightFormat.Q4_0])
def test_every_code_is_unpacked_with_one_rounding_to_float16(gpu, format):
    assert_unpacked_exactly(gpu, torch.float16, format)


@each_of(SCHEMES, [WeightFormat.Q4_K])
def test_few_rows_and_the_embedding_match_the_reference(check, format):
    # Several steps, of which the last is part full.
    check.products((1, 3), 21 + 16 * 8, whole_blocks(1056, format), format)


@each_of(FORMATS, [])
def test_few_rows_match_the_reference_in_float16(gpu, format):
    kernels = CudaKernels(torch.float16, False, gpu)
    check = Comparison(kernels)
    (ours, theirs), x = random_weights(check, 21, 512, format), check.random(3, 512)
    got = kernels.run_method("few", Matmul(x, ours, torch.float16))
    check.expect("linear", got, check.reference.linear(x.float(), theirs))


# The start-up check compiles the tiles of 16-bit weights and of Q8_0 anyway.
@each_of(FORMATS, [WeightFormat.Q8_0])
def test_every_tile_matches_the_reference_at_ragged_edges_and_has_the_same_bits(gpu, format):
    check, launch = Comparison(CudaKernels(torch.bfloat16, True, gpu)), Launcher(gpu, torch.bfloat16)
    # Deeper than any tile's pipeline, and a multiple of no tile's depth.
    ours, theirs = random_weights(check, 139, whole_blocks(1056, format) if format else 712, format)
    x = check.random(131, ours.inputs)
    expected, whole = check.reference.linear(x.float(), theirs), check.kernels.logits(x, ours)
    check.expect("logits", whole, expected)
    for tile in tiles(ours.format):
        rows = slice(-tile.rows - 3, None)
        product = Matmul(x[rows], ours, torch.float32)
        assert torch.equal(tile.multiply(launch, product), whole[rows]), tile
        check.expect(str(tile), tile.multiply(launch, replace(product, x=x[:3]), parts=2), expected[:3])


@pytest.mark.parametrize("format", mostly_large([None, WeightFormat.Q4_K], None))
def test_a_matrix_smaller_than_any_tile_and_no_rows_at_all(gpu, format):
    for reproducible in (False, True):
        check = Comparison(CudaKernels(torch.bfloat16, reproducible, gpu))
        check.products((0, 3, 40), 5, whole_blocks(8, format), format)


def test_as_many_rows_as_shared_memory_holds(check):
    format, launch = WeightFormat.Q4_0, Launcher(check.kernels._gpu, torch.bfloat16)
    for inputs, rows in [(4096, 4), (4096, 8), (14336, 2), (32768, 1)]:
        ours, theirs = random_weights(check, 24, inputs, format)
        x = check.random(rows, inputs)
        assert rows <= few_rows.most_rows(format, inputs)
        got = few_rows.multiply(launch, Matmul(x, ours, torch.bfloat16))
        check.expect("linear", got, check.reference.linear(x.float(), theirs))


@pytest.mark.parametrize("rows", [3, 40])
def test_a_weights_parts_may_differ_in_format(check, rows):
    kernels, x = check.kernels, check.random(rows, 256)
    first, second = (
        random_weights(check, *each)[0] for each in [(21, 256, WeightFormat.Q4_K), (7, 256, None)]
    )
    apart = torch.cat([kernels.linear(x, first), kernels.linear(x, second)], 1)
    assert torch.equal(kernels.linear(x, replace(first, rest=second)), apart)


def test_cublas_products_match_the_reference(check):
    check.products((1, 33), 259, 112, None)


@pytest.mark.parametrize(("outputs", "inputs"), [(6144, 4096), (4096, 4096), (28672, 4096), (2048, 8192)])
@pytest.mark.parametrize("rows", [16, 32, 64, 128])
def test_by_default_a_weight_is_unpacked_once_and_an_h100_is_kept_busy(outputs, inputs, rows):
    shape = ProductShape(WeightFormat.Q4_0, outputs, inputs, rows, 0, False, False, False)
    tile, _, parts = next(iter(methods_for(shape, 132, False))).partition("/")
    height, width = map(int, tile.split("x"))
    assert height == rows
    assert outputs // width * int(parts or 1) >= 128


@pytest.mark.parametrize("format", SCHEMES)
def test_a_quantized_matrix_keeps_its_size(check, format):
    blocks = random_blocks(64, 256, format, check.generator)
    weight = check.kernels.pack_blocks(blocks, format)
    assert weight.data.nbytes + weight.heads.nbytes == blocks.nbytes


def test_adapters_of_different_ranks_share_a_batch(check):
    check.adapters(1032, 1048, ranks=(1, 256))


def test_a_width_that_is_no_multiple_of_8_is_refused_at_load(kernels):
    with pytest.raises(ValueError, match="multiples of 8, not 100"):
        kernels.pack(torch.zeros(8, 100))


def test_rows_of_the_wrong_width_are_refused(check):
    with pytest.raises(ValueError, match="x has 16 columns, and the weight 8 inputs"):
        check.kernels.linear(check.random(1, 16), check.kernels.pack(torch.zeros(8, 8)))

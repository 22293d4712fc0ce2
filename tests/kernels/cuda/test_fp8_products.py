"""Products that round their inputs to FP8, which --fast-products allows for FP8 weights."""

import pytest
import torch

from tests.support.direct_model import DirectModel, gap
from tests.support.families import write_family
from tests.support.host_cuda import HostGpu
from tokenloom_common.failures import StartupError
from tokenloom_executor.models.identity import arithmetic
from tokenloom_executor.weights.quantization import quantize
from tokenloom_kernels.blocks import dequantize
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.launcher import Launcher
from tokenloom_kernels.cuda.library_products import FP8_CAPABILITY, ROUND_ROWS, rounded_rows
from tokenloom_kernels.interface import WeightFormat
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_kernels.synthetic import random_blocks

FP8 = WeightFormat.FP8_128


@pytest.fixture
def check(gpu):
    if gpu.capability < FP8_CAPABILITY:
        pytest.skip("this GPU has no FP8 tensor cores")
    return Comparison(CudaKernels(torch.bfloat16, False, gpu, fast_products=True))


def test_every_half_is_rounded_as_torch_rounds_it(gpu, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.abs() <= 448]
    # A row for each value would be slow. Sorted, a row's codes can be compared in any order.
    x = torch.cat([values, values.new_zeros(-len(values) % 32)]).expand(3, -1).to(gpu.device)
    x = x * torch.tensor([[1], [0.37], [0]], dtype=dtype, device=gpu.device)
    launch = Launcher(gpu, dtype)
    codes, scales = launch.empty(*x.shape, dtype=torch.uint8), launch.empty(3, 1, dtype=torch.float32)
    launch(ROUND_ROWS, (3,), codes, scales, x, x.shape[1] // 8)
    got = codes.view(torch.float8_e4m3fn).float() * scales
    assert torch.equal(got.sort().values, rounded_rows(x).sort().values)


@pytest.mark.parametrize("inputs", [256, 96])
def test_many_rows_are_rounded_and_few_are_not(check, inputs):
    matrix, bias = quantize(check.random(48, inputs).cpu() / inputs**0.5, FP8), check.random(48).cpu()
    weight, x = check.kernels.pack_blocks(matrix.data, matrix.format, bias), check.random(131, inputs)
    floats = check.reference.pack(dequantize(matrix.data, matrix.format), bias)
    check.expect("linear", check.kernels.linear(x, weight), check.reference.linear(rounded_rows(x), floats))
    check.expect("linear", check.kernels.linear(x[:2], weight), check.reference.linear(x[:2].float(), floats))


def test_a_row_of_nan_spoils_no_other(check):
    matrix, x = quantize(check.random(16, 128).cpu(), FP8), check.random(128, 128)
    weight = check.kernels.pack_blocks(matrix.data, FP8)
    clean = check.kernels.linear(x, weight)
    x[0, 5], x[1, 9] = torch.nan, torch.inf
    got = check.kernels.linear(x, weight)
    assert not got[:2].isfinite().any() and torch.equal(got[2:], clean[2:])


def test_scales_that_change_along_a_row_keep_the_product_in_16_bits(check):
    assert check.kernels.pack_blocks(random_blocks(16, 256, FP8, check.generator), FP8).output_scales is None


@pytest.mark.parametrize(("fast", "reproducible"), [(False, False), (True, True)])
def test_nothing_is_rounded_unasked_or_under_reproducible_so_an_older_gpu_will_do(fast, reproducible):
    kernels = CudaKernels(torch.bfloat16, reproducible, HostGpu(capability=(8, 0)), fast_products=fast)
    assert kernels.pack_blocks(quantize(torch.ones(16, 128), FP8).data, FP8).output_scales is None


@pytest.mark.parametrize(("capability", "rounds"), [((8, 9), False), ((9, 0), True), ((10, 0), False)])
def test_a_float16_model_gets_fp8_products_only_where_torch_has_them(capability, rounds):
    kernels = CudaKernels(torch.float16, False, HostGpu(capability=capability), fast_products=True)
    weight = kernels.pack_blocks(quantize(torch.ones(16, 128), FP8).data, FP8)
    assert (weight.output_scales is not None) == rounds
    assert kernels.variant.split() == [CudaKernels.variant, *["fp8-products"] * rounds]


def test_a_gpu_too_old_for_fp8_products_is_refused_in_one_line(tiny_model):
    kernels = CudaKernels(torch.bfloat16, False, HostGpu(capability=(8, 6)), fast_products=True)
    with pytest.raises(
        StartupError, match=r"^.*need compute capability 8\.9.*has 8\.6: leave out --fast-products.*$"
    ):
        DirectModel(tiny_model, kernels, quantize="fp8")


class RoundingReference(ReferenceKernels):
    def linear(self, x, weight):
        return super().linear(rounded_rows(x) if weight.format.name.startswith("FP8") else x, weight)


@pytest.mark.large
def test_a_model_loses_no_more_than_the_rounding_does_in_plain_torch(tmp_path):
    folder = write_family(tmp_path, "qwen2", intermediate_size=128)
    fast = CudaKernels(torch.bfloat16, False, gpu := HostGpu(), fast_products=True)
    models = [
        DirectModel(folder, each, quantize="fp8") for each in (ReferenceKernels(), RoundingReference(), fast)
    ]
    exact, rounded, ours = (model.logprobs() for model in models)
    assert ROUND_ROWS in gpu.launched and "fp8-products" in arithmetic(models[2].model)
    assert gap(ours, exact) <= 2 * gap(rounded, exact)


@pytest.mark.parametrize(("inputs", "format"), [(256, FP8), (96, WeightFormat.FP8_32)])
def test_quantizing_at_load_keeps_each_weight_to_four_bits_whatever_its_rows_size(inputs, format):
    matrix = torch.randn(4, inputs, generator=torch.Generator().manual_seed(0))
    matrix *= torch.tensor([[1e-6], [1], [3e4], [0]])
    quantized, largest = quantize(matrix, FP8), matrix.abs().amax(1, keepdim=True)
    assert quantized.format is format
    # Half a last place, which for the subnormals is 2^-10 of 448.
    assert (
        (dequantize(quantized.data, format) - matrix).abs() <= matrix.abs() / 16 + largest / 448 / 1024
    ).all()

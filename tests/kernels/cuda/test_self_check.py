"""The start-up check passes on the kernels as written, and fails when they are broken."""

import pytest
import torch

from tests.support.cases import mostly_large
from tests.support.host_cuda import HostGpu, KernelFault, host_kernels
from tokenloom_kernels import self_check
from tokenloom_kernels.comparison import KernelMismatch
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.prefill_tuning import tune_prefill
from tokenloom_kernels.cuda.program import SOURCES, read_source
from tokenloom_kernels.cuda.tuner import Tuner
from tokenloom_kernels.interface import Heads, WeightFormat
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_kernels.self_check import check_kernels

HEADS = Heads(4, 2, 64, 0.125)


@pytest.mark.parametrize(
    ("dtype", "reproducible"),
    mostly_large([(torch.bfloat16, False), (torch.float16, True)], (torch.bfloat16, False)),
)
def test_the_kernels_pass(gpu, dtype, reproducible):
    check_kernels(CudaKernels(dtype, reproducible, gpu), HEADS)


def test_the_check_runs_every_kernel_file():
    gpu = HostGpu()
    kernels = CudaKernels(torch.bfloat16, False, gpu, fast_products=True)
    check_kernels(kernels, HEADS, [WeightFormat.FP8_128])
    kernels.prefill_tile, kernels.tuner = 16, Tuner(False, lambda _: 1)
    tune_prefill(kernels, HEADS)
    assert {program.name for program in gpu.launched} == {file.stem for file in SOURCES.glob("*.cu")}


@pytest.mark.parametrize(
    "operation",
    [
        *("embed", "linear", "logits", "add_adapters", "norm", "activate", "rotate_and_store", "attend"),
        *("grouped_linear", "fused_linear", "clamped_swiglu", "combine"),
        *("copy_rows", "copy_pages", "sample", "convolve", "delta_rule"),
    ],
)
def test_a_wrong_kernel_is_named(operation):
    kernels = ReferenceKernels()
    right = getattr(kernels, operation)
    if operation == "linear":
        kernels.logits = ReferenceKernels().logits
    in_place = operation in ("add_adapters", "rotate_and_store", "copy_rows", "copy_pages", "sample")
    setattr(kernels, operation, lambda *arguments: None if in_place else right(*arguments) * 1.01)
    with pytest.raises(KernelMismatch, match=f"kernel {operation} "):
        check_kernels(kernels, HEADS)


@pytest.mark.parametrize(
    "file",
    mostly_large(
        sorted(file.name for file in SOURCES.iterdir() if "__syncthreads();" in file.read_text()), "linear.cu"
    ),
)
def test_removing_a_files_barriers_is_noticed(file, monkeypatch):
    if not file.startswith(("linear", "widen")):
        # It takes half of the check's time.
        monkeypatch.setattr(self_check, "check_products", lambda *_: None)
    edits = {file: read_source(file).replace("__syncthreads();", "")}
    with pytest.raises((KernelMismatch, KernelFault)):
        for backwards in (False, True):
            check_kernels(host_kernels(backwards=backwards, edits=edits), HEADS)

import pytest
import torch

from tests.support.cases import mostly_large
from tests.support.host_cuda import HostGpu
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.gpu import NvidiaGpu


@pytest.fixture(
    params=[*mostly_large(["forwards", "backwards"], "backwards"), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def gpu(request):
    """The host's stand-in, with its threads in each order, and then the real thing.

    Tests that make their own stand-in run it forwards.
    """
    if request.param == "gpu":
        yield NvidiaGpu()
        return
    # This makes torch.empty fill with NaN, so an element that a kernel forgets can't pass by luck.
    torch._C._set_deterministic_algorithms(True)
    yield HostGpu(backwards=request.param == "backwards")
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def kernels(gpu):
    return CudaKernels(torch.bfloat16, False, gpu)


@pytest.fixture
def check(kernels):
    return Comparison(kernels)

"""Loading onto the CUDA kernels: run on the host, and on a GPU where there is one."""

import pytest
import torch

from tests.support.direct_model import PROMPT, DirectModel, expected_logprobs, gap
from tests.support.host_cuda import host_kernels
from tests.support.lora import PATTERNS, load_adapted, write_adapter
from tests.support.tiny_models import write_model
from tokenloom.v1.common_pb2 import Adapter
from tokenloom_common.failures import StartupError
from tokenloom_executor.adapters.store import AdapterStore
from tokenloom_kernels.cuda import CudaKernels


@pytest.fixture(scope="module", params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    return host_kernels() if request.param == "host" else CudaKernels(torch.bfloat16, False)


def test_an_adapter_is_off_by_at_most_twice_what_peft_in_bf16_is(kernels, tmp_path):
    folder, tokens = write_model(tmp_path / "model", dtype=torch.bfloat16), PROMPT[:24]
    reference = load_adapted(folder, write_adapter(folder, tmp_path / "a", use_rslora=True, **PATTERNS))
    exact = expected_logprobs(reference, tokens)
    narrow = expected_logprobs(reference.bfloat16(), tokens)
    direct = DirectModel(folder, kernels)
    store = AdapterStore(str(tmp_path), 1, direct.model)
    lease = store.acquire(Adapter(name="a")).result(60)
    assert gap(direct.logprobs(tokens, store, lease.slot), exact) <= 2 * gap(narrow, exact)


def test_a_width_that_the_kernels_cannot_take_stops_the_start(kernels, tmp_path):
    with pytest.raises(StartupError, match="multiples of 8, not 100"):
        DirectModel(write_model(tmp_path, intermediate_size=100), kernels)

"""Models on the FP8 KV cache."""

import pytest
import torch

from tests.support.direct_model import PROMPT, DirectModel, gap
from tests.support.families import without_choices, write_family
from tests.support.host_cuda.executor import cuda_stack
from tests.support.served_logprobs import generate
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.assembly import choose_kernels
from tokenloom_executor.models.identity import arithmetic
from tokenloom_executor.running.kv_cache import KvCache
from tokenloom_executor.scheduling.plan import CopySlots
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.reference import ReferenceKernels


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("gemma3_text", marks=pytest.mark.large)])
def test_a_model_loses_no_more_than_the_format_costs_plain_torch(gpu, tmp_path, family):
    folder = write_family(tmp_path, family, **without_choices(family))
    sets = ReferenceKernels(), ReferenceKernels("cpu", torch.bfloat16, True)
    exact, plain = (DirectModel(folder, kernels).logprobs() for kernels in sets)
    ours = DirectModel(folder, CudaKernels(torch.bfloat16, False, gpu, fp8_cache=True))
    assert gap(ours.logprobs(), exact) <= 2 * gap(plain, exact)
    assert "kv=float8_e4m3fn" in arithmetic(ours.model)


def test_a_key_that_moves_saturates_and_a_value_keeps_its_bits(gpu, tiny_model):
    kernels = CudaKernels(torch.bfloat16, False, gpu, fp8_cache=True)
    cache = KvCache(DirectModel(tiny_model, kernels).model, 1, 16)
    cache.tensor.fill_(448)
    cache.copy_slots(CopySlots(0, [2], [3], -1))
    keys, values = (part[:, 0, 2].float() for part in kernels.by_slot(cache.tensor))
    assert keys.max() == 448 and keys.min() < 0 and (values == 448).all()


@pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, marks=pytest.mark.large), pytest.param(True, marks=pytest.mark.gpu)]
)
def test_a_served_answer_is_the_same_from_cached_pages(tiny_model, on_gpu):
    flags = "--fp8-kv-cache", "--reproducible", "--kv-pages", 20, "--max-batch-tokens", 40
    with cuda_stack(tiny_model, on_gpu, *flags) as service:
        cold, cached = (generate(service, prompt=PROMPT, seed=1) for _ in range(2))
    assert cached.usage.cached_tokens and cached.choices == cold.choices


def test_the_cpu_kernels_refuse_it(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    with pytest.raises(StartupError, match="--fp8-kv-cache needs a GPU"):
        choose_kernels(ExecutorSettings(model="any", device="cpu", fp8_kv_cache=True))

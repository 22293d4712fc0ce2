"""Whole models on the CUDA kernels. The bound is twice the error that transformers has in the same type."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel

from tests.support.cases import mostly_large
from tests.support.direct_model import PROMPT, DirectModel, expected_logprobs, gap
from tests.support.families import FEATURES, without_choices, write_family
from tests.support.host_cuda import HostGpu
from tests.support.host_cuda.executor import cuda_stack
from tests.support.lora import write_adapter
from tests.support.served_logprobs import generate, served_gap
from tests.support.tiny_models import load_reference, reference_logprobs
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.reference import ReferenceKernels

HOST_AND_GPU = pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, id="host"), pytest.param(True, marks=pytest.mark.gpu, id="gpu")]
)


def kernels_on(on_gpu, dtype):
    return CudaKernels(dtype, False, None if on_gpu else HostGpu())


@HOST_AND_GPU
@pytest.mark.parametrize(
    ("family", "dtype"),
    mostly_large(
        [*((family, torch.bfloat16) for family in FEATURES), ("gpt2", torch.float16)],
        *((family, torch.bfloat16) for family in ("llama", "gpt_oss", "deepseek_v3", "qwen3_5_text")),
    ),
)
def test_every_family_is_as_close_as_transformers(tmp_path, on_gpu, family, dtype):
    folder = write_family(tmp_path, family, **without_choices(family))
    exact = expected_logprobs(load_reference(folder))
    allowed = 2 * gap(expected_logprobs(load_reference(folder, dtype)), exact)
    assert gap(DirectModel(folder, kernels_on(on_gpu, dtype)).logprobs(), exact) <= allowed


@HOST_AND_GPU
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "granite"])
def test_few_rows_through_fused_products_are_as_close_as_transformers(tmp_path, on_gpu, family):
    folder, tokens = write_family(tmp_path, family), PROMPT[:4]
    exact = expected_logprobs(load_reference(folder), tokens)
    allowed = 2 * gap(expected_logprobs(load_reference(folder, torch.bfloat16), tokens), exact)
    assert gap(DirectModel(folder, kernels_on(on_gpu, torch.bfloat16)).logprobs(tokens), exact) <= allowed


@HOST_AND_GPU
@pytest.mark.parametrize("format", mostly_large(["q8_0", "q4_0"], "q8_0"))
def test_a_quantized_model_is_as_close_as_plain_torch(tmp_path, on_gpu, format):
    folder = write_family(tmp_path, "qwen2", intermediate_size=128)
    sets = [ReferenceKernels(), ReferenceKernels(dtype=torch.bfloat16), kernels_on(on_gpu, torch.bfloat16)]
    exact, plain, ours = (DirectModel(folder, kernels, quantize=format).logprobs() for kernels in sets)
    assert gap(ours, exact) <= 2 * gap(plain, exact)


def transformers_gap(response, exact, narrow, prompt):
    """Over the same entries as `served_gap`."""
    (choice,) = response.choices
    errors = reference_logprobs(exact, prompt, choice.token_ids) - reference_logprobs(
        narrow, prompt, choice.token_ids
    )
    ids = torch.tensor([[entry.token_id for entry in (drawn, *drawn.top)] for drawn in choice.logprobs])
    return float(errors.gather(1, ids).abs().max())


@pytest.mark.parametrize(
    ("on_gpu", "reproducible"),
    [(False, True), *(pytest.param(True, value, marks=pytest.mark.gpu) for value in (True, False))],
)
def test_generation_through_both_processes(tiny_model, tmp_path, on_gpu, reproducible):
    write_adapter(tiny_model, tmp_path / "tuned")
    flags = ["--kv-pages", 20, "--max-batch-tokens", 40, "--adapter-dir", tmp_path]
    calls = [{"prompt": PROMPT[start:], "seed": start} for start in (0, 30, 60, 87)]
    calls[1]["adapter"] = {"name": "tuned"}
    with cuda_stack(tiny_model, on_gpu, *flags, *["--reproducible"] * reproducible) as service:
        with ThreadPoolExecutor() as pool:
            together = list(pool.map(lambda call: generate(service, **call), calls))
        alone = [generate(service, **call, cache_salt="cold") for call in calls]
        cached = generate(service, **calls[-1], cache_salt="cold")

    ours, theirs = [], []
    for call, response in zip(calls, together, strict=True):
        exact, narrow = (load_reference(tiny_model, dtype) for dtype in (torch.float32, torch.bfloat16))
        if "adapter" in call:
            exact, narrow = (PeftModel.from_pretrained(base, tmp_path / "tuned") for base in (exact, narrow))
        ours.append(served_gap(response, exact, call["prompt"]))
        theirs.append(transformers_gap(response, exact, narrow, call["prompt"]))
    assert max(ours) <= 2 * max(theirs)
    assert cached.usage.cached_tokens == len(calls[-1]["prompt"])
    if reproducible:
        assert [one.choices for one in [*alone, cached]] == [one.choices for one in [*together, together[-1]]]

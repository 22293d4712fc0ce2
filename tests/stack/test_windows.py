"""A model whose windowed layers give their pages back, through both processes."""

import random

import pytest

from tests.support.calls import SECONDS, at_once
from tests.support.direct_model import TOLERANCE
from tests.support.families import write_family
from tests.support.host_cuda.executor import cuda_stack
from tests.support.processes import stack
from tests.support.served_logprobs import generate, scored_request, served_gap
from tests.support.tiny_models import VOCAB_SIZE, load_reference
from tokenloom.v1 import inference_pb2 as pb

PAGES = 16
TEXT = random.Random(0).choices(range(3, VOCAB_SIZE), k=900)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    shape = {"num_hidden_layers": 6, "layer_types": None, "max_position_embeddings": 4096}
    return write_family(tmp_path_factory.mktemp("gemma"), "gemma3_text", sliding_window=24, **shape)


@pytest.fixture(scope="module")
def cramped(gemma):
    with stack(gemma, "--kv-pages", PAGES, "--max-batch-tokens", 40, "--speculate", "ngram") as service:
        yield service


def test_a_context_of_four_times_the_pool_matches_transformers(gemma, cramped):
    assert cramped.inference.ListModels(pb.ListModelsRequest()).models[0].context_length > 4 * PAGES * 16
    prompt = (TEXT * 2)[: 4 * PAGES * 16]
    assert served_gap(generate(cramped, prompt), load_reference(gemma), prompt) < TOLERANCE


def test_the_same_bits_from_the_cache_in_company_and_after_preemption(gemma, cramped):
    prompts = [TEXT[:length] for length in (200, 200, 203, 208, 260, 64)] + [TEXT[300:420], TEXT[:9] * 12]
    messages = [scored_request(prompt, 150, seed=seed) for seed, prompt in enumerate(prompts)]
    messages[-1].sampling.temperature = 0
    with stack(gemma, "--kv-pages", 256) as roomy:
        cold = [pb.GenerateRequest(cache_salt=str(number)) for number in range(len(messages))]
        for salted, message in zip(cold, messages, strict=True):
            salted.MergeFrom(message)
        expected = [roomy.inference.Generate(message, timeout=SECONDS).choices for message in cold]
        warm = [roomy.inference.Generate(message, timeout=SECONDS) for message in messages]
    assert [response.usage.cached_tokens for response in warm] == [0, 200, 192, 192, 208, 48, 0, 0]
    assert [response.choices for response in warm] == expected

    before = cramped.stats().preemptions
    assert [response.choices for response in at_once(cramped, messages * 2)] == expected * 2
    assert cramped.stats().preemptions > before


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_same_bits_on_cuda_when_given_back_pages_are_cached(gemma, on_gpu):
    with cuda_stack(
        gemma, on_gpu, "--kv-pages", PAGES, "--max-batch-tokens", 40, "--reproducible"
    ) as service:
        generate(service, TEXT[:100], max_tokens=1)
        warm = generate(service, TEXT[:110], max_tokens=4)
        cold = generate(service, TEXT[:110], max_tokens=4, cache_salt="cold")
    assert (warm.usage.cached_tokens, cold.usage.cached_tokens) == (96, 0)
    assert warm.choices == cold.choices

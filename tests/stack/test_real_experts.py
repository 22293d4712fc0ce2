"""The smallest published model with experts, through both processes."""

import psutil
import pytest
import torch
from torch.nn import functional
from transformers import AutoTokenizer

import tokenloom
from tests.support.calls import request
from tests.support.direct_model import TOLERANCE, DirectModel, expected_logprobs, gap
from tests.support.processes import stack
from tests.support.served_logprobs import scored_request
from tests.support.tiny_models import load_reference, reference_logprobs

pytestmark = pytest.mark.large

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
PAGES = 256
WEIGHT_BYTES = 2 * 1_334_628_352
POOL_BYTES = PAGES * 16 * 24 * 2 * 8 * 64 * 2
SECONDS = 600


@pytest.fixture(scope="module")
def service():
    with stack(GRANITE, "--kv-pages", PAGES) as service:
        yield service


def test_it_chats(service):
    with tokenloom.Client(service.address) as client:
        assert "Paris" in client.generate(CHAT, temperature=0, max_tokens=24).text


def test_it_is_as_close_to_transformers_as_float16_keys_and_values_allow(service, monkeypatch):
    """Rounding those alone moves this model by more than the usual tolerance, and tips some near ties."""
    tokenizer, reference = AutoTokenizer.from_pretrained(GRANITE), load_reference(GRANITE)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert gap(DirectModel(GRANITE).logprobs(prompt), expected_logprobs(reference, prompt)) < TOLERANCE

    (choice,) = service.inference.Generate(scored_request(prompt), timeout=SECONDS).choices
    ids = torch.tensor([[each.token_id for each in drawn.top] for drawn in choice.logprobs])
    served = torch.tensor([[each.logprob for each in drawn.top] for drawn in choice.logprobs])
    exact = reference_logprobs(reference, prompt, choice.token_ids).gather(1, ids)
    attend = functional.scaled_dot_product_attention

    def attend_rounded(queries, keys, values, **options):
        return attend(queries, keys.half().float(), values.half().float(), **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attend_rounded)
    rounded = reference_logprobs(reference, prompt, choice.token_ids).gather(1, ids)
    assert (served - exact).abs().mean() < 2 * (rounded - exact).abs().mean()


@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak from /proc")
def test_sixteen_streams_get_the_bits_of_one_in_little_memory(service):
    prompts = [range(100 * stream, 100 * stream + 64) for stream in range(16)]
    fields = {"stopping": {"ignore_eos": True}, "logprobs": 0, "seed": 1}
    calls = [service.inference.Generate.future(request(prompt, 8, **fields)) for prompt in prompts]
    together = [call.result().choices for call in calls]
    alone = service.inference.Generate(request(prompts[9], 8, cache_salt="cold", **fields), timeout=SECONDS)
    assert alone.choices == together[9]
    assert service.peak_memory()["executor"] < WEIGHT_BYTES + POOL_BYTES + 600e6

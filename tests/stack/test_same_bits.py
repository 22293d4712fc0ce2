"""A seeded request's tokens and log-probabilities are equal to the bit, whatever else happens."""

import random

import pytest

from tests.support.calls import SECONDS, at_once, refusal, request
from tests.support.processes import stack, wait_until
from tokenloom.v1 import admin_pb2
from tokenloom.v1 import inference_pb2 as pb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.2, "top_p": 0.9},
    {"frequency_penalty": 0.7, "top_k": 40},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "min_p": 0.05},
]


@pytest.fixture(scope="module")
def cramped():
    with stack(MODEL, "--kv-pages", 20, "--max-batch-tokens", 24) as service:
        yield service


def eight_requests():
    rng = random.Random(0)
    prompts = [[rng.randrange(100, 40_000) for _ in range(n)] for n in (32, 37, 3, 16, 50, 3, 21, 64)]
    return [
        request(prompt, 40, seed, SETTINGS[seed % 4], {"ignore_eos": True}, logprobs=2)
        for seed, prompt in enumerate(prompts)
    ]


def test_alone_cached_batched_chunked_and_preempted(smol_stack, cramped):
    messages = eight_requests()
    smol_stack.admin.ClearPrefixCache(admin_pb2.ClearPrefixCacheRequest())
    alone = [smol_stack.inference.Generate(message, timeout=SECONDS) for message in messages]
    assert [response.usage.cached_tokens for response in alone] == [0] * 8
    expected = [response.choices for response in alone]

    cached = at_once(smol_stack, messages)
    assert [r.usage.cached_tokens for r in cached] == [len(m.prompt.tokens.ids) for m in messages]
    assert [response.choices for response in cached] == expected

    smol_stack.admin.ClearPrefixCache(admin_pb2.ClearPrefixCacheRequest())
    unseeded = pb.GenerateRequest(prompt={"text": "Anything"}, stopping={"max_tokens": 30})
    assert [response.choices for response in at_once(smol_stack, [*messages, unseeded])[:8]] == expected

    squeezed = at_once(cramped, messages)
    assert cramped.stats().preemptions > 0
    assert [response.choices for response in squeezed] == expected
    assert [response.usage for response in squeezed] == [response.usage for response in alone]


def test_the_context_is_capped_to_the_pool(cramped):
    assert cramped.inference.ListModels(pb.ListModelsRequest()).models[0].context_length == 320
    assert refusal(cramped.inference.Generate, request([9] * 320))[0] == (
        "INVALID_ARGUMENT",
        "CONTEXT_OVERFLOW",
    )
    choice = cramped.inference.Generate(request([9] * 317, 9, stopping={"ignore_eos": True})).choices[0]
    assert (len(choice.token_ids), choice.finish_reason) == (3, pb.FINISH_REASON_CONTEXT_FULL)


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_a_call_that_ends_early_stops_its_work_and_frees_its_pages(cramped, ending):
    before = cramped.stats().computed_tokens
    message = request(range(500, 540), 270, n=3, stopping={"ignore_eos": True}, cache_salt=ending)
    call = cramped.inference.GenerateStream(message, timeout=1 if ending == "deadline" else SECONDS)
    wait_until(lambda: cramped.stats().computed_tokens > before)
    if ending == "cancel":
        call.cancel()
    wait_until(lambda: not ((now := cramped.stats()).running or now.waiting or now.held_pages))
    assert cramped.stats().computed_tokens - before < 40 + 3 * 269

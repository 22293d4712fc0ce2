"""Every family, and a GGUF file alone, through the real two-process stack."""

import re

import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import tokenloom
from tests.support.calls import SECONDS, at_once, request
from tests.support.direct_model import PROMPT, TOLERANCE
from tests.support.families import FEATURES, edited
from tests.support.forked import forked_stack
from tests.support.gguf_weights import as_type, write_gguf
from tests.support.processes import stack
from tests.support.served_logprobs import generate, scored_request, served_gap
from tests.support.tiny_models import load_reference, write_model
from tokenloom.v1 import admin_pb2
from tokenloom.v1 import inference_pb2 as pb

# Several chunks to a prompt, none of them whole pages.
FLAGS = ["--kv-pages", 16, "--max-batch-tokens", 24]


@pytest.fixture(scope="module", params=FEATURES)
def served(request, family_folder):
    folder = family_folder(request.param)
    with forked_stack(folder, *FLAGS, "--speculate", "ngram") as service:
        yield service, load_reference(folder)


def test_a_served_family_matches_transformers(served):
    service, reference = served
    assert served_gap(generate(service), reference) < TOLERANCE


def test_it_gives_the_same_bits_alone_cached_in_a_crowd_and_scored(served):
    service, _ = served
    prompts = [[10 + seed, *PROMPT[: 20 + 3 * seed]] for seed in range(4)]
    # The bias makes the output repeat itself, so that tokens are drafted, kept and rejected.
    sampling = {"logit_bias": {7: 9, 8: 7}}
    messages = [scored_request(prompt, 60, sampling=sampling) for prompt in prompts]
    alone = [service.inference.Generate(message, timeout=SECONDS).choices for message in messages]
    cached = service.inference.Generate(messages[-1], timeout=SECONDS)
    assert (cached.choices, cached.usage.cached_tokens) == (alone[-1], len(prompts[-1]))
    service.admin.ClearPrefixCache(admin_pb2.ClearPrefixCacheRequest())
    assert [response.choices for response in at_once(service, messages * 2)] == alone * 2
    assert service.stats().preemptions

    (drawn,) = alone[0]
    forced = {
        "prompt": {"tokens": {"ids": prompts[0]}},
        "continuations": [{"tokens": {"ids": drawn.token_ids}}],
    }
    scored = service.inference.Score(pb.ScoreRequest(**forced, top_logprobs=20), timeout=SECONDS)
    assert scored.results[0].tokens == drawn.logprobs


def test_it_embeds_and_obeys_a_constraint(served):
    service, reference = served
    message = pb.EmbedRequest(inputs=[{"tokens": {"ids": PROMPT}}], pooling=pb.POOLING_MEAN, normalize=False)
    (vector,) = service.inference.Embed(message, timeout=SECONDS).embeddings
    with torch.no_grad():
        expected = reference.base_model(torch.tensor([PROMPT])).last_hidden_state[0].mean(0)
    assert list(vector.values) == pytest.approx(expected.tolist(), abs=TOLERANCE)
    answer = service.inference.Generate(request(constraint={"regex": "[a-c]{3}!"}), timeout=SECONDS)
    assert re.fullmatch("[a-c]{3}!", answer.choices[0].text)


def test_a_config_that_claims_a_million_positions_costs_no_memory(tmp_path):
    """A full rotary table would take 500 MB, and the pool is large enough to hold such a context."""
    short = write_model(tmp_path / "short", head_dim=128, num_key_value_heads=1, num_hidden_layers=1)
    peaks = []
    for folder in short, edited(short, tmp_path / "long", max_position_embeddings=1_024_000):
        with stack(folder, "--kv-pages", 64_000) as service, tokenloom.Client(service.address) as client:
            generate(service)
            peaks.append(service.peak_memory()["executor"])
            (model,) = client.list_models()
    assert model.context_length == 1_024_000
    assert peaks[1] - peaks[0] < 50e6


def test_a_quantized_gguf_is_enough_on_its_own(tmp_path):
    twin = write_model(tmp_path / "twin", intermediate_size=96)
    path = write_gguf(twin, tmp_path / "model.gguf", as_type(GgmlType.Q8_0))
    with forked_stack(path, *FLAGS) as service, tokenloom.Client(service.address) as client:
        response = generate(service)
        chat = client.tokenize([{"role": "user", "content": "the lazy dog"}])
    rendered = "<|im_start|>user\nthe lazy dog<|im_end|>\n<|im_start|>assistant\n"
    assert chat == Tokenizer.from_file(str(twin / "tokenizer.json")).encode(rendered).ids
    assert (
        served_gap(response, AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)) < TOLERANCE
    )

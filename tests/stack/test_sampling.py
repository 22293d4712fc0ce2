"""Each field of Sampling reaches the sampler, judged by transformers."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.calls import SECONDS, request
from tests.support.processes import stack
from tests.support.tiny_models import EOS_ID, VOCAB_SIZE, load_reference, reference_logprobs, write_model
from tokenloom.v1 import inference_pb2 as pb

PROMPT = [40, 41, 42, 43, 44]


@pytest.fixture(scope="module")
def reference(tiny_model):
    return load_reference(tiny_model)


def generate(service, *arguments, **fields):
    return service.inference.Generate(request(*arguments, **fields), timeout=SECONDS).choices


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        ({"temperature": 0.5, "top_k": 6}, [TopKLogitsWarper(6)]),
        ({"temperature": 0.4, "top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"temperature": 0.7, "min_p": 0.3}, [MinPLogitsWarper(0.3)]),
    ],
)
def test_first_tokens_have_the_right_frequencies(tiny_stack, reference, sampling, warpers):
    scores = reference_logprobs(reference, PROMPT, [0]) / sampling["temperature"]
    for warper in warpers:
        scores = warper(None, scores)
    chances = scores[0].double().softmax(-1)
    counts = Counter(
        choice.token_ids[0]
        for seed in range(4)
        for choice in generate(tiny_stack, PROMPT, 1, seed, sampling, n=250)
    )
    kept = chances.nonzero()[:, 0].tolist()
    assert len(kept) > 2
    assert set(counts) <= set(kept)
    assert chisquare([counts[token] for token in kept], chances[kept] * 1000).pvalue > 0.001


def test_penalties_and_bias_follow_their_definitions(tiny_stack, reference):
    bias = {40: 6.0, 77: 9.0, 78: 7.0}
    sampling = {
        "temperature": 0,
        "repetition_penalty": 1.2,
        "presence_penalty": 0.8,
        "frequency_penalty": 0.6,
    }
    output = generate(tiny_stack, PROMPT, 40, 0, {**sampling, "logit_bias": bias}, {"ignore_eos": True})[
        0
    ].token_ids
    with torch.no_grad():
        logits = reference(torch.tensor([[*PROMPT, *output]])).logits[0, len(PROMPT) - 1 : -1]
    assert max(Counter(output).values()) > 2
    for place, (token, scores) in enumerate(zip(output, logits, strict=True)):
        scores[list(bias)] += torch.tensor(list(bias.values()))
        scores = RepetitionPenaltyLogitsProcessor(1.2)(
            torch.tensor([[*PROMPT, *output[:place]]]), scores[None]
        )[0]
        for earlier, count in Counter(output[:place]).items():
            scores[earlier] -= 0.8 + 0.6 * count
        assert scores[token] > scores.max() - 0.01


def test_min_tokens_masks_an_ending_that_the_model_insists_on(tiny_stack):
    choice = generate(tiny_stack, PROMPT, 30, 0, {"logit_bias": {EOS_ID: 100}}, {"min_tokens": 7})[0]
    assert (list(choice.token_ids).index(EOS_ID), choice.finish_reason) == (7, pb.FINISH_REASON_STOP)


@pytest.mark.parametrize("extreme", [{"temperature": 1e-44}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1}])
def test_extreme_settings_are_greedy(tiny_stack, extreme):
    assert generate(tiny_stack, PROMPT, 10, 0, extreme) == generate(
        tiny_stack, PROMPT, 10, 0, {"temperature": 0}
    )


def test_choices_differ_and_do_not_depend_on_n(tiny_stack):
    three = generate(tiny_stack, PROMPT, 10, n=3, sampling={"top_k": 2**32 - 1})
    assert len({tuple(choice.token_ids) for choice in three}) == 3
    assert generate(tiny_stack, PROMPT, 10, n=2) == three[:2]


def test_ids_that_the_tokenizer_lacks_are_counted_but_never_drawn(tmp_path):
    model = write_model(tmp_path, vocab_size=8 * VOCAB_SIZE)
    with stack(model) as service:
        choice = generate(service, PROMPT, 20, 0, {"temperature": 0}, {"ignore_eos": True}, logprobs=3)[0]
    expected = reference_logprobs(load_reference(model), PROMPT, choice.token_ids)
    assert expected.argmax(-1).max() >= VOCAB_SIZE
    assert list(choice.token_ids) == expected[:, :VOCAB_SIZE].argmax(-1).tolist()
    assert [token.logprob for token in choice.logprobs] == pytest.approx(
        expected[:, :VOCAB_SIZE].amax(-1).tolist(), abs=0.03
    )

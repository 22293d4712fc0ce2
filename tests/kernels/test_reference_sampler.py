"""The samplers against transformers' processors, by frequency."""

import math

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from tests.support.cpu_kernels import REFERENCE, cpu, draw, draw_keys, noise
from tokenloom_kernels.layout import NO_TOKEN, split_mix

LOGITS = noise(1, 24) * 1.5
PROMPT, OUTPUT = [0, 1, 2, 2, 9], [2, 3, 3, 3, 20]
SETTINGS = [
    {},
    {"temperature": 0.6, "top_k": 5},
    {"temperature": 1.7, "top_p": 0.8},
    {"min_p": 0.1, "repetition_penalty": 1.8},
    {"presence_penalty": 0.7, "frequency_penalty": -0.6, "allowed": range(1, 22)},
    {"temperature": 1.3, "top_k": 12, "top_p": 0.85, "min_p": 0.2, "bias": {4: 2.0, 6: -math.inf}},
]


def expected_shares(settings):
    scores, history = LOGITS.clone(), torch.tensor([PROMPT + OUTPUT])
    for id, bias in settings.get("bias", {}).items():
        scores[0, id] += bias
    scores[0, [id for id in range(24) if id not in settings.get("allowed", range(24))]] = -math.inf
    scores = transformers.RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))(
        history, scores
    )
    counts = torch.tensor(OUTPUT).bincount(minlength=24)
    scores -= counts * settings.get("frequency_penalty", 0) + (counts > 0) * settings.get(
        "presence_penalty", 0
    )
    warpers = [
        transformers.TemperatureLogitsWarper(settings.get("temperature", 1.0)),
        transformers.TopKLogitsWarper(settings.get("top_k", 24)),
        transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
        transformers.MinPLogitsWarper(settings.get("min_p", 0.0)),
    ]
    return transformers.LogitsProcessorList(warpers)(history, scores)[0].double().softmax(0).numpy()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(
    ("kernels", "draws"), [(lambda: REFERENCE, 3000), (cpu, 100_000)], ids=["reference", "cpu"]
)
def test_tokens_are_drawn_as_often_as_transformers_would(kernels, draws, settings):
    tokens = draw(kernels(), LOGITS.repeat(draws, 1), prompt=PROMPT, output=OUTPUT, **settings)["token"]
    counts, shares = np.bincount(tokens, minlength=24), expected_shares(settings)
    assert not counts[shares == 0].any()
    assert chisquare(counts[shares > 0], draws * shares[shares > 0]).pvalue > 1e-3


def test_logprobs_ignore_the_settings_and_list_only_real_tokens():
    result = draw(REFERENCE, LOGITS, temperature=0.2, bias={5: 50}, token_count=10, logprob_count=4)[0]
    logprobs = LOGITS[0].log_softmax(0)
    best = logprobs[:10].topk(3)
    assert (result["token"], result["top_ids"][:3].tolist()) == (5, best.indices.tolist())
    np.testing.assert_allclose(
        [result["logprob"], *result["top_logprobs"][:3]], [logprobs[5], *best.values], 1e-6
    )


def test_ties_go_to_the_lower_id():
    logits = torch.tensor([[0.0, 2, 2, 2]]).repeat(100, 1)
    assert set(draw(REFERENCE, logits, temperature=0)["token"]) == {1}
    assert set(draw(REFERENCE, logits, top_k=2)["token"]) == {1, 2}


def test_nothing_is_drawn_from_bad_logits_or_an_empty_choice():
    logits = torch.tensor([[0, torch.nan], [0, torch.inf], [0, -torch.inf]])
    assert draw(REFERENCE, logits, allowed=[1])["token"].tolist() == [NO_TOKEN] * 3


def test_the_generator_is_splitmix64():
    first_outputs = split_mix(np.zeros(2, np.uint64), np.arange(2, dtype=np.uint64))
    assert first_outputs.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_no_two_seeds_choices_or_positions_share_a_key():
    assert len(set(draw_keys(*np.indices((30, 30, 30), np.uint64).reshape(3, -1)))) == 30**3

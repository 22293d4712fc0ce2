import math
import random

import numpy as np
import pytest
import torch

from tests.support.cases import mostly_large
from tokenloom_kernels.layout import NO_TOKEN, SAMPLE_RESULT
from tokenloom_kernels.synthetic import Draw, make_settings


def tokens(kernels, logits, draws):
    settings, lists = make_settings(draws, logits.shape[1], kernels.device)
    results = torch.zeros(len(draws), SAMPLE_RESULT.itemsize // 4, dtype=torch.int32, device=kernels.device)
    kernels.sample(logits.to(kernels.device), settings, lists, results)
    return results[:, 0].tolist()


def random_draw(chance, vocabulary):
    count = chance.choice([vocabulary, vocabulary - 7, 40])
    options = {
        "temperature": [0, 0.3, 1, 5],
        "top_p": [1e-6, 0.2, 0.9],
        "top_k": [1, 5, 300, 10**6],
        "min_p": [0.01, 0.5, 1],
        "repetition_penalty": [0.2, 3],
        "presence_penalty": [-2, 2],
        "frequency_penalty": [-1, 1],
        "logprob_count": [1, 2, 65],
    }
    numbers = {name: chance.choice(values) for name, values in options.items() if chance.random() < 0.5}
    return Draw(
        numbers | {"key": chance.getrandbits(64), "token_count": count},
        bias={
            token: chance.choice([-math.inf, -3, 6])
            for token in chance.sample(range(40), chance.choice([0, 9]))
        },
        prompt=chance.choices(range(vocabulary), k=chance.choice([0, 1500])),
        output=chance.choices(range(40), k=chance.choice([0, 30])),
        allowed=chance.choice([None, None, chance.sample(range(count), 20)]),
    )


@pytest.mark.parametrize(
    ("vocabulary", "rows"), mostly_large([(50, 30), (4999, 60), (128256, 4)], (50, 30), (4999, 60))
)
@pytest.mark.parametrize("ties", [False, True])
def test_every_row_draws_what_the_reference_draws(check, vocabulary, rows, ties):
    chance = random.Random(vocabulary + ties)
    logits = check.random(rows, vocabulary + 3, dtype=torch.float32)[:, 3:] * 3
    check.sample(logits.round() if ties else logits, [random_draw(chance, vocabulary) for _ in range(rows)])


@pytest.mark.parametrize("vocabulary", [255, 257, 2048, 140_001])
def test_the_best_ids_may_crowd_one_chunk_or_lie_at_the_end(check, vocabulary):
    logits = check.random(5, vocabulary, dtype=torch.float32)
    logits[:, -40:] += 9
    logits[:, : vocabulary // 2] = -math.inf
    numbers = [{"top_k": 30}, {"top_k": 200, "top_p": 0.9}, {"top_p": 0.1}, {"min_p": 0.7}]
    draws = [Draw(each | {"logprob_count": 65}) for each in numbers]
    check.sample(
        logits, [*draws, Draw(bias={vocabulary - 1: 5}, output=range(vocabulary - 9, vocabulary - 1))]
    )


def test_a_rows_results_have_the_same_bits_in_any_batch(check, kernels):
    logits = check.random(4, 5000, dtype=torch.float32)
    settings, lists = make_settings([Draw({"top_p": 0.7, "logprob_count": 9})] * 4, 5000, kernels.device)
    together, alone = lists.new_zeros(2, 4, SAMPLE_RESULT.itemsize // 4)
    kernels.sample(logits, settings, lists, together)
    for row in range(4):
        kernels.sample(logits[row, None], settings[row, None], lists, alone[row, None])
    assert torch.equal(together, alone)


def test_equal_logits_are_cut_by_id(check):
    draws = [Draw({"top_k": 3, "logprob_count": 5}), Draw({"top_p": 0.0123}), Draw({"temperature": 0})]
    check.sample(check.random(9, 3000, dtype=torch.float32) * 0, 3 * draws)


def test_extreme_settings_draw_what_the_reference_draws(check):
    draws = [
        Draw({"temperature": 1e-30}),
        Draw({"temperature": 1e-44}),
        Draw({"temperature": 3e38}, allowed=[3, 50]),
        Draw({"top_p": 1e-44}),
        Draw({"token_count": 90}, bias={95: 50, -1: 50, 10**9: 50}, prompt=[-1], output=[-7, 95, 10**9]),
        Draw(bias={7: 3e38, 8: -3e38}),
        Draw({"frequency_penalty": -3e38}, output=[5, 5, 5]),
        Draw({"frequency_penalty": 3e38}, output=[5, 5, 5], allowed=[5]),
        Draw({"repetition_penalty": 2e-38, "temperature": 0}, prompt=range(100)),
    ]
    check.sample(check.random(len(draws), 100, dtype=torch.float32), draws)


def test_a_row_with_nothing_to_draw_harms_no_other(kernels):
    logits = torch.zeros(6, 2000)
    logits[0, 1999], logits[1, 3], logits[2], logits[5, 77] = math.nan, math.inf, -math.inf, 50
    draws = [Draw({"token_count": 10}), Draw(), Draw(), Draw(allowed=[]), Draw({"token_count": 0}), Draw()]
    assert tokens(kernels, logits, draws) == [NO_TOKEN] * 5 + [77]


def test_frequencies_follow_the_nucleus(kernels):
    rows = 20_000 if kernels.device.type == "cuda" else 300
    shares = np.array([0.05, 0.4, 0.15, 0.3, 0.1])
    logits = torch.tensor(shares).log().float().repeat(rows, 1)
    counts = np.bincount(tokens(kernels, logits, [Draw({"top_p": 0.8})] * rows), minlength=5)
    assert counts[0] == counts[4] == 0
    expected = shares[1:4] / 0.85 * rows
    # The p-value of chi-squared with two degrees of freedom.
    assert math.exp(-((counts[1:4] - expected) ** 2 / expected).sum() / 2) > 1e-3

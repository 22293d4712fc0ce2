import math
import random

import numpy as np
import pytest
import torch

from tests.support.cpu_kernels import REFERENCE, cpu, draw, noise
from tokenloom_kernels.layout import NO_TOKEN


def random_settings(chance, width):
    count = chance.choice([width, max(1, width - 5)])
    some_ids = lambda limit: chance.choices(range(limit), k=chance.choice([0, 3, 200]))  # noqa: E731
    return {
        "token_count": count,
        "temperature": chance.choice([0, 1e-30, 0.3, 1, 1, 2, 1e30]),
        "top_k": chance.choice([0, 0, 1, 5, 40, 10**6]),
        "top_p": chance.choice([1, 1, 1e-9, 0.31, 0.93]),
        "min_p": chance.choice([0, 0, 0.05, 1]),
        "repetition_penalty": chance.choice([1, 1.3, 0.5, 1e38]),
        "presence_penalty": chance.choice([0, 1.5, -2]),
        "frequency_penalty": chance.choice([0, 0.4, -0.1]),
        "logprob_count": chance.choice([0, 1, 6, 65]),
        "bias": {id: chance.choice([-math.inf, 2, -2]) for id in some_ids(count)},
        "allowed": chance.choice([None, None, some_ids(width)]),
        "prompt": some_ids(width),
        "output": some_ids(count),
    }


@pytest.mark.parametrize(("width", "trials"), [(1, 20), (37, 300), (1000, 300), (50257, 25)])
def test_draws_equal_the_references(width, trials):
    chance = random.Random(width)
    for seed in range(trials):
        settings, logits = random_settings(chance, width), noise(4, width, seed=seed) * 3
        # Rounding makes ties, and zeros of both signs.
        logits[2:] = (logits[2:] / 4).round()
        ours, theirs = (draw(kernels, logits, seed, **settings) for kernels in (cpu(), REFERENCE))
        for name in ("token", "top_ids"):
            np.testing.assert_array_equal(ours[name], theirs[name], err_msg=str(settings))
        for name in ("logprob", "top_logprobs"):
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_cannot_be_drawn_from_harms_no_other(temperature):
    logits = noise(5, 100)
    logits[0, 99], logits[1, 3], logits[2], logits[3, 1:] = torch.nan, torch.inf, -torch.inf, -torch.inf
    logits[4, 42] = 100
    tokens = draw(cpu(), logits, temperature=temperature, token_count=90)["token"]
    assert tokens.tolist() == [NO_TOKEN] * 3 + [0, 42]


def test_ids_outside_the_vocabulary_are_passed_over():
    wild = [-1, 50, 1 << 30]
    settings = {"temperature": 0, "bias": dict.fromkeys(wild, 99), "output": wild, "presence_penalty": -99}
    logits = noise(3, 50)
    for kernels in (cpu(), REFERENCE):
        assert draw(kernels, logits, **settings)["token"].tolist() == logits.argmax(1).tolist()

"""Compares what a running service generates with a reference model."""

import torch

from tests.support.calls import SECONDS, request
from tests.support.direct_model import PROMPT
from tests.support.tiny_models import reference_logprobs


def scored_request(prompt=PROMPT, max_tokens=12, **fields):
    return request(prompt, max_tokens, stopping={"ignore_eos": True}, logprobs=20, **fields)


def generate(service, prompt=PROMPT, **fields):
    return service.inference.Generate(scored_request(prompt, **fields), timeout=SECONDS)


def served_gap(response, reference, prompt=PROMPT):
    """The largest error in the log-probability of any drawn token or of any of its rivals."""
    (choice,) = response.choices
    expected = reference_logprobs(reference, prompt, choice.token_ids)
    errors = [
        abs(entry.logprob - row[entry.token_id])
        for drawn, row in zip(choice.logprobs, expected, strict=True)
        for entry in (drawn, *drawn.top)
    ]
    return float(torch.stack(errors).max())

"""Each family through real services: against transformers, and against itself under pressure."""

import pytest

from tests.support.calls import SECONDS, at_once
from tests.support.direct_model import TOLERANCE
from tests.support.forked import forked_stack
from tests.support.vision_models import (
    FAMILIES,
    FEATURE_ID,
    VisionReference,
    chat,
    logprob_gap,
    picture,
    saved,
)
from tokenloom.v1 import inference_pb2 as pb

WIDE, TALL, SMALL = saved(picture(150, 70)), saved(picture(41, 90, 1)), saved(picture(9, 7, 2))
PROMPTS = [
    chat([WIDE, "what is on the loom"]),
    chat(["the dog sleeps on in the warm sun\n", TALL, SMALL, "and"], ["a fox"], ["then", WIDE]),
    chat([SMALL]),
    chat(["the", TALL, "the dog the dog the dog the dog the"]),
]


def asking(prompt, tokens=20, **fields):
    stopping = {"max_tokens": tokens, "ignore_eos": True}
    # transformers would look for an image behind a placeholder in the output.
    sampling = {"seed": 3, "logit_bias": {FEATURE_ID: -100}}
    return pb.GenerateRequest(prompt=prompt, stopping=stopping, sampling=sampling, logprobs=5, **fields)


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=[pytest.mark.large] * (each == "qwen3_vl")) for each in FAMILIES],
)
def served(request, vision_folder):
    folder = vision_folder(request.param)
    with forked_stack(folder, "--kv-pages", 256, "--threads", 1) as service:
        yield folder, service, [service.inference.Generate(asking(each), timeout=SECONDS) for each in PROMPTS]


def test_ids_and_logprobs_are_those_of_transformers(served):
    folder, service, answers = served
    reference = VisionReference(folder)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        inputs, (choice,) = reference.inputs(prompt), answer.choices
        ids = service.inference.Tokenize(pb.TokenizeRequest(prompt=prompt)).token_ids
        assert list(ids) == inputs["input_ids"][0].tolist()
        assert answer.usage.prompt_tokens == len(ids)
        assert logprob_gap(choice, reference.logprobs(inputs, choice.token_ids)) < TOLERANCE


def test_the_same_bits_in_company_in_short_steps_preempted_and_speculating(served):
    folder, service, answers = served
    long = [asking(prompt, 150) for prompt in PROMPTS]
    expected = [service.inference.Generate(each, timeout=SECONDS).choices for each in long]
    assert [each[0].logprobs[:20] for each in expected] == [each.choices[0].logprobs[:] for each in answers]
    pages = max(each.usage.prompt_tokens for each in answers) // 16 + 12
    flags = "--kv-pages", pages, "--max-batch-tokens", 11, "--speculate", "ngram", "--threads", 1
    with forked_stack(folder, *flags) as cramped:
        for number, each in enumerate(messages := [asking(prompt, 150) for prompt in PROMPTS * 2]):
            each.cache_salt = str(number)
        assert [answer.choices for answer in at_once(cramped, messages)] == expected * 2
        assert cramped.stats().preemptions > 0


def test_another_picture_never_hits_and_the_same_one_in_the_next_turn_does(served):
    _, service, _ = served
    first, other = (saved(picture(64, 64, seed)) for seed in (5, 6))
    opening, question = "a weaver passes the shuttle through the loom " * 3, " the lazy dog" * 12

    def answer(*turns, salt=""):
        return service.inference.Generate(asking(chat(*turns), 4, cache_salt=salt), timeout=SECONDS)

    ids = service.inference.Tokenize(pb.TokenizeRequest(prompt=chat([opening, first, question]))).token_ids
    slots = [slot for slot, token in enumerate(ids) if token == FEATURE_ID]
    cold, changed = answer([opening, first, question]), answer([opening, other, question])
    assert changed.usage.prompt_tokens == cold.usage.prompt_tokens
    assert changed.usage.cached_tokens <= slots[0]
    assert changed.choices != cold.choices
    turns = [opening, first, question], ["a fox"], ["and now"]
    warm = answer(*turns)
    assert warm.usage.cached_tokens > slots[-1]
    assert warm.choices == answer(*turns, salt="cold").choices


def test_score_reads_images_as_generate_does(served):
    _, service, answers = served
    (choice,) = answers[1].choices
    request = pb.ScoreRequest(prompt=PROMPTS[1], continuations=[{"tokens": {"ids": choice.token_ids}}])
    request.cache_salt = "score"
    (result,) = service.inference.Score(request, timeout=SECONDS).results
    assert [token.logprob for token in result.tokens] == [token.logprob for token in choice.logprobs]

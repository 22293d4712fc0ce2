import random

import pytest
import torch

from tests.support.calls import SECONDS, request
from tests.support.tiny_models import EOS_ID, VOCAB_SIZE, load_reference, reference_logprobs
from tokenloom.v1 import inference_pb2 as pb

TOLERANCE = 0.03


@pytest.fixture(scope="module")
def reference(tiny_model):
    return load_reference(tiny_model)


def ids(length, seed):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def tokens(values):
    return {"tokens": {"ids": values}}


def score(service, prompt, continuations, **fields):
    message = pb.ScoreRequest(prompt=tokens(prompt), continuations=map(tokens, continuations), **fields)
    return service.inference.Score(message, timeout=SECONDS)


def test_scores_match_transformers_cold_and_cached(tiny_stack, reference):
    # The last fills the context, and needs more logits than one step holds.
    prompt, continuations = ids(37, 1), [ids(40, 2), ids(1, 3), ids(475, 4)]
    before = tiny_stack.stats().computed_tokens
    cold = score(tiny_stack, prompt, continuations, top_logprobs=3)
    assert tiny_stack.stats().computed_tokens - before == 37 + 39 + 0 + 474
    assert cold.usage == pb.Usage(prompt_tokens=37, completion_tokens=516)
    for continuation, result in zip(continuations, cold.results, strict=True):
        expected = reference_logprobs(reference, prompt, continuation)
        assert [token.token_id for token in result.tokens] == continuation
        assert result.logprob == pytest.approx(sum(token.logprob for token in result.tokens), rel=1e-5)
        for token, row in zip(result.tokens, expected, strict=True):
            assert token.logprob == pytest.approx(float(row[token.token_id]), abs=TOLERANCE)
            assert [t.logprob for t in token.top] == pytest.approx(row.topk(3).values.tolist(), abs=TOLERANCE)

    warm = score(tiny_stack, prompt, continuations, top_logprobs=3)
    assert (warm.results, warm.usage.cached_tokens) == (cold.results, 37)


def test_a_generated_answer_scores_as_it_was_drawn(tiny_stack):
    prompt = ids(20, 5)
    message = request(prompt, 30, sampling={"temperature": 0}, stopping={"ignore_eos": True}, logprobs=0)
    choice = tiny_stack.inference.Generate(message).choices[0]
    output = list(choice.token_ids)
    same, other = score(tiny_stack, prompt, [output, [*output[:-1], (output[-1] + 1) % VOCAB_SIZE]]).results
    assert (same.tokens, same.is_greedy, other.is_greedy) == (choice.logprobs, True, False)
    ended = score(tiny_stack, prompt, [output], append_eos=True).results[0]
    assert [token.token_id for token in ended.tokens] == [*output, EOS_ID]


@pytest.mark.parametrize("pooling", [pb.POOLING_UNSPECIFIED, pb.POOLING_LAST, pb.POOLING_MEAN])
@pytest.mark.parametrize("normalize", [None, False])
def test_embeddings_match_transformers_cold_and_cached(tiny_stack, reference, pooling, normalize):
    inputs = [ids(1, 6), ids(32, 7), ids(400, 8), ids(400, 8)[:250]]
    message = pb.EmbedRequest(
        inputs=map(tokens, inputs), pooling=pooling, normalize=normalize, cache_salt=f"{pooling} {normalize}"
    )
    cold, warm = (tiny_stack.inference.Embed(message, timeout=SECONDS) for _ in range(2))
    assert warm.usage.prompt_tokens == 683
    # A mean needs every state, and the cache has only the last.
    assert warm.usage.cached_tokens == (1 if pooling == pb.POOLING_MEAN else 683)
    for prompt, *vectors in zip(inputs, cold.embeddings, warm.embeddings, strict=True):
        with torch.no_grad():
            hidden = reference.model(torch.tensor([prompt])).last_hidden_state[0]
        expected = hidden.mean(0) if pooling == pb.POOLING_MEAN else hidden[-1]
        scale = 1.0 if normalize is False else float(expected.norm())
        for vector in vectors:
            assert [value * scale for value in vector.values] == pytest.approx(
                expected.tolist(), abs=TOLERANCE
            )

"""Both clients against real processes, with transformers as the reference."""

import pytest
import torch

import tokenloom
from tests.support.processes import wait_until
from tests.support.tiny_models import load_reference, reference_logprobs

PROMPT = list(range(5, 45))
TOLERANCE = 0.03


@pytest.fixture
def client(connect, tiny_stack):
    return connect(tiny_stack.address, timeout=60)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return load_reference(tiny_model)


def test_scores_are_those_of_transformers(client, reference):
    continuations = [[7, 8, 9], [11]]
    scores = client.score(PROMPT, continuations, top_logprobs=2)
    assert scores.usage.prompt_tokens == len(PROMPT)
    for ids, result in zip(continuations, scores.results, strict=True):
        rows = reference_logprobs(reference, PROMPT, ids)
        expected = [float(row[token]) for row, token in zip(rows, ids, strict=True)]
        assert [token.logprob for token in result.tokens] == pytest.approx(expected, abs=TOLERANCE)
        assert [len(token.top) for token in result.tokens] == [2] * len(ids)


def test_embeddings_are_those_of_transformers(client, reference):
    with torch.no_grad():
        hidden = reference.model(torch.tensor([PROMPT])).last_hidden_state[0]
    for pooling, expected in ("last", hidden[-1]), ("mean", hidden.mean(0)):
        [vector] = client.embed([PROMPT], pooling=pooling, normalize=False).vectors
        assert vector == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_clearing_the_cache_shows_in_stats_and_usage(client):
    client.generate(PROMPT, max_tokens=1)
    assert client.generate(PROMPT, max_tokens=1).usage.cached_tokens == len(PROMPT)
    wait_until(lambda: client.stats()[0].held_pages == 0)
    client.clear_prefix_cache()
    assert client.stats()[0].cached_pages == 0
    assert client.generate(PROMPT, max_tokens=1).usage.cached_tokens == 0


def test_an_operator_closes_a_session_that_stats_lists(client, tiny_stack):
    with tokenloom.Client(tiny_stack.address) as owner, owner.session() as session:
        assert session.info.id in client.stats()[0].sessions
        client.close_session(session.info.id)
        wait_until(lambda: session.info.id not in client.stats()[0].sessions)


def test_deriving_from_a_missing_adapter_is_a_typed_error(client):
    with pytest.raises(tokenloom.NotFoundError) as caught:
        client.derive_adapter("missing", "new", [1], [0.5])
    assert caught.value.reason == "ADAPTER"


@pytest.mark.parametrize(("stop_at", "stopped"), [(False, True), (True, False)])
def test_stop_counts_only_before_the_final_event(client, stop_at, stopped):
    def callback(event):
        return tokenloom.Stop if event.finished is stop_at else tokenloom.Continue

    outcome = client.generate_with_callback(PROMPT, callback, max_tokens=400, ignore_eos=True)
    assert outcome.stopped_by_callback is stopped
    assert (outcome.choices[0].finish_reason == "length") is not stopped
    wait_until(lambda: client.stats()[0].held_pages == 0)

"""Sessions on a recurrent model. The toy runner checks every state against the pages beside it."""

import random

import pytest

from tests.support.session_rig import (
    BAD_TOKEN,
    SessionRig,
    SessionRunner,
    embeddings,
    forward,
    pages,
    toy_generate,
)

TOKENS = random.Random(0).choices(range(BAD_TOKEN), k=120)


def opened(states=32, **shape):
    rig = SessionRig(SessionRunner(**{"pages": 200, "rows": 128, **shape}, recurrent=(states, 128)))
    session = rig.open()
    session.call(allocate=pages(*range(10)))
    return rig, session


def rows_for(rig, session, *arguments, **keywords):
    before = rig.engine.stats.computed_tokens
    session.sample(*arguments, **keywords)
    return rig.engine.stats.computed_tokens - before


def test_decoding_runs_one_row_a_token_and_leaves_few_states():
    rig, session = opened()
    session.sample(TOKENS[:20])
    sent = [session.send(forward=forward(None, end)) for end in range(21, 150)]
    rig.settle()
    tokens = [session.responses[number].outputs[0].sample.token_id for number in sent]
    assert tokens == toy_generate(TOKENS[:20], 130)[1:]
    assert rig.engine.stats.computed_tokens == 149
    assert rig.cache.states.cached <= 6


@pytest.mark.parametrize(("back", "replayed"), [(0, 0), (1, 0), (3, 1), (18, 2), (60, 40)])
def test_a_pass_that_rolls_back_replays_from_the_nearest_checkpoint(back, replayed):
    rig, session = opened()
    session.sample(TOKENS[:100])
    assert rows_for(rig, session, [7], 101 - back) == 1 + replayed


def test_the_state_at_a_fork_outlasts_the_decoding_of_one_side():
    rig, session = opened()
    session.sample(TOKENS[:20])
    session.sample([1], 21)
    session.call(fork={"source": pages(0, 1), "handles": [20, 21]})
    for end in range(22, 90):
        session.sample([2], end)
    assert rows_for(rig, session, [3], 22, kv_pages=[20, 21]) == 1


def test_a_snapshot_is_usable_after_its_states_were_evicted():
    rig, session = opened()
    session.sample(TOKENS[:40])
    session.call(export_snapshot={"name": "s", "resources": pages(0, 1, 2)})
    session.close()
    rig.cache.states.forget_all()
    other = rig.open()
    other.call(import_snapshot={"name": "s", "first_handle": 0})
    assert other.sample(TOKENS[40:45], 45) == toy_generate(TOKENS[:45], 1)[0]


def test_an_embedding_is_replayed_as_it_was_after_its_handle_has_changed():
    rig, session = opened()
    session.call(allocate=embeddings(0))
    session.call(write_embeddings={"handles": [0], "vectors": [{"values": [5]}]})
    session.call(
        forward=forward([0, 0], sample=None) | {"inputs": [{"tokens": {"ids": [4]}}, {"embedding": 0}]}
    )
    session.call(write_embeddings={"handles": [0], "vectors": [{"values": [9]}]})
    rig.cache.states.forget_all()
    assert session.sample([6], 3) == toy_generate([4, 5, 6], 1)[0]


COPY = {"source_pages": [0, 1], "target_pages": [0, 1], "source_slots": [3, 4], "target_start": 3}


@pytest.mark.parametrize(
    ("field", "command"),
    [
        ("forward.mask", {"forward": forward([1], 41, mask=[{"runs": [4, 30, 7]}])}),
        ("forward.positions", {"forward": forward([1], 41, positions=[7])}),
        ("forward.kv_pages", {"forward": forward([1], 25, kv_pages=[0, 2])}),
        ("forward.kv_pages", {"forward": forward([1], 25, kv_pages=[1, 2])}),
        ("copy_slots", {"copy_slots": COPY | {"target_start": 2}}),
        ("copy_slots", {"copy_slots": COPY | {"target_pages": [5]}}),
        ("copy_slots", {"copy_slots": COPY | {"position_shift": 1}}),
    ],
)
def test_what_a_state_cannot_honour_is_refused_and_changes_nothing(field, command):
    rig, session = opened()
    session.sample(TOKENS[:40], sample={"temperature": 0})
    failure = session.refusal(**command)
    assert (failure.reason, failure.metadata["field"]) == ("UNSUPPORTED", field)
    assert rows_for(rig, session, [1], 41) == 1


def test_a_mask_positions_and_a_copy_that_change_nothing_are_accepted():
    _, session = opened()
    session.call(forward=forward(TOKENS[:20], sample=None))
    session.call(copy_slots=COPY)
    token = session.sample([1], 21, mask=[{"runs": [21]}], positions=[20])
    assert token == toy_generate([*TOKENS[:20], 1], 1)[0]


@pytest.mark.parametrize("seed", range(12))
def test_random_appends_forks_and_roll_backs_give_a_cold_runs_tokens(seed, monkeypatch):
    monkeypatch.setattr("tokenloom_executor.engine.RETRY_PAUSES", (0,) * 99)
    chance = random.Random(seed)
    rig, session = opened(
        chance.choice([4, 6, 40]), rows=chance.choice([24, 64]), draws=2, overlaps=seed % 3 > 0
    )
    # By queue: its pages and its tokens.
    contexts, expected = {0: (list(range(6)), [])}, {}
    for _ in range(50):
        queue = chance.choice(list(contexts))
        handles, tokens = contexts[queue]
        if (action := chance.random()) < 0.1 and len(contexts) < 5:
            child, own = len(contexts), [10 * len(contexts) + n for n in range(6)]
            forked = session.send(queue=queue, fork={"source": pages(*handles), "handles": own})
            session.send(queue=child, after=[forked], allocate=pages(100 + child))
            contexts[child] = own, tokens.copy()
        elif action < 0.2:
            rig.generate(TOKENS[: chance.randint(1, 40)], 20)
        elif action < 0.25:
            rig.runner.faults[chance.choice(["submit", "sample", "collect"])].append(MemoryError())
        else:
            new = chance.choices(range(9), k=chance.choice([1, 1, 2, 20]))
            tokens[min(70, max(0, len(tokens) - chance.choice([0, 0, 0, 1, 5, 30]))) :] = new
            outputs = [{"row": len(new) - 1, "sample": {}, "draw_index": 0}] * chance.choice([1, 1, 5])
            request = forward(new, len(tokens), handles[: -(-len(tokens) // 16)], outputs=outputs)
            expected[session.send(queue=queue, forward=request)] = toy_generate(tokens, 1) * len(outputs)
        rig.turn(chance.choice([0, 1, 3]))
    rig.settle()
    assert {n: [each.sample.token_id for each in session.responses[n].outputs] for n in expected} == expected
    session.close()
    rig.settle()
    rig.assert_at_rest()


def test_a_lost_step_keeps_the_states_of_the_steps_before_it(monkeypatch):
    monkeypatch.setattr("tokenloom_executor.engine.RETRY_PAUSES", (0,))
    rig, session = opened()
    session.sample(TOKENS[:100])
    rig.runner.faults["collect"].append(MemoryError())
    assert rows_for(rig, session, [7], 101) == 1
    assert not rig.runner.faults["collect"]

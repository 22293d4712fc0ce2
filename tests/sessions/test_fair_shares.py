"""A session that asks for all that it may leaves others their steps, pages and memory."""

import weakref

import pytest

from tests.support.session_rig import (
    BAD_TOKEN,
    GREEDY,
    SessionRig,
    SessionRunner,
    embeddings,
    forward,
    pages,
    toy_generate,
)
from tokenloom.v1 import common_pb2
from tokenloom_executor.sessions import outputs


@pytest.mark.parametrize(
    ("budget", "shapes"),
    [(32, [(1, 16)]), (32, [(1, 400)]), (128, [(1, 8)] * 2), (16, [(4, 0), *[(1, 0)] * 12])],
    ids=["a step's draws", "many steps' draws", "draws among several", "rows among several"],
)
def test_passes_that_would_fill_every_step_do_not_keep_a_new_generation_out(budget, shapes):
    """A shape is the rows and the draws of each of a queue's passes."""
    rig = SessionRig(SessionRunner(rows=budget, overlaps=False))
    session = rig.open()
    session.call(allocate=pages(*range(len(shapes))))
    for queue, (rows, draws) in enumerate(shapes):
        for _ in range(60):
            request = forward([1] * rows, kv_pages=[queue], outputs=[{"sample": GREEDY}] * draws)
            session.send(queue=queue, forward=request)
    rig.turn(2)
    generation = rig.generate([9], 5)
    rig.turn(40)
    assert rig.tokens[generation] == toy_generate([9], 5)


def test_a_free_that_is_taken_back_does_not_stretch_the_quota():
    rig = SessionRig(SessionRunner(pages=8))
    session = rig.open()
    session.call(allocate=pages(0, 1, 2, 3))
    session.send(forward=forward([BAD_TOKEN]))
    session.send(free=pages(0, 1, 2, 3))
    rig.turn()
    more = session.send(queue=1, allocate=pages(4, 5, 6, 7))
    rig.settle()
    assert (session.reasons(more), rig.cache.pinned) == (["OUT_OF_PAGES"], 4)


def test_large_requests_are_started_between_steps_and_not_all_at_once():
    rig = SessionRig()
    session, handles = rig.open(), range(1 << 30, (1 << 30) + 15_000)
    session.call(allocate=pages(0))
    for _ in range(3):
        session.send(fork={"source": pages(*[0] * len(handles)), "handles": handles})
        last = session.send(free=pages(*handles))
    other = session.send(queue=1, resume_queue={})
    generation = rig.generate([9], 2)
    rig.turn(4)
    assert rig.tokens[generation] == toy_generate([9], 2)
    assert other in session.responses
    assert last not in session.responses
    rig.settle()
    assert session.reasons(last) == [""]


@pytest.mark.parametrize(
    "fields",
    [
        {"read_embeddings": embeddings(*[0] * 40)},
        {"copy_slots": {"source_pages": [0], "source_slots": [0] * 16}},
    ],
    ids=["reads", "copies"],
)
def test_a_step_moves_a_bounded_amount_of_data(fields):
    rig = SessionRig(SessionRunner(list_space=160))
    session = rig.open()
    session.call(allocate=pages(*range(21)))
    session.call(allocate=embeddings(0))
    session.call(forward=forward([1], outputs=[{"embedding": 0}]))
    for queue in range(1, 21):
        if "copy_slots" in fields:
            fields["copy_slots"]["target_pages"] = [queue]
        session.send(queue=queue, **fields)
    rig.settle()
    assert session.reasons(*session.responses) == [""] * 23
    assert max(len(plan.reads) + len(plan.edits) for plan in rig.runner.plans) <= 5


def test_a_queue_keeps_its_last_token_and_nothing_else_of_the_pass(monkeypatch):
    samples, take, keys, record = [], outputs.Sample.take, [], outputs._record
    monkeypatch.setattr(
        outputs.Sample, "take", lambda *both: samples.append(weakref.ref(both[0])) or take(*both)
    )
    monkeypatch.setattr(outputs, "_record", lambda key, *rest: keys.append(key) or record(key, *rest))
    # Field 1000, which no Sampling has, with 100 bytes.
    padded = common_pb2.Sampling.FromString(b"\xc2\x3e\x64" + bytes(100))
    padded.logit_bias[3] = 1
    session = SessionRig().open()
    token = session.sample([1], kv_pages=[], sample=padded)
    kept = vars(samples[0]())
    assert (kept["token"], "result" in kept, "spec" in kept) == (token, False, False)
    assert len(keys[0]) < 100

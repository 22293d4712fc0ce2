"""Order, pipelining and failure, on an engine with two steps in flight."""

import pytest

from tests.support.session_rig import (
    BAD_TOKEN,
    GREEDY,
    SessionRig,
    SessionRunner,
    forward,
    pages,
    toy_generate,
)
from tokenloom.v1 import common_pb2
from tokenloom_executor.sessions import history, transfers

PROMPT = list(range(1, 21))


@pytest.fixture
def rig():
    return SessionRig()


@pytest.fixture
def session(rig):
    session = rig.open()
    session.call(allocate=pages(0, 1, 2))
    return session


def tokens_of(session, numbers):
    return [session.responses[number].outputs[0].sample.token_id for number in numbers]


def test_pipelined_decoding_leaves_no_step_out_even_when_it_allocates(rig):
    session, numbers = rig.open(), []
    generation = rig.generate([9], 40)
    for slot in range(40):
        if slot % 16 == 0:
            session.send(allocate=pages(slot // 16))
        numbers.append(session.send(forward=forward(None if slot else [7], slot + 1)))
    rig.settle()
    assert tokens_of(session, numbers) == toy_generate([7], 40)
    assert rig.tokens[generation] == toy_generate([9], 40)
    # Both rows of every later step name a token that hadn't been drawn when it was planned.
    assert [len(plan.awaited) for plan in rig.runner.plans] == [0] + [2] * 39


def test_a_large_pass_is_chunked_and_a_row_may_have_more_outputs_than_a_step(rig, session):
    rig.generate([9], 30)
    rig.turn(3)
    outputs = [{"row": 31, "sample": GREEDY, "draw_index": 0}] * 40
    response = session.call(forward=forward([3] * 32, outputs=outputs))
    assert [output.sample.token_id for output in response.outputs] == toy_generate([3] * 32, 1) * 40


def test_a_failure_halts_only_its_queue_and_those_that_follow_it(rig, session):
    bad = session.send(free=pages(9))
    behind = session.send(allocate=pages(5))
    follower = session.send(queue=1, after=[bad], allocate=pages(6))
    bystander = session.send(queue=2, allocate=pages(7))
    resume, again = session.send(resume_queue={}), session.send(allocate=pages(5, 6))
    rig.settle()
    assert session.reasons(bad, behind, follower) == ["HANDLE", "QUEUE_HALTED", "QUEUE_HALTED"]
    assert session.reasons(bystander, resume, again) == ["", "", ""]
    assert session.responses[behind].failure.metadata["failed_id"] == str(bad)


def test_requests_that_ran_ahead_of_a_failure_are_taken_back(rig, session):
    first = session.sample(PROMPT)
    ahead = [
        session.send(forward=forward([BAD_TOKEN], 18)),
        session.send(free=pages(2)),
        session.send(fork={"source": pages(0), "handles": [5]}),
        session.send(forward=forward([4, 4], 2)),
    ]
    session.send(resume_queue={})
    rig.settle()
    assert [4, 4] in [plan.tokens for plan in rig.runner.plans]
    assert session.reasons(*ahead) == ["MODEL_FAILED"] + ["QUEUE_HALTED"] * 3
    assert [first, session.sample(None, 21)] == toy_generate(PROMPT, 2)
    session.call(free=pages(2))
    assert session.refusal(free=pages(5)).reason == "HANDLE"


def test_pipelined_passes_whose_steps_are_lost_are_run_again_one_step_apart(rig, session):
    numbers = [session.send(forward=forward(None if end > 20 else PROMPT, end)) for end in range(20, 24)]
    rig.turn()
    rig.runner.faults["collect"].append(MemoryError())
    rig.turn()
    # The retry cut the budget, which would keep the two passes apart by itself.
    rig.scheduler.budget = 32
    rig.settle()
    assert tokens_of(session, numbers) == toy_generate(PROMPT, 4)


@pytest.mark.parametrize("spare", [True, False])
def test_a_lost_step_is_run_again_although_the_next_rolled_back_over_its_context(rig, session, spare):
    while rig.pool.available and not spare:
        rig.pool.take()
    session.call(forward=forward(PROMPT[:-1], sample=None))
    number = session.send(forward=forward(PROMPT[-1:], 20))
    session.send(forward=forward([5], 3))
    rig.runner.faults["collect"].append(MemoryError())
    rig.settle()
    assert tokens_of(session, [number]) == toy_generate(PROMPT, 1)


def test_with_no_page_to_spare_a_roll_back_still_works_and_a_lost_move_leaves_its_slots_unwritten():
    rig = SessionRig(SessionRunner(pages=4))
    session = rig.open()
    session.call(allocate=pages(0, 1))
    others = [rig.pool.take(), rig.pool.take()]
    session.sample([*PROMPT[:-1], 0, 0, 0])
    assert (
        session.sample(PROMPT[-1:], 20, outputs=[{"row": 0, "sample": GREEDY, "draw_index": 0}])
        == toy_generate(PROMPT, 1)[0]
    )
    rig.runner.faults["collect"].append(MemoryError())
    move = {"source_pages": [0], "source_slots": [3, 4], "target_pages": [0], "target_start": 2}
    assert session.refusal(copy_slots=move).reason == "MODEL_FAILED"
    assert session.refusal(forward=forward([1], 4)).reason == "UNWRITTEN"
    session.sample([1], 3)
    session.close()
    rig.pool.release(others)
    rig.assert_at_rest()


def test_with_no_page_to_spare_a_halted_roll_back_changes_nothing():
    rig = SessionRig(SessionRunner(pages=6))
    session = rig.open()
    session.call(allocate=pages(0, 1, 2))
    session.call(forward=forward(PROMPT[:-1], sample=None))
    while rig.pool.available:
        rig.pool.take()
    bad = session.send(forward=forward([BAD_TOKEN], kv_pages=[2]))
    halted = session.send(forward=forward([5], 3))
    session.call(resume_queue={})
    assert session.reasons(bad, halted) == ["MODEL_FAILED", "QUEUE_HALTED"]
    assert session.sample(PROMPT[-1:], 20) == toy_generate(PROMPT, 1)[0]


def test_a_queue_that_waits_for_a_handle_is_not_starved_by_one_that_keeps_writing_it(rig, session):
    stream = [session.send(forward=forward([1], slot + 1)) for slot in range(16)]
    rig.turn(2)
    fork = session.send(queue=1, fork={"source": pages(0), "handles": [5]})
    rig.settle()
    order = list(session.responses)
    assert order.index(fork) < order.index(stream[4])


@pytest.mark.parametrize("rows", [1, 8, 32])
def test_a_pass_of_high_priority_overtakes_others(rows):
    rig = SessionRig(SessionRunner(rows=rows))
    session = rig.open()
    session.call(allocate=pages(*range(12)))
    priorities = [common_pb2.PRIORITY_LOW] * 5 + [common_pb2.PRIORITY_HIGH]
    for queue, priority in enumerate(priorities):
        own = [2 * queue, 2 * queue + 1][: -(-rows // 16)]
        last = session.send(queue=queue, priority=priority, forward=forward([1] * rows, kv_pages=own))
    rig.settle()
    assert list(session.responses)[1] == last


def test_a_small_pass_does_not_wait_for_a_long_prefill(rig, session):
    generation = rig.generate([9] * 300, 1)
    rig.turn()
    number = session.send(forward=forward([1] * 5))
    rig.turn(2)
    assert number in session.responses
    assert not rig.tokens[generation]


def test_sessions_that_could_fill_every_step_leave_generate_its_turn():
    rig = SessionRig(SessionRunner(draws=2))
    generation, session = rig.generate([9], 10), rig.open()
    rig.turn(2)
    for queue in range(4):
        session.send(queue=queue, allocate=pages(queue))
        for _ in range(40):
            session.send(queue=queue, forward=forward([1], kv_pages=[queue]))
    rig.turn(40)
    assert rig.tokens[generation] == toy_generate([9], 10)
    assert len(session.responses) < 164


def test_after_may_name_a_forgotten_request_only_if_it_cannot_have_failed(monkeypatch, session):
    monkeypatch.setattr(history, "REMEMBERED", 2)
    session.refusal(free=pages(9))
    bad, good = session.last_id - 1, session.last_id
    for _ in range(3):
        session.call(resume_queue={})
    session.call(after=[good], resume_queue={})
    assert session.refusal(after=[bad], allocate=pages(5)).reason == "BAD_FIELD"


@pytest.mark.parametrize("place", ["_check_copy", "_EditJob.add_copies"])
def test_a_bug_fails_one_request_and_not_the_engine(monkeypatch, logs, rig, session, place):
    session.sample(PROMPT)
    monkeypatch.setattr(f"{transfers.__name__}.{place}", lambda *_: 1 / 0, raising=False)
    move = {"source_pages": [0], "source_slots": [3], "target_pages": [0]}
    assert "ZeroDivisionError" in session.refusal(copy_slots=move).message
    assert session.sample(None, 21) == toy_generate(PROMPT, 2)[1]
    session.close()
    rig.assert_at_rest()
    logs.clear()

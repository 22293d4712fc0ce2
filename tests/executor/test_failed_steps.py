"""Faults are injected through the runner's interface."""

from dataclasses import replace

import pytest

from tests.support.toy_runner import Rig, ToyRunner, expected_output, pass_rows
from tokenloom_common.failures import RequestError
from tokenloom_executor import engine

PROMPT = list(range(40))
every_call = pytest.mark.parametrize("method", ["submit", "sample", "collect"])
both_depths = pytest.mark.parametrize("overlaps", [False, True])


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(engine, "RETRY_PAUSES", (0, 0, 0))
    monkeypatch.setattr(engine, "STALL_SECONDS", 0)


@every_call
@both_depths
def test_each_request_of_a_failed_step_ends_once_and_the_next_is_served(method, overlaps):
    rig = Rig(ToyRunner(pages=700, rows=512, draws=512, overlaps=overlaps))
    prompts = [[seed % 50, seed // 50] for seed in range(200)]
    requests = [rig.generate(prompt, 12, n=2) for prompt in prompts]
    rig.turn(5)
    gone = requests.pop()
    rig.send(abort_ids=gone)
    rig.runner.faults[method].append(ValueError("a secret"))
    rig.settle()

    for prompt, choices in zip(prompts, requests, strict=False):
        for choice in choices:
            assert rig.endings[choice].reason == "MODEL_FAILED"
            assert "secret" not in rig.endings[choice].message
            assert rig.tokens[choice] == expected_output(prompt, len(rig.tokens[choice])) != []
    assert not set(gone) & set(rig.endings)
    rig.assert_at_rest()
    assert rig.pool.cached == 0
    assert rig.tokens[rig.run(prompts[0], 12)] == expected_output(prompts[0], 12)


def test_a_request_that_was_only_in_the_step_after_is_unharmed():
    rig = Rig(ToyRunner(rows=64))
    victim = rig.generate([1, 2], 9)
    rig.turn()
    bystander = rig.generate(PROMPT, 9)
    rig.runner.faults["collect"].append(ValueError())
    rig.settle()
    assert rig.endings[victim].reason == "MODEL_FAILED"
    assert rig.tokens[bystander] == expected_output(PROMPT, 9)


@every_call
@both_depths
def test_a_transient_error_is_retried_with_smaller_steps_and_goes_unnoticed(method, overlaps):
    rig = Rig(ToyRunner(rows=32, overlaps=overlaps))
    rig.runner.faults[method].extend([MemoryError()] * 3)
    assert rig.tokens[rig.run(PROMPT, 60)] == expected_output(PROMPT, 60)
    assert [4] in [pass_rows(plan) for plan in rig.runner.plans]
    assert rig.scheduler.budget == 32


def test_retries_are_bounded():
    rig = Rig()
    rig.runner.faults["submit"].extend([MemoryError()] * 4)
    assert rig.endings[rig.run(PROMPT, 5)].reason == "MODEL_FAILED"
    assert rig.tokens[rig.run(PROMPT, 5)] == expected_output(PROMPT, 5)


def test_a_lost_device_stops_the_engine_and_leaves_its_requests_to_failover():
    rig = Rig()
    rig.runner.faults["collect"].append(SystemError())
    with pytest.raises(SystemError):
        rig.run(PROMPT, 5)
    assert not rig.endings


def test_work_that_cannot_be_scheduled_fails_with_a_diagnosis():
    runner = ToyRunner(pages=8)
    rig = Rig(runner)
    paused = rig.run([3], 50, credit=2)
    decoding, prefilling = rig.generate([4], 50), rig.generate(PROMPT * 2, 5)
    rig.turn(2)
    waiting = rig.generate([5] * 120, 5)
    rig.scheduler.limits = replace(runner.limits, list_space=0)
    rig.settle()

    assert paused not in rig.endings
    assert {rig.endings[sequence].reason for sequence in (decoding, prefilling, waiting)} == {"NO_PROGRESS"}
    counts = {name: int(count) for name, count in rig.endings[decoding].metadata.items()}
    assert counts == {
        "active": 4,
        "ready_to_decode": 1,
        "ready_to_prefill": 1,
        "decoding_with_no_first_token": 0,
        "waiting_for_pages": 1,
        "waiting_on_their_reader": 1,
    }


def test_waiting_on_a_reader_is_no_stall():
    rig = Rig()
    sequence = rig.run(PROMPT, 9, credit=2)
    rig.turn(3)
    assert sequence not in rig.endings


def test_a_call_to_an_engine_that_has_stopped_returns():
    rig = Rig()
    rig.engine.stop()
    with pytest.raises(RequestError, match="stopping"):
        rig.engine.call(rig.cache.clear)

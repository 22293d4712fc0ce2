"""Rows and pages are shared between tenants by weight, and between a tenant's calls."""

import random

import pytest

from tests.support.session_rig import SessionRig, SessionRunner, pages, toy_generate
from tests.support.toy_runner import Rig, ToyRunner, expected_output, mix
from tokenloom.v1 import common_pb2, inference_pb2

FLOOD, OTHER = {"name": "flood"}, {"name": "other"}
LOW, HIGH = common_pb2.PRIORITY_LOW, common_pb2.PRIORITY_HIGH


def prompt(length, seed=0):
    return [mix(seed, place) % 50 for place in range(length)]


def steps_until_ended(rig, sequence, most):
    for steps in range(most):
        if sequence in rig.endings:
            return steps
        rig.turn()
    raise AssertionError(f"no answer in {most} steps")


def skip_the_model(rig):
    """The toy's forward pass is slow on long prompts."""
    rig.runner._forward = lambda _: rig.runner._states.update(dict.fromkeys(range(1000), 0))


def generated(rig, sequences):
    return sum(len(rig.tokens[each]) for each in sequences)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("tenant", [FLOOD, OTHER], ids=["same tenant", "other tenant"])
@pytest.mark.parametrize("pool", [24, 200, 4000])
@pytest.mark.parametrize("head_start", [0, 25])
def test_a_short_call_is_answered_in_a_few_steps_behind_a_thousand_choices(
    overlaps, tenant, pool, head_start
):
    rig = Rig(ToyRunner(pages=pool, rows=128, draws=64, overlaps=overlaps), "balanced")
    for seed in range(4):
        rig.generate(prompt(5, seed), 200, n=256, tenant=FLOOD, priority=HIGH if tenant is OTHER else 0)
    rig.turn(head_start)
    short = rig.generate(prompt(20, 9), 4, tenant=tenant)
    steps_until_ended(rig, short, 16)
    assert rig.tokens[short] == expected_output(prompt(20, 9), 4)


@pytest.mark.parametrize(
    ("fields", "ratio"),
    [
        ({"tenant": OTHER}, 1),
        ({"tenant": {**OTHER, "weight": 3}}, 3),
        ({"tenant": OTHER, "priority": LOW}, 1 / 4),
    ],
)
def test_tenants_decode_by_weight_whatever_their_number_of_calls(fields, ratio):
    rig = Rig(ToyRunner(pages=900, rows=16, draws=8))
    many = [rig.generate([seed], 500, tenant=FLOOD) for seed in range(40)]
    few = rig.generate([41], 500, n=8, **fields)
    rig.turn(60)
    before = generated(rig, many), generated(rig, few)
    rig.turn(100)
    assert generated(rig, many) + generated(rig, few) - sum(before) == 800
    assert (generated(rig, few) - before[1]) / (generated(rig, many) - before[0]) == pytest.approx(
        ratio, 0.03
    )


def test_tenants_prefill_by_weight():
    rig = Rig(ToyRunner(pages=900, rows=16))
    light = [rig.generate(prompt(32, seed), 1, tenant=FLOOD) for seed in range(60)]
    heavy = [rig.generate(prompt(32, seed), 1, tenant={**OTHER, "weight": 3}) for seed in range(60, 120)]
    rig.turn(81)
    assert (generated(rig, light), generated(rig, heavy)) == (10, 30)


def test_a_tenants_calls_decode_alike_whatever_their_n():
    rig = Rig(ToyRunner(pages=900, rows=16, draws=8))
    wide, narrow = rig.generate([1], 500, n=64), rig.generate([2], 500, n=4)
    rig.turn(80)
    before = generated(rig, wide), generated(rig, narrow)
    rig.turn(50)
    assert (generated(rig, wide) - before[0], generated(rig, narrow) - before[1]) == (200, 200)


def test_a_very_long_prompt_lets_its_tenants_short_one_by():
    rig = Rig(ToyRunner(pages=200, rows=512, overlaps=False))
    long, short = rig.generate(prompt(2700), 1), rig.generate(prompt(8, 1), 1)
    skip_the_model(rig)
    rig.settle()
    assert list(rig.endings) == [short, long]


def test_pages_go_to_an_idle_tenants_rival_and_come_back_by_weight():
    rig = Rig(ToyRunner(pages=16, rows=256, draws=64, overlaps=False))

    def held(tenant):
        return sum(job.blocks for job in rig.scheduler.running if job.flow.tenant == tenant["name"])

    for seed in range(40):
        rig.generate(prompt(17, seed), 14, tenant=FLOOD)
    rig.turn(2)
    assert held(FLOOD) == 16
    for seed in range(40, 80):
        rig.generate(prompt(17, seed), 14, tenant={**OTHER, "weight": 3})
    rig.turn(9)
    assert (held(FLOOD), held(OTHER)) == (4, 12)


@pytest.mark.parametrize("tenants", [[FLOOD], [FLOOD, OTHER]], ids=["one tenant", "two tenants"])
def test_choices_of_a_long_prompt_decode_together_while_other_calls_wait_for_pages(tenants):
    rig = Rig(ToyRunner(pages=60, rows=512, draws=64, overlaps=False))
    for seed in range(6):
        rig.generate(prompt(321, seed), 14, n=8, tenant=tenants[seed % len(tenants)])
    skip_the_model(rig)
    rig.settle()
    # Two calls fit at once. One choice at a time would take 24 times 14 steps.
    assert len(rig.runner.plans) < 5 * 14


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_job_is_not_admitted_only_to_be_preempted_for_a_higher_priority(overlaps):
    rig = Rig(ToyRunner(pages=11, rows=64, overlaps=overlaps))
    inputs = [{"ids": prompt(100, seed)} for seed in range(20)]
    rig.send(embeddings=[{"id": 90, "inputs": inputs, "priority": HIGH}])
    low = rig.generate(prompt(3, 1), 10, priority=LOW)
    rig.settle()
    assert (rig.scheduler.preemptions, len(rig.tokens[low])) == (0, 10)


def test_a_share_leaves_out_the_blocks_that_a_window_has_given_back():
    rig = Rig(ToyRunner(pages=20, rows=64, overlaps=False, windows=(None, 16, 16)))
    rig.generate(prompt(200), 20)
    rig.turn(8)
    (job,) = rig.scheduler.running
    assert job.blocks == rig.pool.total - rig.pool.available == 13 + 2 * 2


def test_a_tenant_that_arrives_under_a_flood_has_a_step_to_itself_and_never_two_in_a_row():
    rig = Rig(ToyRunner(pages=900, rows=512, draws=256, overlaps=False), "balanced")
    rig.generate([1], 500, n=256, tenant=FLOOD)
    rig.turn(3)
    start = len(rig.runner.plans)
    for seed in range(4):
        rig.generate(prompt(10, seed), 1, tenant=OTHER)
        rig.turn()
    assert [len(plan.tokens) for plan in rig.runner.plans[start:]] == [10, 74, 10, 74]


@pytest.mark.parametrize("seed", range(12))
def test_every_tenants_work_ends_rightly_in_a_small_pool(seed):
    rng = random.Random(seed)
    layers = [{}, {"windows": (None, 16)}, {"recurrent": (8, 2)}][seed % 3]
    runner = ToyRunner(pages=rng.choice([5, 9]), rows=rng.choice([8, 64]), overlaps=seed % 2, **layers)
    rig = Rig(runner, "balanced")
    expected = {}
    for _ in range(25):
        ids, count = prompt(rng.randint(1, 50), rng.randrange(6)), rng.randint(1, 25)
        tenant = {"name": rng.choice("abc"), "weight": rng.choice([0.5, 1, 4])}
        choices = rig.generate(
            ids, count, n=rng.randint(2, 4), tenant=tenant, priority=rng.choice([0, LOW, HIGH])
        )
        expected |= dict.fromkeys(choices, expected_output(ids, count))
        rig.turn(rng.randrange(4))
    rig.settle()
    assert rig.tokens == expected
    rig.assert_at_rest()


def rig_with_idle_sessions(count):
    rig = SessionRig(SessionRunner(pages=16))
    for _ in range(count):
        rig.open().call(allocate=pages(0))
    return rig


def test_a_request_that_idle_sessions_leave_no_room_for_is_told_at_once():
    rig = rig_with_idle_sessions(8)
    refused = [rig.generate(prompt(129), 1), rig.generate(prompt(100), 30)]
    rig.send(embeddings=[{"id": 90, "inputs": [{"ids": [1]}] * 99 + [{"ids": prompt(129)}]}])
    rig.send(
        scorings=[{"id": 91, "prompt": prompt(100), "continuations": [{"ids": [1]}, {"ids": prompt(30)}]}]
    )
    fits = rig.run(prompt(100), 29)
    failures = [*map(rig.endings.get, refused), rig.answers[90].failure, rig.answers[91].failure]
    assert [failure.reason for failure in failures] == ["OUT_OF_PAGES"] * 4
    assert "sessions hold 8 of the 16" in failures[0].message
    assert rig.tokens[fits] == toy_generate(prompt(100), 29)


def test_sessions_cannot_take_the_pages_that_an_accepted_request_will_need():
    rig = rig_with_idle_sessions(4)
    session, accepted = rig.open(), rig.run(prompt(10), 165, credit=2)
    session.call(allocate=pages(0))
    assert session.refusal(allocate=pages(1)).reason == "OUT_OF_PAGES"
    rig.send(credit_ids=[accepted], credits=[1000])
    rig.settle()
    assert rig.endings[accepted] == inference_pb2.FINISH_REASON_LENGTH
    session.call(allocate=pages(1))


def test_a_request_with_no_limit_goes_on_until_it_fills_what_sessions_leave():
    rig = rig_with_idle_sessions(8)
    sequence = rig.run(prompt(100), None)
    assert rig.endings[sequence] == inference_pb2.FINISH_REASON_CONTEXT_FULL
    assert rig.tokens[sequence] == toy_generate(prompt(100), 29)


def test_a_tenants_sessions_and_snapshots_share_its_session_pages():
    rig = SessionRig(SessionRunner(pages=32))
    first, second = rig.open("a", session_pages=3), rig.open("a", session_pages=3)
    assert first.call(start={}).session.max_pages == 3
    first.call(allocate=pages(0, 1))
    first.call(export_snapshot={"name": "kept", "resources": pages(0)})
    assert second.refusal(allocate=pages(0, 1)).reason == "QUOTA"
    rig.open("b").call(allocate=pages(*range(8)))
    first.close()
    assert second.refusal(allocate=pages(0, 1, 2)).reason == "QUOTA"
    second.call(allocate=pages(0, 1))

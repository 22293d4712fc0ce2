import random

import pytest

from tests.support.toy_runner import Rig, ToyRunner, expected_output, mix, pass_rows
from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_executor.scheduling.scheduler import AGEING_STEPS

LOW, HIGH = common_pb2.PRIORITY_LOW, common_pb2.PRIORITY_HIGH


def prompt(length, seed=0):
    return [mix(seed, place) % 50 for place in range(length)]


def test_prompts_are_packed_and_chunked_and_only_last_rows_are_drawn():
    rig = Rig(ToyRunner(rows=32))
    for seed, length in enumerate([10, 10, 40]):
        rig.generate(prompt(length, seed), 1)
    step = rig.scheduler.plan()
    assert pass_rows(step.plan) == [10, 10, 12]
    assert len(step.draws.states) == 2


def test_the_next_step_names_a_token_that_is_not_yet_drawn():
    rig = Rig()
    rig.run(prompt(5), 3)
    assert [plan.awaited for plan in rig.runner.plans[1:]] == [{0: 0}, {0: 0}]


def test_the_longest_cached_prefix_is_restored_output_included():
    rig = Rig()
    output = rig.tokens[rig.run(prompt(40), 30)]
    longer = prompt(40) + output + prompt(5)
    second = rig.run(longer, 4)
    assert rig.cached[second] == 64
    assert rig.tokens[second] == expected_output(longer, 4)


@pytest.mark.parametrize("length", [1, 15, 16, 32, 37])
@pytest.mark.parametrize("pages", [3, 64], ids=["no page to spare", "roomy"])
def test_an_exact_repeat_gets_its_first_token_with_no_row_run(length, pages):
    rig = Rig(ToyRunner(pages=pages))
    rig.run(prompt(length), 10)
    for _ in range(2):
        computed = rig.engine.stats.computed_tokens
        repeat = rig.run(prompt(length), 10)
        assert rig.cached[repeat] == length
        assert rig.engine.stats.computed_tokens - computed == 9
        assert rig.tokens[repeat] == expected_output(prompt(length), 10)


def test_scopes_share_nothing():
    rig = Rig()
    rig.run(prompt(48), 1, cache_scope=b"one")
    assert rig.cached[rig.run(prompt(48), 1, cache_scope=b"two")] == 0


def test_choices_and_simultaneous_requests_compute_their_prefix_once():
    rig = Rig()
    choices = rig.generate(prompt(70), 1, n=4)
    rig.run(prompt(70) + prompt(3, seed=1), 1)
    assert rig.engine.stats.computed_tokens == 70 + 9
    assert [rig.cached[choice] for choice in choices] == [0] * 4


def test_pages_that_were_assigned_but_never_written_are_not_cached():
    rig = Rig(ToyRunner(rows=20, overlaps=False))
    cancelled = rig.generate(prompt(100), 5)
    rig.turn(2)
    rig.send(abort_ids=[cancelled])
    again = rig.run(prompt(100), 5)
    assert rig.cached[again] == 32
    assert rig.tokens[again] == expected_output(prompt(100), 5)


@pytest.mark.parametrize("turns", [0, 2, 12], ids=["waiting", "between chunks", "decoding"])
def test_a_cancelled_request_frees_its_pages_within_a_step(turns):
    rig = Rig(ToyRunner(rows=16))
    choices = rig.generate(prompt(100), 500, n=3)
    rig.turn(turns)
    rig.send(abort_ids=choices)
    assert (rig.pool.available < rig.pool.total) == (turns > 0)
    rig.turn()
    rig.assert_at_rest()


def test_the_ways_to_end():
    rig = Rig(ToyRunner(pages=2))
    output = expected_output(prompt(20), 12)
    stopped = rig.run(prompt(20), 12, ending_ids=[output[0]])
    assert (rig.tokens[stopped], rig.endings[stopped]) == (output[:1], inference_pb2.FINISH_REASON_STOP)
    assert rig.endings[rig.run(prompt(20), 12)] == inference_pb2.FINISH_REASON_LENGTH
    full = rig.run(prompt(20), 13)
    assert (rig.tokens[full], rig.endings[full]) == (output, inference_pb2.FINISH_REASON_CONTEXT_FULL)


def test_higher_priority_goes_first():
    rig = Rig(ToyRunner(rows=8))
    ids = [rig.generate(prompt(40, seed), 1, priority=p) for seed, p in enumerate([LOW, 0, HIGH])]
    rig.settle()
    assert list(rig.endings) == ids[::-1]


def test_higher_priority_takes_pages_from_lower():
    rig = Rig(ToyRunner(pages=4))
    low = rig.generate(prompt(40), 20, priority=LOW)
    rig.turn(4)
    high = rig.run(prompt(40, seed=1), 20, priority=HIGH)
    assert list(rig.endings) == [high, low]
    assert rig.tokens[low] == expected_output(prompt(40), 20)


@pytest.mark.parametrize("scarce", [{"rows": 4}, {"pages": 4}])
def test_low_priority_ages_past_a_flood_of_high(scarce):
    rig = Rig(ToyRunner(**{"pages": 64, "rows": 16, **scarce}))
    low = rig.generate(prompt(60), 2, priority=LOW)
    for turn in range(8 * AGEING_STEPS):
        if len(rig.link.work) < 12:
            rig.generate(prompt(10, seed=turn + 1), 4, priority=HIGH)
        rig.turn()
        if low in rig.endings:
            break
    assert turn > AGEING_STEPS
    assert rig.tokens[low] == expected_output(prompt(60), 2)


def test_decoders_that_exceed_the_budget_take_turns_and_let_new_work_in():
    rig = Rig(ToyRunner(pages=200, rows=8))
    ids = [rig.generate(prompt(1, seed), 1000) for seed in range(20)]
    rig.turn(100)
    assert min(len(rig.tokens[sequence]) for sequence in ids) > 25


@pytest.mark.parametrize(("policy", "rows"), [("latency", 4), ("balanced", 16), ("throughput", 63)])
def test_the_policy_limits_prefill_only_beside_decoding(policy, rows):
    rig = Rig(ToyRunner(rows=64), policy)
    rig.generate(prompt(64), 100)
    rig.turn(2)
    rig.generate(prompt(200, seed=1), 1)
    rig.turn()
    assert [pass_rows(plan) for plan in rig.runner.plans] == [[64], [1], [1, rows]]


def test_a_sequence_with_no_credit_gives_up_its_pages_to_others():
    rig = Rig(ToyRunner(pages=4))
    slow = rig.run(prompt(40), 20, credit=3)
    assert len(rig.tokens[slow]) == 3
    assert len(rig.tokens[rig.run(prompt(40, seed=1), 20)]) == 20
    rig.send(credit_ids=[slow], credits=[20])
    rig.settle()
    assert rig.tokens[slow] == expected_output(prompt(40), 20)


def test_paused_sequences_take_no_turns_from_those_that_are_read():
    rig = Rig(ToyRunner(pages=400, rows=64, draws=16), "latency")
    rig.run([1], 50, n=16, credit=1)
    live = rig.generate([2], 500)
    rig.turn(3)
    for seed in range(40):
        rig.generate(prompt(40, seed), 1)
    before = len(rig.tokens[live])
    rig.turn(40)
    assert len(rig.tokens[live]) - before == 40


def test_decoders_take_turns_when_their_histories_fill_the_step():
    rig = Rig(ToyRunner(list_space=100, overlaps=False))
    ids = [rig.generate(prompt(40, seed), 30, sampling={"presence_penalty": 1}) for seed in range(3)]
    rig.turn(30)
    assert min(len(rig.tokens[sequence]) for sequence in ids) > 5


def test_a_large_embed_lets_later_requests_in():
    rig = Rig(ToyRunner(rows=8))
    rig.send(embeddings=[{"id": rig.new_id(), "inputs": [{"ids": prompt(8, seed)} for seed in range(100)]}])
    rig.turn(5)
    later = rig.generate([1, 2], 1)
    rig.turn(6)
    assert later in rig.endings
    rig.settle()
    assert rig.answers[1].embed.usage.prompt_tokens == 800


def test_nobody_waits_for_a_prefix_that_a_less_urgent_job_has_promised():
    rig = Rig(ToyRunner(rows=16))
    rig.generate([*prompt(64), 1], 1, priority=LOW)
    rig.turn()
    urgent = rig.generate([*prompt(64), 2], 1, priority=HIGH)
    for seed in range(8):
        rig.generate(prompt(16, seed + 1), 1)
        rig.turn()
    assert urgent in rig.endings


def windowed_rig(pages, rows):
    return Rig(ToyRunner(pages=pages, rows=rows, windows=(None, 32, 32, 32)))


def test_a_system_prompt_outlives_the_window_while_requests_that_share_it_fill_the_pool():
    rng, rig = random.Random(0), windowed_rig(pages=40, rows=512)
    system, sequences = rng.choices(range(50), k=160), []
    while len(rig.endings) < 30:
        while len(sequences) < min(30, len(rig.endings) + 12):
            sequences.append(rig.generate(system + rng.choices(range(50), k=rng.randint(60, 120)), 12))
        rig.turn()
    assert [rig.cached[each] for each in sequences[1:]] == [160] * 29


def test_a_request_that_needs_the_whole_pool_lets_go_of_its_prefixs_window():
    rig, system = windowed_rig(pages=8, rows=64), [1] * 48
    rig.run([*system, 2], 1)
    count = rig.runner.limits.context_length - 49
    sequence = rig.run([*system, 3], count)
    assert (rig.cached[sequence], rig.scheduler.preemptions) == (48, 0)
    assert rig.tokens[sequence] == expected_output([*system, 3], count)
    rig.assert_at_rest()

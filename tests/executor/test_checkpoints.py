"""What a hybrid model finds in the cache. The toy runner checks every recurrent state that is read."""

import random

import pytest

from tests.support.toy_runner import VOCAB_SIZE, Rig, ToyRunner, expected_output


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def hybrid(states=32, state_pages=128, pages=400, rows=64, **settings):
    """As in Qwen3.5, a state is as large as about a hundred pages."""
    return Rig(ToyRunner(pages, rows, recurrent=(states, state_pages)), **settings)


def cached(rig, prompt, count=3):
    sequence = rig.run(prompt, count)
    assert rig.tokens[sequence] == expected_output(prompt, count)
    return rig.cached[sequence]


def test_a_system_prompt_is_checkpointed_where_the_second_question_parts_from_it():
    rig = hybrid()
    found = [cached(rig, text(0, 403) + text(question, 60)) for question in range(1, 7)]
    assert found == [0, 0, 400, 400, 400, 400]


def test_questions_that_arrive_together_wait_for_that_checkpoint():
    rig = hybrid()
    sequences = [rig.generate(text(0, 403) + text(question, 60), 3) for question in range(1, 7)]
    rig.settle()
    assert [rig.cached[sequence] for sequence in sequences] == [0, 0, 400, 400, 400, 400]


def test_a_state_no_larger_than_a_page_is_kept_with_every_page():
    rig = hybrid(states=400, state_pages=1)
    assert [cached(rig, text(0, 403) + text(question, 60)) for question in (1, 2)] == [0, 400]


@pytest.mark.parametrize("dropped", [0, 2, 4, 19])
def test_a_next_turn_that_rewrites_the_end_of_the_prompt_recomputes_under_a_page(dropped):
    for length in range(96, 112):
        rig, prompt = hybrid(), text(0, length)
        cached(rig, prompt, 40)
        shared = length - dropped
        assert cached(rig, [*prompt[:shared], VOCAB_SIZE - 1, *text(1, 50)]) > shared - 16


def test_a_next_turn_finds_the_answer_which_keeps_only_one_checkpoint():
    rig, prompt = hybrid(), text(0, 40)
    cached(rig, prompt, 150)
    # The prompt's two page ends, its own end, and the answer's last page end.
    assert rig.cache.states.cached == 4
    assert cached(rig, prompt + expected_output(prompt, 150) + text(1, 9)) == 176


@pytest.mark.parametrize("length", [1, 16, 45, 48])
def test_an_exact_repeat_runs_no_row_of_its_prompt(length):
    rig, prompt = hybrid(), text(0, length)
    cached(rig, prompt)
    before = rig.engine.stats.computed_tokens
    assert cached(rig, prompt, 20) == length
    assert rig.engine.stats.computed_tokens - before == 19


def test_choices_compute_their_prompt_once():
    rig = hybrid()
    rig.run(text(0, 200), 5, n=8)
    assert rig.engine.stats.computed_tokens == 200 + 8 * 4


def test_checkpoints_thin_out_with_the_length_and_a_prompt_loses_at_most_a_quarter():
    rig, prompt = hybrid(state_pages=2, pages=200), text(0, 1100)
    cached(rig, prompt)
    assert rig.cache.states.cached < 20
    for shared in (1000, 700, 300):
        assert shared >= cached(rig, [*prompt[:shared], *text(shared, 5)]) > shared * 0.75


def test_a_system_prompts_checkpoint_outlives_those_of_its_questions():
    rig = hybrid(states=12)
    assert [cached(rig, text(0, 100) + text(question, 60), 20) for question in range(1, 20)][2:] == [96] * 17


def test_a_preempted_job_goes_on_from_its_last_full_page():
    rig = hybrid(pages=9)
    first, second = (rig.generate(text(seed, 20), 100, credit=credit) for seed, credit in [(0, 50), (1, 0)])
    rig.settle()
    rig.scheduler.requeue(rig.scheduler.running[0])
    before = rig.engine.stats.computed_tokens
    rig.send(credit_ids=[first], credits=[51], abort_ids=[second])
    rig.settle()
    assert rig.tokens[first] == expected_output(text(0, 20), 51)
    assert rig.engine.stats.computed_tokens - before == 70 - 64


def test_more_requests_than_states_take_turns():
    rig = hybrid(states=4)
    sequences = {rig.generate(text(seed, 30), 20): text(seed, 30) for seed in range(9)}
    rig.settle()
    assert all(rig.tokens[sequence] == expected_output(prompt, 20) for sequence, prompt in sequences.items())
    rig.assert_at_rest()


def test_a_lost_step_starts_the_state_again_and_loses_no_token(monkeypatch):
    monkeypatch.setattr("tokenloom_executor.engine.RETRY_PAUSES", (0,))
    rig = hybrid()
    sequence = rig.generate(text(0, 30), 40)
    rig.turn(20)
    rig.runner.faults["collect"].append(MemoryError())
    rig.settle()
    assert rig.tokens[sequence] == expected_output(text(0, 30), 40)
    rig.assert_at_rest()


def test_a_flood_of_short_choices_cannot_keep_every_state_from_another_tenant():
    rig = hybrid(states=8)
    rig.generate(text(0, 5), 500, n=64, tenant={"name": "flood"})
    rig.turn(10)
    other = rig.generate(text(1, 300), 2, tenant={"name": "other"})
    rig.turn(16)
    assert rig.tokens[other] == expected_output(text(1, 300), 2)


@pytest.mark.parametrize("states", [8, 16])
def test_a_system_prompt_is_found_while_more_requests_run_than_there_are_states(states):
    rig = hybrid(states)
    for other in range(100, 100 + states):
        rig.generate(text(other, 5), other // 2)
    sequences = [rig.generate(text(0, 100) + text(question, 40), 35) for question in range(1, 25)]
    rig.settle()
    assert [rig.cached[sequence] for sequence in sequences[-12:]] == [96] * 12


def test_a_system_prompts_checkpoint_outlives_those_of_other_prompts():
    rig = hybrid(states=8)
    for question in (1, 2):
        cached(rig, text(0, 100) + text(question, 40))
    for other in range(10, 14):
        cached(rig, text(other, 50))
    assert cached(rig, text(0, 100) + text(3, 40)) == 96


def test_a_long_prompt_ends_although_every_larger_step_runs_out_of_memory(monkeypatch):
    monkeypatch.setattr("tokenloom_executor.engine.RETRY_PAUSES", (0, 0, 0))
    rig = hybrid(rows=8)
    submit = rig.runner.submit

    def submit_few_rows(plan):
        submit(plan)
        if len(plan.tokens) > 4:
            raise MemoryError

    monkeypatch.setattr(rig.runner, "submit", submit_few_rows)
    sequence = rig.generate(text(0, 200), 3)
    rig.turn(300)
    assert rig.tokens[sequence] == expected_output(text(0, 200), 3)
    rig.assert_at_rest()

"""The real runner and kernels in this process: two steps in flight, and speculation."""

import json
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.tiny_models import EOS_ID, VOCAB_SIZE, write_model
from tests.support.toy_runner import Rig, ToyRunner, expected_output
from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings, FrontendSettings
from tokenloom_executor.assembly import load_runner
from tokenloom_frontend.text.loading import load_text
from tokenloom_kernels.cpu import CpuKernels

SCHEMA = {"type": "array", "items": {"enum": ["the dog", "the loom"]}, "minItems": 6, "maxItems": 9}
# Few tokens are likely under this, so the output repeats itself.
NARROW = dict.fromkeys(range(60, 63), 8.0)
SAMPLINGS = [
    {"temperature": 0, "logit_bias": {60: 30}},
    {"seed": 1, "logit_bias": NARROW},
    {"seed": 2, "logit_bias": NARROW, "frequency_penalty": 0.05, "repetition_penalty": 1.05},
]


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(1)


@pytest.fixture(scope="module")
def text(tiny_model):
    return load_text(FrontendSettings(model=str(tiny_model)))


def rig_for(model, kernels, text, overlaps=False, speculate=None):
    settings = ExecutorSettings(model=str(model), kv_pages=14, max_batch_tokens=24, speculate=speculate)
    runner = load_runner(settings, kernels)
    runner.overlaps = overlaps
    rig = Rig(runner, token_count=VOCAB_SIZE, speculate=speculate)
    rig.link.hello.token_pieces.extend(text.pieces)
    rig.link.hello.special_token_ids.extend(text.special_ids)
    return rig


def workload(rig, text):
    """Each kind of request alone, and then all at once in a pool too small for them."""
    message = inference_pb2.GenerateRequest(
        prompt={"text": "a"}, constraint={"json_schema": json.dumps(SCHEMA)}
    )
    kinds = [{"sampling": sampling, "logprobs": 2} for sampling in SAMPLINGS]
    kinds.append({"sampling": {"logit_bias": {EOS_ID: 9, 60: 8}}, "ending_ids": [EOS_ID], "min_tokens": 25})
    kinds.append(
        {"sampling": {"seed": 3}, "ending_ids": [EOS_ID], "grammar": text.prepare(message, 99).grammar}
    )
    ids = []
    for alone in (True, False):
        for kind in kinds:
            ids.append(rig.generate(range(10, 30), 90, **kind))
            if alone:
                finish(rig)
    finish(rig)
    rig.assert_at_rest()
    return [
        (rig.tokens[i], rig.endings[i], [(s.logprob, s.top_logprobs) for s in rig.scores[i]]) for i in ids
    ]


def finish(rig):
    while rig.link.work:
        rig.turn()
    rig.settle()


@pytest.fixture(scope="module")
def plain(tiny_model, kernels, text):
    rig = rig_for(tiny_model, kernels, text)
    results = workload(rig, text)
    assert rig.scheduler.preemptions
    assert results[:5] == results[5:]
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    assert len(json.loads(tokenizer.decode(results[4][0]))) >= 6
    return results


def test_two_steps_in_flight_change_nothing(tiny_model, kernels, text, plain):
    rig = rig_for(tiny_model, kernels, text, overlaps=True)
    assert workload(rig, text) == plain


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("drafter", ["ngram", "twin", "stranger"])
def test_speculation_changes_nothing(tiny_model, kernels, text, plain, tmp_path, drafter, overlaps):
    if drafter == "stranger":
        write_model(tmp_path, "gpt2", torch.float16, n_embd=32, n_head=2, n_positions=64)
    speculate = {"ngram": "ngram", "twin": str(tiny_model), "stranger": str(tmp_path)}[drafter]
    rig = rig_for(tiny_model, kernels, text, overlaps, speculate)
    assert workload(rig, text) == plain
    stats = rig.engine.stats
    assert stats.drafted_tokens > stats.accepted_tokens > (0 if drafter == "stranger" else 50)


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, kernels, text, tmp_path):
    with pytest.raises(StartupError, match="same tokenizer"):
        rig_for(tiny_model, kernels, text, speculate=str(write_model(tmp_path, vocab_size=500)))


def toy_rig(**limits):
    runner = ToyRunner(**limits)
    runner.draft = ToyRunner(**limits)
    return Rig(runner, speculate="ngram")


@pytest.mark.parametrize("failing", ["main", "draft"])
def test_a_failed_step_resets_the_draft_too(failing):
    rig = toy_rig()
    sequence = rig.generate([1, 2, 3], 100)
    rig.turn(8)
    (rig.runner if failing == "main" else rig.runner.draft).faults["collect"].append(MemoryError())
    rig.settle()
    assert rig.tokens[sequence] == expected_output([1, 2, 3], 100)
    assert rig.engine.stats.accepted_tokens == rig.engine.stats.drafted_tokens > 70


def test_the_draft_model_holds_and_computes_a_shared_prompt_once():
    rig, prompt = toy_rig(pages=24, overlaps=False), [n % 50 for n in range(200)]
    rig.run(prompt, 20)
    accepted, drafts = rig.engine.stats.accepted_tokens, rig.runner.draft.plans
    drafts.clear()
    sequences = rig.run(prompt, 20, n=4)
    assert all(rig.tokens[each] == expected_output(prompt, 20) for each in sequences)
    assert rig.engine.stats.accepted_tokens - accepted >= 4 * 8
    assert sum(len(plan.tokens) for plan in drafts) < len(prompt)


def test_drafting_backs_off_when_it_misses():
    rig = toy_rig()
    # The draft model is told nothing of penalties, and they change every token of the toy.
    rig.run([1, 2, 3], 400, sampling={"frequency_penalty": 1})
    assert 0 < rig.engine.stats.drafted_tokens < 100


def test_a_draft_model_that_keeps_failing_is_seldom_tried():
    rig = toy_rig()
    rig.runner.draft.faults["submit"].extend([MemoryError()] * 20)
    assert rig.tokens[rig.run([1, 2, 3], 200)] == expected_output([1, 2, 3], 200)
    assert len(rig.runner.draft.faults["submit"]) > 5


def test_paused_sequences_do_not_count_as_a_full_batch():
    rig = toy_rig(overlaps=False)
    rig.run([1], 50, n=8, credit=1)
    rig.run([1, 2, 3], 50)
    assert rig.engine.stats.accepted_tokens > 30


def test_nothing_is_drafted_in_a_full_batch():
    rig = toy_rig(overlaps=False)
    for first in range(8):
        rig.generate([first], 20)
    rig.settle()
    assert rig.engine.stats.drafted_tokens == 0


def test_a_pool_larger_than_memory_is_refused(tiny_model, kernels):
    settings = ExecutorSettings(model=str(tiny_model))
    with pytest.raises(StartupError, match="lower --kv-pages"):
        load_runner(replace(settings, kv_pages=1 << 40), kernels)

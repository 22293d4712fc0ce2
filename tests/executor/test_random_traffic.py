"""Random requests, credits, aborts and faults against the toy runner, which knows every right answer."""

import random
from functools import partial
from itertools import accumulate
from statistics import mean

import pytest

from tests.support.toy_runner import VOCAB_SIZE, Rig, ToyRunner, expected_output, mix
from tests.support.toy_tiers import DictStore, TieredRig
from tokenloom.v1 import common_pb2, inference_pb2
from tokenloom_executor import engine


def random_prompt(rng, stems, longest):
    stem = rng.choice(stems)[: rng.choice([1, 15, 16, 17, 32, 37, 48, 70])]
    return (stem + [rng.randrange(VOCAB_SIZE) for _ in range(rng.choice([0, 0, 1, 20]))])[:longest]


def ask_for_scores(rig, rng, stems, question):
    """The toy ignores the bias that forces a token, so what it draws shows which state it was given."""
    context = rig.runner.limits.context_length
    prompt = random_prompt(rng, stems, context - 1)
    endings = [rng.choices(range(3), k=min(rng.choice([1, 2, 20]), context - len(prompt))) for _ in range(3)]
    rig.send(scorings=[{"id": question, "prompt": prompt, "continuations": [{"ids": e} for e in endings]}])
    return [[expected_output(prompt + ending[:k], 1)[0] for k in range(len(ending))] for ending in endings]


def ask_for_embeddings(rig, rng, stems, question):
    inputs = [random_prompt(rng, stems, rig.runner.limits.context_length) for _ in range(3)]
    pooling = rng.choice([inference_pb2.POOLING_LAST, inference_pb2.POOLING_MEAN])
    rig.send(embeddings=[{"id": question, "inputs": [{"ids": ids} for ids in inputs], "pooling": pooling}])
    states = [list(accumulate(ids, mix, initial=0))[1:] for ids in inputs]
    return [mean(each) if pooling == inference_pb2.POOLING_MEAN else each[-1] for each in states]


WINDOWS = [(None,), (None,), (None, 8, 8), (40,), (None, 17, 33)]


@pytest.mark.parametrize("batch", range(len(WINDOWS)))
@pytest.mark.parametrize("speculate", [False, True])
def test_every_sequence_gets_its_own_output_once_and_nothing_leaks(batch, speculate, monkeypatch):
    monkeypatch.setattr(engine, "RETRY_PAUSES", (0, 0, 0))
    rigs = [run_traffic(seed, speculate, WINDOWS[batch]) for seed in range(25 * batch, 25 * batch + 12)]
    assert any(rig.scheduler.preemptions for rig in rigs)
    assert any(rig.engine.stats.drafted_tokens for rig in rigs) == speculate


@pytest.mark.parametrize("speculate", [False, True])
def test_so_it_does_with_recurrent_states(speculate, monkeypatch):
    monkeypatch.setattr(engine, "RETRY_PAUSES", (0, 0, 0))
    pools = [(4, 1), (6, 2), (12, 4), (64, 1), (64, 8)]
    rigs = [run_traffic(seed, speculate, (None,), pools[seed % 5]) for seed in range(15)]
    assert any(rig.scheduler.preemptions for rig in rigs)
    assert any(rig.engine.stats.accepted_tokens for rig in rigs) == speculate


@pytest.mark.parametrize(
    ("windows", "recurrent"), [*((each, None) for each in WINDOWS[1:]), ((None,), (12, 2))], ids=str
)
def test_so_it_does_with_tiers_whatever_the_store_does(windows, recurrent, monkeypatch):
    monkeypatch.setattr(engine, "RETRY_PAUSES", (0, 0, 0))
    rigs = [
        run_traffic(seed, seed % 4 == 0, windows, recurrent, partial(tiered_rig, seed)) for seed in range(6)
    ]
    assert any(rig.scheduler.preemptions and rig.tiers.restored_tokens for rig in rigs)
    counts = [each for rig in rigs for each in rig.tiers.counts]
    assert {each.name for each in counts if each.hits} == {"host", "store"}
    assert any(each.errors for each in counts)


def tiered_rig(seed, *arguments, **settings):
    """Host memory has from 2 to 128 slots. Between steps the store misbehaves, and caches are emptied."""
    rng, store = random.Random(seed), DictStore() if seed % 5 else None
    size, lag = rng.choice([1 << 13, 1 << 17, 1 << 18]), rng.choice([0, 1, 4])
    rig = TieredRig(*arguments, store, seed, size, lag, kv_host_megabytes=1, **settings)

    def disturb():
        if (chance := rng.random()) < 0.05 and store:
            store.misbehave(rng)
        elif chance > 0.998:
            rig.tiers.clear()
        elif chance > 0.93:
            rig.cache.clear()
            if chance > 0.96:
                rig.tiers.host.clear()

    rig.engine.chores.append(disturb)
    return rig


def run_traffic(seed, speculate, windows, recurrent=None, new_rig=Rig):
    rng = random.Random(seed)
    runner = ToyRunner(
        pages=rng.choice([2, 5, 9, 40]),
        rows=rng.choice([1, 3, 24, 64]),
        draws=rng.choice([1, 3, 16]),
        overlaps=rng.random() < 0.7,
        list_space=rng.choice([1500, 1 << 20]),
        windows=windows,
        recurrent=recurrent,
    )
    if speculate:
        runner.draft = ToyRunner(
            runner.limits.pages, runner.limits.rows, windows=windows[-2:], recurrent=recurrent
        )
    rig = new_rig(
        runner, rng.choice(["latency", "balanced", "throughput"]), speculate="ngram" if speculate else None
    )
    context = runner.limits.context_length
    stems = [[rng.randrange(VOCAB_SIZE) for _ in range(70)] for _ in range(2)]
    expected, credits, aborted, questions = {}, {}, set(), {}
    faulty = rng.random() < 0.3

    for _ in range(40):
        action = rng.random()
        if action < 0.35:
            prompt, count = random_prompt(rng, stems, context - 1), rng.choice([1, 2, 10, 40])
            endings, penalized = rng.choice([[], [7]]), rng.random() < 0.3
            output = expected_output(prompt, min(count, context - len(prompt)), endings, penalized)
            resumed = rng.randrange(len(output)) if rng.random() < 0.2 else 0
            credit = rng.choice([1, 5, 1000])
            ids = rig.generate(
                prompt,
                count,
                n=(n := rng.choice([1, 1, 3])),
                credit=credit,
                output=output[:resumed],
                ending_ids=endings,
                priority=rng.randrange(4),
                sampling={"frequency_penalty": float(penalized)},
            )
            for sequence in ids if n > 1 else [ids]:
                expected[sequence], credits[sequence] = output[resumed:], max(0, credit - resumed)
        elif action < 0.45:
            question = rig.new_id()
            questions[question] = rng.choice([ask_for_scores, ask_for_embeddings])(rig, rng, stems, question)
        elif action < 0.5 and rig.link.work:
            aborted.add(victim := rng.choice(sorted(rig.link.work)))
            rig.send(abort_ids=[victim])
        elif action < 0.6 and credits:
            credits[sequence := rng.choice(sorted(credits))] = 1000
            rig.send(credit_ids=[sequence], credits=[1000])
        elif action < 0.63:
            rig.cache.clear()
        elif action < 0.68 and faulty:
            runner.faults[rng.choice(["submit", "sample", "collect"])].append(
                rng.choice([MemoryError, OSError])()
            )
        rig.turn(rng.choice([0, 1, 1, 5]))

    # Whatever the readers that have stopped hold, everyone else gets all that they have credit for.
    rig.settle()
    for sequence, output in expected.items():
        if sequence not in aborted and not isinstance(rig.endings.get(sequence), common_pb2.Failure):
            assert rig.tokens[sequence] == output[: credits[sequence]], seed
    rig.send(credit_ids=list(expected), credits=[1000] * len(expected))
    rig.settle()
    rig.assert_at_rest()
    for question in questions.keys() - aborted:
        answer = rig.answers[question]
        found = [[token.token_id for token in result.tokens] for result in answer.score.results]
        found += [pytest.approx(vector.values[0], rel=1e-6) for vector in answer.embed.embeddings]
        assert found == questions[question] or (faulty and answer.failure.reason == "MODEL_FAILED"), seed
    for sequence, output in expected.items():
        ending = rig.endings.get(sequence)
        if isinstance(ending, common_pb2.Failure):
            assert faulty and ending.reason == "MODEL_FAILED"
        if sequence in aborted or isinstance(ending, common_pb2.Failure):
            assert rig.tokens[sequence] == output[: len(rig.tokens[sequence])], seed
        else:
            assert rig.tokens[sequence] == output, seed
            assert ending not in (None, inference_pb2.FINISH_REASON_ERROR)
    return rig

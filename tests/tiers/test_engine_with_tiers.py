"""What is restored and what is computed, on the toy runner, which knows every right answer."""

import random
import threading

import pytest
from structlog.testing import capture_logs

from tests.support.processes import wait_until
from tests.support.toy_runner import VOCAB_SIZE, ToyRunner, expected_output
from tests.support.toy_tiers import DictStore, TieredRig
from tokenloom_common.failures import StartupError
from tokenloom_executor import engine
from tokenloom_executor.cache.tiers.memory import Item
from tokenloom_kernels.layout import NO_TOKEN, PAGE_SIZE


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def tiered(store=None, runner=None, **settings):
    return TieredRig(runner or ToyRunner(pages=12), store=store, seed=0, lag=1, **settings)


def cached(rig, prompt, count=3, **fields):
    """How many tokens were found. The answer must be right either way."""
    sequence = rig.run(prompt, count, **fields)
    assert rig.tokens[sequence] == expected_output(prompt, count)
    rig.assert_at_rest()
    return rig.cached[sequence]


def test_an_evicted_prefix_comes_back_from_host_memory_output_included():
    rig, prompt = tiered(kv_host_megabytes=1), text(0, 100)
    cached(rig, prompt, 30)
    cached(rig, text(1, 189))
    assert cached(rig, prompt + expected_output(prompt, 30)) == rig.tiers.restored_tokens == 128
    assert (rig.tiers.host.counts.hits, rig.tiers.host.counts.read_bytes) == (8, 8 << 13)


def test_a_preempted_job_resumes_from_host_memory():
    rig = tiered(kv_host_megabytes=1)
    sequences = [rig.generate(text(seed, 60), 120) for seed in range(2)]
    rig.settle()
    assert [rig.tokens[each] for each in sequences] == [expected_output(text(n, 60), 120) for n in range(2)]
    assert rig.scheduler.preemptions and rig.tiers.restored_tokens
    assert rig.engine.stats.computed_tokens < 2 * 180 + PAGE_SIZE * rig.scheduler.preemptions


@pytest.mark.parametrize(
    ("model", "length", "records"),
    [
        ({}, 144, 9),
        # Of a windowed group, only the pages that the next token attends to.
        ({"windows": (None, 20, 20)}, 144, 9 + 2 * 2),
        ({"windows": (40,)}, 144, 3),
        ({"recurrent": (12, 8)}, 144, 9 + 1),
    ],
    ids=str,
)
def test_another_executor_reads_what_it_needs_of_a_prefix_once_for_all_choices(model, length, records):
    store, prompt = DictStore(), text(0, 150)
    cached(tiered(store, ToyRunner(pages=20, **model)), prompt)
    rig = tiered(store, ToyRunner(pages=20, **model))
    sequences = rig.run(prompt, 3, n=3)
    assert [rig.tokens[each] for each in sequences] == [expected_output(prompt, 3)] * 3
    assert (rig.cached[sequences[0]], rig.tiers.restored_tokens) == (length, length)
    assert (rig.tiers.store.counts.hits, rig.tiers.store.counts.written_bytes) == (records, 0)


def test_a_hybrid_stores_the_end_of_its_answer_but_not_every_page_on_the_way():
    store, prompt = DictStore(), text(0, 20)
    cached(tiered(store, ToyRunner(recurrent=(12, 64))), prompt, 200)
    # Its pages, the checkpoint near the end of the prompt, and the last.
    assert len(store.records) == 13 + 2
    assert cached(tiered(store, ToyRunner(recurrent=(12, 64))), prompt + expected_output(prompt, 200)) == 208


def test_pages_are_in_the_store_while_their_sequence_still_runs():
    store = DictStore()
    rig = tiered(store)
    rig.run(text(0, 70), 100, credit=20)
    assert rig.scheduler.running and len(store.records) == 5


def test_another_scope_finds_nothing():
    cached(tiered(store := DictStore()), text(0, 100), cache_scope=b"ours")
    assert [cached(tiered(store), text(0, 100), cache_scope=each) for each in (b"theirs", b"ours")] == [0, 96]


def test_a_prefix_longer_than_host_memory_streams_through_it():
    small = {"kv_host_megabytes": 1, "size": 1 << 18}
    cached(tiered(store := DictStore(), **small), text(0, 180))
    assert cached(tiered(store, **small), text(0, 180)) == 176


def test_a_damaged_page_costs_the_prefix_from_there_on_and_is_written_again():
    cached(tiered(store := DictStore()), text(0, 180))
    store.records[list(store.records)[4]] += b"!"
    rig = tiered(store)
    assert cached(rig, text(0, 180)) == rig.tiers.restored_tokens == 64
    assert cached(tiered(store), text(0, 180)) == 176


def test_a_prefix_in_use_is_written_again_to_a_store_that_lost_it():
    cached(rig := tiered(store := DictStore()), text(0, 100))
    store.records.clear()
    assert cached(rig, text(0, 100)) == 100
    assert cached(tiered(store), text(0, 100)) == 96


def test_a_full_folder_drops_a_prefix_from_its_end(tmp_path):
    def folder():
        settings = {"kv_store": str(tmp_path), "kv_store_megabytes": 1, "kv_store_timeout_seconds": 30}
        return TieredRig(ToyRunner(pages=12), size=1 << 16, **settings)

    cached(rig := folder(), text(0, 170))
    cached(rig, text(1, 130))
    assert 64 <= cached(folder(), text(0, 170)) < 160


@pytest.mark.parametrize("turns", range(0, 16, 3))
def test_nothing_comes_back_after_clearing_not_even_what_was_on_its_way(turns):
    cached(tiered(store := DictStore()), text(0, 100))
    rig = tiered(store, kv_host_megabytes=1)
    sequences = [rig.generate(text(seed, 100), 1) for seed in range(2)]
    rig.turn(turns)
    rig.send(abort_ids=sequences)
    rig.cache.clear()
    cleared = rig.tiers.clear()
    rig.settle()
    assert cleared.result() and not store.records
    assert [cached(rig, text(seed, 100)) for seed in range(2)] == [0, 0]


def test_an_exact_repeat_doesnt_overwrite_a_page_that_is_still_being_copied():
    """The prompt ends within a page that its answer fills. In a full pool a repeat takes that page over."""
    prompt = text(0, 24)
    rig = TieredRig(ToyRunner(pages=3), seed=0, lag=1000, kv_host_megabytes=1)
    first = rig.generate(prompt, 10)
    rig.turn(20)
    rig.generate([1], 1, credit=1)
    rig.generate(prompt, 8, sampling={"frequency_penalty": 1})
    rig.settle()
    rig.cache.clear()
    assert cached(rig, prompt + rig.tokens[first]) == 32


def test_pages_that_led_to_nan_leave_every_tier():
    rig = tiered(store := DictStore(), kv_host_megabytes=1)
    sequence = rig.run(text(0, 100), 9, credit=1)
    assert store.records
    collect = rig.runner.collect

    def not_finite():
        output = collect()
        output.tokens = [NO_TOKEN]
        return output

    rig.runner.collect = not_finite
    rig.send(credit_ids=[sequence], credits=[2])
    rig.settle()
    rig.runner.collect = collect
    assert rig.endings[sequence].reason == "MODEL_FAILED" and not store.records
    assert cached(rig, text(0, 100)) == 0


def test_others_decode_while_a_read_hangs_and_its_job_isnt_taken_for_stalled(monkeypatch):
    monkeypatch.setattr(engine, "STALL_SECONDS", 0)
    cached(tiered(store := DictStore()), text(0, 100))
    reading, release = threading.Event(), threading.Event()
    store.trouble = lambda call: call != "read" or reading.set() or release.wait()
    rig = TieredRig(store=store, kv_store_timeout_seconds=60)
    waiting = rig.generate(text(0, 100), 3)
    wait_until(lambda: rig.turn() or reading.is_set())
    other = rig.generate([1, 2, 3], 40)
    rig.turn(60)
    assert rig.tokens[other] == expected_output([1, 2, 3], 40) and waiting not in rig.endings
    release.set()
    rig.settle()
    assert (rig.cached[waiting], rig.tokens[waiting]) == (96, expected_output(text(0, 100), 3))


@pytest.mark.parametrize("hung", ["contains", "read", "write"])
def test_a_store_that_hangs_costs_a_miss_one_line_and_bounded_memory(hung):
    cached(tiered(store := DictStore(), size=1 << 16), text(0, 100))
    release = threading.Event()
    store.trouble = lambda call: call != hung or release.wait()
    with capture_logs() as lines:
        settings = {"kv_store_timeout_seconds": 0.02, "kv_host_megabytes": 1}
        rig = TieredRig(ToyRunner(pages=12), store=store, size=1 << 16, **settings)
        for seed in range(8):
            sequence = rig.generate(text(seed, 100), 3)
            rig.settle(writes=False)
            assert rig.tokens[sequence] == expected_output(text(seed, 100), 3)
            assert hung == "write" or rig.cached[sequence] == 0
        wait_until(lambda: rig.turn() or rig.tiers.store.counts.errors)
    assert [line["log_level"] for line in lines].count("warning") == 1
    [slots] = rig.tiers.host.pools
    wait_until(lambda: rig.turn() or slots.available >= slots.total // 2)
    assert hung != "write" or rig.tiers.store.counts.dropped_writes
    release.set()
    rig.settle()
    rig.assert_at_rest()


def test_a_sessions_blocks_outlive_clearing_until_they_are_deleted():
    def outcome(rig, call, *arguments):
        results = []
        call(*arguments, results.append)
        rig.settle()
        return results

    first, second = tiered(store := DictStore()), tiered(store)
    first.runner._cache[3, 0] = "kept"
    assert outcome(first, first.tiers.save, [Item(b"key", 0, 3)], 60) == [True]
    first.tiers.clear()
    first.settle()
    assert outcome(second, second.tiers.load, [Item(b"key", 0, 7)]) == [True]
    assert second.runner._cache[7, 0] == "kept"
    second.tiers.delete([Item(b"key", 0, 0)])
    second.settle()
    assert outcome(second, second.tiers.load, [Item(b"key", 0, 7)]) == [False]


def test_host_memory_too_small_for_the_model_is_refused_by_name():
    with pytest.raises(StartupError, match="--kv-host-megabytes must be at least 3 "):
        tiered(kv_host_megabytes=2, size=3 << 19)

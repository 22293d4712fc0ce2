"""Sessions whose executor is killed, against a plain model and against the memory of the one that died."""

import copy
import random
import tracemalloc
from collections import Counter

import pytest

from tests.support.session_commands import Commands
from tests.support.session_fleet import Fleet
from tests.support.session_model import ModelSession, results_of
from tests.support.session_rig import SessionRig, SessionRunner, embeddings, forward, pages, toy_generate
from tokenloom.v1.session_pb2 import OpenRequest
from tokenloom_executor.sessions import history
from tokenloom_frontend.core.replay import failover, log, progress
from tokenloom_kernels.layout import PAGE_SIZE


def rigs(pages=200, rows=64, states=200, session_share=0.9, **runner):
    return lambda: SessionRig(
        SessionRunner(pages, rows, states=states, **runner), session_share=session_share
    )


def memory(session):
    """What the executor holds for each handle."""
    rig, served = session.served
    cache, state = rig.runner._cache, served.state
    held = {
        ("page", handle): [
            cache[page.blocks[0] * PAGE_SIZE + slot] if page.written >> slot & 1 else None
            for slot in range(PAGE_SIZE)
        ]
        for handle, page in state.pages.resources.items()
    }
    for handle, each in state.embeddings.resources.items():
        held["embedding", handle] = each.written and rig.runner._states[state.embeddings.pool.state_of(each)]
    return held


def decode(session, start, count, kv_pages=None):
    """Goes on from a pass that ended at slot `start`."""
    for end in range(start + 1, start + count + 1):
        session.send(forward=forward(None, end, kv_pages and kv_pages[: -(-end // PAGE_SIZE)]))
    session.fleet.settle()


def sampled(session):
    return [output.sample.token_id for response in session.arrivals for output in response.outputs]


def send_random_commands(fleet, session, model, chance, racing, snapshots=False):
    """Some executors die on the way. Returns the requests."""
    commands, sent = Commands(chance, copy.deepcopy(model)), []
    for _ in range(chance.randrange(40)):
        queue = chance.choice([0, 0, 1, 2])
        fields = {"queue": queue, **commands.draw(queue)}
        if any("snapshot" in name for name in fields) and not snapshots:
            continue
        reads, writes = commands.reads, commands.writes
        if any("snapshot" in name for name in fields):
            writes = {*writes, "snapshots"}
        if not racing:
            fields["after"] = [
                request.id
                for request, read, written in sent
                if request.queue != queue and (written & (reads | writes) or read & writes)
            ]
        request = OpenRequest(id=session.send(**fields), **fields)
        commands.model.apply(request)
        sent.append((request, reads, writes))
        fleet.turn(chance.choice([0, 0, 1, 2]), answering=chance.random() < 0.7)
        if chance.random() < 0.04:
            fleet.kill()
    fleet.settle()
    assert session.ending is None, session.ending
    return [request for request, _, _ in sent]


@pytest.mark.parametrize("kind", ["ordered", "racing", "recurrent"])
def test_random_sessions_go_on_as_if_nothing_had_happened(kind, monkeypatch):
    monkeypatch.setattr(log, "_LEAST_GROWTH_BYTES", 512)
    seen = Counter()
    for seed in range(4):
        chance = random.Random(seed)
        shape = {"recurrent": (40, 2)} if kind == "recurrent" else {"windows": (None, 8)[: 1 + seed % 2]}
        with Fleet(rigs(rows=24, draws=2 + seed % 2 * 14, overlaps=seed % 4 > 0, **shape)) as fleet:
            session, model = fleet.open(), ModelSession("", {})
            session.run(start={})
            for _ in range(12):
                for request in send_random_commands(fleet, session, model, chance, kind == "racing"):
                    got = results_of(session.responses[request.id])
                    seen[got if isinstance(got, str) else request.WhichOneof("command")] += 1
                    expected = model.apply(request, got if got == "UNSUPPORTED" else None)
                    assert kind == "racing" or got == expected, request
                before, pinned = memory(session), fleet.rig.cache.pinned
                fleet.kill()
                fleet.settle()
                assert memory(session) == before
                assert fleet.rig.cache.pinned <= pinned and not fleet.rig.runner.stray_reads
            assert len(session.arrivals) == session.sent
    assert set(seen) >= {"forward", "fork", "free", "read_embeddings", "QUEUE_HALTED", "UNWRITTEN"}


def test_a_pass_that_is_answered_after_its_context_was_freed_is_logged_before_that():
    with Fleet(rigs(rows=64, draws=1)) as fleet:
        session = fleet.open()
        session.run(allocate=pages(0, 1))
        session.run(forward=forward(range(16)))
        slow = forward([1, 2, 3], 19)
        slow["outputs"] *= 5
        reader, freeing = session.send(queue=1, forward=slow), session.send(queue=2, free=pages(0))
        fleet.settle()
        assert [response.id for response in session.arrivals[-2:]] == [freeing, reader]
        before = memory(session)
        fleet.kill()
        fleet.settle()
        assert memory(session) == before and before["page", 1][2]


def test_a_long_answer_is_replayed_as_one_prompt_and_billed_once():
    with Fleet(rigs(rows=128)) as fleet:
        session = fleet.open()
        session.run(allocate=pages(*range(20)))
        session.run(forward=forward([1, 2, 3]))
        decode(session, 3, 253)
        fleet.kill()
        fleet.settle()
        assert [len(plan.tokens) for plan in fleet.rig.runner.plans] == [128, 128]
        decode(session, 256, 20)
        assert sampled(session) == toy_generate([1, 2, 3], 274)
        assert session.call.facts.usage == {"prompt_tokens": 3, "completion_tokens": 274}


def test_what_was_freed_or_rolled_back_leaves_the_log_and_forks_share_again():
    with Fleet(rigs(), session_log_megabytes=0.05) as fleet:
        session = fleet.open()
        session.run(allocate=pages(0, 1, 2))
        session.run(forward=forward(range(40)))
        for _ in range(100):
            session.send(fork={"source": pages(0, 1, 2), "handles": [3, 4, 5]})
            session.send(forward=forward([7, 8], 42, [3, 4, 5]))
            session.send(forward=forward(range(30), 48, [3, 4, 5]))
            session.run(free=pages(3, 4, 5))
        session.run(fork={"source": pages(0, 1, 2), "handles": [3, 4, 5]})
        session.run(forward=forward([9], 41, [3, 4, 5]))
        fleet.kill()
        fleet.settle()
        assert session.ending is None and fleet.rig.cache.pinned == 4
        assert sum(len(plan.tokens) for plan in fleet.rig.runner.plans) == 40 + 9


def slide(session, count):
    """Every token of a sliding window depends on all that came before it, so its log only grows."""
    session.run(allocate=pages(0, 1))
    session.run(forward=forward(range(32)))
    shift = {"source_pages": [0, 1], "source_slots": range(5, 32), "target_pages": [0, 1], "target_start": 4}
    for _ in range(count):
        session.send(copy_slots={**shift, "position_shift": -1})
        session.send(forward=forward(None, 32))
    session.fleet.settle()


def test_a_sliding_window_is_replayed_within_the_pages_that_it_had():
    with Fleet(rigs(pages=20, session_share=0.1)) as fleet:
        slide(session := fleet.open(), 30)
        before = memory(session)
        fleet.kill()
        fleet.settle()
        assert memory(session) == before and fleet.rig.shared.max_pages == 2


@pytest.mark.parametrize("megabytes", [0, 0.02])
def test_a_session_whose_log_is_too_large_works_until_its_executor_is_lost(megabytes):
    with Fleet(rigs(), session_log_megabytes=megabytes) as fleet:
        slide(session := fleet.open(), 40)
        assert not any(response.HasField("failure") for response in session.arrivals)
        fleet.kill()
        fleet.settle()
        assert (
            session.ending.reason == "EXECUTOR_LOST" and "--session-log-megabytes" in session.ending.message
        )


def test_when_all_logs_are_too_large_the_tenant_with_the_most_loses_one():
    with Fleet(rigs(), logs=log.LogBudget(105_000)) as fleet:
        sessions = [fleet.open(tenant) for tenant in ["modest", "greedy", "greedy", "greedy"]]
        for session, count in zip(sessions, [22, 18, 14, 14], strict=True):
            slide(session, count)
        fleet.kill()
        fleet.settle()
        assert [session.ending is None for session in sessions] == [True, False, True, True]


def test_the_size_of_a_log_is_about_what_it_takes():
    with Fleet(rigs(pages=400)) as fleet:
        slide(session := fleet.open(), 1)
        tracemalloc.start()
        session.send(allocate=pages(*range(10, 300)))
        for end in range(64, 290 * PAGE_SIZE, 64):
            session.send(forward=forward([3] * 64, end, range(10, 10 + end // PAGE_SIZE), None))
        # The toy runner's time is quadratic, and only the log matters here.
        fleet.rig.runner._forward = lambda _: None
        fleet.settle()
        session.relay._log.contents.sweep()
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/core/replay/*")])
        tracemalloc.stop()
        taken = sum(stat.size for stat in traces.statistics("filename"))
        assert taken < session.relay._log.size < 2 * taken


def test_halts_outcomes_and_the_order_of_ids_move_too(monkeypatch):
    monkeypatch.setattr(history, "REMEMBERED", 4)
    monkeypatch.setattr(progress, "REMEMBERED_OUTCOMES", 4)

    def play(fleet, disturb):
        session = fleet.open()
        session.attempt(queue=5, free=pages(9))
        for _ in range(9):
            session.run(resume_queue={})
        failed = session.attempt(queue=1, read_embeddings=embeddings(9)).id
        disturb()
        session.send(queue=1, allocate=pages(0))
        session.send(queue=2, after=[failed], allocate=pages(0))
        session.send(queue=3, after=[1], allocate=pages(0))
        session.send(queue=4, after=[2, failed - 1], allocate=pages(0))
        session.send(queue=6, id=failed, allocate=pages(1))
        session.send(queue=7, start={})
        disturb()
        fleet.settle()
        return sorted(session.arrivals, key=str)

    with Fleet(rigs()) as calm, Fleet(rigs()) as fleet:
        expected = play(calm, lambda: None)
        assert play(fleet, fleet.kill) == expected
    assert Counter(each.failure.reason for each in expected)["BAD_FIELD"] == 3


def test_a_session_waits_for_an_executor_that_has_room_and_its_own_weights():
    with Fleet(rigs(pages=10, session_share=0.5)) as fleet:
        session = fleet.open()
        session.run(allocate=pages(0, 1, 2))
        session.run(forward=forward([1, 2, 3]))
        stranger, full = fleet.start(fingerprint="other"), fleet.start()
        (rival := fleet.open(peer=full)).run(allocate=pages(0, 1, 2))
        fleet.kill(replace=False)
        session.send(forward=forward(None, 4))
        fleet.until(lambda: next(copy.copy(full.bulk._ids)) > 3)
        assert session.waiting and not full.rig.runner.plans
        rival.close()
        fleet.settle()
        assert sampled(session) == toy_generate([1, 2, 3], 2) and not stranger.rig.runner.plans


@pytest.mark.parametrize("asks", [False, True])
def test_the_wait_for_room_counts_only_while_a_request_is_open(asks, monkeypatch):
    monkeypatch.setattr(failover, "_IDLE_RETRY_SECONDS", 0)
    with Fleet(rigs(pages=10, session_share=0.5), failover_seconds=0) as fleet:
        session, full = fleet.open(), fleet.start()
        session.run(allocate=pages(0, 1, 2))
        session.run(forward=forward([1, 2, 3]))
        (rival := fleet.open(peer=full)).run(allocate=pages(0, 1, 2))
        fleet.kill(replace=False)
        fleet.until(lambda: session.ending or next(copy.copy(full.bulk._ids)) > 5)
        assert session.ending is None
        if asks:
            session.send(forward=forward(None, 4))
            fleet.settle()
            assert session.ending.reason == "EXECUTOR_LOST" and "no room" in session.ending.message
        else:
            rival.close()
            fleet.settle()
            decode(session, 3, 1)
            assert sampled(session) == toy_generate([1, 2, 3], 2)


def test_a_replay_takes_its_pages_from_running_requests():
    with Fleet(rigs(pages=16), failover_seconds=0) as fleet:
        session, busy = fleet.open(), fleet.start().rig
        session.run(allocate=pages(0, 1, 2))
        session.run(forward=forward(range(40)))
        session.run(fork={"source": pages(0, 1, 2), "handles": [3, 4, 5]})
        running = {busy.generate([token] * 50, 12, credit=1): [token] * 50 for token in range(4)}
        fleet.until(lambda: busy.tokens.keys() == running.keys())
        assert not busy.cache.available
        session.send(queue=1, forward=forward(range(30), 40, [3, 4, 5]))
        fleet.kill(replace=False)
        fleet.settle()
        assert sampled(session)[1:] == toy_generate([*range(10), *range(30)], 1) and busy.cache.pinned == 6
        busy.send(credit_ids=running, credits=[99] * 4)
        fleet.until(lambda: busy.endings.keys() == running.keys())
        assert all(busy.tokens[number] == toy_generate(prompt, 12) for number, prompt in running.items())


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("other weights", {}),
        ("within 0 s", {"failover_seconds": 0}),
        ("1 in a row", {"max_resubmissions": 0}),
        ("is lost", {}),
    ],
)
def test_a_session_that_cannot_move_ends_with_the_cause(cause, settings):
    with Fleet(rigs(), **settings) as fleet:
        session = fleet.open()
        session.run(allocate=pages(0))
        session.run(forward=forward([1, 2, 3]))
        session.run(export_snapshot={"name": "s", "resources": pages(0)})
        session.run(import_snapshot={"name": "s", "first_handle": 1})
        if "within" not in cause:
            fleet.start(fingerprint="other" if "weights" in cause else "fp")
        fleet.kill(replace=False)
        fleet.settle()
        assert session.ending.reason == "EXECUTOR_LOST" and cause in session.ending.message


def test_a_replay_never_takes_another_snapshot_of_the_same_name():
    with Fleet(rigs()) as fleet:
        sessions = [fleet.open(peer=peer) for peer in (fleet.pool.ready[0], fleet.start())]
        for token, session in enumerate(sessions):
            session.run(allocate=pages(0))
            session.run(forward=forward([token]))
            session.run(export_snapshot={"name": "s", "resources": pages(0)})
            session.run(import_snapshot={"name": "s", "first_handle": 1})
        fleet.kill(replace=False)
        fleet.settle()
        assert "is lost" in sessions[0].ending.message


def test_only_losses_in_a_row_count_against_a_session():
    with Fleet(rigs(), max_resubmissions=1) as fleet:
        session = fleet.open()
        session.run(allocate=pages(0))
        for _ in range(3):
            session.send(forward=forward([1]))
            fleet.kill()
            fleet.settle()
        assert session.ending is None
        session.send(forward=forward([1]))
        fleet.kill()
        fleet.until(lambda: fleet.rig.link.work)
        fleet.kill()
        fleet.settle()
        assert "2 in a row" in session.ending.message

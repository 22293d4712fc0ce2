"""Stored snapshots and parked sessions, on toy executors that share a store."""

import random
import time
from collections import Counter

import pytest

from tests.sessions.test_replay import decode, memory, sampled, send_random_commands
from tests.support.session_fleet import Fleet
from tests.support.session_model import ModelSession, results_of
from tests.support.session_rig import SessionRig, SessionRunner, embeddings, forward, pages, toy_generate
from tests.support.toy_tiers import DictStore, HandLanes, ToyMemory
from tokenloom.v1.session_pb2 import OpenRequest
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.intake import Intake
from tokenloom_executor.sessions import parking, registry, snapshots
from tokenloom_executor.sessions.snapshot_records import record_key
from tokenloom_executor.tiering import attach_tiers
from tokenloom_kernels.layout import PAGE_SIZE

PROMPT = list(range(40))
RECURRENT = pytest.mark.parametrize("recurrent", [None, (12, 2)], ids=["attention", "recurrent"])


class FlatSlots:
    """A SessionRunner's slots, by block and offset."""

    def __init__(self, slots):
        self._slots = slots

    def get(self, place):
        return self._slots.get(place[0] * PAGE_SIZE + place[1])

    def __setitem__(self, place, value):
        self._slots.pop(place[0] * PAGE_SIZE + place[1], None)
        if value is not None:
            self._slots[place[0] * PAGE_SIZE + place[1]] = value


class StoreRig(SessionRig):
    """Its host memory has four slots, so pages really come from the store."""

    def __init__(self, store, pages=20, lag=0, session_share=0.5, park_seconds=1e6, **shape):
        runner = SessionRunner(pages, **{"rows": 64, "states": 200, **shape})
        super().__init__(runner)
        settings = ExecutorSettings(
            model="toy", session_share=session_share, session_park_seconds=park_seconds, kv_host_megabytes=1
        )
        memory = ToyMemory(FlatSlots(runner._cache), runner._recurrent, 256, lag)
        memory.allocate = lambda counts, allocate=memory.allocate: allocate([4] * len(counts))
        runner.pool_memory = lambda: memory
        lanes = HandLanes(random.Random(0))
        self.engine.chores[:] = [lanes.serve_some]
        with lanes.installed, pytest.MonkeyPatch.context() as patch:
            patch.setattr("tokenloom_executor.tiering.MEGABYTE", 4 * sum(memory.sizes))
            attach_tiers(self.engine, settings, store)
        self.intake = Intake(self.engine, settings)
        self.intake.links.add(self.link)
        self.registry, self.shared = self.intake.sessions, self.intake.sessions.shared


@pytest.fixture(autouse=True)
def sweeping_at_every_turn(monkeypatch):
    monkeypatch.setattr(registry, "SWEEP_SECONDS", 0)


@pytest.fixture
def store():
    return DictStore()


def fill(session, tokens=PROMPT):
    session.run(allocate=pages(0, 1, 2, 3))
    session.run(forward=forward(tokens))
    return session


def export(session, name="s", **fields):
    return session.attempt(export_snapshot={"name": name, "resources": pages(0, 1, 2), **fields})


def continued(fleet, peer=None, tenant=""):
    """What a new session samples after the snapshot and a 7, or why it can't."""
    session = fleet.open(tenant, peer)
    session.send(import_snapshot={"name": "s"})
    session.attempt(forward=forward([7], len(PROMPT) + 1))
    session.close()
    return session.responses[1].failure.reason or sampled(session)


def park(fleet, pinned=0):
    fleet.rig.shared.park_seconds = 0
    fleet.until(lambda: fleet.rig.cache.pinned == pinned)
    fleet.rig.shared.park_seconds = 1e6


def rows_run(rig):
    return sum(len(plan.tokens) for plan in rig.runner.plans)


def unreachable(_):
    raise ConnectionError("refused")


@RECURRENT
def test_a_snapshot_outlives_its_executor_and_nothing_is_computed_again(store, recurrent):
    with Fleet(lambda: StoreRig(store, recurrent=recurrent)) as fleet:
        described = export(session := fill(fleet.open("ada"))).snapshot
        session.close()
        fleet.kill()
        assert fleet.open("ada").run(start={"near_snapshot": "s"}).session.snapshot == described
        assert (
            continued(fleet, tenant="ada") == continued(fleet, tenant="ada") == toy_generate([*PROMPT, 7], 1)
        )
        assert rows_run(fleet.rig) == 2 and continued(fleet, tenant="bo") == "SNAPSHOT"
        fleet.turn(3)
        assert fleet.rig.cache.pinned == 3
        fleet.rig.shared.snapshots.expire(float("inf"))
        assert fleet.rig.cache.pinned == 0


def test_a_hybrids_snapshot_can_be_rolled_back_on_another_executor(store):
    with Fleet(lambda: StoreRig(store, recurrent=(12, 2))) as fleet:
        export(fill(fleet.open()))
        session = fleet.open(peer=fleet.start())
        session.run(import_snapshot={"name": "s"})
        session.run(forward=forward([7], 21))
        assert sampled(session) == toy_generate([*PROMPT[:20], 7], 1)


def test_executors_agree_on_what_a_name_stands_for(store, monkeypatch):
    monkeypatch.setattr(snapshots, "RECONCILE_SECONDS", 1e6)
    with Fleet(lambda: StoreRig(store)) as fleet:
        first, second = fleet.pool.ready[0], fleet.start()
        export(fill(fleet.open(peer=first)))
        other = fill(fleet.open(peer=second), PROMPT[::-1])
        assert "already" in export(other).failure.message
        other.run(resume_queue={})
        other.run(drop_snapshot={"name": "s"})
        assert continued(fleet, first) == continued(fleet, second) == "SNAPSHOT"
        export(other)
        assert continued(fleet, first) == toy_generate([*PROMPT[::-1], 7], 1)


def test_a_snapshot_that_is_dropped_elsewhere_leaves_the_pool(store, monkeypatch):
    monkeypatch.setattr(snapshots, "RECONCILE_SECONDS", 0)
    with Fleet(lambda: StoreRig(store)) as fleet:
        export(session := fill(fleet.open()))
        session.close()
        fleet.open(peer=fleet.start()).run(drop_snapshot={"name": "s"})
        fleet.until(lambda: fleet.rig.cache.pinned == 0)


def test_a_store_that_is_down_fails_no_request_and_later_hears_of_a_drop(store, monkeypatch):
    monkeypatch.setattr(snapshots, "RECONCILE_SECONDS", 0)
    with Fleet(lambda: StoreRig(store)) as fleet:
        export(session := fill(fleet.open()))
        store.trouble = unreachable
        assert continued(fleet) == toy_generate([*PROMPT, 7], 1)
        session.run(drop_snapshot={"name": "s"})
        assert not export(session, "local").HasField("failure")
        store.trouble = lambda _: None
        assert continued(fleet) == "SNAPSHOT"
        fleet.until(lambda: not fleet.rig.shared.snapshots._untold)
        assert continued(fleet, fleet.start()) == "SNAPSHOT"
        session.run(import_snapshot={"name": "local", "first_handle": 10})


def test_a_snapshot_that_lacks_any_record_or_has_expired_is_missing_and_leaks_nothing(store, monkeypatch):
    with Fleet(lambda: StoreRig(store)) as fleet:
        export(session := fill(fleet.open()))
        session.close()
        whole, outcomes = dict(store.records), []
        for name in whole:
            store.records = {**whole, name: whole[name][:-1]}
            fleet.kill()
            outcomes.append(continued(fleet))
            assert outcomes[-1] != "SNAPSHOT" or fleet.rig.pool.available == fleet.rig.pool.total
        # Only a replay reads the record under the snapshot's id.
        assert outcomes.count("SNAPSHOT") == 5 and outcomes.count(toy_generate([*PROMPT, 7], 1)) == 1
        store.records, later = whole, time.time() + snapshots.DEFAULT_SECONDS
        monkeypatch.setattr(time, "time", lambda: later)
        assert continued(fleet, fleet.start()) == "SNAPSHOT"


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"token":39', b'"token":99'), (b"[0,1,2]", b"[0,1,9]"), (b":255,", b":511,"), (b"{", b"[")],
)
def test_a_record_with_a_good_checksum_is_not_trusted_for_its_sizes(store, old, new):
    with Fleet(lambda: StoreRig(store, recurrent=(12, 2))) as fleet:
        export(fill(fleet.open()))
        [snapshot], client = fleet.rig.shared.snapshots.held.values(), fleet.rig.cache.tiers.store
        fleet.until(
            (reading := client.get(key := record_key("", "body", snapshot.header.id.hex()), 9999)).done
        )
        assert old in reading.result()
        fleet.until(client.put(key, reading.result().replace(old, new), 60).done)
        assert continued(fleet, fleet.start()) == "SNAPSHOT"


def test_a_session_that_imported_a_snapshot_moves_even_after_it_was_dropped_and_replaced(store):
    with Fleet(lambda: StoreRig(store, pages=40)) as fleet:
        export(fill(fleet.open()))
        session = fleet.open()
        session.run(import_snapshot={"name": "s"})
        session.run(drop_snapshot={"name": "s"})
        export(fill(fleet.open(), PROMPT[::-1]))
        fleet.kill()
        session.run(forward=forward([7], 41))
        assert sampled(session) == toy_generate([*PROMPT, 7], 1)


@pytest.mark.parametrize("command", ["export_snapshot", "drop_snapshot"])
def test_an_export_or_drop_whose_answer_was_lost_succeeds_when_sent_again(store, command):
    with Fleet(lambda: StoreRig(store)) as fleet:
        session, fields = fill(fleet.open()), {"name": "s", "resources": pages(0, 1, 2)}
        if command == "drop_snapshot":
            export(session)
            del fields["resources"]
        number, peer = session.send(**{command: fields}), fleet.pool.ready[0]
        while not peer.answers:
            fleet.turn(answering=False)
        fleet.kill()
        fleet.settle()
        assert not session.responses[number].HasField("failure")
        assert (continued(fleet) == "SNAPSHOT") == (command == "drop_snapshot")


def test_a_snapshot_of_embeddings_is_stored_too(store):
    with Fleet(lambda: StoreRig(store)) as fleet:
        session = fleet.open()
        session.run(allocate=embeddings(0, 1))
        session.run(write_embeddings={"handles": [1], "vectors": [{"values": [321]}]})
        session.run(fork={"source": embeddings(1), "handles": [2]})
        session.run(export_snapshot={"name": "s", "resources": embeddings(0, 1, 2)})
        session = fleet.open(peer=fleet.start())
        session.run(import_snapshot={"name": "s"})
        assert results_of(session.run(read_embeddings=embeddings(1, 2))) == [321, 321]
        assert results_of(session.attempt(read_embeddings=embeddings(0))) == "UNWRITTEN"


@RECURRENT
def test_a_parked_session_blocks_no_work_and_goes_on_with_nothing_computed_again(store, recurrent):
    with Fleet(lambda: StoreRig(store, pages=8, recurrent=recurrent)) as fleet:
        session, rig, long = fill(fleet.open()), fleet.rig, [5] * 120
        refused = rig.generate(long, 4)
        park(fleet)
        rival = fill(fleet.open())
        rival.close()
        fleet.turn(3)
        accepted = rig.generate(long, 4)
        fleet.until(lambda: accepted in rig.endings)
        assert rig.endings[refused].reason == "OUT_OF_PAGES" and rig.tokens[accepted] == toy_generate(long, 4)
        if recurrent:
            rig.cache.states.forget_all()
        before = rows_run(rig)
        decode(session, 40, 20)
        assert sampled(session) == toy_generate(PROMPT, 21) and rows_run(rig) - before == 20
        session.close()
        fleet.until(lambda: not any("/sessions/" in name for name in store.records))
        rig.assert_at_rest()


def test_parking_writes_only_what_has_changed_and_reads_only_what_was_evicted(store):
    with Fleet(lambda: StoreRig(store)) as fleet:
        session, counts = fill(fleet.open()), fleet.rig.cache.tiers.store.counts
        park(fleet)
        page_bytes = counts.written_bytes // 3
        fleet.rig.cache.tiers.host.clear()
        decode(session, 40, 1)
        park(fleet)
        assert (counts.written_bytes, counts.read_bytes, len(store.records)) == (4 * page_bytes, 0, 3)


def test_a_session_is_not_parked_once_a_snapshot_that_it_imported_is_gone(store):
    with Fleet(lambda: StoreRig(store)) as fleet:
        first, heir = fill(fleet.open()), fleet.open()
        park(fleet)
        export(first)
        heir.run(import_snapshot={"name": "s"})
        heir.run(drop_snapshot={"name": "s"})
        first.close()
        fleet.rig.shared.park_seconds = 0
        fleet.turn(200)
        assert fleet.rig.cache.pinned == 3
        store.records.clear()
        fleet.rig.cache.clear()
        heir.run(forward=forward([7], 41))
        assert sampled(heir) == toy_generate([*PROMPT, 7], 1) and heir.relay._id == 2


def test_a_waking_session_preempts_running_requests(store):
    with Fleet(lambda: StoreRig(store, pages=8)) as fleet:
        session, rig = fill(fleet.open()), fleet.rig
        park(fleet)
        running = [rig.generate([token] * 50, 10) for token in (1, 2)]
        fleet.until(lambda: rig.tokens[running[1]])
        decode(session, 40, 1)
        assert rig.scheduler.preemptions and sampled(session) == toy_generate(PROMPT, 2)
        fleet.until(lambda: rig.endings.keys() >= {*running})
        assert [rig.tokens[each] for each in running] == [toy_generate([token] * 50, 10) for token in (1, 2)]


def test_a_waking_session_waits_for_its_share_and_can_free_pages_if_that_fails(store, monkeypatch):
    with Fleet(lambda: StoreRig(store, pages=14)) as fleet:
        session = fill(fleet.open())
        park(fleet)
        rival = fill(fleet.open())
        session.send(forward=forward(None, 41))
        fleet.turn(50)
        assert session.waiting
        fleet.rig.shared.park_seconds = 0
        fleet.settle()
        park(fleet)
        rival.run(forward=forward(None, 41))
        monkeypatch.setattr(parking, "WAKE_SECONDS", 0)
        assert session.attempt(forward=forward(None, 42)).failure.reason == "OUT_OF_PAGES"
        session.run(resume_queue={})
        session.run(free=pages(3))
        session.run(forward=forward(None, 42))
        assert sampled(session) == toy_generate(PROMPT, 3)


@pytest.mark.parametrize("fault", ["emptied", "unreachable"])
def test_a_session_whose_parked_pages_are_lost_is_replayed(store, fault):
    with Fleet(lambda: StoreRig(store), max_resubmissions=0) as fleet:
        session = fill(fleet.open())
        park(fleet)
        fleet.rig.cache.clear()
        fleet.rig.cache.tiers.host.clear()
        if fault == "emptied":
            store.records.clear()
        else:
            store.trouble = unreachable
        decode(session, 40, 3)
        assert sampled(session) == toy_generate(PROMPT, 4) and rows_run(fleet.rig) == 40 + 43
        assert fleet.rig.cache.pinned == fleet.rig.pool.total - fleet.rig.pool.available == 4


@pytest.mark.parametrize("obstacle", ["no log", "no store"])
def test_pages_that_could_be_lost_for_good_stay_in_the_pool(store, obstacle):
    with Fleet(lambda: StoreRig(store, park_seconds=0), session_log_megabytes=obstacle != "no log") as fleet:
        if obstacle == "no store":
            store.trouble = unreachable
        fill(fleet.open())
        fleet.turn(200)
        assert fleet.rig.cache.pinned == 4


@pytest.mark.parametrize("recurrent", [None, (40, 2)], ids=["attention", "recurrent"])
@pytest.mark.parametrize("faulty", [False, True], ids=["snapshots", "faults"])
@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 20), marks=pytest.mark.large)], ids=["one", "many"]
)
def test_random_sessions_go_on_through_parking_and_lost_executors(seeds, faulty, recurrent):
    seen = Counter()
    for seed in seeds:
        chance, store = random.Random(seed), DictStore()
        shape = {"recurrent": recurrent} if recurrent else {"windows": (None, 8)[: 1 + seed % 2]}
        with Fleet(lambda: StoreRig(store, 200, seed % 3, 0.9, 0, rows=24, **shape)) as fleet:  # noqa: B023
            session, model = fleet.open(), ModelSession("", {})
            opening = [{"allocate": pages(0, 1)}, {"forward": forward(range(20))}]
            opening += [
                {"export_snapshot": {"name": name, "resources": pages(1)}} for name in "ab" * (not faulty)
            ]
            for fields in opening:
                model.apply(OpenRequest(id=session.run(**fields).id, **fields))
            for _ in range(10):
                for request in send_random_commands(fleet, session, model, chance, False, not faulty):
                    got = results_of(session.responses[request.id])
                    seen[got if isinstance(got, str) else request.WhichOneof("command")] += 1
                    assert got == model.apply(request, got if got == "UNSUPPORTED" else None), request
                fleet.turn(chance.choice([3, 40]))
                seen["parked"] += any(
                    page.parked for page in session.served[1].state.pages.resources.values()
                )
                fleet.rig.pool.forget_all()
                if faulty:
                    store.misbehave(chance)
            fleet.rig.shared.park_seconds = 1e6
            session.run(queue=9, allocate=pages(99))
            held = memory(session)
            assert all(held["page", h] == list(page) for h, page in model.held[pages()["kind"]].items())
            session.close()
            fleet.until(lambda: not fleet.rig.link.work)
            fleet.rig.shared.snapshots.expire(float("inf"))
            fleet.until(lambda: fleet.rig.pool.available == fleet.rig.pool.total)
            fleet.rig.assert_at_rest()
    assert seen["parked"] and seen["forward"] and (faulty or seen["import_snapshot"] or len(seeds) == 1)

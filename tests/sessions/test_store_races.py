"""Snapshots and parked sessions when the store loses records, or two executors want one name."""

import time

import pytest

from tests.sessions.test_replay import decode, sampled
from tests.sessions.test_with_a_store import PROMPT, StoreRig, continued, export, fill, park
from tests.support.session_fleet import Fleet
from tests.support.session_rig import forward, pages, toy_generate
from tests.support.toy_tiers import DictStore
from tokenloom_executor.sessions import registry, snapshots
from tokenloom_executor.sessions.snapshot_records import record_key


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(registry, "SWEEP_SECONDS", 0)
    return DictStore()


def lose_all_that_is_not_held(fleet, store):
    store.records.clear()
    for peer in fleet.pool.ready:
        peer.rig.cache.clear()
        peer.rig.cache.tiers.host.clear()


@pytest.mark.parametrize("source", ["dropped", "expired", "copied"])
def test_a_parked_session_outlives_a_store_that_also_had_its_snapshot(store, source):
    with Fleet(lambda: StoreRig(store)) as fleet:
        export(exporter := fill(fleet.open()))
        exporter.close()
        if source == "copied":
            fleet.kill()
        session, held = fleet.open(), fleet.rig.shared.snapshots
        session.run(import_snapshot={"name": "s"})
        session.run(forward=forward([7], 41))
        held.expire(time.monotonic() + snapshots.COPY_SECONDS)
        park(fleet, pinned=3)
        if source == "expired":
            held.held["", "s"].expires = 0
        else:
            fleet.open().run(drop_snapshot={"name": "s"})
        assert source == "expired" or continued(fleet) == "SNAPSHOT"
        fleet.turn(3)
        lose_all_that_is_not_held(fleet, store)
        decode(session, 41, 3)
        assert session.ending is None and sampled(session) == toy_generate([*PROMPT, 7], 4)
        session.close()
        fleet.turn(3)
        held.expire(float("inf"))
        assert fleet.rig.cache.pinned == 0


def test_a_parked_session_that_loses_its_log_gets_its_pages_back_at_once(store):
    with Fleet(lambda: StoreRig(store)) as fleet:
        session = fill(fleet.open())
        park(fleet)
        session.relay._drop_log("others needed the room")
        fleet.until(lambda: fleet.rig.cache.pinned == 4)
        fleet.turn(20)
        lose_all_that_is_not_held(fleet, store)
        decode(session, 40, 1)
        assert sampled(session) == toy_generate(PROMPT, 2)


def test_the_name_of_a_snapshot_that_the_store_has_lost_can_be_exported_again(store):
    with Fleet(lambda: StoreRig(store)) as fleet:
        export(session := fill(fleet.open()))
        session.close()
        [snapshot] = fleet.rig.shared.snapshots.held.values()
        fleet.until(
            fleet.rig.cache.tiers.store.delete([record_key("", "body", snapshot.header.id.hex())]).done
        )
        fleet.kill()
        assert continued(fleet) == "SNAPSHOT"
        assert not export(fill(fleet.open(), PROMPT[::-1])).HasField("failure")
        assert continued(fleet, fleet.start()) == toy_generate([*PROMPT[::-1], 7], 1)


def test_an_export_fails_if_another_executor_takes_its_name_while_it_writes(store):
    with Fleet(lambda: StoreRig(store)) as fleet:
        slow, fast = fleet.pool.ready[0], fleet.start()
        loser, winner = fill(fleet.open(peer=slow)), fill(fleet.open(peer=fast), PROMPT[::-1])
        request = {"name": "s", "resources": pages(0, 1, 2)}
        lost = loser.send(export_snapshot=request)
        fleet.until(lambda: slow.rig.shared.snapshots.held)
        fleet.pool.ready.remove(slow)
        won = winner.send(export_snapshot=request)
        fleet.until(lambda: won in winner.responses)
        fleet.pool.ready.append(slow)
        fleet.settle()
        assert "already" in loser.responses[lost].failure.message and not slow.rig.shared.snapshots.held
        assert continued(fleet, slow) == continued(fleet, fast) == toy_generate([*PROMPT[::-1], 7], 1)


def test_the_later_of_two_snapshots_stands_even_if_the_earlier_ones_name_is_written_last(store, monkeypatch):
    monkeypatch.setattr(snapshots, "RECONCILE_SECONDS", 1e6)
    with Fleet(lambda: StoreRig(store)) as fleet:
        first, second = fleet.pool.ready[0], fleet.start()
        export(fill(fleet.open(peer=first)))
        earlier, store.records = store.records, {}
        export(fill(fleet.open(peer=second), PROMPT[::-1]))
        store.records |= earlier
        monkeypatch.setattr(snapshots, "RECONCILE_SECONDS", 0)
        first.rig.shared.snapshots._next_reconciling = second.rig.shared.snapshots._next_reconciling = 0
        fleet.until(lambda: not first.rig.shared.snapshots.held)
        assert continued(fleet, first) == toy_generate([*PROMPT[::-1], 7], 1)

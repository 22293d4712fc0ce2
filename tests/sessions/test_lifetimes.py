"""Who holds pages, and for how long."""

import time

import pytest

from tests.support.session_rig import SessionRig, SessionRunner, embeddings, forward, pages, toy_generate
from tokenloom_common import executor_pb2
from tokenloom_executor.sessions import snapshots

PROMPT = list(range(1, 21))


@pytest.fixture
def rig():
    return SessionRig(SessionRunner(pages=8))


@pytest.fixture
def wait(monkeypatch, rig):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def wait(seconds):
        now[0] += seconds
        rig.settle()

    return wait


def filled(rig, tenant=""):
    session = rig.open(tenant)
    session.call(allocate=pages(0, 1))
    session.call(forward=forward(PROMPT[:-1], sample=None))
    return session


def export(session, name="prefix", **fields):
    return session.call(export_snapshot={"name": name, "resources": pages(0, 1), **fields}).snapshot


def test_forks_share_pages_until_a_write_which_counts_against_the_quota(rig):
    session = filled(rig)
    for first in (10, 20, 30):
        session.call(fork={"source": pages(0, 1), "handles": [first, first + 1]})
    assert rig.cache.pinned == 2
    session.sample([1], 20, kv_pages=[10, 11])
    session.sample([2], 20, kv_pages=[20, 21])
    assert session.refusal(forward=forward([3], 20, kv_pages=[30, 31])).reason == "OUT_OF_PAGES"
    session.call(free=pages(1))
    session.call(queue=1, forward=forward(PROMPT[-1:], 20, kv_pages=[30, 31]))
    assert session.responses[session.last_id].outputs[0].sample.token_id == toy_generate(PROMPT, 1)[0]
    stats = executor_pb2.GetStatsResponse()
    rig.registry.add_stats(stats.stats)
    assert dict(stats.stats.sessions) == {f"s{session.id}": 4}


def test_sessions_and_snapshots_share_one_quota_and_generate_gets_the_rest(rig):
    first = filled(rig)
    export(first)
    first.close()
    second = filled(rig)
    assert second.refusal(allocate=pages(2)).reason == "OUT_OF_PAGES"
    assert rig.tokens[rig.run(PROMPT, 40)] == toy_generate(PROMPT, 40)
    second.call(drop_snapshot={"name": "prefix"})
    second.call(allocate=pages(2, 3))


def test_an_allocation_fails_at_once_when_generate_has_the_pool(rig):
    rig.generate([1] * 120, 4)
    rig.turn()
    session = rig.open()
    number = session.send(allocate=pages(0))
    rig.turn()
    assert session.reasons(number) == ["OUT_OF_PAGES"]


def test_a_snapshot_is_its_tenants_and_is_changed_by_nobody(rig):
    author = filled(rig, "x")
    described = export(author)
    assert (described.count, described.last_page_len) == (2, 3)
    author.sample([9], 18)
    author.close()
    assert rig.open("y").refusal(start={"near_snapshot": "prefix"}).reason == "SNAPSHOT"
    reader = rig.open("x")
    assert reader.call(start={"near_snapshot": "prefix"}).session.snapshot == described
    reader.call(import_snapshot={"name": "prefix"})
    reader.call(drop_snapshot={"name": "prefix"})
    assert reader.sample(PROMPT[-1:], 20) == toy_generate(PROMPT, 1)[0]


def test_snapshots_expire_and_are_bounded_in_number(monkeypatch, rig, wait):
    monkeypatch.setattr(snapshots, "MAX_FOR_A_TENANT", 2)
    session = filled(rig)
    export(session, "brief", ttl_seconds=5)
    export(session, "usual")
    assert session.refusal(export_snapshot={"name": "third", "resources": pages(0)}).reason == "OVERLOADED"
    session.close()
    wait(6)
    assert list(rig.shared.snapshots.held) == [("", "usual")]
    wait(600)
    rig.assert_at_rest()


def test_only_an_idle_session_is_ended(rig, wait):
    idle, busy = filled(rig), filled(rig)
    wait(200)
    busy.call(resume_queue={})
    wait(200)
    assert (idle.ending.reason, busy.ending, rig.cache.pinned) == ("IDLE", None, 2)


def test_what_a_session_left_can_be_read_by_nobody(rig):
    first = filled(rig)
    first.call(allocate=embeddings(0))
    first.call(forward=forward(PROMPT, outputs=[{"row": 0, "embedding": 0}]))
    first.close()
    assert rig.cached[rig.run(PROMPT, 1)] == 0
    second = rig.open()
    assert second.refusal(forward=forward([1], 2)).reason == "HANDLE"
    second.call(allocate=pages(0))
    second.call(allocate=embeddings(0))
    assert second.refusal(forward=forward([1], 2)).reason == "UNWRITTEN"
    assert second.refusal(read_embeddings=embeddings(0)).reason == "UNWRITTEN"


def test_a_lost_link_frees_pages_once_their_steps_have_retired(rig):
    session = filled(rig)
    for end in range(20, 30):
        session.send(forward=forward([1], end))
    rig.turn(2)
    rig.intake.close(rig.link)
    assert rig.pool.available == 6
    rig.settle()
    rig.assert_at_rest()

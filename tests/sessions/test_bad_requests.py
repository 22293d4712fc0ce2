"""Each is refused before it reaches a step, names its field, and changes nothing."""

import math

import grpc
import pytest

from tests.support.session_rig import GREEDY, SessionRig, embeddings, forward, pages, toy_generate
from tests.support.toy_runner import VOCAB_SIZE
from tokenloom.v1.common_pb2 import Sampling
from tokenloom_executor.running.interface import ModelFacts
from tokenloom_executor.sessions import session as session_module
from tokenloom_executor.sessions import transaction

PROMPT = list(range(1, 21))


def step(**fields):
    """A good pass, which would roll back over the prompt, but for `fields`."""
    return {"forward": {**forward([1, 2], 18), **fields}}


def output(**fields):
    return step(outputs=[{"row": 0, "sample": GREEDY}, fields])


def move(**fields):
    return {"copy_slots": {"source_pages": [0, 1], "source_slots": [1, 2], "target_pages": [0], **fields}}


def vectors(handles, *values):
    return {"write_embeddings": {"handles": handles, "vectors": [{"values": each} for each in values]}}


def export(**fields):
    return {"export_snapshot": {"name": "new", "resources": pages(0), **fields}}


CASES = {
    "BAD_FIELD": [
        ("command", {}),
        ("id", {"id": 1, "allocate": pages(8)}),
        ("after", {"after": [4], "allocate": pages(8)}),
        ("after", {"after": [0], "allocate": pages(8)}),
        ("after", {"after": [1] * 4097, "allocate": pages(8)}),
        ("free.handles", {"free": pages(*range(2**18 + 1))}),
        ("copy_slots.source_pages", move(source_pages=[0] * (2**18 + 1))),
        ("forward.inputs", step(inputs=[{"tokens": {}}] * 32 + [{"tokens": {"ids": [1]}}])),
        ("forward.mask", step(mask=[{"runs": [17] + [0] * 2**20}, {"runs": [18]}])),
        (
            "forward.outputs",
            step(outputs=[{"sample": Sampling(logit_bias=dict.fromkeys(range(50), 1))}] * 11_000),
        ),
        ("priority", {"priority": 9, "allocate": pages(8)}),
        ("start", {"start": {}}),
        ("allocate.kind", {"allocate": {"handles": [8]}}),
        ("allocate.handles", {"allocate": pages(8, 8)}),
        ("free.handles", {"free": pages(0, 0)}),
        ("fork.handles", {"fork": {"source": pages(0, 1), "handles": [8]}}),
        ("forward.inputs", step(inputs=[])),
        ("forward.inputs", step(inputs=[{}])),
        ("forward.inputs", step(inputs=[{"last_sampled": False}])),
        ("forward.inputs", step(inputs=[{"tokens": {"ids": [VOCAB_SIZE]}}])),
        ("forward.inputs", {"forward": forward([1] * 33)}),
        ("forward.kv_pages", step(kv_pages=[0, 0])),
        ("forward.kv_pages", step(kv_pages=[0], last_page_len=1)),
        ("forward.last_page_len", step(last_page_len=0)),
        ("forward.last_page_len", step(last_page_len=17)),
        ("forward.last_page_len", step(kv_pages=[])),
        ("forward.positions", step(positions=[1])),
        ("forward.positions", step(positions=[1, 1024])),
        ("forward.mask", step(mask=[{"runs": [17]}])),
        ("forward.mask", step(mask=[{"runs": [17]}, {"runs": [17]}])),
        ("forward.mask", step(mask=[{"runs": [17]}, {}])),
        ("forward.mask", step(mask=[{"runs": [17]}, {"runs": [0, 18]}])),
        ("forward.mask", step(mask=[{"runs": [17]}, {"runs": [2**32 - 1, 19]}])),
        ("forward.adapter.noise_scale", step(adapter={"name": "a", "noise_scale": 1})),
        ("forward.outputs", output(row=0)),
        ("forward.outputs", step(outputs=[{"sample": GREEDY}] * 20_000)),
        ("forward.outputs", step(outputs=[{"distribution": {"top_k": 50}}] * 11_000)),
        ("forward.outputs.row", output(row=2, sample=GREEDY)),
        ("forward.outputs.draw_index", output(distribution={}, draw_index=0)),
        ("forward.outputs.embedding", step(outputs=[{"embedding": 0}] * 2)),
        ("forward.outputs.sample.top_p", output(sample={"top_p": 1.5})),
        ("forward.outputs.sample.temperature", output(sample={"temperature": math.nan})),
        ("forward.outputs.sample.logit_bias", output(sample={"logit_bias": {VOCAB_SIZE: 1}})),
        ("forward.outputs.sample.repetition_penalty", output(sample={"repetition_penalty": 1.1})),
        ("forward.outputs.sample.presence_penalty", output(sample={"presence_penalty": 1})),
        ("forward.outputs.distribution.temperature", output(distribution={"temperature": 0})),
        ("forward.outputs.distribution.temperature", output(distribution={"temperature": math.inf})),
        ("forward.outputs.distribution.token_ids", output(distribution={"token_ids": [VOCAB_SIZE]})),
        ("copy_slots.source_slots", move(source_slots=[32])),
        ("copy_slots.source_slots", move(source_slots=[0] * 1025)),
        ("copy_slots.target_pages", move(target_pages=[0, 0])),
        ("copy_slots.target_start", move(target_start=15)),
        ("copy_slots.position_shift", move(position_shift=-1024)),
        ("write_embeddings.vectors", vectors([0, 1], [1])),
        ("write_embeddings.vectors", vectors([0], [1, 2])),
        ("write_embeddings.vectors", vectors([0], [math.nan])),
        ("write_embeddings.handles", vectors([0, 0], [1], [2])),
        ("read_embeddings.kind", {"read_embeddings": pages(0)}),
        ("export_snapshot.name", export(name="")),
        ("export_snapshot.name", export(name="x" * 257)),
        ("export_snapshot.ttl_seconds", export(ttl_seconds=3601)),
        ("export_snapshot.resources.handles", export(resources=pages())),
    ],
    "HANDLE": [
        ("free.handles", {"free": pages(0, 8)}),
        ("free.handles", {"free": embeddings(2)}),
        ("fork.source.handles", {"fork": {"source": pages(8), "handles": [9]}}),
        ("forward.kv_pages", step(kv_pages=[0, 8])),
        ("forward.inputs", step(inputs=[{"embedding": 2}])),
        ("forward.outputs.embedding", output(embedding=2)),
        ("copy_slots.target_pages", move(target_pages=[0, 8])),
    ],
    "UNWRITTEN": [
        ("forward.kv_pages", {"forward": forward([1], 22)}),
        ("forward.kv_pages", {"forward": forward([1], 33)}),
        ("forward.kv_pages", step(kv_pages=[2, 1])),
        ("forward.inputs", step(inputs=[{"embedding": 0}])),
        ("forward.inputs", {"queue": 1, "forward": forward(None)}),
        ("copy_slots.source_slots", move(source_slots=[19, 20])),
        ("read_embeddings.handles", {"read_embeddings": embeddings(0)}),
    ],
    "SNAPSHOT": [
        ("import_snapshot.name", {"import_snapshot": {"name": "none"}}),
        ("drop_snapshot.name", {"drop_snapshot": {"name": "none"}}),
    ],
    "ADAPTER": [("", step(adapter={"name": "none"}))],
    "OUT_OF_PAGES": [("", {"allocate": pages(*range(8, 38))}), ("", {"allocate": embeddings(*range(2, 9))})],
}


@pytest.fixture
def session():
    session = SessionRig().open()
    session.call(allocate=pages(0, 1, 2))
    session.call(allocate=embeddings(0, 1))
    session.sample(PROMPT)
    return session


@pytest.mark.parametrize(
    ("reason", "field", "fields"),
    [
        pytest.param(reason, *case, id=f"{reason}-{case[0]}")
        for reason, cases in CASES.items()
        for case in cases
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(session, reason, field, fields):
    rig = session.rig
    failure = session.refusal(**fields)
    assert (failure.reason, failure.metadata.get("field", "")) == (reason, field)
    assert field in failure.message
    assert (len(rig.runner.plans), rig.cache.pinned, rig.pool.available) == (1, 3, 61)
    assert session.sample(None, 21) == toy_generate(PROMPT, 2)[1]
    session.close()
    rig.assert_at_rest()


def test_the_requests_that_the_cases_spoil_are_good(session):
    for fields in (step(), output(embedding=0), move(), vectors([0], [1]), export()):
        session.call(**fields)


def test_a_handle_or_name_that_is_taken_already_exists(session):
    session.call(**export())
    taken = [{"allocate": pages(8, 0)}, {"fork": {"source": pages(0), "handles": [1]}}, export()]
    for fields in [*taken, {"import_snapshot": {"name": "new", "first_handle": 2}}]:
        assert session.refusal(**fields).code == grpc.StatusCode.ALREADY_EXISTS.value[0]


def test_imported_handles_must_fit_in_32_bits(session):
    session.call(**export(resources=pages(0, 1)))
    assert session.refusal(import_snapshot={"name": "new", "first_handle": 2**32 - 1}).reason == "BAD_FIELD"
    session.call(import_snapshot={"name": "new", "first_handle": 2**32 - 2})


def test_slots_past_the_context_length_need_positions(session):
    session.call(fork={"source": pages(*[0] * 64), "handles": range(10, 74)})
    long = forward([1], 1025, kv_pages=[*range(10, 74), 2])
    assert session.refusal(forward=long).reason == "CONTEXT_OVERFLOW"
    session.call(forward={**long, "positions": [5]})


def test_only_a_rotary_model_shifts_keys(session):
    session.rig.runner.facts = ModelFacts(rotary=False)
    assert "rotary" in session.refusal(**move(position_shift=1)).message
    session.call(**move())


def test_handles_and_queues_are_bounded(monkeypatch, session):
    monkeypatch.setattr(transaction, "MAX_HANDLES", 4)
    monkeypatch.setattr(session_module, "MAX_QUEUES", 2)
    assert session.refusal(fork={"source": pages(0, 0), "handles": [8, 9]}).reason == "OUT_OF_PAGES"
    session.call(queue=7, resume_queue={})
    assert session.attempt(queue=8, resume_queue={}).failure.metadata["field"] == "queue"

"""Retries, and what an exception says of its request."""

import threading

import pytest

import tokenloom
from tests.support.fake_service import closed_port, delta
from tests.support.processes import wait_until
from tokenloom import _retries
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError

ANSWER = pb.GenerateResponse(choices=[{"text": "ok"}], fingerprint="fp_1", usage={"reasoning_tokens": 2})
BUSY, LOST = RequestError("OVERLOADED", "busy"), RequestError("EXECUTOR_LOST", "lost")


def in_turn(*answers):
    remaining = iter(answers)
    return lambda _: next(remaining)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(_retries, "FIRST_PAUSE_SECONDS", 0.001)


def test_nothing_is_retried_unless_asked(connect, fake):
    fake.script["Generate"] = in_turn(BUSY, BUSY, BUSY, LOST, ANSWER)
    patient = connect(fake.address, max_retries=2)
    for client, options in (connect(fake.address), {}), (patient, {"max_retries": 0}):
        with pytest.raises(tokenloom.OverloadedError):
            client.generate("p", **options)
    answer = patient.generate("p")
    assert (answer.text, answer.fingerprint, answer.usage.reasoning_tokens) == ("ok", "fp_1", 2)


@pytest.mark.parametrize(("reason", "attempts"), [("DRAINING", 4), ("MODEL_FAILED", 2), ("NOT_ALLOWED", 1)])
def test_the_attempts_depend_on_the_reason(client, fake, reason, attempts):
    fake.script["Embed"] = RequestError(reason, "why")
    with pytest.raises(tokenloom.TokenloomError, match=reason):
        client.embed("p", max_retries=3)
    assert len(fake.requests) == attempts


def test_a_call_that_may_have_worked_is_not_sent_twice(client, fake):
    fake.script["DeriveAdapter"] = LOST
    with pytest.raises(tokenloom.UnavailableError):
        client.derive_adapter("a", "b", [1], [1.0], max_retries=3)
    assert len(fake.requests) == 1


def test_pauses_grow_and_add_to_what_the_server_asks(monkeypatch):
    monkeypatch.setattr(_retries, "FIRST_PAUSE_SECONDS", 1)
    attempts, error = _retries.Attempts(9, None), tokenloom.OverloadedError("", retry_after=100)
    for ceiling in 1, 2, 4, 8, 8:
        assert 100 + ceiling / 2 <= attempts.pause_after(error) <= 100 + ceiling


@pytest.mark.parametrize("in_message", [False, True])
def test_a_wait_that_outlasts_the_timeout_is_not_begun(client, fake, in_message):
    quota = RequestError("QUOTA", "used up", retry_seconds=600.5, request_id="r7")
    fake.script["Generate"] = pb.GenerateResponse(failure=quota.to_failure()) if in_message else quota
    with pytest.raises(tokenloom.QuotaExceededError) as caught:
        client.generate("p", max_retries=5)
    assert (caught.value.retry_after, caught.value.request_id, len(fake.requests)) == (600.5, "r7", 1)


def test_a_stream_is_retried_only_until_it_has_given_output(client, fake):
    header = pb.GenerateStreamResponse(request_id="first try", fingerprint="fp_old")
    fake.script["GenerateStream"] = in_turn([BUSY], [header, LOST], [delta("a"), LOST])
    stream = client.stream("p", max_retries=9)
    assert next(stream).text == "a"
    with pytest.raises(tokenloom.UnavailableError) as caught:
        next(stream)
    assert (caught.value.partial.text, caught.value.partial.fingerprint) == ("a", "")
    assert (caught.value.request_id, len(fake.requests), list(stream)) == ("r", 3, [])


def test_closing_ends_a_wait(fake):
    fake.script["Generate"] = fake.script["GenerateStream"] = RequestError("QUOTA", "", retry_seconds=9999)

    def close_when_refused(target, requests):
        threading.Thread(
            target=lambda: wait_until(lambda: len(fake.requests) == requests) and target.close()
        ).start()

    client = tokenloom.Client(fake.address, max_retries=1)
    close_when_refused(stream := client.stream("p"), 1)
    assert list(stream) == []
    close_when_refused(client, 2)
    with pytest.raises(tokenloom.TokenloomError, match="CANCELLED"):
        client.generate("p")


def test_a_failure_of_grpc_itself_has_the_callers_request_id(connect):
    with closed_port() as address:
        client = connect(address)
        for call in client.generate, lambda *a, **k: next(client.stream(*a, **k)):
            with pytest.raises(tokenloom.UnavailableError) as caught:
                call("p", request_id="mine")
            assert caught.value.request_id == "mine"

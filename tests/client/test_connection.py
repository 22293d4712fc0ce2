"""Errors, message sizes, credentials and forking."""

import pickle
import subprocess
import sys
import threading

import pytest
from grpc_health.v1 import health_pb2

import tokenloom
from tests.support.fake_service import MAX_MESSAGE_BYTES, closed_port
from tokenloom import Retry
from tokenloom._addresses import is_loopback
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError


@pytest.mark.parametrize(
    ("reason", "kind", "retry"),
    [
        ("CONTEXT_OVERFLOW", tokenloom.InvalidArgumentError, Retry.NO),
        ("MODEL", tokenloom.NotFoundError, Retry.NO),
        ("BAD_ADAPTER", tokenloom.FailedPreconditionError, Retry.NO),
        ("SLOW_READER", tokenloom.AbortedError, Retry.NO),
        ("BAD_TOKEN", tokenloom.AccessDeniedError, Retry.NO),
        ("OVERLOADED", tokenloom.OverloadedError, Retry.LATER),
        ("QUOTA", tokenloom.QuotaExceededError, Retry.LATER),
        ("NOT_ALLOWED", tokenloom.AccessDeniedError, Retry.NO),
        ("UNSUPPORTED", tokenloom.FailedPreconditionError, Retry.NO),
        ("DRAINING", tokenloom.UnavailableError, Retry.YES),
        ("NO_PROGRESS", tokenloom.InternalError, Retry.MAYBE),
    ],
)
def test_a_failure_has_its_type_reason_and_advice(client, fake, reason, kind, retry):
    fake.script["Generate"] = RequestError(reason, "why", limit=7)
    with pytest.raises(kind) as caught:
        client.generate("p")
    # It must also survive the trip out of a worker process.
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert (error.reason, error.message, error.metadata) == (reason, "why", {"limit": "7"})
        assert (error.retry, error.partial) == (retry, None)


def test_a_failed_generate_carries_its_partial_output(client, fake):
    failure = RequestError("MODEL_FAILED", "why").to_failure()
    fake.script["Generate"] = pb.GenerateResponse(choices=[pb.Choice(text="so far")], failure=failure)
    with pytest.raises(tokenloom.InternalError) as caught:
        client.generate("p")
    assert (caught.value.reason, caught.value.partial.text) == ("MODEL_FAILED", "so far")


def test_a_timeout_ends_the_call_on_the_server(client, fake):
    fake.script["Generate"] = fake.HANG
    with pytest.raises(tokenloom.DeadlineExceededError):
        client.generate("p", timeout=0.3)
    assert not fake.requests or fake.cancelled.wait(30)


def test_large_messages_pass_and_an_oversized_one_is_not_to_be_retried(client, fake):
    fake.script["Generate"] = lambda request: pb.GenerateResponse(
        choices=[pb.Choice(text=request.prompt.text)]
    )
    assert len(client.generate("x" * (5 << 20)).text) == 5 << 20
    with pytest.raises(tokenloom.MessageTooLargeError) as caught:
        client.generate("x" * MAX_MESSAGE_BYTES)
    assert caught.value.retry is Retry.NO
    assert client.generate("next").text == "next"


def test_a_missing_server_is_unavailable(connect):
    with closed_port() as address, pytest.raises(tokenloom.UnavailableError):
        connect(address).wait_until_ready(0.1)


def test_waiting_ends_when_the_service_is_serving(client, fake):
    fake.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    with pytest.raises(tokenloom.UnavailableError, match="NOT_READY"):
        client.check_health()
    threading.Timer(0.05, fake.health.set, ["", health_pb2.HealthCheckResponse.SERVING]).start()
    client.wait_until_ready(30)


def test_a_token_from_a_file_is_sent_clean_with_other_metadata(connect, fake):
    connect(fake.address, token="\ufeffsecret\r\n", metadata={"A": "1"}).stats(metadata={"b": "2"})
    assert fake.metadata[0].items() >= {"authorization": "Bearer secret", "a": "1", "b": "2"}.items()


@pytest.mark.parametrize("token", ["", "secret\nx-other: 1", "secrët"])
def test_a_malformed_token_is_refused_without_being_quoted(fake, token):
    with pytest.raises(ValueError, match="printable ASCII") as caught:
        tokenloom.Client(fake.address, token=token)
    assert "secr" not in str(caught.value)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///127.0.0.1", "ipv4:127.0.0.1"])
def test_a_loopback_address_is_reached_without_the_proxy(connect, fake, monkeypatch, host):
    address = fake.address.replace("127.0.0.1", host)
    with closed_port() as proxy:
        for name in "no_proxy", "no_grpc_proxy", "grpc_proxy", "https_proxy":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        connect(address).check_health()
        with pytest.raises(tokenloom.UnavailableError):
            connect(address, channel_options={"grpc.enable_http_proxy": 1}).check_health()


def test_only_loopback_addresses_skip_the_proxy():
    for target in (
        "[::1]:1",
        "ipv6:[::1]:1",
        "127.8.0.1:1",
        "LOCALHOST.:1",
        "0.0.0.0:1",
        "[::ffff:127.0.0.1]:1",
    ):
        assert is_loopback(target), target
    for target in (
        "10.0.0.1:1",
        "127.0.0.1.example:1",
        "dns://127.0.0.1/host:1",
        "ipv4:127.0.0.1:1,10.0.0.1:1",
    ):
        assert not is_loopback(target), target


FORKING = """
import multiprocessing, sys
import tokenloom

assert "grpc" not in sys.modules
client = tokenloom.Client(sys.argv[1], timeout=60)

def work():
    try:
        print(client.generate("p").text, flush=True)
    except RuntimeError as error:
        print(error, flush=True)

def run_forked():
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0

run_forked()
run_forked()
work()
run_forked()
work()
"""


def test_workers_forked_before_the_first_call_work_and_later_ones_are_told_why_not(fake):
    fake.script["Generate"] = pb.GenerateResponse(choices=[pb.Choice(text="answer")])
    command = [sys.executable, "-c", FORKING, fake.address]
    lines = subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=True
    ).stdout.splitlines()
    assert "before the process forked" in lines.pop(3)
    assert lines == ["answer"] * 4

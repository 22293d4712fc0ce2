"""chat, health and stats."""

import json
import os
import pty
import signal
import subprocess

import pytest
from grpc_health.v1 import health_pb2

from tests.support.fake_service import closed_port, delta
from tests.support.processes import TOKENLOOM
from tokenloom.v1 import admin_pb2
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError

ANSWER = [delta("Hel"), delta("lo", pb.FINISH_REASON_STOP, last=True)]


def messages(request):
    return [(message.role, message.content) for message in request.prompt.chat.messages]


def test_chat_answers_its_arguments_or_its_input(run, fake):
    fake.script["GenerateStream"] = ANSWER
    assert run("chat", fake, "--system", "Be brief.", "two", "words").stdout == "Hello\n"
    assert messages(fake.requests[0]) == [("system", "Be brief."), ("user", "two words")]
    assert run("chat", fake, input="\ufeffone\r\ntwo\r\n").stdout == "Hello\n"
    assert messages(fake.requests[1]) == [("user", "one\ntwo")]
    assert run("chat", fake, input=" \n").exit_code == 2


def test_an_answer_cannot_steer_the_terminal(run, fake):
    fake.script["GenerateStream"] = [delta("a\x1b"), delta("[2Jb", pb.FINISH_REASON_LENGTH, last=True)]
    result = run("chat", fake, "hi")
    assert result.stdout == "a\ufffd[2Jb\n"
    assert "--max-tokens" in result.stderr


def test_a_conversation_keeps_its_turns_through_ctrl_c_and_an_error(fake):
    scripts = iter([[delta("Once"), fake.HANG], RequestError("OVERLOADED", "full"), ANSWER, ANSWER])
    fake.script["GenerateStream"] = lambda _: next(scripts)
    keyboard, terminal = pty.openpty()
    command = [*TOKENLOOM, "chat", "--address", fake.address]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as chat:
        try:
            os.write(keyboard, b"one\n")
            seen = b""
            while b"Once" not in seen:
                seen += (piece := chat.stdout.read1())
                assert piece, seen
            chat.send_signal(signal.SIGINT)
            assert fake.cancelled.wait(30)
            os.write(keyboard, b"two\nthree\n/new\nfour\n\x04")
            assert b"error: OVERLOADED: full" in chat.communicate(timeout=60)[0]
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
    assert chat.returncode == 0
    assert messages(fake.requests[-2]) == [("user", "one"), ("assistant", "Once"), ("user", "three")]
    assert messages(fake.requests[-1]) == [("user", "four")]


@pytest.mark.parametrize("command", ["chat", "health", "stats", "bench"])
def test_a_missing_service_is_one_line(run, command):
    with closed_port() as address:
        result = run(command, address, input="hi")
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    assert line.startswith(f"error: no service answers at {address}")


@pytest.mark.parametrize("form", ["http://{}", "{}/", "{} "])
def test_an_address_that_is_not_host_and_port_is_refused(run, fake, form):
    result = run("health", form.format(fake.address))
    assert result.exit_code == 2
    assert "--address must be HOST:PORT" in result.stderr


def test_a_conversation_with_a_wrong_model_ends_before_any_typing(tiny_stack):
    keyboard, terminal = pty.openpty()
    command = [*TOKENLOOM, "chat", "--address", tiny_stack.address, "--model", "other"]
    try:
        chat = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=60)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (chat.returncode, chat.stdout) == (1, "")
    assert chat.stderr.startswith("error: MODEL: ")


def test_health_exits_by_the_status(run, fake):
    assert run("health", fake).exit_code == 0
    fake.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    assert run("health", fake, "--wait", 0.1).exit_code == 1


def test_stats_shows_every_executor_and_names_stay_text(run, fake):
    first = {"address": "a:1", "running": 3, "sessions": {"[/bold]\x1b": 7}}
    second = {"address": "b:2", "computed_tokens": 2**40, "snapshots": [{"name": "s", "count": 4}]}
    fake.script["GetStats"] = admin_pb2.GetStatsResponse(executors=[first, second])
    rows = [line.split() for line in run("stats", fake, env={"TOKENLOOM_TOKEN": "t"}).stdout.splitlines()]
    assert rows[0] == ["executor", "a:1", "b:2"]
    assert ["running", "3", "0"] in rows
    assert ["computed", "tokens", "0", str(2**40)] in rows
    assert ["[/bold]\ufffd", "a:1", "7"] in rows
    assert ["s", "b:2", "4"] in rows
    assert fake.metadata[0]["authorization"] == "Bearer t"
    assert [entry["running"] for entry in json.loads(run("stats", fake, "--json").stdout)] == [3, 0]


def test_models_lists_what_is_served(run, fake):
    first = {
        "name": "[a]",
        "context_length": 64,
        "fingerprints": ["fp_1", "fp_2"],
        "capabilities": [1, 6, 99],
    }
    fake.script["ListModels"] = pb.ListModelsResponse(models=[first, {"name": "b", "adapters": ["x"]}])
    rows = [" ".join(line.split()) for line in run("models", fake).stdout.splitlines()]
    assert rows[2:] == ["[a] 64 generate, native_tools, 99 - fp_1, fp_2", "b 0 - x -"]
    assert [model["name"] for model in json.loads(run("models", fake, "--json").stdout)] == ["[a]", "b"]

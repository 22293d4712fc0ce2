"""`tokenloom up` and `make run`, as real processes."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import tokenloom
from tests.support.mock_hub import REPO, MockHub
from tests.support.processes import TOKENLOOM, Service, free_port, wait_until
from tests.support.tools import ROOT, output_of


def services(process):
    """The running services below this process, by command."""
    found = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            found |= {name: child for name in ("frontend", "executor") if name in child.cmdline()}
        except psutil.NoSuchProcess:
            continue
    return found


def all_gone(processes):
    """An orphan stays a zombie where nothing reaps it."""
    for process in processes:
        try:
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            continue
    return True


@pytest.fixture
def hub():
    with MockHub() as hub:
        yield hub


def test_a_dead_executor_is_restarted_on_the_same_commit_and_sigterm_leaves_no_child(
    tiny_model, hub, tmp_path
):
    environment = {"TOKENLOOM_KV_PAGES": "24", "HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": str(tmp_path)}
    hub.push(tiny_model, "v1")
    with Service("up", REPO, "--revision", "v1", "--failover-seconds", 200, env=environment) as up:
        up.wait_ready()
        first = services(up.process)
        # As if the tag had moved, and another program had downloaded it.
        (tmp_path / "models--org--repo/refs/v1").write_text(hub.push({"config.json": b"{}"}, "v1"))
        with tokenloom.Client(up.address) as client:
            before = client.generate("the", seed=1, max_tokens=8)
            first["executor"].kill()
            wait_until(lambda: up.health() != "SERVING")
            client.wait_until_ready(200)
            assert client.generate("the", seed=1, max_tokens=8).choices == before.choices
        second = services(up.process)
        assert second["frontend"] == first["frontend"] and second["executor"] != first["executor"]
        assert up.stats().total_pages == 24
        up.process.terminate()
        assert up.process.wait(60) == 0
        assert all_gone(second.values())
        assert "killed by signal 9" in up.log and "Traceback" not in up.log


@pytest.mark.parametrize("victim", ["up", "frontend"])
def test_killing_up_or_its_frontend_leaves_no_child(tiny_model, victim):
    with Service("up", tiny_model) as up:
        wait_until(lambda: len(services(up.process)) == 2)
        children = services(up.process)
        children.get(victim, up.process).kill()
        assert up.process.wait(60) != 0
        wait_until(lambda: all_gone(children.values()))


def only_error(service):
    assert service.process.wait(200) == 1
    assert "Traceback" not in service.log
    [line] = [line for line in service.log.splitlines() if line.startswith("error: ")]
    return line


def test_a_folder_that_is_no_model_is_one_line(tmp_path):
    with Service("up", tmp_path) as up:
        assert str(tmp_path) in only_error(up)


def test_a_port_in_use_is_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with Service("up", tiny_model, port=port) as up:
            assert f"port {port} is already in use" in only_error(up)


@pytest.mark.parametrize("flag", ["--kv-pages=0", "--drain-seconds=nan", "--device=tpu"])
def test_a_bad_flag_is_named(tiny_model, flag):
    with Service("up", tiny_model, flag) as up:
        assert up.process.wait(60) == 2
        assert flag.split("=")[0] in up.log


@pytest.mark.parametrize("port", ["abc", "0", "70000"])
def test_make_run_names_a_bad_port(port):
    make = subprocess.run(["make", "run", f"PORT={port}"], cwd=ROOT, capture_output=True, text=True)
    assert make.returncode != 0
    assert f"error: PORT must be a number from 1 to 65535, not '{port}'." in make.stderr


@pytest.mark.parametrize("prompt", ["chat", "text"])
def test_make_run_answers_prints_a_line_to_try_and_stops_at_ctrl_c(tiny_model, tmp_path, prompt):
    log, port = tmp_path / "log", free_port()
    model = shutil.copytree(tiny_model, tmp_path / "model")
    if prompt == "text":
        config = json.loads((path := model / "tokenizer_config.json").read_text())
        del config["chat_template"]
        path.write_text(json.dumps(config))
    command = ["make", "run", f"MODEL={model}", f"PORT={port}", f"HTTP_PORT={free_port()}"]
    with log.open("w") as file:
        make = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True)
    try:
        wait_until(lambda: make.poll() is not None or "grpcurl" in log.read_text(), 240)
        assert "\nerror: " not in log.read_text(errors="replace")
        assert f'{{"prompt": {{"{prompt}": ' in log.read_text()
        with tokenloom.Client(f"127.0.0.1:{port}") as client:
            assert client.stats()[0].computed_tokens > 0
        [line] = re.findall(r"^  (curl .*)", log.read_text(), re.M)
        assert json.loads(output_of(*shlex.split(line), "--noproxy", "*"))["usage"]["completion_tokens"] > 0
        children = services(make)
    finally:
        os.killpg(make.pid, signal.SIGINT)
        make.wait(60)
    assert len(children) == 2 and all_gone(children.values())
    assert "Traceback" not in log.read_text()


def test_killing_make_runs_process_group_leaves_nothing(tiny_model):
    command = [sys.executable, "scripts/run.py", tiny_model, str(free_port()), str(free_port())]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as script:
        try:
            wait_until(lambda: len(services(script)) == 2, 120)
            family = psutil.Process(script.pid).children(recursive=True)
        finally:
            os.killpg(script.pid, signal.SIGKILL)
    wait_until(lambda: all_gone(family))


@pytest.mark.parametrize("command", ["up", "frontend", "executor"])
def test_help_lists_every_flag_under_a_group(command):
    text = subprocess.check_output([*TOKENLOOM, command, "--help"], text=True)
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.M)
    groups = {title: re.findall(r"^  (--[\w-]+)", lines, re.M) for title, lines in sections}
    assert groups["Options"] == ["--config", "--help"]
    assert "--model" in groups["Model"] and "--tls-cert" in groups["TLS and access"]

"""`--config`, and variables that no command knows."""

import json

import pytest
import structlog
from typer.testing import CliRunner

from tokenloom_cli import services, supervisor
from tokenloom_cli.main import app
from tokenloom_common.failures import StartupError
from tokenloom_executor import main as executor_main
from tokenloom_frontend import main as frontend_main

CONFIG = """
model = "org/größe"
kv-pages = 64
max_requests = "7"
drain_seconds = 3

[frontend]
port = 7001
executor = ["a:1", "b:2"]

[executor]
port = 7002
reproducible = true
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the settings that a command would serve with, and what it printed."""
    served = []
    monkeypatch.setattr(services, "exit_on_signals", lambda: None)
    monkeypatch.setattr(supervisor, "supervise", lambda *both: served.append(both))
    for module in frontend_main, executor_main:
        monkeypatch.setattr(module, "serve", served.append)

    def start(command, *flags, text=CONFIG, env=None, **saved):
        (path := tmp_path / "tokenloom.toml").write_text(text, **saved)
        env = {"TOKENLOOM_CONFIG": str(path), **(env or {})}
        result = CliRunner().invoke(app, [command, *flags], env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return served.pop(), result.stderr

    logging = structlog.get_config()
    yield start
    # Or logs would go on to the runner's closed stream.
    structlog.configure(**logging)


def test_one_file_serves_every_command(start):
    frontend, executor = start("frontend")[0], start("executor", encoding="utf-8-sig", newline="\r\n")[0]
    assert (frontend.port, frontend.executor, frontend.max_requests) == (7001, ["a:1", "b:2"], 7)
    assert (executor.port, executor.kv_pages, executor.reproducible) == (7002, 64, True)
    assert frontend.model == executor.model == "org/größe"
    frontend, executor = start("up")[0]
    assert (frontend.port, frontend.drain_seconds, executor.reproducible) == (7001, 3.0, True)


def test_a_flag_beats_a_variable_which_beats_the_file(start):
    env = {"TOKENLOOM_KV_PAGES": "5", "TOKENLOOM_PORT": "6"}
    executor, _ = start("executor", "--port=7", "--no-reproducible", env=env)
    assert (executor.kv_pages, executor.port, executor.reproducible) == (5, 7, False)
    assert start("frontend", text='model = "m"\nexecutor = "a:1"')[0].executor == ["a:1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_page = 1", "'kv_page' is not a setting; did you mean kv_pages?"),
        ("[frontend]\nkv_pages = 1", "[frontend] 'kv_pages' is not a setting"),
        ("[executors]\nport = 1", "'executors' is not a setting"),
        ("kv_pages = 0", "kv_pages is 0: input should be greater than or equal to 1"),
        ("kv_pages = true", "kv_pages is True: input should be a valid integer"),
        ("revision = 1.10", "revision is 1.1: input should be a valid string"),
        ('device = "tpu"', "device is 'tpu': input should be 'auto'"),
        ("kv_pages = 1\nkv-pages = 2", "kv-pages is set twice"),
        ("model = org/repo", "isn't TOML in UTF-8: Invalid value (at line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(start, text, message):
    with pytest.raises(StartupError, match=r"--config .*tokenloom\.toml") as caught:
        start("executor", text=text)
    assert message in str(caught.value)


def test_an_unknown_variable_gets_a_warning_without_its_value(start, run, fake):
    env = {"TOKENLOOM_TOKN": "secret", "TOKENLOOM_KV_PAGES": "5", "TOKENLOOM_ADDRESS": "a:1"}
    warning = "the variable TOKENLOOM_TOKN is unknown, and has no effect; did you mean TOKENLOOM_TOKEN?"
    _, log = start("frontend", "--log-format=json", env=env)
    assert json.loads(log)["event"] == warning
    assert run("health", fake, env=env).stderr == f"warning: {warning}\n"

"""Records what a release promised, into tests/releases/VERSION.

Run it from a clean checkout of the release, with that checkout's own Python:

    .venv/bin/python -m tests.releases.record
"""

import inspect
import json
import re
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import typer

import tokenloom
from tests.support.families import FEATURES
from tests.support.lora import write_adapter
from tests.support.processes import free_port, stack
from tests.support.tiny_models import write_model
from tokenloom_cli.bench.load import run_load
from tokenloom_cli.main import app
from tokenloom_common.transport import PROTOCOL_VERSION

SEEDS, WEIGHTS = [3, 2**63 + 5], [0.05, -0.02]
AUTH_FILE = 'admin = ["operator-token"]\n\n[tenants]\nsearch = ["first-token", "second-token"]\n'


def flags():
    """Each command's flags, variables, choices and defaults."""
    found = set()
    for name, command in typer.main.get_command(app).commands.items():
        for flag in command.params:
            found |= {f"{name} {spelling}" for spelling in (*flag.opts, *flag.secondary_opts)}
            usage, _ = flag.get_help_record(typer.Context(command))
            choices = re.findall(r"[\w-]+(?=\|)|(?<=\|)[\w-]+", usage)
            found |= {f"{name} {flag.opts[0]} {choice}" for choice in choices}
            found.add(f"{name} {flag.opts[0]} defaults to {json.dumps(flag.default)}")
            if flag.envvar:
                found.add(f"{name} {flag.opts[0]} from {flag.envvar}")
    return found


def client_names():
    """The Python client's public names, with their members and those members' parameters."""
    found = set()
    for module in tokenloom, tokenloom.sessions:
        for name in module.__all__:
            found.add(name)
            owner = getattr(module, name)
            for member in dir(owner) if inspect.isclass(owner) else ():
                if member == "__init__" or not member.startswith("_"):
                    found.add(f"{name}.{member}")
                    if inspect.isfunction(method := getattr(owner, member)):
                        found |= {f"{name}.{member}({each})" for each in inspect.signature(method).parameters}
    return found | {f"run_load({each})" for each in inspect.signature(run_load).parameters}


def metrics(port):
    """Each metric with its kind, and with each of its labels."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        text = response.read().decode()
    samples = re.findall(r"^(tokenloom_\w+)\{(.*)\}", text, re.M)
    labels = {f"{name} by {label}" for name, pairs in samples for label in re.findall(r'(\w+)="', pairs)}
    return labels | set(re.findall(r"^# TYPE (tokenloom_.*)", text, re.M))


def touch_every_metric(client):
    client.generate("the", max_tokens=2, ignore_eos=True)
    try:
        client.generate("the", max_tokens=0)
    except tokenloom.InvalidArgumentError:
        return
    raise AssertionError("the failure was not counted")


def record(folder):
    adapters, port = folder / "adapters", free_port()
    adapters.mkdir(parents=True)
    (folder / "auth.toml").write_text(AUTH_FILE)
    examples = [str(path) for path in Path("examples").glob("*.py")]
    archive = ["git", "archive", "-o", folder / "client.tar.gz", "HEAD", "sdk", *examples]
    subprocess.run(archive, check=True)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch))
        write_adapter(model, adapters / "base", r=2, target_modules=["q_proj", "down_proj"])
        (adapters / "base/README.md").unlink()
        settings = json.loads((config := adapters / "base/adapter_config.json").read_text())
        config.write_text(json.dumps(settings | {"base_model_name_or_path": None}, indent=2))
        with (
            stack(model, "--adapter-dir", adapters, "--metrics-port", port) as service,
            tokenloom.Client(service.address) as client,
        ):
            client.derive_adapter("base", "derived", SEEDS, WEIGHTS)
            touch_every_metric(client)
            names = {"flags": flags(), "client": client_names(), "metrics": metrics(port)}
    names |= {"families": FEATURES, "protocol": [PROTOCOL_VERSION]}
    for kind, found in names.items():
        (folder / f"{kind}.txt").write_text("".join(f"{name}\n" for name in sorted(found)))
    (folder / "commit.txt").write_bytes(subprocess.check_output(["git", "rev-parse", "HEAD"]))


if __name__ == "__main__":
    record(Path(__file__).parent / tokenloom.__version__)

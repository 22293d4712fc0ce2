"""What was written against a release, or stored by it, works with today's code. Needs no git history."""

import json
import os
import shutil
import sys
import tarfile

import pytest
import torch
from safetensors.torch import load_file

import tokenloom
from tests.releases import record
from tests.support.direct_model import TOLERANCE
from tests.support.lora import load_adapted
from tests.support.processes import free_port, stack
from tests.support.served_logprobs import scored_request, served_gap
from tests.support.tools import output_of


def promised(release, kind):
    return set((release / f"{kind}.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def unpacked(release, tmp_path_factory):
    """The release's examples, and its client installed in `site`."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(release / "client.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    install = ["install", "--no-deps", "--no-build-isolation", "--target", "site", "./sdk"]
    output_of(sys.executable, "-m", "pip", *install, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def run(release, unpacked):
    """Runs Python with the release's client."""

    def run(*arguments, **options):
        env = {**os.environ, "PYTHONPATH": str(unpacked / "site")}
        return output_of(sys.executable, *arguments, cwd=unpacked / "examples", env=env, **options)

    assert run("-c", "import tokenloom; print(tokenloom.__version__)").strip() == release.name
    return run


@pytest.fixture(scope="module")
def adapters(release, tmp_path_factory):
    return shutil.copytree(release / "adapters", tmp_path_factory.mktemp("stored") / "adapters")


@pytest.fixture(scope="module")
def service(tiny_model, adapters):
    with stack(tiny_model, "--adapter-dir", adapters, "--metrics-port", port := free_port()) as service:
        service.metrics_port = port
        yield service


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("basic", "refused: BAD_FIELD stopping.max_tokens"),
        ("beam_search", "immerse yourself"),
        ("best_of_n", "sky"),
        ("draft_tree", "24 tokens in"),
        ("attention_sink", "100 tokens, with 46 in the context"),
        ("agent", f"answer: 347 times 29 is {347 * 29}"),
    ],
)
def test_its_examples_run_with_its_client(run, smol_stack, name, text):
    assert text in run(f"{name}.py", smol_stack.address)


def test_its_examples_of_structured_output_run(run, smol_stack):
    order = "Maria Lopez ordered 3 lamps, to be sent to Madrid."
    assert json.loads(run("extract.py", "--address", smol_stack.address, input=order))["city"] == "Madrid"
    assert "snow" in run("tool_loop.py", "--address", smol_stack.address, "What is the weather in Oslo?")


def test_its_tuning_example_runs(run, service, tiny_model, adapters):
    lines = run("tune_adapter.py", service.address, tiny_model, adapters).splitlines()
    assert float(lines[-1].split()[-1]) > float(lines[0].split()[-1]) + 1


def test_an_adapter_that_it_derived_is_served(service, tiny_model, adapters):
    response = service.inference.Generate(scored_request(adapter={"name": "derived"}))
    derived, base = (load_adapted(tiny_model, adapters / name) for name in ("derived", "base"))
    assert served_gap(response, derived) < TOLERANCE < served_gap(response, base)


def test_the_same_seeds_still_derive_that_adapter(service, adapters):
    with tokenloom.Client(service.address) as client:
        client.derive_adapter("base", "again", record.SEEDS, record.WEIGHTS)
    stored, again = (
        load_file(adapters / name / "adapter_model.safetensors") for name in ("derived", "again")
    )
    # The noise goes through the host's logarithm and cosine, whose last bit differs between processors.
    torch.testing.assert_close(again, stored, rtol=0, atol=1e-7)


def test_its_auth_file_still_admits_and_refuses(release, tiny_model):
    with stack(tiny_model, "--auth-file", release / "auth.toml") as service:
        with tokenloom.Client(service.address, token="operator-token") as operator:
            assert operator.stats()[0].ready
        with tokenloom.Client(service.address, token="second-token") as tenant:
            assert tenant.tokenize("the")
            with pytest.raises(tokenloom.TokenloomError) as caught:
                tenant.stats()
    assert caught.value.reason == "NOT_ADMIN"


def test_its_flags_variables_and_defaults_remain(release):
    assert promised(release, "flags") - record.flags() == set()


def test_its_clients_names_remain(release):
    assert promised(release, "client") - record.client_names() == set()


def test_its_metrics_remain(release, service):
    with tokenloom.Client(service.address) as client:
        record.touch_every_metric(client)
    assert promised(release, "metrics") - record.metrics(service.metrics_port) == set()

"""A release's own services beside today's. Their code comes from git, so these need the history."""

import os
import re
import subprocess
import sys

import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType

from tests.support.direct_model import TOLERANCE, DirectModel
from tests.support.families import write_family
from tests.support.gguf_weights import EXPRESSIBLE, GGUF_FAMILIES, as_type, write_gguf
from tests.support.processes import START_SECONDS, Service
from tests.support.served_logprobs import scored_request, served_gap
from tests.support.tiny_models import load_reference
from tests.support.tools import ROOT, output_of
from tokenloom_common.transport import PROTOCOL_VERSION
from tokenloom_kernels.cpu import CpuKernels

PACKAGES = ["sdk", "common", "services/frontend", "services/executor", "kernels", "cli"]
LOGPROBS = """
import sys, torch
from tests.support.direct_model import DirectModel
from tokenloom_kernels import cpu
assert cpu.__file__.startswith(sys.argv[1])
kernels, cases = cpu.CpuKernels(1), torch.load("cases.pt")
torch.save([DirectModel(path, kernels, quantize=how).logprobs() for path, how in cases], "logprobs.pt")
"""


@pytest.fixture(scope="module")
def checkout(release, tmp_path_factory):
    folder, commit = tmp_path_factory.mktemp("checkout"), (release / "commit.txt").read_text().strip()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit[:7]} in the git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def released(checkout):
    """The environment in which Python runs the release's code."""
    return {"PYTHONPATH": os.pathsep.join(str(checkout / folder) for folder in [".", *PACKAGES])}


@pytest.mark.parametrize("old", ["frontend", "executor"])
def test_services_of_different_releases_work_together_or_refuse_by_name(release, released, tiny_model, old):
    env, protocol = {old: released}, (release / "protocol.txt").read_text().strip()
    with (
        Service("executor", tiny_model, "--kernels", "reference", env=env.get("executor")) as executor,
        Service("frontend", tiny_model, "--executor", executor.address, env=env.get("frontend")) as frontend,
    ):
        if int(protocol) == PROTOCOL_VERSION:
            response = frontend.wait_ready().inference.Generate(scored_request())
            assert served_gap(response, load_reference(tiny_model)) < TOLERANCE
            return
        assert frontend.process.wait(START_SECONDS) == 1
        *_, cause = frontend.log.splitlines()
        assert executor.health() == "SERVING"
    assert executor.address in cause
    assert {"protocol", protocol, str(PROTOCOL_VERSION)} <= set(re.split("[ ,:]", cause))


def test_every_family_gives_the_same_bits(release, checkout, released, tmp_path):
    cases = []
    for family in (release / "families.txt").read_text().split():
        folder = write_family(tmp_path / family, family)
        twin = write_family(
            tmp_path / f"{family}-twin", family, intermediate_size=96, **EXPRESSIBLE.get(family, {})
        )
        cases += [(str(folder), "none"), (str(twin), "q4_0")]
        if family in GGUF_FAMILIES:
            cases.append((str(write_gguf(twin, tmp_path / f"{family}.gguf", as_type(GgmlType.Q8_0))), "none"))
    cases.append(("HuggingFaceTB/SmolLM2-135M-Instruct", "none"))
    torch.save(cases, tmp_path / "cases.pt")
    output_of(sys.executable, "-c", LOGPROBS, checkout, cwd=tmp_path, env=os.environ | released)
    kernels = CpuKernels(1)
    for (path, how), expected in zip(cases, torch.load(tmp_path / "logprobs.pt"), strict=True):
        assert torch.equal(DirectModel(path, kernels, quantize=how).logprobs(), expected), (path, how)

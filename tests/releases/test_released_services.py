"""A release's own services beside today's. Their code comes from git, so these need the history."""

import os
import subprocess
import sys

import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType

from tests.support.direct_model import DirectModel
from tests.support.families import FEATURES, write_family
from tests.support.gguf_weights import EXPRESSIBLE, as_type, write_gguf
from tests.support.processes import START_SECONDS, Service
from tests.support.tools import ROOT, output_of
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
def test_services_of_different_releases_refuse_each_other_by_name(released, tiny_model, old):
    env = {old: released}
    with (
        Service("executor", tiny_model, "--kernels", "reference", env=env.get("executor")) as executor,
        Service("frontend", tiny_model, "--executor", executor.address, env=env.get("frontend")) as frontend,
    ):
        assert frontend.process.wait(START_SECONDS) == 1
        *_, cause = frontend.log.splitlines()
        assert executor.health() == "SERVING"
    assert executor.address in cause
    assert "protocol" in cause and {"1", "2"} <= set(cause.replace(",", " ").replace(":", " ").split())


def test_every_family_gives_the_same_bits(checkout, released, tmp_path):
    cases = []
    for family in FEATURES:
        folder = write_family(tmp_path / family, family)
        twin = write_family(
            tmp_path / f"{family}-twin", family, intermediate_size=96, **EXPRESSIBLE.get(family, {})
        )
        file = write_gguf(twin, tmp_path / f"{family}.gguf", as_type(GgmlType.Q8_0))
        cases += [(str(folder), "none"), (str(twin), "q4_0"), (str(file), "none")]
    cases.append(("HuggingFaceTB/SmolLM2-135M-Instruct", "none"))
    torch.save(cases, tmp_path / "cases.pt")
    output_of(sys.executable, "-c", LOGPROBS, checkout, cwd=tmp_path, env=os.environ | released)
    kernels = CpuKernels(1)
    for (path, how), expected in zip(cases, torch.load(tmp_path / "logprobs.pt"), strict=True):
        assert torch.equal(DirectModel(path, kernels, quantize=how).logprobs(), expected), (path, how)

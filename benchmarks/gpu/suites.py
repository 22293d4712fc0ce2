"""The machine's description, and the tests that need a GPU."""

import collections
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def machine(rig):
    # Fails with the reason, where the kernels can't run.
    rig.kernels()
    name = "the host build at toy sizes, as a rehearsal" if rig.rehearsal else torch.cuda.get_device_name()
    return {"machine": f"{name}, with torch {torch.__version__}"}


def tests(rig, *names):
    """Runs the named files of tests/kernels/cuda."""
    counts = collections.Counter()

    class Tally:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                counts[report.outcome] += 1

    files = [str(ROOT / "tests/kernels/cuda" / f"test_{name}.py") for name in names]
    options = ["-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider", *["--setup-plan"] * rig.rehearsal]
    code = pytest.main([*options, *files], [Tally()])
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    assert code == 0 and (rig.rehearsal or not counts["skipped"]), summary
    return {"tests": summary}

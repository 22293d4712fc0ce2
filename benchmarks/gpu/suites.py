"""The machine's description, and the tests that need a GPU."""

import collections
import gc
import os

import torch

from benchmarks.gpu.packages import ROOT
from tokenloom_kernels.cuda.prefill_tuning import tune_prefill
from tokenloom_kernels.interface import Heads
from tokenloom_kernels.self_check import check_kernels


def machine(rig):
    # Fails with the reason, where the kernels can't run.
    rig.kernels()
    name = "the host build at toy sizes, as a rehearsal" if rig.rehearsal else torch.cuda.get_device_name()
    return {"machine": f"{name}, with torch {torch.__version__}"}


def start_check(rig):
    """Every kernel against the reference, with no need for pytest."""
    kernels, heads = rig.kernels(), Heads(*rig.size((32, 8, 128, 128**-0.5), (4, 2, 16, 0.25)))
    check_kernels(kernels, heads)
    tune_prefill(kernels, heads)
    return {}


def kernel_tests(rig, *files):
    """Without the whole suite's conftest.py, which imports the services and transformers."""
    return tests(rig, f"--confcutdir={ROOT / 'tests/kernels/cuda'}", *files)


def tests(rig, *arguments):
    import pytest

    counts = collections.Counter()

    class Tally:
        def pytest_configure(self, config):
            config.addinivalue_line("markers", "timeout: the job's own limit stands in for it")

        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                counts[report.outcome] += 1

    # A file that needs a missing package mustn't stop the others.
    options = ["-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    if rig.rehearsal:
        options += ["--setup-plan", "--assert=plain"]
    # Whatever plugins the machine has may be broken, and none is needed.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # pytest ends with several collections, which needn't walk all of torch.
    gc.freeze()
    code = pytest.main([*options, *map(str, arguments)], [Tally()])
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    assert code == 0 and (rig.rehearsal or not counts["skipped"]), summary
    return {"tests": summary}

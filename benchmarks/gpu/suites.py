"""The machine's description, and the tests that need a GPU."""

import collections
import gc

import pytest
import torch


def machine(rig):
    # Fails with the reason, where the kernels can't run.
    rig.kernels()
    name = "the host build at toy sizes, as a rehearsal" if rig.rehearsal else torch.cuda.get_device_name()
    return {"machine": f"{name}, with torch {torch.__version__}"}


def tests(rig, *files):
    counts = collections.Counter()

    class Tally:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                counts[report.outcome] += 1

    # A file that needs a missing package mustn't stop the others.
    options = ["-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    if rig.rehearsal:
        options += ["--setup-plan", "--assert=plain"]
    # pytest ends with several collections, which needn't walk all of torch.
    gc.freeze()
    code = pytest.main([*options, *map(str, files)], [Tally()])
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    assert code == 0 and (rig.rehearsal or not counts["skipped"]), summary
    return {"tests": summary}

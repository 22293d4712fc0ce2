import multiprocessing
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from benchmarks.gpu.check import JOBS
from benchmarks.gpu.jobs import Job, Outcome, run_job
from benchmarks.gpu.report import TARGETS, render
from benchmarks.gpu.rig import Rig
from benchmarks.gpu.serving import Workload

TROUBLES = """
import os, signal
def crash(rig): os.write(2, b"last words"); os._exit(9)
def hang(rig): signal.pause()
"""


@pytest.mark.timeout(900)
def test_the_rehearsal_runs_every_job_from_a_bare_checkout(tmp_path, pytestconfig):
    # A Python that finds the dependencies but not the project, whose editable install needs a site folder.
    venv.create(tmp_path / "bare", symlinks=True)
    command = [tmp_path / "bare/bin/python", "-m", "benchmarks.gpu.check", "--rehearse", "--output", tmp_path]
    env = {**os.environ, "PYTHONPATH": sysconfig.get_path("purelib")}
    finished = subprocess.run(command, cwd=pytestconfig.rootpath, env=env, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = (tmp_path / "report.md").read_text()
    assert report.count("| rehearsed | none |") == len(TARGETS)
    assert report.count("| ok") == sum(job.needs is None for job in JOBS)


def test_the_jobs_hold_every_gpu_test_and_fit_in_eight_minutes():
    named = {file.name for job in JOBS if job.function.endswith(":tests") for file in job.arguments}
    host_only = {"test_compile.py", "test_gpu_check.py"}
    assert named >= {file.name for file in Path(__file__).parent.glob("test_*.py")} - host_only
    assert sum(job.seconds for job in JOBS) < 8 * 60


def test_a_failure_or_a_hang_is_reported_beside_the_other_results(tmp_path, monkeypatch):
    (tmp_path / "troubles.py").write_text(TROUBLES)
    monkeypatch.syspath_prepend(tmp_path)
    context = multiprocessing.get_context("fork")
    outcomes = [
        run_job(Job("crash", 0, "troubles:crash"), context, True, 60, tmp_path),
        run_job(Job("hang", 0, "troubles:hang"), context, True, 0.2, tmp_path),
        Outcome(
            "others", "ok", figures={"decode": 84.9, "prefill": 320, "8b": 13_000, "8b reproducible": 10_000}
        ),
    ]
    report = render(outcomes, rehearsal=False)
    for expected in ("| crash | failed", "last words", "| hang | timed out", "| not measured | none |"):
        assert expected in report
    for expected in ("| 84.9 | MISSED", "| 320.0 | met", "| 30.0 | MISSED"):
        assert expected in report


@pytest.mark.parametrize(("name", "billions"), [("1b", 1.236), ("8b", 8.030)])
def test_the_shapes_have_the_real_models_sizes(name, billions):
    work = Workload(Rig(rehearsal=False), name)
    embedding = (
        0 if work.config["tie_word_embeddings"] else work.config["vocab_size"] * work.config["hidden_size"]
    )
    assert round((work.weight_bytes() / 2 + embedding) / 1e9, 3) == billions

import multiprocessing
import os
import subprocess
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.gpu import check
from benchmarks.gpu.check import JOBS, MINUTES
from benchmarks.gpu.jobs import Job, Outcome, run_job
from benchmarks.gpu.packages import KERNEL_TESTS, ROOT
from benchmarks.gpu.report import TARGETS, render
from benchmarks.gpu.rig import Rig
from benchmarks.gpu.serving import Workload

TROUBLES = """
import os, signal
def crash(rig): os.write(2, b"last words"); os._exit(9)
def hang(rig): signal.pause()
"""


def rehearse(folder, *flags, hidden=()):
    """With a Python that finds the dependencies but not the project, and fails to import `hidden`."""
    venv.create(folder / "bare", symlinks=True)
    for module in hidden:
        (folder / f"{module}.py").write_text("raise ImportError")
    command = [
        folder / "bare/bin/python",
        "-m",
        "benchmarks.gpu.check",
        "--rehearse",
        "--output",
        folder,
        *flags,
    ]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), sysconfig.get_path("purelib")])}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.large
@pytest.mark.timeout(900)
def test_the_rehearsal_runs_every_job_from_a_bare_checkout(tmp_path):
    finished = rehearse(tmp_path, "--minutes=14")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = (tmp_path / "report.md").read_text()
    assert report.count("| rehearsed | none |") == len(TARGETS)
    assert report.count("| ok") == sum(job.peer is None for job in JOBS)


def test_all_that_is_missing_is_named_at_once_and_the_kernels_tests_run_without_it(tmp_path):
    modules = ["grpc", "hypothesis", "numba", "peft", "pydantic", "scipy", "structlog", "transformers"]
    finished = rehearse(tmp_path, "--only=tests of", hidden=modules)
    assert finished.returncode == 3, finished.stdout + finished.stderr
    assert {"grpcio", *modules[1:]} <= set(finished.stderr.partition("\n")[0].split())
    assert finished.stdout.count("| ok") == 1 + sum(job.needs == KERNEL_TESTS for job in JOBS)
    assert "| tests of the stack | needs grpcio, " in finished.stdout


def test_the_jobs_hold_every_gpu_test_once_and_each_fits_in_a_run():
    named = [file for job in JOBS if job.function.endswith("tests") for file in job.arguments]
    assert len(named) == len(set(named)) and set(named) >= set(Path(__file__).parent.glob("test_*.py"))
    assert max(job.seconds for job in JOBS) < 60 * MINUTES < 600


def test_a_run_goes_on_from_where_the_last_one_stopped(tmp_path, monkeypatch):
    jobs, ran, clock = JOBS[:5], [], SimpleNamespace(now=0, gpu="first")

    def run_job(job, context, rehearsal, seconds, folder):
        ran.append(jobs.index(job))
        clock.now += 1
        failed = job is jobs[1]
        return Outcome(job.name, "done", failed, figures={"machine": clock.gpu}, finished=not failed)

    def jobs_run_in(seconds):
        ran.clear()
        check.run(jobs, set(), False, clock.now + seconds, tmp_path)
        return ran

    monkeypatch.setattr(check, "run_job", run_job)
    monkeypatch.setattr(check, "time", SimpleNamespace(monotonic=lambda: clock.now))
    assert jobs_run_in(3) == [0, 1, 2]
    assert f"| {jobs[3].name} | not run yet" in (tmp_path / "report.md").read_text()
    assert jobs_run_in(9) == [0, 3, 4, 1]
    clock.gpu = "second"
    assert jobs_run_in(9) == [0, 1, 2, 3, 4]
    monkeypatch.setattr(check, "sources_digest", lambda: "edited")
    assert jobs_run_in(9) == [0, 1, 2, 3, 4]


def test_a_failure_or_a_hang_is_reported_beside_the_other_results(tmp_path, monkeypatch):
    (tmp_path / "troubles.py").write_text(TROUBLES)
    monkeypatch.syspath_prepend(tmp_path)
    context = multiprocessing.get_context("fork")
    outcomes = [
        run_job(Job("crash", 0, "troubles:crash"), context, True, 60, tmp_path),
        run_job(Job("hang", 0, "troubles:hang"), context, True, 0.2, tmp_path),
        run_job(Job("late", 9, "troubles:hang"), context, True, 0.2, tmp_path),
        Outcome(
            "others", "ok", figures={"decode": 84.9, "prefill": 450, "8b": 13_000, "8b reproducible": 10_000}
        ),
    ]
    report = render(outcomes, rehearsal=False)
    for expected in (
        "| crash | failed",
        "last words",
        "| hang | timed out",
        "| late | cut short",
        "| not measured | none |",
    ):
        assert expected in report
    for expected in ("| 84.9 | MISSED", "| 450.0 | met", "| 30.0 | MISSED"):
        assert expected in report


@pytest.mark.parametrize(("name", "billions"), [("1b", 1.236), ("8b", 8.030)])
def test_the_shapes_have_the_real_models_sizes(name, billions):
    work = Workload(Rig(rehearsal=False), name)
    embedding = (
        0 if work.config["tie_word_embeddings"] else work.config["vocab_size"] * work.config["hidden_size"]
    )
    assert round((work.weight_bytes() / 2 + embedding) / 1e9, 3) == billions

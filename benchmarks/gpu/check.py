"""The GPU tests, then each benchmark beside its peers, in one report and at most eight minutes.

It exits with 1 if a job failed. A missed target is reported, and isn't a failure.
"""

import argparse
import multiprocessing
import os
import sys
import time
import tomllib
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu.jobs import Job, run_job
from benchmarks.gpu.report import render

_SUITES, _KERNELS, _SERVING = (f"benchmarks.gpu.{module}" for module in ("suites", "kernels", "serving"))
_ROOT = Path(__file__).parents[2]
_CUDA_TESTS = _ROOT / "tests" / "kernels" / "cuda"


def _tests(subject, seconds, *names):
    files = tuple(_CUDA_TESTS / f"test_{name}.py" for name in names or [subject])
    return Job(f"tests of {subject}", seconds, f"{_SUITES}:tests", files)


# After a kernel faults, everything else in its process fails too. So the large kernels each get their own.
_KERNEL_TESTS = [
    _tests("primitives", 15),
    _tests("small kernels", 15, "launcher", "elementwise"),
    _tests("attention", 25),
    _tests("products", 15),
    _tests("sampling", 15, "sampler"),
    _tests("graphs", 25, "graphs", "self_check"),
]
# Found by their text, since collecting the whole suite would take much of a job's time. The CUDA
# kernels' own tests get the mark from a fixture.
_OTHER_TESTS = [
    file
    for file in sorted((_ROOT / "tests").rglob("test_*.py"))
    if file.parent == _CUDA_TESTS or b"mark.gpu" in file.read_bytes()
    if not any(file in job.arguments for job in _KERNEL_TESTS)
]
JOBS = [
    Job("machine", 20, f"{_SUITES}:machine"),
    *_KERNEL_TESTS,
    Job("tests of the stack", 60, f"{_SUITES}:tests", tuple(_OTHER_TESTS)),
    Job("decode attention", 10, f"{_KERNELS}:attention", ("decode",)),
    Job("prefill attention", 15, f"{_KERNELS}:attention", ("prefill",)),
    Job("sampling", 10, f"{_KERNELS}:sampling"),
    Job("serve 1B", 35, f"{_SERVING}:serve", ("1b",)),
    Job("serve 8B", 50, f"{_SERVING}:serve", ("8b",)),
    Job("serve 8B reproducible", 50, f"{_SERVING}:serve", ("8b", True)),
    Job("transformers 1B", 25, f"{_SERVING}:transformers_generate", ("1b",)),
    Job("transformers 8B", 35, f"{_SERVING}:transformers_generate", ("8b",)),
    Job("profiles", 20, "benchmarks.gpu.profiles:profiles"),
    # These compile at their first start, and get mostly what time is left.
    Job("FlashInfer decode", 10, f"{_KERNELS}:flashinfer_attention", ("decode",), "flashinfer"),
    Job("FlashInfer prefill", 10, f"{_KERNELS}:flashinfer_attention", ("prefill",), "flashinfer"),
    Job("vLLM 8B", 10, f"{_SERVING}:vllm_generate", ("8b",), "vllm"),
]
# A rehearsal may share a small machine with other tests.
_REHEARSAL_SLACK = 10


def run(jobs, rehearsal, folder):
    """Rewrites the report after every job, so that even a run that is cut short leaves one."""
    folder.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("forkserver" if rehearsal else "spawn")
    # Saves each job seconds of importing. A process that has touched CUDA can't fork, and an import may.
    context.set_forkserver_preload(["benchmarks.gpu.rig", "transformers.models.llama.modeling_llama", "peft"])
    outcomes, deadline = [], time.monotonic()
    for job in jobs:
        deadline += job.seconds * (_REHEARSAL_SLACK if rehearsal else 1)
        outcome = run_job(job, context, rehearsal, max(deadline - time.monotonic(), 1), folder)
        print(f"{job.name}: {outcome.status} ({outcome.seconds:.0f} s)", file=sys.stderr)
        outcomes.append(outcome)
        (folder / "report.md").write_text(render(outcomes, rehearsal))
    return outcomes


def use_this_checkout():
    """So that a GPU machine's own Python will do, with no installing: it may have no network."""
    settings = tomllib.loads((_ROOT / "pyproject.toml").read_text())
    folders = [str(_ROOT / name) for name in settings["tool"]["setuptools"]["packages"]["find"]["where"]]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on the host build, with no GPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="the jobs whose names hold this text")
    parser.add_argument(
        "--output", type=Path, default=Path("build/gpu-check"), help="for the report and logs"
    )
    options = parser.parse_args()
    jobs = [job for job in JOBS if job is JOBS[0] or options.only in job.name]
    if not any(options.only in job.name for job in jobs):
        parser.error(f"no job's name holds {options.only!r}: {', '.join(job.name for job in JOBS)}")
    # A selection has the whole time to itself.
    jobs[0] = replace(jobs[0], seconds=jobs[0].seconds + sum(job.seconds for job in JOBS if job not in jobs))
    os.environ["HF_HUB_OFFLINE"] = "1"
    use_this_checkout()
    outcomes = run(jobs, options.rehearse, options.output.resolve())
    print((options.output / "report.md").read_text())
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())

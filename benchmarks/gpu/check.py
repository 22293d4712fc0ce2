"""The GPU tests and benchmarks, most valuable first, in one report and under ten minutes.

Run it again, and it goes on from where it stopped. It exits with 1 if a job failed, and with 3 if some are
still to do. A missed target is reported, and isn't a failure.
"""

import argparse
import hashlib
import importlib.util
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

from benchmarks.gpu.jobs import Job, Outcome, run_job, save_outcome, saved_outcome
from benchmarks.gpu.packages import ALL_TESTS, KERNEL_TESTS, PROJECT, ROOT, SERVICES, lacking
from benchmarks.gpu.report import render

_SUITES, _KERNELS, _SERVING = (f"benchmarks.gpu.{module}" for module in ("suites", "kernels", "serving"))
_FOLDERS = [ROOT / name for name in PROJECT["tool"]["setuptools"]["packages"]["find"]["where"]]
_CUDA_TESTS = ROOT / "tests" / "kernels" / "cuda"
# Tests are sorted by their text, since collecting the whole suite would take much of the time. The CUDA
# kernels' own tests get the `gpu` mark from a fixture.
_TESTS = {
    file: text
    for file in sorted((ROOT / "tests").rglob("test_*.py"))
    if "mark.gpu" in (text := file.read_text(encoding="utf-8")) or file.parent == _CUDA_TESTS
}
_BEYOND_KERNELS = re.compile(
    r"tokenloom_(?!kernels)|tests\.support\.(?!host_cuda |cases|formats)|hypothesis|benchmarks"
)
_BARE = [
    file for file, text in _TESTS.items() if file.parent == _CUDA_TESTS and not _BEYOND_KERNELS.search(text)
]
# After a kernel faults, everything else in its process fails too. So the large kernels each get their own.
_APART = ("primitives", "attention", "products", "sampler", "graphs")


def _kernel_tests(subject):
    files = [file for file in _BARE if file.stem.removeprefix("test_") not in _APART]
    files = [_CUDA_TESTS / f"test_{subject}.py"] if subject in _APART else files
    return Job(f"tests of {subject}", 300, f"{_SUITES}:kernel_tests", tuple(files), KERNEL_TESTS)


def _serve(name, *arguments):
    return Job(f"serve {name}", 300, f"{_SERVING}:serve", arguments, SERVICES)


JOBS = [
    Job("machine", 120, f"{_SUITES}:machine"),
    Job("start-up check", 240, f"{_SUITES}:start_check"),
    Job("decode attention", 90, f"{_KERNELS}:attention", ("decode",)),
    Job("prefill attention", 120, f"{_KERNELS}:attention", ("prefill",)),
    Job("sampling", 60, f"{_KERNELS}:sampling"),
    _kernel_tests("primitives"),
    _kernel_tests("graphs"),
    _serve("1B", "1b"),
    _serve("8B", "8b"),
    _serve("8B FP8", "8b", "fp8"),
    _kernel_tests("attention"),
    _kernel_tests("products"),
    _kernel_tests("sampler"),
    _serve("8B reproducible", "8b", "reproducible"),
    Job("profiles", 180, "benchmarks.gpu.profiles:profiles", (), ALL_TESTS),
    _kernel_tests("other kernels"),
    Job("tests of the stack", 500, f"{_SUITES}:tests", tuple(sorted(_TESTS.keys() - _BARE)), ALL_TESTS),
    Job("transformers 1B", 120, f"{_SERVING}:transformers_generate", ("1b",), SERVICES | {"transformers"}),
    Job("transformers 8B", 180, f"{_SERVING}:transformers_generate", ("8b",), SERVICES | {"transformers"}),
    Job("FlashInfer decode", 300, f"{_KERNELS}:flashinfer_attention", ("decode",), peer="flashinfer"),
    Job("FlashInfer prefill", 300, f"{_KERNELS}:flashinfer_attention", ("prefill",), peer="flashinfer"),
    Job("vLLM 8B", 400, f"{_SERVING}:vllm_generate", ("8b",), SERVICES, peer="vllm"),
]
MINUTES = 9.5


def run(jobs, absent, rehearsal, deadline, folder):
    """Saves each outcome and the report as it goes. The first job describes the machine, and always runs."""
    context = multiprocessing.get_context("forkserver" if rehearsal else "spawn")
    # Saves each job seconds of importing. A process that has touched CUDA can't fork, and an import may.
    heavy = ["transformers.models.llama.modeling_llama", "peft"] if not absent and len(jobs) > 2 else []
    context.set_forkserver_preload(["benchmarks.gpu.rig", *heavy])

    def attempt(job):
        if job.peer and (rehearsal or not importlib.util.find_spec(job.peer)):
            outcome = Outcome(job.name, "not rehearsed" if rehearsal else f"{job.peer} isn't installed")
        elif job.needs & absent:
            outcome = Outcome(job.name, f"needs {', '.join(sorted(job.needs & absent))}")
        elif (left := deadline - time.monotonic()) > 0:
            outcome = run_job(job, context, rehearsal, min(job.seconds, left), folder)
        else:
            return
        print(f"{job.name}: {outcome.status} ({outcome.seconds:.0f} s)", file=sys.stderr)
        save_outcome(job, outcome, folder)

    def outcomes():
        found = {job: saved_outcome(job, folder) or Outcome(job.name, "not run yet") for job in JOBS}
        (folder / "report.md").write_text(render(found.values(), rehearsal))
        return found

    attempt(jobs[0])
    if (machine := saved_outcome(jobs[0], folder)) and machine.finished:
        forget_unless_same(f"{machine.figures['machine']}\n{sources_digest()}", folder)
        before = outcomes()
        # Those that failed before go last, or one that hangs would take the time of every run.
        for job in sorted(jobs[1:], key=lambda job: before[job].failed):
            if not before[job].finished:
                attempt(job)
                outcomes()
    return outcomes()


def forget_unless_same(subject, folder):
    """Outcomes hold only for one machine and one version of the code."""
    stamp = folder / "subject.txt"
    if not stamp.exists() or stamp.read_text() != subject:
        for job in JOBS[1:]:
            (folder / f"{job.stem}.json").unlink(missing_ok=True)
        stamp.write_text(subject)


def sources_digest():
    digest = hashlib.sha256()
    for folder in (*_FOLDERS, ROOT / "benchmarks", ROOT / "tests"):
        for file in sorted(folder.rglob("*")):
            if file.suffix in (".py", ".cu", ".cuh"):
                digest.update(file.read_bytes())
    return digest.hexdigest()


def use_this_checkout():
    """So that a GPU machine's own Python will do, with no installing: it may have no network."""
    folders = list(map(str, _FOLDERS))
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def main():
    start, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on the host build, with no GPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="the jobs whose names hold this text")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="when to stop")
    parser.add_argument("--again", action="store_true", help="forget what earlier runs found")
    parser.add_argument(
        "--output", type=Path, default=Path("build/gpu-check"), help="for the report and logs"
    )
    options = parser.parse_args()
    jobs = [job for job in JOBS if job is JOBS[0] or options.only in job.name]
    if not any(options.only in job.name for job in jobs):
        parser.error(f"no job's name holds {options.only!r}: {', '.join(job.name for job in JOBS)}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    use_this_checkout()
    folder = options.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if options.again:
        forget_unless_same("", folder)

    needed = set().union(*(job.needs for job in jobs)) - ({"cupy-cuda13x"} if options.rehearse else set())
    if absent := lacking(needed):
        advice = f"pip install {' '.join(sorted(absent))}"
        print(f"Only the jobs that need none of these will run: {advice}", file=sys.stderr)
    outcomes = run(jobs, absent, options.rehearse, start + 60 * options.minutes, folder)
    print((folder / "report.md").read_text())
    if any(outcomes[job].failed for job in jobs):
        return 1
    if left := [job.name for job in jobs if not (outcomes[job].finished or job.peer)]:
        print(f"Still to do, when it is run again: {', '.join(left)}", file=sys.stderr)
    return 3 if left else 0


if __name__ == "__main__":
    sys.exit(main())

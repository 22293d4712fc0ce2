"""Runs one job in a process of its own, so that a crash or a hang costs only that job."""

import contextlib
import importlib
import json
import os
import signal
import time
from dataclasses import asdict, dataclass, field

from benchmarks.gpu.packages import KERNELS


@dataclass(frozen=True)
class Job:
    name: str
    # The most that it may take, with every kernel to compile.
    seconds: int
    # "module:function". It is given a Rig and `arguments`, and returns a dict of figures.
    function: str
    arguments: tuple = ()
    needs: frozenset = KERNELS
    # An optional package, which works only on a GPU.
    peer: str | None = None

    @property
    def stem(self):
        return self.name.replace(" ", "-")


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    failed: bool = False
    seconds: float = 0
    figures: dict = field(default_factory=dict)
    log: str = ""
    # A later run does the job again unless it is finished.
    finished: bool = False


def saved_outcome(job, folder):
    path = folder / f"{job.stem}.json"
    return Outcome(**json.loads(path.read_text())) if path.exists() else None


def save_outcome(job, outcome, folder):
    draft = folder / "outcome.draft"
    draft.write_text(json.dumps(asdict(outcome)))
    draft.replace(folder / f"{job.stem}.json")


def run_job(job, context, rehearsal, seconds, folder):
    """`seconds` may be less than the job's own limit. Running out of those isn't the job's failure."""
    log, figures_file = folder / f"{job.stem}.log", folder / "figures.draft"
    figures_file.unlink(missing_ok=True)
    log.write_text("")
    start, process = (
        time.monotonic(),
        context.Process(target=_child, args=(job, rehearsal, log, figures_file)),
    )
    process.start()
    try:
        process.join(seconds)
        status = "timed out" if process.is_alive() else "failed" if process.exitcode else "ok"
    finally:
        # With any servers that it started.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    taken = time.monotonic() - start
    if status == "timed out" and seconds < job.seconds:
        return Outcome(job.name, "cut short", seconds=taken)
    if status != "ok":
        return Outcome(job.name, status, True, taken, log=log.read_text(errors="replace")[-6000:])
    figures = json.loads(figures_file.read_text())
    figures_file.unlink()
    return Outcome(job.name, status, False, taken, figures, finished=True)


def _child(job, rehearsal, log, figures_file):
    os.setsid()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Not at the top: the parent has no use for torch.
    from benchmarks.gpu.rig import Rig

    module, function = job.function.split(":")
    figures = getattr(importlib.import_module(module), function)(Rig(rehearsal), *job.arguments)
    figures_file.write_text(json.dumps(figures))

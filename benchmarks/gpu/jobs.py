"""Runs one job in a process of its own, so that a crash or a hang costs only that job."""

import contextlib
import importlib
import importlib.util
import json
import os
import signal
import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    name: str
    # Its share of the whole time. What a job doesn't use passes to the next.
    seconds: int
    # "module:function". It is given a Rig and `arguments`, and returns a dict of figures.
    function: str
    arguments: tuple = ()
    # An optional package, which works only on a GPU.
    needs: str | None = None


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    failed: bool = False
    seconds: float = 0
    figures: dict = field(default_factory=dict)
    log: str = ""


def run_job(job, context, rehearsal, seconds, folder):
    if job.needs and (rehearsal or not importlib.util.find_spec(job.needs)):
        return Outcome(job.name, "not rehearsed" if rehearsal else f"{job.needs} isn't installed")
    log = folder / f"{job.name.replace(' ', '-')}.log"
    saved = log.with_suffix(".json")
    saved.unlink(missing_ok=True)
    log.write_text("")
    start, process = time.monotonic(), context.Process(target=_child, args=(job, rehearsal, log, saved))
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
    figures = json.loads(saved.read_text()) if saved.exists() else {}
    text = log.read_text(errors="replace")
    return Outcome(job.name, status, status != "ok", time.monotonic() - start, figures, text)


def _child(job, rehearsal, log, saved):
    os.setsid()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Not at the top: the parent has no use for torch.
    from benchmarks.gpu.rig import Rig

    module, function = job.function.split(":")
    figures = getattr(importlib.import_module(module), function)(Rig(rehearsal), *job.arguments)
    saved.write_text(json.dumps(figures))

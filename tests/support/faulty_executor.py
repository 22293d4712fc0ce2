"""The `tokenloom` command, with a runner that misbehaves when a step holds certain tokens."""

import functools
import sys
import threading
import time

import torch

from tokenloom_cli.main import main
from tokenloom_executor import main as executor
from tokenloom_executor.assembly import load_runner

PROGRAM = [sys.executable, __file__]
RAISES, HANGS, DAWDLES, POISONS, RUNS_OUT = range(310, 315)


def faulty_runner(settings):
    runner = load_runner(settings)
    submit, recover = runner.submit, runner.recover

    def faulty_submit(plan):
        # Only a prompt sets a fault off, by holding its token twice in a row.
        faults = {a for a, b in zip(plan.tokens, plan.tokens[1:], strict=False) if a == b}
        if RAISES in faults:
            raise ValueError("injected")
        if POISONS in faults:
            raise SystemError("injected")
        if RUNS_OUT in faults and len(plan.tokens) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if HANGS in faults:
            threading.Event().wait()
        if DAWDLES in faults:
            time.sleep(0.25)
        submit(plan)

    def faulty_recover(error):
        if isinstance(error, SystemError):
            raise error
        return recover(error)

    runner.submit, runner.recover = faulty_submit, faulty_recover
    return runner


if __name__ == "__main__":
    executor.serve = functools.partial(executor.serve, build_runner=faulty_runner)
    main()

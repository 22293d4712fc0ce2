"""The `tokenloom` command, with a runner that misbehaves when a step holds certain tokens."""

import functools
import sys
import threading
import time

import numpy as np
import torch

from tokenloom_cli.main import main
from tokenloom_executor import main as executor
from tokenloom_executor.scheduling.plan import WriteStates

PROGRAM = [sys.executable, __file__]
GIVES_NAN, RAISES, HANGS, DAWDLES, POISONS, RUNS_OUT = range(309, 315)


def faulty_runner(settings):
    runner = executor.load_runner(settings)
    # As on a GPU.
    runner.overlaps = True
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
        if GIVES_NAN in faults:
            state = runner.limits.first_row_state - 1
            plan.edits.append(
                WriteStates([state], np.full((1, runner.limits.hidden_size), np.nan, np.float32))
            )
            plan.input_states[plan.tokens.index(GIVES_NAN)] = state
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

"""The path around the model: both real services, with a runner that takes 8 ms a step and no CPU."""

import argparse
import contextlib
import json
import multiprocessing
import random
import statistics
import time
from collections import deque

import numpy as np
import psutil

from tests.support.processes import Service, free_port
from tests.support.toy_runner import toy_layout
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom_cli.bench.load import run_load
from tokenloom_common.model_files import ModelFiles
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.main import serve
from tokenloom_executor.running.interface import ModelFacts, Runner
from tokenloom_executor.scheduling.plan import Limits, StepOutput
from tokenloom_kernels.layout import SAMPLE_RESULT

# Only its tokenizer is used.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP_SECONDS = 0.008
# Every row of a step draws the same id, which so names the step. Lower ids are special or single bytes.
STEP_IDS = range(1000, 40000)


class StandIn(Runner):
    """Like a GPU, it starts a step as soon as that is submitted and the one before has ended."""

    overlaps = True

    def __init__(self, step_ends):
        files = ModelFiles(MODEL)
        self.facts = ModelFacts(files.config_digest())
        self.limits = Limits(
            toy_layout(), 40000, 0, 8192, files.read_json("config.json")["vocab_size"], 1, 8192, 1024, 1 << 20
        )
        self._step_ends, self._steps, self._busy_until, self._count = step_ends, deque(), 0.0, 0

    def submit(self, plan):
        self._busy_until = max(self._busy_until, time.perf_counter()) + STEP_SECONDS

    def sample(self, draws):
        self._steps.append((self._busy_until, len(draws.states)))

    def collect(self):
        end, rows = self._steps.popleft()
        token = STEP_IDS[self._count % len(STEP_IDS)]
        self._count += 1
        results = np.zeros(rows, SAMPLE_RESULT)
        results["token"] = token
        time.sleep(max(end - time.perf_counter(), 0))
        self._step_ends[token] = end
        return StepOutput(results, [token] * rows, [])

    def recover(self, error):
        raise error


def run_executor(port, step_ends):
    serve(ExecutorSettings(model=MODEL, port=port, log_level="warning"), lambda _: StandIn(step_ends))


@contextlib.contextmanager
def stand_in_stack(*flags):
    """The frontend, the executor's process id, and when each step ended."""
    spawn, port = multiprocessing.get_context("spawn"), free_port()
    step_ends = spawn.RawArray("d", STEP_IDS.stop)
    executor = spawn.Process(target=run_executor, args=[port, step_ends], daemon=True)
    executor.start()
    with Service("frontend", MODEL, f"--executor=127.0.0.1:{port}", *flags) as frontend:
        yield frontend.wait_ready(), executor.pid, step_ends
    executor.terminate()
    executor.join()


def measure(frontend, executor_pid, step_ends, streams, tokens, url=None):
    """Over gRPC, or with `url` over HTTP."""
    processes = [psutil.Process(frontend.process.pid), psutil.Process(executor_pid)]
    prompts = [random.Random(stream).choices(STEP_IDS, k=32) for stream in range(streams)]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    cold = GenerateRequest(cache_salt=str(time.time()))
    report = run_load(url or frontend.address, prompts, tokens, concurrency=streams, overrides=cold)
    frontend_cpu, executor_cpu = (sum(p.cpu_times()[:2]) - t for p, t in zip(processes, before, strict=True))
    assert not report.failures, report.failures
    figures = {
        "streams": streams,
        "tokens a second": round(report.output_tokens_per_second),
        "of at most": round(streams / STEP_SECONDS),
        "gap p50 ms": round(report.gap_ms.p50, 1),
        "gap p99 ms": round(report.gap_ms.p99, 1),
        "first token p99 ms": round(report.ttft_ms.p99),
        "tokens a message": round(report.output_tokens / sum(len(t.arrivals) for t in report.traces), 2),
        "frontend CPU us a token": round(frontend_cpu / report.output_tokens * 1e6, 1),
        "cores: frontend, executor, generator": [
            round(seconds / report.seconds, 2) for seconds in (frontend_cpu, executor_cpu, report.cpu_seconds)
        ],
    }
    if streams == 1 and not url:
        # From the last step that ended before each message came, which assumes delays below a step.
        (trace,) = report.traces
        assert trace.arrivals[-1] - step_ends[trace.token_ids[-1]] < STEP_SECONDS, "the machine is too busy"
        ends = sorted(step_ends[token] for token in trace.token_ids)
        delays = [arrival - ends[np.searchsorted(ends, arrival) - 1] for arrival in trace.arrivals]
        figures["step end to client, median ms"] = round(statistics.median(delays) * 1e3, 3)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--tokens", type=int, default=1000)
    options = parser.parse_args()
    with stand_in_stack() as stack:
        for streams in options.streams:
            print(json.dumps(measure(*stack, streams, options.tokens)), flush=True)


if __name__ == "__main__":
    main()

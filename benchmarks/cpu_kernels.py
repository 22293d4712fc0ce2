"""Times whole steps of a model on the CPU kernels, with no scheduler or RPC around them.

python -m benchmarks.cpu_kernels --quantize q8_0 decode serve16
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from tests.support.direct_model import context_for
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.models.loading import load_model
from tokenloom_executor.models.model import Model
from tokenloom_kernels.cpu import CpuKernels
from tokenloom_kernels.cpu.tape import _join
from tokenloom_kernels.interface import Adapters, Batch
from tokenloom_kernels.layout import PAGE_SIZE, SAMPLE_RESULT, SAMPLE_SETTINGS


class Workload(NamedTuple):
    streams: int
    # For each stream: the rows that the step runs, and its slots after them.
    rows: int
    context: int
    adapters: int = 0
    temperature: float = 0


WORKLOADS = {
    "decode": Workload(1, 1, 80),
    "decode4000": Workload(1, 1, 4000),
    "serve4": Workload(4, 1, 128),
    "serve16": Workload(16, 1, 128),
    "serve16-lora": Workload(16, 1, 128, adapters=8),
    "serve16-top-p": Workload(16, 1, 128, temperature=0.8),
    "prefill": Workload(1, 512, 512),
}
RANK = 8


class ProfiledKernels(CpuKernels):
    """Keeps each operation of the latest recording as a tape of its own."""

    def __init__(self, threads: int | None, fast: bool) -> None:
        super().__init__(threads, fast)
        self.operations: list[tuple[str, Any]] = []

    def run(self, operation: Any, tasks: int, job: tuple[Any, ...]) -> None:
        super().run(operation, tasks, job)
        if self._recording and tasks:
            self.operations.append((operation.__name__.strip("_"), _join(self._recording[-1:])))

    def profile(self, rounds: int = 5) -> Counter[str]:
        """Seconds by operation, less the cost of a call. Each one's time is its best, in the step's order."""
        clock = time.thread_time_ns if self.threads == 1 else time.perf_counter_ns
        times = np.zeros((rounds, len(self.operations) + 1))
        for row in times:
            for n, (_, tape) in enumerate([*self.operations, ("", _join([]))]):
                start = clock()
                self._players.play(tape)
                row[n] = clock() - start
        (*best, call), totals = times.min(0), Counter[str]()
        for (name, _), nanoseconds in zip(self.operations, best, strict=True):
            totals[name] += max(nanoseconds - call, 0) / 1e9
        return totals


def make_batch(load: Workload) -> Batch:
    pages = -(-load.context // PAGE_SIZE)
    streams = torch.arange(load.streams).repeat_interleave(load.rows)
    slots = torch.arange(load.context - load.rows, load.context).repeat(load.streams)
    pass_starts = (torch.arange(len(slots) + 1) * load.rows).clamp(max=len(slots))
    tokens, zeros, starts = torch.randint(1000, slots.shape), torch.zeros_like(slots), streams * pages
    columns = tokens, slots, slots, starts * PAGE_SIZE + slots, starts, zeros, zeros, pass_starts
    return Batch(*(each.int() for each in columns), torch.arange(load.streams * pages).int())


def make_adapters(model: Model, load: Workload) -> Adapters:
    sizes = torch.tensor(
        [RANK * (site.inputs + site.outputs) for site in model.sites.values()] * load.adapters
    )
    entries = torch.stack([sizes.cumsum(0) - sizes, torch.full_like(sizes, RANK)], 1).view(
        load.adapters, -1, 2
    )
    table = torch.cat([torch.zeros_like(entries[:1]), entries]).int()
    memory = (torch.randn(int(sizes.sum())) / 100).half()
    return Adapters(torch.arange(load.streams).int() % load.adapters + 1, table, memory)


def make_step(model: Model, kernels: CpuKernels, load: Workload) -> Callable[[], None]:
    batch = make_batch(load)
    if load.adapters:
        batch = replace(batch, adapters=make_adapters(model, load))
    context = context_for(model, batch, len(batch.lists))
    for cache in context.caches.values():
        cache.keys_and_values.fill_(0.1)
    records = np.zeros((load.streams, 1), SAMPLE_SETTINGS)
    records["token_count"], records["temperature"], records["top_p"] = (
        model.embedding.vocab_size,
        load.temperature,
        0.95,
    )
    settings = torch.from_numpy(records.view(np.int32))
    results = torch.zeros(load.streams, SAMPLE_RESULT.itemsize // 4, dtype=torch.int32)

    def work() -> None:
        last_rows = model.forward(model.embedding(batch.tokens), context)[load.rows - 1 :: load.rows]
        kernels.sample(model.embedding.logits(last_rows), settings, batch.lists, results)

    return lambda: kernels.replay(len(batch.tokens), work, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["none", "q8_0", "q4_0"], default="none")
    parser.add_argument("--fast-products", action="store_true")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=2, help="for each workload")
    parser.add_argument("--profile", action="store_true", help="also play each step an operation at a time")
    flags = parser.parse_args()
    kernels = ProfiledKernels(flags.threads, flags.fast_products)
    model = load_model(ExecutorSettings(model=flags.model, quantize=flags.quantize), kernels)
    print(f"--quantize {flags.quantize}, {kernels.threads} threads")
    print(f"{'':14}{'best ms':>10}{'median ms':>10}{'tokens/s':>10}")
    for name in flags.workloads:
        load = WORKLOADS[name]
        times: list[float] = []
        step = make_step(model, kernels, load)
        kernels.operations.clear()
        step()
        while sum(times) < flags.seconds:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        median = statistics.median(times)
        print(
            f"{name:14}{min(times) * 1e3:10.2f}{median * 1e3:10.2f}{load.streams * load.rows / median:10.0f}"
        )
        if flags.profile:
            print(
                "    ms:",
                ", ".join(f"{name} {seconds * 1e3:.2f}" for name, seconds in kernels.profile().most_common()),
            )


if __name__ == "__main__":
    main()

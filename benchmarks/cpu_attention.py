"""Times one layer's attention on one thread of the CPU kernels, by the thread's own clock.

python -m benchmarks.cpu_attention
"""

import argparse
import time

import torch

from tokenloom_kernels.cpu import CpuKernels
from tokenloom_kernels.interface import Heads
from tokenloom_kernels.synthetic import make_batch, scattered_passes

SHAPES = {
    "9/3 heads of 64": Heads(9, 3, 64, 0.125),
    "32/8 heads of 128": Heads(32, 8, 128, 0.088),
    "8/1 heads of 512": Heads(8, 1, 512, 0.044),
    "16 latent heads": Heads(16, 1, 576, 0.042, latent=512),
}
# The slots that are cached, and the rows, of each pass.
WORKLOADS = {
    "prefill 512": [(0, 512)],
    "64 after 4000": [(4000, 64)],
    "decode at 4000": [(4000, 1)],
    "16 at 128": [(128, 1)] * 16,
}


def gigaflops(kernels: CpuKernels, heads: Heads, lengths: list[tuple[int, int]], rounds: int) -> float:
    passes, pages = scattered_passes(lengths)
    batch, cache = make_batch(passes, kernels.device), kernels.new_cache(1, pages, heads)[0].normal_()
    queries, times = torch.randn(len(batch.slots), heads.query_columns), []

    def work() -> None:
        kernels.attend(queries, cache, batch, heads)

    for _ in range(rounds + 1):
        start = time.thread_time()
        kernels.replay(len(queries), work, work)
        times.append(time.thread_time() - start)
    scores = int((batch.slots + 1).sum()) * heads.queries
    return 2 * scores * (heads.size + heads.value_size) / min(times) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds, kernels = parser.parse_args().rounds, CpuKernels(1)
    print(f"{'GFLOP/s':20}" + "".join(f"{name:>16}" for name in WORKLOADS))
    for name, heads in SHAPES.items():
        figures = (gigaflops(kernels, heads, lengths, rounds) for lengths in WORKLOADS.values())
        print(f"{name:20}" + "".join(f"{figure:16.1f}" for figure in figures))


if __name__ == "__main__":
    main()

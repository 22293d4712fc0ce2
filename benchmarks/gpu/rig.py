"""What the benchmarks run on: a GPU at full size, or the host build at toy sizes."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support.host_cuda import host_kernels
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.tuner import Tuner

SHAPES = Path(__file__).with_name("shapes")
# An H100's nominal figure, which the targets are shares of.
BYTES_PER_SECOND = 3.35e12


@dataclass(frozen=True)
class Rig:
    rehearsal: bool

    @property
    def device(self):
        return torch.device("cpu" if self.rehearsal else "cuda")

    def size(self, real, toy):
        return toy if self.rehearsal else real

    def shape(self, name):
        return SHAPES / self.size(name, "toy")

    def kernels(self, reproducible=False, fp8_cache=False):
        if not self.rehearsal:
            return CudaKernels(torch.bfloat16, reproducible, fp8_cache=fp8_cache)
        kernels = host_kernels(torch.bfloat16, reproducible, fp8_cache)
        kernels.prefill_tile, kernels.tuner = 16, Tuner(reproducible, lambda work: self.seconds(work, 1))
        return kernels

    def random(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=self.device)

    def finish(self):
        if not self.rehearsal:
            torch.cuda.synchronize()

    def seconds(self, work, calls):
        """For one call: the median of three runs of `calls` calls, after one call to warm up."""
        work()
        runs = []
        for _ in range(3):
            self.finish()
            start = time.perf_counter()
            for _ in range(self.size(calls, 1)):
                work()
            self.finish()
            runs.append((time.perf_counter() - start) / self.size(calls, 1))
        return sorted(runs)[1]

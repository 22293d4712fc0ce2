"""What this machine can do at best, from two loops that do nothing else."""

import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np

from tokenloom_kernels.cpu.emit import Variable, loop
from tokenloom_kernels.cpu.native import emitted
from tokenloom_kernels.cpu.threads import usable_cores
from tokenloom_kernels.cpu.unit import HOST, LANES
from tokenloom_kernels.cpu.vectors import fma, reduce, splat

# As many independent sums as the registers hold.
CHAINS = HOST.float_tiling.sums
TURNS = 20_000_000
STREAMS = 8


class Machine(NamedTuple):
    bytes_per_second: float
    flops: float


@emitted(numba.float32)
def _chains(factor, turns):
    sums = [Variable(splat(float(n))) for n in range(CHAINS)]
    for _ in loop(0, turns):
        for total in sums:
            total.set(fma(splat(factor), factor, total))
    return reduce(sum(sums[1:], sums[0]))


@numba.njit(nogil=True)
def _multiply(factor):
    return _chains(factor, TURNS)


@numba.njit(nogil=True)
def _read(streams):
    total = 0
    for n in range(streams.shape[1]):
        for stream in range(STREAMS):
            total += streams[stream, n]
    return total


def measure():
    cores = usable_cores()
    # Far larger than any cache.
    blocks = np.ones((cores, STREAMS, (1 << 24) // cores + 72), np.int64)
    machine = Machine(
        blocks.nbytes / _best_seconds(_read, blocks),
        2 * LANES * CHAINS * TURNS * cores / _best_seconds(_multiply, [np.float32(0.5)] * cores),
    )
    print(
        f"{_name()}, {cores} cores with {HOST.bits}-bit vectors: "
        f"{machine.bytes_per_second / 1e9:.1f} GB/s, and {machine.flops / 1e9:.0f} GFLOP/s in fp32\n"
    )
    return machine


def _best_seconds(work, one_for_each_core):
    times = []
    with ThreadPoolExecutor(len(one_for_each_core)) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(work, one_for_each_core))
            times.append(time.perf_counter() - start)
    return min(times)


def _name():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()

"""What this machine can do at best."""

import platform
import re
import time
from pathlib import Path
from typing import NamedTuple

import torch

from tokenloom_kernels.cpu.threads import usable_cores


class Machine(NamedTuple):
    bytes_per_second: float
    flops: float


def measure():
    torch.set_num_threads(usable_cores())
    # Far larger than any cache.
    block, matrix = torch.ones(1 << 28), torch.ones(2048, 2048)
    read = min(_best_seconds(block.sum), _best_seconds(lambda: block.view(-1, 2048) @ matrix[0]))
    machine = Machine(block.nbytes / read, 2 * 2048**3 / _best_seconds(lambda: matrix @ matrix))
    print(
        f"{_name()}, {usable_cores()} cores, {torch.backends.cpu.get_cpu_capability()}: torch reads "
        f"{machine.bytes_per_second / 1e9:.1f} GB/s "
        f"and multiplies at {machine.flops / 1e9:.0f} GFLOP/s in fp32\n"
    )
    return machine


def _best_seconds(work):
    times = []
    for _ in range(10):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _name():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()

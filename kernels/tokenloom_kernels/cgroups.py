"""The limits that Linux's control groups put on this process, in either version. Infinite if none."""

import math
from collections.abc import Iterator
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> float:
    """In cores."""
    found = _numbers(root, "", "cpu.max"), _numbers(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((quota / period for each in found for quota, period in each if quota > 0), default=math.inf)


def memory_limit(root: Path = Path("/")) -> float:
    """In bytes."""
    found = _numbers(root, "", "memory.max"), _numbers(root, "memory", "memory.limit_in_bytes")
    return min((limit for each in found for (limit,) in each), default=math.inf)


def _numbers(root: Path, controller: str, *names: str) -> Iterator[list[int]]:
    """From our own group and each above it, since a limit at any level holds. Version 2 has no controller."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            try:
                yield [int(word) for name in names for word in (folder / name).read_text().split()]
            except (OSError, ValueError):
                # It says "max", or lies outside of what a container sees.
                continue

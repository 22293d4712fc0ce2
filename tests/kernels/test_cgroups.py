import math
import os

import pytest

from tokenloom_kernels.cgroups import cpu_quota, memory_limit
from tokenloom_kernels.cpu import threads

V1, V2 = "4:memory:/a/b\n3:cpu,cpuacct:/a/b\n2:cpuset:/c\n", "0::/a/b\n"


def machine(root, membership, files):
    paths = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in paths.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n".replace("\n\n", "\n"))
    return root


def v1_quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        (V2, {"a/b/cpu.max": "200000 100000", "a/other/cpu.max": "1000 100000"}, 2),
        (V2, {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000", "cpu.max": "500000 100000"}, 3),
        (V1, v1_quota("cpu", 200000), 2),
        (V1, v1_quota("cpu", -1), 8),
        (V1, v1_quota("cpu", -1) | v1_quota("cpu/a/b", 400000) | v1_quota("cpu/c", 1000), 4),
    ],
)
def test_the_thread_count_follows_the_least_quota_above_us(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: cpu_quota(machine(tmp_path, membership, files)))
    assert threads.usable_cores() == cores


def test_the_memory_limit_is_the_least_above_us(tmp_path):
    assert memory_limit(tmp_path) == math.inf
    assert memory_limit(machine(tmp_path / "2", V2, {"a/b/memory.max": "max", "a/memory.max": 700})) == 700
    files = {"memory/memory.limit_in_bytes": 2**63, "memory/a/b/memory.limit_in_bytes": 900}
    assert memory_limit(machine(tmp_path / "1", V1, files)) == 900

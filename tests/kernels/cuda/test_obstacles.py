"""Machines that can't run the CUDA kernels, as their libraries would describe them."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.assembly import choose_kernels
from tokenloom_kernels.cuda import obstacles

SOUND = {
    "torch": "13.0",
    "driver": 13020,
    "gpu": (9, 0),
    "cupy": "14.2.0",
    "nvrtc": True,
    "headers": "/include",
}
# CuPy wraps the cause in a banner of many lines.
BROKEN_CUPY = 'raise ImportError("====\\nadvice\\n====") from ImportError("libcudart.so.13: no such file")'


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def describe(**changes):
        has = SimpleNamespace(**SOUND | changes)

        def library(name):
            if has.driver is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=lambda at: setattr(at._obj, "value", has.driver))

        def available():
            if not has.gpu:
                warnings.warn("CUDA initialization:\nunknown error", stacklevel=1)
            return bool(has.gpu)

        def nvrtc_version():
            if not has.nvrtc:
                raise RuntimeError("Failure finding libnvrtc.so.13:\nlooked in ...")

        monkeypatch.setattr(torch.version, "cuda", has.torch)
        monkeypatch.setattr(obstacles.ctypes, "CDLL", library)
        monkeypatch.setattr(torch.cuda, "is_available", available)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: has.gpu)
        cuda = SimpleNamespace(nvrtc=SimpleNamespace(getVersion=nvrtc_version))
        monkeypatch.setitem(
            sys.modules, "cupy", has.cupy and SimpleNamespace(__version__=has.cupy, cuda=cuda)
        )
        finder = SimpleNamespace(find_nvidia_header_directory=lambda _: has.headers)
        monkeypatch.setitem(sys.modules, "cuda.pathfinder", finder)
        if has.cupy == "broken":
            del sys.modules["cupy"]
            (tmp_path / "cupy.py").write_text(BROKEN_CUPY)
            monkeypatch.syspath_prepend(tmp_path)

    return describe


@pytest.mark.parametrize(
    ("lack", "advice", "torch_runs"),
    [
        ({"torch": None}, "no CUDA support: install one that has", False),
        ({"driver": None}, "no NVIDIA driver: install version 580", False),
        ({"driver": 12080, "gpu": None}, "supports CUDA 12.8, and 13 is needed: update it", False),
        ({"driver": 12080, "torch": "12.6"}, "supports CUDA 12.8, and 13 is needed: update it", True),
        ({"gpu": None}, r"no GPU \(unknown error\): check nvidia-smi", False),
        ({"gpu": (7, 5)}, "compute capability 7.5, .* use --kernels reference", True),
        ({"cupy": None}, "CuPy can't be imported .* install the `cuda` extra", True),
        ({"cupy": "broken"}, r"\(libcudart.so.13: no such file\): install the `cuda` extra", True),
        ({"cupy": "13.6.0"}, "version 13.6.0, and 14 is needed: install", True),
        ({"nvrtc": False}, "no NVRTC: install", True),
        ({"headers": None}, "no CUDA headers: install", True),
    ],
)
def test_the_start_says_in_one_line_what_to_change(machine, recwarn, lack, advice, torch_runs):
    machine(**lack)
    with pytest.raises(StartupError, match=f"^--device cuda can't be used: .*{advice}") as refusal:
        choose_kernels(ExecutorSettings(model="any", device="cuda"))
    assert "\n" not in str(refusal.value) and not recwarn
    assert (obstacles.obstacle(own_kernels=False) is None) == torch_runs


def test_a_sound_machine_has_no_obstacle(machine):
    machine()
    assert obstacles.obstacle() is None


@pytest.mark.parametrize(
    ("listed", "installs"), [("GPU 0: NVIDIA H100", True), ("No devices were found", False)]
)
def test_make_run_installs_cupy_where_there_is_a_gpu(tmp_path, pytestconfig, listed, installs):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listed}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--dry-run", "--always-make", "run"]
    planned = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=env, text=True)
    assert ("--group cuda" in planned) == installs

"""NVIDIA's run-time compiler, which needs no GPU or driver."""

import ctypes
import functools
import hashlib
import importlib.metadata
import json
import subprocess
import sys

from tests.support.host_cuda import BUILD
from tokenloom_kernels.cuda.program import COMPILER_OPTIONS

_PACKAGE = "nvidia-cuda-nvrtc"

# The oldest that the `cuda` extra admits. It is the one that torch's CUDA 13.0 builds bring.
OLDEST = "13.0"


def folder_of(release):
    """Installs a release apart, since an environment holds only one."""
    folder = BUILD / f"nvrtc-{release}"
    if not any(folder.glob("*.dist-info")):
        command = ["-m", "pip", "install", "--upgrade", "--target", folder, f"{_PACKAGE}=={release}.*"]
        subprocess.run([sys.executable, *command], check=True)
    return folder


@functools.cache
def _package(release):
    path = [str(folder_of(release))] if release else sys.path
    return next(iter(importlib.metadata.distributions(name=_PACKAGE, path=path)))


@functools.cache
def _library(release=None):
    files = {file.name: file.locate() for file in _package(release).files}
    # The compiler opens its built-ins by name, and finds them only if they are loaded already.
    ctypes.CDLL(next(path for name, path in files.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(next(path for name, path in files.items() if name.startswith("libnvrtc.so")))


def _fetch(program, what, release=None):
    size = ctypes.c_size_t()
    getattr(_library(release), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(release), f"nvrtcGet{what}")(program, buffer)
    return buffer


def compile_for(architecture, text, release=None):
    """The log, with the assembler's report, and the PTX."""
    return json.loads(_compiled(architecture, text, release).read_text())


def cubin_file(architecture, text):
    return _compiled(architecture, text, None).with_suffix(".cubin")


def _compiled(architecture, text, release):
    """The options are those that CuPy ends up with."""
    added = ["-ftz=true", f"-arch={architecture}", "--device-as-default-execution-space"]
    options = [*COMPILER_OPTIONS, *added, "--ptxas-options=-v"]
    content = repr((text, options, _package(release).version))
    saved = BUILD / f"{hashlib.sha256(content.encode()).hexdigest()[:24]}.json"
    if not (saved.exists() and saved.with_suffix(".cubin").exists()):
        program = ctypes.c_void_p()
        _library(release).nvrtcCreateProgram(
            ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None
        )
        encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        failed = _library(release).nvrtcCompileProgram(program, len(options), encoded)
        log, ptx, cubin = (_fetch(program, what, release) for what in ("ProgramLog", "PTX", "CUBIN"))
        _library(release).nvrtcDestroyProgram(ctypes.byref(program))
        assert not failed, log.value.decode()
        BUILD.mkdir(parents=True, exist_ok=True)
        saved.with_suffix(".cubin").write_bytes(cubin.raw)
        saved.write_text(json.dumps([log.value.decode(), ptx.value.decode()]))
    return saved

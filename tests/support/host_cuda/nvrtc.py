"""NVIDIA's run-time compiler, which needs no GPU or driver."""

import ctypes
import functools
import hashlib
import importlib.metadata
import json

from tests.support.host_cuda import BUILD
from tokenloom_kernels.cuda.program import COMPILER_OPTIONS

_PACKAGE = "nvidia-cuda-nvrtc"


@functools.cache
def _library():
    files = {file.name: file.locate() for file in importlib.metadata.files(_PACKAGE)}
    # The compiler opens its built-ins by name, and finds them only if they are loaded already.
    ctypes.CDLL(next(path for name, path in files.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(next(path for name, path in files.items() if name.startswith("libnvrtc.so")))


def _fetch(program, what):
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.value.decode()


def compile_for(architecture, text):
    """The log, with the assembler's report, and the PTX. The options are those that CuPy ends up with."""
    added = ["-ftz=true", f"-arch={architecture}", "--device-as-default-execution-space"]
    options = [*COMPILER_OPTIONS, *added, "--ptxas-options=-v"]
    content = repr((text, options, importlib.metadata.version(_PACKAGE)))
    saved = BUILD / f"{hashlib.sha256(content.encode()).hexdigest()[:24]}.json"
    if not saved.exists():
        program = ctypes.c_void_p()
        _library().nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
        encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        failed = _library().nvrtcCompileProgram(program, len(options), encoded)
        log, ptx = _fetch(program, "ProgramLog"), _fetch(program, "PTX")
        _library().nvrtcDestroyProgram(ctypes.byref(program))
        assert not failed, log
        BUILD.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps([log, ptx]))
    return json.loads(saved.read_text())

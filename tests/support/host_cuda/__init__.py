"""A stand-in for the GPU: the same `.cu` files, compiled by g++ and run on CPU tensors."""

import ctypes
import functools
import hashlib
import os
import struct
import subprocess
import threading
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.program import read_source

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build" / "host_cuda"
# Fortified longjmp refuses to change stacks.
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-ffp-contract=off"]
# A GPU faults on a misaligned access, and the host wouldn't.
KERNEL_FLAGS = ["-O1", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
_ONE_LAUNCH = threading.Lock()

# torch has this form of the product only on CUDA.
_ATEN = torch.library.Library("aten", "IMPL")
_ATEN.impl("mm.dtype", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype), "CPU")


def _cudnn_attention(
    query, key, value, bias, with_totals, dropout=0.0, is_causal=False, debug=False, *, scale
):
    """torch's CPU attention, with the arguments and results of its call to cuDNN."""
    assert bias is None and with_totals and not (is_causal and query.shape[2] != key.shape[2])
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, log_totals = attend(query, key, value, dropout, is_causal, scale=scale)
    return output, log_totals[..., None], None, None, query.shape[2], key.shape[2], None, None, None


_ATEN.impl("_scaled_dot_product_cudnn_attention", _cudnn_attention, "CPU")


class KernelFault(Exception):
    """A kernel broke a rule of the programming model."""


def _build(text, flags, mode=ctypes.DEFAULT_MODE):
    content = repr((text, FLAGS, flags, (HERE / "runtime.h").read_text()))
    library = BUILD / f"{hashlib.sha256(content.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *FLAGS, *flags, "-I", HERE, "-x", "c++", "-", "-o", draft]
        compiled = subprocess.run(command, input=text, text=True, capture_output=True)
        assert compiled.returncode == 0, compiled.stderr
        draft.rename(library)
    return ctypes.CDLL(library, mode)


@functools.cache
def _host_launch():
    launch = _build((HERE / "runtime.cpp").read_text(), ["-O3"], ctypes.RTLD_GLOBAL).host_launch
    launch.restype = ctypes.c_char_p
    launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 3, ctypes.c_ulong, ctypes.c_bool]
    return launch


class _Capture(TorchDispatchMode):
    """Records as a CUDA graph does: addresses and scalars are fixed, and reading a value is an error."""

    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing here is compiled, and the guard against it takes seconds to import."""
        return False

    def __init__(self):
        super().__init__()
        self.steps = []
        # Of each step's kernel or operation.
        self.names = []
        self.memory = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags), (
            f"{operation} reads the device's data during a capture"
        )
        run = functools.partial(operation, *args, **(kwargs or {}))
        if operation._schema.is_mutable:
            self.add(operation.overloadpacket.__name__, run)
            return args[0]
        result = run()
        self.memory.append(result)
        if not operation.is_view and operation is not torch.ops.aten.empty.memory_format:
            self.add(operation.overloadpacket.__name__, lambda: result.copy_(run()))
        return result

    def add(self, name, step):
        self.names.append(name)
        self.steps.append(step)

    def replay(self):
        for step in self.steps:
            step()


class HostGpu:
    """`edits` replaces the text of source files. `backwards` reverses blocks, warps and lanes."""

    device = torch.device("cpu")

    def __init__(self, processors=4, backwards=False, edits=None, capability=(9, 0)):
        self.processors, self.capability = processors, capability
        self.backwards = backwards
        self.launched = []
        self._edits = {"hardware.cuh": (HERE / "hardware.cuh").read_text(), **(edits or {})}
        self._capture = None

    def read(self, file):
        return self._edits.get(file) or read_source(file)

    def compile(self, program, text):
        host_launch = _host_launch()
        text += f'\nextern "C" void entry(const Argument* all) {{ call_kernel({program.name}, all); }}'
        entry = _build(text, KERNEL_FLAGS).entry

        def run(grid, packed):
            shape = (*(*grid, 1)[:2], program.threads, program.shared_bytes)
            with _ONE_LAUNCH:
                if failure := host_launch(entry, packed, *shape, self.backwards):
                    raise KernelFault(f"{program.name}: {failure.decode()}")

        def launch(grid, arguments):
            assert len(grid) <= 2
            self.launched.append(program)
            packed = b"".join(struct.pack("8sQ", value.tobytes(), value.nbytes) for value in arguments)
            if self._capture:
                self._capture.add(program.name, functools.partial(run, grid, packed))
            else:
                run(grid, packed)

        return launch

    def run_and_record(self, work):
        work()
        capture = self._capture = _Capture()
        try:
            with capture:
                work()
        finally:
            self._capture = None
        return capture.replay


def host_kernels(dtype=torch.bfloat16, reproducible=False, fp8_cache=False, fast_products=False, **settings):
    return CudaKernels(dtype, reproducible, HostGpu(**settings), fp8_cache, fast_products)

"""Why a machine can't run on CUDA, in one line that says what to install or change."""

import ctypes
import importlib
import warnings

import torch

# Of the CuPy, NVRTC and headers in the `cuda` extra, and the first driver for that CUDA.
_CUDA, _DRIVER, _CUPY = 13, 580, 14
_INSTALL = 'install the `cuda` extra, as in pip install ".[cuda]"'


def obstacle(own_kernels: bool = True) -> str | None:
    """Why this machine can't run the CUDA kernels or, without `own_kernels`, even torch's."""
    if not torch.version.cuda:
        return "this build of torch has no CUDA support: install one that has"
    if (supported := driver_cuda()) is None:
        return f"there is no NVIDIA driver: install version {_DRIVER} or later"
    needed = max(int(torch.version.cuda.split(".")[0]), _CUDA if own_kernels else 0)
    if supported[0] < needed:
        return (
            f"the NVIDIA driver supports CUDA {supported[0]}.{supported[1]}, and {needed} is needed: "
            f"update it (CUDA {_CUDA} came with version {_DRIVER})"
        )
    with warnings.catch_warnings(record=True) as complaints:
        if not torch.cuda.is_available():
            cause = f" ({_last_line(complaints[0].message)})" if complaints else ""
            return f"torch finds no GPU{cause}: check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if not own_kernels:
        return None
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        return (
            f"the GPU has compute capability {capability[0]}.{capability[1]}, and the kernels need 8.0: "
            "use --kernels reference"
        )
    return _cupy_obstacle()


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. None if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _cupy_obstacle() -> str | None:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        return f"CuPy can't be imported ({_last_line(error.__cause__ or error)}): {_INSTALL}"
    if int(cupy.__version__.split(".")[0]) < _CUPY:
        return f"CuPy is version {cupy.__version__}, and {_CUPY} is needed: {_INSTALL}"
    # CuPy looks for these two only when it first compiles.
    try:
        cupy.cuda.nvrtc.getVersion()
    except RuntimeError:
        return f"CuPy finds no NVRTC: {_INSTALL}"
    if not importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart"):
        return f"CuPy finds no CUDA headers: {_INSTALL}"
    return None


def _last_line(message: object) -> str:
    return str(message).strip().rpartition("\n")[2]

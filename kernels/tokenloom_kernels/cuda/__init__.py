"""The kernels for NVIDIA GPUs of compute capability 8.0 and later. CuPy is imported only with a GPU."""

from .kernels import CudaKernels

__all__ = ["CudaKernels"]

"""The kernels for a CPU, compiled by Numba for the host's own vector unit. docs/cpu.md is the guide."""

from .kernels import CpuKernels

__all__ = ["CpuKernels"]

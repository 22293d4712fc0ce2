"""The kernels for a CPU, compiled by Numba for the host's own vector unit. docs/cpu.md is the guide."""

from tokenloom_kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]

"""Checks arguments against a kernel's signature, which CuPy doesn't do, and launches it."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from .gpu import Gpu, Grid, Launch
from .program import Parameter, Program

Argument = Tensor | float | None

_SCALARS: dict[str, Callable[[float], np.generic]] = {"int": np.int32, "i64": np.int64, "float": np.float32}


class Launcher:
    """A pointer takes a tensor or None. If `i64 NAME_stride` follows it, the tensor's rows may be strided,
    and the launcher fills that in, in units of the pointer's type. A const tensor that is laid out wrongly
    is copied.
    """

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.gpu = gpu
        self.dtype = dtype
        # For each C type: the dtype that it is made of, and the alignment in bytes that it needs.
        self._pointees = {
            "Half": (dtype, 2),
            "Vector": (dtype, 16),
            "float": (torch.float32, 4),
            "Floats": (torch.float32, 16),
            "Softmax": (torch.float32, 8),
            "int": (torch.int32, 4),
            "Task": (torch.int32, 16),
            "Settings": (torch.int32, 4),
            "Result": (torch.int32, 4),
            "Chunk": (torch.int32, 16),
            "Bytes": (torch.uint8, 16),
            "u8": (torch.uint8, 1),
        }
        self._compiled: dict[Program, tuple[Launch, list[tuple[Parameter, bool]]]] = {}

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.gpu.device)

    def __call__(self, program: Program, grid: Grid, *arguments: Argument) -> None:
        launch, parameters = self._compiled.get(program) or self._compile(program)
        if len(arguments) != len(parameters):
            raise TypeError(f"{program.name} takes {len(parameters)} arguments, not {len(arguments)}")
        if 0 in grid:
            return
        values: list[np.generic] = []
        # A copy's memory mustn't be handed to the next copy before the launch.
        held = []
        for (parameter, strided), argument in zip(parameters, arguments, strict=True):
            if not parameter.pointer:
                if not isinstance(argument, (int, float) if parameter.type == "float" else int):
                    raise TypeError(f"{program.name}: {parameter.name} must be a Python {parameter.type}")
                values.append(_SCALARS[parameter.type](argument))
                continue
            address = stride = 0
            if argument is not None:
                tensor, stride = self._laid_out(program, parameter, strided, argument)
                held.append(tensor)
                address = tensor.data_ptr()
            values.append(np.uint64(address))
            if strided:
                values.append(np.int64(stride))
        launch(grid, values)

    def _compile(self, program: Program) -> tuple[Launch, list[tuple[Parameter, bool]]]:
        declared = program.parameters(self.gpu.read)
        parameters = [
            (parameter, following is not None and following.name == f"{parameter.name}_stride")
            for parameter, following in zip_longest(declared, declared[1:])
            if not parameter.name.endswith("_stride")
        ]
        text = program.text(self.dtype == torch.bfloat16, self.gpu.read)
        self._compiled[program] = self.gpu.compile(program, text), parameters
        return self._compiled[program]

    def _laid_out(
        self, program: Program, parameter: Parameter, strided: bool, tensor: Argument
    ) -> tuple[Tensor, int]:
        dtype, alignment = self._pointees[parameter.type]
        if not isinstance(tensor, Tensor) or tensor.dtype != dtype or tensor.device != self.gpu.device:
            raise TypeError(f"{program.name}: {parameter.name} must be a {dtype} tensor on {self.gpu.device}")
        if strided:
            _, width = tensor.shape
            row_stride, column_stride = tensor.stride()
            row_bytes = row_stride * dtype.itemsize
            if width * dtype.itemsize % alignment:
                raise ValueError(
                    f"{program.name}: the width of {parameter.name} must be a multiple of "
                    f"{alignment // dtype.itemsize}, not {width}"
                )
            fits = column_stride == 1 or width == 1
        else:
            row_bytes, fits = 0, tensor.is_contiguous()
        if fits and (tensor.data_ptr() | row_bytes) % alignment == 0:
            return tensor, row_bytes // alignment
        if not parameter.const:
            raise ValueError(
                f"{program.name}: {parameter.name} must be dense and aligned to {alignment} bytes, "
                f"and has strides {tensor.stride()} at offset {tensor.storage_offset()}"
            )
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return copy, copy.shape[-1] * dtype.itemsize // alignment


def spanned(runs: Tensor, unit: int = 1) -> tuple[Tensor, int]:
    """For [rows, runs, columns]: rows that reach from the first run to the last, and the runs' spacing."""
    rows, count, columns = runs.shape
    if runs.stride(2) != 1:
        runs = runs.contiguous()
    spacing = runs.stride(1) if count > 1 else 0
    if spacing % unit:
        raise ValueError(f"heads must lie a multiple of {unit} elements apart, not {spacing}")
    return runs.as_strided((rows, (count - 1) * spacing + columns), (runs.stride(0), 1)), spacing // unit

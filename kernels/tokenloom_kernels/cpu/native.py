"""Joins Python, Numba and emitted code.

An operation is a C function of (args, task, thread). The args are a job: a NamedTuple that Python fills
with tensors and numbers, and that `read` gives back to the compiled code as pointers and numbers.
"""

import operator
import struct
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args

import torch
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable
from torch import Tensor

from .emit import I64, Value, emitting
from .unit import HOST


class Rows(NamedTuple):
    data: Any
    stride: int


# Each is a tensor in Python and a pointer in compiled code, where None is the null pointer.
Floats = Annotated[Any, torch.float32, types.CPointer(types.float32)]
Halves = Annotated[Any, torch.float16, types.CPointer(types.int16)]
Ints = Annotated[Any, torch.int32, types.CPointer(types.int32)]
Bytes = Annotated[Any, torch.uint8, types.CPointer(types.int8)]
Longs = Annotated[Any, torch.int64, types.CPointer(types.int64)]
# A tensor of activations in Python, and `Rows` in compiled code.
Matrix = Annotated[Any, torch.float32, types.NamedTuple([types.CPointer(types.float32), types.int64], Rows)]

# A parameter of an emitted function that is a Python int: the caller gives a number known at compile time.
Constant = Annotated[int, "known at compile time"]

Function = TypeVar("Function", bound=Callable[..., Any])
Operation = Callable[[Any, int, int], None]

OPERATIONS: list[Operation] = []
SIGNATURE = types.void(types.CPointer(types.int64), types.int64, types.int64)
# Without reference counts or checks for division by zero, a function can neither allocate nor raise.
OPTIONS = {"error_model": "numpy", "_nrt": False}


def operation(function: Operation) -> Operation:
    OPERATIONS.append(function)
    return function


def variant(function: Operation, name: object) -> Operation:
    """Names one of the operations that a function makes. It is compiled when it is first run."""
    function.__name__ = function.__qualname__ = f"{function.__name__}_{name}"
    return function


def compiled(function: Function) -> Function:
    """For the functions that operations call. Operations are cached apart, and then linked by name."""
    if "<locals>" in function.__qualname__:
        raise TypeError(f"{function.__qualname__} needs a name of its own: define it in a module")
    return cast(Function, njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function))


def emitted(returns: Any = types.void) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lets compiled code call a function of `Value`s. Integers arrive with 64 bits, and floats with 32."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def wrap(value: Any, kind: Any) -> Any:
                if isinstance(kind, types.BaseNamedTuple):
                    return kind.instance_class(*map(wrap, cgutils.unpack_tuple(builder, value), kind))
                if isinstance(kind, types.IntegerLiteral) and Constant in function.__annotations__.values():
                    return kind.literal_value
                if isinstance(kind, types.Number):
                    usual = types.float32 if isinstance(kind, types.Float) else types.int64
                    value = context.cast(builder, value, kind, usual)
                return Value(value)

            with emitting(builder, HOST):
                result = function(*map(wrap, arguments, signature.args))
                return context.get_dummy_value() if returns == types.void else result.ir

        type_callable(function)(lambda _: _typer(function, returns))
        lower_builtin(function, types.VarArg(types.Any))(generate)
        return function

    return decorate


def _typer(function: Callable[..., Any], returns: Any) -> Callable[..., Any]:
    def typer(*kinds: Any) -> Any:
        # Refused without literal types, Numba asks again with them.
        waits = Constant in function.__annotations__.values()
        return None if waits and not any(isinstance(kind, types.Literal) for kind in kinds) else returns

    # Numba matches a call's arguments against the signature of what a function wraps.
    typer.__wrapped__ = function  # type: ignore[attr-defined]
    return typer


@type_callable(operator.add)  # type: ignore[untyped-decorator]
def _type_pointer_sum(_: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)  # type: ignore[untyped-decorator]
def _pointer_sum(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [arguments[1]])


@emitted(types.CPointer(types.float32))
def row_of(matrix: Rows, row: Value) -> Any:
    return matrix.data + row * matrix.stride


@emitted(types.boolean)
def present(pointer: Value) -> Any:
    return pointer.cast("ptrtoint", I64) > 0


@compiled
def share(count: int, parts: int, part: int) -> tuple[int, int]:
    """The start and end of one of `parts` nearly equal runs."""
    return count * part // parts, count * (part + 1) // parts


@intrinsic  # type: ignore[untyped-decorator]
def read(_typing: Any, job: Any, args: Any) -> Any:
    """read(JobClass, args), in compiled code."""
    numbers = {int: types.int64, float: types.float32}
    kinds = [numbers.get(kind) or get_args(kind)[2] for kind in job.instance_class.__annotations__.values()]
    result = types.BaseTuple.from_types(kinds, job.instance_class)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(builder.bitcast(arguments[1], context.get_value_type(result).as_pointer()))

    return result(job, args), generate


def encode(job: tuple[Any, ...]) -> bytes:
    """The job as a C struct, padded to whole words."""
    layout, dtypes = _layout(type(job))
    fields: list[float] = []
    for value, (dtype, strided) in zip(job, dtypes, strict=True):
        if dtype is None:
            fields.append(value)
        else:
            fields.append(0 if value is None else _address(value, dtype, strided))
            if strided:
                fields.append(0 if value is None else value.stride(0))
    return layout.pack(*fields)


@cache
def _layout(job: Any) -> tuple[struct.Struct, list[tuple[torch.dtype | None, bool]]]:
    kinds = job.__annotations__.values()
    codes = "".join({float: "f", Matrix: "qq"}.get(kind, "q") for kind in kinds)
    dtypes = [(None if kind in (int, float) else get_args(kind)[1], kind == Matrix) for kind in kinds]
    return struct.Struct(codes + "0q"), dtypes


def _address(tensor: Tensor, dtype: torch.dtype, strided: bool) -> int:
    """Compiled code checks nothing, so a wrong tensor must stop here."""
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise TypeError(f"expected {dtype} on the CPU, got {tensor.dtype} on {tensor.device}")
    if not (tensor.is_contiguous() or (strided and tensor.stride(1) == 1)):
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} can't have strides {tensor.stride()}")
    return tensor.data_ptr()

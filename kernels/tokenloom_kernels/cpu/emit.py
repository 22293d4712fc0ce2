"""Writes LLVM instructions with Python's operators.

Numba can't keep a list of vectors in registers, and its vectorizer picks its own order of summation. So
inner loops are functions that run once, at compile time, on `Value`s. In them a Python `for` or `if` is
unrolled or decided at once, while `loop`, `when` and `cases` become branches in the machine code.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from .unit import Unit

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
VOID = ir.VoidType()

Operand: TypeAlias = "Value | float"

_target: ContextVar[tuple[Any, Unit]] = ContextVar("target")


@contextmanager
def emitting(into: Any, for_unit: Unit) -> Iterator[None]:
    token = _target.set((into, for_unit))
    try:
        yield
    finally:
        _target.reset(token)


def builder() -> Any:
    return _target.get()[0]


def unit() -> Unit:
    return _target.get()[1]


def _operator(
    on_integers: str, on_floats: str = "", *predicate: str, reflected: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        if self.type.is_pointer:
            return Value(builder().gep(self.ir, [convert(other, I64)]))
        wider = isinstance(other, Value) and isinstance(other.type, ir.VectorType)
        common = other.type if isinstance(other, Value) and wider else self.type
        operands = [convert(self, common), convert(other, common)]
        name = on_floats if getattr(common, "element", common) == F32 else on_integers
        return Value(getattr(builder(), name)(*predicate, *(operands[::-1] if reflected else operands)))

    return apply


class Value:
    """A number, a vector or a pointer of the compiled code. A number beside a vector fills every lane."""

    def __init__(self, instruction: Any) -> None:
        self._instruction = instruction
        self.type = instruction.type

    @property
    def ir(self) -> Any:
        return self._instruction

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__ = _operator("icmp_signed", "fcmp_ordered", "<")
    __gt__ = _operator("icmp_signed", "fcmp_ordered", ">")
    __ge__ = _operator("icmp_signed", "fcmp_ordered", ">=")
    equals = _operator("icmp_signed", "fcmp_ordered", "==")

    def __bool__(self) -> bool:
        raise TypeError("a Value isn't known at compile time: use `when` or `select`")

    def __getitem__(self, index: Operand) -> "Value":
        return Value(builder().load((self + index).ir))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        builder().store(convert(value, self.type.pointee), (self + index).ir)

    def to(self, element: Any) -> "Value":
        """The same address, as a pointer to `element`."""
        return self.cast("bitcast", element.as_pointer())

    def cast(self, instruction: str, element: Any) -> "Value":
        """Converts each lane with one of LLVM's casts."""
        count = getattr(self.type, "count", None)
        target = ir.VectorType(element, count) if count else element
        return Value(getattr(builder(), instruction)(self.ir, target))


class Variable(Value):
    """A value that a loop or a branch may change."""

    def __init__(self, initial: Value) -> None:
        self.type = initial.type
        self._slot = cgutils.alloca_once(builder(), self.type)
        self.set(initial)

    @property
    def ir(self) -> Any:
        return builder().load(self._slot)

    def set(self, value: Operand) -> None:
        builder().store(convert(value, self.type), self._slot)


class Spilled(Variable):
    """One that always stays in memory. LLVM, left to choose, spills what an inner loop needs in its place."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial)
        builder().asm(ir.FunctionType(VOID, [self._slot.type]), "", "r", [self._slot], side_effect=True)


def convert(value: Operand, target: Any) -> Any:
    """The instruction that gives `value` as a `target`."""
    if isinstance(value, Value) and value.type == target:
        return value.ir
    if isinstance(target, ir.VectorType):
        first = builder().insert_element(target(ir.Undefined), convert(value, target.element), I32(0))
        return builder().shuffle_vector(first, first, ir.VectorType(I32, target.count)(None))
    if not isinstance(value, Value):
        return target(value)
    if target == F32:
        return builder().sitofp(value.ir, F32)
    return (builder().sext if value.type.width < target.width else builder().trunc)(value.ir, target)


def call(name: str, returns: Any, *arguments: Value) -> Value:
    """Calls one of LLVM's intrinsics, or the C library."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return Value(builder().call(function, [argument.ir for argument in arguments]))


def select(condition: Value, chosen: Value, otherwise: Operand) -> Value:
    return Value(builder().select(condition.ir, chosen.ir, convert(otherwise, chosen.type)))


def opaque(value: Value) -> Value:
    """The same number or pointer, in a register, with all that LLVM knew of it forgotten."""
    signature = ir.FunctionType(value.type, [value.type])
    return Value(builder().asm(signature, "", "=r,0", [value.ir], side_effect=False))


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """`range` at run time. The index is opaque, or LLVM would unroll it and spill a tile's registers."""
    code = builder()
    index = Variable(Value(convert(start, I64)))
    body, after = code.append_basic_block("body"), code.append_basic_block("after")
    code.cbranch((index < stop).ir, body, after)
    code.position_at_end(body)
    yield Value(index.ir)
    index.set(opaque(index + step))
    code.cbranch((index < stop).ir, body, after)
    code.position_at_end(after)


def when(condition: Value) -> Any:
    return builder().if_then(condition.ir)


def cases(value: Operand, options: Iterable[int]) -> Iterator[int]:
    """Compiles the body once for each option. The copy whose option equals `value` runs."""
    code = builder()
    after = code.append_basic_block("after")
    switch = code.switch(convert(value, I64), after)
    for option in options:
        case = code.append_basic_block("case")
        switch.add_case(I64(int(option)), case)
        code.position_at_end(case)
        yield option
        code.branch(after)
    code.position_at_end(after)

"""One register while a kernel is being built: Python operators on it emit LLVM instructions.

Nothing here widens an operand or contracts a multiply and an add, as Numba's own arithmetic would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir

F32, F64, I16, I32, I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_CONSTRAINTS = {F32: "f", F64: "d", I16: "h", I32: "r", I64: "l"}
_PTX_TYPES = {F32: "f32", F64: "f64", I16: "s16", I32: "s32", I64: "s64"}

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get
architecture: ContextVar[tuple[int, int]] = ContextVar("architecture")
"""The compute capability that the kernel is being built for."""


@contextmanager
def emitting(into: ir.IRBuilder) -> Iterator[None]:
    token = _builder.set(into)
    try:
        yield
    finally:
        _builder.reset(token)


def _binary(integer: str, floating: str = "", *, swapped: bool = False) -> Callable[[Scalar, Number], Scalar]:
    def emit(self: Scalar, other: Number) -> Scalar:
        a, b = self, scalar(other, self.type)
        if swapped:
            a, b = b, a
        if self.is_float:  # an explicit rounding mode is what keeps ptxas from contracting
            return pure(f"{floating}.rn.{self.ptx} $0, $1, $2;", self.type, a, b)
        return Scalar(getattr(builder(), integer)(a.llvm, b.llvm))

    return emit


def _comparison(op: str) -> Callable[[Scalar, Number], Scalar]:
    def emit(self: Scalar, other: Number) -> Scalar:
        floating = builder().fcmp_unordered if op == "!=" else builder().fcmp_ordered
        compare = floating if self.is_float else builder().icmp_signed
        return Scalar(builder().zext(compare(op, self.llvm, scalar(other, self.type).llvm), I32))

    return emit


class Scalar:
    """Comparisons give an i32, 0 or 1. `//`, `%` and `>>` are unsigned, for indices and bits."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm, self.type = llvm, llvm.type
        self.is_float = self.type in (F32, F64)

    __add__ = __radd__ = _binary("add", "add")
    __mul__ = __rmul__ = _binary("mul", "mul")
    __sub__, __rsub__ = _binary("sub", "sub"), _binary("sub", "sub", swapped=True)
    __truediv__ = _binary("", "div")
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    @property
    def ptx(self) -> str:
        return _PTX_TYPES[self.type]

    @property
    def truth(self) -> ir.Value:
        return builder().icmp_signed("!=", self.llvm, self.type(0))

    def __neg__(self) -> Scalar:
        return pure(f"neg.{self.ptx} $0, $1;", self.type, self)

    def __abs__(self) -> Scalar:
        return pure(f"abs.{self.ptx} $0, $1;", self.type, self)

    def bits_as(self, kind: ir.Type) -> Scalar:
        return Scalar(builder().bitcast(self.llvm, kind))

    def select(self, yes: Scalar, no: Number) -> Scalar:
        return Scalar(builder().select(self.truth, yes.llvm, scalar(no, yes.type).llvm))


Number: TypeAlias = Scalar | float


def scalar(value: Number, kind: ir.Type) -> Scalar:
    """The value in this type: integers are signed, and wrap; floats round to nearest."""
    floating = kind in (F32, F64)
    if not isinstance(value, Scalar):
        return scalar(Scalar(F64(float(value))), kind) if floating else Scalar(kind(int(value)))
    if value.type == kind:
        return value
    if value.is_float and not floating:
        return scalar(pure(f"cvt.rzi.s64.{value.ptx} $0, $1;", I64, value), kind)
    if floating:
        convert = "sitofp" if not value.is_float else "fpext" if kind == F64 else "fptrunc"
    else:
        convert = "trunc" if kind.width < value.type.width else "zext" if value.type.width < 32 else "sext"
    return Scalar(getattr(builder(), convert)(value.llvm, kind))


def assembly(
    text: str, results: Sequence[ir.Type], operands: Sequence[Scalar], *, tied: Sequence[Scalar] = (), effect: bool
) -> list[Scalar]:
    """Inline PTX. `$0` onwards are the results, then the operands. `tied` gives the results' values on entry."""
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results] + [_CONSTRAINTS[x.type] for x in operands]
    constraints += [str(index) for index in range(len(tied))] + ["~{memory}"] * effect
    values = [x.llvm for x in (*operands, *tied)]
    returned = ir.LiteralStructType(results) if len(results) > 1 else results[0] if results else ir.VoidType()
    kind = ir.FunctionType(returned, [value.type for value in values])
    call = builder().asm(kind, text, ",".join(constraints), values, side_effect=effect)
    call.attributes.add("convergent" if effect else "readnone")
    call.attributes.add("nounwind")
    if len(results) > 1:
        return [Scalar(builder().extract_value(call, index)) for index in range(len(results))]
    return [Scalar(call)] * len(results)


def pure(text: str, result: ir.Type, *operands: Scalar) -> Scalar:
    return assembly(text, [result], operands, effect=False)[0]


def effect(text: str, *operands: Scalar) -> None:
    assembly(text, [], operands, effect=True)


def placeholders(first: int, count: int) -> str:
    return ", ".join(f"${index}" for index in range(first, first + count))


def choose(condition: Scalar, then: Callable[[], list[Scalar]], otherwise: Callable[[], list[Scalar]]) -> list[Scalar]:
    """A real branch, whose likely arm is the first."""
    arms: list[tuple[list[Scalar], Any]] = []
    with builder().if_else(condition.truth, likely=True) as blocks:
        for block, arm in zip(blocks, (then, otherwise), strict=True):
            with block:
                arms.append((arm(), builder().block))
    merged = [builder().phi(value.type) for value in arms[0][0]]
    for values, block in arms:
        for phi, value in zip(merged, values, strict=True):
            phi.add_incoming(value.llvm, block)
    return [Scalar(phi) for phi in merged]

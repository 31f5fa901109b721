"""Arithmetic on fragments, with IEEE rounding at every step."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from fp8ir.backends.cuda.device.scalar import F32, I32, I64, Number, Scalar, builder, choose, pure, scalar
from fp8ir.backends.cuda.device.staging import Fragment, Register, each, element_type, fragment, stage_operator, staged

_SAFE_EXPONENT = 60
"""With both operands within 2^-60 and 2^60, no step of a division by a reciprocal overflows or underflows."""


def _lifted(function: Callable[..., Scalar], *operands: Any) -> Fragment:
    kind = element_type(*operands)
    return each(function, *(each(lambda value: scalar(value, kind), x) for x in operands))


for _operator in (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg, abs),
    *(operator.and_, operator.or_, operator.xor, operator.lt, operator.le, operator.gt, operator.ge),
):
    stage_operator(_operator, partial(_lifted, _operator))
stage_operator(operator.eq, partial(_lifted, Scalar.equals))
stage_operator(operator.ne, partial(_lifted, Scalar.differs))


@staged
def indices(first: Number, offsets: tuple[Number, ...], axis: int) -> Fragment:
    """first + offset for each offset, along one axis."""
    start = scalar(first, I64)
    if isinstance(first, Scalar):  # hidden from LLVM, which would narrow the sums and lose the constant offsets
        start = pure("mov.b64 $0, $1;", I64, start)
    values = np.array([start + offset for offset in offsets], dtype=object)
    return values.reshape([-1 if a == axis else 1 for a in range(4)])


@staged
def arrange(x: Fragment, *shape: int) -> Fragment:
    """The same registers along other axes."""
    return x.reshape(shape)


@staged
def only(x: Fragment) -> Register:
    return x.item()


@staged
def broadcast(x: Fragment, *shape: int) -> Fragment:
    return np.broadcast_to(x, shape)


@staged
def where(condition: Fragment, yes: Fragment, no: Fragment) -> Fragment:
    kind = element_type(yes, no)
    return each(lambda c, a, b: c.select(scalar(a, kind), b), condition, yes, no)


def pick(choices: Sequence[Fragment], number: Number) -> Fragment:
    """The choice costs nothing once `number` is a constant."""
    chosen = choices[0]
    for index, other in enumerate(choices[1:], 1):
        chosen = each(Scalar.select, scalar(number, I32).equals(index), other, chosen)
    return chosen


def extreme(kind: str, a: Scalar, b: Scalar) -> Scalar:
    """max or min. A NaN passes through."""
    if a.type == F32:
        return pure(f"{kind}.NaN.f32 $0, $1, $2;", F32, a, b)
    wins = a > b if kind == "max" else a < b
    return (wins | a.differs(a) if a.is_float else wins).select(a, b)


COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": operator.add,
    "max": partial(extreme, "max"),
    "min": partial(extreme, "min"),
}


def tree(kind: str, values: Sequence[Scalar]) -> Scalar:
    if len(values) == 1:
        return values[0]
    return COMBINE[kind](tree(kind, values[: len(values) // 2]), tree(kind, values[len(values) // 2 :]))


@staged
def maximum(a: Fragment, b: Fragment) -> Fragment:
    return _lifted(partial(extreme, "max"), a, b)


@staged
def minimum(a: Fragment, b: Fragment) -> Fragment:
    return _lifted(partial(extreme, "min"), a, b)


@staged
def shift(instruction: str, x: Fragment, count: Fragment) -> Fragment:
    """A count that is negative, or past the width, shifts every bit out."""

    def shifted(value: Scalar, by: Scalar) -> Scalar:
        limited = scalar(((by >= 0) & (by < 64)).select(by, 64), I32)
        return pure(f"{instruction}{value.type.width} $0, $1, $2;", value.type, value, limited)

    return _lifted(shifted, x, count)


@staged
def libdevice(name: str, *operands: Fragment) -> Fragment:
    """A function of CUDA's math library, in the operands' precision."""
    kind = element_type(*operands)
    symbol, module = f"__nv_{name}{'f' * (kind == F32)}", builder().module
    function = module.globals.get(symbol) or ir.Function(module, ir.FunctionType(kind, [kind] * len(operands)), symbol)
    return _lifted(lambda *xs: Scalar(builder().call(function, [x.llvm for x in xs])), *operands)


@staged
def quotient(a: Fragment, b: Fragment) -> Fragment:
    """a / b to 2 ulp, for use inside a transcendental."""
    return _lifted(lambda x, y: pure("div.full.f32 $0, $1, $2;", F32, x, y) if x.type == F32 else x / y, a, b)


def fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    return pure("fma.rn.f32 $0, $1, $2, $3;", F32, a, b, c)


@staged
def divide(x: Fragment, y: Fragment, for_fp8: bool = False) -> Fragment:
    """The correctly rounded quotient. Many dividends of one divisor share its reciprocal.

    `for_fp8` lets quotients below 2^-40 be inexact, as every FP8 format with a zero rounds those to it.
    """
    x, y = fragment(x), fragment(y)
    if element_type(x, y) != F32 or x.size < 4 * y.size:
        return _lifted(operator.truediv, x, y)
    shape = np.broadcast_shapes(x.shape, y.shape)

    def by_reciprocal() -> list[Scalar]:
        return list(each(_corrected_quotient, x, y, each(lambda d: pure("rcp.rn.f32 $0, $1;", F32, d), y)).flat)

    quotients = choose(_in_safe_range(x, y, for_fp8), by_reciprocal, lambda: list(each(operator.truediv, x, y).flat))
    return np.array(quotients, dtype=object).reshape(shape)


def _corrected_quotient(x: Scalar, y: Scalar, reciprocal: Scalar) -> Scalar:
    estimate = x * reciprocal
    return fma(-fma(estimate, y, -x), reciprocal, estimate)  # in this form, -0 / y stays -0


def _in_safe_range(x: Fragment, y: Fragment, for_fp8: bool) -> Register:
    """Whether each divisor is positive and in range, and each dividend is zero or in range."""
    low, high = 2.0**-_SAFE_EXPONENT, 2.0**_SAFE_EXPONENT
    largest = tree("max", [abs(value) for value in x.flat])  # free where an amax has built the same tree
    # Doubling drops the sign, and subtracting one makes zero the largest unsigned number.
    keys = [value.bits_as(I32) * 2 - 1 for value in x.flat]
    least = reduce(lambda a, b: pure("min.u32 $0, $1, $2;", I32, a, b), keys)
    checks = [largest <= high, *((d >= low) & (d <= high) for d in y.flat)]
    return reduce(operator.and_, checks if for_fp8 else [*checks, least >> 24 >= 127 - _SAFE_EXPONENT])


stage_operator(operator.truediv, divide)

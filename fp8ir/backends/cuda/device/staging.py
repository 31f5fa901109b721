"""The bridge to Numba: a `staged` function runs in Python while its caller compiles, and emits its instructions there.

So its loops are unrolled, which Numba's are not. It sees literals and configs as themselves, a number as a
`Scalar`, and a fragment as a NumPy array of them. A fragment is a thread's share of a tensor, with the axes
(row run, row lane, column run, column lane), and it broadcasts as arrays do.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.core.imputils import lower_builtin, lower_constant, lower_getattr_generic
from numba.cuda.datamodel import models
from numba.cuda.extending import register_model, typeof_impl
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global

from fp8ir.backends.cuda.config import Config
from fp8ir.backends.cuda.device.scalar import F32, F64, I32, I64, Scalar, builder, emitting

Fragment: TypeAlias = Any  # an array of `Scalar`s in a staged function, a `FragmentType` in a kernel
Register: TypeAlias = Any  # a `Scalar` in a staged function, a number in a kernel
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
_NUMBERS = {F32: types.float32, F64: types.float64, I32: types.int32, I64: types.int64}


class FragmentType(types.Type):  # type: ignore[misc]
    def __init__(self, element: ir.Type, shape: tuple[int, ...]) -> None:
        self.element, self.shape = element, shape
        self.llvm = ir.ArrayType(element, math.prod(shape))
        super().__init__(f"fragment_{element}_{'x'.join(map(str, shape))}")


@register_model(FragmentType)
class _FragmentModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: FragmentType) -> None:
        super().__init__(manager, kind, kind.llvm)


class _ConfigType(types.Dummy):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        self.literal_value = config
        super().__init__(repr(config))


register_model(_ConfigType)(models.OpaqueModel)
typeof_impl.register(Config)(lambda config, _: _ConfigType(config))
lower_constant(_ConfigType)(lambda context, *_: context.get_dummy_value())


@infer_getattr
class _ConfigAttributes(AttributeTemplate):  # type: ignore[misc]
    key = _ConfigType

    def generic_resolve(self, kind: _ConfigType, name: str) -> Any:
        return types.literal(getattr(kind.literal_value, name))


@lower_getattr_generic(_ConfigType)  # type: ignore[untyped-decorator]
def _lower_config_attribute(context: Any, into: ir.IRBuilder, kind: _ConfigType, _: Any, name: str) -> Any:
    value = getattr(kind.literal_value, name)
    if isinstance(value, str):
        return context.get_dummy_value()
    return context.get_constant(types.unliteral(types.literal(value)), value)


def fragment(values: Any) -> Fragment:
    """A fragment as it is, or anything else as a fragment of one."""
    return values if isinstance(values, np.ndarray) else np.full((1, 1, 1, 1), values, dtype=object)


def each(function: Callable[..., Any], *operands: Any) -> Fragment:
    """Map over the registers of fragments, broadcast together."""
    return np.frompyfunc(function, len(operands), 1)(*map(fragment, operands))


def element_type(*operands: Any) -> ir.Type:
    """The widest type among the fragments. Plain numbers take it on."""
    kinds = {x.flat[0].type for x in operands if isinstance(x, np.ndarray)}
    return next(kind for kind in (F64, F32, I64, I32) if kind in kinds)


def _unpack(kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, FragmentType):
        registers = [Scalar(builder().extract_value(value, index)) for index in range(kind.llvm.count)]
        return np.array(registers, dtype=object).reshape(kind.shape)
    if isinstance(kind, types.Literal | _ConfigType):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        return tuple(_unpack(item, builder().extract_value(value, index)) for index, item in enumerate(kind))
    return Scalar(builder().zext(value, I32) if kind == types.boolean else value)


def _pack(context: Any, result: Any) -> ir.Value:
    if isinstance(result, tuple):
        return context.make_tuple(builder(), _type_of(result), [_pack(context, item) for item in result])
    if not isinstance(result, np.ndarray):
        return context.get_dummy_value() if result is None else result.llvm
    packed = _type_of(result).llvm(ir.Undefined)
    for index, register in enumerate(result.flat):
        packed = builder().insert_value(packed, register.llvm, index)
    return packed


def _type_of(result: Any) -> Any:
    if isinstance(result, np.ndarray):
        return FragmentType(result.flat[0].type, result.shape)
    if isinstance(result, tuple):
        return types.Tuple([_type_of(item) for item in result])
    return types.none if result is None else _NUMBERS[result.type]


@cache
def _result_type(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    """Found by a dry run into a function that is thrown away."""
    manager = cuda.descriptor.cuda_target.target_context.data_model_manager
    signature = ir.FunctionType(ir.VoidType(), [manager[kind].get_value_type() for kind in kinds])
    scratch = ir.Function(ir.Module(), signature, "scratch")
    with emitting(ir.IRBuilder(scratch.append_basic_block())):
        return _type_of(function(*map(_unpack, kinds, scratch.args)))


def _register(key: Any, function: Callable[..., Any], patterns: Sequence[tuple[Any, ...]]) -> None:
    class Template(AbstractTemplate):  # type: ignore[misc]
        prefer_literal = True

        def generic(self, kinds: tuple[Any, ...], keywords: Any) -> Any:
            if key is function or any(isinstance(kind, FragmentType) for kind in kinds):
                return _result_type(function, tuple(kinds))(*kinds)
            return None

    def lower(context: Any, into: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        with emitting(into):
            return _pack(context, function(*map(_unpack, signature.args, values)))

    Template.key = key
    infer_global(key, types.Function(Template))
    for pattern in patterns:
        lower_builtin(key, *pattern)(lower)


def staged(function: FunctionT) -> FunctionT:
    """Let kernels call this function. Other staged functions call it as plain Python."""
    _register(function, function, [(types.VarArg(types.Any),)])
    return function


def stage_operator(operator: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Give a Python operator a meaning in kernels, for the case that an operand is a fragment."""
    binary = [(FragmentType, FragmentType), (FragmentType, types.Number), (types.Number, FragmentType)]
    _register(operator, function, [(FragmentType,), *binary])


def device(function: Callable[..., Any]) -> Any:
    """An ordinary Numba function that is always inlined, so that fragments stay in registers."""
    return cuda.jit(device=True, forceinline=True)(function)


def unrolled(body: Any, count: int) -> Any:
    """A device function of one argument that calls `body(index, argument)` with each index as a constant."""
    last = count - 1
    if last == 0:
        return device(lambda argument: body(0, argument))
    before = unrolled(body, last)

    def run(argument: Any) -> None:
        before(argument)
        body(last, argument)

    return device(run)

"""Device-side assertions, which PyTorch reports as it does its own."""

import operator
from functools import reduce

from llvmlite import ir

from fp8ir.backends.cuda.device.scalar import I32, I64, builder
from fp8ir.backends.cuda.device.staging import Fragment, staged

_TEXT = ir.IntType(8).as_pointer()
_GLOBAL_SPACE = 1


@staged
def require(holds: Fragment, message: str) -> None:
    into, module = builder(), builder().module
    kind = ir.FunctionType(ir.VoidType(), [_TEXT, _TEXT, I32, _TEXT, I64])
    fail = module.globals.get("__assertfail") or ir.Function(module, kind, "__assertfail")
    with into.if_then(into.not_(reduce(operator.and_, holds.flat).truth), likely=False):
        into.call(fail, [_text(message), _text("fp8ir"), I32(0), _text("a generated kernel"), I64(1)])


def _text(text: str) -> ir.Value:
    module, data = builder().module, bytearray(text.encode() + b"\0")
    kind = ir.ArrayType(ir.IntType(8), len(data))
    variable = ir.GlobalVariable(module, kind, module.get_unique_name("text"), _GLOBAL_SPACE)
    variable.initializer, variable.global_constant, variable.linkage = kind(data), True, "internal"
    return builder().addrspacecast(builder().gep(variable, [I32(0), I32(0)]), _TEXT)

"""How a layer's product is called: by Dynamo, and by nobody's compiler."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fp8ir import compiled

Function = TypeVar("Function", bound=Callable[..., Any])


def one_node_to_dynamo(function: Function) -> Function:
    """Dynamo records a call, which its backend then traces: far quicker than following the Python of every layer.

    The arguments are tensors and constants.
    """
    return cast(Function, torch.compiler.allow_in_graph(function))  # type: ignore[no-untyped-call]


def on_tensor_cores(function: Function) -> Function:
    """Run an eager call on a GPU through the `torch` backend, which knows what `torch._scaled_mm` gets right.

    Called plainly, `fp8ir.ops` would dequantize and multiply in float32. A tracer sees the function itself.
    """
    lowered = cache(lambda: compiled.compile(function, backend="torch"))

    @wraps(function)
    def call(x: Tensor, *rest: Any) -> Any:
        if not x.is_cuda or type(x) is not Tensor or is_traced():
            return function(x, *rest)
        with torch.no_grad():
            return lowered()(x, *rest)

    return cast(Function, call)


def is_traced() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())

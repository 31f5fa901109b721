"""`fp8ir.compile`: the thin layer that joins the frontend, the passes and the backends."""

from collections.abc import Callable
from functools import partial
from typing import Any, overload

import torch

from fp8ir import backends
from fp8ir.compiled.base import Compiled
from fp8ir.compiled.function import CompiledFunction
from fp8ir.compiled.graph import CompiledGraph
from fp8ir.frontend.errors import user_location
from fp8ir.frontend.trace import Dynamic, check_traceable
from fp8ir.ir import Fp8irError, Graph

__all__ = ["Compiled", "compile"]


@overload
def compile(
    source: Callable[..., Any] | Graph,
    backend: str = "auto",
    strict: bool = False,
    dynamic: Dynamic = None,
    frozen: bool = False,
) -> Compiled: ...
@overload
def compile(
    *, backend: str = "auto", strict: bool = False, dynamic: Dynamic = None, frozen: bool = False
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    source: Any = ..., backend: str = "auto", strict: bool = False, dynamic: Dynamic = None, frozen: bool = False
) -> Any:
    """Compile a function, an nn.Module or a graph. Without one, give a decorator.

    backend: cuda, torch, numpy, emulator, mlir, or auto: cuda on an NVIDIA GPU from Ampere on, and else torch.
    strict: whatever would have to run in PyTorch is an error.
    dynamic: False fixes every size, and a mapping gives each argument's symbolic axes.
    frozen: a promise that the weights never change, which permits keeping copies derived from them.
    """
    if backend != "auto":
        backends.load(backend)
    if backend == "cuda" and not torch.cuda.is_available():
        message = 'backend="cuda" needs a GPU, and PyTorch finds none. Use backend="auto" to run on the CPU.'
        raise Fp8irError(message, user_location())
    if source is ...:
        return partial(compile, backend=backend, strict=strict, dynamic=dynamic, frozen=frozen)
    if isinstance(source, Graph):
        return CompiledGraph(source, backend, strict, frozen)
    check_traceable(source, dynamic)
    return CompiledFunction(source, backend, strict, dynamic, frozen)

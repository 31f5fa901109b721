"""`torch.compile(model, backend="fp8ir")`. The package's entry point names `backend`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fp8ir import backends
from fp8ir.backends import cuda
from fp8ir.compiled.function import CompiledFunction
from fp8ir.dynamo import cuda_graphs
from fp8ir.dynamo.attention import simplify_attention
from fp8ir.dynamo.direct import compile_directly
from fp8ir.dynamo.floats import fix_floats_of_modules
from fp8ir.dynamo.nodes import device_of
from fp8ir.executable import Plan
from fp8ir.ir import Fp8irError, Graph

__all__ = ["Backend", "backend"]

_USES_CUDA_GRAPHS = {
    "default": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}


class Backend:
    """A backend for `torch.compile` that shows what it has compiled. `backend` is as in `fp8ir.compile`."""

    __name__ = "fp8ir"

    def __init__(self, backend: str = "auto") -> None:
        if backend != "auto":
            backends.load(backend)
        self._backend = backend
        self._functions = weakref.WeakKeyDictionary[CompiledFunction, None]()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._prepare(torch.device("cuda"))  # Dynamo is about to trace for seconds

    def __call__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        if mode not in _USES_CUDA_GRAPHS:
            raise Fp8irError(f"there is no mode {mode!r}. Choose from {', '.join(_USES_CUDA_GRAPHS)}.")
        if options:
            raise Fp8irError(f"the fp8ir backend takes no options, but is given {', '.join(options)}. Leave them out.")
        self._prepare(device_of(module.graph))
        fix_floats_of_modules(module.graph)
        simplify_attention(module)
        job = module, examples, self._compile, _USES_CUDA_GRAPHS[mode]
        if compiled := compile_directly(*job):
            return compiled
        from fp8ir.dynamo.aot import compile_through_aot  # inference does not pay for its imports

        return compile_through_aot(*job)

    @property
    def traces(self) -> list[Graph]:
        """The graphs traced so far, before any pass."""
        return [graph for function in self._functions for graph in function.traces]

    @property
    def plans(self) -> list[Plan]:
        return [plan for function in self._functions for plan in function.plans]

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        cuda_graphs.reset()

    def _prepare(self, device: torch.device) -> None:
        """Start the processes that build kernels, if any will be needed."""
        if self._backend in ("auto", "cuda"):
            cuda.prepare(device)

    def _compile(self, function: Callable[..., Any], axes: Mapping[int | str, list[int]]) -> CompiledFunction:
        compiled = CompiledFunction(function, self._backend, strict=False, dynamic=axes, frozen=False)
        self._functions[compiled] = None
        return compiled


backend = Backend()

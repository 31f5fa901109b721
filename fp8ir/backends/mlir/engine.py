"""From a module's text to machine code, through MLIR's own passes."""

import ctypes
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fp8ir.ir.mlir import bindings

if TYPE_CHECKING:
    import torch

_TO_BUFFERS = (
    "inline",
    "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map}",
    "buffer-results-to-out-params{modify-public-functions}",
    "buffer-deallocation-pipeline",
    "func.func(optimize-allocation-liveness)",
    "convert-bufferization-to-memref",
)
_TO_LLVM = (
    "convert-linalg-to-loops",
    "expand-strided-metadata",
    "lower-affine",
    "arith-expand",
    "convert-math-to-libm",  # LLVM's lowering of expm1 and log1p loses small arguments
    "convert-scf-to-cf",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)
_SHORT_FLOAT = re.compile(r"(?<=[ x(<])b?f16\b")
"""A module only moves these types and reads their bits. LLVM might convert them on the way, by routines we lack."""


def verified(text: str) -> Any:
    """Parsing a module verifies it."""
    ir = bindings("ir")
    context = ir.Context()
    context.enable_multithreading(False)  # or each context starts a pool of threads
    return ir.Module.parse(text, context)


class Engine:
    """A module's `@main`, compiled."""

    def __init__(self, text: str) -> None:
        module = verified(_SHORT_FLOAT.sub("i16", text))
        with module.context:
            _run_passes(module, _TO_BUFFERS)
            _copy_with_loops(module)
            _run_passes(module, _TO_LLVM)
            self._engine = bindings("execution_engine").ExecutionEngine(module, opt_level=2)
        self._main = self._engine.lookup("main")

    def __call__(
        self, inputs: Sequence["torch.Tensor"], sizes: Sequence[int], results: Sequence["torch.Tensor"]
    ) -> None:
        """Fill the results. Every tensor is row-major and on the CPU."""
        arguments = [*map(_memref, inputs), *map(ctypes.c_int64, sizes), *map(_memref, results)]
        self._main((ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments)))


def _memref(tensor: "torch.Tensor") -> Any:
    """A pointer to a descriptor: the allocation, the data, an offset, the sizes and the strides."""
    fields = [tensor.data_ptr(), tensor.data_ptr(), 0, *tensor.shape, *tensor.stride()]
    return ctypes.pointer((ctypes.c_int64 * len(fields))(*fields))


def _run_passes(module: Any, passes: Sequence[str]) -> None:
    bindings("passmanager").PassManager.parse(f"builtin.module({','.join(passes)})").run(module.operation)


def _copy_with_loops(module: Any) -> None:
    """A strided `memref.copy` would call MLIR's runtime library, which the wheel lacks."""
    ir, linalg = bindings("ir"), bindings("dialects.linalg")
    for function in module.body.operations:
        for op in [op for op in function.regions[0].blocks[0].operations if op.operation.name == "memref.copy"]:
            with ir.InsertionPoint(op), op.location:
                linalg.copy(op.operands[0], outs=[op.operands[1]])
            op.operation.erase()

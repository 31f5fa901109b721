"""A compiler for FP8: PyTorch functions in, fused Hopper kernels out.

Each name is imported at its first use, so that working with text never pays for importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8ir import ops
    from fp8ir.compiled import compile
    from fp8ir.diagnose.explanation import explain
    from fp8ir.diagnose.precision import check
    from fp8ir.frontend.mlir import import_mlir
    from fp8ir.frontend.text import parse
    from fp8ir.frontend.trace import trace
    from fp8ir.ir import Fp8irError, Graph
    from fp8ir.models import quantize_model
    from fp8ir.models.checkpoints import load_model, save_model

__version__ = "0.1.0"
__all__ = [
    "Fp8irError", "Graph", "check", "compile", "explain", "import_mlir", "load_model", "ops", "parse", "quantize_model",
    "save_model", "trace",
]  # fmt: skip

_HOMES = {
    "Fp8irError": "ir",
    "Graph": "ir",
    "check": "diagnose.precision",
    "compile": "compiled",
    "explain": "diagnose.explanation",
    "import_mlir": "frontend.mlir",
    "load_model": "models.checkpoints",
    "parse": "frontend.text",
    "quantize_model": "models",
    "save_model": "models.checkpoints",
    "trace": "frontend.trace",
}


def __getattr__(name: str) -> Any:
    if name in ("models", "ops"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

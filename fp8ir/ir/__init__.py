"""The graph IR. It imports nothing else of fp8ir, and neither torch nor numba."""

from fp8ir.ir.composites import Bias, Composite, Norm, NormKind, Quantize, Scale, Scatter, spread
from fp8ir.ir.dtype import DType
from fp8ir.ir.errors import Fp8irError, Location, located
from fp8ir.ir.graph import Fusion, Graph, Opaque, Operand, Param, Result, Skeleton, TorchValue, results_of, walk
from fp8ir.ir.node import OPS, Node
from fp8ir.ir.ops import (
    Accumulate,
    Bitcast,
    Cast,
    Concat,
    Constant,
    Expand,
    Gather,
    Iota,
    Map,
    Matmul,
    Overflow,
    Reduce,
    Reduction,
    apply,
    cast,
)
from fp8ir.ir.pointwise import POINTWISE
from fp8ir.ir.rewrite import Rule, rewrite, specialize, with_nodes
from fp8ir.ir.size import Expr, Size, symbol
from fp8ir.ir.target import SizeRanges, Target
from fp8ir.ir.types import ALL, Block, Layout, Shape, TensorType
from fp8ir.ir.views import Broadcast, Relayout, Reshape, Slice, Transpose, View, reshape, storage, transposed

__all__ = [
    "ALL", "OPS", "POINTWISE", "Accumulate", "Bias", "Bitcast", "Block", "Broadcast", "Cast", "Composite", "Concat",
    "Constant", "DType", "Expand", "Expr", "Fp8irError", "Fusion", "Gather", "Graph", "Iota", "Layout", "Location",
    "Map", "Matmul", "Node", "Norm", "NormKind", "Opaque", "Operand", "Overflow", "Param", "Quantize", "Reduce",
    "Reduction", "Relayout", "Reshape", "Result", "Rule", "Scale", "Scatter", "Shape", "Size", "SizeRanges", "Skeleton",
    "Slice", "Target", "TensorType", "TorchValue", "Transpose", "View", "apply", "cast", "located", "reshape",
    "results_of", "rewrite", "specialize", "spread", "storage", "symbol", "transposed", "walk", "with_nodes",
]  # fmt: skip

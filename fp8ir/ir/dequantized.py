"""A 16-bit matmul whose weight is stored in FP8: the few-rows kernel dequantizes it as it reads it."""

from typing import NamedTuple

from fp8ir.ir.dtype import DType
from fp8ir.ir.graph import Param, Result
from fp8ir.ir.indexing import address, reached
from fp8ir.ir.node import Node
from fp8ir.ir.ops import Cast, Constant, Expand, Map, Matmul
from fp8ir.ir.size import Size, substitute, symbol
from fp8ir.ir.target import FEW_ROWS, Target
from fp8ir.ir.views import Relayout, View

MOST_STEPS = 48
"""Ops and views that may lie between the codes and the matmul."""


class Dequantized(NamedTuple):
    """Code [k, n] is at `offset + n * pitch + k` in `codes`. The `steps` make the right operand of them."""

    codes: Node
    offset: Size
    pitch: Size
    steps: frozenset[Node]


def dequantized(matmul: Matmul, target: Target) -> Dequantized | None:
    """The weight of a matmul that the target runs so: pointwise work on one matrix of codes, and on its scales."""
    plain = matmul.type.rank == 2 and matmul.ends is None and matmul.a.dtype in (DType.bf16, DType.f16)
    if not plain or not target.generated_formats or matmul.a.type.numel == 0 or matmul.b.type.numel == 0:
        return None
    found = codes_of(matmul)
    if found is None or found.codes.dtype not in target.generated_formats:
        return None
    aligned = found.codes.type.align_at(found.offset, found.pitch) >= target.operand_align
    return found if aligned and target.sizes.typical(matmul.shape[0]) <= FEW_ROWS else None


def codes_of(matmul: Matmul) -> Dequantized | None:
    length, columns = matmul.b.shape
    steps = _steps(matmul.b)
    if steps is None or not isinstance(length, int) or not isinstance(columns, int):
        return None
    k, n = symbol("#k", length), symbol("#n", columns)
    read = [(node, address(node.type, at)) for node, at in reached([(matmul.b, k * columns + n)], _is_stored)]
    read = [(node, at) for node, at in read if _is_stored(node) and node.dtype.is_code]
    if len(read) != 1:
        return None
    [(codes, at)] = read
    offset = substitute(at, {"#k": 0, "#n": 0})
    pitch = substitute(at, {"#k": 0, "#n": 1}) - offset
    return Dequantized(codes, offset, pitch, steps) if pitch != 0 and at == offset + n * pitch + k else None


def _is_stored(node: Node) -> bool:
    return isinstance(node, Param | Result)


def _steps(weight: Node) -> frozenset[Node] | None:
    steps, pending = set[Node](), [weight]
    while pending:
        node = pending.pop()
        if node not in steps and not _is_stored(node):
            if not isinstance(node, View | Cast | Map | Expand | Relayout | Constant) or len(steps) == MOST_STEPS:
                return None
            steps.add(node)
            pending += node.operands
    return frozenset(steps)

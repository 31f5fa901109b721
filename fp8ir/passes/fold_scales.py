"""A matmul of dequantized FP8 operands becomes an FP8 matmul that scales its sums.

This is the numerics contract's one exception: the dequantized operands are no longer rounded.
"""

from typing import NamedTuple

from fp8ir.ir import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    DType,
    Expand,
    Graph,
    Map,
    Matmul,
    Node,
    Relayout,
    Scale,
    Target,
    View,
    apply,
    cast,
    located,
    rewrite,
    storage,
    walk,
)
from fp8ir.ir.target import K_INSTRUCTION
from fp8ir.passes.blocked import Blocked, align, joined, simplest

_DEQUANTIZED_TYPES = (DType.f32, DType.bf16, DType.f16)


class ScaledCodes(NamedTuple):
    """FP8 codes, times an f32 scale for each block."""

    codes: Node
    scale: Blocked | None = None


def fold_scales(graph: Graph, target: Target) -> Graph:
    return rewrite(graph, [_Folder().fold])


class _Folder:
    """Remembers what each node is, so that none is examined twice and matmuls of one operand share its scale."""

    def __init__(self) -> None:
        self._dequantized: dict[Node, ScaledCodes | None] = {}
        self._blocked: dict[Node, Blocked] = {}

    def fold(self, node: Node) -> Node | None:
        """matmul(a * s, b * t) -> matmul(a, b, s, t)"""
        if not isinstance(node, Matmul) or node.is_fp8 or 0 in (*node.a.shape, *node.b.shape):
            return None
        a, b = self._as_dequantized(node.a), self._as_dequantized(node.b)
        if a is None or b is None:
            return None
        folded = Matmul(
            a.codes,
            b.codes,
            a.scale.values if a.scale else None,
            b.scale.values if b.scale else None,
            a.scale.block if a.scale else (),
            b.scale.block if b.scale else (),
            node.accumulate,
            node.split_k,
            ends=node.ends,
        )
        return None if any(step % K_INSTRUCTION for step in folded.k_blocks) else folded

    def _as_dequantized(self, root: Node) -> ScaledCodes | None:
        known = self._dequantized
        for node in walk([root], lambda node: node in known or not _may_dequantize(node)):
            if node not in known:
                with located(node.location):
                    known[node] = self._dequantized_from_operands(node)
        return known[root]

    def _dequantized_from_operands(self, node: Node) -> ScaledCodes | None:
        if not _may_dequantize(node):
            return ScaledCodes(node) if node.dtype.is_code else None
        match node:
            case Scale():
                return self._as_dequantized(node.expansion[0])
            case Map(fn, args):
                for x, factor in [args] if fn == "div" else [args, args[::-1]]:
                    if (source := self._dequantized[x]) and x.shape == node.shape and factor.dtype is not DType.f64:
                        return ScaledCodes(source.codes, self._rescaled(source, fn, factor))
            case View(x=x) if source := self._dequantized[x]:
                codes = simplest(node.with_operands({x: source.codes}))
                return ScaledCodes(codes, source.scale and source.scale.through(node))
            case Cast(x) | Relayout(x):
                return self._dequantized[x]
            case Concat():
                return self._joined(node)
        return None

    def _joined(self, node: Concat) -> ScaledCodes | None:
        """Dequantized parts of one format, and padding of zeros."""
        sources = [self._dequantized[part] for part in node.parts]
        formats = {source.codes.dtype for source in sources if source}
        if len(formats) != 1 or not all(s or _is_zero(part) for s, part in zip(sources, node.parts, strict=True)):
            return None
        zero, one = Cast(Constant(0.0), formats.pop()), Blocked.elementwise(Constant(1.0))
        codes = tuple(
            s.codes if s else Broadcast(zero, part.shape) for s, part in zip(sources, node.parts, strict=True)
        )
        scales = [s and (s.scale or one.broadcast(s.codes.shape)) for s in sources]
        joined_codes = Concat(codes, node.axis)
        return ScaledCodes(joined_codes, joined(scales, joined_codes))

    def _rescaled(self, source: ScaledCodes, fn: str, factor: Node) -> Blocked:
        shape, factors = source.codes.shape, self._as_blocked(factor)
        if source.scale:
            values, block = align([source.scale, factors], shape)
            return Blocked(apply(fn, *values), block, shape)
        scale = cast(factors.values, DType.f32) if fn == "mul" else apply("div", 1.0, factors.values)
        return Blocked(scale, factors.block, factors.shape).broadcast(shape)

    def _as_blocked(self, root: Node) -> Blocked:
        known = self._blocked
        for node in walk([root], lambda node: node in known or not _keeps_blocks(node)):
            if node not in known:
                with located(node.location):
                    known[node] = self._blocked_from_operands(node)
        return known[root]

    def _blocked_from_operands(self, node: Node) -> Blocked:
        if not _keeps_blocks(node):
            return Blocked.elementwise(node)
        operands = [self._blocked[operand] for operand in node.operands]
        if isinstance(node, Cast | Map):
            values, block = align(operands, node.shape)
            computed = node.with_operands(dict(zip(node.operands, values, strict=True)))
            blocked = Blocked(computed, block, node.shape)
        else:
            blocked = operands[0].through(node)
        return Blocked.elementwise(node) if blocked.values.shape == node.shape else blocked


def _may_dequantize(node: Node) -> bool:
    is_step = isinstance(node, Cast | Concat | Scale | View | Relayout)
    return (is_step or (isinstance(node, Map) and node.fn in ("mul", "div"))) and node.dtype in _DEQUANTIZED_TYPES


def _is_zero(node: Node) -> bool:
    source = storage(node)[0]
    return isinstance(source, Constant) and source.value == 0


def _keeps_blocks(node: Node) -> bool:
    return isinstance(node, Cast | Map | View | Expand | Relayout)

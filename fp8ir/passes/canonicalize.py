"""One spelling for each computation. Every rule keeps each rounding, NaN and signed zero."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from fp8ir.ir import (
    ALL,
    Broadcast,
    Cast,
    Composite,
    Concat,
    Constant,
    Expand,
    Expr,
    Fusion,
    Graph,
    Map,
    Node,
    Opaque,
    Overflow,
    Param,
    Reduce,
    Reduction,
    Reshape,
    Result,
    Rule,
    Slice,
    Target,
    Transpose,
    View,
    apply,
    cast,
    rewrite,
    with_nodes,
)
from fp8ir.ir.indexing import GROUP_SIZES
from fp8ir.ir.node import operand_fields
from fp8ir.ir.printer import format_value
from fp8ir.ir.types import broadcast_shape, viewed_as
from fp8ir.passes.concats import flatten_concats


def canonicalize(graph: Graph, target: Target) -> Graph:
    """Expand composites, simplify, and merge equal nodes. A graph holds no dead code, so that goes too."""
    if any(isinstance(node, Fusion) for node in graph.nodes):  # a kernel's inputs must keep their layouts
        return rewrite(graph, [expand_composite, merge_equal_nodes()])
    graph = rewrite(graph, [*RULES, merge_equal_nodes()])
    if (flat := flatten_concats(graph)) is not None:
        graph = rewrite(flat, [*RULES, merge_equal_nodes()])
    while (narrowed := narrow_maps(graph)) is not None:
        graph = rewrite(narrowed, [*RULES, merge_equal_nodes()])
    return graph


def merge_equal_nodes() -> Rule:
    """A rule that gives the first node that it saw of the same op, operands and attributes."""
    first: dict[Hashable, Node] = {}

    def merge(node: Node) -> Node | None:
        if isinstance(node, Param | Fusion) or (isinstance(node, Opaque) and node.effect):
            return None
        # Attributes compare as text, because to Python 0.0 == -0.0, 1 == 1.0 == True, and nan != nan.
        attributes = format_value(tuple(node.attributes.values()))
        operands = tuple(getattr(node, field.name) for field in operand_fields(node.mnemonic))
        return first.setdefault((node.mnemonic, operands, attributes), node)

    return merge


def narrow_maps(graph: Graph) -> Graph | None:
    """cast(f(x) unrounded, t) -> f(x) rounded to t, where nothing else reads f(x). None if there is no such cast."""
    results = set(graph.results)
    new: dict[Node, Node] = {}
    changed = False
    for node in graph.nodes:
        new[node] = node.with_operands(new)
        match node:
            case Cast(Map() as wide, to) if len(graph.users[wide]) == 1 and wide not in results:
                unrounded = wide.to.holds(wide.compute_dtype)
                if unrounded and to.is_float == wide.to.is_float and not to.is_fp8:
                    new[node], changed = new[wide].replace(to=to), True
    return with_nodes(graph, new) if changed else None


def expand_composite(node: Node) -> Node | None:
    match node:
        case Composite() if len(node.types) == 1:
            return node.expansion[0]
        case Result(Composite() as source, index):
            return source.expansion[index]
    return None


def drop_identity_view(node: Node) -> Node | None:
    match node:
        case Transpose(x, permutation) if permutation != tuple(sorted(permutation)):
            return None
        case View(x=x) if node.shape == x.shape:
            return x
    return None


def merge_views(node: Node) -> Node | None:
    """Two views of a kind, one of the other, are one."""
    match node:
        case Transpose(Transpose(x, inner), outer):
            return Transpose(x, tuple(inner[axis] for axis in outer))
        case Reshape(Reshape(x), to) if viewed_as(x.type, to) is not None:
            return Reshape(x, to)
        case Broadcast(Broadcast(x), to):
            return Broadcast(x, to)
        case Slice(Slice(x) as inner, axis, start, size, step) if inner.axis == axis:
            return Slice(x, axis, inner.start + start * inner.step, size, step * inner.step)
    return None


def drop_single_concat(node: Node) -> Node | None:
    match node:
        case Concat([x]):
            return x
    return None


def expand_as_broadcast(node: Node) -> Node | None:
    """expand(x) -> broadcast(x), where only axes of one element grow"""
    match node:
        case Expand(x, _, to) if all(old in (1, new) for old, new in zip(x.shape, to, strict=True)):
            return Broadcast(x, to)
    return None


def drop_single_reduce(node: Node) -> Node | None:
    """reduce(x) -> x, where each block is one element. A sum starts from zero, so it turns -0.0 into 0.0."""
    match node:
        case Reduce(x, kind) if node.shape == x.shape:
            return apply("add", x, 0.0, to=x.dtype) if kind is Reduction.SUM and x.dtype.is_float else x
    return None


def shorten_blocks(node: Node) -> Node | None:
    """A block that is longer than its axis and than any group is the whole axis, so that no kernel walks the rest."""
    if not isinstance(node, Reduce):
        return None
    block = tuple(
        ALL if step and isinstance(size, int) and size and step > max(size, *GROUP_SIZES) else step
        for size, step in zip(node.x.shape, node.block, strict=True)
    )
    return None if block == node.block else node.replace(block=block)


def drop_exact_cast(node: Node) -> Node | None:
    """cast(x, type of x) -> x, and cast(widen(x), t) -> cast(x, t)"""
    match node:
        case Cast(x, to) if to is x.dtype and _is_exact(node):
            return x
        case Cast(Cast(x) as inner, to, overflow) if _is_exact(inner):
            return Cast(x, to, overflow)
    return None


def _is_exact(node: Cast) -> bool:
    loses_infinity = node.overflow is Overflow.SATURATE and node.x.dtype.is_float and node.x.dtype.format.has_infinity
    return node.to.holds(node.x.dtype) and not loses_infinity


def drop_implied_operand_op(node: Node) -> Node | None:
    """f(widen(x)) -> f(x) and f(broadcast(x)) -> f(x), where the map would do the same itself"""
    if not isinstance(node, Map):
        return None
    for index, arg in enumerate(node.args):
        if isinstance(arg, Cast | Broadcast):
            args = (*node.args[:index], arg.x, *node.args[index + 1 :])
            same_value = isinstance(arg, Broadcast) or (_is_exact(arg) and arg.x.dtype.wide is arg.dtype.wide)
            if same_value and broadcast_shape([operand.shape for operand in args]) == node.shape:
                return Map(node.fn, args, node.to)
    return None


def saturate_clamped_cast(node: Node) -> Node | None:
    """cast(clamp(x)) -> saturating cast(clamp(x)), where both bounds are in the format's range"""
    match node:
        case Cast(x, to, Overflow.NONFINITE) if to.is_fp8 and (outer := _with_literal(x, "min", "max")):
            inner = _with_literal(outer.x, "max" if outer.fn == "min" else "min")
            if inner and abs(inner.value) <= to.format.largest and abs(outer.value) <= to.format.largest:
                return Cast(x, to, Overflow.SATURATE)
    return None


def drop_saturated_bound(node: Node) -> Node | None:
    """saturating cast(min(x, c)) -> saturating cast(x), where c is at least the format's largest; max likewise"""
    match node:
        case Cast(bounded, to, Overflow.SATURATE) if found := _with_literal(bounded, "min", "max"):
            fn, x, bound = found
            if (bound if fn == "min" else -bound) >= to.format.largest:
                return Cast(cast(x, bounded.dtype), to, Overflow.SATURATE)
    return None


def drop_neutral_operand(node: Node) -> Node | None:
    """x * 1, x + -0.0 and x - 0.0 -> x. Not x + 0.0, which turns -0.0 into 0.0."""
    match _with_literal(node, "mul", "add", "sub"):
        case ("mul", x, 1):
            return cast(x, node.dtype)
        case ("add" | "sub" as fn, x, 0 as zero) if (math.copysign(1, zero) < 0) == (fn == "add"):
            return cast(x, node.dtype)
    return None


def divide_by_power_of_two(node: Node) -> Node | None:
    """x / 2^k -> x * 2^-k, where both constants are normal numbers"""
    match node:
        case Map("div", [x, Constant(float() | int() as divisor, of)], to):
            fraction, exponent = math.frexp(divisor)
            if abs(fraction) == 0.5 and abs(exponent - 1) < of.format.bias:
                return Map("mul", (x, Constant(1 / divisor, of.wide)), to)
    return None


class _WithLiteral(NamedTuple):
    fn: str
    x: Node
    value: float


def _with_literal(node: Node, *fns: str) -> _WithLiteral | None:
    """The node as fn(x, number) on floats, if it is that for one of `fns`. All but sub commute."""
    if isinstance(node, Map) and node.fn in fns and node.dtype.is_float:
        for x, other in [node.args] if node.fn == "sub" else [node.args, node.args[::-1]]:
            if isinstance(other, Constant) and not isinstance(other.value, Expr):
                return _WithLiteral(node.fn, x, other.value)
    return None


RULES: tuple[Rule, ...] = (
    expand_composite,
    drop_identity_view,
    merge_views,
    drop_single_concat,
    expand_as_broadcast,
    drop_single_reduce,
    shorten_blocks,
    drop_exact_cast,
    drop_implied_operand_op,
    saturate_clamped_cast,
    drop_saturated_bound,
    drop_neutral_operand,
    divide_by_power_of_two,
)

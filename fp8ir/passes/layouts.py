"""Layout canonicalization: drop the copies that nothing needs, and add those that the tensor cores do."""

from dataclasses import replace
from functools import partial

from fp8ir.ir import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Expand,
    Graph,
    Map,
    Matmul,
    Node,
    Reduce,
    Relayout,
    Reshape,
    Rule,
    Target,
    TensorType,
    Transpose,
    View,
    cast,
    located,
    reshape,
    rewrite,
    storage,
    symbol,
    transposed,
    with_nodes,
)
from fp8ir.ir.dequantized import dequantized
from fp8ir.ir.size import common_factor, round_up, substitute, symbols
from fp8ir.ir.target import FEW_ROWS
from fp8ir.ir.types import ALIGNED, viewed_as
from fp8ir.ir.views import overlaps
from fp8ir.passes.canonicalize import merge_views

FETCH_BYTES = 64
"""Rows that start at a multiple of this load as fast as those that start on a line of L2."""


def canonicalize_layouts(graph: Graph, target: Target) -> Graph:
    copies: dict[tuple[Node, int], Node] = {}  # so that matmuls of one operand share its copy
    rules: list[Rule] = [skip_empty_operands, drop_idle_copy, read_around_copies]
    rules += [merge_views, copy_before_view, cast_before_transpose]
    graph = swap_operands(rewrite(lay_out_updates(graph, target), rules), target)
    return rewrite(graph, [*rules, partial(legalize_matmul, target, copies)])


def lay_out_updates(graph: Graph, target: Target) -> Graph:
    """Give an update its argument's strides, so that a generated kernel can store it there."""
    results = list(graph.results)
    for number, param in graph.updates if "plan-buffers" in target.passes else ():
        wanted = graph.params[param].type
        if results[number].type.strides != wanted.strides and not overlaps(wanted):
            results[number] = Relayout(results[number], wanted.strides, location=results[number].location)
    return replace(graph, results=tuple(results))


def swap_operands(graph: Graph, target: Target) -> Graph:
    """column-major f(a @ b) -> transpose(f(b' @ a')), which needs no copy. Few rows are stored well either way."""
    chains: dict[Node, list[Node]] = {}  # a matmul, and the pointwise ops that are each the only user of the last
    new: dict[Node, Node] = {}
    results = set(graph.results)
    for node in graph.nodes:
        new[node] = node.with_operands(new)
        operands = dict.fromkeys(node.operands) if isinstance(node, Map | Cast | Relayout) else ()
        before = [x for x in operands if x in chains and x.shape == node.shape]
        if isinstance(node, Relayout) and before and node.type.order == (0, 1):
            matmul = chains[node.x][0]
            assert isinstance(matmul, Matmul)
            if not target.generates(matmul) or target.sizes.typical(node.shape[0]) > FEW_ROWS:
                with located(node.location):
                    new[node] = transposed(_transposed_chain(chains[node.x], new))
        elif len(graph.users[node]) == 1 and node not in results:
            if isinstance(node, Matmul) and node.b.type.rank == 2:
                chains[node] = [node]
            elif isinstance(node, Map | Cast) and len(before) == 1:
                chains[node] = chains.pop(before[0])
                chains[node].append(node)
    return with_nodes(graph, new)


def _transposed_chain(chain: list[Node], new: dict[Node, Node]) -> Node:
    flipped: dict[Node, Node] = {}
    for node in chain:
        for x in node.operands:
            if x not in flipped:
                flipped[x] = transposed(reshape(new[x], (1, *x.shape)[-2:])) if x.shape else new[x]
        if isinstance(node, Matmul):
            b, a, scale_b, scale_a = (x and flipped[x] for x in (node.a, node.b, node.scale_a, node.scale_b))
            blocks = {"block_a": node.block_b[::-1], "block_b": node.block_a[::-1]}
            flipped[node] = node.replace(a=a, b=b, scale_a=scale_a, scale_b=scale_b, **blocks)
        else:
            flipped[node] = node.with_operands(flipped)
    return flipped[chain[-1]]


def skip_empty_operands(node: Node) -> Node | None:
    """A sum of nothing is zero, and an empty part adds nothing. After this, only empty results read empty tensors."""
    match node:
        case Reduce(x) | Matmul(x) if x.type.numel == 0 and node.type.numel != 0:
            return Broadcast(cast(Constant(0), node.dtype), node.shape)
        case Concat(parts, axis) if node.type.numel != 0 and any(part.type.numel == 0 for part in parts):
            return Concat(tuple(part for part in parts if part.type.numel != 0), axis)
    return None


def drop_idle_copy(node: Node) -> Node | None:
    """relayout(x) -> x, if x has that layout already"""
    return node.x if isinstance(node, Relayout) and node.x.type == node.type else None


def copy_before_view(node: Node) -> Node | None:
    """relayout(view(x)) -> view(relayout(x)), where the copy can be the store of x's own kernel"""
    match node:
        case Relayout(Transpose(x, permutation), strides):
            pulled = tuple(strides[permutation.index(axis)] for axis in range(len(strides)))
            return Transpose(Relayout(x, pulled), permutation)
        case Relayout(Reshape(x, to)) if _permutes(x) and (layout := viewed_as(node.type, x.shape)):
            return Reshape(Relayout(x, layout.strides), to)
    return None


def cast_before_transpose(node: Node) -> Node | None:
    """cast(transpose(x)) -> transpose(cast(x)), for a computed x, whose kernel can then do the cast"""
    match node:
        case Cast(Transpose() | Reshape() as view) if _permutes(view) and isinstance(storage(view)[0], Matmul | Map):
            return view.replace(x=node.replace(x=view.x))
    return None


def _permutes(node: Node) -> bool:
    """Whether it is all of another node's elements, in another order."""
    transposes = False
    while isinstance(node, Transpose | Reshape):
        transposes, node = transposes or isinstance(node, Transpose), node.x
    return transposes and not isinstance(node, View)


def read_around_copies(node: Node) -> Node | None:
    """f(relayout(x)) -> f(x), for the ops that read any layout"""
    if isinstance(node, Map | Cast | Reduce | Expand | Concat | Relayout):
        return node.with_operands({operand: _uncopied(operand) for operand in node.operands})
    return None


def _uncopied(node: Node) -> Node:
    """The same values before the last copy, if the views between allow it."""
    views: list[View] = []
    source = node
    while isinstance(source, View):
        views.append(source)
        source = source.x
    if not isinstance(source, Relayout):
        return node
    original = source = source.x
    for view in reversed(views):
        source = view.replace(x=source)
    return source if storage(source)[0] is storage(original)[0] else node


def legalize_matmul(target: Target, copies: dict[tuple[Node, int], Node], node: Node) -> Node | None:
    """FP8 tensor cores read operands whose K is innermost and whose rows are aligned."""
    if not isinstance(node, Matmul) or not node.is_fp8:
        return None
    align = target.operand_align if target.generates(node) else 1
    operands = {}
    for name, operand, k in ("a", node.a, -1), ("b", node.b, -2):
        own = FETCH_BYTES if target.generates(node) and _is_worth_padding(node, operand, target) else align
        if (legal := _k_major(operand, k, own, target, copies)) is not operand:
            operands[name] = legal
    scales = {scale: _uncopied(scale) for scale in (node.scale_a, node.scale_b) if scale and target.generates(node)}
    return node.replace(**operands) if operands else node.with_operands(scales)


def _is_worth_padding(matmul: Matmul, operand: Node, target: Target) -> bool:
    """Whether a large matmul's operand is computed, so that its rows can be aligned for free."""
    computed = isinstance(storage(_uncopied(operand))[0], Map | Cast) and operand.type.rank == 2
    return (
        computed
        and target.sizes.rough(matmul.shape[-2]) > FEW_ROWS
        and target.sizes.rough(matmul.a.shape[-1]) > 8 * FETCH_BYTES
    )


def legalize_dequantizing(target: Target, copies: dict[tuple[Node, int], Node], node: Node) -> Node | None:
    """The same for the 16-bit operand beside an FP8 weight. Only `fuse` knows which weights are stored so."""
    if isinstance(node, Matmul) and dequantized(node, target):
        legal = _k_major(node.a, -1, target.operand_align, target, copies)
        return None if legal is node.a else node.replace(a=legal)
    return None


def _k_major(operand: Node, k: int, align: int, target: Target, copies: dict[tuple[Node, int], Node]) -> Node:
    readable = (x for x in (_uncopied(operand), operand) if _readable(x.type, k, align, target))
    return next(readable, None) or _k_major_copy(_uncopied(operand), k, align, copies)


def _readable(tensor: TensorType, k: int, align: int, target: Target) -> bool:
    """A batch may repeat one matrix, but a matrix cannot repeat one row."""
    if tensor.numel == 0:
        return True
    if (tensor.strides[k] != 1 and tensor.shape[k] != 1) or tensor.strides[-3 - k] == 0:
        return False
    pitches = [
        stride for axis, stride in enumerate(tensor.strides, -tensor.rank) if axis != k and tensor.shape[axis] != 1
    ]
    if align > ALIGNED:
        return tensor.layout.align == ALIGNED and all(common_factor(pitch) % align == 0 for pitch in pitches)
    if tensor.align_at(*pitches) < align <= tensor.layout.align:
        factors = {name: symbol(name) * target.sizes.multiple(name) for name in symbols(tensor.shape[k])}
        pitches = [substitute(pitch, factors) for pitch in pitches]
    return tensor.align_at(*pitches) >= align


def _k_major_copy(x: Node, k: int, align: int, copies: dict[tuple[Node, int], Node]) -> Node:
    if isinstance(x, Broadcast | Reshape) and x.x.shape[-2:] == x.shape[-2:]:  # a repeated matrix is copied once
        return x.replace(x=_k_major_copy(x.x, k, align, copies))
    padded = list(x.shape)
    padded[k] = round_up(padded[k], align)
    order = [x.type.rank + k, x.type.rank - 3 - k, *reversed(range(x.type.rank - 2))]
    return copies.setdefault((x, k), Relayout(x, TensorType.dense(x.dtype, padded, order).strides))

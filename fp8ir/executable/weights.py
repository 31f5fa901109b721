"""Which parameters are weights, and the split of a graph into the work on weights alone and the work of each call."""

from collections.abc import Collection
from typing import NamedTuple

from fp8ir.ir import Concat, Graph, Matmul, Node, Opaque, Param, Relayout, Target, View, storage, walk
from fp8ir.ir.graph import expressions
from fp8ir.ir.size import symbol, symbols


class Split(NamedTuple):
    once: Graph
    """From weights to what is kept."""
    positions: tuple[int, ...]
    """Of those weights, among the parameters of the graph that was split."""
    each_call: Graph
    """It takes the parameters of the graph that was split, and then what is kept."""


def weight_positions(graph: Graph, arguments: int) -> list[int]:
    """The parameters after the arguments, and the arguments that are only a matmul's right operand or its scales.

    An operand that is computed from an argument makes no weight of it: that is how activations arrive.
    """
    as_operand, as_scale = set[Node](), set[Node]()  # used as nothing but these; the first may be scales too
    results = set(graph.results)
    for node in reversed(graph.nodes):
        users = graph.users[node]
        if node in results or not users:
            continue
        if all(user in as_scale or _is_only(node, user, "scale_b") for user in users):
            as_scale.add(node)
        elif all(_is_only(node, user, "b") or (user in as_operand and _moves(user)) for user in users):
            as_operand.add(node)
    updated = {position for _, position in graph.updates}
    return [
        position
        for position, param in enumerate(graph.params)
        if position not in updated and (position >= arguments or param in as_operand or param in as_scale)
    ]


def _is_only(node: Node, user: Node, role: str) -> bool:
    return isinstance(user, Matmul) and getattr(user, role) is node and user.operands.count(node) == 1


def _moves(node: Node) -> bool:
    return isinstance(node, View | Relayout | Concat)


def split(graph: Graph, weights: Collection[int], target: Target) -> Split | None:
    """None if there is nothing to keep."""
    worth_keeping = _worth_keeping(graph, {graph.params[position] for position in weights}, target)
    worth_keeping -= {storage(result)[0] for result in graph.results}  # the caller may write to these
    kept = [node for node in walk(graph.roots, worth_keeping.__contains__) if node in worth_keeping]
    if not kept:
        return None
    read = set(walk(kept))
    positions = tuple(position for position, param in enumerate(graph.params) if param in read)
    once = Graph(f"{graph.name}_once", tuple(graph.params[position] for position in positions), tuple(kept))

    prefix = "kept"
    while any(param.name.startswith(prefix) for param in graph.params):
        prefix += "_"
    added = {node: Param(f"{prefix}{number}", node.type) for number, node in enumerate(kept)}
    new: dict[Node, Node] = dict(added)
    for node in graph.nodes:
        if node not in new:
            new[node] = node.with_operands(new)
    return Split(once, positions, graph.mapped(new, params=(*graph.params, *added.values())))


def _worth_keeping(graph: Graph, weights: set[Param], target: Target) -> set[Node]:
    """What depends only on weights and is no larger: a dequantized weight is slower to read than to make."""

    def size(node: Node) -> int:
        return target.sizes.estimate(node.type.numel) * node.dtype.itemsize

    def names(node: Node) -> set[str]:
        return {name for each in expressions(node) for name in symbols(each)}

    # The graph of what is kept takes only weights, so each must give its own symbols their values.
    weights = {w for w in weights if set(map(symbol, names(w))) <= {*w.shape, *w.type.strides}}
    source_size: dict[Node, int] = {weight: size(weight) for weight in weights}
    own_symbols: dict[Node, set[str]] = {weight: names(weight) for weight in weights}
    found = set()
    for node in graph.nodes:
        if isinstance(node, Param) or (isinstance(node, Opaque) and node.effect):
            continue
        if all(operand in source_size for operand in node.operands):
            own = set[str]().union(*(own_symbols[operand] for operand in node.operands))
            if names(node) <= own:  # else it differs with the token count
                sizes = [source_size[operand] for operand in node.operands]
                source_size[node], own_symbols[node] = sum(sizes) if _moves(node) else max(sizes, default=0), own
                is_tensor = not isinstance(node.inferred, tuple) and not isinstance(node, View)
                if is_tensor and 0 < size(node) <= source_size[node]:
                    found.add(node)
    return found

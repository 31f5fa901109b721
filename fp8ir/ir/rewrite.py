"""Making one graph from another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fp8ir.ir.errors import located
from fp8ir.ir.graph import Graph, Param, walk
from fp8ir.ir.node import Node
from fp8ir.ir.size import Expr, Size, substitute
from fp8ir.ir.types import TensorType
from fp8ir.ir.views import Relayout, overlaps, storage

Rule: TypeAlias = Callable[[Node], Node | None]
"""Gives a node of equal dtype, shape and value, or None if it does not apply."""


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Apply the rules, operands first and to the nodes that they make too, until none applies."""
    final: dict[Node, Node] = {}
    for root in graph.nodes:
        pending: list[tuple[Node, Node | None]] = [(root, None)]
        while pending:
            node, replacement = pending.pop()
            if replacement is not None:
                final[node] = final[replacement]
            elif node not in final:
                rebuilt = node.with_operands(final)
                settled = rebuilt is node or all(operand in final for operand in rebuilt.operands)
                with located(node.location):  # a rebuilt reshape may bring a copy, which the rules must see first
                    replacement = _first_match(rules, rebuilt) if settled and rebuilt not in final else rebuilt
                if replacement is None:
                    final[node] = final[rebuilt] = rebuilt
                else:
                    pending.append((node, replacement))
                    pending += [(new, None) for new in reversed(walk([replacement], final.__contains__))]
    return with_nodes(graph, final)


def _first_match(rules: Sequence[Rule], node: Node) -> Node | None:
    for rule in rules:
        if (replacement := rule(node)) is not None and replacement is not node:
            return replacement
    return None


def with_nodes(graph: Graph, new: Mapping[Node, Node]) -> Graph:
    """The graph of the replaced results. A result keeps its strides, and shares memory with nothing new."""
    owners: dict[Node, Node] = {param: param for param in graph.params}
    results: dict[Node, Node] = {}
    for old in dict.fromkeys(graph.results):
        result, owner = new[old], storage(old)[0]
        shared = owners.setdefault(storage(result)[0], owner) is not owner
        repeats = overlaps(result.type) and not overlaps(old.type)  # the caller may write to it
        if shared or repeats or (result.type.strides != old.type.strides and old.type.order is not None):
            dense = old.type if old.type.order is not None else TensorType.dense(old.dtype, old.shape)
            result = Relayout(result, dense.strides, location=old.location)
        results[old] = result
    return graph.mapped({root: new[root] for root in graph.roots} | results)


def specialize(graph: Graph, values: Mapping[str, Size]) -> Graph:
    """The graph with some symbols replaced."""

    def replaced(value: Any) -> Any:
        match value:
            case Expr():
                return substitute(value, values)
            case TensorType():
                return value.substitute(values)
            case Graph():
                return specialize(value, values)
            case tuple():
                return tuple(map(replaced, value))
        return value

    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.with_operands(new, **{name: replaced(value) for name, value in node.attributes.items()})
    params = tuple(param for old in graph.params if isinstance(param := new[old], Param))
    return graph.mapped(new, params=params)

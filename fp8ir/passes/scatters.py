"""Writes to a few elements of an argument, such as a cache's, which must not copy the rest."""

from collections import Counter
from collections.abc import Iterator

from fp8ir.ir import Graph, Node, Opaque, Operand, Param, Result, Scatter, storage, with_nodes

_SCATTERS = ("index_copy", "index_put", "index_add", "index_fill", "scatter", "scatter_add", "masked_scatter")


def generate_scatters(graph: Graph) -> Graph:
    """Those that replace whole rows become ops that a generated kernel can store."""
    made: dict[Node, Opaque] = {}
    for value, call in _sole_scatters(graph):
        if call.target == "aten.index_copy.default" and len(call.args) == 4 and value.type.order is not None:
            made[value] = call
    if not made:
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = (node in made and _as_scatter(made[node], new)) or node.with_operands(new)
    return with_nodes(graph, new)


def _as_scatter(call: Opaque, new: dict[Node, Node]) -> Node | None:
    x, index, rows = (new[call.inputs[each.index]] for each in call.args if isinstance(each, Operand))
    axis = call.args[1]
    if (
        not isinstance(axis, int)
        or index.type.rank != 1
        or rows.type.rank != x.type.rank
        or 0 in (*x.shape, *rows.shape)
    ):
        return None
    axis %= x.type.rank
    fits = rows.shape == (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return Scatter(x, index, rows, axis, location=call.location) if fits else None


def update_in_place(graph: Graph) -> Graph:
    """PyTorch does the others. This is the last step of a plan, because after it the order of the ops matters."""
    new: dict[Node, Node] = {}
    for _, call in _sole_scatters(graph):
        namespace, name, overload = call.target.split(".")
        new[call] = call.replace(target=f"{namespace}.{name}_.{overload}")
    if not new:
        return graph
    for node in graph.nodes:
        new[node] = new.get(node, node).with_operands(new)
    return with_nodes(graph, new)


def _sole_scatters(graph: Graph) -> Iterator[tuple[Result, Opaque]]:
    """The updates that scatter into their own parameter, whose old values nothing else needs."""
    returned = Counter(storage(result)[0] for result in set(graph.results))
    for number, position in graph.updates:
        param, value = graph.params[position], graph.results[number]
        if isinstance(value, Result) and isinstance(call := value.source, Opaque) and value.type == param.type:
            unseen = not returned[param] and returned[value] == 1
            if unseen and _is_only_scatter(graph, call, param):
                yield value, call


def _is_only_scatter(graph: Graph, call: Opaque, param: Param) -> bool:
    if graph.users[param] != [call] or call.inputs.count(param) != 1:
        return False
    namespace, name, _ = call.target.split(".")
    return namespace == "aten" and name in _SCATTERS and call.args[:1] == (Operand(call.inputs.index(param)),)

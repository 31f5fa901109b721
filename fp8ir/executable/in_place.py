"""A write to a few elements of an argument, such as a cache's, that PyTorch then does without copying the rest."""

from fp8ir.ir import Graph, Node, Opaque, Operand, Param, Result, storage, with_nodes

_SCATTERS = ("index_copy", "index_put", "index_add", "index_fill", "scatter", "scatter_add", "masked_scatter")


def update_in_place(graph: Graph) -> Graph:
    """The last step of a plan, because after it the order of the ops matters."""
    returned = [storage(result)[0] for result in graph.results]
    new: dict[Node, Node] = {}
    for number, position in graph.updates:
        param, value = graph.params[position], graph.results[number]
        if isinstance(value, Result) and value.type == param.type and _is_only_scatter(graph, value.source, param):
            assert isinstance(value.source, Opaque)
            if param not in returned and returned.count(value) == 1:
                namespace, name, overload = value.source.target.split(".")
                new[value.source] = value.source.replace(target=f"{namespace}.{name}_.{overload}")
    if not new:
        return graph
    for node in graph.nodes:
        new[node] = new.get(node, node).with_operands(new)
    return with_nodes(graph, new)


def _is_only_scatter(graph: Graph, node: Node, param: Param) -> bool:
    """Whether the node scatters into the parameter, whose old values nothing else reads."""
    if not isinstance(node, Opaque) or graph.users[param] != [node] or node.inputs.count(param) != 1:
        return False
    namespace, name, _ = node.target.split(".")
    return namespace == "aten" and name in _SCATTERS and node.args[:1] == (Operand(node.inputs.index(param)),)

"""A graph as primitives alone, for the backends that run one op at a time."""

from collections.abc import Sequence

from fp8ir.ir import Composite, Constant, Fusion, Graph, Map, Node, Opaque, Param, Result, View


def as_primitives(graph: Graph) -> Graph:
    """The same graph with each composite expanded and each fusion opened."""
    return graph.mapped(_inline(graph, graph.params))


def _inline(graph: Graph, arguments: Sequence[Node]) -> dict[Node, Node]:
    new: dict[Node, Node] = dict(zip(graph.params, arguments, strict=True))
    opened: dict[Node, Sequence[Node]] = {}
    for node in graph.nodes:
        match node:
            case Param():
                pass
            case Result(source, index) if source in opened:
                new[node] = opened[source][index]
            case Fusion(inputs, body):
                inner = _inline(body, [new[operand] for operand in inputs])
                opened[node] = [inner[result] for result in body.results]
            case _:
                rebuilt = new[node] = node.with_operands(new)
                if isinstance(rebuilt, Composite):
                    opened[node], new[node] = rebuilt.expansion, rebuilt.expansion[0]
    return new


def is_step(node: Node) -> bool:
    """Whether a primitive takes work to run."""
    return not isinstance(node, Param | Result | View | Constant)


def describe(node: Node, name: str = "") -> str:
    """A step's line in `Program.kernels`."""
    name = name or (node.fn if isinstance(node, Map) else node.target if isinstance(node, Opaque) else node.mnemonic)
    return f"{name} -> {', '.join(result.brief for result in node.types) or 'nothing'}"

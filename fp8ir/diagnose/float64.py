"""A graph without its roundings: what the program would give in float64."""

from fp8ir.ir import (
    Bitcast,
    Cast,
    Constant,
    DType,
    Expr,
    Graph,
    Map,
    Matmul,
    Node,
    Opaque,
    Param,
    apply,
    cast,
    located,
    spread,
)


def in_float64(graph: Graph) -> Graph:
    """Of a graph of primitives. PyTorch's ops keep their types, and so do scales that are powers of two."""
    wide: dict[Node, Node] = {}
    for node in graph.nodes:
        with located(node.location):
            new = _widened(node, wide)
            wide[node] = cast(new, DType.f64) if not isinstance(new, Opaque) and new.dtype.is_float else new
    return graph.mapped(wide, updates=())


def _widened(node: Node, wide: dict[Node, Node]) -> Node:
    match node:
        case Param():
            return node
        case Constant(value, of) if of.is_float and not isinstance(value, Expr):
            return Constant(of.round(value), DType.f64)
        case Cast(x, to) if to.is_float and to is not DType.e8m0:
            return cast(wide[x], DType.f64)
        case Map(to=to) if to.is_float:
            return node.with_operands(wide, to=DType.f64)
        case Matmul():
            sides = (node.a, node.scale_a, node.block_a), (node.b, node.scale_b, node.block_b)
            a, b = (apply("mul", wide[x], spread(wide[s], block, x.shape)) if s else wide[x] for x, s, block in sides)
            return Matmul(a, b, ends=node.ends and wide[node.ends])
        case Opaque() | Bitcast():
            narrow = {x: wide[x] if isinstance(x, Opaque) else cast(wide[x], x.dtype) for x in node.operands}
            return node.with_operands(narrow)
    return node.with_operands(wide)

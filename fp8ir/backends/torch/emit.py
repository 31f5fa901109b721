"""Each primitive as a PyTorch expression."""

from fp8ir.backends.primitives import as_primitives
from fp8ir.backends.torch.idioms import lower_amax, lower_idiom
from fp8ir.backends.torch.matmul import lower_matmul, lower_rounded_matmul
from fp8ir.backends.torch.opaque import lower_opaque
from fp8ir.backends.torch.pointwise import converted, lower_constant, lower_map
from fp8ir.backends.torch.views import lower_view
from fp8ir.backends.torch.writer import Code, Module, Writer, format_dtype, is_row_major
from fp8ir.ir import (
    ALL,
    Bitcast,
    Cast,
    Concat,
    Constant,
    Expand,
    Gather,
    Graph,
    Iota,
    Map,
    Matmul,
    Node,
    Opaque,
    Reduce,
    Reduction,
    Relayout,
    Result,
    Target,
    View,
)

_REDUCERS = {Reduction.SUM: "sum", Reduction.MAX: "amax", Reduction.MIN: "amin"}


def emit(graph: Graph, target: Target) -> Module:
    writer = Writer(as_primitives(graph), target, _lower)
    for node in writer.graph.nodes:
        writer.name(node)
    return writer.finish()


def _lower(writer: Writer, node: Node) -> str | Code | Node:
    if isinstance(node, Opaque):
        return lower_opaque(writer, node)
    name, shape = writer.name, writer.sizes(node.shape)
    if 0 in node.shape or (isinstance(node, Reduce | Matmul) and any(0 in x.shape for x in node.operands)):
        return f"torch.zeros({shape}, dtype={format_dtype(node.dtype)}, device=device)"
    if isinstance(node, Cast | Map) and (call := lower_rounded_matmul(writer, node) or lower_idiom(writer, node)):
        return call
    match node:
        case Result(source, index):
            return f"{name(source)}[{index}]"
        case Constant():
            return lower_constant(writer, node)
        case Cast(x, to, overflow):
            copy = f"{name(x)}.clone()" if x.dtype is to and not to.is_fp8 else None
            return _dense(node, copy or converted(name(x), x.dtype, to, overflow))
        case Bitcast(x, to):
            return f"{name(x)}.view({format_dtype(to)}).clone(memory_format=torch.contiguous_format)"
        case Iota(size):
            return f"torch.arange({writer.size(size)}, device=device)"
        case Gather(x, index):
            return f"runtime.gather({name(x)}, {name(index)})"
        case Map():
            return _dense(node, lower_map(writer, node))
        case Matmul():
            return lower_matmul(writer, node)
        case Reduce():
            return lower_amax(writer, node) or _dense(node, _reduce(writer, node))
        case Expand(x, block):
            return f"runtime.expand_blocks({name(x)}, {block}, {shape})"
        case Concat(parts, axis):
            return _dense(node, f"torch.cat([{', '.join(map(name, parts))}], {axis})")
        case Relayout(x):
            return f"runtime.copy({name(x)}, {writer.sizes(node.type.strides)})"
        case View():
            return lower_view(writer, node)
    raise TypeError(f"{node} is not a primitive")


def _dense(node: Node, text: str) -> str:
    """PyTorch gives a result its operands' order of axes, where the IR gives row-major."""
    return text if all(map(is_row_major, node.operands)) else f"{text}.contiguous()"


def _reduce(writer: Writer, node: Reduce) -> str:
    x, reducer = writer.name(node.x), _REDUCERS[node.kind]
    if all(step == 1 for step in node.block):
        return f"({x} + 0.0)" if node.kind is Reduction.SUM and node.dtype.is_float else f"{x}.clone()"
    if all(step in (1, ALL) for step in node.block):
        arguments = f"{tuple(axis for axis, step in enumerate(node.block) if step is ALL)}, keepdim=True"
    else:
        x = f"runtime.blocks({x}, {node.block}, zeros={node.kind is Reduction.SUM})"
        arguments = str(tuple(range(1, 2 * len(node.block), 2)))
    if node.kind is not Reduction.SUM:
        return f"{x}.{reducer}({arguments})"
    wide = node.dtype.wide
    return converted(f"{x}.{reducer}({arguments}, dtype={format_dtype(wide)})", wide, node.dtype)

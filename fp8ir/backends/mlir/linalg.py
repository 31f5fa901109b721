"""A graph as a module of `linalg`, `tensor`, `arith`, `math` and `func`. Its tensors are values, without layouts."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from fp8ir.backends.mlir import scalars
from fp8ir.backends.mlir.casts import convert
from fp8ir.backends.mlir.scalars import Code, Scalar, indented, maximum, minimum, where
from fp8ir.backends.mlir.simplify import RULES
from fp8ir.backends.mlir.writer import Access, Tensor, Writer, extract, loop_index, loops, quoted, tensor_type
from fp8ir.backends.primitives import as_primitives
from fp8ir.ir import (
    ALL,
    POINTWISE,
    Bitcast,
    Broadcast,
    Cast,
    Concat,
    Constant,
    DType,
    Expand,
    Expr,
    Fp8irError,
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
    Reshape,
    Shape,
    Size,
    Slice,
    Transpose,
    rewrite,
)
from fp8ir.ir.mlir import ELEMENT_TYPES
from fp8ir.ir.size import product

_REDUCERS: dict[Reduction, Callable[[Scalar, Scalar], Scalar]] = {
    Reduction.SUM: operator.add,
    Reduction.MAX: maximum,
    Reduction.MIN: minimum,
}


class Module(NamedTuple):
    text: str
    size_arguments: tuple[str, ...]
    """The symbols that `@main` takes as `index` values, after its tensors."""


def write_module(graph: Graph, locations: bool = False) -> Module:
    graph = rewrite(as_primitives(graph), RULES)
    function = _Function(graph)
    for node in graph.nodes[len(graph.params) :]:
        if isinstance(node, Opaque):
            message = f"linalg cannot express {node.target}, which runs in PyTorch. Move it out of the function."
            raise Fp8irError(message, node.location)
        place = node.location if locations else None
        function.location = f" loc({quoted(place.file)}:{place.line}:0)" if place else ""
        function.add(node)
    results = [function.tensor(result) for result in graph.results]
    types = ", ".join(x.type for x in results)
    arguments = [
        f"{x.name}: {x.type} loc({quoted(p.name)})" for x, p in zip(function.params, graph.params, strict=True)
    ]
    arguments += [f"{value}: index loc({quoted(name)})" for name, value in function.size_arguments.items()]
    lines = [
        f"func.func @main({', '.join(arguments)}) -> ({types}) attributes {{llvm.emit_c_interface}} {{",
        *indented([*function.code.lines, f"return {', '.join(x.name for x in results)} : {types}".rstrip(" :")]),
        "}",
        *(line for text in function.code.functions.values() for line in text.split("\n")),
    ]
    return Module(
        "\n".join([f"module @{quoted(graph.name or 'graph')} {{", *indented(lines), "}"]),
        tuple(function.size_arguments),
    )


class _Function(Writer):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.params)
        self._tensors: dict[Node, Tensor] = dict(zip(graph.params, self.params, strict=True))

    def add(self, node: Node) -> None:
        if 0 in node.shape:
            self._tensors[node] = self.empty(node.dtype, node.shape)
        elif not isinstance(node, Constant):
            self._tensors[node] = self._lower(node)

    def tensor(self, node: Node) -> Tensor:
        """A constant becomes a tensor only where a scalar will not do."""
        if isinstance(node, Constant) and node not in self._tensors:
            self._tensors[node] = self.filled(self._scalar(self.code, node, node.dtype), node.dtype, ())
        return self._tensors[node]

    def _scalar(self, code: Code, node: Constant, to: DType) -> Scalar:
        if isinstance(node.value, Expr):
            value = Scalar(code, self.size(node.value).name, "index").to("index_cast", "i64")
            return convert(convert(value, DType.i64, node.dtype), node.dtype, to)
        number = node.dtype.round(node.value)
        exact = to if to is to.wide and to.holds(node.dtype) else node.dtype.wide
        return convert(code.constant(number, exact.name), exact, to)

    def _stretched(self, x: Node, shape: Shape) -> Access:
        """With NumPy's broadcasting."""
        axes = enumerate(x.shape, len(shape) - x.type.rank)
        return Access(self.tensor(x), [f"d{axis}" if size == shape[axis] else "0" for axis, size in axes])

    def _from_one(self, node: Node, x: Access, body: Callable[[Scalar], Scalar] = lambda element: element) -> Tensor:
        return self.elementwise([x], node.dtype, node.shape, lambda _, element: body(element))

    def _lower(self, node: Node) -> Tensor:
        match node:
            case Relayout(x):
                return self.tensor(x)
            case Broadcast(x, shape):
                return self._from_one(node, self._stretched(x, shape))
            case Cast(x, to, overflow):
                return self._from_one(node, self._stretched(x, x.shape), lambda v: convert(v, x.dtype, to, overflow))
            case Bitcast(x, to):
                op = "extui" if x.dtype is DType.i1 else "bitcast"
                bits = f"i{8 * to.itemsize}"
                whole = self._stretched(x, x.shape)
                return self._from_one(node, whole, lambda v: v.to(op, bits).to("bitcast", ELEMENT_TYPES[to]))
            case Transpose(x, permutation):
                indices = [f"d{permutation.index(axis)}" for axis in range(x.type.rank)]
                return self._from_one(node, Access(self.tensor(x), indices))
            case Expand(x, block):
                indices = ["0" if step is ALL else f"d{axis} floordiv {step}" for axis, step in enumerate(block)]
                return self._from_one(node, Access(self.tensor(x), indices))
            case Iota():
                return self.elementwise([], DType.i64, node.shape, lambda c: loop_index(c, 0).to("index_cast", "i64"))
            case Reshape(x, shape):
                return self._reshape(self.tensor(x), shape)
            case Slice(x, axis, start, _, step):
                source, window = self.tensor(x), self._window(node.shape, axis, start, step)
                text = (
                    f"tensor.extract_slice {source.name}{window} : {source.type} to {tensor_type(x.dtype, node.shape)}"
                )
                return self.define(text, node.dtype, node.shape)
            case Concat():
                return self._concat(node)
            case Gather():
                return self._gather(node)
            case Map():
                return self._map(node)
            case Reduce():
                return self._reduce(node)
            case Matmul():
                return self._matmul(node)
        raise TypeError(f"{node} is not a primitive")

    def _reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """By way of one axis."""

        def group(sizes: Shape) -> list[list[int]]:
            return [list(range(len(sizes)))] if sizes else []

        def change(x: Tensor, to: Shape) -> Tensor:
            if len(x.shape) == len(to):
                return x
            if len(x.shape) > len(to):
                text = f"tensor.collapse_shape {x.name} {group(x.shape) if to else []}"
            else:
                text = f"tensor.expand_shape {x.name} {group(to) if x.shape else []} output_shape {self.sizes(to)}"
            return self.define(f"{text} : {x.type} into {tensor_type(x.dtype, to)}", x.dtype, to)

        return change(change(x, (product(shape),)), shape)

    def _window(self, shape: Shape, axis: int, start: Size, step: int = 1) -> str:
        starts = [start if each == axis else 0 for each in range(len(shape))]
        steps = [step if each == axis else 1 for each in range(len(shape))]
        return " ".join(map(self.sizes, (starts, shape, steps)))

    def _concat(self, node: Concat) -> Tensor:
        whole = self.empty(node.dtype, node.shape)
        start: Size = 0
        for part in (self.tensor(part) for part in node.parts if 0 not in part.shape):
            window = self._window(part.shape, node.axis, start)
            text = f"tensor.insert_slice {part.name} into {whole.name}{window} : {part.type} into {whole.type}"
            whole, start = self.define(text, node.dtype, node.shape), start + part.shape[node.axis]
        return whole

    def _gather(self, node: Gather) -> Tensor:
        x, rank = self.tensor(node.x), node.index.type.rank
        last = self.size(x.shape[0] - 1)

        def body(code: Code, index: Scalar) -> Scalar:
            row = minimum(maximum(convert(index, node.index.dtype, DType.i64).to("index_cast", "index"), 0), last)
            return extract(code, x, [row, *(loop_index(code, loop) for loop in range(rank, node.type.rank))])

        return self.elementwise([Access(self.tensor(node.index), loops(rank))], node.dtype, node.shape, body)

    def _map(self, node: Map) -> Tensor:
        row, wide = POINTWISE[node.fn], node.compute_dtype
        working = DType.f64 if row.transcendental else wide
        read_as = [DType.i1] * (row.arity - len(node.numbers)) + [working] * len(node.numbers)
        tensors = [arg for arg in dict.fromkeys(node.args) if not isinstance(arg, Constant)]

        def body(code: Code, *elements: Scalar) -> Scalar:
            given = dict(zip(tensors, elements, strict=True))
            operands = {
                name: self._scalar(code, arg, to) if isinstance(arg, Constant) else convert(given[arg], arg.dtype, to)
                for name, arg, to in zip("xyz", node.args, read_as, strict=False)
            }
            result: Scalar = eval(row.mlir.format(*operands), dict(vars(scalars)), operands)
            return result if result.type == "i1" else convert(convert(result, working, wide), wide, node.to)

        return self.elementwise([self._stretched(x, node.shape) for x in tensors], node.dtype, node.shape, body)

    def _reduce(self, node: Reduce) -> Tensor:
        kept = [axis for axis, step in enumerate(node.block) if step is not ALL]
        start = self._scalar(self.code, node.identity, node.dtype)
        out = self.filled(start, node.dtype, tuple(node.shape[axis] for axis in kept))
        if 0 not in node.x.shape:
            x, combine = self._stretched(node.x, node.x.shape), _REDUCERS[node.kind]
            totals = Access(out, [f"d{axis}" for axis in kept])
            out = self.generic([x], totals, node.type.rank, lambda _, element, total: combine(total, element))
        return self._reshape(out, node.shape)

    def _matmul(self, node: Matmul) -> Tensor:
        """The loop over N is innermost, so that it reads and writes along rows."""
        zeros = self.filled(self.code.constant(0, "f64"), DType.f64, node.shape)
        if 0 in node.b.shape:
            return zeros
        count = node.type.rank + 1
        *batch, m, k, n = loops(count)
        a, out = Access(self.tensor(node.a), [*batch, m, k]), Access(zeros, [*batch, m, n])
        b = Access(self.tensor(node.b), [*batch, k, n])
        if node.ends is None:
            return self.generic([a, b], out, count, lambda _, x, y, total: total + x * y)
        groups = self._groups(node.ends, node.a.shape[0 if node.groups_rows else -1])
        last = self.size(node.b.shape[0] - 1)

        def by_rows(code: Code, x: Scalar, group: Scalar, total: Scalar) -> Scalar:
            group = group.to("index_cast", "index")
            y = extract(code, b.tensor, [minimum(group, last), loop_index(code, 1), loop_index(code, 2)])
            return where(group <= last, total + x * y, total)

        def along_k(code: Code, x: Scalar, y: Scalar, group: Scalar, total: Scalar) -> Scalar:
            return where(group.to("index_cast", "index") == loop_index(code, 0), total + x * y, total)

        if node.groups_rows:
            return self.generic([a, Access(groups, [m])], out, count, by_rows)
        return self.generic([a, b, Access(groups, [k])], out, count, along_k)

    def _groups(self, ends: Node, size: Size) -> Tensor:
        """For each position, the first group that ends after it, or else the number of groups."""

        def body(code: Code, end: Scalar, first: Scalar) -> Scalar:
            position, group = (loop_index(code, loop).to("index_cast", "i64") for loop in (0, 1))
            return where(convert(end, ends.dtype, DType.i64) > position, minimum(first, group), first)

        none = self.filled(self.size(ends.shape[0]).to("index_cast", "i64"), DType.i64, (size,))
        return self.generic([Access(self.tensor(ends), ["d1"])], Access(none, ["d0"]), 2, body)

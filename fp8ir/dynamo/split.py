"""A graph of ATen calls, cut into pieces around the ops that a traced function cannot hold."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from fp8ir.dynamo.nodes import device_of, inputs_of, is_view, value_of
from fp8ir.dynamo.piece import Compile, Piece, plan_ahead, symbolic_expression
from fp8ir.frontend.build import COLLECTIVES
from fp8ir.frontend.tensors import TORCH_DTYPES
from fp8ir.ir import Fp8irError

aten = torch.ops.aten
_STRIDED = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy)


def stays_in_pytorch(node: fx.Node, device: torch.device) -> bool:
    """Attention, collectives, control flow, sizes that depend on values, other devices, and other dtypes."""
    op = node.target
    if op is operator.getitem:
        return stays_in_pytorch(node.all_input_nodes[0], device)
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in COLLECTIVES or op.overloadpacket in _STRIDED:
        return True
    if "_scaled_dot_product_" in str(op):  # a cut here makes a model's layers equal pieces, and frees memory by layer
        return True
    results = [leaf for leaf in tree_leaves(value_of(node)) if leaf is not None]
    if not results or not all(map(torch.is_tensor, results)) or "batch_norm" in str(op):
        return True
    if op._schema.is_mutable and op is not aten.copy_.default:
        return True
    operands = [leaf for x in node.all_input_nodes for leaf in tree_leaves(value_of(x))]
    tensors = [x for x in (*results, *operands) if isinstance(x, torch.Tensor)]
    if any(x.dtype not in TORCH_DTYPES.values() or x.layout != torch.strided for x in tensors):
        return True
    if any(x.device != device for x in results) or any(x.device != device and x.dim() for x in tensors):
        return True
    numbers = [x for x in operands if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)]
    return any(not isinstance(x, torch.SymInt) for x in numbers) or bool(free_unbacked_symbols([*tensors, *numbers]))


def split(module: fx.GraphModule, compile: Compile) -> Callable[[list[Any]], Any]:
    """A function of the list of inputs, which it empties so that each is freed after its last use.

    Views and arithmetic on sizes cost nothing, so each piece repeats those that it needs. Equal pieces are one.
    """
    graph = module.graph
    _write_early(graph)
    device = device_of(graph)

    def is_repeated(node: fx.Node) -> bool:
        return _is_size(node) or (is_view(node) and not stays_in_pytorch(node, device))

    outer = _Copy(is_repeated)
    listed = outer.graph.placeholder("inputs")
    for position, node in enumerate(inputs_of(graph)):
        outer.nodes[node] = outer.graph.call_function(operator.getitem, (listed, position))
    outer.graph.call_method("clear", (listed,))
    for node in graph.find_nodes(op="get_attr"):
        outer.add(node)

    symbols = {size: node for node in inputs_of(graph) if (size := symbolic_expression(value_of(node))) is not None}
    pieces: dict[Hashable, Piece] = {}
    calls = [node for node in graph.nodes if node.op == "call_function" and not is_repeated(node)]
    for in_pytorch, run in groupby(calls, lambda node: stays_in_pytorch(node, device)):
        if in_pytorch:
            for node in run:
                outer.add(node)
            continue
        inner = _Copy(is_repeated)
        results = inner.outline(list(run), symbols)
        part = fx.GraphModule(module, inner.graph)
        key = part.code, str([getattr(value_of(x), "shape", value_of(x)) for x in inner.inputs])
        piece = pieces.setdefault(key, Piece(part, compile))
        call = outer.graph.call_function(piece.__call__, tuple(map(outer.find, inner.inputs)))
        for position, node in enumerate(results):
            outer.nodes[node] = outer.graph.call_function(operator.getitem, (call, position))
    outer.add(graph.output_node())
    for piece in pieces.values():
        with suppress(Fp8irError):  # the call then runs it in PyTorch, and says why
            plan_ahead(piece.sized_by_examples())
    return fx.GraphModule(module, outer.graph).forward


def _is_size(node: fx.Node) -> bool:
    """Arithmetic on sizes that are known before the graph runs."""
    value = value_of(node)
    is_number = isinstance(value, int | torch.SymInt | torch.SymFloat | torch.SymBool)
    is_computed = node.op == "call_function" and node.target is not operator.getitem
    return is_number and is_computed and not free_unbacked_symbols(value) and not node.is_impure()


class _Copy:
    """A new graph. What its nodes read is computed again if it `is_repeated`, and else is one of its `inputs`."""

    def __init__(self, is_repeated: Callable[[fx.Node], bool]) -> None:
        self.graph, self.is_repeated = fx.Graph(), is_repeated
        self.nodes: dict[fx.Node, fx.Node] = {}
        self.inputs: list[fx.Node] = []

    def add(self, node: fx.Node) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.find)
        return self._note(node, self.graph.create_node(node.op, node.target, args, kwargs, f"v{len(self.nodes)}"))

    def find(self, node: fx.Node) -> fx.Node:
        if node in self.nodes:
            return self.nodes[node]
        if self.is_repeated(node):
            return self.add(node)
        with self.graph.inserting_after(self.nodes[self.inputs[-1]]) if self.inputs else self.graph.inserting_before():
            self.inputs.append(node)
            return self._note(node, self.graph.placeholder(f"v{len(self.nodes)}"))

    def outline(self, members: Sequence[fx.Node], symbols: dict[Any, fx.Node]) -> list[fx.Node]:
        """Copy the members, and give those that are needed elsewhere, which become the results."""
        for node in members:
            self.add(node)
        for x in list(self.inputs):
            for size in filter(None, map(symbolic_expression, getattr(value_of(x), "shape", ()))):
                for name in sorted(size.free_symbols & symbols.keys(), key=str):
                    self.find(symbols[name])
        inside = set(members)
        results = [node for node in members if not inside.issuperset(_readers(node, self.is_repeated))]
        self.graph.output(tuple(map(self.find, results)))
        return results

    def _note(self, node: fx.Node, copy: fx.Node) -> fx.Node:
        copy.meta, self.nodes[node] = dict(node.meta), copy
        return copy


def _readers(node: fx.Node, through: Callable[[fx.Node], bool] = is_view) -> Iterator[fx.Node]:
    """Of a node, and of its views."""
    for user in node.users:
        yield from _readers(user, through) if through(user) else [user]


def _write_early(graph: fx.Graph) -> None:
    """AOTAutograd writes to inputs last. Next to its value, a write is in the same piece, and can be done in place."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, value = write.args[:2]
        if target.op != "placeholder" or value.op != "call_function" or is_view(value):
            continue
        old, new = value_of(target), value_of(value)
        alike = old.dtype == new.dtype and old.device == new.device
        alike = alike and statically_known_true(sym_eq((old.shape, old.stride()), (new.shape, new.stride())))
        is_free = all(order[reader] <= order[value] for reader in _readers(target) if reader is not write)
        if alike and is_free and not write.users and graph.output_node() not in _readers(value):
            value.append(write)
            value.replace_all_uses_with(target, lambda user: user is not write)  # noqa: B023

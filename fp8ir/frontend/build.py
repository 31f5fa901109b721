"""From recorded steps to a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fp8ir.frontend.aten import Call, rule_for
from fp8ir.frontend.aten.views import dense_like
from fp8ir.frontend.errors import Refused, Untraceable
from fp8ir.frontend.memory import Memory, Window
from fp8ir.frontend.record import Input, Step, Value
from fp8ir.frontend.sizes import TokenSizes
from fp8ir.frontend.tensors import alignment, dtype_of
from fp8ir.ir import (
    Fp8irError,
    Graph,
    Layout,
    Node,
    Opaque,
    Operand,
    Param,
    Relayout,
    TensorType,
    TorchValue,
    located,
    results_of,
    storage,
)
from fp8ir.ir.errors import current_location

COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem")
"""The namespaces of ops whose results are not there yet when they return."""
_TORCH_VALUES = {torch.device: "device", torch.layout: "layout", torch.memory_format: "memory_format"}


class Builder:
    """Everything runs on `device`: the first input's that is not the CPU. A value's own device decides its rounding."""

    def __init__(self, sizes: TokenSizes, inputs: Sequence[Input], names: Sequence[str]) -> None:
        self._sizes, self._inputs = sizes, inputs
        devices = (entry.value.device for entry in inputs)
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self._params = [Param(name, self._input_type(entry)) for name, entry in zip(names, inputs, strict=True)]
        self._windows = {entry.value: Window.fresh(param) for entry, param in zip(inputs, self._params, strict=True)}
        self._last_effect: Node | None = None

    def add(self, step: Step) -> None:
        operands = [leaf for leaf in tree_leaves((step.args, step.kwargs)) if isinstance(leaf, Value)]
        if strays := {result.device for result in step.results} - {self.device, torch.device("cpu")}:
            message = f"{step.op} gives a tensor on {strays.pop()}, where no input is. Move the inputs there."
            raise Untraceable(message, step.location)
        with located(step.location):
            nodes = self._lower(step, operands)
            if step.op is torch.ops.aten.copy_.default:
                self._windows[operands[0]].write(nodes[0])
                return
        viewed = {operand.storage: self._windows[operand] for operand in operands}
        for value, node in zip(step.results, nodes, strict=True):
            source = viewed.get(value.storage)
            self._windows[value] = Window(source.memory, source.base, node) if source else Window.fresh(node)

    def finish(self, name: str, outputs: Sequence[Value]) -> Graph:
        """The results are the outputs, and then the new contents of each input that was written."""
        owners: dict[Node, Memory | None] = dict.fromkeys(self._params)
        written = []
        for index, (entry, param) in enumerate(zip(self._inputs, self._params, strict=True)):
            memory = self._windows[entry.value].memory
            if memory.contents is not param:
                written += [] if entry.is_literal else [index]
            elif not entry.is_literal:
                owners[param] = memory
        values = [*outputs, *(self._inputs[index].value for index in written)]
        results = {value: self._result(value, owners) for value in dict.fromkeys(values)}
        updates = tuple(enumerate(written, len(outputs)))
        return Graph(name, tuple(self._params), tuple(map(results.__getitem__, values)), updates, self._last_effect)

    def _result(self, value: Value, owners: dict[Node, Memory | None]) -> Node:
        """With eager's order of axes, and sharing memory only with what it shares memory with in eager."""
        window, eager = self._windows[value], self._type(value)
        node = window.read()
        shared = owners.setdefault(storage(node)[0], window.memory) is not window.memory
        if shared or node.type.strides not in (eager.strides, dense_like(eager).strides):
            return Relayout(node, dense_like(eager).strides, location=node.location)
        return node

    def _type(self, value: Value) -> TensorType:
        shape, strides = (tuple(map(self._sizes.settled, sizes)) for sizes in (value.shape, value.strides))
        return TensorType(dtype_of(value.dtype), shape, Layout(strides))

    def _input_type(self, entry: Input) -> TensorType:
        eager = self._type(entry.value)
        if entry.value.device != self.device:  # a copy is passed
            return TensorType.dense(eager.dtype, eager.shape)
        return TensorType(eager.dtype, eager.shape, Layout(eager.strides, alignment(entry.tensor)))

    def _lower(self, step: Step, operands: Sequence[Value]) -> list[Node]:
        types = tuple(map(self._type, step.results))
        nodes = None
        if types and (rule := rule_for(step.op)):
            on_host = (operand for operand in operands if operand.device.type == "cpu" and not operand.shape)
            call = Call(types, step.results[0].device.type != "cpu", frozenset(map(self._for_rule, on_host)))
            kwargs = {name: self._for_rule(value) for name, value in step.kwargs.items()}
            args = self._for_rule(step.args)
            try:
                nodes = rule(call, *args, **kwargs)
            except Fp8irError as error:
                raise Refused(error.message, error.location) from None
        nodes = nodes if isinstance(nodes, list) else [nodes] * len(types)
        if None in nodes or not types:
            in_torch = results_of(self._opaque(step, operands, types))
            nodes = [ours or theirs for ours, theirs in zip(nodes, in_torch, strict=True)]
        for node, eager in zip(nodes, types, strict=True):
            if (node.dtype, node.shape) != (eager.dtype, eager.shape):
                message = f"{step.op} gives {eager.brief} in PyTorch but {node.type.brief} here. Pass dynamic=False."
                raise Untraceable(message, step.location)
        return nodes

    def _for_rule(self, argument: Any) -> Any:
        match argument:
            case Value():
                return self._windows[argument].read()
            case list() | tuple():
                return [self._for_rule(item) for item in argument]
            case torch.SymInt():
                return self._sizes.settled(argument)
            case torch.SymFloat() | torch.SymBool() | complex():
                raise Untraceable(f"the IR cannot express {argument}. Pass a real number.", current_location())
        return argument

    def _opaque(self, step: Step, operands: Sequence[Value], types: tuple[TensorType, ...]) -> Node:
        target = str(step.op)
        if step.op.namespace in COLLECTIVES:
            raise Untraceable(f'{step.op} is a collective. Use torch.compile(backend="fp8ir").', step.location)
        if step.op.is_view:
            target = _copying_form(step)
        placed = [*step.results, *(operand for operand in operands if operand.shape)]
        if any(value.device != self.device for value in placed) and step.op.overloadpacket is not torch.ops.aten.index:
            raise Untraceable(f"{step.op} runs on the CPU amid {self.device} work. Move it there.", step.location)
        inputs: list[Node] = []

        def convert(argument: Any) -> Any:
            match argument:
                case Value():
                    inputs.append(self._in_eager_layout(argument))
                    return Operand(len(inputs) - 1)
                case list() | tuple():
                    return tuple(map(convert, argument))
                case torch.dtype():
                    return dtype_of(argument)
                case torch.device() | torch.layout() | torch.memory_format():
                    return TorchValue(_TORCH_VALUES[type(argument)], str(argument).removeprefix("torch."))
                case None | int() | float() | str() | torch.SymInt():
                    return self._for_rule(argument)
            kind = type(argument).__name__
            raise Untraceable(f"a graph cannot hold the {kind} given to {step.op}. Leave it out.", step.location)

        args, kwargs = convert(step.args), convert(tuple(step.kwargs.items()))
        # What another library's op does besides giving results is unknown.
        effect = not types or step.op.namespace != "aten" or torch.Tag.nondeterministic_seeded in step.op.tags
        after = self._last_effect if effect else None
        node = Opaque(tuple(inputs), target, args, kwargs, tuple(map(dense_like, types)), effect, after)
        if effect:
            self._last_effect = node
        return node

    def _in_eager_layout(self, value: Value) -> Node:
        """An op may refuse another layout, or draw random numbers in the order of memory."""
        node, eager = self._windows[value].read(), self._type(value)
        return node if eager.order is None or node.type.strides == eager.strides else Relayout(node, eager.strides)


def _copying_form(step: Step) -> str:
    """An opaque op's results are new memory. `as_strided` is apart, for it may reach outside its operand."""
    namespace, name, overload = str(step.op).split(".")
    if name == "as_strided" or not hasattr(getattr(getattr(torch.ops, namespace), f"{name}_copy", None), overload):
        raise Untraceable(f"the IR lacks the view {step.op}. Use reshape, permute and slices.", step.location)
    return f"{namespace}.{name}_copy.{overload}"


def refuse_opaque(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node, Opaque):
            message = f"the IR lacks {node.target}. Use other ops, or drop strict=True to let PyTorch run this one."
            raise Fp8irError(message, node.location)

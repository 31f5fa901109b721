"""What Dynamo and AOTAutograd have noted on the nodes of an FX graph."""

import operator
import re
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from fp8ir.ir import Location

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_PACKAGES = tuple(path.removesuffix("__init__.py") for path in (torch.__file__, __file__.rpartition("dynamo")[0]))


def value_of(node: fx.Node) -> Any:
    """Its fake tensor or symbolic number, or a container of these. None if it gives nothing."""
    return node.meta.get("val", node.meta.get("example_value"))


def hint(value: Any) -> Any:
    """A symbolic integer's value in the call that is being compiled."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def may_be_written(node: fx.Node) -> bool:
    """Anywhere in a graph from Dynamo, whose fake tensors have counted the writes. A `.data` counts its own."""
    memory = {tensor.untyped_storage()._cdata for tensor in tensors_of(node)}
    datas = node.graph.find_nodes(op="call_function", target=torch._C._autograd._get_data_attr, sort=False)  # type: ignore[attr-defined]
    aliases = (x for each in (node, *datas) for x in tensors_of(each) if x.untyped_storage()._cdata in memory)
    return any(tensor.is_inference() or tensor._version for tensor in aliases)


def inputs_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def device_of(graph: fx.Graph) -> torch.device:
    """The first that is not the CPU."""
    devices = (tensor.device for node in graph.nodes for tensor in tensors_of(node))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def is_view(node: fx.Node) -> bool:
    """Of a graph of ATen calls."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target is torch.ops.aten._unsafe_view.default or getattr(node.target, "is_view", False)


def location_of(node: fx.Node) -> Location | None:
    """The innermost line that is neither PyTorch's nor fp8ir's."""
    frames = reversed(_FRAME.findall(node.stack_trace or ""))
    return next((Location(file, int(line)) for file, line in frames if not file.startswith(_PACKAGES)), None)

"""What the forward graph saves for the backward graph, and in which layout."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition

from fp8ir.dynamo.nodes import inputs_of, tensors_of, value_of
from fp8ir.frontend import library
from fp8ir.frontend.tensors import CODE_DTYPES

aten = torch.ops.aten
_MATMULS = (library.matmul, aten._scaled_mm.default)
_TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default)


def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's cut of the fewest bytes. Codes are saved as tensor cores will read them, which spares a copy."""
    for node in joint.graph.nodes:  # else they would all be moved to the forward graph's end, far from their operands
        if node.meta.get("partitioner_tag") == "is_backward" and node.op == "call_function" and tensors_of(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
    # The ban is for what Inductor cannot fuse. With it, the float32 input of every quantizer would be saved.
    with torch._functorch.config.patch(ban_recompute_materialized_backward=False):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    output: Any = forward.graph.output_node()
    results, returned = list(output.args[0]), options["num_fwd_outputs"]
    saved = {node.name: at for at, node in enumerate(results) if at >= returned and node.op != "placeholder"}
    for node in inputs_of(backward.graph):
        codes = value_of(node)
        is_matrix = isinstance(codes, torch.Tensor) and codes.dtype in CODE_DTYPES and codes.dim() == 2
        if node.name in saved and is_matrix and set(_summed_axes(node)) == {0}:
            results[saved[node.name]] = _column_major(results[saved[node.name]])
            node.meta = node.meta | {"val": value_of(results[saved[node.name]])}
    output.args = (tuple(results),)
    forward.recompile()
    return forward, backward


def _summed_axes(node: fx.Node) -> Iterator[int | None]:
    """For each use of a matrix, the axis along which a matmul sums it. None stands for any other use."""
    for user in node.users:
        if user.target in _TRANSPOSES:
            swaps = user.target is aten.t.default or _swaps(user)
            yield from (1 - axis if swaps and axis is not None else axis for axis in _summed_axes(user))
        elif user.target is aten.clone.default:
            yield from _summed_axes(user)
        elif user.target in _MATMULS and node in user.args[:2]:
            yield from (1 - side for side in (0, 1) if user.args[side] is node)
        else:
            yield None


def _swaps(transpose: fx.Node) -> bool:
    axes: Any = transpose.args[1] if transpose.target is aten.permute.default else transpose.args[1:]
    first, second = (axis % 2 for axis in axes)
    return bool(first != second if transpose.target is aten.transpose.int else first == 1)


def _column_major(node: fx.Node) -> fx.Node:
    for op in aten.t.default, aten.clone.default, aten.t.default:
        options: dict[str, Any] = {"memory_format": torch.contiguous_format} if op is aten.clone.default else {}
        with node.graph.inserting_after(node), value_of(node).fake_mode:
            meta = node.meta | {"val": op(value_of(node), **options)}
            node = node.graph.call_function(op, (node,), options)
            node.meta = meta
    return node

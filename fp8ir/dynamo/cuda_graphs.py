"""`mode="reduce-overhead"`: calls are recorded and replayed by PyTorch's own trees of CUDA graphs."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import fx

from fp8ir.dynamo.nodes import inputs_of, tensors_of, value_of

Boxed: TypeAlias = Callable[[list[Any]], Any]
"""Takes the inputs as a list, which it may empty."""
Role: TypeAlias = Literal["inference", "forward", "backward"]


def only_gpu(graph: fx.Graph) -> int | None:
    """The index of the one GPU that holds every tensor that is read, if there is such a GPU."""
    read = [node for node in graph.nodes if node.users and isinstance(value_of(node), torch.Tensor)]
    devices = {tensor.device for node in read for tensor in tensors_of(node)}
    return devices.pop().index if [device.type for device in devices] == ["cuda"] else None


def replayed(
    call: Boxed, graph: fx.Graph, gpu: int, role: Role, static: Sequence[int], written: Collection[int]
) -> Boxed:
    """`static` inputs keep their addresses, and are never copied. A call that writes to any other is not recorded."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl  # it takes a second to import
    from torch._inductor.cudagraph_utils import get_placeholder_info

    recorded: Boxed | None = None

    def replay(inputs: list[Any]) -> Any:
        nonlocal recorded
        if recorded is None:  # the first inputs tell which are integers
            recorded = cudagraphify_impl(
                call,
                inputs,
                static,
                device_index=gpu,
                is_backward=role == "backward",
                is_inference=role == "inference",
                stack_traces=[getattr(result, "stack_trace", None) for result in results],
                placeholders=placeholders,
                mutated_input_idxs=tuple(written),
            )
        return recorded(inputs)

    results: Any = graph.output_node().args[0]
    placeholders = tuple(get_placeholder_info(graph))
    return replay


def after_replayed_forward(backward: Boxed, gpu: int) -> Boxed:
    """A backward graph that cannot be recorded still has to tell the trees that the forward's results are done with."""
    from torch._inductor.cudagraph_trees import get_manager

    def call(inputs: list[Any]) -> Any:
        if manager := get_manager(gpu, create_if_none_exists=False):
            manager.set_to_running_backward()
        return backward(inputs)

    return call


def marked_static(graph: fx.Graph) -> list[int]:
    """Of a graph from Dynamo: its parameters, its buffers, and what `mark_static_address` has marked."""
    marks = (node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") for node in inputs_of(graph))
    return [position for position, mark in enumerate(marks) if mark]


def reset() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()

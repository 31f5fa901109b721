"""The general way: AOTAutograd unwraps tensor subclasses and derives the backward graph. Both graphs are compiled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch._inductor.utils import count_tangents, get_first_incompatible_cudagraph_node

from fp8ir.dynamo import cuda_graphs
from fp8ir.dynamo.cuda_graphs import Boxed, Role
from fp8ir.dynamo.nodes import inputs_of
from fp8ir.dynamo.partition import partition
from fp8ir.dynamo.piece import Compile
from fp8ir.dynamo.split import split
from fp8ir.frontend.derivatives import DECOMPOSITIONS


def compile_through_aot(
    module: fx.GraphModule, examples: Sequence[Any], compile: Compile, with_cuda_graphs: bool
) -> Callable[..., Any]:
    forward_gpu: int | None = None

    def compile_graph(role: Role, part: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        nonlocal forward_gpu
        gpu = cuda_graphs.only_gpu(part.graph) if with_cuda_graphs else None
        if gpu is not None and (
            get_first_incompatible_cudagraph_node(part) or any(map(_higher_order_op_may_wait, part.graph.nodes))
        ):
            gpu = None
        if role != "backward":
            forward_gpu = gpu
        call = split(part, compile)
        if forward_gpu is not None and gpu is None:
            call = cuda_graphs.after_replayed_forward(call, forward_gpu)
        elif forward_gpu is not None:
            call = cuda_graphs.replayed(call, part.graph, forward_gpu, role, _static(role, part), _written(part.graph))
        boxed: Any = partial(call)
        boxed._boxed_call = True
        return boxed  # type: ignore[no-any-return]

    return aot_autograd(
        inference_compiler=partial(compile_graph, "inference"),
        fw_compiler=partial(compile_graph, "forward"),
        bw_compiler=partial(compile_graph, "backward"),
        partition_fn=partition,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, examples)


def _higher_order_op_may_wait(node: fx.Node) -> bool:
    """Control flow waits for its condition. A custom op that writes is wrapped, and has a tag if it waits."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    wrapped = node.args[0] if node.args else None
    return not isinstance(wrapped, torch._ops.OpOverload) or torch.Tag.cudagraph_unsafe in wrapped.tags


def _static(role: Role, part: fx.GraphModule) -> list[int]:
    """What the forward graph saves for the backward graph lies where its CUDA graph put it."""
    if role == "backward":
        return list(range(count_tangents(part)))
    metadata = TracingContext.get().fw_metadata
    return list(metadata.static_input_indices) if metadata else []


def _written(graph: fx.Graph) -> list[int]:
    targets = {node.args[0] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)}
    return [position for position, node in enumerate(inputs_of(graph)) if node in targets]

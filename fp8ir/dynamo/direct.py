"""The short way, for inference on plain tensors: Dynamo's graph is traced as it is, without AOTAutograd."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fp8ir.dynamo import cuda_graphs
from fp8ir.dynamo.nodes import hint, inputs_of, tensors_of, value_of
from fp8ir.dynamo.piece import Compile, Piece, plan_ahead
from fp8ir.frontend.tensors import PLAIN_TENSORS
from fp8ir.ir import DType, Fp8irError, Opaque

_WITHOUT_RESULT = (operator.setitem, torch._C._log_api_usage_once)


def compile_directly(
    module: fx.GraphModule, examples: Sequence[Any], compile: Compile, with_cuda_graphs: bool
) -> Callable[..., Any] | None:
    """None if the graph needs AOTAutograd, or has to be cut into pieces."""
    if not _is_plain_inference(module.graph, examples):
        return None
    piece = Piece(module, compile)
    try:
        function, arguments = piece.prepare(list(map(hint, examples)))
        sized = function.sized(*arguments)
    except Fp8irError:
        return None
    gpu = cuda_graphs.only_gpu(module.graph) if with_cuda_graphs else None
    graph = sized.executable.graph
    if gpu is not None and (any(not x.is_cuda for x in sized.inputs) or any(map(_opaque_may_wait, graph.nodes))):
        return None
    plan_ahead(sized)
    if gpu is None:
        return piece.__call__
    written = [piece.tensors[position] for _, position in graph.updates]

    def call(inputs: list[Any]) -> Any:
        given = inputs.copy()
        inputs.clear()
        return list(piece(*given))

    replay = cuda_graphs.replayed(
        call, module.graph, gpu, "inference", cuda_graphs.marked_static(module.graph), written
    )

    def run(*inputs: Any) -> Any:
        torch.autograd.graph.increment_version([inputs[position] for position in written])
        return replay(list(inputs))

    return run


def _is_plain_inference(graph: fx.Graph, examples: Sequence[Any]) -> bool:
    """No gradients, subclasses or changes to PyTorch's own state, and results that share memory with nothing."""
    if not all(type(x) in PLAIN_TENSORS or isinstance(x, int | torch.SymInt) for x in examples):
        return False
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples):
        return False
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and node.target not in _WITHOUT_RESULT:
            is_call = node.op in ("call_function", "call_method") and value_of(node) is not None
            if not is_call or isinstance(node.target, torch._ops.HigherOrderOperator):
                return False
            if any(type(x) is not torch._subclasses.FakeTensor or x.grad_fn for x in tensors_of(node)):
                return False
    results = [x for node in graph.output_node().all_input_nodes for x in tensors_of(node)]
    given = {x.untyped_storage()._cdata for node in inputs_of(graph) for x in tensors_of(node)}
    is_new = len({x.untyped_storage()._cdata for x in results} - given) == len(results)
    return is_new and not any(x.requires_grad for x in results)


def _opaque_may_wait(node: object) -> bool:
    """Whether the op may wait for the GPU, which no CUDA graph can. PyTorch knows, given ATen calls."""
    if not isinstance(node, Opaque):
        return False
    takes_a_mask = "index_put" in node.target and any(x.dtype is DType.i1 for x in node.inputs)
    return takes_a_mask or not node.target.startswith("aten.")

"""Attention masks that depend on no input, and so can be looked at while compiling."""

import math
from enum import Enum, auto
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from fp8ir.dynamo.nodes import may_be_written, tensors_of, value_of


class Hides(Enum):
    NOTHING = auto()
    THE_FUTURE = auto()


def what_it_hides(mask: fx.Node) -> Hides | None:
    """None if it is another pattern, or is not the same at every call."""
    values = _constant(mask)
    if values is None or values.dim() < 2 or not values.numel():
        return None
    seen = values if values.dtype is torch.bool else values == 0
    if values.is_meta or (values.dtype is not torch.bool and not (seen | (values == -math.inf)).all()):
        return None
    if seen.all():
        return Hides.NOTHING
    rows, columns = seen.shape[-2:]
    return Hides.THE_FUTURE if rows == columns and (seen == seen.new_ones(rows, rows).tril()).all() else None


def _constant(root: fx.Node) -> torch.Tensor | None:
    needed, pending = {root}, [root]
    while pending:
        node = pending.pop()
        is_call = node.op in ("call_function", "call_method") and value_of(node) is not None
        if not is_call or may_be_written(node) or any(x.requires_grad for x in tensors_of(node)):
            return None
        pending += [x for x in node.all_input_nodes if x not in needed]
        needed.update(node.all_input_nodes)
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in sorted(needed):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[root])
    try:
        with _Repeatable():  # type: ignore[no-untyped-call]
            values: torch.Tensor = fx.GraphModule(torch.nn.Module(), graph).forward()
    except _Varies:
        return None
    return values


class _Varies(Exception):
    pass


class _Repeatable(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Stops at an op that may give other values next time."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            raise _Varies
        return op(*args, **(kwargs or {}))

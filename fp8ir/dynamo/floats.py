"""`dynamic=True` makes an input of every Python float, down to each norm's epsilon, and each lies on the CPU."""

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState

from fp8ir.dynamo.nodes import inputs_of, value_of


def fix_floats_of_modules(graph: fx.Graph) -> None:
    """Have Dynamo trace again with a module's own floats as constants. It still notices when one changes."""
    if torch._dynamo.config.assume_static_by_default:  # then only floats that have changed are inputs
        return
    names = set()
    for node in inputs_of(graph):
        source = getattr(node.meta.get("grapharg"), "source", None)
        if source and source.guard_source.is_unspecialized_nn_module() and node.meta["grapharg"].pass_arg_as_tensor:
            numbers = (value_of(user) for user in node.users if user.target == "item")
            names |= {str(x.node.expr) for x in numbers if isinstance(x, torch.SymFloat) and x.node.expr.is_Symbol}
    if new := [name for name in names if not TensorifyState.should_specialize(name)]:
        for name in new:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis

"""Ops that change their operands, recorded as ops that do not."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _pop_mode_temporarily

if TYPE_CHECKING:
    from fp8ir.frontend.record import Recorder

aten = torch.ops.aten


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared if argument.has_default_value()}
    return defaults | {argument.name: value for argument, value in zip(declared, args, strict=False)} | kwargs


def updates_statistics(op: Any, args: Any) -> bool:
    """Batch norms write to operands that their schemas call read-only."""
    given = _by_name(op, args, {})
    return given.get("running_mean") is not None and bool(given.get("training") or given.get("use_input_stats"))


def _without_mutation(op: Any) -> Any:
    """The overload that takes the same arguments, apart from `out`, and gives new tensors."""

    def arguments(overload: Any) -> list[tuple[str, str]]:
        options = ("dtype", "layout", "device", "pin_memory")  # a factory's, which its out= form lacks
        kept = (a for a in overload._schema.arguments if not a.is_out and not (a.kwarg_only and a.name in options))
        return [(argument.name, str(argument.type)) for argument in kept]

    stem = op.overloadpacket.__name__
    stem = stem.replace("__i", "__") if stem.endswith("__") else stem.removesuffix("_")
    for name in f"{stem}_functional", stem:
        packet: Any = getattr(getattr(torch.ops, op.namespace), name, None)
        for overload in (getattr(packet, variant) for variant in packet.overloads()) if packet else ():
            writes = overload._schema.is_mutable or not torch._C._dispatch_has_kernel(overload.name())
            if not writes and arguments(overload) == arguments(op):
                return overload
    return None


def functionalize(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """x.add_(y) and torch.add(x, y, out=x) are x.copy_(x + y), so that `copy_` is the only write."""
    written = [argument for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]
    given = _by_name(op, args, kwargs)
    targets = [given[argument.name] for argument in written]
    functional = _without_mutation(op)
    if functional is None or len(functional._schema.returns) != len(targets) or not all(map(torch.is_tensor, targets)):
        recorder.give_up(f"{op} changes its operands and has no functional form. Move it out of the function.")
    given = {"dtype": targets[0].dtype, "device": targets[0].device} | given  # an out= form takes these from `out`
    taken = [argument for argument in functional._schema.arguments if argument.name in given]
    named = {argument.name: given[argument.name] for argument in taken if argument.kwarg_only}
    results = functional(*(given[argument.name] for argument in taken if not argument.kwarg_only), **named)
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        converts = torch.Tag.pointwise in functional.tags and torch.can_cast(result.dtype, target.dtype)
        if result.shape != target.shape or not (result.dtype == target.dtype or converts):
            recorder.give_up(f"{op} writes a result of another shape or dtype. Give it a tensor that fits.")
        aten.copy_.default(target, result)
    return tuple(targets) if len(targets) > 1 else targets[0]


def reshape_in_place(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """x.unsqueeze_(0) makes x stand for x.unsqueeze(0)."""
    if op is aten.detach_.default:
        return args[0]
    functional = _without_mutation(op)
    if functional is None or not functional.is_view or recorder.is_input(args[0]):
        recorder.give_up(f"{op} changes a tensor's shape in place. Use the form without the underscore.")
    view = functional(*args, **kwargs)
    with _pop_mode_temporarily():
        recorder.infer(op, args, kwargs)
    recorder.rebind(args[0], view)
    return args[0]

"""Models that read a layer's weight instead of calling the layer.

T5 casts its activations to `wo.weight.dtype`, and `nn.MultiheadAttention` multiplies by `out_proj.weight` itself. Given
FP8 codes, such code fails or is silently wrong.
"""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType

import torch
from torch import nn

from fp8ir.models.linear import ExposedFp8Linear, Fp8Linear

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_SAME_FOR_CODES = ("device", "is_cuda", "ndim")
_UNNAMED = ""


def expose_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Where the model's forward code reads an FP8 layer's `weight`, it gets the dequantized weight as `dtype`."""
    for layer in read_layers(model):
        expose(layer, dtype)


def expose(layer: nn.Module, dtype: torch.dtype) -> None:
    if type(layer) is Fp8Linear:
        layer.__class__ = ExposedFp8Linear
        vars(layer)["exposed_dtype"] = dtype


def read_layers(model: nn.Module) -> set[nn.Module]:
    """It errs towards too many, which costs nothing."""
    found = set()
    for reader in model.modules():
        if names := _weight_owners(type(reader)):  # type: ignore[arg-type]
            found |= {layer for path, layer in reader.named_modules() if path and path.rpartition(".")[2] in names}
            if _UNNAMED in names:
                found |= set(_members(reader))
    return found


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _members(child) if isinstance(child, _CONTAINERS) else [child]


@lru_cache(1024)
def _weight_owners(kind: type) -> frozenset[str]:
    """The `name` of each `name.weight` in the code that a call reaches. A variable or an item is unnamed."""
    owners = set()
    for code in _reached_code(kind):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for owner, step, following in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "LOAD_ATTR" or step.argval != "weight" or following.argval in _SAME_FOR_CODES:
                continue
            if owner.opname == "LOAD_ATTR":
                owners.add(owner.argval)
            elif (owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval) != "self":
                owners.add(_UNNAMED)
    return frozenset(owners)


def _reached_code(kind: type) -> Iterator[CodeType]:
    """`forward`, and the methods, properties and functions that it names, and so on."""
    classes = [vars(each) for each in kind.__mro__ if each not in nn.Module.__mro__]
    pending: list[tuple[object, dict[str, object]]] = [(each.get("forward"), {}) for each in classes]
    seen = set()
    while pending:
        found, scope = pending.pop()
        found = found.fget if isinstance(found, property) else found
        if inspect.isfunction(found) or isinstance(found, staticmethod | classmethod):
            function = inspect.unwrap(found)  # type: ignore[arg-type]
            found, scope = getattr(function, "__code__", None), getattr(function, "__globals__", {})
            if found not in seen:
                pending += [(each, scope) for each in _captured(function)]
        if isinstance(found, CodeType) and found not in seen:
            seen.add(found)
            yield found
            named = [namespace.get(name) for name in found.co_names for namespace in (*classes, scope)]
            pending += [(each, scope) for each in (*named, *found.co_consts) if each is not None]


def _captured(function: object) -> Iterator[object]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents

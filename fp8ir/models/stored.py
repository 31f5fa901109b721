"""A module that holds FP8 codes and their scales."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8ir.frontend.tensors import CODE_DTYPES, brief
from fp8ir.ir import Fp8irError
from fp8ir.ir.types import block_grid, format_shape
from fp8ir.models.scheme import TENSOR, Scheme
from fp8ir.models.weight_values import refuse_change


class StoredWeight(nn.Module):
    """The codes are a parameter, so that PyTorch shards them. The scales are buffers, which every rank keeps whole."""

    fixed_formats = ("weight", "weight_scale", "input_scale")
    weight_scale: Tensor
    input_scale: Tensor | None

    def _hold(self, weight: Tensor, weight_scale: Tensor, scheme: Scheme, input_scale: Tensor | None) -> None:
        """Tied layers pass one `nn.Parameter`."""
        self.scheme, self.code_dtype = scheme, weight.dtype
        self._parameters["weight"] = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("input_scale", input_scale)

    @property
    def codes(self) -> Tensor:
        return codes_of(self)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assignment comes here. Values would be taken for codes, and multiplied by the old scales."""
        if name == "weight" and (param is None or param.dtype is not self.code_dtype):
            refuse_change()
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Under `.to(dtype)`, `.half()` and the like, codes and scales only change device."""
        tensors = {**self._parameters, **self._buffers}
        fixed = {id(tensors.get(name)) for name in self.fixed_formats}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in fixed:
                return fn(tensor)
            probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if probe.dtype is tensor.dtype else tensor.to(probe.device)

        return super()._apply(convert, recurse)  # type: ignore[no-any-return,no-untyped-call]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """PyTorch would round any weight to FP8 without a scale, and take new codes beside old scales."""
        held = {"weight": self.codes, "weight_scale": self.weight_scale}
        given = {name: state_dict.get(prefix + name) for name in held}
        if any(tensor is not None for tensor in given.values()):
            for name, own in held.items():
                tensor = given[name]
                if tensor is None or (tensor.dtype, tensor.shape) != (own.dtype, own.shape):
                    errors = rest[-1]
                    errors.append(
                        f"{prefix}{name} is {'missing' if tensor is None else brief(tensor)}, but this FP8 layer holds "
                        f"{brief(own)}. Load before quantize_model, or from a model converted in the same way."
                    )
                    return
        super()._load_from_state_dict(state_dict, prefix, *rest)


def check_stored(weight: Tensor, rank: int, scale: Tensor, scheme: Scheme, input_scale: Tensor | None) -> None:
    if weight.dtype not in CODE_DTYPES or weight.dim() != rank:
        raise Fp8irError(f"weight is {brief(weight)}, but this layer holds FP8 codes with {rank} axes. Quantize it.")
    grid = block_grid(tuple(weight.shape), (1,) * (rank - 2) + scheme.weight_block)
    if not scale.is_floating_point() or scale.shape != grid:
        raise Fp8irError(
            f"weight_scale is {brief(scale)}, but {brief(weight)} in blocks of {scheme.weight_block} takes floats of "
            f"shape {format_shape(grid)}. Reshape it, or correct the block."
        )
    if input_scale is None:
        return
    if not input_scale.is_floating_point() or input_scale.numel() not in (1, weight.shape[:-2].numel()):
        raise Fp8irError(f"input_scale is {brief(input_scale)} for {brief(weight)}. Pass one float for each matrix.")
    if scheme.input_block != TENSOR:
        raise Fp8irError(f"input_scale covers a whole input, not blocks of {scheme.input_block}. Use {TENSOR}.")


def become(module: nn.Module, kind: type[nn.Module]) -> None:
    """Change a module's class, so that its hooks and every reference to it stay."""
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate wraps the bound method
        vars(module)["_old_forward"] = kind.forward.__get__(module)


def codes_of(layer: StoredWeight) -> Tensor:
    """The FP8 weight. FSDP's mixed precision hands it over widened, which is exact.

    A forward pass calls this and not the property, which costs Dynamo a microsecond to check in each layer and call.
    """
    stored: Any = layer._parameters["weight"]
    if stored.dtype is layer.code_dtype:
        return stored  # type: ignore[no-any-return]
    if not getattr(layer, "_is_fsdp_managed_module", False):
        refuse_change()
    return stored.to(layer.code_dtype)  # type: ignore[no-any-return]

"""A linear layer whose weight is stored in FP8."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self, cast

import torch
from torch import Tensor, nn

from fp8ir import ops
from fp8ir.frontend.tensors import brief
from fp8ir.ir import Fp8irError
from fp8ir.models import parallel
from fp8ir.models.calls import is_traced
from fp8ir.models.kinds import is_conv1d
from fp8ir.models.products import stored_product
from fp8ir.models.scheme import MatrixBlock, Scheme
from fp8ir.models.stored import StoredWeight, become, check_stored, codes_of
from fp8ir.models.weight_values import WeightValues, refuse_change

_MOVERS = ("torch.nn.modules.module", "torch.distributed.", "accelerate.")
"""These look a parameter up by its name to move or shard it, and then put it back. They need it as it is stored."""


class Fp8Linear(StoredWeight, nn.Linear):
    """The codes are [N, K], which is the layout that tensor cores read. The tensors are kept, not copied."""

    was_conv1d = False
    value_dtype: torch.dtype
    """That of `weight`."""

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        scheme: Scheme,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        nn.Module.__init__(self)
        check_stored(weight, 2, weight_scale, scheme, input_scale)
        if bias is not None and bias.shape != weight.shape[:1]:
            raise Fp8irError(f"bias is {brief(bias)}, but needs one element for each row of {brief(weight)}.")
        self._hold(weight, weight_scale, scheme, input_scale)
        self.out_features, self.in_features = weight.shape
        self.value_dtype = torch.get_default_dtype() if bias is None else bias.dtype
        self.register_parameter("bias", bias if isinstance(bias, nn.Parameter | None) else nn.Parameter(bias))

    @classmethod
    def adopt(
        cls, module: nn.Module, weight: Tensor, weight_scale: Tensor, scheme: Scheme, input_scale: Tensor | None = None
    ) -> Self:
        """Turn an `nn.Linear` or a `Conv1D` into this layer, in place. It keeps its bias."""
        check_stored(weight, 2, weight_scale, scheme, input_scale)
        layer = cast(Self, module)
        layer.was_conv1d, layer.value_dtype = is_conv1d(module), layer.weight.dtype
        become(layer, cls)
        layer._hold(weight, weight_scale, scheme, input_scale)
        layer.out_features, layer.in_features = weight.shape
        return layer

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The values that the codes stand for, in the dtype and shape that the unconverted layer's would have."""
        in_dynamo = torch.compiler.is_dynamo_compiling()
        if not in_dynamo and sys._getframe(1).f_globals.get("__name__", "").startswith(_MOVERS):
            return cast(Tensor, self._parameters["weight"])
        codes, scale, dtype = self.codes, self.weight_scale, self.value_dtype
        operands = codes, scale, self.scheme.weight_block, dtype, self.was_conv1d
        if in_dynamo or is_traced():
            return _values(*operands)
        key, shape = (id(codes), id(scale), dtype, codes.device), codes.shape[:: -1 if self.was_conv1d else 1]
        return WeightValues.shared(key, partial(_values, *operands), shape, dtype, codes.device)

    def forward(self, input: Tensor) -> Tensor:
        codes = codes_of(self)
        if parallel.is_sharded(codes):
            return parallel.linear(input, codes, self.bias, self._on_shard)
        return stored_product(input, codes, self.weight_scale, self.scheme, self._static_scale(), self.bias)

    def _on_shard(self, rows: Tensor, codes: Tensor, bias: Tensor | None, corner: tuple[int, ...]) -> Tensor:
        scale, block = parallel.scales_of_shard(self.weight_scale, self.scheme.weight_block, corner, codes.shape)
        return stored_product(rows, codes, scale, replace(self.scheme, weight_block=block), self._static_scale(), bias)

    def _static_scale(self) -> Tensor | None:
        return None if self.input_scale is None else parallel.whole(self.input_scale).reshape(())

    def reset_parameters(self) -> None:
        refuse_change()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.value_dtype = fn(torch.empty(0, dtype=self.value_dtype, device=self.codes.device)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.scheme}"


def _values(codes: Tensor, scale: Tensor, block: MatrixBlock, dtype: torch.dtype, k_first: bool) -> Tensor:
    if parallel.is_sharded(codes):
        scales = ops.dequantize(torch.ones(codes.shape, device=codes.device), parallel.whole(scale), block)
        values = (codes.float() * parallel.placed_like(scales, codes)).to(dtype)
    else:
        values = ops.dequantize(codes, scale, block, dtype)
    return values.t().contiguous() if k_first else values

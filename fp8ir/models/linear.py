"""A linear layer whose weight is stored in FP8."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fp8ir import ops
from fp8ir.frontend.tensors import brief
from fp8ir.ir import Fp8irError
from fp8ir.models import parallel
from fp8ir.models.kinds import is_conv1d
from fp8ir.models.products import as_rows, stored_product
from fp8ir.models.scheme import Scheme
from fp8ir.models.stored import StoredWeight, become, check_stored


class Fp8Linear(StoredWeight, nn.Linear):
    """`weight` is [N, K], which is the layout that tensor cores read. The tensors are kept, not copied."""

    was_conv1d = False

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
        self.register_parameter("bias", bias if isinstance(bias, nn.Parameter | None) else nn.Parameter(bias))

    @classmethod
    def adopt(
        cls, module: nn.Module, weight: Tensor, weight_scale: Tensor, scheme: Scheme, input_scale: Tensor | None = None
    ) -> Self:
        """Turn an `nn.Linear` or a `Conv1D` into this layer, in place. It keeps its bias."""
        check_stored(weight, 2, weight_scale, scheme, input_scale)
        layer = cast(Self, module)
        layer.was_conv1d = is_conv1d(module)
        become(layer, cls)
        layer._hold(weight, weight_scale, scheme, input_scale)
        layer.out_features, layer.in_features = weight.shape
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if parallel.is_sharded(self.codes):
            return parallel.linear(input, self.codes, self.bias, self._on_shard)
        rows = as_rows(input, self.in_features)
        product = stored_product(rows, self.codes, self.weight_scale, self.scheme, self._static_scale(), self.bias)
        return product.view(*input.shape[:-1], self.out_features)

    def _on_shard(self, rows: Tensor, codes: Tensor, bias: Tensor | None, corner: tuple[int, ...]) -> Tensor:
        scale, block = parallel.scales_of_shard(self.weight_scale, self.scheme.weight_block, corner, codes.shape)
        return stored_product(rows, codes, scale, replace(self.scheme, weight_block=block), self._static_scale(), bias)

    def _static_scale(self) -> Tensor | None:
        return None if self.input_scale is None else parallel.whole(self.input_scale).reshape(())

    def reset_parameters(self) -> None:
        raise Fp8irError("an FP8 layer's weight cannot be initialized again. Do that before quantize_model.")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.scheme}"


class ExposedFp8Linear(Fp8Linear):
    """For a model whose own code reads `layer.weight`, and there gets the dequantized weight instead of codes."""

    exposed_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if parallel.is_sharded(self.codes):  # FSDP looks its parameters up by name
            return self.codes
        return ops.dequantize(self.codes, self.weight_scale, self.scheme.weight_block, self.exposed_dtype)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and param is not None and parallel.is_sharded(param) and param.dtype.itemsize > 1:
            raise Fp8irError(
                "RowwiseParallel cannot shard this FP8 layer, as the model reads its weight directly. Leave it out "
                "with quantize_model's filter."
            )
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.exposed_dtype = fn(torch.empty(0, dtype=self.exposed_dtype, device=self.codes.device)).dtype
        return super()._apply(fn, recurse)

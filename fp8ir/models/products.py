"""The product of activations and a stored FP8 weight, and its gradient."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8ir import ops
from fp8ir.frontend import library
from fp8ir.frontend.tensors import brief
from fp8ir.ir import Fp8irError
from fp8ir.models.calls import on_tensor_cores, one_node_to_dynamo
from fp8ir.models.scheme import ROW, MatrixBlock, Scheme, turned
from fp8ir.ops.quantization import scale_for

Quantized = tuple[Tensor, Tensor, MatrixBlock]
"""Codes, their scales, and the block that each scale covers."""


def as_rows(x: Tensor, features: int) -> Tensor:
    """A layer's input as a matrix, in autocast's dtype if that is on."""
    if not x.dim() or x.shape[-1] != features or not x.is_floating_point() or x.dtype.itemsize == 1:
        raise Fp8irError(
            f"an FP8 layer takes floats of 16 bits or more with {features} features, not {brief(x)}. Cast or reshape "
            "the input, or leave this layer out with quantize_model's filter."
        )
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype is not torch.float64:
        x = x.to(torch.get_autocast_dtype(device))
    return x.reshape(math.prod(x.shape[:-1]), features)


def multiply(
    left: Quantized, right: Quantized, bias: Tensor | None, ends: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    """left @ right, by groups if there are ends. Only a product without groups has a bias."""
    (a, scale_a, block_a), (b, scale_b, block_b) = left, right
    if ends is None:
        return ops.scaled_matmul(a, b, scale_a, scale_b, block_a, block_b, bias, dtype, fast)
    return ops.grouped_matmul(a, b, scale_a, scale_b, ends, block_a, block_b, dtype, fast)


def transposed(operand: Quantized) -> Quantized:
    codes, scale, block = operand
    return codes.mT, scale.mT, turned(block)


def stored_product(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    scheme: Scheme,
    input_scale: Tensor | None,
    bias: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    """[..., K] times the transpose of a weight [N, K], or of one of [G, N, K] for each group of rows."""
    fields = scheme.weight_block, scheme.input_block, scheme.input_amax_bound, scheme.power_of_two, scheme.fast_accum
    return _stored_product(x, codes, scale, input_scale, bias, ends, *fields)


@one_node_to_dynamo
def _stored_product(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    ends: Tensor | None,
    *fields: Any,
) -> Tensor:
    tracked = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, codes, bias))
    compute: Any = _StoredProduct.apply if tracked else _forward
    product: Tensor = compute(as_rows(x, codes.shape[-1]), codes, scale, Scheme(*fields), input_scale, bias, ends)
    return product.view(*x.shape[:-1], codes.shape[-2])


@on_tensor_cores
def _forward(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    scheme: Scheme,
    input_scale: Tensor | None,
    bias: Tensor | None,
    ends: Tensor | None,
) -> Tensor:
    if scheme.input_block is None:
        return _unquantized(x, ops.dequantize(codes, scale, scheme.weight_block, x.dtype), bias, ends)
    weight = transposed((codes, scale, scheme.weight_block))
    left = _quantized_input(x, scheme.input_block, scheme, input_scale)
    return multiply(left, weight, bias, ends, x.dtype, scheme.fast_accum)


def _quantized_input(x: Tensor, block: MatrixBlock, scheme: Scheme, scale: Tensor | None) -> Quantized:
    """A static scale is one element, or a column with one for each row."""
    dtype = torch.float8_e4m3fn
    if scale is not None:
        block = ROW if scale.dim() == 2 else block
    elif scheme.input_amax_bound is not None:
        amax = library.block_amax(x.float(), library.steps_of(block)).clamp(max=scheme.input_amax_bound)
        scale = scale_for(amax, dtype, scheme.power_of_two, torch.float32)
    codes, scale = ops.quantize(x, block, dtype, scale, power_of_two=scheme.power_of_two and scale is None)
    return codes, scale, block


def _unquantized(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    if ends is None:
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    return library.matmul(x, weight.mT, None, None, [], [], ends, False).to(x.dtype)


class _StoredProduct(torch.autograd.Function):
    """Gradients pass straight through the input's rounding, so adapters and norms around a frozen layer can learn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scale: Tensor, scheme: Scheme, *rest: Any) -> Tensor:
        input_scale, bias, ends = rest
        ctx.save_for_backward(codes, scale, ends)
        ctx.block = scheme.weight_block
        return owned(_forward(x, codes, scale, scheme, input_scale, bias, ends))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scale, ends = ctx.saved_tensors
        grad_x = grad_codes = None
        if ctx.needs_input_grad[1]:  # an error, or the weight would silently not learn
            grad_codes = library.no_gradient(grad.detach(), codes.shape, codes.dtype)
        if ctx.needs_input_grad[0]:
            grad_x = _unquantized(grad, ops.dequantize(codes, scale, ctx.block, grad.dtype).mT, None, ends)
        return grad_x, grad_codes, None, None, None, grad.sum(0) if ctx.needs_input_grad[5] else None, None


def owned(result: Tensor) -> Tensor:
    """No longer a view in autograd's eyes, which forbids in-place changes to a view that a `Function` returns."""
    return result.detach()

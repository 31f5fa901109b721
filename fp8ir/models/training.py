"""Layers that keep their master weights, and run the forward product and both gradients in FP8."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8ir import ops
from fp8ir.models import parallel
from fp8ir.models.calls import on_tensor_cores, one_node_to_dynamo
from fp8ir.models.experts import RoutedExperts
from fp8ir.models.kinds import is_conv1d, is_experts
from fp8ir.models.products import Quantized, as_rows, multiply, owned, transposed
from fp8ir.models.scheme import MatrixBlock, Recipe, turned
from fp8ir.models.stored import become


class Fp8TrainingLinear(nn.Linear):
    recipe: Recipe

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias, self.recipe)


class Fp8TrainingConv1D(nn.Module):
    """The weight stays [K, N]."""

    recipe: Recipe
    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight.t(), self.bias, self.recipe)


class Fp8TrainingExperts(RoutedExperts):
    recipe: Recipe

    def _project(self, name: str, rows: Tensor, ends: Tensor, experts: Tensor) -> Tensor:
        weight = getattr(self, name).mT if self.is_transposed else getattr(self, name)
        return _product(as_rows(rows, weight.shape[2]), weight, None, ends, self.recipe)


TRAINING_LAYERS = (Fp8TrainingLinear, Fp8TrainingConv1D, Fp8TrainingExperts)


def adopt_for_training(module: Any, recipe: Recipe) -> None:
    """In place, and with the same parameters, so that optimizers and state dicts stay valid."""
    if is_experts(module):
        Fp8TrainingExperts._take_over(module, len(module.down_proj))
    else:
        become(module, Fp8TrainingConv1D if is_conv1d(module) else Fp8TrainingLinear)
    module.recipe = recipe


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> Tensor:
    if parallel.is_sharded(weight):
        return parallel.linear(x, weight, bias, lambda rows, shard, own, _: _product(rows, shard, own, None, recipe))
    return _product(as_rows(x, weight.shape[1]), weight, bias, None, recipe).view(*x.shape[:-1], weight.shape[0])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None, recipe: Recipe) -> Tensor:
    fields = recipe.weight_block, recipe.input_block, recipe.gradient_dtype, recipe.fast_accum
    return _apply_product(x, weight, bias, ends, *fields)


@one_node_to_dynamo
def _apply_product(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None, *fields: Any) -> Tensor:
    return _Product.apply(x, weight, bias, ends, Recipe(*fields))  # type: ignore[no-any-return,no-untyped-call]


class _Product(torch.autograd.Function):
    """Each product scales its operands along the axis that it sums. Where two agree, a compiler quantizes once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None, recipe: Recipe) -> Any:
        ctx.save_for_backward(x, weight, ends)
        ctx.recipe = recipe
        return owned(_forward(x, weight, bias, ends, recipe))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        return (
            _input_gradient(grad, weight, ends, ctx.recipe) if ctx.needs_input_grad[0] else None,
            _weight_gradient(grad, x, ends, ctx.recipe, weight.dtype) if ctx.needs_input_grad[1] else None,
            grad.sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


@on_tensor_cores
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None, recipe: Recipe) -> Tensor:
    right = transposed(_quantized(weight, recipe.weight_block))
    return multiply(_quantized(x, recipe.input_block), right, bias, ends, x.dtype, recipe.fast_accum)


@on_tensor_cores
def _input_gradient(grad: Tensor, weight: Tensor, ends: Tensor | None, recipe: Recipe) -> Tensor:
    left = _quantized(grad, recipe.input_block, recipe.gradient_dtype)
    return multiply(left, _quantized(weight, turned(recipe.weight_block)), None, ends, grad.dtype, False)


@on_tensor_cores
def _weight_gradient(grad: Tensor, x: Tensor, ends: Tensor | None, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    along_tokens = turned(recipe.input_block)
    left = transposed(_quantized(grad, along_tokens, recipe.gradient_dtype))
    return multiply(left, _quantized(x, along_tokens), None, ends, dtype, False)


def _quantized(x: Tensor, block: MatrixBlock, dtype: torch.dtype = torch.float8_e4m3fn) -> Quantized:
    codes, scale = ops.quantize(x, block, dtype)
    return codes, scale, block

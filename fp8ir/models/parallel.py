"""A linear layer under DTensor: each rank multiplies its own shards, and PyTorch does the collectives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ir.ir.size import ceil_div
from fp8ir.models.products import as_rows
from fp8ir.models.scheme import MatrixBlock

if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    _SHARDED: tuple[type, ...] = (DTensor,)
else:
    _SHARDED = ()

LocalProduct = Callable[[Tensor, Tensor, Tensor | None, tuple[int, ...]], Tensor]
"""Takes rows of the input, a shard of the weight, its bias, and where in the weight that shard starts."""


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, _SHARDED)


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def placed_like(tensor: Tensor, example: Any) -> Tensor:
    """This rank's part of a tensor that every rank holds whole, if the example for it is sharded."""
    if not is_sharded(example):
        return tensor
    return distribute_tensor(tensor, example.device_mesh, example.placements, src_data_rank=None)


def linear(x: Any, weight: Any, bias: Any, product: LocalProduct) -> Tensor:
    """x @ weight.T + bias, as a DTensor. Ranks that divide K give a partial sum, and each scales its part of x."""
    mesh, last = weight.device_mesh, x.dim() - 1
    if not is_sharded(x):
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
    rules = [_placements(own, given, last) for own, given in zip(weight.placements, x.placements, strict=True)]
    inputs, input_grads, weight_grads, results = zip(*rules, strict=True)
    local = x.redistribute(mesh, inputs).to_local(grad_placements=input_grads)
    shard = weight.to_local(grad_placements=weight_grads)
    fused_bias = None
    if bias is not None and all(placement.is_shard(0) for placement in weight.placements):
        fused_bias, bias = bias.redistribute(mesh, weight.placements).to_local(), None
    y = product(as_rows(local, shard.shape[1]), shard, fused_bias, _corner(weight))
    shape = (*x.shape[:-1], weight.shape[0])
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    y = y.view(*local.shape[:-1], shard.shape[0])
    y = DTensor.from_local(y, mesh, results, run_check=False, shape=torch.Size(shape), stride=strides)
    return y if bias is None else y + bias.to(y.dtype)


def _placements(weight: Any, x: Any, last: int) -> tuple[Any, Any, Any, Any]:
    """Along one axis of the mesh: of the input, its gradient, the weight's gradient, and the result."""
    if weight.is_shard(0):
        return Replicate(), Partial(), weight, Shard(last)
    if weight.is_shard(1):
        return Shard(last), Shard(last), weight, Partial()
    if x.is_shard() and not x.is_shard(last):
        return x, x, Partial(), x
    return Replicate(), Replicate(), weight, Replicate()


def _corner(weight: Any) -> tuple[int, ...]:
    """Shards are cut as by `torch.chunk`."""
    mesh, corner, shape = weight.device_mesh, [0, 0], list(weight.shape)
    for mesh_axis, placement in enumerate(weight.placements):
        if placement.is_shard():
            axis = placement.dim
            length = ceil_div(shape[axis], mesh.size(mesh_axis))
            start = min(length * mesh.get_local_rank(mesh_axis), shape[axis])
            corner[axis], shape[axis] = corner[axis] + start, min(length, shape[axis] - start)
    return tuple(corner)


def scales_of_shard(
    scale: Tensor, block: MatrixBlock, corner: Sequence[int], shape: Sequence[int]
) -> tuple[Tensor, MatrixBlock]:
    """A shard that starts inside a block gets finer blocks, with the same scales repeated."""
    scale, steps = whole(scale), list(block)
    for axis, step in enumerate(block):
        if step is not None:
            steps[axis] = fine = math.gcd(step, corner[axis])
            scale = scale if fine == step else scale.float().repeat_interleave(step // fine, axis)
            scale = scale.narrow(axis, corner[axis] // fine, ceil_div(shape[axis], fine))
    return scale, (steps[0], steps[1])

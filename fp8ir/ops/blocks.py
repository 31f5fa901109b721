"""Blocks and scales as users write them."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from fp8ir.frontend import library
from fp8ir.frontend.errors import user_location
from fp8ir.frontend.scales import MICROSCALING, TORCH_BLOCKS, scale_block
from fp8ir.frontend.tensors import brief, dtype_of
from fp8ir.ir import ALL, Block, Fp8irError

BlockSpec: TypeAlias = str | Sequence[int | None]
"""A name, or the block's size along each of the last axes, where None is the whole axis."""
Scale: TypeAlias = Tensor | float

_NAMED: dict[str, Block] = {"row": (ALL,), "column": (ALL, 1)}
_USUAL = [*(turned for block in (*TORCH_BLOCKS, MICROSCALING) for turned in (block, block[::-1])), (ALL, ALL)]


def refuse(message: str) -> NoReturn:
    raise Fp8irError(message, user_location())


def full_block(name: str, spec: BlockSpec, x: Tensor) -> Block:
    """With an entry for every axis: leading axes that the block does not name have a scale for each index."""
    if spec == "tensor":
        return (ALL,) * x.dim()
    block: Any = _NAMED.get(spec) if isinstance(spec, str) else tuple(spec) if isinstance(spec, Sequence) else None
    if block is None or not all(step is ALL or (type(step) is int and step > 0) for step in block):
        refuse(f'{name} is {spec!r}. Pass "tensor", "row", "column", or positive sizes and None, as in (1, 128).')
    if len(block) > x.dim():
        refuse(f"{name} is {spec!r}, which has more axes than {brief(x)}. Pass a shorter block.")
    return (1,) * (x.dim() - len(block)) + tuple(block)


def fit(name: str, scale: Scale, spec: BlockSpec | None, x: Tensor) -> tuple[Tensor, Block]:
    """The scale as f32 with one element for each block, and that block. Without a spec, the shape tells the block."""
    scale = as_tensor(name, scale, x)
    if spec is None:
        blocks = [full_block(name, block[len(block) - min(2, x.dim()) :], x) for block in _USUAL]
    else:
        blocks = [full_block(f"{name}'s block", spec, x)]
    try:
        block = scale_block(name, dtype_of(scale.dtype), scale.shape, x.shape, blocks, None)
    except Fp8irError as error:  # Dynamo cannot trace the search for the user's line, so only an error pays for it
        error.location = user_location()
        raise
    return (scale if any(block) else scale.reshape([1] * x.dim())).float(), block


def as_tensor(name: str, scale: Scale, x: Tensor) -> Tensor:
    if isinstance(scale, int | float):
        return torch.full((), scale, dtype=torch.float32, device=x.device)
    if not isinstance(scale, Tensor) or not scale.is_floating_point():
        given = brief(scale) if isinstance(scale, Tensor) else f"a {type(scale).__name__}"
        refuse(f"{name} is {given}. Pass a number or a tensor of floats.")
    return scale if scale.dim() else scale.to(x.device)


def spread(scale: Tensor, block: Block, shape: Sequence[int]) -> Tensor:
    """A scale for each block, in a form that broadcasts against a tensor of this shape."""
    return scale if set(block) <= {1, ALL} else library.spread(scale, library.steps_of(block), shape)

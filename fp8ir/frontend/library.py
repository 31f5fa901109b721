"""The IR's primitives that ATen lacks, as `torch.ops.fp8ir`. Eagerly each is plain PyTorch; traced, it is one node.

Callers check the arguments. A schema has no list of optional ints, so in a block 0 stands for the whole axis.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8ir.ir import ALL, Block, Fp8irError
from fp8ir.ir.types import block_grid
from fp8ir.rounding import e4m3_or_nan, round_to_odd

_LIBRARY = torch.library.Library("fp8ir", "DEF")  # type: ignore[no-untyped-call]
PLAIN_PYTORCH: dict[Callable[..., Tensor], Callable[..., Tensor]] = {}
"""What each op runs eagerly."""


def steps_of(block: Block) -> list[int]:
    return [step or 0 for step in block]


def block_of(steps: Sequence[int]) -> Block:
    return tuple(step or ALL for step in steps)


def _define(
    schema: str, empty_result: Callable[..., Tensor]
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(eager: Callable[..., Tensor]) -> Callable[..., Tensor]:
        name = _LIBRARY.define(f"{eager.__name__}({schema}) -> Tensor")  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, eager, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, empty_result, "Meta")  # type: ignore[no-untyped-call]
        op: Callable[..., Tensor] = getattr(torch.ops.fp8ir, name).default
        _LIBRARY.impl(name, partial(_under_autograd, op), "Autograd")  # type: ignore[no-untyped-call]
        PLAIN_PYTORCH[op] = eager
        return op

    return register


def _under_autograd(op: Callable[..., Tensor], *args: Any) -> Tensor:
    """An op's derivative is that of its plain PyTorch, unless gradients would be rounded to FP8 and mostly lost."""
    if not (torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)):
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)
    if op is matmul or (op is cast and args[1].itemsize == 1):
        return _WithoutDerivative.apply(op, *args)  # type: ignore[no-any-return,no-untyped-call]
    return PLAIN_PYTORCH[op](*args)


class _WithoutDerivative(torch.autograd.Function):
    """The refusal is an op, so that it comes when a backward pass runs and not when one is traced."""

    @staticmethod
    def forward(ctx: Any, op: Callable[..., Tensor], *args: Any) -> Tensor:
        ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in (op, *args)]
        return op(*args)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        wanted = zip(ctx.kinds, ctx.needs_input_grad, strict=True)
        return tuple(no_gradient(gradient.detach(), *kind) if is_wanted else None for kind, is_wanted in wanted)


@_define("Tensor gradient, SymInt[] shape, ScalarType dtype", lambda x, shape, dtype: x.new_empty(shape, dtype=dtype))
def no_gradient(*_: Any) -> Tensor:
    raise Fp8irError(
        "gradients do not flow through FP8 codes. Train with quantize_model(training=True), which gives first "
        "derivatives only; write an autograd.Function; or detach the input."
    )


@_define("Tensor x, ScalarType dtype, bool saturate", lambda x, dtype, _: torch.empty_like(x, dtype=dtype))
def cast(x: Tensor, dtype: torch.dtype, saturate: bool) -> Tensor:
    """Round once. Only a cast to FP8 saturates."""
    if dtype.itemsize < 4:
        x = round_to_odd(x) if x.dtype is torch.float64 else x.float()
    if saturate:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    elif dtype is torch.float8_e4m3fn:
        return e4m3_or_nan(x)
    return x.to(dtype, copy=True)


@_define("Tensor x, int[] block", lambda x, block: x.new_empty(block_grid(x.shape, block_of(block))))
def block_amax(x: Tensor, block: list[int]) -> Tensor:
    """The largest magnitude in each block, and zero for an empty one."""
    grid = block_grid(tuple(x.shape), block_of(block))
    if not x.numel():
        return x.new_zeros(grid)  # type: ignore[arg-type]
    x = x.abs()
    for axis, step in enumerate(block):
        if step > 1:
            x = torch.nn.functional.pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, -x.shape[axis] % step])
        if step != 1:
            x = x.unflatten(axis, (grid[axis], -1)).amax(axis + 1)  # type: ignore[no-untyped-call]
    return x.contiguous()


def _empty_spread(scale: Tensor, block: list[int], shape: Sequence[int]) -> Tensor:
    return scale.new_empty([size if step else 1 for size, step in zip(shape, block, strict=True)])


@_define("Tensor scale, int[] block, SymInt[] shape", _empty_spread)
def spread(scale: Tensor, block: list[int], shape: Sequence[int]) -> Tensor:
    """A scale for each block, in a form that broadcasts against a tensor of this shape."""
    for axis, step in enumerate(block):
        if step > 1:
            scale = scale.repeat_interleave(step, axis).narrow(axis, 0, shape[axis])
    return scale.clone(memory_format=torch.contiguous_format)


@_define(
    "Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, int[] block_a, int[] block_b, Tensor? ends, bool fast",
    lambda a, b, *_: a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32),
)
def matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    block_a: Any,
    block_b: Any,
    ends: Tensor | None,
    fast: bool,
) -> Tensor:
    """The IR's matmul of FP8 operands, or of others without scales. It sums in float32, however fast it may be."""
    sides = (a, scale_a, block_a), (b, scale_b, block_b)
    a, b = (x.float() if scale is None else x.float() * spread(scale, block, x.shape) for x, scale, block in sides)
    with torch.autocast(a.device.type, enabled=False):
        if ends is None:
            return a @ b
        product, start = a.new_zeros((*a.shape[:-1], b.shape[-1])), 0
        for group, end in enumerate(ends.tolist()):
            own = slice(start, max(start, end))
            if a.dim() == 2:
                product[own] = a[own] @ b[group]
            else:
                product[group] = a[group, :, own] @ b[group, own]
            start = own.stop
        return product

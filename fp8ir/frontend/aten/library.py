"""The ops of `torch.ops.fp8ir`, each of which is a primitive of the IR."""

from collections.abc import Sequence
from typing import Any

from fp8ir.frontend.aten.casts import convert
from fp8ir.frontend.aten.matmuls import on_grid, scaled_product
from fp8ir.frontend.aten.table import Call, lowers
from fp8ir.frontend.aten.views import broadcast
from fp8ir.frontend.library import block_of
from fp8ir.ir import Cast, Matmul, Node, Overflow, Reduce, Reduction, Size, apply, spread


@lowers("cast", namespace="fp8ir")
def _cast(call: Call, x: Node, dtype: Any, saturate: bool) -> Node:
    return Cast(x, call.dtype, Overflow.SATURATE if saturate else Overflow.NONFINITE)


@lowers("block_amax", namespace="fp8ir")
def _block_amax(call: Call, x: Node, steps: Sequence[int]) -> Node:
    if x.type.numel == 0:
        return broadcast(convert(0, call.dtype), call.shape)
    return Reduce(apply("abs", x, to=x.dtype), Reduction.MAX, block_of(steps))


@lowers("spread", namespace="fp8ir")
def _spread(_: Call, scale: Node, steps: Sequence[int], shape: Sequence[Size]) -> Node:
    return spread(on_grid(scale, block_of(steps), tuple(shape)), block_of(steps), tuple(shape))


@lowers("matmul", namespace="fp8ir")
def _matmul(
    call: Call, a: Node, b: Node, scale_a: Any, scale_b: Any, steps_a: Any, steps_b: Any, ends: Node | None, fast: bool
) -> Node:
    if scale_a is None:
        return convert(Matmul(a, b, ends=ends), call.dtype)
    return scaled_product(a, b, scale_a, scale_b, block_of(steps_a), block_of(steps_b), fast, ends)

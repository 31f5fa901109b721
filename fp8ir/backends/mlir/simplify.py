"""Rewrites that leave only the matmuls and reductions that one `linalg.generic` can be.

Floats are summed in f64, as the interpreter sums them: that is the ideal of every `accumulate` and `split_k`.
"""

from fp8ir.ir import (
    ALL,
    Broadcast,
    Concat,
    DType,
    Matmul,
    Node,
    Reduce,
    Reduction,
    apply,
    cast,
    reshape,
    spread,
)
from fp8ir.ir.size import minimum


def unscaled_matmul(node: Node) -> Node | None:
    """Scales go to the finished sum, unless they change along K or from group to group."""
    if not isinstance(node, Matmul) or node.a.dtype is DType.f64:
        return None
    operands, late = [], []
    for x, scale, block, k in (node.a, node.scale_a, node.block_a, -1), (node.b, node.scale_b, node.block_b, -2):
        x = cast(x, DType.f64)
        if scale is not None and block[k] is ALL and node.ends is None and x.shape[k] != 0:
            late.append(spread(scale, block, node.shape))
        elif scale is not None:
            x = apply("mul", x, spread(scale, block, x.shape))  # exact
        operands.append(x)
    product: Node = Matmul(operands[0], operands[1], ends=node.ends)
    for scale in late:
        product = apply("mul", product, scale)
    return cast(product, node.dtype)


def wide_reduce(node: Node) -> Node | None:
    if not isinstance(node, Reduce):
        return None
    wide = DType.f64 if node.kind is Reduction.SUM and node.dtype.is_float else node.dtype.wide
    return None if node.dtype is wide else cast(node.replace(x=cast(node.x, wide)), node.dtype)


def whole_axis_reduce(node: Node) -> Node | None:
    """Each block becomes an axis of its own, and a partial one is padded."""
    if not isinstance(node, Reduce) or set(node.block) <= {1, ALL}:
        return None
    axis, step = next((axis, step) for axis, step in enumerate(node.block) if step is not ALL and step > 1)
    x, count = node.x, node.shape[axis]
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    length = step if x.shape[axis] % step == 0 else minimum(step, x.shape[axis])
    if missing := count * length - x.shape[axis]:
        x = Concat((x, Broadcast(node.identity, (*before, missing, *after))), axis)
    block = (*node.block[:axis], 1, ALL, *node.block[axis + 1 :])
    return reshape(Reduce(reshape(x, (*before, count, length, *after)), node.kind, block), node.shape)


RULES = (unscaled_matmul, wide_reduce, whole_axis_reduce)

"""Reductions that are too long for a block: split in two, or given to clusters that each own a strip of columns."""

from fp8ir.ir import ALL, Cast, Concat, Map, Matmul, Node, Param, Reduce, Reduction, Result, Target, View, cast
from fp8ir.ir.indexing import Folding
from fp8ir.ir.target import HOPPER

LONGEST_ROW, LONGEST_COLUMN = 1 << 18, 512
"""Elements that one cluster, or one block, reduces alone."""
ROW_PART, COLUMN_PART = 8192, 64
ENOUGH_COLUMNS = 512
"""With this many, clusters that each own a strip of whole columns occupy every SM."""
MOST_RECOMPUTED = 12


def split_reduction(target: Target, node: Node) -> Node | None:
    """A reduction that would leave most SMs idle first reduces parts of one axis, in its producer if it can."""
    if not isinstance(node, Reduce) or set(node.block) - {1, ALL} or node.x.type.numel == 0:
        return None
    axes = [axis for axis, step in enumerate(node.block) if step is ALL and node.x.shape[axis] != 1]
    if not axes:
        return None
    folding, length = Folding.of(node), node.x.shape[axes[-1]]
    step: int | None
    if not folding.axes[-1][1]:  # down the columns of a matrix
        wide = len(axes) == 1 and target.arch >= HOPPER and target.sizes.estimate(folding.rows) >= ENOUGH_COLUMNS
        if wide or target.sizes.rough(length) <= LONGEST_COLUMN:
            return None
        step = COLUMN_PART
    elif isinstance(length, int) and length > LONGEST_ROW:
        step = ROW_PART
    elif len(axes) > 1 and target.sizes.estimate(folding.columns) > 4 * ROW_PART:
        step = ALL
    else:
        return None
    first = tuple(step if axis == axes[-1] else 1 for axis in range(len(node.block)))
    x = cast(node.x, node.dtype.wide) if node.kind is Reduction.SUM else node.x
    return cast(Reduce(Reduce(x, node.kind, first), node.kind, node.block), node.dtype)


def stored_for_strips(reduce: Reduce, target: Target) -> list[Node]:
    """What a long column's extreme is taken of, if that is made of several tensors or by many ops.

    A strip has room for one, and it would compute the value twice: for the extreme, and to be scaled by it.
    """
    folding, estimate = Folding.of(reduce), target.sizes.estimate
    down_columns = folding.axes and not folding.axes[-1][1] and set(reduce.block) <= {1, ALL}
    if reduce.kind is Reduction.SUM or not down_columns or target.sizes.rough(folding.columns) <= LONGEST_COLUMN:
        return []
    x = reduce.x
    while isinstance(x, View) or _is_light(x):
        x = x.operands[0]
    seen, pending, tensors = {x}, [x], 0
    while pending and len(seen) <= MOST_RECOMPUTED:
        node = pending.pop()
        if isinstance(node, Param | Result | Matmul | Reduce):
            tensors += 1
        elif isinstance(node, Concat):
            tensors += len(node.parts)
        else:
            large = {each for each in node.operands if 2 * estimate(each.type.numel) > estimate(x.type.numel)} - seen
            seen |= large
            pending += large
    return [x] if tensors > 1 or pending else []


def _is_light(node: Node) -> bool:
    widens = isinstance(node, Cast) and node.dtype.itemsize >= node.x.dtype.itemsize
    return widens or (isinstance(node, Map) and node.fn in ("abs", "neg"))

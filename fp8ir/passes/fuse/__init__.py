"""Fusion, by one rule: an op joins a region when its indexing can be written in the region's iteration space."""

from functools import partial

from fp8ir.ir import ALL, Graph, Node, Reduce, Reduction, Rule, Target, cast, rewrite
from fp8ir.ir.indexing import Folding
from fp8ir.ir.target import HOPPER
from fp8ir.passes.canonicalize import expand_composite
from fp8ir.passes.concats import leave_long_concat
from fp8ir.passes.fuse.library import lift_library_scales
from fp8ir.passes.fuse.outline import outline
from fp8ir.passes.fuse.regions import partition
from fp8ir.passes.fuse.schedule import fuse_prologue, share_left_operands
from fp8ir.passes.layouts import legalize_dequantizing, skip_empty_operands
from fp8ir.passes.scatters import generate_scatters

LONGEST_ROW, LONGEST_COLUMN = 1 << 18, 512
"""Elements that one cluster, or one block, reduces alone."""
ROW_PART, COLUMN_PART = 8192, 64
ENOUGH_COLUMNS = 512
"""With this many, clusters that each own a strip of whole columns occupy every SM."""


def fuse(graph: Graph, target: Target) -> Graph:
    rules: list[Rule] = [expand_composite, skip_empty_operands, leave_long_concat, partial(split_reduction, target)]
    graph = rewrite(graph, [*rules, partial(legalize_dequantizing, target, {})])
    graph = generate_scatters(lift_library_scales(graph, target))
    parts = partition(graph, target)
    share_left_operands(parts, target)
    for region in parts.regions:
        fuse_prologue(parts, region, target)
    return outline(graph, parts, target)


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

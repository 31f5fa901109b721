"""Fusion, by one rule: an op joins a region when its indexing can be written in the region's iteration space."""

from functools import partial

from fp8ir.ir import Graph, Rule, Target, rewrite
from fp8ir.passes.canonicalize import expand_composite
from fp8ir.passes.concats import leave_long_concat
from fp8ir.passes.fuse.library import lift_library_scales
from fp8ir.passes.fuse.outline import outline
from fp8ir.passes.fuse.reductions import split_reduction
from fp8ir.passes.fuse.regions import partition
from fp8ir.passes.fuse.schedule import fuse_prologue, share_left_operands
from fp8ir.passes.layouts import legalize_dequantizing, skip_empty_operands
from fp8ir.passes.scatters import generate_scatters


def fuse(graph: Graph, target: Target) -> Graph:
    rules: list[Rule] = [expand_composite, skip_empty_operands, leave_long_concat, partial(split_reduction, target)]
    graph = rewrite(graph, [*rules, partial(legalize_dequantizing, target, {})])
    graph = generate_scatters(lift_library_scales(graph, target))
    parts = partition(graph, target)
    share_left_operands(parts, target)
    for region in parts.regions:
        fuse_prologue(parts, region, target)
    return outline(graph, parts, target)

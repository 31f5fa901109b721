"""Turning a partition's regions into `Fusion` ops."""

from fp8ir.ir import Fusion, Graph, Matmul, Node, Param, Target, View, results_of, walk, with_nodes
from fp8ir.ir.dequantized import dequantized
from fp8ir.passes.fuse.placement import is_boundary
from fp8ir.passes.fuse.regions import Partition, Region
from fp8ir.passes.fuse.schedule import scheduled, skeleton


def outline(graph: Graph, parts: Partition, target: Target) -> Graph:
    new: dict[Node, Node] = {}

    def rebuild(*roots: Node) -> None:
        for node in walk(roots, new.__contains__):
            if node not in new:
                new[node] = node.with_operands(new)

    steps: list[tuple[int, Region | Node]] = [(region.wave, region) for region in reversed(parts.regions)]
    steps += [(parts.places[node].wave, node) for node in graph.nodes if is_boundary(node)]
    for _, step in sorted(steps, key=lambda step: step[0]):
        if isinstance(step, Region):
            new.update(zip(step.results, results_of(_fusion(step, parts, new, target)), strict=True))
        else:
            rebuild(step)
    rebuild(*graph.results)
    return with_nodes(graph, new)


def _fusion(region: Region, parts: Partition, new: dict[Node, Node], target: Target) -> Fusion:
    weights = (dequantized(matmul, target) for product in region.products for matmul in product.matmuls)
    dequantizing = {step for weight in weights if weight for step in weight.steps}

    def is_input(node: Node) -> bool:
        stored = node in parts.home and parts.home[node].wave < region.wave
        return is_boundary(node) or (stored and node not in dequantizing)

    kind = skeleton(region, target)
    members = walk(region.results, is_input)
    inputs = [node for node in members if is_input(node)]
    params = [Param(x.name if isinstance(x, Param) else "in", x.type, location=x.location) for x in inputs]
    inner: dict[Node, Node] = dict(zip(inputs, params, strict=True))
    refused = []
    for node in members:
        if node in inner:
            continue
        inner[node] = copy = node.with_operands(inner) if node.operands else node.replace()
        if isinstance(copy, Matmul) and region.products:
            inner[node] = scheduled(copy, region, target)
        if not isinstance(node, View) and parts.places[node].wave == region.wave:
            refused.append(parts.places[node].refused)
    body = Graph(kind.value, tuple(params), tuple(inner[result] for result in region.results))
    reasons = tuple(dict.fromkeys(filter(None, refused + region.refused)))
    return Fusion(tuple(new[x] for x in inputs), body, kind, reasons, location=region.results[-1].location)

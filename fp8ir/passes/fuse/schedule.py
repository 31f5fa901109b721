"""Which skeleton runs a matmul, how it splits K, and whether it computes its own left operand."""

from collections.abc import Hashable

from fp8ir.ir import Accumulate, Matmul, Node, Skeleton, Target, storage
from fp8ir.ir.indexing import Folding, reached, resolve
from fp8ir.ir.size import ceil_div
from fp8ir.ir.target import FEW_ROWS, K_STEP, WEIGHT_ROWS, most_rings
from fp8ir.passes.fuse.regions import Partition, Region
from fp8ir.passes.fuse.spaces import Library, Product, Rows

CLUSTERS, LEAST_STEPS, UNSPLIT_STEPS = (1, 2, 3, 4, 8), 8, 16
"""A cluster takes about a microsecond more to start, so each of its blocks needs enough steps along K."""
MOST_SHARED = 8
MOST_PROLOGUE_ROWS, MOST_PROLOGUE = 8, 5120
"""Elements of the left operand that every block may compute for itself before a kernel of their own is faster."""


def skeleton(region: Region, target: Target) -> Skeleton:
    space = region.space
    if not isinstance(space, Product):
        return Skeleton.LIBRARY if isinstance(space, Library) else Skeleton.ROWS
    one_matrix = all(matmul.b.type.rank == 2 for matmul in space.matmuls)
    return Skeleton.FEW_ROWS if one_matrix and target.sizes.typical(space.rows) <= FEW_ROWS else Skeleton.GEMM


def _tiles(space: Product, target: Target) -> int:
    return ceil_div(target.sizes.estimate(space.columns), WEIGHT_ROWS)


def scheduled(matmul: Matmul, region: Region, target: Target) -> Node:
    """The matmul with the choices that change its bits. Only a large, plain one gains from fast accumulation."""
    if skeleton(region, target) is Skeleton.GEMM:
        plain = matmul.ends is None and not matmul.k_blocks
        return matmul.replace(split_k=1, accumulate=matmul.accumulate if plain else Accumulate.PROMOTED)
    steps = ceil_div(target.sizes.rough(matmul.a.shape[1]), K_STEP)
    tiles = sum(_tiles(space, target) for space in region.products)
    # Clusters of more than two blocks cannot use every SM, as each must fit in one group of SMs.
    fitting = (size for size in CLUSTERS if tiles * size <= target.sm_count * (1 if size <= 2 else 0.85))
    cluster = max((size for size in fitting if steps >= max(size * LEAST_STEPS, UNSPLIT_STEPS + 1)), default=1)
    warpgroups = min(steps, most_rings(matmul, len(region.products[0].panels), target.sizes.typical(matmul.shape[0])))
    return matmul.replace(split_k=cluster * warpgroups, accumulate=Accumulate.PROMOTED)


def share_left_operands(parts: Partition, target: Target) -> None:
    """Few-rows matmuls of one left operand, such as q, k and v, become one kernel, which fills the SMs better."""
    hosts: dict[Hashable, Region] = {}
    for region in reversed(parts.regions):
        if isinstance(region.space, Product) and skeleton(region, target) is Skeleton.FEW_ROWS:
            matmul = next(iter(region.space.matmuls))
            key = region.wave, matmul.a, matmul.b.dtype, matmul.k_blocks, len(region.space.panels)
            host = hosts.setdefault(key, region)
            if len(host.products) == MOST_SHARED:
                hosts[key] = region
            elif host is not region:
                parts.merge(region, host)


def fuse_prologue(parts: Partition, region: Region, target: Target) -> None:
    """Dissolve the rows region that makes a few-rows matmul's left operand into that matmul's region, if it pays."""
    space = region.space
    if not isinstance(space, Product) or skeleton(region, target) is not Skeleton.FEW_ROWS:
        return
    matmul = next(iter(space.matmuls))
    producer = parts.home.get(storage(matmul.a)[0])
    if producer is None or skeleton(producer, target) is not Skeleton.ROWS:
        return
    if refusal := _prologue_refusal(parts, producer, region, space, target):
        region.refused.append(f"no prologue: {refusal}")
        return
    for node in producer.results:
        del parts.home[node]
    producer.results.clear()


def _prologue_refusal(parts: Partition, producer: Region, region: Region, space: Product, target: Target) -> str:
    matmul = next(iter(space.matmuls))
    if matmul.k_blocks:
        return "its scales vary along K"
    a, left = matmul.a, Rows(Folding.matrix(*matmul.a.shape))
    tokens = 1 << (target.sizes.typical(left.rows) - 1).bit_length()
    if not isinstance(left.columns, int) or left.columns % K_STEP:
        return f"K is not a literal multiple of {K_STEP}"
    if tokens > MOST_PROLOGUE_ROWS or tokens * left.columns > MOST_PROLOGUE:
        return "every block would repeat too much work"
    weights = {storage(matmul.b)[0] for each in region.products for matmul in each.matmuls}
    inside = {producer, region, *region.merged}
    if any(node in weights or not parts.readers[node] <= inside for node in producer.results):
        return "other kernels need the left operand's region too"
    owner, position = resolve(a, left.position(a) or 0)
    if producer.space not in (None, left) or (producer.space and position != left.position(owner)):
        return "the left operand's reductions do not run along K"
    spaces = [(result, parts.places[result].space) for result in region.results]
    roots = [(result, own.position(result) or 0) for result, own in spaces if isinstance(own, Rows)]
    for node, position in reached(roots, lambda node: node not in region.results and _in_memory(parts, node)):
        if node in producer.results and (node.type.numel, position) != (left.rows, left.row):
            return "the epilogue needs more of the left operand's region than a value a row"
    return ""


def _in_memory(parts: Partition, node: Node) -> bool:
    return node in parts.home or parts.places[node].stored

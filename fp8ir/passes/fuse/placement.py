"""The forward sweep: the earliest wave of kernels that can compute each node, and the space that it is tied to.

Kernels of one wave never read each other's results, so no grouping within a wave can make a cycle.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from fp8ir.ir import (
    ALL,
    POINTWISE,
    Cast,
    Fusion,
    Graph,
    Map,
    Matmul,
    Node,
    Opaque,
    Param,
    Reduce,
    Result,
    Scatter,
    Size,
    Target,
    View,
    storage,
    symbol,
    walk,
)
from fp8ir.ir.dequantized import dequantized
from fp8ir.ir.indexing import Element, Folding, reduced_source, resolve, sources
from fp8ir.passes.fuse.reductions import stored_for_strips
from fp8ir.passes.fuse.spaces import MOST_PANELS, Library, Product, Rows, Space

MOST_WORK = 96
"""Ops deep that one element's expression may grow before it is stored. It bounds a kernel's size."""
MOST_CUT = 8
MANY_USES = 4
"""Of each element of a transcendental, from which it is better read than computed again."""
LARGE_EPILOGUE, LARGE_OPERAND = 1 << 23, 1 << 21


class Place(NamedTuple):
    wave: int
    space: Space | None = None  # None: pointwise work on memory, which any kernel can do
    work: int = 0
    stored: bool = False  # its users can only read it from memory
    refused: str = ""  # why it is not in the wave of its operands


def is_boundary(node: Node) -> bool:
    """Whether the node is in memory before any new region is formed."""
    return isinstance(node, Param | Opaque | Fusion | Result)


def memory_operands(node: Node, target: Target) -> list[Node]:
    """The nodes that must be in memory for this one to run."""
    if isinstance(node, Matmul) and target.generates(node):
        scales = (node.scale_a, node.block_a[-1:]), (node.scale_b, node.block_b[-2:-1])
        along_k = [_before_casts(scale) for scale, step in scales if scale and step != (ALL,)]
        return [storage(node.a)[0], storage(node.b)[0], *along_k]
    if isinstance(node, Reduce):
        return stored_for_strips(node, target)
    if isinstance(node, Scatter):  # so that the counter behind an index is read early, and can be updated in place
        return [storage(node.index)[0]]
    if isinstance(node, Matmul) and (weight := dequantized(node, target)):
        return [storage(node.a)[0], *(x for step in weight.steps for x in step.operands if x not in weight.steps)]
    return [storage(operand)[0] for operand in node.operands] if isinstance(node, Matmul) or is_boundary(node) else []


def _before_casts(scale: Node) -> Node:
    """A scale along K is read at every step, where there is time for a cast but for no more."""
    while isinstance(scale := storage(scale)[0], Cast):
        scale = scale.x
    return scale


@dataclass
class Placement:
    graph: Graph
    target: Target
    unsplit: Collection[Matmul]
    """Matmuls whose columns are needed in more than one way, so that their epilogues must cover them all."""
    places: dict[Node, Place] = field(default_factory=dict)
    cuts: dict[Node, frozenset[Node]] = field(default_factory=dict)
    """For each node, the nodes whose trip through memory is the cheapest way to have it in a later kernel."""

    def __post_init__(self) -> None:
        self.needed = {storage(result)[0] for result in self.graph.results}
        self.needed.update(owner for node in self.graph.nodes for owner in memory_operands(node, self.target))
        self._spread, self._crossing = _spreads(self.graph, self.target), set[Node]()
        for node in self.graph.nodes:
            if not isinstance(node, View):
                place = self._place(node)
                self.places[node] = place._replace(stored=True) if place.work > MOST_WORK else place
                self.cuts[node] = self._cheapest_cut(node)
        # What a refused node reads is stored anyway, so others can start from that too.
        refused = (node for node, place in self.places.items() if place.refused)
        self._crossing = {x for node in refused for operand in node.operands for x in self.cuts[storage(operand)[0]]}
        for node in self.places if self._crossing else ():
            self.cuts[node] = self._cheapest_cut(node)

    def _place(self, node: Node) -> Place:
        ready = max((self.places[owner].wave for owner in memory_operands(node, self.target)), default=0)
        if is_boundary(node):
            return Place(ready + (not isinstance(node, Param | Result)), stored=True)
        if isinstance(node, Matmul) and not (self.target.generates(node) or dequantized(node, self.target)):
            return Place(ready + 1, Library(node))
        inputs = [storage(operand)[0] for operand in node.operands]
        wave = max([ready + 1, *(self.places[x].wave + self.places[x].stored for x in inputs)])
        if node.type.numel == 0:
            return Place(wave)
        if isinstance(node, Scatter):  # only a pointwise kernel can store one
            return Place(max([wave, *(self.places[x].wave + 1 for x in inputs if self.places[x].space)]), stored=True)
        tied = {x: space for x in inputs if self.places[x].wave == wave and (space := self.places[x].space)}
        space, refused = self._join(node, tied) if tied else (None, "")
        wave += bool(refused)
        return Place(wave, space or self._own_space(node), self._work(node, wave), refused=refused)

    def _own_space(self, node: Node) -> Rows | None:
        if not isinstance(node, Reduce):
            return Product.of(node) if isinstance(node, Matmul) else None
        x = storage(node.x)[0]
        if isinstance(x, Reduce) and isinstance(before := self.places[x].space, Rows):
            return Rows(Folding.of(node), large=before.large)
        rough = self.target.sizes.rough
        return Rows(Folding.of(node), large=frozenset(y for y in self.cuts[x] if rough(y.type.numel) >= LARGE_OPERAND))

    def _join(self, node: Node, tied: dict[Node, Space]) -> tuple[Space | None, str]:
        """The space in which the node can use these operands from registers, or the reason that there is none."""
        first = next(iter(tied.values()))
        products = {x: space for x, space in tied.items() if isinstance(space, Product)}
        if isinstance(node, Matmul):
            return None, "a matmul's scales must be complete before it starts"
        if isinstance(first, Library):
            if isinstance(node, Cast) and node.x is first.matmul and not node.dtype.is_fp8:
                return first, ""
            return None, "PyTorch runs the matmul before it"
        if products and isinstance(node, Reduce):
            return None, "a reduction needs whole rows, and a matmul's block owns only a tile"
        if len(products) == len(tied):
            return self._join_products(node, products)
        own = Folding.of(node) if isinstance(node, Reduce) else first.folding
        group = first.folding.group_of(node.type.numel)
        of_groups = own != first.folding and group is not None and own == Folding.matrix(node.type.numel, group)
        alike = [space for space in tied.values() if type(space) is Rows and space.folding == first.folding]
        if len(alike) < len(tied) or (own != first.folding and not of_groups):
            return None, "its operands and its own reduction do not run along the same rows"
        grouped = of_groups or any(space.grouped for space in alike)
        space = Rows(first.folding, grouped=grouped, large=frozenset(x for space in alike for x in space.large))
        elements = _elements(node, space)
        if elements is None or not all(space.owns(x, position) for x, position in elements if x in tied):
            return None, "it reads the reductions of other rows"
        return space, ""

    def _join_products(self, node: Node, tied: dict[Node, Product]) -> tuple[Space | None, str]:
        rows = next(iter(tied.values())).rows
        frame = Rows(Folding.matrix(rows, node.type.numel // rows))
        elements = _elements(node, frame) if frame.rows * frame.columns == node.type.numel else None
        shifted = [tied[x].shifted(frame, position) for x, position in elements or () if x in tied]
        if elements is None or None in shifted:
            return None, "it reads elements of a matmul that lie in other tiles"
        space = Product(frame.folding, frozenset(panel for panels in shifted for panel in panels or ()))
        if not space.is_one_kernel():
            return None, f"an epilogue reads at most {MOST_PANELS} column ranges, from matmuls of one left operand"
        if any(matmul in self.unsplit and space != Product.of(matmul) for matmul in space.matmuls):
            return None, "the matmul's result is also needed in another form"
        return space, ""

    def _work(self, node: Node, wave: int) -> int:
        """Operands that are read at one position share their work; at different positions it adds up."""
        if isinstance(node, Reduce):
            elements = [(storage(node.x)[0], symbol("#any"))]
        else:
            elements = [resolve(*source) for source in sources(node, symbol("#any", node.type.numel))]
        work: dict[Size | None, int] = {}
        estimate = self.target.sizes.estimate
        for x, position in elements:
            place = self.places[x]
            if not (place.wave < wave and (place.stored or x in self.needed or (place.space and x in self.cuts[x]))):
                key = position if estimate(x.type.numel) >= estimate(node.type.numel) else None
                work[key] = max(work.get(key, 0), place.work)
        broadcast = work.pop(None, 0)
        return 1 + max(broadcast, sum(work.values()))

    def _cheapest_cut(self, node: Node) -> frozenset[Node]:
        itself = frozenset([node])
        if self.places[node].stored or node in self.needed or isinstance(node, Reduce | Matmul):
            return itself
        if node in self._crossing or self._is_table(node):
            return itself
        inputs = [storage(operand)[0] for operand in node.operands]
        before = frozenset(x for operand in inputs for x in self.cuts[operand])
        saving = self._traffic(before) - self._traffic(itself)
        # On a tie, compute as much as possible first, unless what came before must be kept for others anyway.
        sole_user = all(len(self.graph.users[operand]) == 1 for operand in node.operands if operand.shape)
        sooner = saving == 0 and sole_user and not self._idles_tensor_cores(node, before)
        return itself if saving > 0 or sooner or len(before) > MOST_CUT else before

    def _is_table(self, node: Node) -> bool:
        """Whether it is long work that is broadcast, such as a rotary embedding's sines."""
        free = self.places[node].space is None
        return free and _is_long(node) and self._spread[node] >= MANY_USES * self._count(node)

    def _idles_tensor_cores(self, node: Node, before: frozenset[Node]) -> bool:
        """Whether it is long work in a large epilogue. A kernel that is bound by memory has time for that."""
        space = self.places[node].space
        if not isinstance(space, Product) or self.target.sizes.rough(node.type.numel) < LARGE_EPILOGUE:
            return False
        return any(_is_long(x) for x in walk([node], before.__contains__) if x not in before)

    def _count(self, node: Node) -> int:
        return self.target.sizes.estimate(node.type.numel)

    def _traffic(self, nodes: frozenset[Node]) -> int:
        """Bytes to read the nodes, and to write those that are not in memory anyway."""
        written = (x for x in nodes if not (self.places[x].stored or x in self.needed or x in self._crossing))
        return sum(self._count(x) * x.dtype.itemsize for x in (*nodes, *written))


def _is_long(node: Node) -> bool:
    return isinstance(node, Map) and POINTWISE[node.fn].transcendental


def _spreads(graph: Graph, target: Target) -> dict[Node, int]:
    """For each node, the most elements that pointwise work makes of it."""
    spreads: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        if not is_boundary(node) and not isinstance(node, Reduce | Matmul):
            spreads[node] = max(
                [target.sizes.estimate(node.type.numel), *(spreads.get(x, 0) for x in graph.users[node])]
            )
    return spreads


def _elements(node: Node, space: Rows) -> list[Element] | None:
    """What the node reads at a point of the space, if it fits the space."""
    if isinstance(node, Reduce) and node.type.numel == space.rows:
        return [resolve(node.x, reduced_source(node, space.row, space.column)[0])]
    if isinstance(node, Reduce):
        return [resolve(node.x, space.folding.position(space.row, space.column))]
    position = space.position(node)
    return None if position is None else [resolve(*source) for source in sources(node, position)]

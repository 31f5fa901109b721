"""The backward sweep: which nodes go through memory, and which kernel stores each."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from fp8ir.ir import Graph, Matmul, Node, Scatter, Size, Target, View, storage
from fp8ir.passes.fuse.placement import Placement, is_boundary
from fp8ir.passes.fuse.spaces import Product, Rows, Space

MOST_RESULTS = 128
"""Of one kernel without a matmul, whose arguments and time to compile grow with them."""


@dataclass(eq=False)
class Region:
    """A kernel. It computes its results from what earlier waves stored, and recomputes all that lies between."""

    wave: int
    space: Space | None
    results: list[Node] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    merged: list["Region"] = field(default_factory=list)  # those whose results it has taken over

    @property
    def products(self) -> list[Product]:
        return [region.space for region in (self, *self.merged) if isinstance(region.space, Product)]


class Partition:
    """The regions of a graph."""

    def __init__(self, graph: Graph, target: Target, unsplit: frozenset[Matmul]) -> None:
        self.placement = Placement(graph, target, unsplit)
        self.places = self.placement.places
        self.home: dict[Node, Region] = {}
        """The region that stores each stored node."""
        self.readers: dict[Node, set[Region | None]] = defaultdict(set)
        """The regions that use each node; None stands for the caller and for ops outside any region."""
        self._regions: list[Region] = []
        self._open: dict[tuple[int, Space | Size], Region] = {}
        self._reducing: dict[tuple[int, Size], dict[Rows, None]] = defaultdict(dict)
        for place in self.places.values():
            if type(space := place.space) is Rows:
                self._reducing[place.wave, space.rows * space.columns][space] = None
        for result in graph.results:
            self.readers[storage(result)[0]].add(None)
        for node in reversed(graph.nodes):
            if not isinstance(node, View):
                self._visit(node)
        for region in self._regions:
            region.results.reverse()
        self._share_launches()

    @property
    def regions(self) -> list[Region]:
        return [region for region in self._regions if region.results]

    def _visit(self, node: Node) -> None:
        readers = self.readers[node]
        if is_boundary(node):
            computing: set[Region | None] = {None}
        elif self._is_stored(node):
            home = self.home[node] = self._region_for(node)
            home.results.append(node)
            computing = {home, *(region for region in readers if region and region.wave == home.wave)}
        else:
            computing = readers
        for operand in node.operands:
            self.readers[storage(operand)[0]] |= computing

    def _share_launches(self) -> None:
        """Pointwise regions of any sizes become one, if only the caller waits for them: that keeps no memory longer."""
        shared: dict[int, Region] = {}
        for region in reversed(self.regions):
            if region.space is None and all(self.readers[x] <= {None} and x.type.numel != 0 for x in region.results):
                host = shared.setdefault(region.wave, region)
                if len(host.results) + len(region.results) > MOST_RESULTS:
                    shared[region.wave] = region
                elif host is not region:
                    self.merge(region, host)

    def merge(self, region: Region, host: Region) -> None:
        """Of two regions of one wave."""
        self.home.update(dict.fromkeys(region.results, host))
        host.results += region.results
        host.merged += [region, *region.merged]
        region.results.clear()

    def _is_stored(self, node: Node) -> bool:
        place, readers = self.places[node], self.readers[node]
        if node in self.placement.needed:
            return True
        if not any(region and region.wave > place.wave for region in readers):
            return False
        shared = place.space is not None or len(readers) > 1
        return place.stored or (shared and node in self.placement.cuts[node])

    def _region_for(self, node: Node) -> Region:
        """Nodes of one wave and one space share a kernel."""
        wave, space = self.places[node][:2]
        space = space or (None if isinstance(node, Scatter) else self._host(node, wave))
        key = wave, space or node.type.numel
        if key not in self._open or (not isinstance(space, Product) and len(self._open[key].results) >= MOST_RESULTS):
            self._open[key] = Region(wave, space)
            self._regions.append(self._open[key])
        return self._open[key]

    def _host(self, node: Node, wave: int) -> Rows | None:
        """A space of pointwise work's own size. One of large tensors must compute it anyway, or read what it reads."""
        reading = {region.space for region in self.readers[node] if region and region.wave == wave}
        read = {x for operand in node.operands for x in self.placement.cuts[storage(operand)[0]]}
        spaces = self._reducing.get((wave, node.type.numel), {})
        fitting = (space for space in spaces if space in reading or space.large & read or not space.large)
        return max(fitting, key=reading.__contains__, default=None)


def partition(graph: Graph, target: Target) -> Partition:
    """Partition the graph so that no matmul is computed twice."""
    unsplit: frozenset[Matmul] = frozenset()
    while True:
        parts = Partition(graph, target, unsplit)
        kernels = Counter(
            m for region in parts.regions if isinstance(region.space, Product) for m in region.space.matmuls
        )
        repeated = {matmul for matmul, count in kernels.items() if count > 1}
        if not repeated:
            return parts
        unsplit |= repeated

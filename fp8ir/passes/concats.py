"""Flat concatenations. Each write through a slice wraps the whole buffer in one more concat, which this undoes.

It is not a `Rule`: flattening every link of such a chain, and not only the last, would take quadratic time.
"""

from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

from fp8ir.ir import Cast, Concat, Graph, Node, Opaque, Operand, Result, Size, Slice, View, located, with_nodes
from fp8ir.ir.size import at_most

MANY_PARTS = 3
"""From this many, a cast goes to the parts, so that each is read and converted by its own threads."""
MOST_PARTS = 256
"""Of a concat in a generated kernel, whose arguments and time to compile grow with them."""


class _Span(NamedTuple):
    """A node's elements from `start` up to `end`, along the axis in question."""

    node: Node
    start: Size
    end: Size


def flatten_concats(graph: Graph) -> Graph | None:
    """Nested concats become one, a slice of one becomes the parts that it covers, and a cast goes to the parts.

    None if the graph has none of these.
    """
    if not any(isinstance(node, Concat) for node in graph.nodes):
        return None
    chains = _Chains(graph)
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = node.with_operands(new)
        with located(node.location):
            if node in chains.axes and node not in chains.links:
                axis, spans = chains.axes[node], chains.leaves(node)
                if spans and [span.node for span in spans] != list(node.operands):
                    parts = tuple(Slice(new[x], axis, start, end - start) for x, start, end in spans)
                    new[node] = Concat(parts, axis)  # the rules drop a slice of everything, and a concat of one part
            elif isinstance(node, Cast) and len(graph.users[node.x]) == 1 and node.x not in chains.returned:
                whole = new[node.x]
                if isinstance(whole, Concat) and len(whole.parts) >= MANY_PARTS:
                    new[node] = Concat(tuple(node.replace(x=part) for part in whole.parts), whole.axis)
    return with_nodes(graph, new) if any(node is not old for old, node in new.items()) else None


def leave_long_concat(node: Node) -> Node | None:
    """PyTorch joins any number of parts."""
    if not isinstance(node, Concat) or len(node.parts) <= MOST_PARTS:
        return None
    args = tuple(map(Operand, range(len(node.parts)))), node.axis
    return Result(Opaque(node.parts, "aten.cat.default", args, (), node.types), 0)


class _Chains:
    """The concats of a graph, and the slices of them along their own axis. `links` are read only by others of these."""

    def __init__(self, graph: Graph) -> None:
        kept = self.returned = set(graph.results)  # a returned view keeps its strides and the memory that it shares
        for node in reversed(graph.nodes):
            if node in kept and isinstance(node, View):
                kept.add(node.x)
        self.axes: dict[Node, int] = {}
        self._cuts: dict[Node, list[Size]] = {}
        for node in graph.nodes:
            if isinstance(node, Concat):
                self.axes[node] = node.axis
                self._cuts[node] = [0, *accumulate(part.shape[node.axis] for part in node.parts)]
            elif isinstance(node, Slice) and (self.axes.get(node.x), node.step) == (node.axis, 1) and node not in kept:
                self.axes[node] = node.axis
        self.links = {
            node
            for node, axis in self.axes.items()
            if node not in kept and all(self.axes.get(user) == axis for user in graph.users[node])
        }
        self._opened: set[_Span] = set()

    def leaves(self, root: Node) -> list[_Span]:
        """What the node is made of, in order."""
        axis, found = self.axes[root], []
        pending = [_Span(root, 0, root.shape[axis])]
        while pending:
            span = node, start, end = pending.pop()
            if start == end:
                continue
            if self.axes.get(node) != axis:
                found.append(span)
            elif isinstance(node, Slice):
                pending.append(_Span(node.x, node.start + start, node.start + end))
            elif len(parts := self._covered(span)) == 1 or (parts and self._may_open(span, root)):
                pending += reversed(parts)
            else:
                found.append(span)
        return found

    def _may_open(self, span: _Span, root: Node) -> bool:
        """Listing the same parts in two places could make the graph grow without bound."""
        is_first = span not in self._opened
        self._opened.add(span)
        return span.node is root or (is_first and span.node in self.links)

    def _covered(self, span: _Span) -> list[_Span]:
        """The pieces of a concat's parts that a span covers; none if the symbols' values decide which those are."""
        concat, start, end = span
        cuts = self._cuts[concat]
        inner = range(1, len(cuts) - 1)
        first = bisect_left(inner, True, key=lambda index: not at_most(cuts[index], start))
        last = bisect_left(inner, True, key=lambda index: at_most(end, cuts[index]))
        starts_inside = start == cuts[first] or at_most(start, cuts[first + 1])
        ends_inside = end == cuts[last + 1] or at_most(cuts[last], end)
        if last < first or (first < last and not (starts_inside and ends_inside)):
            return []
        edges = [start, *cuts[first + 1 : last + 1], end]
        return [
            _Span(concat.operands[index], low - cuts[index], high - cuts[index])
            for index, low, high in zip(range(first, last + 1), edges, edges[1:], strict=False)
        ]

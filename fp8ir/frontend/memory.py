"""Functionalization: a write makes a new node, which every view of the same memory then reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from fp8ir.frontend.aten.views import join
from fp8ir.frontend.errors import Untraceable
from fp8ir.ir import (
    Bitcast,
    Concat,
    DType,
    Node,
    Opaque,
    Operand,
    Relayout,
    Reshape,
    Result,
    Size,
    Slice,
    TensorType,
    Transpose,
    View,
    reshape,
)
from fp8ir.ir.errors import current_location
from fp8ir.ir.size import at_most

Alias = View | Relayout | Bitcast
"""What shares memory in PyTorch. A relayout is one that a reshape needed."""


@dataclass(eq=False)
class Memory:
    contents: Node


@dataclass(eq=False)
class Window:
    """One of PyTorch's tensors: `node` is a chain of views of `base`, which is what `memory` held at the time."""

    memory: Memory
    base: Node
    node: Node

    @staticmethod
    def fresh(node: Node) -> "Window":
        return Window(Memory(node), node, node)

    def read(self) -> Node:
        if self.base is not self.memory.contents:
            node = self.memory.contents
            for view in reversed(self._views()):
                node = view.replace(x=node)
            self.base, self.node = self.memory.contents, node
        return self.node

    def write(self, node: Node) -> None:
        self.read()
        for view in self._views():
            node = _scatter(view, node)
        self.memory.contents = node

    def _views(self) -> list[Alias]:
        """From `node` down to `base`."""
        views, node = [], self.node
        while node is not self.base:
            if not isinstance(node, Alias):
                message = "this memory is written, and also seen through a view that the IR lacks. Clone that view."
                raise Untraceable(message, current_location())
            views.append(node)
            node = node.x
        return views


def _scatter(view: Alias, part: Node) -> Node:
    """`view.x`, with what the view shows replaced by `part`."""
    whole = view.x
    match view:
        case Bitcast() if whole.dtype is DType.i1:
            raise Untraceable(
                "this writes numbers into the bytes of booleans. Clone the view first.", current_location()
            )
        case Bitcast():
            return Bitcast(part, whole.dtype)
        case Transpose(_, permutation):
            return Transpose(part, tuple(map(permutation.index, range(len(permutation)))))
        case Slice(_, axis, start, size, 1):
            before, after = _pieces(whole, axis, 0, start), _pieces(whole, axis, start + size, whole.shape[axis])
            return join([*before, *_pieces(part, axis, 0, size), *after] or [whole], axis)
        case Slice(_, axis, start, size, step):
            args = (Operand(0), Operand(1), axis, start, start + size * step, step)
            declared = (TensorType.dense(whole.dtype, whole.shape),)
            return Result(Opaque((whole, part), "aten.slice_scatter.default", args, (), declared), 0)
    if not isinstance(view, Reshape) and whole.type.numel != part.type.numel:
        view.fail("several elements of the tensor that is written share memory. Clone it first.")
    return reshape(part, whole.shape)


def _pieces(x: Node, axis: int, start: Size, end: Size) -> list[Node]:
    """A range of one axis, read from the parts that were joined along it. So many writes make one flat concat."""
    pieces: list[Node] = []
    parts = _parts(x, axis)
    for part, first in zip(parts, accumulate((part.shape[axis] for part in parts), initial=0), strict=False):
        length, low, high = part.shape[axis], start - first, end - first
        if start == end or at_most(high, 0) or at_most(length, low):
            continue
        low, high = 0 if at_most(low, 0) else low, length if at_most(length, high) else high
        if not at_most(0, low) or not at_most(high, length):  # which parts it covers depends on the token count
            return [Slice(x, axis, start, end - start)]
        if (low, high) == (0, length):
            pieces.append(part)
        elif isinstance(part, Slice) and (part.axis, part.step) == (axis, 1):
            pieces.append(Slice(part.x, axis, part.start + low, high - low))
        else:
            pieces.append(Slice(part, axis, low, high - low))
    return pieces


def _parts(x: Node, axis: int) -> Sequence[Node]:
    source = x
    while isinstance(source, Reshape | Relayout):
        source = source.x
    return source.parts if isinstance(source, Concat) and (source.axis, source.shape) == (axis, x.shape) else [x]

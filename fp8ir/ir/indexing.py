"""Pushing an element's position from a node to its operands: what fusion and code generation both stand on.

A position is an element's row-major rank in its tensor, whatever the layout, as an expression of loop indices.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from fp8ir.ir.node import Node
from fp8ir.ir.ops import Concat, Expand, Gather, Matmul, Reduce
from fp8ir.ir.size import Size, at_most, product, recombine, round_up, running_totals, symbol
from fp8ir.ir.types import ALL, Block, Layout, Shape, TensorType, block_extents
from fp8ir.ir.views import Reshape, Slice, Transpose, View

Element: TypeAlias = tuple[Node, Size]
GROUP = "#group"
"""The symbol for the group that a grouped matmul's row is in."""
GROUP_SIZES = (8, 16, 32, 64, 128, 256)
GATHERED = "#gathered"
"""The symbol for the index that a gather reads."""


def unflatten(position: Size, shape: Sequence[Size]) -> list[Size]:
    index: list[Size] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        position, index[axis] = position // shape[axis], position % shape[axis]
    if axes:
        index[axes[0]] = position
    return index


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The position of an index. Along an axis of size 1 any index is 0, which is broadcasting."""
    return _offset(index, shape, Layout.dense(tuple(shape)).strides)


def address(tensor: TensorType, position: Size) -> Size:
    """Elements from the start of the tensor's memory."""
    if tensor.strides == Layout.dense(tensor.shape).strides:
        return position
    return _offset(unflatten(position, tensor.shape), tensor.shape, tensor.strides)


def _offset(index: Sequence[Size], shape: Sequence[Size], strides: Shape) -> Size:
    return recombine(sum(i * stride for i, size, stride in zip(index, shape, strides, strict=True) if size != 1))


def resolve(node: Node, position: Size) -> Element:
    """The same element, in the node behind any views."""
    while isinstance(node, View):
        [(node, position)] = sources(node, position)
    return node, position


def sources(node: Node, position: Size) -> list[Element]:
    """The operands' elements that one element is made of. For a matmul, those are its scales on the finished sum."""
    mixes = isinstance(node, Transpose | Slice | Concat | Gather | Matmul)
    if isinstance(node, Reshape) or (not mixes and all(o.shape in (node.shape, ()) for o in node.operands)):
        return [(operand, position if operand.shape else 0) for operand in node.operands]
    index = unflatten(position, node.shape)
    match node:
        case Transpose(x, permutation):
            return [_element(x, [index[permutation.index(axis)] for axis in range(len(index))])]
        case Slice(x, axis, start, _, step):
            index[axis] = start + index[axis] * step
            return [_element(x, index)]
        case Expand(x, block):
            return [_element(x, _block_index(index, block))]
        case Concat():
            return [element for _, element in concat_sources(node, position)]
        case Gather(x, indices):
            rank = indices.type.rank
            return [_element(indices, index[:rank]), _element(x, [symbol(GATHERED, x.shape[0]), *index[rank:]])]
        case Matmul():
            return [scale for scale in scale_sources(node, position, None) if scale]
    return [_element(operand, index[len(index) - operand.type.rank :]) for operand in node.operands]


def concat_sources(concat: Concat, position: Size) -> list[tuple[Size, Element]]:
    """Where each part starts that the position may lie in, and its element there.

    Outside a part the index wraps around to stay inside it, so all can be read before one is chosen.
    """
    index, found = unflatten(position, concat.shape), []
    along, sizes = index[concat.axis], [part.shape[concat.axis] for part in concat.parts]
    for part, start, size in zip(concat.parts, running_totals(sizes), sizes, strict=False):
        if not at_most(start + size, along) and not at_most(along + 1, start):
            inside = at_most(start, along) and at_most(along + 1, start + size)
            index[concat.axis] = along - start if inside else (along + round_up(start, size) - start) % size
            found.append((start, _element(part, index)))
    return found


def scale_sources(matmul: Matmul, position: Size, k: Size | None) -> tuple[Element | None, Element | None]:
    """Each operand's scale on the products at `k`, if it varies along K. Without `k`, on the sum, if it does not."""
    *batch, row, column = unflatten(position, matmul.shape)
    group = [symbol(GROUP, matmul.b.shape[0])] if matmul.groups_rows else batch

    def source(scale: Node | None, block: Block, k_axis: int, index: list[Size]) -> Element | None:
        applies = scale is not None and (block[k_axis] is ALL) == (k is None)
        return _element(scale, _block_index(index, block)) if scale and applies else None

    return (
        source(matmul.scale_a, matmul.block_a, -1, [*batch, row, k or 0]),
        source(matmul.scale_b, matmul.block_b, -2, [*group, k or 0, column]),
    )


def _element(node: Node, index: Sequence[Size]) -> Element:
    return node, flatten(index, node.shape)


def _block_index(index: Sequence[Size], block: Block) -> list[Size]:
    return [0 if step is ALL else i // step for i, step in zip(index, block, strict=True)]


class Folding(NamedTuple):
    """A tensor seen as rows and columns: each of its axes, major first, with whether it counts among the columns."""

    axes: tuple[tuple[Size, bool], ...]

    @staticmethod
    def matrix(rows: Size, columns: Size) -> "Folding":
        return Folding(tuple(axis for axis in ((rows, False), (columns, True)) if axis[0] != 1))

    @staticmethod
    def of(reduce: Reduce) -> "Folding":
        """A row for each block, in the one form that equal reductions of any shape have."""
        axes: list[tuple[Size, bool]] = []
        for count, extent in zip(reduce.shape, block_extents(reduce.x.shape, reduce.block), strict=True):
            for size, reduced in (count, False), (extent, True):
                if size != 1:
                    axes.append((size * (axes.pop()[0] if axes and axes[-1][1] == reduced else 1), reduced))
        return Folding(tuple(axes))

    def _sizes(self, columns: bool) -> list[Size]:
        return [size for size, in_columns in self.axes if in_columns == columns]

    @property
    def rows(self) -> Size:
        return product(self._sizes(False))

    @property
    def columns(self) -> Size:
        return product(self._sizes(True))

    def position(self, row: Size, column: Size) -> Size:
        parts = iter(unflatten(row, self._sizes(False))), iter(unflatten(column, self._sizes(True)))
        return flatten([next(parts[in_columns]) for _, in_columns in self.axes], [size for size, _ in self.axes])

    def group_of(self, count: Size) -> int | None:
        """How many adjacent elements each of `count` values stands for: 1, or a group that a warp can hold."""
        if count == self.rows * self.columns:
            return 1
        sizes = (size for size in GROUP_SIZES if self.columns % size == 0 and self.columns != size)
        plain = self == Folding.matrix(self.rows, self.columns)
        return next((size for size in sizes if plain and count * size == self.rows * self.columns), None)

    def row_of(self, position: Size) -> Size:
        index = zip(unflatten(position, [size for size, _ in self.axes]), self.axes, strict=True)
        return flatten([i for i, (_, in_columns) in index if not in_columns], self._sizes(False))


def reduced_source(reduce: Reduce, position: Size, within: Size) -> tuple[Size, list[tuple[Size, Size]]]:
    """The operand's position of a block's element number `within`, and the (index, size) pairs that guard it.

    In a partial block an index can pass its size. The position then wraps around, and the element must not count.
    """
    shape = reduce.x.shape
    extents = block_extents(shape, reduce.block)
    partial = [axis for axis, size in enumerate(shape) if size != reduce.shape[axis] * extents[axis]]
    if not partial:
        return Folding.of(reduce).position(position, within), []
    outer, inner = unflatten(position, reduce.shape), unflatten(within, extents)
    index = [block * extent + i for block, extent, i in zip(outer, extents, inner, strict=True)]
    guards = [(index[axis], shape[axis]) for axis in partial]
    for axis in partial:
        index[axis] %= shape[axis]
    return flatten(index, shape), guards


def reached(roots: Iterable[Element], stop: Callable[[Node], bool] = lambda _: False) -> list[Element]:
    """Every element that the roots are computed from, down to reductions and the nodes at which `stop` holds."""
    found: dict[Element, None] = {}
    pending = list(roots)[::-1]
    while pending:
        node, position = element = resolve(*pending.pop())
        if element not in found:
            found[element] = None
            if not stop(node) and not isinstance(node, Reduce):
                pending += sources(node, position)[::-1]
    return list(found)

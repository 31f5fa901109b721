"""Iteration spaces, and the rule that says whether an op's indexing can be written in one."""

from dataclasses import dataclass, field
from typing import TypeAlias

from fp8ir.ir import Matmul, Node, Size, symbol
from fp8ir.ir.indexing import Folding
from fp8ir.ir.size import symbols

MOST_PANELS = 2


@dataclass(frozen=True)
class Rows:
    """Rows that a thread block owns whole, so that it can reduce along them. Any block of a tensor can be a row."""

    folding: Folding
    grouped: bool = field(default=False, compare=False, kw_only=True)
    """Whether groups within a row were reduced. A thread can then no longer compute any element of its row."""
    large: frozenset[Node] = field(default=frozenset(), kw_only=True)
    """The large tensors that it reduces. Sharing a launch with others' reductions would only crowd the caches."""

    @property
    def rows(self) -> Size:
        return self.folding.rows

    @property
    def columns(self) -> Size:
        return self.folding.columns

    @property
    def row(self) -> Size:
        return symbol("#row", self.rows)

    @property
    def column(self) -> Size:
        return symbol("#column", self.columns)

    def position(self, node: Node) -> Size | None:
        """Which of a node's elements the space's point stands for. A node has one a point, a group or a row."""
        if node.type.numel == self.rows:
            return self.row
        group = self.folding.group_of(node.type.numel)
        return None if group is None else self.folding.position(self.row, self.column) // group

    def owns(self, node: Node, position: Size) -> bool:
        """Whether the thread at the space's point can compute this element of a node of the space."""
        if self.grouped or node.type.numel != self.rows * self.columns:
            return position == self.position(node)
        return self.folding.row_of(position) == self.row


@dataclass(frozen=True)
class Product(Rows):
    """The tiles of a generated matmul. A panel is a matmul and the first of the columns read from it."""

    panels: frozenset[tuple[Matmul, Size]]

    @staticmethod
    def of(matmul: Matmul) -> "Product":
        columns = matmul.shape[-1]
        return Product(Folding.matrix(matmul.type.numel // columns, columns), frozenset({(matmul, 0)}))

    @property
    def matmuls(self) -> set[Matmul]:
        return {matmul for matmul, _ in self.panels}

    def shifted(self, frame: Rows, position: Size) -> set[tuple[Matmul, Size]] | None:
        """The panels behind an element of this space that a narrower one reads, if it only shifts the columns."""
        shift = position - frame.row * self.columns - frame.column
        if frame.rows != self.rows or any(name.startswith("#") for name in symbols(shift)):
            return None
        return {(matmul, first + shift) for matmul, first in self.panels}

    def is_one_kernel(self) -> bool:
        """Whether the panels can share their left operand's tiles and one instruction."""
        kinds = {(m.a, m.ends, m.b.dtype, m.accumulate, m.k_blocks) for m in self.matmuls}
        return len(self.panels) <= MOST_PANELS and len(kinds) == 1


@dataclass(frozen=True)
class Library:
    """A matmul that PyTorch runs, with the cast of its result."""

    matmul: Matmul


Space: TypeAlias = Rows | Library

"""Which of an epilogue's matrices TMA moves through shared memory, and the emitter that finds them there."""

from typing import NamedTuple

from fp8ir.backends.cuda.config import GemmConfig
from fp8ir.backends.cuda.kernel import TensorMap
from fp8ir.backends.cuda.lowering.epilogue import EpilogueEmitter
from fp8ir.backends.cuda.lowering.frame import Frame
from fp8ir.backends.cuda.lowering.problem import Problem
from fp8ir.ir import Node, Param, Size
from fp8ir.ir.indexing import address, reached
from fp8ir.ir.size import substitute, symbols
from fp8ir.ir.types import ALIGNED

MOST_TILES = 2
"""In shared memory. Further matrices go between registers and global memory, at about 6 us a tile each."""


class Matrix(NamedTuple):
    """Rows of a tensor, in elements."""

    node: Node
    start: Size
    pitch: Size


class Boxed(NamedTuple):
    """Each input arrives in the tile from which the result of its number leaves. All have one itemsize."""

    results: list[Matrix]
    inputs: list[Matrix]

    @staticmethod
    def of(problem: Problem) -> "Boxed":
        whole = problem.whole
        stored = [(node, whole.position) for node, _ in problem.outputs]
        results = [matrix for element in stored if (matrix := _matrix(problem, whole, *element))]
        size = results[0].node.dtype.itemsize if results else 0
        read = (element for element in reached(stored) if isinstance(element[0], Param) and size == 2)
        inputs = [matrix for element in read if (matrix := _matrix(problem, whole, *element))]
        return Boxed(*([m for m in found if m.node.dtype.itemsize == size][:MOST_TILES] for found in (results, inputs)))

    @property
    def itemsize(self) -> int:
        return self.results[0].node.dtype.itemsize if self.results else 0

    def maps(self, problem: Problem, config: GemmConfig) -> list[TensorMap]:
        region, size, extents = problem.region, self.itemsize, (problem.whole.rows.extent, problem.n)
        names = [dict(region.outputs)[m.node] for m in self.results] + [region.inputs[m.node] for m in self.inputs]
        box = config.box_rows, config.chunk
        return [
            TensorMap(region.arguments.index(name), start * size, size, *extents, pitch * size, *box)
            for name, (_, start, pitch) in zip(names, self.results + self.inputs, strict=True)
        ]


def _matrix(problem: Problem, frame: Frame, node: Node, position: Size) -> Matrix | None:
    """The node's elements at the frame's points, if they are rows that TMA can move: in whole units of 16 bytes."""
    offset, sizes = address(node.type, position), set(problem.region.body.symbols)
    corner = dict.fromkeys(symbols(frame.position) - sizes, 0)
    start = substitute(offset, corner)
    pitch = substitute(offset, corner | {frame.rows.run: 1}) - start
    in_rows = (
        pitch != 0 and symbols(start) <= sizes and offset == start + frame.rows.index * pitch + frame.columns.index
    )
    aligned = node.dtype.itemsize <= 2 and node.type.align_at(start, pitch, problem.n) == ALIGNED
    return Matrix(node, start, pitch) if in_rows and aligned else None


class BoxEmitter(EpilogueEmitter):
    def __init__(self, problem: Problem, frame: Frame, config: GemmConfig, boxed: Boxed) -> None:
        super().__init__(problem, frame, (config.height, config.panel_width))
        self._config, self._boxed = config, boxed

    def compute(self, node: Node, position: Size) -> str:
        matrix = _matrix(self._problem, self.frame, node, position) if isinstance(node, Param) else None
        if matrix is None or matrix not in self._boxed.inputs:
            return super().compute(node, position)
        read = f'from_box({self._box(self._boxed.inputs.index(matrix))}, "{node.dtype}", {self._config.chunk})'
        return self.define(f"arrange({read}, {self.frame.shape})", early=True)

    def store_result(self, node: Node, name: str) -> None:
        """A box that would reach another group's rows stays behind, and its rows are stored directly."""
        frame, boxed = self.frame, [matrix.node for matrix in self._boxed.results]
        if node not in boxed:
            self.store(node, frame.position, name, frame.masks)
            return
        value, _, saturate = self.unrounded(node, frame.position)
        box = self._box(boxed.index(node))
        self.emit(f'to_box({box}, broadcast({value}, {frame.shape}), "{node.dtype}", {saturate})')
        if self._config.stacks_rows:
            with self.block("if not boxed:"):
                self.store(node, frame.position, name, frame.masks)

    def _box(self, tile: int) -> str:
        return f"box + {tile * self._config.tile_bytes}"

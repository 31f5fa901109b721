"""A matmul region as both matmul skeletons see it: extents, panels, tensor maps, and the scales along K."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8ir.backends.cuda.config import LINE
from fp8ir.backends.cuda.kernel import TensorMap
from fp8ir.backends.cuda.lowering.emitter import Emitter
from fp8ir.backends.cuda.lowering.frame import COLUMN, ROW, Axis, Frame, axis
from fp8ir.backends.cuda.lowering.region import KernelRegion
from fp8ir.ir import POINTWISE, Map, Matmul, Node, Size, storage, symbol, walk
from fp8ir.ir.dequantized import Dequantized, codes_of
from fp8ir.ir.indexing import GROUP, Element, reached, scale_sources
from fp8ir.ir.size import common_factor, product, substitute
from fp8ir.ir.target import K_STEP
from fp8ir.ir.types import ALIGNED

LONG_OP = 14
SCALES_PARAMETERS = "row, column, own_column, k"


class Panel(NamedTuple):
    """The columns of a matmul, from `first` on, that the epilogue reads."""

    matmul: Matmul
    first: Size


class Problem:
    """For each batch, [m, k] times a [k, n] for each panel. In generated code, `g` is the batch or the group."""

    def __init__(self, region: KernelRegion, outputs: Sequence[tuple[Node, str]]) -> None:
        self.region, self.outputs = region, outputs
        self.matmul = next(node for node in walk([outputs[0][0]]) if isinstance(node, Matmul))
        *batches, self.m, self.k = self.matmul.a.shape
        self.batched, self.batches = bool(batches), product(batches)
        self.groups = 0 if self.matmul.ends is None else region.estimate(self.matmul.ends.type.numel)
        self.g = symbol("g", self.matmul.b.shape[0]) if self.matmul.b.type.rank == 3 else 0
        count = outputs[0][0].type.numel  # a quotient of sums may not simplify, so all columns are not divided out
        self.n = self.matmul.shape[-1] if count == self.matmul.type.numel else count // (self.batches * self.m)
        self.whole = Frame(axis(ROW, self.batches * self.m, "", [0], 1, 1), axis(COLUMN, self.n, "", [0], 1, 1))
        read = reached([(result, self.whole.position) for result, _ in outputs])
        self.panels = [*dict.fromkeys(panel_at(self.whole, x, at) for x, at in read if isinstance(x, Matmul))]
        maps = [node.fn for node, _ in read if isinstance(node, Map)]
        self.epilogue_work = sum(LONG_OP if POINTWISE[fn].transcendental or fn == "div" else 1 for fn in maps)
        """About how many instructions an element of the result takes."""
        self.k_group = math.gcd(K_STEP, *self.matmul.k_blocks)

    def rows(self, starts: Iterable[int], lanes: int, tile: int) -> Axis:
        """An axis of rows from `row` on, within the batch or the group."""
        rows = axis(ROW, self.m, "row", starts, lanes, tile)
        return replace(rows, base=self.g * self.m * self.batched, exact=rows.exact and not self.matmul.groups_rows)

    def function(self, name: str, parameters: str, lines: Iterable[str]) -> str:
        """One that takes the group first. The rows past the last group read that one's values."""
        first = [f"g = min(group, {self.groups - 1})" if self.matmul.groups_rows else "g = group"] * (self.g != 0)
        return self.region.function(name, f"group, {parameters}", [*first, *lines])

    def extents(self) -> str:
        return self.region.function("extents", "", [f"return {self.m}, {self.n}, {self.k}, {self.batches}"])

    def left_map(self, box_rows: Size) -> TensorMap:
        return self._operand_map(self.matmul.a, -2, 0, self.m, box_rows)

    def panel_maps(self, box_rows: int, *, streams: bool = False) -> list[TensorMap]:
        """A load that `streams` fetches only its own lines. Others might leave L2 before they are read."""
        maps = [self._panel_map(*panel, box_rows) for panel in self.panels]
        return [each._replace(fetch=LINE) for each in maps] if streams else maps

    def _panel_map(self, matmul: Matmul, first: Size, box_rows: int) -> TensorMap:
        if matmul.is_fp8:
            return self._operand_map(matmul.b, -1, first, self.n, box_rows)
        codes, offset, pitch, _ = stored_weight(matmul)
        argument = self.region.body.params.index(codes)
        return TensorMap(argument, offset + first * pitch, 1, self.n, self.k, pitch, box_rows, LINE)

    def _operand_map(self, operand: Node, outer: int, first: Size, rows: Size, box_rows: Size) -> TensorMap:
        (owner, offset), size = storage(operand), operand.dtype.itemsize
        pitch = operand.type.strides[outer] * size if operand.shape[outer] != 1 else ALIGNED
        batches = (operand.shape[0], operand.type.strides[0] * size) if is_stack(operand) else (1, 0)
        argument, start = self.region.body.params.index(owner), offset * size + first * pitch
        return TensorMap(argument, start, size, rows, self.k, pitch, box_rows, LINE // size, *batches)

    def scales(self, matmul: Matmul, position: Size, k: Size | None) -> list[Element | None]:
        return [s and (s[0], substitute(s[1], {GROUP: self.g})) for s in scale_sources(matmul, position, k)]

    def scale_is_uniform(self, span: int) -> bool:
        """Whether the right operands' scales along K are each the same over any `span` columns of a tile."""
        blocks = [(matmul.block_b[-2:], first) for matmul, first in self.panels if matmul.block_b]
        steps = [math.gcd(across, common_factor(first)) for (along_k, across), first in blocks if along_k and across]
        return all(step % span == 0 for step in steps)

    def scale_lines(
        self,
        panel: int,
        rows: Axis,
        columns: Axis | None,
        offsets: tuple[int, ...] = (0,),
        *,
        by_column_first: bool = False,
    ) -> list[str]:
        """The body of a function that gives a panel's scales on the products at `k`. No `columns` if uniform.

        With rows that have no lanes, that axis may hold several `offsets` from `k`.
        """
        matmul, first = self.panels[panel]
        if not matmul.k_blocks:
            return ["return ()"]
        columns = columns or replace(axis(COLUMN, self.n, "column", [0], 1, 1), exact=False)
        emitter = Emitter(self.region, Frame(rows, columns))
        scales = self.scales(matmul, rows.index * matmul.shape[-1] + first + columns.index, symbol("k", self.k))
        values = [emitter.value(*scale) if scale else 'convert(1, "f32")' for scale in scales]
        count = len(offsets)
        shapes = (len(rows.starts), rows.lanes * count, 1, 1), (1, count, len(columns.starts), columns.lanes)
        whole = [f"broadcast({value}, {str(shape)[1:-1]})" for value, shape in zip(values, shapes, strict=True)]
        return [
            f"k = minimum(indices(k, {offsets}, 1), {self.k - 1})",
            *emitter.lines,
            f"return {', '.join(whole[:: -1 if by_column_first else 1])}",
        ]


def problems_of(region: KernelRegion) -> list[Problem]:
    """One for each set of results that come from the same matmuls."""
    outputs: dict[frozenset[Node], list[tuple[Node, str]]] = {}
    for node, name in region.outputs:
        outputs.setdefault(frozenset(x for x in walk([node]) if isinstance(x, Matmul)), []).append((node, name))
    return [Problem(region, each) for each in outputs.values()]


def stored_weight(matmul: Matmul) -> Dequantized:
    """Of a 16-bit matmul that was fused."""
    weight = codes_of(matmul)
    assert weight is not None
    return weight


def is_stack(operand: Node) -> bool:
    """Whether an operand has different matrices, and not one that every batch repeats."""
    return operand.type.rank == 3 and operand.shape[0] != 1 and operand.type.strides[0] != 0


def panel_at(frame: Frame, matmul: Matmul, position: Size) -> Panel:
    """Fusion has shown the shift to be the same everywhere, so what is left of the indices may be taken for zero."""
    shift = position - frame.rows.index * matmul.shape[-1] - frame.columns.index
    indices = ["g", *(name for along in frame for name in (along.run, along.lane))]
    return Panel(matmul, substitute(shift, dict.fromkeys(indices, 0)))

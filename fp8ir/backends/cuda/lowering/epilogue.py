"""A matmul's epilogue, and the tables of row and column values that it reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8ir.backends.cuda.config import STAGED_RUN
from fp8ir.backends.cuda.lowering.emitter import Emitter
from fp8ir.backends.cuda.lowering.frame import COLUMN, ROW, Axis, Frame, Run, axis, no_axis
from fp8ir.backends.cuda.lowering.problem import Problem, panel_at
from fp8ir.ir import Matmul, Node, Param, Reduce, Size
from fp8ir.ir.indexing import Element
from fp8ir.ir.size import round_up
from fp8ir.ir.types import ALIGNED

EPILOGUE_PARAMETERS = "row, row_end, column, table_row, table_column, tables, first, second"
PREFETCH_STEP = 32


class Table(NamedTuple):
    """One value for each row or each column of a tile, in shared memory."""

    element: Element
    axis: int
    offset: int

    def access(self, along: Axis, first: str) -> tuple[str, str, Run]:
        """A thread's addresses in the table, its dtype, and how to go through a run."""
        wide = self.element[0].dtype.wide
        at = f"shared(tables + {self.offset}, {wide.itemsize} * {along.starts_from(first)})"
        return at, f'"{wide}"', along.whole_runs(wide.itemsize)


class EpilogueEmitter(Emitter):
    """Values that vary along only one axis are not computed here, but read from tables.

    Other warps fill those while the products run, so the epilogue waits for none of their loads.
    """

    def __init__(self, problem: Problem, frame: Frame, tile: tuple[int, int], tables_from: int = 0) -> None:
        super().__init__(problem.region, frame)
        self._problem, self._tile = problem, {ROW: tile[0], COLUMN: tile[1]}
        self.tables: list[Table] = []
        self.table_end = tables_from
        self._origins: dict[Node, set[type]] = {}
        for node in problem.region.body.nodes:
            own: set[type] = {type(node)} & {Param, Reduce, Matmul}
            self._origins[node] = own.union(*(self._origins[operand] for operand in node.operands))

    def compute(self, node: Node, position: Size) -> str:
        origins, (rows, columns) = self._origins[node], self.frame
        if isinstance(node, Matmul):
            return self._scaled_sums(node, position)
        if origins and Matmul not in origins and not self.depends_on_data(position):
            if not columns.is_in(position):
                return self._from_table((node, position), rows, "table_row")
            if not rows.is_in(position) and Reduce not in origins:
                return self._from_table((node, position), columns, "table_column")
        return super().compute(node, position)

    def _scaled_sums(self, matmul: Matmul, position: Size) -> str:
        problem = self._problem
        sums = ("first", "second")[problem.panels.index(panel_at(self.frame, matmul, position))]
        scales = [self.value(*scale) for scale in problem.scales(matmul, position, None) if scale]
        if matmul.groups_rows:  # past the last group the sums are zeros, which a NaN must not spoil
            scales = [f"where(group < {problem.groups}, {scale}, 0)" for scale in scales]
        return self.define(" * ".join([f"arrange({sums}, {self.frame.shape})", *scales]))

    def _from_table(self, element: Element, along: Axis, first: str) -> str:
        self.tables.append(Table(element, along.number, self.table_end))
        self.table_end += round_up(self._tile[along.number] * element[0].dtype.wide.itemsize, ALIGNED)
        return self.define(f"load({', '.join(map(str, self.tables[-1].access(along, first)))})")

    def fill(self, emitter: Emitter, along: Axis, first: str, masks: Sequence[str] = ()) -> None:
        """Have another function's emitter write the tables of one of its axes."""
        for table in self.tables:
            if table.axis == along.number:
                (at, dtype, run), value = table.access(along, first), emitter.value(*table.element)
                emitter.emit(f"store({at}, {value}, {' & '.join(masks) or 1}, {dtype}, False, {run})")

    def row_filler(self, tile: int) -> Emitter:
        """The code in which a thread fills `STAGED_RUN` entries of each table of row values.

        It also asks L2 for those rows of the matrices that the epilogue reads.
        """
        rows = self._problem.rows(range(STAGED_RUN), 1, tile)
        starts = tuple(range(0, self._tile[COLUMN], PREFETCH_STEP))
        columns = replace(self.frame.columns, starts=starts, exact=False)  # half a tile may end at the last one
        emitter = Emitter(self.region, Frame(rows, columns))
        for element in self.loads:
            emitter.emit(emitter.prefetch(*element))
        self.fill(emitter, rows, "entry")
        return emitter

    def column_filler(self, lanes: int) -> Emitter:
        columns = axis(COLUMN, self._problem.n, "column", range(0, STAGED_RUN, lanes), lanes, self._tile[COLUMN])
        emitter = Emitter(self.region, Frame(no_axis(ROW), columns))
        self.fill(emitter, columns, "entry")
        return emitter

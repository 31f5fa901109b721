"""The emitter for a block's patch of rows and columns, and what decides how its threads lie in it."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from fp8ir.backends.cuda.config import ThreadLayout
from fp8ir.backends.cuda.lowering.emitter import Emitter
from fp8ir.backends.cuda.lowering.frame import COLUMN, ROW, Frame, axis, no_axis
from fp8ir.backends.cuda.lowering.region import KernelRegion
from fp8ir.ir import Concat, Node, Param, Reduce, Size
from fp8ir.ir.indexing import Element, Folding, address, reached, reduced_source
from fp8ir.ir.size import common_factor, substitute, terms

LANES, MOST_HELD = 8, 32
"""A thread's elements: adjacent ones, and in all."""
MOST_THREADS, SM_THREADS, LOADED_BYTES = 1024, 2048, 64
MOST_EARLY_LOADS = 6
FIRST_OF_ROW = '(convert(column, "i64") == 0)'


class PatchEmitter(Emitter):
    """Its code follows definitions of `row` and `column`, the thread's first.

    A row that does not fit in its threads' registers is `looped`: it is read again for each reduction.
    """

    def __init__(
        self, region: KernelRegion, layout: ThreadLayout, rows: Size, columns: Size, *, looped: bool = False
    ) -> None:
        starts = range(0, layout.block_columns // layout.cluster, layout.row_threads * layout.lanes)
        across = axis(COLUMN, columns, "column", starts, layout.lanes, layout.block_columns)
        if isinstance(columns, int) and columns <= layout.block_columns:  # no other block or pass starts further on
            last = layout.block_columns - starts[-1] - layout.lanes
            across = replace(across, inside=sum(last + start < columns for start in across.starts))
        frame = Frame(axis(ROW, rows, "row", [0], layout.row_lanes, layout.block_rows), across)
        super().__init__(region, frame._replace(columns=no_axis(COLUMN)) if looped else frame)
        self.frame, self.layout, self.looped = frame, layout, looped
        self.scratch_bytes = self._passes = self._reductions = 0

    @property
    def end(self) -> str:
        """Code for where a pass stops."""
        return str(self.frame.columns.extent)

    @property
    def starts_early(self) -> str:
        """Code for whether the block can be on an SM before the previous kernel has ended."""
        return f"block < {self.region.target.sm_count * (SM_THREADS // self.layout.threads)}"

    @property
    def shared_bytes(self) -> int:
        return self.scratch_bytes

    def along_row(self) -> AbstractContextManager[None]:
        """Passes take turns in direction, so that each starts with what the last left in L2."""
        if not self.looped:
            return nullcontext()
        end, step = self.end, self.layout.block_columns
        self._passes += 1
        starts = f"0, {end}, {step}" if self._passes % 2 else f"({end} - 1) // {step} * {step}, -1, -{step}"
        definitions = replace(self.frame.columns, first="start + column").definitions()
        return self.block(f"for start in range({starts}):", definitions)

    def compute(self, node: Node, position: Size) -> str:
        if not isinstance(node, Reduce):
            return super().compute(node, position)
        if is_within_row(node, self.frame.columns.extent):
            x = f"broadcast({self.value(node.x, self.frame.position)}, {self.frame.shape})"
            threads = self.region.estimate(Folding.of(node).columns) // LANES
            return self._rounded(self.define(f'across_run("{node.kind}", {x}, "{node.dtype.wide}", {threads})'), node)
        wide, total = node.dtype.wide, f"total{self._reductions}"
        # Two buffers take turns: whoever has passed one reduction's barrier knows that all have read the one before.
        scratch = f"scratch + {self._reductions % 2 * self.layout.scratch_bytes}"
        self._reductions += 1
        self.scratch_bytes = min(self._reductions, 2) * self.layout.scratch_bytes
        identity = self.define(f'convert({node.identity.value}, "{wide}")')
        source, guards = reduced_source(node, position, self.frame.columns.index)
        masks = [*self.frame.columns.masks, *(f"({self.index(index)} < {size})" for index, size in guards)]
        if self.looped:
            self.emit(f"{total} = broadcast({identity}, {self.frame._replace(columns=no_axis(COLUMN)).shape})")
        with self.along_row():
            x = self.value(node.x, source)
            x = f"where({' & '.join(masks)}, {x}, {identity})" if masks else x
            self.emit(f'{total} = fold("{node.kind}", broadcast({x}, {self.frame.shape}){f", {total}" * self.looped})')
        value = self.define(
            f'across_row("{node.kind}", {total}, "{wide}", {self.region.constant(self.layout)}, {scratch})'
        )
        return self._rounded(value, node)

    def _rounded(self, value: str, node: Node) -> str:
        return value if node.dtype is node.dtype.wide else self.define(f'convert({value}, "{node.dtype}")')

    def prefetches(self, param: Node, position: Size) -> bool:
        _, run = self.access(param.type, address(param.type, position))
        whole_runs = self.layout.lanes == LANES and (run.lanes == LANES or not self._streams(param))
        return self.layout.held <= LANES or (whole_runs and self.layout.down == 1)

    def prefetch(self, param: Node, position: Size) -> str:
        """The first threads ask for an input that all share. L2 would answer requests for one line one by one."""
        if self.looped or self._streams(param):
            return super().prefetch(param, position)
        first = self.index(substitute(self.frame.position, {axis.lane: 0 for axis in self.frame}))
        return f"prefetch({self.region.inputs[param]} + {first} * {param.dtype.itemsize}, {first} < {param.type.span})"

    def _streams(self, param: Node) -> bool:
        """Whether no other block reads what this one does."""
        rows, columns = (self.region.estimate(axis.extent) for axis in self.frame)
        return self.region.estimate(param.type.numel) >= rows * columns

    def loads_early(self, param: Param) -> bool:
        return len(self.loads) <= MOST_EARLY_LOADS and (self.layout.held <= 2 * LANES or self._streams(param))


def is_within_row(reduce: Reduce, columns: Size) -> bool:
    """Whether it covers a group of adjacent threads' runs, and not the region's whole row."""
    return Folding.of(reduce).columns != columns


def whole_lanes(extent: Size) -> int:
    """The longest runs that divide it."""
    return math.gcd(LANES, common_factor(extent))


def elements_held(region: KernelRegion, elements: Size) -> int:
    """A thread's share: few while that leaves SMs idle, then enough to keep `LOADED_BYTES` of loads in flight."""
    if region.rough(elements) <= region.target.sm_count * MOST_THREADS * LANES:
        return LANES
    read = sum(region.estimate(x.type.numel) * x.dtype.itemsize for x in region.inputs) / region.estimate(elements)
    rereads = any(isinstance(node, Concat) for node in region.body.nodes)  # each element loads every part
    return MOST_HELD if round(read) * MOST_HELD <= LOADED_BYTES and not rereads else 2 * LANES


def contiguous_along(
    region: KernelRegion, stored: Sequence[Element], read: Iterable[Element], variables: Sequence[Size], count: Size
) -> list[Size]:
    """For each tensor of about `count` elements or more that is stored or read, the variable that walks its memory.

    The inputs come first, the widest of them before the others.
    """
    inputs = [element for element in reached([*stored, *read]) if isinstance(element[0], Param)]
    found = []
    for node, position in [*sorted(inputs, key=lambda element: -element[0].dtype.itemsize), *stored]:
        if 2 * region.estimate(node.type.numel) > region.estimate(count):
            steps = terms(address(node.type, position))
            found += [variable for variable in variables if variable != 0 and terms(variable)[0] in steps]
    return found

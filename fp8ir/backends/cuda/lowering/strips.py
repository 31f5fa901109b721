"""Reductions down long columns: a cluster owns a strip of them, and keeps it in shared memory between its passes."""

import math
from dataclasses import replace

from fp8ir.backends.cuda.config import ThreadLayout
from fp8ir.backends.cuda.lowering.patch import PatchEmitter
from fp8ir.backends.cuda.lowering.region import KernelRegion
from fp8ir.ir import DType, Param, Size
from fp8ir.ir.size import ceil_div, symbols

STASH_BYTES = 96 * 1024
"""Leaves room for a second block, which loads while the first computes."""
LEAST_COPY = 4


class StripEmitter(PatchEmitter):
    """Each thread first starts copying all that it will read into places of its own, so no barrier is needed.

    What does not fit there is read from memory at each pass.
    """

    def __init__(self, region: KernelRegion, layout: ThreadLayout, rows: Size, columns: Size) -> None:
        super().__init__(region, layout, rows, columns, looped=True)
        self._places: dict[str, str] = {}
        self._copies: list[str] = []
        self._turn_bytes = 0

    @property
    def end(self) -> str:
        """Threads never meet within a pass, so each stops at its own end."""
        return f"{super().end} - column"

    @property
    def _turns(self) -> int:
        wanted = ceil_div(self.region.rough(self.frame.columns.extent), self.layout.block_columns)
        return min(wanted, STASH_BYTES // max(self._turn_bytes, 1))

    @property
    def shared_bytes(self) -> int:
        return self.scratch_bytes + self._turns * self._turn_bytes

    def load_code(self, param: Param, offset: Size, dtype: DType) -> str:
        direct, (start, run) = super().load_code(param, offset, dtype), self.access(param.type, offset)
        size, unit = run.lanes * dtype.itemsize, run.vector * dtype.itemsize
        if unit < LEAST_COPY or self.depends_on_data(offset) or not all(axis.is_in(offset) for axis in self.frame):
            return direct
        source = f"{self.region.inputs[param]} + ({start})"
        if source not in self._places:
            at = f"stash + start // {self.layout.block_columns} * turn_bytes + {self._turn_bytes}"
            self._places[source] = f"own_places({source}, {at}, thread, {self.layout.threads}, {size})"
            self._copies.append(f"start_copies({self._places[source]}, {source}, {size}, {unit})")
            varying = (((axis.run, len(axis.starts)), (axis.lane, axis.lanes)) for axis in self.frame)
            count = math.prod(length for pair in varying for name, length in pair if name in symbols(start))
            self._turn_bytes += count * size * self.layout.threads
        return f'load({self._places[source]}, "{dtype}", {run}) if start < stashed else {direct}'

    def first_lines(self) -> list[str]:
        step = self.layout.block_columns
        inside = replace(self.frame.columns, first="start + column").definitions() + self._copies
        return [
            f"stash, turn_bytes, stashed = scratch + {self.scratch_bytes}, {self._turn_bytes}, {self._turns * step}",
            f"for start in range(0, min(stashed, {self.end}), {step}):",
            *(f"    {line}" for line in inside),
            "finish_copies()",
        ]

"""Which elements of an iteration space one thread holds, and the index variables that stand for them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fp8ir.ir import Size, symbol
from fp8ir.ir.size import common_factor, symbols

ROW, COLUMN = 0, 2
_VARIABLES = {ROW: ("r", "i"), COLUMN: ("c", "e")}


class Run(NamedTuple):
    """How `load` and `store` go through adjacent elements: along which axis, how many, and how many an access."""

    axis: int
    lanes: int
    vector: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


@dataclass(frozen=True)
class Axis:
    """A thread holds runs of `lanes` adjacent indices, at `starts` from its `first` one. Make one with `axis`."""

    number: int  # the fragment axis of the runs; the lanes are the next
    extent: Size
    first: str
    starts: tuple[int, ...]
    lanes: int
    exact: bool  # whether no thread's indices pass the extent
    base: Size = 0  # added to each index: where a batch starts
    end: str = ""  # code for an end before the extent: where a group stops
    inside: int = 0  # how many of the first runs end within the extent in every thread

    @property
    def run(self) -> str:
        return _VARIABLES[self.number][0]

    @property
    def lane(self) -> str:
        return _VARIABLES[self.number][1]

    @property
    def index(self) -> Size:
        return self.base + symbol(self.run, self.extent // self.lanes) * self.lanes + symbol(self.lane, self.lanes)

    @property
    def masks(self) -> list[str]:
        return [] if self.exact else [f"{self.run}_inside"]

    def is_in(self, size: Size) -> bool:
        return bool(symbols(size) & {self.run, self.lane})

    def starts_from(self, first: str) -> str:
        """Code for the runs' first indices, counted from somewhere else."""
        return f"indices({first}, {self.starts}, {self.number})"

    def whole_runs(self, itemsize: int) -> Run:
        """In shared memory, where they are aligned."""
        return Run(self.number + 1, self.lanes, min(self.lanes, 16 // itemsize))

    def definitions(self) -> list[str]:
        """An index past the extent reads the last element instead, and its mask keeps it out of any result."""
        shift, count = self.lanes.bit_length() - 1, self.extent // self.lanes
        first = f"{self.first} >> {shift}" if shift else self.first
        lines = [f"{self.run} = indices({first}, {tuple(start >> shift for start in self.starts)}, {self.number})"]
        if not self.exact:
            mask, index = f"{self.run} < {self.end or count}", f"minimum({self.run}, {count - 1})"
            if self.inside:  # their addresses then differ by constants, and share one register
                flags = tuple(int(run < self.inside) for run in range(len(self.starts)))
                sure = f"indices(0, {flags}, {self.number})"
                mask, index = f"where({sure}, 1, {mask})", f"where({sure}, {self.run}, {index})"
            lines += [f"{self.run}_inside = {mask}", f"{self.run} = {index}"]
        return lines + [f"{self.lane} = indices(0, {tuple(range(self.lanes))}, {self.number + 1})"] * bool(shift)


def axis(number: int, extent: Size, first: str, starts: Iterable[int], lanes: int, tile: int) -> Axis:
    """Runs are cut until they divide the extent. The grid covers a whole number of `tile`s."""
    kept = math.gcd(lanes, common_factor(extent))
    cut = tuple(start + part for start in starts for part in range(0, lanes, kept))
    return Axis(number, extent, first, cut, kept, common_factor(extent) % tile == 0)


def no_axis(number: int) -> Axis:
    return Axis(number, 1, "", (0,), 1, True)


class Frame(NamedTuple):
    rows: Axis
    columns: Axis

    @property
    def shape(self) -> str:
        """Code for the shape of a fragment that varies along every axis."""
        return ", ".join(str(size) for axis in self for size in (len(axis.starts), axis.lanes))

    @property
    def position(self) -> Size:
        return self.rows.index * self.columns.extent + self.columns.index

    @property
    def masks(self) -> list[str]:
        return self.rows.masks + self.columns.masks

    def definitions(self) -> list[str]:
        return [line for axis in self if axis.first for line in axis.definitions()]

"""A transpose through shared memory, for extents that cut a thread's runs short.

From registers, each store would then fill a few bytes of many sectors, which costs as much as filling them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fp8ir.backends.cuda.config import WARP
from fp8ir.backends.cuda.lowering.emitter import Emitter
from fp8ir.backends.cuda.lowering.frame import COLUMN, ROW, Frame, Run, axis
from fp8ir.backends.cuda.lowering.patch import PatchEmitter, whole_lanes
from fp8ir.ir import Node, Size
from fp8ir.ir.indexing import address
from fp8ir.ir.size import round_up

BANK_BYTES = 4


class Exchange(NamedTuple):
    lines: list[str]
    """They follow the first emitter's."""
    shared_bytes: int


def exchanged(first: PatchEmitter, outputs: Sequence[tuple[Node, str]], place: Callable[[Size], Size]) -> Exchange:
    """`first`, whose warps lie down columns, writes its patch of each result. Warps along rows then send it away.

    The patch starts at `top` and `left`, and a thread's part of it at `own_row` and `own_column`. `place` turns a
    position in a frame into one in a result.
    """
    height, width, threads = first.layout.block_rows, first.layout.block_columns, first.layout.threads
    rows, columns = first.frame
    lanes = min(whole_lanes(columns.extent), width // WARP)
    down = axis(ROW, rows.extent, "row", range(0, height, threads // WARP), 1, height)
    across = axis(COLUMN, columns.extent, "column", range(0, width, WARP * lanes), lanes, width)
    second, used = Emitter(first.region, Frame(down, across)), 0
    for node, name in outputs:
        size, bits = node.dtype.itemsize, node.dtype.bits
        run = across.whole_runs(size)
        pitch = width * size + max(BANK_BYTES, run.vector * size)
        written, read = (
            f"shared(scratch + {used}, {pitch} * ({frame.rows.starts_from('own_row')}{lane}) + "
            f"{size} * {frame.columns.starts_from('own_column')})"
            for frame, lane in ((first.frame, f" + {rows.lane}" * (rows.lanes > 1)), (second.frame, ""))
        )
        first.write(written, node, place(first.frame.position), Run(COLUMN + 1, 1, 1), [])
        value = second.define(f'load({read}, "{bits}", {run})')
        start, run = second.access(node.type, address(node.type, place(second.frame.position)))
        second.emit(
            f'store({name} + ({start}), {value}, {" & ".join(second.frame.masks) or 1}, "{bits}", False, {run})'
        )
        used += round_up(pitch * height, 16)
    lines = [
        f"sync_threads(1, {threads})",
        f"own_row, own_column = div(thread, {WARP}), mod(thread, {WARP}) * {lanes}",
        "row, column = top + own_row, left + own_column",
        *second.lines,
    ]
    return Exchange(lines, used)

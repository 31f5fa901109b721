"""A region with reductions, on the rows skeleton: a row is whatever one result of its widest reduction covers."""

from contextlib import nullcontext

from fp8ir.backends.cuda.config import WARP, RowsConfig, ThreadLayout
from fp8ir.backends.cuda.kernel import Kernel
from fp8ir.backends.cuda.lowering.frame import ROW, axis
from fp8ir.backends.cuda.lowering.patch import (
    FIRST_OF_ROW,
    LANES,
    MOST_HELD,
    MOST_THREADS,
    PatchEmitter,
    contiguous_along,
    elements_held,
    is_within_row,
    whole_lanes,
)
from fp8ir.backends.cuda.lowering.pointwise import lower_pointwise
from fp8ir.backends.cuda.lowering.region import KernelRegion, power_of_two
from fp8ir.backends.cuda.lowering.strips import StripEmitter
from fp8ir.ir import Node, Reduce, Size, symbol
from fp8ir.ir.indexing import Folding, reduced_source
from fp8ir.ir.size import ceil_div, round_up
from fp8ir.ir.target import HOPPER

MOST_RUNS, LEAST_THREADS, MOST_CLUSTER = 8, 128, 8
LEAST_DOWN, STRIP_DOWN, SQUARE_THREADS, MOST_PASS_RUNS = 4, 2, 256, 16


def lower_rows(region: KernelRegion) -> Kernel:
    everything = [node for node in region.body.nodes if isinstance(node, Reduce)]
    if not everything:
        return lower_pointwise(region)
    folding = max(map(Folding.of, everything), key=lambda folding: region.estimate(folding.columns))
    reductions = [node for node in everything if not is_within_row(node, folding.columns)]
    held = elements_held(region, folding.rows * folding.columns)
    groups = [folding.group_of(node.type.numel) or 1 for node in (*everything, *region.body.results)]
    is_hopper = region.target.arch >= HOPPER
    most_cluster = MOST_CLUSTER if is_hopper else 1
    square = _square_layout(region, reductions, folding, most_cluster) if reductions == everything else None
    layout = square or _row_layout(folding.columns, held, max(groups), most_cluster)
    looped = not isinstance(folding.columns, int) or layout.block_columns < folding.columns
    patch = region, layout, folding.rows, folding.columns
    emitter = StripEmitter(*patch) if square and looped and is_hopper else PatchEmitter(*patch, looped=looped)
    _emit(emitter, folding, reductions)
    name, clusters = region.constant(layout), ceil_div(folding.rows, layout.block_rows)
    lines = [
        # The last rows come first: the kernel before has just left them in L2, and the one after starts with the first.
        f"row = ({clusters - 1} - div(block, {layout.cluster})) * {layout.block_rows} + row_of({name}, thread)",
        f"column = column_of({name}, thread)",
        *emitter.waiting_lines(emitter.starts_early),
    ]
    resident_threads = MOST_THREADS if layout.down == 1 else MOST_THREADS // 2
    config = RowsConfig(layout.threads, resident_threads // layout.threads, emitter.shared_bytes)
    summary = f"rows, {layout.row_threads} threads a row" if layout.down == 1 else "tiles, reducing down columns"
    summary += f", in clusters of {layout.cluster}" * (layout.cluster > 1) + ", in passes" * looped
    body = region.function("body", "block, thread, scratch", lines)
    return region.kernel(config, [body], "rows(body)", clusters * layout.cluster, summary, layout.cluster)


def _emit(emitter: PatchEmitter, folding: Folding, reductions: list[Reduce]) -> None:
    frame, order = emitter.frame, {node: number for number, node in enumerate(emitter.region.body.nodes)}

    def store(node: Node, name: str) -> None:
        if node.type.numel == folding.rows:
            emitter.store(node, frame.rows.index, name, [*frame.rows.masks, FIRST_OF_ROW])
            return
        group = folding.group_of(node.type.numel)
        assert group is not None
        first = [f'(convert(column, "i64") % {group} == 0)'] * (group > 1)
        emitter.store(node, folding.position(frame.rows.index, frame.columns.index) // group, name, frame.masks + first)

    pending = sorted(emitter.region.outputs, key=lambda output: order[output[0]])
    for reduction in reductions:
        # What is ready is stored first, which frees its registers. A loop for it alone would read the row once more.
        while not emitter.looped and pending and order[pending[0][0]] < order[reduction]:
            store(*pending.pop(0))
        emitter.value(reduction, frame.rows.index)
    along = [output for output in pending if output[0].type.numel != folding.rows]
    for output in pending:
        if output not in along:
            store(*output)
    with emitter.along_row() if along else nullcontext():
        for output in along:
            store(*output)


def _square_layout(
    region: KernelRegion, reductions: list[Reduce], folding: Folding, most_cluster: int
) -> ThreadLayout | None:
    """For a region with a large tensor that is contiguous across its rows, not along them."""
    rows, columns = folding.rows, folding.columns
    down = axis(ROW, rows, "", [0], LANES, 1)  # a lane, if rows have any, stays apart when its run is divided
    row, column, step = down.index, symbol("column", columns), symbol(down.lane, down.lanes) or down.index
    stored = [(x, folding.position(row, column)) for x in region.body.results if x.type.numel == rows * columns]
    read = [(reduction.x, reduced_source(reduction, row, column)[0]) for reduction in reductions]
    if columns == 1 or not contiguous_along(region, stored, read, [step], rows * columns):
        return None
    transposes = bool(contiguous_along(region, stored, read, [column], rows * columns))
    wanted = power_of_two(ceil_div(region.rough(columns), LANES))
    if wanted * LEAST_DOWN > SQUARE_THREADS and most_cluster > 1:
        # Narrow strips, so that most of each fits in shared memory, and small clusters, which can use every SM.
        needs_width = not transposes and any(x.dtype.itemsize == 1 for x, _ in stored)  # to fill its sectors
        tall = 2 * STRIP_DOWN if needs_width else STRIP_DOWN
        many = region.estimate(rows) // (tall * LANES) >= 0.75 * region.target.sm_count
        row_threads = SQUARE_THREADS // tall
        cluster = min(wanted // row_threads, 2 if many else 4)
    else:
        row_threads, cluster = min(wanted, SQUARE_THREADS // LEAST_DOWN), 1
        tall = min(max(LEAST_DOWN, LEAST_THREADS // row_threads), WARP)
    # Where an extent cuts runs short, adjacent threads take adjacent runs. If both do, the columns' come first.
    lanes = whole_lanes(columns)
    taller = 1 if transposes and lanes < LANES else min(LANES // whole_lanes(rows), WARP // tall, row_threads)
    runs = taller * LANES // lanes
    if lanes < LANES and (wanted > row_threads or not isinstance(columns, int)):  # in passes, with fewer registers
        runs = min(runs, MOST_PASS_RUNS, MOST_HELD // LANES * taller)
    return ThreadLayout(row_threads * tall, row_threads // taller, lanes, runs, tall * taller, cluster, LANES // taller)


def _row_layout(columns: Size, held: int, group: int, most_cluster: int) -> ThreadLayout:
    """A row's threads cover a whole number of its largest groups at each run."""
    lanes = whole_lanes(columns)
    if not isinstance(columns, int):
        return ThreadLayout(MOST_THREADS, MOST_THREADS, lanes, min(2 * LANES // lanes, MOST_RUNS))
    count, runs, most_runs = columns // lanes, min(held // lanes, MOST_RUNS), min(MOST_HELD // lanes, 2 * MOST_RUNS)
    # In a large grid an SM should hold a second block, which loads while the first reduces.
    most_threads = MOST_THREADS if held == LANES else MOST_THREADS // 2
    cluster = min(power_of_two(ceil_div(count, most_threads * most_runs)), most_cluster)
    count = ceil_div(count, cluster)
    if held > LANES and count > most_threads * runs:
        runs = most_runs
    wanted = max(ceil_div(count, runs), min(count, LANES), group // lanes)
    row_threads = power_of_two(wanted) if wanted <= WARP else min(round_up(wanted, WARP), MOST_THREADS)
    threads = row_threads * max(1, LEAST_THREADS // row_threads)
    return ThreadLayout(threads, row_threads, lanes, min(ceil_div(count, row_threads), most_runs), cluster=cluster)

"""A region without reductions, on the rows skeleton. Each range of blocks has its own code: a segment."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from fp8ir.backends.cuda.config import WARP, RowsConfig, ThreadLayout
from fp8ir.backends.cuda.kernel import Kernel
from fp8ir.backends.cuda.lowering.exchange import Exchange, exchanged
from fp8ir.backends.cuda.lowering.patch import LANES, PatchEmitter, contiguous_along, elements_held, whole_lanes
from fp8ir.backends.cuda.lowering.region import KernelRegion, dispatch
from fp8ir.ir import Concat, Node, Scatter, Size, symbol
from fp8ir.ir.indexing import address, flatten, reached, unflatten
from fp8ir.ir.size import ceil_div, product, running_totals, terms

THREADS, MOST_RUNS, DOWN = 256, 4, 8
EXCHANGE_HELD, MOST_EXCHANGED = 32, 8
"""A thread's elements, and the bytes of all results for one element: 64 KB a block."""
Outputs: TypeAlias = Sequence[tuple[Node, str]]


class Segment(NamedTuple):
    blocks: Size
    lines: list[str]
    transposes: bool = False
    shared_bytes: int = 0


def lower_pointwise(region: KernelRegion) -> Kernel:
    """Results of one size share their threads, and so their loads."""
    by_size: dict[Size, list[tuple[Node, str]]] = {}
    for node, name in region.outputs:
        if not isinstance(node, Scatter):
            by_size.setdefault(node.type.numel, []).append((node, name))
    held = elements_held(region, *by_size) if len(by_size) == 1 else 2 * LANES  # many sizes would make many plans
    segments = [_scattering(region, node, name) for node, name in region.outputs if isinstance(node, Scatter)]
    for count, outputs in by_size.items():
        if tiled := _tiled(region, outputs):
            segments.append(tiled)
        else:
            cuts = _cuts(outputs, count)
            if len(cuts) == 2 and len(by_size) == 1 and held > LANES and whole_lanes(count) == 1:
                cuts, held = [0, count // LANES * LANES, count], 2 * LANES  # so that only a short tail lacks whole runs
            segments += [_flat(region, outputs, a, b - a, held) for a, b in pairwise(cuts)]
    starts = running_totals(segment.blocks for segment in segments)
    firsts = [region.number(start) for start in starts[:-1]]
    cases = [(first, [f"own = block - {first}", *s.lines]) for first, s in zip(firsts, segments, strict=True)]
    body = region.function("body", "block, thread, scratch", dispatch("block", cases))
    summary = "tiles, transposing" if any(segment.transposes for segment in segments) else "pointwise"
    summary += f", {len(segments)} segments" * (len(segments) > 1)
    config = RowsConfig(THREADS, 2, max(segment.shared_bytes for segment in segments))
    return region.kernel(config, [body], "rows(body)", starts[-1], summary)


def _cuts(outputs: Outputs, count: Size) -> list[Size]:
    """The ends of the parts of a concatenation that fills the results end to end, so that no thread reads them all."""
    position = symbol("position", count)
    if all(_in_storage_order(node, position) == position for node, _ in outputs):
        for node, at in reached([(node, position) for node, _ in outputs], lambda node: isinstance(node, Concat)):
            fills = isinstance(node, Concat) and (at, node.type.numel) == (position, count)
            if fills and product(node.shape[: node.attributes["axis"]]) == 1:
                return running_totals(part.type.numel for part in node.operands)
    return [0, count]


def _flat(region: KernelRegion, outputs: Outputs, start: Size, count: Size, held: int) -> Segment:
    emitter = _flat_emitter(region, count, held)
    for node, name in outputs:
        emitter.store(node, _in_storage_order(node, start + emitter.frame.position), name, emitter.frame.masks)
    return _flat_segment(emitter)


def _scattering(region: KernelRegion, scatter: Scatter, name: str) -> Segment:
    """Its threads cover only the new rows, because the others are there already."""
    if scatter.x not in region.overwritten:
        scatter.fail("a kernel can store it only into the argument that it updates.")
    rows, length = scatter.rows, scatter.shape[scatter.axis]
    emitter = _flat_emitter(region, rows.type.numel, LANES)
    index = unflatten(emitter.frame.position, rows.shape)
    place = emitter.define(f'convert({emitter.value(scatter.index, index[scatter.axis])}, "i64")')
    emitter.emit(f'require(({place} >= 0) & ({place} < {length}), "index_copy_(): index out of bounds")')
    index[scatter.axis] = symbol(place, length)
    start, run = emitter.access(scatter.type, address(scatter.type, flatten(index, scatter.shape)))
    emitter.write(f"{name} + ({start})", rows, emitter.frame.position, run, emitter.frame.masks)
    return _flat_segment(emitter)


def _flat_emitter(region: KernelRegion, count: Size, held: int) -> PatchEmitter:
    lanes = whole_lanes(count)
    return PatchEmitter(region, ThreadLayout(THREADS, THREADS, lanes, min(held // lanes, MOST_RUNS)), 1, count)


def _flat_segment(emitter: PatchEmitter) -> Segment:
    layout = emitter.layout
    first = f"row, column = 0, own * {layout.block_columns} + thread * {layout.lanes}"
    blocks = ceil_div(emitter.frame.columns.extent, layout.block_columns)
    return Segment(blocks, [first, *emitter.waiting_lines(emitter.starts_early)])


def _in_storage_order(node: Node, count: Size) -> Size:
    """The position of a result's element number `count` in memory, so that stores are contiguous."""
    last = [axis for axis in range(node.type.rank) if node.type.strides[axis] == 1 and node.shape[axis] != 1]
    return _position(node, [axis for axis in range(node.type.rank) if axis not in last] + last, count)


def _position(node: Node, axes: Sequence[int], count: Size) -> Size:
    """Of element number `count`, when the axes are walked in this order, major first."""
    index = dict(zip(axes, unflatten(count, [node.shape[axis] for axis in axes]), strict=True))
    return flatten([index[axis] for axis in range(node.type.rank)], node.shape)


def _tiled(region: KernelRegion, outputs: Outputs) -> Segment | None:
    """Where the tensors are contiguous along two different axes, each thread holds a square that spans both."""
    model = max((node for node, _ in outputs), key=lambda node: node.type.rank)
    index = [symbol(f"axis{axis}", size) for axis, size in enumerate(model.shape)]
    stored = [(node, flatten(index, model.shape)) for node, _ in outputs]
    walked = list(dict.fromkeys(contiguous_along(region, stored, [], index, model.type.numel)))
    if len(walked) < 2:
        return None
    down, across = index.index(walked[0]), index.index(walked[1])
    axes = [axis for axis in range(model.type.rank) if axis not in (down, across)] + [down, across]
    rows, columns = product(model.shape[axis] for axis in axes[:-1]), model.shape[across]
    step = terms(walked[0])[0]
    turned = [(node, name) for node, name in outputs if step not in terms(address(node.type, stored[0][1]))]
    layout, lanes = ThreadLayout(THREADS, THREADS // DOWN, LANES, 1, DOWN, row_lanes=LANES), whole_lanes(rows)
    if min(lanes, whole_lanes(columns)) < LANES and 0 < sum(x.dtype.itemsize for x, _ in turned) <= MOST_EXCHANGED:
        threads = min(DOWN * LANES // lanes, WARP)
        layout = ThreadLayout(THREADS, THREADS // threads, 1, EXCHANGE_HELD // lanes, threads, row_lanes=lanes)
    else:
        turned = []
    emitter, place = PatchEmitter(region, layout, rows, columns), partial(_position, model, axes)
    for node, name in outputs:
        if (node, name) not in turned:
            emitter.store(node, place(emitter.frame.position), name, emitter.frame.masks)
    exchange = exchanged(emitter, turned, place) if turned else Exchange([], 0)
    name, tall = region.constant(layout), ceil_div(rows, layout.block_rows)
    lines = [
        f"top, left = mod(own, {tall}) * {layout.block_rows}, div(own, {tall}) * {layout.block_columns}",
        f"own_row, own_column = row_of({name}, thread), column_of({name}, thread)",
        "row, column = top + own_row, left + own_column",
        *emitter.waiting_lines(),
        *exchange.lines,
    ]
    return Segment(tall * ceil_div(columns, layout.block_columns), lines, True, exchange.shared_bytes)

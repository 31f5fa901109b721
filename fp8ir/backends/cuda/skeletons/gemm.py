"""The large matmul: persistent blocks of two or three warpgroups, each with a role.

Those after the first each multiply 64 rows of the tile; of two, one has the tensor cores while the other promotes.
They never wait for global memory: the first warpgroup does that for them. One of its threads keeps the ring full. Its
other three warps serve the epilogue, unless two of them are needed to put scales into the ring.
"""

from collections.abc import Callable
from typing import Any

from fp8ir.backends.cuda.config import STAGED_RUN, WARP, GemmConfig
from fp8ir.backends.cuda.device import pipeline, threads
from fp8ir.backends.cuda.device.memory import shared_start
from fp8ir.backends.cuda.device.staging import device
from fp8ir.backends.cuda.device.threads import div, int32, mod, special
from fp8ir.backends.cuda.skeletons.boxes import box_movers, finisher, written
from fp8ir.backends.cuda.skeletons.products import GROUP_ROWS, from_first_lane, multiplier, passer, scale_stager
from fp8ir.backends.cuda.skeletons.ring import advance, empty, full, init_ring, stage_at
from fp8ir.backends.cuda.skeletons.schedule import announce, claim, init_queue, next_tile, stop_claiming
from fp8ir.backends.cuda.skeletons.tiles import group_table, tile_order
from fp8ir.ir.target import K_STEP

PREFETCHED_STEPS = 2
"""Of the right operand, asked of L2 while the previous kernel ends."""


def gemm(
    config: GemmConfig,
    *,
    extents: Any,
    group_end: Any,
    layers: Any,
    scales: tuple[Any, Any],
    fill_rows: Any,
    fill_columns: Any,
    epilogue: Any,
) -> Callable[..., None]:
    """The tensor maps are the left operand, each panel's right operand, the boxed results, the boxed inputs, and
    then the left operand again, with a shorter box: the rows of its last tile, or a group's `short_rows`. With a
    queue, the last argument is the number of its counter.
    """
    fill_groups, (count_tiles, find_tile, guess_tile) = group_table(config, group_end), tile_order(config)
    load_tile, serve_tile = _loader(config, layers), _server(config, fill_rows, fill_columns)
    multiply_tile, stage_scales = multiplier(config), scale_stager(config, *scales)
    pass_tile, finish_tile, grouped = passer(config), finisher(config, epilogue), config.groups > 0
    trades_registers = config.height > GROUP_ROWS

    def kernel(args: Any) -> None:
        sizes, number = extents(args), special("ctaid.x")
        thread, warp = special("tid.x"), threads.warp_index()
        if thread == 0:
            init_ring(config, 1 + config.scaled, config.multiplying_warps * config.cluster)
            pipeline.init_barrier(full(config, config.stages), config.serving_warps * WARP + config.loaded_boxes)
            for chunk in range(config.chunks):
                pipeline.init_barrier(written(config, chunk), config.multiplying_warps * WARP)
            init_queue(config)
            pipeline.publish_barriers()
        elif warp == 1 and thread < WARP + config.tensor_maps:
            pipeline.prefetch_map(pipeline.tensor_map(thread - WARP))
        threads.sync_block(config.cluster)
        if not config.batched and warp == 0 and thread < config.right_boxes * PREFETCHED_STEPS:
            tile, part = guess_tile(sizes, number), mod(thread, config.right_boxes)
            (source, column), k = _right_box(config, tile, part), div(thread, config.right_boxes) * K_STEP
            if tile.row == 0 and k < tile.k_end and (part == 0 or tile.whole):
                pipeline.prefetch_box(source, (k, column, tile.group))
        threads.wait_for_previous_kernel()
        threads.let_next_kernel_start()
        if grouped:
            if warp == 0:
                fill_groups(args, sizes[0] if config.groups_rows else sizes[2], sizes[1])
            threads.sync_block(1)
        (tiles, uncut), slot, phase, turn = count_tiles(sizes), int32(0), int32(0), int32(0)
        if warp < 4:
            if trades_registers:
                pipeline.set_registers("dec", 56)
            if warp == 0:
                if threads.is_elected():
                    while number < tiles:
                        claimed = claim(config, args[-1], number)
                        slot, phase = load_tile(args, find_tile(sizes, uncut, number), sizes[0], slot, phase)
                        announce(config, claimed, turn)
                        number, turn = next_tile(config, number, turn), int32(turn + 1)
                    stop_claiming(config, args[-1])
            elif warp <= config.serving_warps:
                while number < tiles:
                    serve_tile(args, find_tile(sizes, uncut, number), warp - 1, mod(turn, 2), sizes[0])
                    number, turn = next_tile(config, number, turn), int32(turn + 1)
                pipeline.wait_for_stores()
            else:
                while number < tiles:
                    slot, phase = stage_scales(args, find_tile(sizes, uncut, number), mod(warp, 2), slot, phase)
                    number, turn = next_tile(config, number, turn), int32(turn + 1)
        else:
            if trades_registers:
                pipeline.set_registers("inc", 224)
            own = int32(warp - 4)
            while number < tiles:
                tile = find_tile(sizes, uncut, number)
                # Where groups divide K, each warpgroup has its part of the right operand to clear.
                if config.groups_k or from_first_lane(tile.row + div(own, 4) * GROUP_ROWS < tile.row_end):
                    sums, slot, phase = multiply_tile(tile, own, slot, phase)
                    pipeline.wait(full(config, config.stages), mod(turn, 2))
                    finish_tile((args, tile, sums, own))
                else:
                    slot, phase = pass_tile(tile, slot, phase)
                    pipeline.wait(full(config, config.stages), mod(turn, 2))
                    for chunk in range(config.chunks):
                        pipeline.arrive(written(config, chunk))
                number, turn = next_tile(config, number, turn), int32(turn + 1)
        if config.cluster > 1:  # the other block may still arrive at this one's barriers
            threads.sync_block(config.cluster)

    return kernel


@device
def _right_box(config: GemmConfig, tile: Any, part: Any) -> tuple[Any, Any]:
    """The tensor map and the first column of one of a stage's loads: a panel, or a part of the only one."""
    column = tile.column + part * config.right_box_rows * (2 - config.panels)
    return pipeline.tensor_map(1 + part * (config.panels - 1)), column


def _loader(config: GemmConfig, layers: Any) -> Any:
    def load_tile(args: Any, tile: Any, m: Any, slot: Any, phase: Any) -> tuple[Any, Any]:
        """Of two blocks that lie one above the other, each loads one box of the right operand, for both.

        TMA is slow to fill rows past the end with zeros, so it is not asked for them. Where groups decide the end, a
        tile has only two heights to choose from.
        """
        rank, (left, first_panel, second_panel) = mod(special("ctaid.x"), config.cluster), layers(args, tile.group)
        rows = int32(min(max(m - tile.row, 0), config.height))
        if config.groups_rows:
            rows = int32(config.short_rows if tile.row_end - tile.row <= config.short_rows else config.height)
        left_map = pipeline.tensor_map(0 if rows == config.height else config.tensor_maps - 1)
        lines = rows + (config.width if tile.whole else config.width // 2)
        for k in range(div(tile.k_start, K_STEP) * K_STEP, tile.k_end if tile.k_end > tile.k_start else 0, K_STEP):
            at, landed = stage_at(config, slot), full(config, slot)
            pipeline.wait(empty(config, slot), phase ^ 1)
            pipeline.expect_bytes(landed, lines * K_STEP)
            if rows > 0:
                pipeline.load_box(at, left_map, (k, tile.row, left), landed)
            for part in range(config.right_boxes):
                if part == 0 or tile.whole:
                    to = at + (config.height + part * config.right_box_rows) * K_STEP
                    source, column = _right_box(config, tile, part)
                    corner = k, column, second_panel if part else first_panel
                    if config.cluster == 1 or tile.alone:
                        pipeline.load_box(to, source, corner, landed, 1, config.streams)
                    elif part == rank:
                        pipeline.load_box(to, source, corner, landed, config.cluster, config.streams)
            slot, phase = advance(slot, phase, config.stages)
        return slot, phase

    return device(load_tile)


def _server(config: GemmConfig, fill_rows: Any, fill_columns: Any) -> Any:
    load_boxes, store_boxes = box_movers(config)

    def serve_tile(args: Any, tile: Any, warp: Any, turn: Any, m: Any) -> None:
        """Prepare the epilogue's tables and boxes while the products run, and afterwards send its result away."""
        lane, tables = special("laneid"), shared_start() + config.tables_at
        if warp == config.serving_warps - 1 and lane * STAGED_RUN < config.height:
            fill_rows(args, tile.group, tile.row + lane * STAGED_RUN, tile.column, lane * STAGED_RUN, tables)
        for start in range(0, config.panel_width, config.serving_warps * WARP * STAGED_RUN):
            first = int32(start + (warp * WARP + lane) * STAGED_RUN)
            if first < (config.panel_width if tile.whole else config.panel_width // 2):
                fill_columns(args, tile.group, tile.column + first, first, tables)
        pipeline.wait_for_stores()
        load_boxes(tile, warp, m)
        pipeline.arrive(full(config, config.stages))
        store_boxes(tile, warp, turn, m)

    return device(serve_tile)

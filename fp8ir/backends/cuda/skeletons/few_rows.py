"""The matmul of few rows, which is bound by reading the weights.

The weights are wgmma's 64-row operand and the tokens its narrow one. A block takes 64 columns. Its two warpgroups
take a panel each or, if there is one panel, a range of K each, with a ring of its own. The blocks of a cluster take
further ranges, and send their partial sums to the block that owns the token, which adds them in order: no workspace,
no atomics, and the same bits on every run. Matmuls of one left operand share the grid, as numbered `group`s.
"""

from collections.abc import Callable
from typing import Any

from fp8ir.backends.cuda.config import LINE, STAGED_RUN, WARP, WARPGROUP, FewRowsConfig
from fp8ir.backends.cuda.device import pipeline, tensor_cores, threads
from fp8ir.backends.cuda.device.arithmetic import indices
from fp8ir.backends.cuda.device.memory import load, of_block, prefetch, shared, shared_start, store
from fp8ir.backends.cuda.device.scalar import I32, Number, scalar
from fp8ir.backends.cuda.device.staging import Fragment, device, each, staged
from fp8ir.backends.cuda.device.threads import div, int32, mod, special
from fp8ir.backends.cuda.skeletons.ring import advance, empty, full, init_ring, stage_at
from fp8ir.ir.target import K_STEP

FILLING_WARP, FIRST_LOADING_WARP = 8, 9


def few_rows(
    config: FewRowsConfig,
    *,
    locate: Any,
    weights: Any,
    panels: tuple[Any, Any],
    fill_rows: Any,
    fill_columns: Any,
    epilogue: Any,
) -> Callable[..., None]:
    """The tensor maps are the left operand, then the weights of each group's panels.

    `panels` give each panel's scales along K or, for 16-bit tokens, its dequantized weights.
    With a prologue, `fill_rows` also writes the whole left operand to shared memory, and every worker calls it.
    """
    load_range = _loader(config)
    multiply_range = (_multiplier if config.token_itemsize == 1 else _dequantizing_multiplier)(config, *panels)
    row_threads, has_prologue = config.panel_width // STAGED_RUN, config.resident_steps > 0

    def kernel(args: Any) -> None:
        thread, warp, tables = special("tid.x"), threads.warp_index(), shared_start() + config.tables_at
        rank, landed = mod(special("ctaid.x"), config.cluster), full(config, config.stages)
        group, column, m, k = locate(args, div(special("ctaid.x"), config.cluster))
        ring = mod(warp - FIRST_LOADING_WARP if warp >= FIRST_LOADING_WARP else div(warp, 4), config.rings)
        steps, part = div(k + K_STEP - 1, K_STEP), rank * config.rings + ring
        share = div(steps + config.parts - 1, config.parts)
        first, last = int32(part * share), int32(min(steps, (part + 1) * share))
        if thread == config.workers:
            init_ring(config, 1, 4 * config.panels)
            owned = div(config.tokens - rank + config.cluster - 1, config.cluster)
            pipeline.init_barrier(landed, 1)
            pipeline.expect_bytes(landed, config.panels * config.parts * owned * config.panel_width * 4)
            pipeline.publish_barriers()
        threads.sync_block(config.cluster)
        if warp >= FIRST_LOADING_WARP:
            if threads.is_elected():
                load_range(1 + group * config.panels, column, m, ring * config.ring_stages, first, last)
            return
        if warp == FILLING_WARP:
            entry = mod(thread, WARP) * STAGED_RUN
            if entry < config.panel_width:
                fill_columns(args, group, column + entry, entry, tables)
            if not has_prologue and entry < config.tokens:
                fill_rows(args, group, entry, column, entry, tables)
            threads.sync_warp()
            threads.signal_threads(2, config.workers + WARP)
            return
        panel, multiplies = mod(div(warp, 4), config.panels), warp < 4 * config.panels * config.rings
        for request in range(mod(thread, WARPGROUP), config.prefetched_steps * config.panel_width, WARPGROUP):
            step = first + config.early_steps + mod(request, config.prefetched_steps)
            if multiplies and step < last:
                line = column + div(request, config.prefetched_steps)
                prefetch(weights(args, group * config.panels + panel, line) + step * K_STEP, 1)
        if has_prologue:
            fill_rows(args, group, thread, column, shared_start() + config.buffers_at, tables)
            pipeline.publish_writes()
            threads.sync_threads(1, config.workers)
        threads.wait_for_previous_kernel()
        if multiplies:
            sums = multiply_range(args, group, column, panel, ring * config.ring_stages, first, last)
            _send(config, sums, panel, part)
        threads.sync_threads(2, config.workers + WARP)
        if config.cluster > 1:
            pipeline.wait(landed, 0)
        turn, left = div(thread, row_threads), mod(thread, row_threads) * STAGED_RUN
        while turn * config.cluster + rank < m:
            row = turn * config.cluster + rank
            total = _gather(config, 0, turn, left)
            second = _gather(config, 1, turn, left) if config.panels == 2 else total
            epilogue(args, group, row, m, column + left, row, left, tables, total, second)
            turn = int32(turn + config.workers // row_threads)

    return kernel


@staged
def _load_weights(config: FewRowsConfig, slot: Number, first_map: Any, step: Any, column: Any, m: Any) -> None:
    """The tokens' boxes have only `m` rows, as TMA is slow to fill those past the end with zeros."""
    token_bytes = 0 if config.resident_steps else m * (LINE * config.token_itemsize)
    pipeline.expect_bytes(full(config, slot), config.panels * config.weight_bytes + token_bytes)
    for panel in range(config.panels):
        to, source = stage_at(config, slot) + panel * config.weight_bytes, pipeline.tensor_map(first_map + panel)
        pipeline.load_box(to, source, (step * K_STEP, column, 0), full(config, slot), 1, True)


def _loader(config: FewRowsConfig) -> Any:
    def load_range(first_map: Any, column: Any, m: Any, first_slot: Any, first: Any, last: Any) -> None:
        pipeline.prefetch_map(pipeline.tensor_map(0 if config.early_steps else first_map))
        pipeline.prefetch_map(pipeline.tensor_map(first_map + config.panels - 1 if config.resident_steps else 0))
        for step in range(first, min(last, first + config.early_steps)):
            _load_weights(config, first_slot + step - first, first_map, step, column, m)
        threads.wait_for_previous_kernel()
        slot, phase = int32(0), int32(0)
        for step in range(first, last):
            if step >= first + config.early_steps:
                pipeline.wait(empty(config, first_slot + slot), phase ^ 1)
                _load_weights(config, first_slot + slot, first_map, step, column, m)
            if not config.resident_steps:
                to = stage_at(config, first_slot + slot) + config.panels * config.weight_bytes
                for box in range(config.token_itemsize):
                    corner, landed = (step * K_STEP + box * K_STEP // 2, 0, 0), full(config, first_slot + slot)
                    pipeline.load_box(to + box * config.token_box_bytes, pipeline.tensor_map(0), corner, landed)
            slot, phase = advance(slot, phase, config.ring_stages)
        threads.let_next_kernel_start()  # only now, so that its prefetch fills the gap in which this kernel drains

    return device(load_range)


@device
def _own_corner() -> tuple[Any, Any]:
    """The first of a thread's two weight rows, and of its pairs along the other axis."""
    lane = special("laneid")
    return mod(div(special("tid.x"), WARP), 4) * 16 + div(lane, 4), mod(lane, 4) * 2


@device
def _operands(config: FewRowsConfig, slot: Any, panel: Any, step: Any) -> tuple[Any, Any]:
    at, resident = stage_at(config, slot), shared_start() + config.buffers_at + step * config.token_bytes
    tokens = resident if config.resident_steps else at + config.panels * config.weight_bytes
    return at + panel * config.weight_bytes, tokens


def _multiplier(config: FewRowsConfig, first_scales: Any, second_scales: Any) -> Any:
    last_k = K_STEP - config.k_group

    @device
    def scales_at(args: Any, group: Any, column: Any, panel: Any, k: Any) -> Any:
        own_column, token = _own_corner()
        if panel == 0:
            return first_scales(args, group, token, column, own_column, k)
        return second_scales(args, group, token, column, own_column, k)

    def multiply_range(args: Any, group: Any, column: Any, panel: Any, first_slot: Any, first: Any, last: Any) -> Any:
        sums, partial = tensor_cores.zero_sums(config.tokens), tensor_cores.unset_sums(config.tokens)
        slot, phase, upcoming = int32(0), int32(0), scales_at(args, group, column, panel, first * K_STEP)
        for step in range(first, last):
            weights, tokens = _operands(config, first_slot + slot, panel, step)
            for k in range(0, K_STEP, config.k_group):
                scales, upcoming = upcoming, scales_at(args, group, column, panel, step * K_STEP + k + config.k_group)
                if k == 0:
                    pipeline.wait(full(config, first_slot + slot), phase)
                partial = tensor_cores.products(partial, weights + k, tokens + k, config.formats, config.k_group)
                if k == last_k:
                    pipeline.arrive_once(empty(config, first_slot + slot), special("laneid"), 1)
                sums = tensor_cores.promote(sums, partial, 0, scales)
            slot, phase = advance(slot, phase, config.ring_stages)
        return sums

    return device(multiply_range)


def _dequantizing_multiplier(config: FewRowsConfig, first_weights: Any, second_weights: Any) -> Any:
    def multiply_range(args: Any, group: Any, column: Any, panel: Any, first_slot: Any, first: Any, last: Any) -> Any:
        """The generated functions wait for the stage themselves, once they have asked for the scales."""
        sums, partial = tensor_cores.zero_sums(config.tokens), tensor_cores.unset_sums(config.tokens)
        slot, phase, (own_column, own_k) = int32(0), int32(0), _own_corner()
        for step in range(first, last):
            (codes, tokens), landed = _operands(config, first_slot + slot, panel, step), full(config, first_slot + slot)
            if panel == 0:
                weights = first_weights(args, group, column, own_column, step, own_k, codes, landed, phase)
            else:
                weights = second_weights(args, group, column, own_column, step, own_k, codes, landed, phase)
            partial = tensor_cores.products_of_registers(partial, weights, tokens, config.formats)
            pipeline.arrive_once(empty(config, first_slot + slot), special("laneid"), 1)
            sums = tensor_cores.promote(sums, partial, 0, ())
            slot, phase = advance(slot, phase, config.ring_stages)
        return sums

    return device(multiply_range)


def _sums_address(config: FewRowsConfig, panel: Number, part: Number, turn: Fragment, column: Fragment) -> Fragment:
    """Of a partial sum for the block's token number `turn`."""
    line = turn + (scalar(panel, I32) * config.parts + part) * config.owned_tokens
    return shared(shared_start() + config.sums_at, line * config.sums_pitch + column * 4)


@staged
def _send(config: FewRowsConfig, sums: Fragment, panel: Any, part: Any) -> None:
    """Write a warpgroup's partial sums, which it holds as (column, token), to the blocks that own the tokens."""
    lane = special("laneid")
    column = indices(special("tid.x") // WARP % 4 * 16 + lane // 4, (0, 8), 0)
    token = indices(lane % 4 * 2, tuple(range(0, config.tokens, 8)), 2) + indices(0, (0, 1), 3)
    token = each(lambda index: scalar(index, I32), token)
    at = _sums_address(config, panel, part, token // config.cluster, column)
    if config.cluster == 1:
        store(at, sums, 1, "f32", False, 3, 1, 1)
    else:
        owner = token % config.cluster
        pipeline.send(of_block(at, owner), sums, of_block(full(config, config.stages), owner))


@staged
def _gather(config: FewRowsConfig, panel: int, turn: Any, column: Any) -> Fragment:
    places = (_sums_address(config, panel, part, turn, scalar(column, I32)) for part in range(config.parts))
    first, *others = (load(at, "f32", 3, STAGED_RUN, STAGED_RUN) for at in places)
    return sum(others, first)

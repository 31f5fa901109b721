"""The large matmul's main loops, and the scales along K that travel through its ring beside the operands."""

from typing import Any

import numpy as np

from fp8ir.backends.cuda.config import WARP, WARPGROUP, GemmConfig
from fp8ir.backends.cuda.device import pipeline, tensor_cores, threads
from fp8ir.backends.cuda.device.arithmetic import indices, pick
from fp8ir.backends.cuda.device.memory import load, read_words, shared, shared_start, store, write_words
from fp8ir.backends.cuda.device.scalar import I32, Number, Scalar, scalar
from fp8ir.backends.cuda.device.staging import Fragment, device, staged
from fp8ir.backends.cuda.device.threads import div, int32, mod, special
from fp8ir.backends.cuda.skeletons.ring import advance, empty, full, stage_at
from fp8ir.ir.target import K_STEP

GROUP_ROWS = 64
"""Of one warpgroup."""


@staged
def from_first_lane(value: Number) -> Any:
    """The same in every lane already; this tells the compiler so, which wgmma needs."""
    return threads.from_lane("idx", value, 0)


@device
def _steps(tile: Any) -> tuple[Any, Any]:
    """The first step along K, and the one after the last."""
    first = div(tile.k_start, K_STEP)
    return first, from_first_lane(div(tile.k_end + K_STEP - 1, K_STEP) if tile.k_end > tile.k_start else first)


@staged
def _release(config: GemmConfig, slot: Number) -> None:
    pipeline.arrive_once(empty(config, slot), special("laneid"), config.cluster)


@staged
def _scales_at(config: GemmConfig, slot: Number, k: Number, part: int) -> Scalar:
    """Of one partial sum's scales: one a row, then perhaps one a column."""
    number = (scalar(slot, I32) * (K_STEP // config.k_group) + scalar(k, I32) // config.k_group) * config.parts + part
    return shared_start() + config.scales_at + number * config.scale_bytes


@staged
def _put_scales(config: GemmConfig, at: Number, scales: tuple[Fragment, Fragment], number: Number) -> None:
    """Each lane has every 32nd row's and column's. One scale for all columns is multiplied into the rows'."""
    by_row, by_column = (pick(np.split(values, values.shape[1], axis=1), number) for values in scales)
    tables = [(by_row, 0), (by_column, config.height)] if config.column_scales else [(by_row * by_column, 0)]
    for values, first in tables:
        places = indices(special("laneid") + first, tuple(range(0, values.size * WARP, WARP)), 0)
        store(shared(at, places * 4), values.reshape(-1, 1, 1, 1), 1, "f32", False, 3, 1, 1)


@staged
def _row_scales(config: GemmConfig, at: Number, warp: Number) -> Fragment:
    rows = indices(scalar(warp, I32) * config.warp_rows + special("laneid") // 4, (0, 8), 0)
    return load(shared(at, rows * 4), "f32", 3, 1, 1)


@staged
def _column_scales(config: GemmConfig, at: Number) -> Fragment:
    columns = indices(config.height + special("laneid") % 4 * 2, tuple(range(0, config.column_scales, 8)), 2)
    return load(shared(at, columns * 4), "f32", 3, 2, 2)


def scale_stager(config: GemmConfig, first_scales: Any, second_scales: Any) -> Any:
    if not config.scaled:
        return device(lambda args, tile, turn, slot, phase: (slot, phase))
    two_parts, second_column = config.parts == 2, config.width // config.parts if config.panels == 1 else 0

    a_step = K_STEP // config.k_group
    together = 2 * len(config.scale_offsets) // a_step

    def stage_scales(args: Any, tile: Any, turn: Any, slot: Any, phase: Any) -> tuple[Any, Any]:
        """Two warps take the steps in turn."""
        lane, (first, last) = special("laneid"), _steps(tile)
        row, theirs = tile.row + lane, mod(slot + phase * config.stages + turn, 2)
        for start in range(first, last, together):
            scales = second = first_scales(args, tile.group, row, tile.column, lane, (start + theirs) * K_STEP)
            if two_parts:
                column = tile.column + second_column
                second = second_scales(args, tile.group, row, column, lane, (start + theirs) * K_STEP)
            step = int32(0)
            while step < min(together, last - start):
                if mod(step, 2) == theirs:
                    pipeline.wait(empty(config, slot), phase ^ 1)
                    for within in range(a_step):
                        k, number = within * config.k_group, div(step, 2) * a_step + within
                        _put_scales(config, _scales_at(config, slot, k, 0), scales, number)
                        if two_parts:
                            _put_scales(config, _scales_at(config, slot, k, 1), second, number)
                    threads.sync_warp()
                    pipeline.arrive_once(full(config, slot), lane, 1)
                slot, phase = advance(slot, phase, config.stages)
                step = int32(step + 1)
        return slot, phase

    return device(stage_scales)


def passer(config: GemmConfig) -> Any:
    def pass_tile(tile: Any, slot: Any, phase: Any) -> tuple[Any, Any]:
        """A warpgroup whose rows lie past the end leaves the tensor cores to the other."""
        first, last = _steps(tile)
        for _ in range(first, last):
            pipeline.wait(full(config, slot), phase)
            _release(config, slot)
            slot, phase = advance(slot, phase, config.stages)
        return slot, phase

    return device(pass_tile)


def multiplier(config: GemmConfig) -> Any:
    return _promoting_multiplier(config) if config.promoted else _fast_multiplier(config)


@staged
def _clear_outside(tile_at: Number, rows: int, start: Number, end: Number) -> None:
    """With one warpgroup, zero the bytes of a tile's swizzled lines that lie outside a range of K."""
    thread = special("tid.x") % WARPGROUP
    k = (thread % 8 ^ thread // 8 % 8) * 16
    inside = [(k + byte >= start) & (k + byte < end) for byte in range(16)]
    masks = [sum((inside[word + byte] * 0xFF << 8 * byte for byte in range(4)), 0) for word in range(0, 16, 4)]
    for offset in range(0, rows * K_STEP, WARPGROUP * 16):
        at = scalar(tile_at, I32) + thread * 16 + offset
        write_words(at, [word & mask for word, mask in zip(read_words(at, 16), masks, strict=True)], 16)


def _promoting_multiplier(config: GemmConfig) -> Any:
    width, last_k, two_parts = config.width // config.parts, K_STEP - config.k_group, config.parts == 2
    second_at, own_columns = width * K_STEP, config.width * GROUP_ROWS // config.height
    if config.column_scales:
        get_scales = device(lambda at, warp: (_row_scales(config, at, warp), _column_scales(config, at)))
    elif config.scaled:
        get_scales = device(lambda at, warp: (_row_scales(config, at, warp),))
    else:
        get_scales = device(lambda at, warp: ())

    def multiply_tile(tile: Any, warp: Any, slot: Any, phase: Any) -> tuple[Any, Any, Any]:
        sums, partial = tensor_cores.zero_sums(config.width), tensor_cores.unset_sums(width)
        (first, last), whole = _steps(tile), not config.halves or from_first_lane(tile.whole)
        for step in range(first, last):
            a = stage_at(config, slot) + div(warp, 4) * GROUP_ROWS * K_STEP
            b = stage_at(config, slot) + config.height * K_STEP
            pipeline.wait(full(config, slot), phase)
            if config.groups_k and (step == first or step == last - 1):
                start, end = tile.k_start - step * K_STEP, tile.k_end - step * K_STEP
                _clear_outside(a, GROUP_ROWS, start, end)
                _clear_outside(b + div(warp, 4) * own_columns * K_STEP, own_columns, start, end)
                pipeline.publish_writes()
                threads.sync_threads(1, config.multiplying_warps * WARP)
            for k in range(0, K_STEP, config.k_group):
                if two_parts and whole:
                    scales = get_scales(_scales_at(config, slot, k, 1), warp)
                    partial = tensor_cores.products(partial, a + k, b + second_at + k, config.formats, config.k_group)
                    sums = tensor_cores.promote(sums, partial, 1, scales)
                scales = get_scales(_scales_at(config, slot, k, 0), warp)
                partial = tensor_cores.products(partial, a + k, b + k, config.formats, config.k_group)
                if k == last_k:
                    _release(config, slot)
                sums = tensor_cores.promote(sums, partial, 0, scales)
            slot, phase = advance(slot, phase, config.stages)
        return sums, slot, phase

    return device(multiply_tile)


def _fast_multiplier(config: GemmConfig) -> Any:
    half = config.width // 2 if config.halves else config.width

    @device
    def multiply(sums: Any, tile: Any, warp: Any, slot: Any, phase: Any) -> tuple[Any, Any, Any]:
        for step in range(div(tile.k_end + K_STEP - 1, K_STEP)):
            a = stage_at(config, slot) + div(warp, 4) * GROUP_ROWS * K_STEP
            b = stage_at(config, slot) + config.height * K_STEP
            pipeline.wait(full(config, slot), phase)
            sums = tensor_cores.finish_products(tensor_cores.start_products(sums, a, b, config.formats, K_STEP, step))
            _release(config, slot)
            slot, phase = advance(slot, phase, config.stages)
        return sums, slot, phase

    def multiply_tile(tile: Any, warp: Any, slot: Any, phase: Any) -> Any:
        if not config.halves or from_first_lane(tile.whole):
            return multiply(tensor_cores.unset_sums(config.width), tile, warp, slot, phase)
        sums, slot, phase = multiply(tensor_cores.unset_sums(half), tile, warp, slot, phase)
        return tensor_cores.widened(sums, config.width), slot, phase

    return device(multiply_tile)

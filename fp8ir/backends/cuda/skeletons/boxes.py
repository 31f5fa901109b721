"""The large matmul's epilogue, and the tiles in shared memory through which its results leave.

TMA moves a tile in boxes. It may first hold the same tile of an input, such as a residual, which the epilogue then
overwrites. The warps that multiply only read and write shared memory: a fence and a TMA store of their own would
idle the tensor cores for about 400 cycles a box.
"""

from typing import Any

from fp8ir.backends.cuda.config import GemmConfig
from fp8ir.backends.cuda.device import pipeline, tensor_cores, threads
from fp8ir.backends.cuda.device.memory import shared_start
from fp8ir.backends.cuda.device.scalar import I32, Number, Scalar, scalar
from fp8ir.backends.cuda.device.staging import device, staged, unrolled
from fp8ir.backends.cuda.device.threads import div, mod, special
from fp8ir.backends.cuda.skeletons.ring import empty, full


@staged
def _box_at(config: GemmConfig, chunk: Number, top: Number) -> Scalar:
    line = scalar(chunk, I32) * config.height + top
    return shared_start() + config.buffers_at + line * (config.chunk * config.box_itemsize)


@staged
def written(config: GemmConfig, chunk: Number) -> Scalar:
    """The barrier at which the warps that multiply arrive when they are done with a chunk."""
    return empty(config, config.stages) + scalar(chunk, I32) * 8


@device
def _is_boxed(config: GemmConfig, tile: Any, top: Any) -> Any:
    """TMA drops the rows past the result's end, but not those that belong to the next batch or group."""
    return not config.stacks_rows or tile.row + top + config.box_rows <= tile.row_end


@device
def _chunks(config: GemmConfig, tile: Any) -> Any:
    return config.chunks if tile.whole else config.chunks // 2


def box_movers(config: GemmConfig) -> tuple[Any, Any]:
    """For a serving warp, to load and to store the boxes of its chunks. Each of its first lanes has a box of each."""

    @device
    def find(tile: Any, chunk: Any, m: Any) -> tuple[Any, Any, Any]:
        top = special("laneid") * config.box_rows
        corner = tile.column + chunk * config.chunk, tile.row + top + (tile.group * m if config.batched else 0), 0
        return _box_at(config, chunk, top), corner, top

    def load_boxes(tile: Any, warp: Any, m: Any) -> None:
        for first in range(0, config.chunks, config.serving_warps):
            (at, corner, top), landed = find(tile, first + warp, m), full(config, config.stages)
            if first + warp < config.chunks and top < config.height:
                for number in range(config.boxed_inputs):
                    source = pipeline.tensor_map(1 + config.panels + config.boxed_results + number)
                    pipeline.expect_bytes(landed, config.box_bytes)
                    pipeline.load_box(at + number * config.tile_bytes, source, corner, landed)

    def store_boxes(tile: Any, warp: Any, turn: Any, m: Any) -> None:
        """Each chunk leaves as soon as it is written, while the ring is full. It returns after the last."""
        for first in range(0, config.chunks, config.serving_warps):
            at, corner, top = find(tile, first + warp, m)
            if first + warp < _chunks(config, tile) and top < config.height and _is_boxed(config, tile, top):
                pipeline.wait(written(config, first + warp), turn)
                pipeline.publish_writes()  # those of the epilogue, which the barrier has ordered before this
                for number in range(config.boxed_results):
                    to = pipeline.tensor_map(1 + config.panels + number)
                    pipeline.store_box(to, corner, at + number * config.tile_bytes)
            threads.sync_warp()
        pipeline.commit_stores()
        pipeline.wait(written(config, config.chunks - 1), turn)

    return device(load_boxes), device(store_boxes)


def finisher(config: GemmConfig, epilogue: Any) -> Any:
    chunks = config.chunks

    def finish_chunk(chunk: int, state: Any) -> None:
        args, tile, sums, warp = state
        lane, top, left = special("laneid"), warp * config.warp_rows, chunk * config.chunk
        first = tensor_cores.columns_of(sums, chunk, config.chunk)
        second = tensor_cores.columns_of(sums, chunk + chunks * (config.panels - 1), config.chunk)
        own_row, own_column = div(lane, 4), mod(lane, 4) * 2
        if chunk < _chunks(config, tile):
            epilogue(
                args, tile.group, tile.row + top + own_row, tile.row_end, tile.column + left + own_column,
                top + own_row, left + own_column, shared_start() + config.tables_at, first, second,
                _is_boxed(config, tile, top), _box_at(config, chunk, top),
            )  # fmt: skip
        pipeline.arrive(written(config, chunk))

    return unrolled(device(finish_chunk), chunks)

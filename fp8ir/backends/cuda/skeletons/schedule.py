"""The number of the next tile that a block of the large matmul takes.

Blocks either take turns, or each cluster claims its tiles from a counter. SMs differ in speed, so over many turns
they drift apart, and no longer meet each other's rows in L2.

The loading thread of a cluster's first block claims a tile ahead, and writes it to a queue in each block's shared
memory. An entry is a barrier and a number. The ring keeps the writer from lapping a reader.
"""

from typing import Any

from fp8ir.backends.cuda.config import GemmConfig
from fp8ir.backends.cuda.device import counters, pipeline
from fp8ir.backends.cuda.device.memory import of_block, read_words, shared_start, write_words
from fp8ir.backends.cuda.device.scalar import I32, Number, scalar
from fp8ir.backends.cuda.device.staging import Register, device, staged
from fp8ir.backends.cuda.device.threads import div, int32, mod, special

NUMBER_AT = 8  # bytes into an entry


@staged
def _entry(config: GemmConfig, turn: Number) -> Register:
    return shared_start() + config.queue_at + scalar(turn, I32) % max(config.queue_length, 1) * config.entry_bytes


@staged
def init_queue(config: GemmConfig) -> None:
    for turn in range(config.queue_length):
        pipeline.init_barrier(_entry(config, turn), 1)


@staged
def next_tile(config: GemmConfig, number: Number, turn: Number) -> Register:
    """After a block's tile of this number, which was its `turn`th."""
    if not config.queue_length:
        return scalar(number, I32) + special("nctaid.x")
    pipeline.wait(_entry(config, turn), scalar(turn, I32) // config.queue_length % 2)
    return read_words(_entry(config, turn) + NUMBER_AT, 4)[0]


@staged
def _post(config: GemmConfig, number: Number, entry: Register) -> None:
    for rank in range(1, config.cluster):
        pipeline.send(of_block(entry + NUMBER_AT, rank), scalar(number, I32) + rank, of_block(entry, rank))
    write_words(entry + NUMBER_AT, [scalar(number, I32)], 4)
    pipeline.arrive(entry)


@device
def _claims(config: GemmConfig) -> Any:
    return config.queue_length > 0 and mod(special("ctaid.x"), config.cluster) == 0


@device
def claim(config: GemmConfig, counter: Any, number: Any) -> Any:
    """The cluster's next tile, less the first wave's. Without a counter, that is its turn's."""
    return int32(counters.take(counter, config.cluster)) if _claims(config) and counter >= 0 else number


@device
def announce(config: GemmConfig, claimed: Any, turn: Any) -> None:
    """Apart from `claim`, so that the loads between them hide its latency."""
    if _claims(config):
        _post(config, claimed + special("nctaid.x"), _entry(config, turn))
    elif config.queue_length > 0:
        pipeline.expect_bytes(_entry(config, turn), 4)


@device
def stop_claiming(config: GemmConfig, counter: Any) -> None:
    if _claims(config) and counter >= 0:
        counters.leave(counter, div(special("nctaid.x"), config.cluster))

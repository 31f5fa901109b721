"""The ring of stages between a matmul's loading thread and its multiplying warps.

Each stage has a `full` barrier, on which its copies complete, and an `empty` one, at which its readers arrive.
"""

from typing import Any

from fp8ir.backends.cuda.config import ProductConfig
from fp8ir.backends.cuda.device.memory import shared_start
from fp8ir.backends.cuda.device.pipeline import init_barrier
from fp8ir.backends.cuda.device.scalar import I32, Number, Scalar, scalar
from fp8ir.backends.cuda.device.staging import device, staged
from fp8ir.backends.cuda.device.threads import int32


@staged
def stage_at(config: ProductConfig, slot: Number) -> Scalar:
    return shared_start() + scalar(slot, I32) * config.stage_bytes


@staged
def full(config: ProductConfig, slot: Number) -> Scalar:
    """Slot `config.stages` is not a stage's: its two barriers guard what the epilogue reads and writes."""
    return shared_start() + config.barriers_at + scalar(slot, I32) * 16


@staged
def empty(config: ProductConfig, slot: Number) -> Scalar:
    return full(config, slot) + 8


@staged
def init_ring(config: ProductConfig, writers: Number, readers: Number) -> None:
    for slot in range(config.stages):
        init_barrier(full(config, slot), writers)
        init_barrier(empty(config, slot), readers)


@device
def advance(slot: Any, phase: Any, stages: int) -> tuple[Any, Any]:
    wraps = slot == stages - 1
    return int32(0 if wraps else slot + 1), int32(phase ^ wraps)

"""A weight's scales: found beside it, checked, and regrouped when its rows move."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8ir.ir.types import block_grid
from fp8ir.models.checkpoints.shards import Shards
from fp8ir.models.scheme import MatrixBlock

# What follows a layer's name, in any format.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scale_inv")
INPUT_SCALES = ("input_scale", "activation_scale")

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


def companions(key: str, kinds: Iterable[str]) -> list[str]:
    """The keys that a weight's scales may have. A stack of experts is a parameter, with no ".weight"."""
    stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
    return [stem + kind for kind in kinds]


def find_scale(shards: Shards, key: str, kinds: Sequence[str]) -> str:
    wanted = companions(key, kinds)
    found = [each for each in wanted if each in shards]
    if not found:
        raise shards.fault(key, f"is FP8 and needs {wanted[0]} or {wanted[1]}, which is missing. Download it again.")
    if len(found) > 1:
        raise shards.fault(key, f"has both {found[0]} and {found[1]}. Remove the wrong one.")
    return found[0]


def read_scale(shards: Shards, key: str, may_be_zero: bool) -> Tensor:
    """As float32, which holds every stored type exactly. Bytes are e8m0."""
    stored = shards.read(key)
    stored = stored.view(torch.float8_e8m0fnu) if stored.dtype is torch.uint8 else stored
    if stored.dtype not in _DTYPES:
        raise shards.fault(
            key, f"is {stored.dtype}, but a scale is float32, 16 bits or e8m0. Quantize the model again."
        )
    scale = stored.float()
    bad = scale[~(scale.isfinite() & (scale >= 0 if may_be_zero else scale > 0))]
    if len(bad):
        raise shards.fault(key, f"holds {bad[0]:g}, but a scale is finite and positive. Quantize the model again.")
    return scale


def on_grid(shards: Shards, key: str, scale: Tensor, shape: Sequence[int], block: MatrixBlock) -> Tensor:
    """With one element for each block of a weight's matrices. ModelOpt drops the last axis, or adds two."""
    *stack, rows, columns = shape
    grid: list[Any] = [*stack, *block_grid((rows, columns), block)]
    spellings = [grid, [*stack, grid[-2], 1, grid[-1], 1]]
    spellings += [grid[:end] for end in range(len(grid)) if set(grid[end:]) == {1}]
    if list(scale.shape) not in spellings:
        sizes = "x".join(str(step or size) for step, size in zip(block, (rows, columns), strict=True))
        needs = f"a {list(shape)} weight in the config's blocks of {sizes} takes {grid}"
        raise shards.fault(key, f"is {list(scale.shape)}, but {needs}. Mend the config, or quantize the model again.")
    return scale.reshape(grid)


def by_row(scale: Tensor, step: int | None, rows: int) -> Tensor:
    """A row of scales for each of a weight's rows."""
    return scale.index_select(-2, torch.arange(rows, device=scale.device) // (step or rows))


def coarsest(scales: Tensor, steps: Iterable[int | None]) -> tuple[Tensor, int | None]:
    """Undo `by_row` with the first of these steps that loses nothing."""
    rows = scales.shape[-2]
    for step in steps:
        kept = scales[..., :: step or rows, :]
        if torch.equal(by_row(kept, step, rows), scales):
            return kept.contiguous(), step
    return scales, 1

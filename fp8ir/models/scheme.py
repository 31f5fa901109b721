"""How a layer scales its weight and its input."""

from dataclasses import dataclass
from typing import TypeAlias

import torch

MatrixBlock: TypeAlias = tuple[int | None, int | None]
"""The rows and columns that share a scale. None is the whole axis."""

TENSOR: MatrixBlock = (None, None)
ROW: MatrixBlock = (1, None)


@dataclass(frozen=True)
class Scheme:
    weight_block: MatrixBlock = ROW
    """Over [N, K]."""
    input_block: MatrixBlock | None = ROW
    """Over [tokens, K]. With None, the input is not quantized."""
    input_amax_bound: float | None = None
    """Larger inputs saturate instead of raising the scale."""
    power_of_two: bool = False
    """Whether the input's scales are rounded up to powers of two."""
    fast_accum: bool = False


@dataclass(frozen=True)
class Recipe:
    weight_block: MatrixBlock
    input_block: MatrixBlock
    """For gradients too, along the axis that each product sums."""
    gradient_dtype: torch.dtype = torch.float8_e4m3fn
    fast_accum: bool = False


RECIPES = {
    "rowwise": Recipe(ROW, ROW),
    "tensorwise": Recipe(TENSOR, TENSOR, torch.float8_e5m2),  # one scale has to cover a wider range
    "blockwise": Recipe((128, 128), (1, 128)),
}


def turned(block: MatrixBlock) -> MatrixBlock:
    return block[1], block[0]

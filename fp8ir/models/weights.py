"""Quantize a weight a slice at a time, so that its float32 temporaries stay small."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fp8ir import ops
from fp8ir.frontend import library
from fp8ir.ir.types import block_grid
from fp8ir.models.scheme import MatrixBlock
from fp8ir.ops.quantization import scale_for

_CODES = torch.float8_e4m3fn
_SLICE = 2**20
"""Elements."""


def weight_scales(weight: Tensor, block: MatrixBlock) -> Tensor:
    """Of [N, K] or [E, N, K], in any layout. A weight that is not finite has a scale that is not."""
    grid: Any = block_grid(tuple(weight.shape), (1,) * (weight.dim() - 2) + block)
    amax = weight.new_zeros(grid, dtype=torch.float32)
    for rows, scale_rows in _slices(weight, block):
        amax[scale_rows] = amax[scale_rows].maximum(library.block_amax(weight[rows], library.steps_of(block)).float())
    return scale_for(amax, _CODES, False, torch.float32)


def weight_codes(weight: Tensor, scale: Tensor, block: MatrixBlock) -> Tensor:
    """Row-major."""
    codes = weight.new_empty(weight.shape, dtype=_CODES)
    for rows, scale_rows in _slices(weight, block):
        codes[rows] = ops.quantize(weight[rows], block, _CODES, scale[scale_rows])[0]
    return codes


def _slices(weight: Tensor, block: MatrixBlock) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """Whole blocks of rows of one matrix, and the rows of their scales."""
    if weight.is_meta:
        return
    (*stack, rows, columns), step = weight.shape, block[0] or 1
    height = max(_SLICE // max(columns * step, 1), 1) * step
    for *matrix, start in product(*map(range, stack), range(0, rows, height)):
        scale_rows = slice(start // step, (start + height) // step) if block[0] else slice(1)
        yield (*matrix, slice(start, start + height)), (*matrix, scale_rows)

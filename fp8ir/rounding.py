"""Casts in PyTorch that round as the IR says, on every version and device. `fp8ir.ops` and the backend share them."""

import torch
from torch import Tensor

from fp8ir.ir import DType

_E4M3_CAST_MAY_SATURATE = torch.__version__ >= "2.12.0.dev0"
_E4M3_LAST_TIE = DType.e4m3.format.largest + 16  # half a step further, which rounds back down, to even
_F64_TAIL = 2**40 - 1  # leaves 12 fraction bits: two more than f16 has, and few enough for an f32 subnormal
_I64_TAIL = 2**11 - 1  # leaves what an f64 holds


def e4m3_or_nan(x: Tensor) -> Tensor:
    """The cast that overflows to NaN, which keeps the sign."""
    codes = x.to(torch.float8_e4m3fn)
    if _E4M3_CAST_MAY_SATURATE:  # the largest code differs from NaN in its last bit
        codes.view(torch.uint8).bitwise_or_(x.abs() > _E4M3_LAST_TIE)
    return codes


def round_to_odd(x: Tensor) -> Tensor:
    """An f32 that rounds to any narrower type as `x` does. Older PyTorch goes through f32, and would round twice."""
    if not x.is_floating_point():
        x = x.long()
        x = torch.where((x > 2**53) | (x < -(2**53)), _sticky(x, _I64_TAIL), x).double()
    return _sticky(x.view(torch.int64), _F64_TAIL).view(torch.float64).float()


def _sticky(bits: Tensor, tail: int) -> Tensor:
    return (bits | ((bits & tail) + tail)) & ~tail

"""The ops that autograd brings into a graph, in terms of those that the IR has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

aten = torch.ops.aten

_ACTIVATIONS = ("silu", "gelu", "tanh", "sigmoid", "threshold", "leaky_relu", "elu", "softplus", "mish", "hardtanh")
_OTHERS = (
    "_softmax_backward_data", "_log_softmax_backward_data", "native_dropout_backward", "native_layer_norm",
    "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward", "mse_loss", "mse_loss_backward",
)  # fmt: skip


def _slice_backward(gradient: Tensor, shape: Sequence[int], dim: int, start: int, _: int, step: int) -> Any:
    length = shape[dim]
    if step != 1 or not -length <= start <= length:
        return NotImplemented
    before = start + length if start < 0 else start
    widths = [0, 0] * (len(shape) - 1 - dim % len(shape)) + [before, length - before - gradient.shape[dim]]
    return aten.constant_pad_nd.default(gradient, widths).contiguous()


def _select_backward(gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Any:
    return _slice_backward(gradient.unsqueeze(dim), shape, dim, index, index + 1, 1)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([getattr(aten, name) for name in (*(f"{stem}_backward" for stem in _ACTIVATIONS), *_OTHERS)]),
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
}

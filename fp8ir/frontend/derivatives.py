"""Autograd while tracing: the ops that it brings into a graph, in terms of those that a graph can hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.nn.functional import scaled_dot_product_attention

aten = torch.ops.aten

_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_ACTIVATIONS = ("silu", "gelu", "tanh", "sigmoid", "threshold", "leaky_relu", "elu", "softplus", "mish", "hardtanh")
_OTHERS = (
    "_softmax_backward_data", "_log_softmax_backward_data", "native_dropout_backward", "native_layer_norm",
    "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward", "mse_loss_backward",
    "_safe_softmax",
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


@contextmanager
def autograd_on() -> Iterator[None]:
    """The tracer and an op's own kernel run below autograd. This brings it back, on the calling thread."""
    with ExitStack() as stack, torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        for name in _AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, name), False))
        yield


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As `scaled_dot_product_attention`. Under autograd, that would be a GPU kernel whose results no graph can hold."""
    below = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    if below or dropout_p or (attn_mask is not None and attn_mask.requires_grad) or torch._C._is_any_autocast_enabled():
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    return _Attention.apply(query, key, value, attn_mask, is_causal, scale, enable_gqa)  # type: ignore[no-untyped-call]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        query, key, value, mask, *ctx.options = arguments
        ctx.save_for_backward(query, key, value, mask)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return attention(query, key, value, mask, 0.0, *ctx.options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *_attention_gradients(gradient, *ctx.saved_tensors, *ctx.options), None, None, None, None


@torch.library.custom_op("fp8ir::attention_gradients", mutates_args=())
def _attention_gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> list[Tensor]:
    with autograd_on():
        q, k, v = (x.detach().requires_grad_() for x in (query, key, value))
        result = scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped)
        return list(torch.autograd.grad(result, (q, k, v), gradient))


_attention_gradients.register_fake(lambda _, q, k, v, *__: [torch.empty_like(x) for x in (q, k, v)])

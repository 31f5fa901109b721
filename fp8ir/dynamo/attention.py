"""Calls of `scaled_dot_product_attention`, respelled so that PyTorch does the same sums with less traffic."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from fp8ir.dynamo.masks import Hides, what_it_hides
from fp8ir.dynamo.nodes import hint, may_be_written, value_of

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_UNSEEN_BY_CUDNN = -65504.0 if torch.__version__ < "2.12" else -math.inf
"""What PyTorch adds to a score that a boolean mask hides. It decides what a row gets that sees nothing."""
_RESHAPES = ("reshape", "view", "flatten", "contiguous")
_READS_ONLY = (*_RESHAPES, "getitem", "expand", "unsqueeze", "transpose", "size", "to")


def simplify_attention(module: fx.GraphModule) -> None:
    """Of a graph from Dynamo. One that chooses attention's kernel for itself is left alone."""
    if any(_name(node) == "_sdpa_kernel" for node in module.graph.nodes):
        return
    hidden_by = functools.cache(what_it_hides)
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
        operands = [value_of(given[name]) for name in _ARGUMENTS[:3]]
        is_plain = all(type(x) is FakeTensor and x.dim() == 4 and not free_unbacked_symbols(x) for x in operands)
        if given.get("dropout_p") or not is_plain:
            continue
        if (mask := given.get("attn_mask")) and not given.get("is_causal") and (hidden := hidden_by(mask)):
            given |= {"attn_mask": None, "is_causal": hidden is Hides.THE_FUTURE}
        unseen = _UNSEEN_BY_CUDNN if _kernel(given) == SDPBackend.CUDNN_ATTENTION.value else -math.inf
        key, value = (_before_repeat(given[name], node) for name in ("key", "value"))
        if key and value and all(_same(x.shape[:2], operands[0].shape[:2]) for x in operands):
            given |= _without_repeats(given, key, value)
        node.target, node.args, node.kwargs = _attend, (unseen,), given
    module.recompile()


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _same(left: Any, right: Any) -> bool:
    return bool(statically_known_true(sym_eq(left, right)))


def _before_repeat(heads: fx.Node, reader: fx.Node) -> fx.Node | None:
    """The [batch, groups, 1, tokens, width] tensor whose groups these heads repeat, if there is one."""
    spread = heads
    while _name(spread) in _RESHAPES and len(spread.users) == 1:
        spread = spread.all_input_nodes[0]
    if _name(spread) != "expand" or value_of(spread).dim() != 5 or value_of(spread).dtype != value_of(heads).dtype:
        return None
    source, (batch, groups, _, *rest) = spread.all_input_nodes[0], value_of(spread).shape
    own = value_of(heads).shape
    if not _same(tuple(value_of(source).shape), (batch, groups, 1, *rest)) or not _same(
        [own[0], *own[2:]], [batch, *rest]
    ):
        return None
    between = spread.next if may_be_written(source) else reader
    while between is not reader:  # nothing may write to the source once it is copied
        if _name(between) not in _READS_ONLY and not isinstance(value_of(between), torch.SymInt | torch.SymBool):
            return None
        between = between.next
    return source


def _without_repeats(given: dict[str, Any], key: fx.Node, value: fx.Node) -> dict[str, Any]:
    """The arguments that change, if attention can read each group's keys and values once."""
    query, mask = value_of(given["query"]), given.get("attn_mask") and value_of(given["attn_mask"])
    if not _same(value_of(key).shape[1], value_of(value).shape[1]):
        return {}
    if _kernel(given | (grouped := {"key": key, "value": value, "enable_gqa": True})) != SDPBackend.MATH.value:
        return grouped
    one_mask = mask is None or mask.dim() < 3 or _same(mask.shape[-3], 1)
    return (
        grouped | {"enable_gqa": False} if one_mask and _same(query.shape[2], 1) and not given.get("is_causal") else {}
    )


def _kernel(given: dict[str, Any]) -> int:
    """The one that PyTorch chooses for a call."""
    query, key, value = (_stand_in(value_of(given[name])) for name in _ARGUMENTS[:3])
    key, value = (x[:, :, 0] if x.dim() == 5 else x for x in (key, value))
    mask = _stand_in(value_of(given["attn_mask"]), query.dtype) if given.get("attn_mask") else None
    causal, grouped = (bool(given.get(name)) for name in ("is_causal", "enable_gqa"))
    try:
        return torch._fused_sdp_choice(query, key, value, mask, 0.0, causal, enable_gqa=grouped)
    except RuntimeError:  # the user allows only fused kernels, and none fits
        return int(SDPBackend.MATH.value)


def _stand_in(fake: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A real tensor of one row's memory, about which PyTorch can be asked."""
    shape = list(map(hint, fake.shape))
    row = torch.empty(shape[-1:], dtype=dtype or fake.dtype, device=fake.device, requires_grad=fake.requires_grad)
    return row.expand(shape)


def _attend(
    unseen: float, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """Keys and values of groups have a fifth axis. Without `enable_gqa`, a group's heads then stand for its tokens."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:  # PyTorch would do this again in every layer
        attn_mask = torch.where(attn_mask, query.new_zeros(()), unseen)
    if key.dim() == 5:
        key, value = key.squeeze(2), value.squeeze(2)
        if not options["enable_gqa"]:
            batch, heads, _, width = query.shape
            queries = query.reshape(batch, key.shape[1], -1, width)
            result = scaled_dot_product_attention(queries, key, value, attn_mask, **options)
            return result.reshape(batch, heads, 1, -1)
    return scaled_dot_product_attention(query, key, value, attn_mask, **options)

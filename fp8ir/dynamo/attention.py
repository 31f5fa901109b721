"""Calls of `scaled_dot_product_attention`, respelled so that PyTorch does the same sums with less traffic."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn.functional import scaled_dot_product_attention

from fp8ir.dynamo.masks import Hides, what_it_hides
from fp8ir.dynamo.nodes import may_be_written, value_of

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_WIDEST_HEAD = 256
_RESHAPES = ("reshape", "view", "flatten", "contiguous")
_READS_ONLY = (*_RESHAPES, "getitem", "expand", "unsqueeze", "transpose", "size", "to")


def simplify_attention(module: fx.GraphModule) -> None:
    """Of a graph from Dynamo."""
    hidden_by = functools.cache(what_it_hides)
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
        operands = [value_of(given[name]) for name in _ARGUMENTS[:3]]
        if given.get("dropout_p") or not all(type(x) is FakeTensor and x.dim() == 4 for x in operands):
            continue
        key, value = (_before_repeat(given[name], node) for name in ("key", "value"))
        if key and value and _same(value_of(key).shape[:3], value_of(value).shape[:3]):
            given |= {"key": key, "value": value}
        if (mask := given.get("attn_mask")) and not given.get("is_causal") and (hidden := hidden_by(mask)):
            given |= {"attn_mask": None, "is_causal": hidden is Hides.THE_FUTURE}
        node.target, node.args, node.kwargs = _attend, (), given
    module.recompile()


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _same(left: Any, right: Any) -> bool:
    return bool(statically_known_true(sym_eq(left, right)))


def _before_repeat(heads: fx.Node, reader: fx.Node) -> fx.Node | None:
    """The broadcast [batch, groups, repeats, tokens, width] tensor that these heads are a copy of, if there is one."""
    source = heads
    while _name(source) in _RESHAPES and len(source.users) == 1:
        source = source.all_input_nodes[0]
    spread, shape = value_of(source), value_of(heads).shape
    if not isinstance(spread, Tensor) or spread.dim() != 5 or not _same(spread.stride(2), 0):
        return None
    if spread.dtype != value_of(heads).dtype or not _same((spread.shape[0], *spread.shape[3:]), (shape[0], *shape[2:])):
        return None
    between = source.next if may_be_written(source) else reader
    while between is not reader:  # nothing may write to the source once it is copied
        if _name(between) not in _READS_ONLY and not isinstance(value_of(between), torch.SymInt | torch.SymBool):
            return None
        between = between.next
    return source


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """Keys and values may be broadcast over the heads of a group, on an axis of their own."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:  # PyTorch would do this again in every layer
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
    if key.dim() == 5:
        batch, heads, tokens, width = query.shape
        one_mask = attn_mask is None or attn_mask.dim() < 3 or _same(attn_mask.shape[-3], 1)
        all_heads = _same(heads, operator.mul(*key.shape[1:3]))
        if all_heads and one_mask and _same(tokens, 1) and not options.get("is_causal"):
            queries = query.reshape(batch, key.shape[1], key.shape[2], width)  # a group's heads are its tokens
            result = scaled_dot_product_attention(queries, key[:, :, 0], value[:, :, 0], attn_mask, **options)
            return result.reshape(result.shape[0], heads, 1, value.shape[-1])
        if all_heads and attn_mask is None and _has_grouped_kernel(query, value):
            key, value, options = key[:, :, 0], value[:, :, 0], options | {"enable_gqa": True}
        else:
            key, value = key.flatten(1, 2), value.flatten(1, 2)
    return scaled_dot_product_attention(query, key, value, attn_mask, **options)


def _has_grouped_kernel(query: Tensor, value: Tensor) -> bool:
    """On a GPU only flash attention and cuDNN take groups, and PyTorch would otherwise store all the scores."""
    if not query.is_cuda:
        return True
    fits = query.itemsize == 2 and query.shape[-1] == value.shape[-1] <= _WIDEST_HEAD
    return bool(fits) and torch.cuda.get_device_capability(query.device) >= (8, 0)

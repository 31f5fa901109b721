"""The scales of an FP8 attention cache. They are kept for whoever serves the model, as buffers of each attention."""

import re

from torch import Tensor, nn

from fp8ir.models.checkpoints.names import Names
from fp8ir.models.checkpoints.scales import read_scale
from fp8ir.models.checkpoints.shards import Shards

_KEY = re.compile(r"(?P<attention>.+?)(\.[qkv]_proj)?\.(?P<kind>[qkv]|kv|prob)_scale")
_AS_OUTPUT = re.compile(r"(?P<attention>.+)\.(?P<kind>[kv])_proj\.output_scale")


def read_cache_scales(shards: Shards, keys: list[str], names: Names) -> tuple[dict[str, Tensor], list[str]]:
    """The scales by their keys in the model, and the keys that are something else."""
    found, rest = {}, []
    for key in keys:
        match = _KEY.fullmatch(key) or _AS_OUTPUT.fullmatch(key)
        if match and names.place(key) is None and (attention := _attention(match["attention"], names)):
            for kind in ("k", "v") if match["kind"] == "kv" else (match["kind"],):
                scale = read_scale(shards, key, may_be_zero=True)
                found[f"{attention}.{kind}_scale"] = scale.reshape(1) if scale.numel() == 1 else scale
        else:
            rest.append(key)
    return found, rest


def cache_strategy(model: nn.Module) -> str | None:
    """How compressed-tensors calls the model's cache scales, if it has any."""
    sizes = [buffer.numel() for key, buffer in model.named_buffers() if key.endswith((".k_scale", ".v_scale"))]
    return None if not sizes else "tensor" if max(sizes) == 1 else "attn_head"


def _attention(stored: str, names: Names) -> str | None:
    """vLLM's own exports name the `attn` inside an attention module."""
    return names.module(stored) or names.module(stored.removesuffix(".attn"))

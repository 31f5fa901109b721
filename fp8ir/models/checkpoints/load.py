"""`load_model`.

transformers builds the model, with a blank that takes no memory for each FP8 weight. Then the codes go in.
"""

import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8ir.ir import Fp8irError
from fp8ir.models.checkpoints.architecture import Architecture
from fp8ir.models.checkpoints.cache_scales import read_cache_scales
from fp8ir.models.checkpoints.folder import CONFIG
from fp8ir.models.checkpoints.formats import read_rules
from fp8ir.models.checkpoints.names import Names
from fp8ir.models.checkpoints.settings import Settings, fault
from fp8ir.models.checkpoints.shards import Shards
from fp8ir.models.checkpoints.source import Source
from fp8ir.models.checkpoints.weights import Weight, Weights
from fp8ir.models.experts import Fp8Experts, Fp8GroupedLinear
from fp8ir.models.kinds import is_experts, weight_names
from fp8ir.models.linear import Fp8Linear
from fp8ir.models.pretrained import adapt_pretrained

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def load(
    name: str | os.PathLike[str],
    device: torch.device | str | int,
    dtype: torch.dtype | None,
    fast_accum: bool | None,
    revision: str | None,
) -> Any:
    device = _usable(device)
    if dtype is not None and dtype not in _DTYPES:
        raise Fp8irError(f"load_model: dtype is {dtype!r}. Pass one of {', '.join(map(str, _DTYPES))}.")
    source = Source(name, revision)
    config = Settings.read(source.folder / CONFIG)
    rules, architecture = read_rules(config), Architecture(config, source.name)
    shards, names = Shards(source), Names(architecture.skeleton)
    if rules.extra_file:
        shards.override(rules.extra_file)
    weights = Weights(shards, rules, architecture.skeleton, names)
    cache_scales, plain_keys = read_cache_scales(shards, weights.other_keys, names)
    weights.check_rest(plain_keys)
    if not weights.places:
        raise fault(source.name, "none of its model's weights is FP8. Load it with transformers, and convert it.")

    tensors = {key: shards.read(key) for key in plain_keys}
    dtype = dtype or _stored_dtype(architecture.dtype, tensors)
    tensors |= {place: torch.zeros((), dtype=dtype).expand(names.shapes[place]) for place in weights.places}
    model = architecture.build(tensors, dtype)
    del tensors
    fp8 = {place: _accumulating(weight, fast_accum) for place, weight in weights.read(device)}
    _adopt(model, fp8, source.name)
    for key, scale in cache_scales.items():
        attention, _, kind = key.rpartition(".")
        model.get_submodule(attention).register_buffer(kind, scale)
    adapt_pretrained(model)
    return model.to(device)


def _usable(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise Fp8irError(f"load_model: device is {device!r}, which PyTorch refuses ({cause}). Pass another.") from None


def _stored_dtype(stated: torch.dtype | None, tensors: dict[str, Tensor]) -> torch.dtype:
    if stated in _DTYPES:
        return stated
    floats = [tensor for tensor in tensors.values() if tensor.dtype in _DTYPES]
    return max(floats, key=Tensor.numel).dtype if floats else torch.bfloat16


def _accumulating(weight: Weight, fast_accum: bool | None) -> Weight:
    if fast_accum is None or weight.scheme.input_block is None:
        return weight
    return weight._replace(scheme=replace(weight.scheme, fast_accum=fast_accum))


def _adopt(model: nn.Module, weights: dict[str, Weight], name: str) -> None:
    """Put the weights where their blanks are. Layers that the model ties share their codes, if these are equal."""
    weights = {place: weight._replace(codes=nn.Parameter(weight.codes, False)) for place, weight in weights.items()}
    tied = {id(model.get_parameter(place)): weight for place, weight in weights.items()}
    layers: dict[nn.Module, dict[str, Weight]] = {}
    for place, blank in model.named_parameters(remove_duplicate=False):
        if shared := tied.get(id(blank)):
            path, _, part = place.rpartition(".")
            layer, own = model.get_submodule(path), weights.get(place, shared)
            if part not in weight_names(layer):
                raise fault(name, f"{place} is missing, and cannot be tied to an FP8 weight. Store it in 16 bits.")
            layers.setdefault(layer, {})[part] = own._replace(codes=shared.codes) if _same(own, shared) else own
    for path, layer in list(model.named_modules()):
        if layer not in layers:
            continue
        for part in set(weight_names(layer)) - layers[layer].keys():
            raise fault(name, f"{path}.{part} is not FP8, as its experts' other weights are. Quantize all or none.")
        if is_experts(layer):
            Fp8Experts.adopt(layer, *(Fp8GroupedLinear(*layers[layer][part]) for part in weight_names(layer)))
        else:
            Fp8Linear.adopt(layer, *layers[layer]["weight"])


def _same(one: Weight, other: Weight) -> bool:
    if one is other or one.codes.is_meta:
        return one is other
    return one.codes.dtype == other.codes.dtype and torch.equal(
        *(each.codes.view(torch.uint8) for each in (one, other))
    )

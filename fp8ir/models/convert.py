"""`quantize_model`."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from fp8ir.frontend.tensors import PLAIN_TENSORS
from fp8ir.ir import Fp8irError
from fp8ir.models import parallel
from fp8ir.models.experts import Fp8Experts, Fp8GroupedLinear
from fp8ir.models.kinds import has_k_first, is_experts, weight_names
from fp8ir.models.linear import Fp8Linear
from fp8ir.models.pretrained import adapt_pretrained
from fp8ir.models.scheme import RECIPES, Recipe, Scheme
from fp8ir.models.selection import Filter, select
from fp8ir.models.stored import StoredWeight
from fp8ir.models.training import TRAINING_LAYERS, adopt_for_training
from fp8ir.models.undo import interrupt_held, undone_on_failure
from fp8ir.models.weights import weight_codes, weight_scales

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    recipe: str = "rowwise",
    *,
    fast_accum: bool = False,
    weight_only: bool = False,
    training: bool = False,
    filter: Filter | None = None,
    head: bool = False,
    progress: bool = True,
) -> Model:
    """Convert the model's linear layers and experts to FP8, in place, and return it.

    `filter(name, module)` says which of them to convert. The output head is among them only with `head=True`.
    `training=True` keeps the weights as they are, and quantizes them at each call.
    """
    if not isinstance(model, nn.Module):
        _refuse(f"the model is a {type(model).__name__}. Pass an nn.Module.")
    if not isinstance(recipe, str) or recipe not in RECIPES:
        _refuse(f"recipe is {recipe!r}. Choose from {', '.join(RECIPES)}.")
    if weight_only and (training or fast_accum):
        _refuse("weight_only multiplies in 16 bits, so training and fast_accum do not apply. Leave one out.")
    if filter is not None and not callable(filter):
        _refuse(f"filter is a {type(filter).__name__}. Pass a function of a layer's name and the layer.")
    if any(hasattr(module, "_get_fsdp_state") for module in model.modules()):
        _refuse("FSDP already manages this model's parameters. Convert it first, and then call fully_shard.")
    if any(hasattr(module, "quantization_scheme") for module in model.modules()):
        _refuse("compressed-tensors has quantized this model already. Open its checkpoint with fp8ir.load_model.")
    chosen, layers = replace(RECIPES[recipe], fast_accum=fast_accum), select(model, filter, head, training)
    for name, layer in layers.items():
        _check_weights(name, layer, training)
    if training:
        for layer in layers.values():
            adopt_for_training(layer, chosen)
    elif layers:
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not (progress and console.is_terminal)) as bar:
            _store_in_fp8(model, layers, chosen, weight_only, bar)
    if progress:
        share = converted_share(model)
        print(f"fp8ir: converted {len(layers)} layers; {share:.1%} of the parameters use FP8", file=sys.stderr)
    return model


def converted_share(model: nn.Module) -> float:
    """The share of the model's parameters that are multiplied in FP8 or stored in it. Tied ones count once."""
    converted = set()
    for module in model.modules():
        if isinstance(module, StoredWeight):
            converted.add(id(module._parameters["weight"]))
        elif isinstance(module, TRAINING_LAYERS):
            converted |= {id(module._parameters[name]) for name in weight_names(module)}
    sizes = {id(each): each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each)}
    return sum(sizes[key] for key in converted) / max(sum(sizes.values()), 1)


def _refuse(message: str) -> NoReturn:
    raise Fp8irError(f"quantize_model: {message}")


def _check_weights(name: str, layer: nn.Module, training: bool) -> None:
    for part in weight_names(layer):
        weight, place = getattr(layer, part), _path(name, part)
        if parallel.is_sharded(weight):
            if is_experts(layer):
                _refuse(f"{place} is a DTensor, which FP8 experts cannot be. Filter this layer out.")
        elif type(weight) not in PLAIN_TENSORS:
            _refuse(f"{place} is a {type(weight).__name__}. Start from an unquantized model, or filter this layer out.")
        elif not training and _is_offloaded(layer, weight):
            _refuse(f"{place} is offloaded. Load the model into memory, or filter this layer out.")


def _is_offloaded(layer: nn.Module, weight: Tensor) -> bool:
    """By accelerate, or by compressed-tensors, which puts a cache in place of a layer's parameters."""
    table: object = layer._parameters
    return (weight.is_meta and hasattr(layer, "_hf_hook")) or not isinstance(table, dict)


def _path(name: str, part: str) -> str:
    return f"{name}.{part}".lstrip(".")


@dataclass
class _Stored:
    """One weight's FP8 form, for every layer that holds it. It does not keep the original alive."""

    scheme: Scheme
    scale: Tensor
    size: int
    codes: nn.Parameter | None = None


def _store_in_fp8(
    model: nn.Module, layers: dict[str, nn.Module], recipe: Recipe, weight_only: bool, bar: Progress
) -> None:
    """Whatever can fail does so before the first weight is dropped.

    Every weight is read and checked first. Then the largest layer goes first, so no later one needs more memory,
    unless the originals live on elsewhere, from where they can be put back.
    """
    known: dict[tuple[int, bool], _Stored] = {}
    plans: dict[nn.Module, list[_Stored]] = {}
    for name, layer in bar.track(layers.items(), description="Finding scales"):
        for part in weight_names(layer):
            key = id(getattr(layer, part)), has_k_first(layer)
            if key not in known:
                known[key] = _measured(name, layer, part, _scheme(layer, part, recipe, weight_only))
            plans.setdefault(layer, []).append(known[key])
    order = sorted(plans, key=lambda layer: -sum(stored.size for stored in plans[layer]))
    with interrupt_held():
        try:
            with undone_on_failure() as remember:
                for layer in bar.track(order, description="Converting"):
                    remember(layer)
                    _convert(layer, plans[layer])
        finally:
            adapt_pretrained(model)


def _scheme(layer: nn.Module, part: str, recipe: Recipe, weight_only: bool) -> Scheme:
    rows, columns = recipe.weight_block
    if part == "gate_up_proj" and rows and getattr(layer, "is_concatenated", True):
        # Checkpoints hold gate and up apart, so no block may span the two.
        rows = math.gcd(rows, _matrices(layer, part).shape[1] // 2)
    return Scheme((rows, columns), None if weight_only else recipe.input_block, fast_accum=recipe.fast_accum)


def _matrices(layer: nn.Module, part: str) -> Tensor:
    """As [N, K] or [E, N, K]."""
    weight: Tensor = getattr(layer, part).detach()
    return weight.mT if has_k_first(layer) else weight


def _measured(name: str, layer: nn.Module, part: str, scheme: Scheme) -> _Stored:
    with torch.inference_mode(False):
        weight = parallel.whole(_matrices(layer, part))
        scale = weight_scales(weight, scheme.weight_block)
    if not scale.is_meta and not scale.isfinite().all():
        _refuse(f"{_path(name, part)} holds NaN or infinity. Repair it, or filter this layer out.")
    return _Stored(scheme, scale, weight.numel())


def _convert(layer: nn.Module, plan: list[_Stored]) -> None:
    parts: list[Any] = []
    for name, stored in zip(weight_names(layer), plan, strict=True):
        if stored.codes is None:
            with torch.inference_mode(False):
                weight = _matrices(layer, name)
                codes = weight_codes(parallel.whole(weight), stored.scale, stored.scheme.weight_block)
                stored.codes = nn.Parameter(parallel.placed_like(codes, weight), requires_grad=False)
        parts.append((stored.codes, stored.scale, stored.scheme))
    if is_experts(layer):
        Fp8Experts.adopt(layer, *(Fp8GroupedLinear(*part) for part in parts))
    else:
        Fp8Linear.adopt(layer, *parts[0])

"""`save_model`."""

import copy
import json
import warnings
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from fp8ir.frontend.tensors import PLAIN_TENSORS
from fp8ir.ir import Fp8irError
from fp8ir.models.checkpoints import compressed
from fp8ir.models.checkpoints.cache_scales import cache_strategy
from fp8ir.models.checkpoints.folder import CONFIG, CONV1D_WEIGHTS, GENERATION_CONFIG, replacing
from fp8ir.models.checkpoints.layout import StoredLayer, left_alone
from fp8ir.models.checkpoints.names import Names
from fp8ir.models.checkpoints.shards import write_shards, write_tensors
from fp8ir.models.convert import quantize_model
from fp8ir.models.experts import Fp8Experts
from fp8ir.models.scheme import RECIPES
from fp8ir.models.stored import StoredWeight
from fp8ir.models.training import TRAINING_LAYERS


def save(given: nn.Module, folder: Path, shard_bytes: int) -> None:
    if type(shard_bytes) is not int or shard_bytes <= 0:
        _refuse(f"max_shard_bytes is {shard_bytes!r}. Pass a positive integer.")
    model = _for_inference(_checked(getattr(given, "_orig_mod", given)))
    names = Names(model)
    modules = model.named_modules(remove_duplicate=False)
    layers = [StoredLayer(model, path, names) for path, module in modules if isinstance(module, StoredWeight)]
    if not layers:
        _refuse("the model has no FP8 layer. Convert it with fp8ir.quantize_model first.")
    plain = _plain_tensors(model, layers)
    dtype = max((each for each in plain.values() if each.is_floating_point()), key=Tensor.numel).dtype
    entries = [*(layer.entry for layer in layers), *left_alone(model, names)]
    config = _config(model, dtype, compressed.describe(entries, cache_strategy(model)))
    stored = (layer.dequantized(dtype) if layer.entry.conv1d else layer.tensors() for layer in layers)
    conv1d = {key: tensor for layer in layers if layer.entry.conv1d for key, tensor in layer.tensors()}
    try:
        with replacing(folder) as new:
            write_shards(chain(names.plain_to_disk(plain).items(), *stored), new, shard_bytes, bool(conv1d))
            if conv1d:
                write_tensors(conv1d, new / CONV1D_WEIGHTS)
            if model.can_generate():
                (new / GENERATION_CONFIG).write_text(model.generation_config.to_json_string(), "utf-8")
            (new / CONFIG).write_text(config, "utf-8")
    except (OSError, SafetensorError) as error:
        way_out = "Whatever it held is unchanged. Make room, or choose another folder."
        raise Fp8irError(f"save_model: cannot write to {folder} ({error}). {way_out}") from error
    if not names.transformers_stacks_experts and any(isinstance(module, Fp8Experts) for module in model.modules()):
        unread = f"transformers cannot read the FP8 experts of {_class_name(model)}"
        warnings.warn(f"save_model: {unread}. Open this checkpoint with fp8ir.load_model.", stacklevel=3)


def _refuse(message: str) -> NoReturn:
    raise Fp8irError(f"save_model: {message}")


def _checked(model: Any) -> Any:
    if not isinstance(model, transformers.PreTrainedModel):
        _refuse(f"the model is a {type(model).__name__}, not one of transformers. Save its state_dict() instead.")
    for key, tensor in chain(model.named_parameters(), model.named_buffers()):
        if type(tensor) not in PLAIN_TENSORS:
            _refuse(f"{key} is a {type(tensor).__name__}. Save a model that is whole and holds plain tensors.")
        if tensor.is_meta:
            _refuse(f"{key} has no data. Load the whole model into memory first.")
    for path, module in model.named_modules():
        if "_orig_mod" in module._modules:
            _refuse(f"{path} is wrapped by torch.compile, which renames its weights. Use its .compile() instead.")
    return model


def _for_inference(model: Any) -> Any:
    """Layers in training are quantized in a copy, which shares every other tensor."""
    recipes = {layer.recipe for layer in model.modules() if isinstance(layer, TRAINING_LAYERS)}
    if recipes:
        model = copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})
    for recipe in recipes:
        name = next(name for name, known in RECIPES.items() if known == replace(recipe, fast_accum=False))

        def trained(_name: str, layer: nn.Module, recipe: object = recipe) -> bool:
            return isinstance(layer, TRAINING_LAYERS) and layer.recipe == recipe

        quantize_model(model, name, fast_accum=recipe.fast_accum, filter=trained, head=True, progress=False)
    return model


def _plain_tensors(model: Any, layers: list[StoredLayer]) -> dict[str, Tensor]:
    """Everything but the FP8 weights and their scales, and without the ties that transformers makes again."""
    tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
    for layer in layers:
        for part in StoredWeight.fixed_formats:
            tensors.pop(f"{layer.path}.{part}", None)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {key for key, source in ties.items() if key != source and tensors.get(key) is tensors.get(source)}
    return {key: tensor.detach() for key, tensor in tensors.items() if key not in tied}


def _config(model: Any, dtype: torch.dtype, quantization: dict[str, Any]) -> str:
    settings = json.loads(model.config.to_json_string())
    settings |= {"architectures": [_class_name(model)], "dtype": str(dtype).removeprefix("torch.")}
    return json.dumps({**settings, "quantization_config": quantization}, indent=2) + "\n"


def _class_name(model: Any) -> str:
    """That of the transformers class which builds the model again."""
    for kind in type(model).__mro__:
        if kind.__module__.startswith("transformers.models.") and not kind.__name__.endswith("PreTrainedModel"):
            return kind.__name__
    _refuse(f"transformers has no {type(model).__name__}, so no loader could build it. Save its state_dict() instead.")

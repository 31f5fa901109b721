"""Which of a model's layers to convert."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

from torch import nn

from fp8ir.models.kinds import is_pretrained, weight_names

Filter: TypeAlias = Callable[[str, nn.Module], bool]

_HEADS = ("lm_head", "embed_out")
_TOP_LEVEL_HEADS = ("head", "output", "classifier", "score", "qa_outputs")
_ROUTERS = ("gate", "router", "shared_expert_gate")


def select(model: nn.Module, wanted: Filter | None, head: bool, training: bool) -> dict[str, nn.Module]:
    """By name. A weight that several modules share is converted in all of them or in none."""
    spared = _routers(model) | _first_layers(model) | (set() if head else _heads(model))
    spared |= _never_called(model) if training else _rewritten(model)
    modules = list(model.named_modules(remove_duplicate=False))
    spared |= {module for name, module in modules if weight_names(module) and wanted and not wanted(name, module)}
    chosen = {module for _, module in modules if weight_names(module) and module not in spared}
    holders = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(parameter)].append((module, name))
    while tied := {
        module
        for group in holders.values()
        if not all(module in chosen and name in weight_names(module) for module, name in group)
        for module, name in group
        if module in chosen and name in weight_names(module)
    }:
        chosen -= tied
    return {name: module for name, module in model.named_modules() if module in chosen}


def _heads(model: nn.Module) -> set[nn.Module]:
    """What transformers calls the output embeddings, and layers with a head's usual names."""
    heads = set()
    for path, module in model.named_modules():
        if path.rpartition(".")[2] in _HEADS or path.removeprefix("_orig_mod.") in _TOP_LEVEL_HEADS:
            heads.add(module)
        if callable(find := getattr(type(module), "get_output_embeddings", None)) and (found := find(module)):
            heads.add(found)
    return {layer for head in heads if isinstance(head, nn.Module) for layer in head.modules()}


def _first_layers(model: nn.Module) -> set[nn.Module]:
    """transformers takes the first float parameter's dtype for `model.dtype`, to which inputs are cast."""
    firsts = set()
    for module in filter(is_pretrained, model.modules()):
        if first := next((name for name, each in module.named_parameters() if each.is_floating_point()), None):
            firsts.add(module.get_submodule(first.rpartition(".")[0]))
    return firsts


def _never_called(model: nn.Module) -> set[nn.Module]:
    """Their owner multiplies by their weight itself, which in training is not quantized."""
    return {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}


def _rewritten(model: nn.Module) -> set[nn.Module]:
    """RWKV rescales these weights in place whenever it goes between training and evaluation."""
    blocks = (module for module in model.modules() if type(module).__name__ == "RwkvBlock")
    return {block.get_submodule(name) for block in blocks for name in ("attention.output", "feed_forward.value")}


def _routers(model: nn.Module) -> set[nn.Module]:
    """They are tiny, and a rounding in one sends a token to another expert."""
    blocks = [dict(module.named_children()) for module in model.modules()]
    routers = [block[name] for block in blocks if "experts" in block for name in _ROUTERS if name in block]
    return {layer for router in routers for layer in router.modules()}

"""transformers' `save_pretrained` would write FP8 codes with no word of their scales, and later read them as values."""

from typing import NoReturn

from torch import nn

from fp8ir.ir import Fp8irError
from fp8ir.models.stored import StoredWeight


def guard_save_pretrained(model: nn.Module) -> None:
    """In every transformers model here that holds an FP8 weight."""
    for module in model.modules():
        home = getattr(getattr(type(module), "save_pretrained", None), "__module__", "")
        if home.startswith("transformers.") and any(isinstance(layer, StoredWeight) for layer in module.modules()):
            vars(module)["save_pretrained"] = refuse_save_pretrained


def refuse_save_pretrained(*_arguments: object, **_options: object) -> NoReturn:
    cause = "it would write this model's FP8 weights in a form that loads as a wrong model"
    raise Fp8irError(f"save_pretrained: {cause}. Use fp8ir.save_model(model, folder).")

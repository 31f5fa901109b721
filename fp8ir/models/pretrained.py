"""The two methods of a transformers model that must change once it holds FP8 weights."""

from typing import Any, NoReturn

from torch import nn

from fp8ir import dynamo
from fp8ir.ir import Fp8irError
from fp8ir.models.extras import require
from fp8ir.models.kinds import is_pretrained
from fp8ir.models.stored import StoredWeight


def adapt_pretrained(model: nn.Module) -> None:
    """Every transformers model here that holds an FP8 weight."""
    for module in model.modules():
        if is_pretrained(module) and any(isinstance(layer, StoredWeight) for layer in module.modules()):
            vars(module).update(save_pretrained=refuse_save_pretrained, _default_compile_config=compile_config)


def refuse_save_pretrained(*_arguments: object, **_options: object) -> NoReturn:
    """It would write codes with no word of their scales, and later read them as values."""
    cause = "it would write this model's FP8 weights in a form that loads as a wrong model"
    raise Fp8irError(f"save_pretrained: {cause}. Use fp8ir.save_model(model, folder).")


def compile_config() -> Any:
    """With a static cache on a GPU, `generate` compiles the model by itself: with this, unless it is given another."""
    return require("transformers").CompileConfig(backend=dynamo.backend)

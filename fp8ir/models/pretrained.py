"""The two methods of a transformers model that must change once it holds FP8 weights."""

import sys
from functools import cache, wraps
from typing import Any, NoReturn

from torch import nn

from fp8ir import dynamo
from fp8ir.ir import Fp8irError
from fp8ir.models.extras import require
from fp8ir.models.kinds import is_pretrained
from fp8ir.models.stored import StoredWeight


def adapt_pretrained(model: nn.Module) -> None:
    """Every transformers model here that holds an FP8 weight. These attributes are pickled with it."""
    for module in model.modules():
        if is_pretrained(module) and _holds_codes(module):
            vars(module).update(save_pretrained=refuse_save_pretrained, _default_compile_config=compile_config)
    if modeling := sys.modules.get("transformers.modeling_utils"):
        _guard_saving(modeling.PreTrainedModel)


def _holds_codes(model: nn.Module) -> bool:
    return any(isinstance(layer, StoredWeight) for layer in model.modules())


@cache
def _guard_saving(base: Any) -> None:
    """For a model of which only a part was passed to us, as a module does not know what holds it."""
    save = base.save_pretrained

    @wraps(save)
    def guarded(model: nn.Module, *arguments: Any, **options: Any) -> Any:
        return refuse_save_pretrained() if _holds_codes(model) else save(model, *arguments, **options)

    base.save_pretrained = guarded


def refuse_save_pretrained(*_arguments: object, **_options: object) -> NoReturn:
    """It would write codes with no word of their scales, and later read them as values."""
    cause = "it would write this model's FP8 weights in a form that loads as a wrong model"
    raise Fp8irError(f"save_pretrained: {cause}. Use fp8ir.save_model(model, folder).")


def compile_config() -> Any:
    """With a static cache on a GPU, `generate` compiles the model by itself: with this, unless it is given another."""
    return require("transformers").CompileConfig(backend=dynamo.backend)

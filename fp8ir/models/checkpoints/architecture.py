"""The transformers model that a checkpoint describes, built from the library's own classes alone."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from fp8ir.models.checkpoints.folder import GENERATION_CONFIG
from fp8ir.models.checkpoints.settings import Settings, fault

# An attention or experts implementation may name a kernel on the hub, which transformers would fetch and run.
_NAMES_CODE = ("auto_map", "attn_implementation", "experts_implementation")
_DESCRIBES_STORAGE = ("quantization_config", "compression_config", "transformers_weights")
# Building takes time for each layer or expert, before any tensor can be compared with the count.
MOST_MODULES = 10_000


class Architecture:
    def __init__(self, settings: Settings, name: str) -> None:
        self._name = name
        self._class = _model_class(settings)
        _check_counts(settings)
        config_class = transformers.CONFIG_MAPPING[settings.get("model_type", str)]
        try:
            self._config = config_class.from_dict(_without_code_or_storage(settings.values))
            with torch.device("meta"):
                self.skeleton = self._class(copy.deepcopy(self._config))
        except Exception as error:  # Each architecture checks its settings in its own way.
            raise fault(settings.file, f"transformers cannot build this model ({error}). Mend the file.") from error
        self._generation = _generation_config(settings.file.with_name(GENERATION_CONFIG))

    @property
    def dtype(self) -> torch.dtype | None:
        stated: torch.dtype | None = self._config.dtype
        return stated

    def build(self, tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
        """The model with these tensors, which transformers renames, casts and ties."""
        try:
            model, report = self._class.from_pretrained(
                None,
                config=self._config,
                state_dict=tensors,
                dtype=dtype,
                generation_config=self._generation,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except RuntimeError as error:
            raise fault(self._name, f"transformers cannot place its tensors ({error})") from error
        for key, stored, wanted in sorted(report["mismatched_keys"]):
            raise fault(self._name, f"{key} is {list(stored)}, but config.json needs {list(wanted)}. Mend either.")
        for key in sorted(report["missing_keys"]):
            raise fault(self._name, f"{key} is missing. Download the checkpoint again.")
        model.name_or_path = model.config.name_or_path = self._name
        return model


def _model_class(settings: Settings) -> Any:
    own_code = f"transformers {transformers.__version__} has, as it never runs a checkpoint's code"
    if settings.get("model_type", str) not in transformers.CONFIG_MAPPING:
        raise settings.refuse("model_type", f"only the types that {own_code}")
    found = getattr(transformers, next(iter(settings.names("architectures")), ""), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise settings.refuse("architectures", f"only the model classes that {own_code}")
    return found


def _check_counts(settings: Settings) -> None:
    for key, value in settings.values.items():
        if key.endswith("_config") and isinstance(value, dict):
            _check_counts(settings.child(key))
        elif (
            key.endswith(("layers", "n_layer", "depth", "experts")) and isinstance(value, int) and value > MOST_MODULES
        ):
            raise settings.refuse(key, f"at most {MOST_MODULES:,}")


def _without_code_or_storage(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _without_code_or_storage(inner)
        for key, inner in value.items()
        if key not in _DESCRIBES_STORAGE and not any(part in key for part in _NAMES_CODE)
    }


def _generation_config(file: Path) -> Any:
    if not file.exists():
        return None
    values = Settings.read(file).values
    try:
        return transformers.GenerationConfig.from_dict(values)
    except (TypeError, ValueError) as error:
        raise fault(file, f"transformers refuses it ({error}). Mend the file.") from error

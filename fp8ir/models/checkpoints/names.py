"""A tensor's key on disk and its place in the model, which transformers 5 names and groups differently.

On disk each expert has matrices of its own. In the model they are one 3-D parameter, with gate and up joined.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from fp8ir.models.experts import Fp8GroupedLinear
from fp8ir.models.kinds import is_pretrained

EXPERT_NUMBER = re.compile(r"(?<=\.)\d+(?=\.[^.]+(\.weight)?$)")


class Names:
    def __init__(self, model: Any) -> None:
        self._model, self._models = model, list(filter(is_pretrained, model.modules()))
        state = model.state_dict()
        self.shapes = {key: tensor.shape for key, tensor in state.items()}
        self.floats = {key for key, tensor in state.items() if tensor.is_floating_point()}
        grouped = [path for path, module in model.named_modules() if isinstance(module, Fp8GroupedLinear)]
        self.shapes |= {path: self.shapes.pop(f"{path}.weight") for path in grouped}
        self._inside_modules = {f"{path}.": module for path, module in model.named_modules()}
        self._known: dict[str, tuple[str | None, str | None]] = {}
        transforms = [*get_model_conversion_mapping(model), *_usual_experts()]
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if _moves_whole_rows(each)]

        # What transformers saves for a model of its own making, so that the names do not depend on a model's past.
        saved = get_model_conversion_mapping(model, add_legacy=False)
        saved = [each for each in saved if not isinstance(each, loading.PrefixChange)]
        renamings = [each for each in saved if isinstance(each, loading.WeightRenaming)]
        stackings = [each for each in saved if _stacks_experts(each)]
        self.transformers_stacks_experts = bool(stackings)
        self._plain_saver = self._saver(saved)
        self._renamer = self._saver(renamings)
        self._splitter = self._saver([*renamings, *(stackings or _usual_experts())])

    def place(self, key: str) -> str | None:
        """The model's key for a stored one, or the first of those that it is split into."""
        return self._renamed(key)[0]

    def places(self, key: str) -> list[str]:
        place, pattern = self._renamed(key)
        assert place is not None
        targets = self._converter(pattern).target_patterns if pattern else [place]
        return [place.replace(targets[0], target) for target in targets]

    def is_direct(self, key: str) -> bool:
        """Whether the stored tensor is the model's as it stands."""
        return self._renamed(key)[1] is None

    def absent_partners(self, keys: Sequence[str]) -> list[str]:
        """The patterns of the stored tensors that should be joined with these, of one place, and are not among them."""
        patterns = {self._renamed(key)[1] for key in keys} - {None}
        wanted = self._converter(next(iter(patterns))).source_patterns if patterns else []
        return [pattern for pattern in wanted if pattern not in patterns]

    def is_spare(self, key: str) -> bool:
        """Whether it is of a part that the model is known to do without, such as a predictor of further tokens."""
        config = self._model.config.get_text_config()
        first, count = getattr(config, "num_hidden_layers", 0), getattr(config, "num_nextn_predict_layers", 0)
        layer = re.search(r"\blayers\.(\d{1,9})\.", key)
        lists = (getattr(module, "_keys_to_ignore_on_load_unexpected", None) for module in self._models)
        listed = any(re.search(pattern, key) for patterns in lists for pattern in patterns or ())
        return listed or "mtp" in key or bool(layer and isinstance(count, int) and 0 <= int(layer[1]) - first < count)

    def module(self, stored: str) -> str | None:
        """The model's name for a module on disk."""
        prefix, known = self._model.base_model_prefix, self._inside_modules
        inside, _ = loading.rename_source_key(f"{stored}.", self._renamings, [], prefix, known)
        return inside[:-1] if inside in known else None

    def to_model(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Join or split the stored tensors of one place."""
        place, pattern = self._renamed(next(iter(tensors)))
        converter = copy.deepcopy(self._converter(pattern))
        for key in sorted(tensors, key=loading.dot_natural_key):
            converter.add_tensor(place, key, self._renamed(key)[1], tensors[key])
        return dict(converter.convert(place, model=self._model, config=self._model.config))

    def plain_to_disk(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(loading.revert_weight_conversion(self._plain_saver, tensors))

    def rows_on_disk(self, key: str, leading: torch.Size, split: bool = True) -> dict[str, Tensor]:
        """The stored tensors of one FP8 weight, each as the numbers of its rows, which count through the experts."""
        rows = torch.arange(leading.numel()).view(*leading, 1)
        for saver in (self._splitter, self._renamer) if split else (self._renamer,):
            stored = loading.revert_weight_conversion(saver, {key: rows})
            if all(self.place(name) == key for name in stored):  # Not every model's renamings can be undone.
                return {
                    name: each[..., 0] if each.shape == rows.shape else each.flatten() for name, each in stored.items()
                }
        return {key: rows[..., 0]}

    def _renamed(self, key: str) -> tuple[str | None, str | None]:
        """The place, and the pattern of the converter that leads there. A stack of experts may end in ".weight"."""
        if key not in self._known:
            tries = [(key, self._renamings, self._converters), (key, [], [])]
            tries.append((key.removesuffix(".weight"), self._renamings, []))
            found = (loading.rename_source_key(*each, self._model.base_model_prefix, self.shapes) for each in tries)
            self._known[key] = next((each for each in found if each[0] in self.shapes), (None, None))
        return self._known[key]

    def _converter(self, pattern: str | None) -> Any:
        return next(each for each in self._converters if pattern in each.source_patterns)

    def _saver(self, transforms: list[Any]) -> Any:
        saver = copy.copy(self._model)
        saver._weight_conversions = transforms
        return saver


def _usual_experts() -> list[Any]:
    """How quantizers store the experts of models whose 16-bit checkpoints hold them stacked."""
    stack, join = loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)
    gate_and_up = [".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"]
    return [
        loading.WeightConverter(gate_and_up, ".experts.gate_up_proj", [stack, join]),
        loading.WeightConverter(".experts.*.down_proj.weight", ".experts.down_proj", [stack]),
    ]


def _steps(transform: Any) -> list[tuple[type, int | None]]:
    return [(type(step), getattr(step, "dim", None)) for step in getattr(transform, "operations", [])]


def _stacks_experts(transform: Any) -> bool:
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    return _steps(transform) in ([stack], [stack, join])


def _moves_whole_rows(transform: Any) -> bool:
    return _stacks_experts(transform) or _steps(transform) in ([(loading.Chunk, 0)], [(loading.Concatenate, 0)])

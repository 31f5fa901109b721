"""A checkpoint's FP8 weights: where each belongs in the model, and its codes and scales in that form."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8ir.models.checkpoints import scales
from fp8ir.models.checkpoints.names import EXPERT_NUMBER, Names
from fp8ir.models.checkpoints.rules import Rules, Storage
from fp8ir.models.checkpoints.shards import Shards
from fp8ir.models.kinds import has_k_first, weight_names
from fp8ir.models.scheme import Scheme

_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_IN_THE_CONFIG = ("input_scale_ub",)
_CODES = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}
"""Each format's first code that is not finite."""
_NO_PLACE = "has no place in the model that config.json describes. Mend either."


class Weight(NamedTuple):
    """[N, K] or [E, N, K]."""

    codes: Tensor
    scale: Tensor
    scheme: Scheme
    input_scale: Tensor | None


class Weights:
    def __init__(self, shards: Shards, rules: Rules, skeleton: Any, names: Names) -> None:
        self._shards, self._rules, self._skeleton, self._names = shards, rules, skeleton, names
        fp8 = {key for key in shards if shards.is_fp8(key) and not key.endswith(_ZERO_POINTS)}
        kinds = (*scales.WEIGHT_SCALES, *scales.INPUT_SCALES, *_ZERO_POINTS, *_IN_THE_CONFIG)
        taken = fp8.union(*(scales.companions(key, kinds) for key in fp8))
        self.other_keys = [key for key in shards if key not in taken]
        """What is left when the FP8 weights and their scales are taken."""
        self._sources: dict[str, list[str]] = {}
        for key in sorted(fp8):
            if place := names.place(key):
                self._sources.setdefault(place, []).append(key)
            elif not names.is_spare(key):
                raise shards.fault(key, _NO_PLACE)
        self.places = [place for keys in self._sources.values() for place in names.places(keys[0])]
        for place, keys in self._sources.items():
            self._check_place(place, keys)

    def check_rest(self, keys: list[str]) -> None:
        """None of these, which go to transformers, may change what an FP8 weight means, or be scaled themselves."""
        layers = {key.removesuffix(".weight") for sources in self._sources.values() for key in sources}
        for key in keys:
            layer, _, kind = key.rpartition(".")
            place = self._names.place(key)
            if place is None and layer in layers:
                raise self._shards.fault(key, "is part of a quantization that fp8ir lacks. Use a plain FP8 checkpoint.")
            if place is None and self._names.place(_LAYER_NUMBER.sub("0", key, 1)) and not self._names.is_spare(key):
                raise self._shards.fault(key, _NO_PLACE)
            if place in self._sources:
                raise self._shards.fault(key, f"is not FP8, as the rest of {place} is. Quantize all of it or none.")
            if place and self._names.is_direct(key):  # transformers would first fill a weight of the config's size.
                shape, wanted = self._shards.view(key).shape, self._names.shapes[place]
                if shape.numel() != wanted.numel():
                    raise self._misfit(key, shape, wanted)
            for scale in scales.companions(key, scales.WEIGHT_SCALES) if place and kind != "bias" else ():
                if scale in self._shards and self._names.place(scale) is None:
                    way_out = "Use a checkpoint that was saved compressed, in FP8."
                    raise self._shards.fault(key, f"is {self._shards.view(key).dtype}, yet has {scale}. {way_out}")
            if place in self._names.floats and not (found := self._shards.view(key)).is_floating_point():
                raise self._shards.fault(key, f"is {found.dtype}, but the model needs floats. Use an FP8 checkpoint.")

    def read(self, device: torch.device) -> Iterator[tuple[str, Weight]]:
        for place, keys in self._sources.items():
            stored = {key: self._stored(key, place) for key in keys}
            for target, weight in self._rearranged(stored):
                if weight.codes.shape != (wanted := self._shape(target)):
                    raise self._misfit(keys[0], weight.codes.shape, wanted)
                codes = weight.codes.to(device, memory_format=torch.contiguous_format, copy=True)
                static = None if weight.input_scale is None else weight.input_scale.to(device)
                yield target, Weight(codes, weight.scale.contiguous().to(device), weight.scheme, static)

    def _layer(self, place: str) -> nn.Module:
        layer: nn.Module = self._skeleton.get_submodule(place.rpartition(".")[0])
        return layer

    def _shape(self, place: str) -> tuple[int, ...]:
        *stack, first, second = self._names.shapes[place]
        return (*stack, second, first) if has_k_first(self._layer(place)) else (*stack, first, second)

    def _misfit(self, key: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> Exception:
        return self._shards.fault(key, f"gives {list(shape)}, but config.json needs {list(wanted)}. Mend either.")

    def _check_place(self, place: str, keys: list[str]) -> None:
        layer = self._layer(place)
        if place.rpartition(".")[2] not in weight_names(layer):
            way_out = "Use a checkpoint that leaves it in 16 bits."
            raise self._shards.fault(keys[0], f"is FP8, but fp8ir has no FP8 form of {type(layer).__name__}. {way_out}")
        for pattern in self._names.absent_partners(keys):
            raise self._shards.fault(keys[0], f"has no FP8 {pattern} to join. Download the checkpoint again.")
        shape = self._shape(place)
        if len(shape) == 2 or self._names.is_direct(keys[0]):
            return
        kinds = {EXPERT_NUMBER.sub("*", key) for key in keys}
        if len(kinds) > 1 and not getattr(layer, "is_concatenated", True):
            raise self._shards.fault(keys[0], "is apart from its other half, but this model interleaves gate and up.")
        numbers = range(min(shape[0], len(keys) + 1))
        wanted = {kind.replace("*", str(number)) for kind in kinds for number in numbers}
        for key in sorted(wanted.symmetric_difference(keys)):
            state = "is one too many" if key in keys else "is not FP8" if key in self._shards else "is missing"
            raise self._shards.fault(key, f"{state} among {shape[0]} FP8 experts. Download the checkpoint again.")
        matrix = (shape[1] // (2 if place.endswith("gate_up_proj") else 1), shape[2])
        for key in keys:
            if (found := self._shards.view(key).shape) != matrix:
                raise self._misfit(key, found, matrix)

    def _storage(self, key: str, place: str) -> Storage:
        storage = self._rules.storage([key.removesuffix(".weight"), place.rpartition(".")[0]])
        if storage is None:
            raise self._shards.fault(key, "is FP8, but the quantization config leaves it out. Mend the config.")
        for each in scales.companions(key, _ZERO_POINTS):
            if each in self._shards and self._shards.view(each).float().any():
                raise self._shards.fault(each, "is not zero, but FP8 has no zero point. Quantize the model again.")
        for each in () if storage.static else scales.companions(key, scales.INPUT_SCALES):
            if each in self._shards:
                raise self._shards.fault(each, "is stored, but the config's inputs are not static. Mend the config.")
        return storage

    def _stored(self, key: str, place: str) -> Weight:
        """As on disk, but with K last."""
        shards, storage, codes = self._shards, self._storage(key, place), self._shards.view(key)
        if codes.dtype not in _CODES or codes.dim() not in (2, 3) or not codes.numel():
            found = f"{codes.dtype} {list(codes.shape)}"
            raise shards.fault(key, f"is {found}, but fp8ir reads matrices of e4m3 or e5m2. Use another checkpoint.")
        if max(int(codes.view(torch.int8).max()), int(codes.view(torch.uint8).max()) - 0x80) >= _CODES[codes.dtype]:
            raise shards.fault(key, "holds NaN or infinity. Download the checkpoint again.")
        scale_key = scales.find_scale(shards, key, scales.WEIGHT_SCALES)
        scale = scales.read_scale(shards, scale_key, may_be_zero=True)
        k_first = has_k_first(self._layer(place))
        if len(self._names.shapes[place]) == 2:
            codes = codes.mT if k_first else codes  # A Conv1D's scales are those of [N, K], as vLLM takes them.
        elif not key.endswith(".weight") and k_first == (codes.shape == self._names.shapes[place]):
            codes, scale = codes.mT, scale.mT if scale.dim() == 3 else scale
        scale = scales.on_grid(shards, scale_key, scale, codes.shape, storage.scheme.weight_block)
        return Weight(codes, scale, storage.scheme, self._input_scale(key, codes) if storage.static else None)

    def _input_scale(self, key: str, codes: Tensor) -> Tensor:
        key = scales.find_scale(self._shards, key, scales.INPUT_SCALES)
        scale = scales.read_scale(self._shards, key, may_be_zero=False)
        if scale.numel() not in (1, codes.shape[:-2].numel()):
            way_out = "Quantize the model again."
            raise self._shards.fault(key, f"is {list(scale.shape)}, but an input has one static scale. {way_out}")
        return scale.flatten()

    def _rearranged(self, stored: dict[str, Weight]) -> Iterator[tuple[str, Weight]]:
        """Scales go wherever their rows go, so that joining or splitting weights changes no value."""
        (first_key, first), *_ = stored.items()
        if self._names.is_direct(first_key):
            if len(stored) > 1:
                raise self._shards.fault(first_key, f"is stored again as {list(stored)[1]}. Remove one.")
            yield self._names.places(first_key)[0], first
            return
        for key, weight in stored.items():
            if weight.scheme != first.scheme or weight.codes.dtype != first.codes.dtype:
                raise self._shards.fault(key, f"is quantized unlike {first_key}, which it joins. Use one scheme.")
        step, width = first.scheme.weight_block
        codes = self._names.to_model({key: each.codes for key, each in stored.items()})
        rows = self._names.to_model({key: scales.by_row(w.scale, step, len(w.codes)) for key, w in stored.items()})
        static = {key: w.input_scale.expand(len(w.codes), 1) for key, w in stored.items() if w.input_scale is not None}
        inputs = self._names.to_model(static) if static else {}
        for target in codes:
            steps = [step, math.gcd(step, len(first.codes))] if step else [step]
            scale, kept_step = scales.coarsest(rows[target], steps)
            input_scale = inputs[target].amax((-2, -1)).flatten() if inputs else None
            scheme = replace(first.scheme, weight_block=(kept_step, width))
            yield target, Weight(codes[target], scale, scheme, input_scale)

"""How a model's layers lie in a compressed-tensors checkpoint."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8ir import ops
from fp8ir.models.checkpoints import scales
from fp8ir.models.checkpoints.compressed import Entry
from fp8ir.models.checkpoints.names import EXPERT_NUMBER, Names
from fp8ir.models.checkpoints.rules import Storage
from fp8ir.models.kinds import is_experts, projections
from fp8ir.models.scheme import ROW, TENSOR, MatrixBlock
from fp8ir.models.stored import StoredWeight


class StoredLayer:
    """An FP8 weight as the matrices that stand for it on disk: one, or one for each expert's gate, up and down."""

    def __init__(self, model: Any, path: str, names: Names) -> None:
        self.path, self._layer = path, model.get_submodule(path)
        codes = self._layer.codes
        if codes.dim() == 2:
            self._rows = names.rows_on_disk(f"{path}.weight", codes.shape[:-1])
        elif _has_usual_halves(model.get_submodule(path.rpartition(".")[0])):
            self._rows = names.rows_on_disk(path, codes.shape[:-1])
        else:
            self._rows = names.rows_on_disk(path, codes.shape[:-1], split=False)
        self._block = self._stored_block()
        storage = Storage(replace(self._layer.scheme, weight_block=self._block), self._layer.input_scale is not None)
        conv1d, head = getattr(self._layer, "was_conv1d", False), self._layer is model.get_output_embeddings()
        self.entry = Entry(_targets(path, self._rows, codes.dim() == 3), storage, codes.shape[-1], conv1d, head)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        layer, by_row = self._layer, self._scales_by_row()
        codes = layer.codes.detach().flatten(0, -2)
        for key, rows in self._rows.items():
            stem, first = key.removesuffix(".weight"), int(rows.flatten()[0])
            matrix = codes[first : first + rows.numel()].unflatten(0, rows.shape)
            scale = scales.coarsest(by_row[rows], [self._block[0]])[0]
            yield f"{stem}.weight", matrix.mT if self.entry.conv1d else matrix
            yield f"{stem}.weight_scale", scale.flatten() if self._block == TENSOR else scale
            if (static := layer.input_scale) is not None:
                matrices = rows[..., 0].flatten() // layer.codes.shape[-2] % static.numel()
                yield f"{stem}.input_scale", static.flatten().float().cpu()[matrices]

    def dequantized(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """A Conv1D's weight for other readers, which would take its codes for values."""
        layer, (key,) = self._layer, self._rows
        yield key, ops.dequantize(layer.codes.detach(), layer.weight_scale, layer.scheme.weight_block, dtype).mT

    def _scales_by_row(self) -> Tensor:
        layer = self._layer
        by_row = scales.by_row(layer.weight_scale.float().cpu(), layer.scheme.weight_block[0], layer.codes.shape[-2])
        return by_row.flatten(0, -2)

    def _stored_block(self) -> MatrixBlock:
        """Joining gate and up may have made the block finer than its matrices need, and than vLLM runs."""
        scheme = self._layer.scheme
        step, width = scheme.weight_block
        if len(self._rows) > 1:
            usual = [width] if width or scheme.input_block == TENSOR else []
            matrices = self._scales_by_row()[torch.stack(list(self._rows.values()))]
            step = scales.coarsest(matrices, [*usual, step])[1]
        if width is None:
            return TENSOR if step is None else ROW
        return step or self._layer.codes.shape[-2], width


def left_alone(model: nn.Module, names: Names) -> Iterator[Entry]:
    """What another reader would take for a linear layer: routers and Conv1D too."""
    for path, module in model.named_modules(remove_duplicate=False):
        weight = module._parameters.get("weight")
        if is_experts(module):
            for part in projections(module):
                rows = names.rows_on_disk(f"{path}.{part}", module.get_parameter(part).shape[:-1])
                yield Entry(_targets(f"{path}.{part}", rows, stacked=True))
        elif weight is not None and weight.dim() == 2 and not isinstance(module, StoredWeight | nn.Embedding):
            yield Entry(_targets(path, names.rows_on_disk(f"{path}.weight", weight.shape[:1]), stacked=False))


def _has_usual_halves(experts: Any) -> bool:
    return getattr(experts, "is_concatenated", True) and not experts.is_transposed


def _targets(path: str, keys: Iterable[str], stacked: bool) -> tuple[str, ...]:
    """vLLM matches names on disk, and transformers those in its model."""
    stored = [key.removesuffix(".weight") for key in keys]
    if not stacked:
        return *stored, path
    kinds = dict.fromkeys(EXPERT_NUMBER.sub("*", name) for name in stored)
    return tuple("re:" + re.escape(kind).replace(r"\*", r"\d+") + "$" for kind in kinds)

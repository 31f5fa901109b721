"""Keep a model whole if its conversion stops, without keeping its weights alive."""

import copy
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fp8ir.models import parallel
from fp8ir.models.kinds import weight_names


@contextmanager
def undone_on_failure() -> Iterator[Callable[[nn.Module], None]]:
    """Gives a function to call with each layer before it changes."""
    originals: list[_Original] = []
    try:
        yield lambda layer: originals.append(_Original(layer))
    except BaseException as error:
        rebuilt: dict[int, nn.Parameter] = {}
        if lost := sum(not original.restore(rebuilt) for original in originals):
            error.add_note(
                f"quantize_model: {lost} layers stay in FP8, as their weights were already freed. The rest are "
                "untouched, and the model runs. Call it again to convert them."
            )
        raise


class _Original:
    """A layer as it was, but for its weights: of those it only knows where to look."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._class, self._members = layer, type(layer), dict(vars(layer))
        for table in "_parameters", "_buffers", "_modules":
            self._members[table] = copy.copy(self._members[table])
        self._weights = {name: _WeakWeight(layer.get_parameter(name)) for name in weight_names(layer)}
        self._members["_parameters"].update(dict.fromkeys(self._weights))

    def restore(self, rebuilt: dict[int, nn.Parameter]) -> bool:
        weights = {name: weight.find(rebuilt) for name, weight in self._weights.items()}
        if any(weight is None for weight in weights.values()):
            return False
        self._members["_parameters"].update(weights)
        self._layer.__class__, self._layer.__dict__ = self._class, self._members
        return True


class _WeakWeight:
    """An optimizer keeps a parameter alive. A state dict keeps only its memory."""

    def __init__(self, weight: nn.Parameter) -> None:
        self._id, self._parameter = id(weight), weakref.ref(weight)
        self._memory = None if parallel.is_sharded(weight) else weakref.ref(weight.untyped_storage())
        self._place = weight.storage_offset(), weight.shape, weight.stride()
        self._dtype, self._requires_grad = weight.dtype, weight.requires_grad

    def find(self, rebuilt: dict[int, nn.Parameter]) -> nn.Parameter | None:
        """Tied layers get one parameter again, by way of `rebuilt`."""
        parameter, memory = self._parameter(), self._memory() if self._memory else None
        if parameter is not None or memory is None:
            return parameter
        data = torch.empty(0, dtype=self._dtype, device=memory.device).set_(memory, *self._place)
        return rebuilt.setdefault(self._id, nn.Parameter(data, self._requires_grad))


@contextmanager
def interrupt_held() -> Iterator[None]:
    """Ctrl-C takes effect after the block, as a dropped weight cannot be brought back. A second one does at once."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held: list[tuple[int, Any]] = []

    def hold(number: int, frame: Any) -> None:
        held.append((number, frame))
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        previous(*held[0])

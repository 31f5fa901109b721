"""Running the generated source."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch.utils._python_dispatch import _disable_current_modes

from fp8ir.backends import Call
from fp8ir.backends.torch.writer import Module

_AUTOCAST = tuple(name for name in dir(DispatchKey) if name.startswith("Autocast"))
_AUTOGRAD = ("AutogradFunctionality", "AutogradOther")
_VIEWS_AND_VERSIONS = ("ADInplaceOrView",)


class TorchProgram:
    """Neither autograd nor autocast sees its ops, which skip as many of the dispatcher's layers as they safely can."""

    def __init__(self, module: Module, device: torch.device) -> None:
        namespace: dict[str, Any] = {}
        with _disable_current_modes():  # its constants outlive this call, whose tensors may be fake
            exec(compile(module.source, "<fp8ir torch backend>", "exec"), namespace)
        self.kernels, self._bind, self._device = module.steps, namespace["bind"], device
        # A library's op may use autograd for its own ends, and a write to a shared result must show in both versions.
        self._is_sealed = not (module.has_opaque_ops or module.shares_memory)
        layers = _AUTOCAST + _AUTOGRAD * (not module.has_opaque_ops) + _VIEWS_AND_VERSIONS * self._is_sealed
        self._skipped = functools.reduce(operator.or_, (DispatchKeySet(getattr(DispatchKey, name)) for name in layers))

    def bind(self, sizes: Mapping[str, int]) -> Call:
        run: Callable[..., list[torch.Tensor]] = self._bind(sizes, self._device)
        skipped = self._skipped

        def call(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            with _ExcludeDispatchKeyGuard(skipped):
                return run(*tensors)

        if self._is_sealed:
            return call
        return lambda tensors: call([tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])

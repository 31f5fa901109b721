"""Running the generated source."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fp8ir.backends import Call
from fp8ir.backends.torch.writer import Module


class TorchProgram:
    def __init__(self, module: Module, device: torch.device) -> None:
        namespace: dict[str, Any] = {}
        with _disable_current_modes():  # its constants outlive this call, whose tensors may be fake
            exec(compile(module.source, "<fp8ir torch backend>", "exec"), namespace)
        self.kernels, self._bind, self._device = module.steps, namespace["bind"], device
        # A library's op may use autograd for its own ends. Others dispatch sooner without it.
        self._dispatch: Any = nullcontext if module.has_opaque_ops else torch._C._AutoDispatchBelowAutograd

    def bind(self, sizes: Mapping[str, int]) -> Call:
        run: Callable[..., list[torch.Tensor]] = self._bind(sizes, self._device)
        kind, dispatch = self._device.type, self._dispatch
        has_autocast = torch.amp.is_autocast_available(kind)

        def call(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            """Neither autograd nor autocast sees the ops. Testing for each is cheaper than switching it off."""
            tensors = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
            if has_autocast and torch.is_autocast_enabled(kind):
                with torch.autocast(kind, enabled=False):
                    return run(*tensors)
            with dispatch():
                return run(*tensors)

        return call

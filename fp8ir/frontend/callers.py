"""What the code that is being traced is in the middle of."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch


def is_autograd_on() -> bool:
    """As it is in a backward pass's trace. A forward pass's runs below it."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)


def in_custom_function() -> bool:
    """An `autograd.Function` switches both of autograd's modes off, where `no_grad` leaves the forward one on."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_checkpoint(function: str) -> bool:
    """Whether the traced code has called this function of `torch.utils.checkpoint`."""
    return any(
        (_module(frame), frame.f_code.co_qualname) == ("torch.utils.checkpoint", function) for frame in _frames()
    )


def reads_needs_input_grad() -> bool:
    """Whether the traced code is inside a function of the user's that names it."""
    return any("needs_input_grad" in frame.f_code.co_names and _is_users(_module(frame)) for frame in _frames())


def is_read_by_user() -> bool:
    """PyTorch's and fp8ir's own code read a tensor's flags only to choose between equal ways."""
    reader = next((name for name in map(_module, _frames()) if not name.startswith("fp8ir.frontend.")), "fp8ir")
    return _is_users(reader)


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in ("torch", "fp8ir")


def _frames() -> Iterator[FrameType]:
    """From the innermost up to the tracer."""
    frame: FrameType | None = sys._getframe()
    while frame and _module(frame) != "fp8ir.frontend.trace":
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))

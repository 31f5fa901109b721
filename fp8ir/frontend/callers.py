"""What the code that is being traced is in the middle of."""

from collections.abc import Iterator
from types import CodeType

import torch

from fp8ir.frontend.errors import running_frames


def is_autograd_on() -> bool:
    """As it is in a backward pass's trace. A forward pass's runs below it."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)


def in_custom_function() -> bool:
    """An `autograd.Function` switches both of autograd's modes off, where `no_grad` leaves the forward one on."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_checkpoint(function: str) -> bool:
    """Whether the traced code has called this function of `torch.utils.checkpoint`."""
    return any(module == "torch.utils.checkpoint" and code.co_qualname == function for module, code in _traced_calls())


def reads_needs_input_grad() -> bool:
    """Whether the traced code is inside a function of the user's that names it."""
    return any("needs_input_grad" in code.co_names and _is_users(module) for module, code in _traced_calls())


def is_read_by_user() -> bool:
    """PyTorch's and fp8ir's own code read a tensor's flags only to choose between equal ways."""
    reader = next((module for module, _ in _traced_calls() if not module.startswith("fp8ir.frontend.")), "fp8ir")
    return _is_users(reader)


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in ("torch", "fp8ir")


def _traced_calls() -> Iterator[tuple[str, CodeType]]:
    """From the innermost up to the tracer."""
    for module, frame in running_frames():
        if module == "fp8ir.frontend.trace":
            return
        yield module, frame.f_code

"""Where the user's code is, and why it may have to run in PyTorch."""

import sys
from collections.abc import Iterator
from types import FrameType

from fp8ir.ir import Fp8irError, Location
from fp8ir.ir.errors import current_location

_OURS = ("frontend", "compiled", "diagnose", "dynamo", "models", "ops")
_MACHINERY = ("torch.", "contextlib.", *(f"fp8ir.{package}." for package in _OURS))


class Untraceable(Fp8irError):
    """The function is fine, but no graph says what it does. Unless strict, `compile` runs it eagerly."""


class Refused(Untraceable):
    """An op refused fake operands. Most likely the function is wrong, but only an eager run can tell."""


def user_location() -> Location | None:
    """The innermost running line that is neither PyTorch's nor the tracer's, unless `located` gives another."""
    if place := current_location():
        return place
    frame = next((frame for module, frame in running_frames() if not f"{module}.".startswith(_MACHINERY)), None)
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None


def running_frames() -> Iterator[tuple[str, FrameType]]:
    """From the innermost outwards, each with its module's name."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back

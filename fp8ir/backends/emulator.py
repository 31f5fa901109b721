"""The `emulator` backend: the `cuda` backend's plan in the reference interpreter, with the H100's accumulator."""

from functools import partial
from typing import TYPE_CHECKING

from fp8ir.backends import Program, cuda
from fp8ir.backends.numpy.hopper import hopper
from fp8ir.ir import Graph, Target
from fp8ir.ir.target import HOPPER

if TYPE_CHECKING:
    import torch


def target(device: "torch.device | None") -> Target:
    """An H100 SXM's, unless the tensors are on a Hopper GPU: the number of SMs decides how K is split."""
    own = cuda.target(device if device is not None and cuda.runs_on(device) else None)
    return own if own.arch == HOPPER else cuda.target(None)


def build(graph: Graph, target: Target, device: "torch.device") -> Program:
    from fp8ir.backends.numpy.tensors import NumpyProgram  # imports torch

    return NumpyProgram(graph, device, partial(hopper, target))

"""The backend that writes a graph as Python: `torch._scaled_mm` and ATen calls, for the CPU and any GPU."""

from typing import TYPE_CHECKING

from fp8ir.backends import Program
from fp8ir.backends.torch.emit import emit
from fp8ir.backends.torch.writer import CPU, OTHER_DEVICE
from fp8ir.ir import Graph, Target

if TYPE_CHECKING:
    import torch

_PASSES = ("canonicalize", "fold-scales", "layouts")


def target(device: "torch.device | None") -> Target:
    if device is None:
        return Target(_PASSES)
    import torch

    if device.type != "cuda" or torch.version.hip:
        return Target(_PASSES, arch=CPU if device.type == "cpu" else OTHER_DEVICE, sm_count=0)
    gpu = torch.cuda.get_device_properties(device)
    return Target(_PASSES, arch=(gpu.major, gpu.minor), sm_count=gpu.multi_processor_count)


def source(graph: Graph, target: Target) -> str:
    """A module whose `bind(sizes, device)` gives the graph as a function of tensors."""
    return emit(graph, target).source


def build(graph: Graph, target: Target, device: "torch.device") -> Program:
    from fp8ir.backends.torch.program import TorchProgram  # imports torch

    return TorchProgram(emit(graph, target), device)

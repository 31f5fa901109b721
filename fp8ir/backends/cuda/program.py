"""A planned graph, with its kernels built and loaded."""

from collections.abc import Mapping

import torch

import fp8ir.backends.torch as torch_backend
from fp8ir.backends import Call
from fp8ir.backends.cuda import cache, driver
from fp8ir.backends.cuda.binding import Binding, Built
from fp8ir.backends.cuda.kernel import MOST_ARGUMENTS
from fp8ir.backends.cuda.lowering import lower
from fp8ir.backends.torch.opaque import on_its_own
from fp8ir.ir import Fusion, Graph, Opaque, Skeleton, Target


class CudaProgram:
    def __init__(self, graph: Graph, target: Target, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        device = torch.device("cuda", index)
        self.steps = [node for node in graph.nodes if isinstance(node, Fusion | Opaque)]
        self.generated = lower(graph, target)
        for node, kernel in self.generated.items():
            if kernel.source.arguments > MOST_ARGUMENTS:
                node.fail(f"one kernel would take over {MOST_ARGUMENTS:,} tensors and sizes. Pass fewer in a call.")
        self.in_pytorch = {
            node: torch_backend.build(on_its_own(node) if isinstance(node, Opaque) else node.body, target, device)
            for node in self.steps
            if isinstance(node, Opaque) or node.skeleton is Skeleton.LIBRARY
        }
        sources = (each.source for kernel in self.generated.values() for each in (kernel, *kernel.alternatives))
        binaries = cache.binaries(sources).items()
        functions = {source: driver.load_function(index, binary.cubin, source.name) for source, binary in binaries}
        self._built = Built(graph, index, self.steps, self.generated, functions, self.in_pytorch)

    @property
    def kernels(self) -> list[str]:
        lines: list[str] = []
        for node in self.steps:
            if node in self.in_pytorch:
                lines += [f"PyTorch: {line}" for line in self.in_pytorch[node].kernels]
            elif isinstance(node, Fusion) and node in self.generated:
                lines.append(self.generated[node].summary)
        return lines

    def bind(self, sizes: Mapping[str, int]) -> Call:
        return Binding(self._built, sizes).call()

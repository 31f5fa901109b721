"""What happens to a program's results on their way to the caller."""

from collections.abc import Callable, Sequence

import torch

from fp8ir.ir import Graph


def write_back(graph: Graph, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    for number, param in graph.updates:
        result, argument = results[number], inputs[param]
        if result.data_ptr() == argument.data_ptr() and result.stride() == argument.stride():
            torch.autograd.graph.increment_version(argument)  # a kernel has stored it there
        else:
            with torch.no_grad():
                argument.copy_(result)


def overlap_test(graph: Graph, examples: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """For inputs like these: whether one that the graph updates may overlap another, which it takes to be apart."""
    updated = {param for _, param in graph.updates}
    spans = [(position, _span(x), position in updated) for position, x in enumerate(examples) if x.numel()]

    def overlaps(inputs: Sequence[torch.Tensor]) -> bool:
        reach = written_reach = 0
        for start, span, written in sorted([(inputs[at].data_ptr(), span, written) for at, span, written in spans]):
            if start < (reach if written else written_reach):
                return True
            if start + span > reach:
                reach = start + span
            if written:
                written_reach = reach
        return False

    return overlaps


def _span(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize

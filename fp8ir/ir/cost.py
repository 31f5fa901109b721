"""The least work that a step takes, and the time below which an H100 cannot do it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fp8ir.ir.composites import Scatter
from fp8ir.ir.graph import Fusion, Graph, Opaque
from fp8ir.ir.node import Node
from fp8ir.ir.ops import Gather, Matmul
from fp8ir.ir.size import evaluate, product
from fp8ir.ir.types import TensorType
from fp8ir.ir.views import Slice

BYTES_A_MICROSECOND = 3.0e6
FLOPS_A_MICROSECOND = 1.6e9
"""An H100 SXM's copy bandwidth, and cuBLAS's best FP8 rate there on random data."""


class Cost(NamedTuple):
    bytes: int
    flops: int

    @property
    def floor(self) -> float:
        """In microseconds."""
        return max(self.bytes / BYTES_A_MICROSECOND, self.flops / FLOPS_A_MICROSECOND)


def cost_of(steps: Iterable[Fusion | Opaque], sizes: Mapping[str, int]) -> Cost:
    """Each step reads its inputs once and writes its results once. An opaque op's FLOPs are unknown."""
    moved = flops = 0
    for step in steps:
        if isinstance(step, Fusion):
            moved += sum(_bytes((x.rows if isinstance(x, Scatter) else x).type, sizes) for x in step.body.results)
            moved += sum(_bytes_read(param, step.body, sizes) for param in step.body.params)
            flops += flops_of(step.body, sizes)
        else:
            moved += sum(_bytes(tensor, sizes) for tensor in (*step.types, *(x.type for x in step.inputs)))
    return Cost(moved, flops)


def flops_of(graph: Graph, sizes: Mapping[str, int]) -> int:
    """Of its matmuls, fused or not. Other arithmetic hides behind the memory traffic."""
    bodies = [node.body for node in graph.nodes if isinstance(node, Fusion)]
    return sum(_flops(node, sizes) for part in (graph, *bodies) for node in part.nodes if isinstance(node, Matmul))


def _flops(matmul: Matmul, sizes: Mapping[str, int]) -> int:
    groups_share_k = matmul.ends is not None and not matmul.groups_rows
    return evaluate(2 * product(matmul.shape[groups_share_k:]) * matmul.a.shape[-1], sizes)


def _bytes(tensor: TensorType, sizes: Mapping[str, int]) -> int:
    """A broadcast axis counts once."""
    stored = (size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride != 0)
    return evaluate(product(stored), sizes) * tensor.dtype.itemsize


def _bytes_read(param: Node, body: Graph, sizes: Mapping[str, int]) -> int:
    whole, users = _bytes(param.type, sizes), body.users[param]
    if users and all(isinstance(user, Scatter) and user.x is param for user in users):
        return 0
    if param not in body.results and all(isinstance(user, Slice | Gather) and user.x is param for user in users):
        return min(whole, sum(_bytes(user.type, sizes) for user in users))
    return whole

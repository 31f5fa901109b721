import pytest

from fp8ir.ir import Fusion, Matmul, Opaque


def cases(names, on_gpu):
    """Each name with the CPU, and a few with the GPU, where every test builds its own kernels."""
    return [(name, "cpu") for name in names] + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in on_gpu]


def nodes_of(graph):
    return [x for node in graph.nodes for x in (node.body.nodes if isinstance(node, Fusion) else [node])]


def in_pytorch(backend):
    """The names of the ops that plans leave to PyTorch."""
    return [x.target.split(".")[1] for plan in backend.plans for x in plan.graph.nodes if isinstance(x, Opaque)]


def fp8_matmuls(plan):
    return [x for x in nodes_of(plan.graph) if isinstance(x, Matmul) and x.a.dtype.is_fp8 and x.b.dtype.is_fp8]

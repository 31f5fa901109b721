"""From a fused region to a kernel's source and launch parameters. Nothing here imports Numba."""

from fp8ir.backends.cuda.kernel import Kernel
from fp8ir.backends.cuda.lowering.few_rows import lower_few_rows
from fp8ir.backends.cuda.lowering.gemm import lower_gemm
from fp8ir.backends.cuda.lowering.region import KernelRegion
from fp8ir.backends.cuda.lowering.rows import lower_rows
from fp8ir.ir import Fusion, Graph, Node, Skeleton, Target

_LOWERINGS = {Skeleton.ROWS: lower_rows, Skeleton.GEMM: lower_gemm, Skeleton.FEW_ROWS: lower_few_rows}


def lower(graph: Graph, target: Target) -> dict[Fusion, Kernel]:
    """A kernel for each generated region that has anything to compute."""
    kernels: dict[Fusion, Kernel] = {}
    constant = set[Node](graph.params) - {graph.params[param] for _, param in graph.updates}
    settled: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node, Fusion) and node.skeleton in _LOWERINGS and any(t.numel != 0 for t in node.types):
            kernels[node] = _LOWERINGS[node.skeleton](KernelRegion(node, target, settled))
            # A matmul lets no kernel start before all earlier ones have ended, and so whatever wrote the arguments.
            settled = settled if node.skeleton is Skeleton.ROWS else constant
    return kernels

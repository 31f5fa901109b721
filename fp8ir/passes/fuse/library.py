"""The FP8 matmuls that PyTorch runs keep only the scales that its one call can apply."""

from fp8ir.ir import Cast, DType, Graph, Matmul, Node, Target, apply, located, spread, with_nodes
from fp8ir.ir.target import ADA


def lift_library_scales(graph: Graph, target: Target) -> Graph:
    """matmul(a, b, s, t) -> matmul(a, b) * s * t, which the next kernel does for free."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = matmul = node.with_operands(new)
        if isinstance(matmul, Matmul) and _is_liftable(matmul, target) and not _is_one_call(node, graph, target):
            with located(node.location):
                new[node] = Matmul(matmul.a, matmul.b, accumulate=matmul.accumulate)
                for x, scale, block in (
                    (matmul.a, matmul.scale_a, matmul.block_a),
                    (matmul.b, matmul.scale_b, matmul.block_b),
                ):
                    if scale:
                        new[node] = apply("mul", new[node], spread(scale, block, x.shape))
    return with_nodes(graph, new)


def _is_liftable(matmul: Matmul, target: Target) -> bool:
    scaled_at_the_end = bool(matmul.scale_a or matmul.scale_b) and not matmul.k_blocks
    return scaled_at_the_end and matmul.ends is None and not target.generates(matmul)


def _is_one_call(matmul: Node, graph: Graph, target: Target) -> bool:
    """With FP8 hardware, PyTorch takes scales by tensor for any result, and by row for e4m3 weights and a bf16 one."""
    by_tensor = all(scale.type.numel == 1 for scale in matmul.operands[2:])
    rounded = [isinstance(user, Cast) and user.to is DType.bf16 for user in graph.users[matmul]] == [True]
    return target.arch >= ADA and (by_tensor or (rounded and matmul.operands[1].dtype is DType.e4m3))

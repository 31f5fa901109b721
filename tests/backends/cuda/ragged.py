"""Small programs at ragged and misaligned shapes, which between them take every route through every skeleton.

Each is a function and its inputs on the CPU. As a script, it runs those whose names are given, for compute-sanitizer.
"""

import sys
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import fp8ir
from fp8ir.backends import cuda
from fp8ir.frontend.tensors import sizes_of
from fp8ir.ir import ALL, Broadcast, DType, Graph, Matmul, SizeRanges, cast, transposed
from fp8ir.passes import run_passes
from tests.backends.cuda import blocks
from tests.backends.cuda.blocks import BF16, F32, graph, ints, on, powers_of_two, quantize, randn


def shifted(x):
    """The same values, one element past an aligned address."""
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


def pitched(x, pitch):
    """The same values, with gaps between the rows."""
    return x.new_zeros(*x.shape[:-1], pitch)[..., : x.shape[-1]].copy_(x)


def matmul(a, w, sa, sw, out=BF16, **options):
    return torch._scaled_mm(a, w.t(), sa, sw, out_dtype=out, **options)


def operands(m, k, n):
    return ints(m, k), ints(n, k), powers_of_two(m, 1), powers_of_two(1, n)


def gated(a, w, sa, sw, x):
    gate, up = matmul(a, w, sa, sw, F32).chunk(2, -1)
    return (F.relu(gate) * up + x).to(BF16)


def residual(a, w, sa, sw, x):
    return x + matmul(a, w, sa, sw)


def weight_only(x, w, scale):
    return F.linear(x, (w.float() * scale).to(x.dtype))


def accumulate(buffer, a, w):
    buffer += a.float() @ w.float().t()


def add_then_quantize(x, buffer):
    buffer += x
    return quantize(buffer)


def quantize_groups(x):
    return quantize(x.unflatten(-1, (-1, 128)))


def cast_transpose(x):
    q, scale = quantize(x, None)
    return q, q.t().contiguous(), scale


def projections(x, *weights):
    return [blocks.linear(x, w, scale) for w, scale in zip(weights[::2], weights[1::2], strict=True)]


def weight_gradient(grad, x):
    (g, g_scale), (q, q_scale) = quantize(grad, 0), quantize(x, 0)
    return matmul(g.t().contiguous(), q.t().contiguous(), g_scale.view(-1, 1), q_scale)


def built(build, *tensors):
    return graph(lambda *params: [cast(build(*params), DType.bf16)], *tensors), *tensors


def block_scaled(m):
    def build(a, w, sa, sb):
        return Matmul(a, transposed(w), sa, sb, (1, 128), (128, 128))

    return built(build, ints(m, 336), ints(200, 336), powers_of_two(m, 3), powers_of_two(3, 2))


def batched():
    return built(lambda a, w: Matmul(a, transposed(w)), ints(3, 137, 144), ints(3, 72, 144))


def groups_of_rows():
    def build(a, w, sa, sb, ends):
        return Matmul(a, transposed(w), sa, sb, (1, ALL), (1, ALL, 1), ends=ends)

    ends = torch.tensor([3, 3, 140, 141, 290]).int()
    return built(build, ints(301, 272), ints(5, 200, 272), powers_of_two(301, 1), powers_of_two(5, 1, 200), ends)


def groups_along_k():
    def build(a, w, ends):
        return Matmul(Broadcast(a, (3, 150, 400)), Broadcast(transposed(w), (3, 400, 72)), ends=ends)

    return built(build, ints(150, 400), ints(72, 400), torch.tensor([5, 5, 333]).int())


def mlp(fn, *tokens):
    return fn, *blocks.mlp_inputs(fn, tokens, 384, 1168)


WITHOUT_MATMULS = {
    "pointwise": lambda: (lambda x, v: x * v + 1, shifted(randn(37, 1001)), randn(1001, dtype=F32)),
    "large pointwise": lambda: (lambda x, v: x * v, randn(1301, 1001), randn(1001)),
    "many sizes": lambda: (lambda *xs: [x.float() for x in xs], ints(7, 9), shifted(ints(3001)), ints(33, 80)),
    "short rows": lambda: (blocks.norm_quantize, shifted(randn(33, 7)), randn(7)),
    "long rows": lambda: (blocks.norm_quantize, pitched(randn(5, 4104), 4200), shifted(randn(4104))),
    "very long rows": lambda: (quantize, randn(3, 100_008)),
    "a long vector": lambda: (lambda x: x.amax(), shifted(randn(300_007))),
    "groups in a row": lambda: (quantize_groups, pitched(randn(37, 384), 392)),
    "columns": lambda: (partial(quantize, dim=0), randn(603, 72)),
    "wide columns": lambda: (partial(quantize, dim=0), randn(509, 520, dtype=F32)),
    "long columns": lambda: (partial(quantize, dim=0), pitched(randn(5003, 1000), 1016)),
    "very long columns": lambda: (partial(quantize, dim=0), randn(20_011, 520)),
    "many reductions": lambda: (lambda x: [(x * n).amax(0) for n in range(24)], randn(29, 264)),
    "transpose": lambda: (cast_transpose, pitched(randn(1333, 50), 51)),
    "odd transpose": lambda: (lambda x: (x.mT.contiguous(), x.float().mT.contiguous()), randn(3, 77, 301)),
    "odd columns": lambda: (lambda x: quantize(x, 0)[0].t().contiguous(), randn(2501, 531)),
    "rows in place": lambda: (add_then_quantize, randn(9, 264), pitched(randn(9, 264), 272)),
}
WITH_MATMULS = {
    "few rows": lambda: (matmul, *operands(7, 1376, 37)),
    "few rows, long K": lambda: (matmul, *operands(21, 8336, 72)),
    "few rows, gated": lambda: (gated, *operands(101, 400, 202), shifted(randn(101, 101))),
    "few rows, three weights": lambda: (
        projections,
        randn(1, 640),
        *(t for n in (72, 130, 8) for t in blocks.weight(n, 640)),
    ),
    "few rows, block scales": partial(block_scaled, 13),
    "few rows in place": lambda: (accumulate, pitched(ints(9, 101, dtype=F32), 128), ints(9, 256), ints(101, 256)),
    "FP8 weights": lambda: (
        weight_only,
        pitched(ints(5, 1360, dtype=BF16), 1368),
        ints(37, 1360),
        powers_of_two(37, 1),
    ),
    "FP8 weights, long K": lambda: (weight_only, ints(67, 8336, dtype=BF16), ints(72, 8336), powers_of_two(72, 1)),
    "misaligned operands": lambda: (matmul, *map(shifted, operands(131, 100, 37))),
    "many rows, fast": lambda: (partial(matmul, use_fast_accum=True), *operands(1101, 400, 4104)),
    "many rows, long K": lambda: (matmul, *operands(259, 4112, 264)),
    "many tiles": lambda: (matmul, *operands(4101, 1040, 2056)),
    "wide tiles": lambda: (partial(matmul, use_fast_accum=True), *operands(4001, 2064, 2040)),
    "many tiles, residual": lambda: (residual, *operands(2101, 144, 2056), pitched(ints(2101, 2056, dtype=BF16), 2064)),
    "many tiles, block scales": partial(block_scaled, 18_001),
    "many rows, gated": lambda: (gated, *operands(301, 272, 400), pitched(randn(301, 200), 208)),
    "many rows, block scales": partial(block_scaled, 301),
    "many rows in place": lambda: (accumulate, pitched(ints(257, 100, dtype=F32), 128), ints(257, 256), ints(100, 256)),
    "batched": batched,
    "groups of rows": groups_of_rows,
    "groups along K": groups_along_k,
    "weight gradient": lambda: (weight_gradient, randn(333, 136), randn(333, 40)),
    "mlp of one token": partial(mlp, blocks.swiglu, 1),
    "mlp of few tokens": partial(mlp, blocks.gelu_mlp, 3, 7),
    "mlp of many tokens": partial(mlp, blocks.llama_mlp, 301),
}
PROGRAMS = WITHOUT_MATMULS | WITH_MATMULS
WITHOUT_WORKSPACE = tuple(name for name in cuda.PIPELINE if name != "plan-buffers")
"""A pipeline after which each intermediate is an allocation of its own, so that its bounds can be watched."""


def compiled(name, backend="cuda"):
    """The program, and its inputs on the CPU."""
    torch.manual_seed(0)
    fn, *inputs = PROGRAMS[name]()
    return fp8ir.compile(fn, backend=backend, strict=True), inputs


def planned(name, target):
    """The program's graph after the target's passes, and its kernels."""
    fn, *inputs = PROGRAMS[name]()
    traced = fn if isinstance(fn, Graph) else fp8ir.trace(fn, *inputs)
    target = replace(target, sizes=SizeRanges(sizes_of(traced.params, inputs)))
    plan = run_passes(traced, target)
    return plan, list(cuda.lower(plan, target).values())


if __name__ == "__main__":
    for pipeline in (cuda.PIPELINE, WITHOUT_WORKSPACE):
        cuda.PIPELINE = pipeline
        for name in sys.argv[1:]:
            fast, inputs = compiled(name)
            fast(*on("cuda", inputs))
            torch.cuda.synchronize()
            print("ran", name, flush=True)

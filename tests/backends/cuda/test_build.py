"""Every kernel family builds to a cubin without a GPU, and the cache keeps it."""

import re
from dataclasses import replace

import pytest
import torch

import fp8ir
from fp8ir.backends import cuda
from fp8ir.backends.cuda import cache
from fp8ir.backends.cuda.lowering import lower
from fp8ir.ir import Expr, SizeRanges
from fp8ir.ir.target import MANY, RANGE_ENDS
from fp8ir.passes import run_passes
from tests.backends.cuda import blocks
from tests.backends.cuda.blocks import BF16, E4M3, F32, mlp_inputs, quantize

pytest.importorskip("numba.cuda")


def meta(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(graph, sizes):
    target = replace(cuda.target(None), sizes=SizeRanges(sizes))
    return list(lower(run_passes(graph, target), target).values()), target.sizes


def kernels(fn, *inputs):
    graph = fp8ir.trace(fn, *inputs)
    pairs = (pair for p, x in zip(graph.params, inputs, strict=True) for pair in zip(p.shape, x.shape, strict=True))
    return planned(graph, {str(size): value for size, value in pairs if isinstance(size, Expr)})[0]


def mlp(fn, *tokens):
    with torch.device("meta"):
        return fn, *mlp_inputs(fn, tokens, 4096, 14336)


def scaled(m, a_scale, w_scale, **options):
    def fn(a, w, sa, sw):
        return torch._scaled_mm(a, w.t(), sa, sw, out_dtype=BF16, **options)

    return fn, meta(E4M3, m, 512), meta(E4M3, 4096, 512), meta(F32, *a_scale), meta(F32, *w_scale)


def experts(a, w, sa, sw, ends):
    return torch._scaled_grouped_mm(a, w.mT, sa, sw, offs=ends, out_dtype=BF16)


FAMILIES = {
    "rows, 128 threads": (blocks.norm_quantize, meta(BF16, 4000, 4096), meta(BF16, 4096)),
    "in clusters": (quantize, meta(BF16, 4, 200_000)),
    "reducing down columns": (lambda x: quantize(x, 0), meta(BF16, 256, 4096)),
    "transposing": (lambda x: x.to(E4M3).t().contiguous(), meta(BF16, 4096, 4096)),
    "tiles, transposing": (lambda x: x.t().contiguous(), meta(BF16, 4001, 4096)),
    "rows, 288 threads": (blocks.norm_quantize, meta(BF16, 4000, 4099), meta(BF16, 4099)),
    "pointwise: ": (lambda x, i: x.index_copy_(0, i, i * 0.5), meta(F32, 64), meta(torch.int64, 2)),
    "2 segments": (lambda a, b: (a.float(), b.float()), meta(E4M3, 64, 512), meta(E4M3, 16, 96)),
    "gemm, promoted, gated": mlp(blocks.swiglu, 8192),
    "gemm, fast": scaled(8192, (8192, 1), (1, 4096), use_fast_accum=True),
    "gemm, promoted, block scales": scaled(8192, (8192, 4), (4, 32)),
    "grouped gemm": (
        experts,
        *(meta(E4M3, 4096, 512), meta(E4M3, 8, 1024, 512), meta(F32, 4096), meta(F32, 8, 1024), meta(torch.int32, 8)),
    ),
    "with prologue, gated": mlp(blocks.swiglu, 1),
    "columns, in clusters of 2": (lambda x: quantize(x, 0), meta(BF16, 8192, 4096)),
    "dequantizing": (
        lambda x, w, scale: x @ (w.float() * scale).to(BF16).t(),
        *(meta(BF16, 16, 4096), meta(E4M3, 4096, 4096), meta(F32, 4096, 1)),
    ),
    "K in 4 parts": mlp(blocks.swiglu, 16),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_builds_cleanly(family):
    kernel = next(kernel for kernel in kernels(*FAMILIES[family]) if family in kernel.summary)
    binary = cache.binaries([kernel.source])[kernel.source]
    assert binary.cubin.startswith(b"\x7fELF")
    assert int(re.search(r"(\d+) bytes spill stores", binary.report)[1]) == 0
    assert "Performance Loss" not in binary.report  # an ignored setmaxnreg, or serialized wgmma
    assert ".f64" not in binary.ptx
    assert ("wgmma.mma_async" in binary.ptx) == ("gemm" in kernel.summary)


@pytest.mark.parametrize("fn", [blocks.swiglu, blocks.llama_mlp, blocks.gelu_mlp])
def test_an_mlp_is_at_most_four_kernels_in_at_most_eight_plans(fn):
    graph, plans = fp8ir.trace(*mlp(fn, 2, 100), strict=True), []
    for batch, length in [(1, count + extra) for count in (*RANGE_ENDS, MANY - 1) for extra in (0, 1)] + [(7, 11)]:
        sizes = {"b": batch, "s": length}
        if not any(ranges.hold_for(sizes) for _, ranges in plans):
            plans.append(planned(graph, sizes))
    assert len(plans) <= 8
    assert all(len(made) <= 4 for made, _ in plans)


@pytest.mark.parametrize("size", ["m % 256", "300 - m", "(m + 127) // 128 * 128 - m"])
@pytest.mark.parametrize("shape", ["{0},64,512", "8,{0},512", "4096,64,{0}"])
def test_sizes_that_shrink_as_tokens_grow_get_a_sound_plan(size, shape):
    rows, inner, columns = shape.format(size).split(",")
    text = f"""func @f(%m: f32[m], %x: bf16[{rows},{inner}], %w: e4m3[{inner},{columns}]) {{
      %q, %s = quantize %x {{block = [1, all]}}
      %y = matmul %q, %w, %s
      return %y
    }}"""
    matmul = planned(fp8ir.parse(text), {"m": 200})[0][-1]
    assert int(re.search(r"stages=(-?\d+)", matmul.source.text)[1]) >= 1


@pytest.mark.parametrize("op", [torch.neg, lambda x: x.amax(-1)])
def test_many_tensors_are_shared_out_among_kernels(op):
    graph = fp8ir.trace(lambda *xs: [op(x) for x in xs], *(meta(BF16, 8, 64) for _ in range(600)), dynamic=False)
    assert sorted(kernel.source.arguments for kernel in planned(graph, {})[0]) == [176, 256, 256, 256, 256]


@pytest.mark.parametrize("scale", [(), (200, 1), (4096,)])
def test_an_input_that_threads_share_is_prefetched_by_only_a_few(scale):
    [kernel] = kernels(lambda x, s: (x / s).to(E4M3), meta(BF16, 200, 4096), meta(F32, *scale))
    masks = dict(re.findall(r"prefetch\((in\d) .*, (.*)\)\n", kernel.source.text))
    assert masks["in0"] == "1"
    assert " < " in masks["in1"]


@pytest.mark.parametrize(("columns", "step", "prefetched"), [(4096, 1, True), (4099, 1, False), (8192, 2, False)])
def test_large_rows_prefetch_only_whole_runs(columns, step, prefetched):
    [kernel] = kernels(lambda x: quantize(x[:, ::step]), meta(BF16, 4000, columns))
    assert ("prefetch(" in kernel.source.text) == prefetched


@pytest.mark.parametrize(("rows", "streams"), [(256, True), (16384, False)])
def test_only_experts_with_few_rows_stream_their_weights(rows, streams):
    weights = meta(E4M3, 64, 1024, 512), meta(F32, rows), meta(F32, 64, 1024), meta(torch.int32, 64)
    [kernel] = kernels(experts, meta(E4M3, rows, 512), *weights)
    assert ("evict_first" in cache.binaries([kernel.source])[kernel.source].ptx) == streams
    assert kernel.tensor_maps[1].fetch == (128 if streams else 256)


def test_no_text_of_the_users_reaches_a_kernels_source():
    graph = fp8ir.parse('func @"a\\nb"(%"import os": f32[lambda_,8]) {\n %y = neg %"import os"\n return %y\n}')
    [kernel], _ = planned(graph, {})
    assert "import os" not in kernel.source.text
    assert "lambda_" not in kernel.source.text

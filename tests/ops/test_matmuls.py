"""Scaled, batched and grouped products, on small integers so that every sum is exact."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType

import fp8ir
from fp8ir import backends, ops
from fp8ir.ir import Matmul
from fp8ir.passes import run_passes

E4M3, E8M0, F32, BF16 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float32, torch.bfloat16
ROWS = ScalingType.RowWise


def codes(*shape):
    return torch.randint(-3, 4, shape).to(E4M3)


def scales(*shape):
    return torch.exp2(torch.randint(-1, 2, shape).float())


def scaled(shape, block):
    return codes(*shape), scales(*ops.quantize(torch.ones(shape), block)[1].shape)


LEFT, RIGHT = ["tensor", "row", (1, 128), (128, 128), (1, 32)], ["tensor", "column", (128, 1), (128, 128), (32, 1)]


@pytest.mark.parametrize("block_a", LEFT, ids=str)
@pytest.mark.parametrize("block_b", RIGHT, ids=str)
def test_any_pair_of_blocks_is_one_fp8_matmul(block_a, block_b, both):
    def spelled_out(a, b, scale_a, scale_b):
        return ops.dequantize(a, scale_a, block_a) @ ops.dequantize(b, scale_b, block_b)

    (a, scale_a), (b, scale_b) = scaled((130, 200), block_a), scaled((200, 140), block_b)
    args = a, b, scale_a, scale_b
    got = both(lambda *args: ops.scaled_matmul(*args, block_a, block_b, out_dtype=F32), *args)
    assert torch.equal(got, both(spelled_out, *args))
    assert len(fp8_matmuls(spelled_out, *args)) == 1


def fp8_matmuls(fn, *args):
    target = backends.load("cuda").target(None)
    graph = run_passes(fp8ir.trace(fn, *args, strict=True), target, ["canonicalize", "fold-scales"])
    return [node for node in graph.nodes if isinstance(node, Matmul) and node.is_fp8]


@pytest.mark.parametrize("left, right", [((2, 5), ()), ((2, 5), (2,)), ((2, 3, 5), (2, 3))], ids=str)
@pytest.mark.parametrize("block", ["tensor", "row", (2, 32), (None, None)], ids=str)
def test_leading_axes(left, right, block, both):
    (a, scale_a), (b, scale_b), bias = scaled((*left, 64), block), scaled((*right, 64, 16), "column"), scales(16)
    got = both(lambda *t: ops.scaled_matmul(*t[:4], block, bias=t[4], out_dtype=F32), a, b, scale_a, scale_b, bias)
    assert torch.equal(got, ops.dequantize(a, scale_a, block) @ (b.float() * scale_b) + bias)


def by_rows(count):
    a, b, scale_a, scale_b = codes(count, 40), codes(3, 40, 24), scales(count), scales(3, 24)
    ends = torch.tensor([count // 3, count // 3, count], dtype=torch.int32)
    group = torch.bucketize(torch.arange(count), ends, right=True)
    want = torch.einsum("mk,mkn->mn", a.float() * scale_a[:, None], (b.float() * scale_b[:, None])[group])
    return (a, b, scale_a, scale_b, ends), want


def by_columns(count):
    (a, b, scale_a, scale_b, ends), want = by_rows(count)
    return (b.mT, a.t(), scale_b, scale_a, ends), want.t()


def by_batches(count):
    a, b, scale_a, scale_b = codes(3, count, 40), codes(3, 24, 40).mT, scales(3, count), scales(3, 24)
    return (a, b, scale_a, scale_b, None), a.float() @ b.float() * scale_a[..., None] * scale_b[:, None]


def by_k(count):
    a, b, scale_a, scale_b = codes(count, 20).t(), codes(count, 24), scales(3, 20), scales(3, 24)
    ends = [0, count // 3, count // 3, count]
    sums = torch.stack([a[:, ends[g] : ends[g + 1]].float() @ b[ends[g] : ends[g + 1]].float() for g in range(3)])
    given = a, b, scale_a.flatten(), scale_b.flatten(), torch.tensor(ends[1:], dtype=torch.int32)
    return given, sums * scale_a[..., None] * scale_b[:, None]


SPELLINGS = {
    "private": lambda a, b, s, t, ends: torch._scaled_grouped_mm(a, b, s, t, ends, out_dtype=BF16),
    "functional": lambda a, b, s, t, ends: F.scaled_grouped_mm(a, b, s, ROWS, t, ROWS, offs=ends),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("form", [by_rows, by_columns, by_batches, by_k])
def test_pytorchs_grouped_matmuls(form, spelling, device):
    fast = fp8ir.compile(SPELLINGS[spelling], strict=True)
    for count in 7, 5:
        args, want = form(count)
        got = fast(*(x if x is None else x.to(device) for x in args))
        assert got.is_contiguous() and torch.equal(got.cpu(), want.to(BF16))
    assert len(fast.traces) == 1 or form in (by_columns, by_k)  # their last axes are fixed


@pytest.mark.parametrize("form", [by_rows, by_columns, by_k])
def test_grouped_matmul(form, both):
    (a, b, scale_a, scale_b, ends), want = form(7)
    scale_a, scale_b = scale_a.view(-1, a.shape[-2], 1).squeeze(0), scale_b.view(-1, 1, b.shape[-1]).squeeze(0)
    assert torch.equal(both(lambda *t: ops.grouped_matmul(*t, out_dtype=F32), a, b, scale_a, scale_b, ends), want)


@pytest.mark.parametrize("columns", [3, 16])
def test_microscaling_scales_are_read_row_by_row(columns):
    (a, scale_a), (w, scale_w) = scaled((5, 96), (1, 32)), scaled((columns, 96), (1, 32))
    want, recipe = ops.dequantize(a, scale_a) @ ops.dequantize(w, scale_w).t(), ScalingType.BlockWise1x32
    for fn in (
        lambda a, w, s, t: torch._scaled_mm(a, w.t(), s, t, out_dtype=F32),
        lambda a, w, s, t: torch._scaled_mm(a, w.t(), s, t.t(), out_dtype=F32),
        lambda a, w, s, t: F.scaled_mm(a, w.t(), s, recipe, t, recipe, output_dtype=F32),
        lambda a, w, s, t: (s.float().repeat_interleave(32, 1) * a.float()) @ ops.dequantize(w, t, (1, 32)).t(),
    ):
        args = a, w, scale_a.to(E8M0), scale_w.to(E8M0)
        assert torch.equal(fp8ir.compile(fn, strict=True)(*args), want) and len(fp8_matmuls(fn, *args)) == 1


def padded(x):
    return F.pad(x, (0, 8, 0, 3))


PRODUCTS = {
    "bmm": lambda a, b: torch.bmm(a, b.mT),
    "matmul": lambda a, b: a[None] @ b.mT,
    "one_weight": lambda a, b: a @ b[0].t(),
    "batch_in_the_middle": lambda a, b: torch.einsum("mbk,nbk->mbn", a.transpose(0, 1), b.transpose(0, 1)),
    "batch_last": lambda a, b: torch.einsum("kmb,nkb->mnb", a.permute(2, 1, 0), b.permute(1, 2, 0)),
    "padded": lambda a, b: padded(a) @ padded(b).mT,
    "joined_weights": lambda a, b: a[0] @ torch.cat([b[0], b[1, :5]]).t(),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_dequantized_operands_fold(name, both):
    def fn(a, scale_a, b, scale_b):
        return PRODUCTS[name](a.float() * scale_a, b.float() * scale_b)

    args = *scaled((3, 5, 40), "row"), *scaled((3, 16, 40), "row")
    both(fn, *args)
    assert len(fp8_matmuls(fn, *args)) == 1


def test_a_weight_gradient_takes_one_trace():
    def fn(grad, x):
        (g, g_scale), (q, q_scale) = ops.quantize(grad, "column"), ops.quantize(x, "column")
        return torch._scaled_mm(g.t().contiguous(), q.t().contiguous().t(), g_scale.t(), q_scale, out_dtype=F32)

    fast = fp8ir.compile(fn, strict=True)
    for count in 1, 48, 7:
        grad, x = (torch.randint(-1, 2, (count, width)) * 448.0 for width in (16, 32))
        assert torch.equal(fast(grad, x), grad.t() @ x)
    assert len(fast.traces) == 1


def test_a_batched_products_batch_and_rows_are_symbolic():
    def fn(a, scale_a, w, scale_w):
        return torch.bmm(a.float() * scale_a, (w.float() * scale_w).mT)

    graph = fp8ir.trace(fn, *scaled((3, 5, 40), "row"), *scaled((3, 16, 40), "row"), strict=True)
    assert graph.results[0].type.brief == "f32[b,s,16]"


def test_dynamo_traces_a_quantized_product_whole():
    def product(x, w):
        (a, scale_a), (b, scale_b) = ops.quantize(x, (1, 32)), ops.quantize(w, "column")
        return ops.scaled_matmul(a, b, scale_a, scale_b, (1, 32), "column")

    x, w = torch.randn(3, 5, 72), torch.randn(72, 24)
    assert torch.equal(torch.compile(product, backend="eager", fullgraph=True, dynamic=True)(x, w), product(x, w))

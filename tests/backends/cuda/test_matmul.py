"""Both matmul skeletons on the GPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.backends.cuda import blocks
from tests.backends.cuda.blocks import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_close,
    check,
    exact,
    ints,
    powers_of_two,
    randn,
)

pytestmark = pytest.mark.gpu
FEW_AND_MANY = [5, 300]


def operands(m, k, n):
    return ints(m, k), ints(n, k), powers_of_two(m, 1), powers_of_two(1, n)


def matmul(a, w, sa, sw, out=F32, **options):
    return torch._scaled_mm(a, w.t(), sa, sw, out_dtype=out, **options)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        *[(m, 512, 256) for m in (1, 8, 20, 64, 128, 129, 1000)],
        *[
            (1, 16, 16),
            (7, 1368, 37),
            (33, 4096, 192),
            (3, 8320, 64),
            (20, 3200, 2048),
            (100, 2048, 1000),
            (2, 128, 20000),
        ],
        *[(257, 64, 48), (130, 1368, 37), (512, 384, 3072), (512, 256, 5120), (512, 256, 6144), (5000, 640, 2050)],
    ],
)
def test_any_shape(m, k, n):
    kernels = exact(partial(matmul, out=BF16), *operands(m, k, n))
    assert not any("PyTorch" in kernel for kernel in kernels)


@pytest.mark.parametrize(("m", "k", "n"), [(16, 512, 256), (300, 128, 96), (4100, 640, 4096), (9000, 384, 2048)])
def test_fast_accumulation(m, k, n):
    exact(partial(matmul, out=BF16, use_fast_accum=True), *operands(m, k, n))


@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_long_sums_are_promoted(m):
    a, w, one = (torch.rand(m, 8192) + 0.5).to(E4M3), (torch.rand(32, 8192) + 0.5).to(E4M3), torch.tensor(1.0)
    check(matmul, a, w, one, one, compare=partial(assert_close, decibels=60))


@pytest.mark.parametrize("m", FEW_AND_MANY)
@pytest.mark.parametrize("formats", [(E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)])
def test_formats(m, formats):
    a, w, sa, sw = operands(m, 256, 64)
    exact(matmul, a.float().to(formats[0]), w.float().to(formats[1]), sa, sw)


@pytest.mark.parametrize("m", FEW_AND_MANY)
@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, x, v: (y + v).to(F16),
        lambda y, x, v: (y * 0.5).clamp(-448, 448).to(E4M3),
        lambda y, x, v: x + F.relu(y.to(BF16)).square(),
        lambda y, x, v: (y.to(BF16), y > v, (y - x).double()),
        lambda y, x, v: y.to(BF16).t().contiguous(),
        lambda y, x, v: y[:, 32:128] * x[:, :1],
        lambda y, x, v: F.relu(y[:, :96]) * y[:, 96:],
        lambda y, x, v: y.unflatten(-1, (3, 64)) * v[:64],
    ],
)
def test_epilogues_fuse(m, epilogue):
    def fn(a, w, sa, sw, x, v):
        return epilogue(matmul(a, w, sa, sw), x, v)

    assert len(exact(fn, *operands(m, 256, 192), randn(m, 192), randn(192))) == 1


@pytest.mark.parametrize(("m", "n"), [(130, 40), (9001, 1032)])
def test_inputs_arrive_where_the_results_leave(m, n):
    """The third of each finds no room there."""

    def fn(a, w, sa, sw, x, second, third):
        y = matmul(a, w, sa, sw, BF16) + x[:, 8 : n + 8]
        return y * second, y - third, y * x[:, 8 : n + 8]

    assert len(exact(fn, *operands(m, 128, n), randn(m, n + 24), randn(m, n), randn(m, n))) == 1


def test_computed_operands_get_padded_rows():
    def fn(x, w, sa, sw):
        return matmul(x.to(E4M3), w.t().to(E4M3).contiguous(), sa, sw)

    exact(fn, ints(300, 592, dtype=BF16), ints(592, 48, dtype=BF16), *operands(300, 592, 48)[2:])


@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_a_column_major_result_of_many_rows(m):
    def fn(a, w, sa, sw, bias):
        return matmul(a, w, sa, sw, BF16, bias=bias).t().contiguous().t()

    assert len(exact(fn, *operands(m + 11, 256, 200), randn(200))) == 1


@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_two_weights_share_a_kernel(m):
    def fn(a, w, sa, sw, w2, scale):
        return (F.relu(matmul(a, w, sa, sw)) * matmul(a, w2, scale, scale)).to(BF16)

    assert len(exact(fn, *operands(m, 1024, 200), ints(200, 1024), torch.tensor(0.5))) == 1


@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_operands_of_any_layout(m):
    def fn(a, b, sa, sb):
        return (a.float() * sa) @ (b.float() * sb)

    scales = powers_of_two(m + 1, 1)[1:], powers_of_two(1, 96)[:, ::2]
    exact(fn, ints(64, m).t(), ints(64, 48), *scales)
    exact(fn, ints(m * 64 + 1)[1:].view(m, 64), ints(100, 160)[3:51, 32:96].t(), *scales)


@pytest.mark.parametrize("m", FEW_AND_MANY)
def test_all_tokens_but_the_last(m):
    def fn(a, w, sa, sw):
        return F.relu(matmul(a[:-1], w, sa[:-1], sw))

    assert len(exact(fn, *operands(m, 128, 48))) == 1


@pytest.mark.parametrize("m", [1, 2, 8])
def test_prologue(m):
    def fn(x, gamma, w, scale):
        return blocks.linear(blocks.rms_norm(x, gamma), w, scale)

    [kernel] = check(
        fn,
        randn(m, 640),
        randn(640),
        *blocks.weight(320, 640),
        compare=partial(assert_close, decibels=35),
        dynamic=False,
    )
    assert "prologue" in kernel


@pytest.mark.parametrize("m", [1, 20])
def test_matmuls_of_one_input_share_a_launch(m):
    def fn(x, *weights):
        q, scale = blocks.quantize(x)
        ys = [matmul(q, w, scale, s.t(), BF16) for w, s in zip(weights[::2], weights[1::2], strict=True)]
        return ys[0] * 2, ys[1] + x[:, :72], ys[2]

    weights = (tensor for n in (512, 72, 128) for tensor in blocks.weight(n, 1536))
    assert "3 matmuls" in check(fn, randn(m, 1536), *weights)[-1]


def test_prologue_is_exact():
    def fn(x, w, sw):
        scale = x.abs().amax(-1, keepdim=True).float() / 8
        return matmul((x / scale).to(E4M3), w, scale, sw)

    x = ints(6, 384, dtype=BF16) * powers_of_two(6, 1).to(BF16)
    x[:, 7] = x.amax(-1) * 4 / 3
    assert len(exact(fn, x, ints(100, 384), powers_of_two(1, 100), dynamic=False)) == 1


@pytest.mark.parametrize("fn", [blocks.swiglu, blocks.llama_mlp, blocks.gelu_mlp])
@pytest.mark.parametrize("tokens", [(1,), (2, 9), (3, 211)])
def test_mlp_blocks(fn, tokens):
    kernels = check(fn, *blocks.mlp_inputs(fn, tokens, 512, 1408), compare=partial(assert_close, decibels=33))
    assert len(kernels) <= 4


def test_a_weight_gradient_has_a_symbolic_k():
    def fn(grad, x):
        (g, g_scale), (q, q_scale) = blocks.quantize(grad, 0), blocks.quantize(x, 0)
        return torch._scaled_mm(
            g.t().contiguous(), q.t().contiguous().t(), g_scale.view(-1, 1), q_scale, out_dtype=BF16
        )

    check(fn, randn(333, 256), randn(333, 128))
    check(fn, randn(333, 48), randn(333, 128))


def test_other_matmuls_run_in_pytorch():
    kernels = exact(lambda x, w: F.relu(x @ w.t()) * 2, ints(20, 64, dtype=BF16), ints(32, 64, dtype=BF16))
    assert any("PyTorch" in kernel for kernel in kernels)

"""16-bit matmuls of weights that are stored in FP8, on the GPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fp8ir
from tests.backends.cuda import blocks
from tests.backends.cuda.blocks import BF16, E5M2, F16, assert_close, check, exact, ints, powers_of_two, randn

pytestmark = pytest.mark.gpu


def linear(x, w, scale, block=(1, None)):
    return F.linear(x, fp8ir.ops.dequantize(w, scale, block, x.dtype))


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 16, 16), (5, 1360, 37), (16, 4096, 192), (33, 640, 1000), (64, 8320, 64), (128, 2176, 130)]
)
def test_any_shape_is_one_kernel(m, k, n):
    [kernel] = exact(linear, ints(m, k, dtype=BF16), ints(n, k), powers_of_two(n, 1))
    assert "dequantizing" in kernel


@pytest.mark.parametrize("k", [512, 592])
@pytest.mark.parametrize("block", [(None, None), (128, 128), (1, 32)])
def test_any_blocks(block, k):
    grid = [-(-size // (step or size)) for size, step in zip((200, k), block, strict=True)]
    inputs = ints(9, k, dtype=F16), ints(200, k, dtype=E5M2), powers_of_two(*grid)
    [kernel] = exact(partial(linear, block=block), *inputs, dynamic=False)
    assert "dequantizing" in kernel


def test_each_weight_is_rounded_as_written():
    """One-hot tokens read the weights back."""
    w, scale = blocks.weight(96, 128)
    assert len(exact(linear, torch.eye(128, dtype=BF16), w, scale)) == 1
    assert len(exact(lambda x, w, s: x @ (w.to(BF16) / s.to(BF16)).t(), torch.eye(128, dtype=BF16), w, scale)) == 1


def test_what_lies_past_the_end_of_k_does_not_count():
    w = powers_of_two(32, 48).to(blocks.E4M3)
    assert len(exact(lambda x, w: x @ (1 / w.to(BF16)).t(), ints(4, 48, dtype=BF16), w)) == 1


def test_tokens_of_any_layout_and_a_weight_that_is_returned_too():
    def fn(x, w, scale):
        weight = fp8ir.ops.dequantize(w, scale, (1, None), BF16)
        return x.t() @ weight.t(), weight

    kernels = exact(fn, ints(256, 6, dtype=BF16), ints(64, 256), powers_of_two(64, 1), dynamic=False)
    assert not any("PyTorch" in kernel for kernel in kernels)


@pytest.mark.parametrize(("m", "count"), [(1, 2), (20, 3)])
def test_an_mlp(m, count):
    def fn(x, gamma, *weights):
        h = blocks.rms_norm(x, gamma).to(x.dtype)
        return x + linear(F.silu(linear(h, *weights[:2])) * linear(h, *weights[2:4]), *weights[4:])

    inputs = blocks.mlp_inputs(blocks.llama_mlp, (m,), 512, 1408)
    assert len(check(fn, *inputs, compare=partial(assert_close, decibels=42))) == count


def test_many_tokens_go_to_pytorch():
    assert any("PyTorch" in kernel for kernel in check(linear, randn(300, 256), *blocks.weight(64, 256)))

"""Layouts never change values. Square shapes hide a mistaken axis from every shape check."""

import torch.nn.functional as F

from tests.backends.cuda.blocks import E4M3, F32, ints, powers_of_two, randn
from tests.cases.harness import activations, close, codes, dequantized_mm, exact, scaled_mm, scales
from tests.reference.harness import saturated


@exact
def test_a_column_major_input():
    return lambda x, s: saturated(x.float() / s), activations(48, 48).t(), powers_of_two(48, 1)


@exact
def test_strided_broadcast_and_overlapping_inputs():
    inputs = randn(96, 97)[::2, 1::2], randn(1, 48).expand(48, 48), randn(95).unfold(0, 48, 1)
    return lambda x, y, z: saturated((x * y + z).float()), *inputs


@exact
def test_a_cast_beside_its_transpose():
    def fn(x, scale):
        q = saturated(x.float() / scale)
        return q, q.t().contiguous()

    return fn, activations(130, 130), scales(1, 130)


@exact
def test_scales_of_square_blocks_follow_a_transpose():
    def fn(x):
        blocks = x.t().float().reshape(2, 128, 2, 128)
        scale = blocks.abs().amax((1, 3), keepdim=True) / 256
        return (blocks / scale).to(E4M3).reshape(256, 256), scale.reshape(2, 2)

    return fn, activations(256, 256)


@exact
def test_contiguous_but_misaligned():
    a, w = ints(16 * 64 + 1)[1:].view(16, 64), ints(32 * 64 + 3)[3:].view(32, 64)
    return dequantized_mm, a, w, powers_of_two(17, 1)[1:], powers_of_two(1, 33)[:, 1:]


@exact
def test_square_row_and_column_scales():
    return (
        lambda *args: scaled_mm(*args, F32),
        ints(144, 144),
        ints(144, 144),
        powers_of_two(144, 1),
        powers_of_two(1, 144),
    )


@exact
def test_a_matrix_times_its_own_transpose():
    return lambda q, s: (q.float() * s) @ (q.float() * s).t(), ints(48, 48), powers_of_two(48, 1)


@close
def test_a_transpose_moves_the_scales_onto_k():
    def fn(a, scale_a, b, scale_b):
        return (a.float() * scale_a).t() @ (b.float() * scale_b)

    return fn, codes(64, 64), scales(64, 1), codes(64, 64), scales(64, 1)


@close
def test_ops_whose_kernels_ignore_their_operands_order():
    def fn(x):
        return (2**x).view(-1), F.logsigmoid(x).view(-1) if x.is_cpu else F.logsigmoid(x)

    return fn, randn(24, 40, dtype=F32).t()

"""The rows skeleton on the GPU: pointwise work, views and reductions."""

import pytest
import torch
import torch.nn.functional as F

from tests.backends.cuda.blocks import (
    BF16,
    E4M3,
    F16,
    F32,
    check,
    exact,
    ints,
    norm_quantize,
    quantize,
    randn,
    rms_norm,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "shape",
    [
        (1, 4096),
        (16, 4096),
        (700, 4096),
        (300, 14336),
        (33, 7),
        (5, 1368),
        (9, 1001),
        (2, 3, 768),
        (3, 200_000),
        (70, 32_768),
        (70, 20_000),
        (2, 50_304),
    ],
)
def test_norm_with_quantize_is_one_kernel(shape):
    assert len(check(norm_quantize, randn(*shape), randn(shape[-1]))) == 1


@pytest.mark.parametrize("rows", [3, 1200])
def test_residual_norm_smoothing_and_extra_outputs_are_one_kernel(rows):
    def fn(x, residual, gamma, smooth):
        total = x + residual
        y = rms_norm(total, gamma)
        q, scale = quantize(y * smooth)
        return q, scale.reciprocal().squeeze(-1), total, y.to(F16)

    assert len(check(fn, randn(rows, 4096), randn(rows, 5000)[:, 8:4104], randn(4096), randn(4096, dtype=F32))) == 1


def test_layer_norm():
    assert len(check(lambda x, g, b: F.layer_norm(x, (768,), g, b), randn(50, 768) + 3, randn(768), randn(768))) == 1


def test_quantize_is_exact_with_zero_tiny_and_nan_rows():
    x = randn(40, 256, dtype=F32)
    x[0], x[1], x[2, 5], x[3, 7], x[4], x[5, :100] = 0.0, -0.0, float("nan"), float("inf"), x[4] * 1e-38, -0.0
    exact(quantize, x)


def test_gated_activation_with_group_scales_is_one_kernel():
    def fn(x):
        gate, up = x.chunk(2, -1)
        q, scale = quantize((F.relu(gate) * up).unflatten(-1, (-1, 128)))
        return q.flatten(-2), scale.squeeze(-1)

    assert len(exact(fn, randn(37, 2 * 896))) == 1


@pytest.mark.parametrize("dim", [None, 0])
@pytest.mark.parametrize("shape", [(70, 48), (600, 520), (5001, 72), (2500, 1600), (70, 49), (2500, 1602)])
def test_tensor_and_column_scales(shape, dim):
    exact(lambda x: quantize(x, dim), randn(*shape))


@pytest.mark.parametrize("shape", [(208, 136), (333, 50), (333, 136), (208, 301), (260, 132)])
def test_cast_with_transpose(shape):
    def fn(x):
        q, scale = quantize(x, None)
        return q, q.t().contiguous(), scale

    exact(fn, randn(*shape))


@pytest.mark.parametrize("shape", [(496, 200), (1000, 512), (5008, 1000), (13001, 520), (30, 99), (2001, 516)])
@pytest.mark.parametrize("dynamic", [None, False])
def test_columns_are_quantized_into_the_transposed_layout_by_one_kernel(shape, dynamic):
    def fn(x):
        q, scale = quantize(x, 0)
        return q.t().contiguous(), scale

    assert len(exact(fn, randn(*shape), dynamic=dynamic)) == 1


@pytest.mark.parametrize(
    ("dtype", "reduction", "kernels"), [(BF16, "sum", 1), (F32, "sum", 1), (E4M3, "sum", 1), (BF16, "amax", 2)]
)
def test_long_columns_of_several_inputs(dtype, reduction, kernels):
    def fn(x, y, by_row):
        z = x.float() * y.float() * by_row
        return z - getattr(z, reduction)(0)

    inputs = ints(4500, 576, dtype=dtype), ints(4500, 576, dtype=BF16), ints(4500, 1, dtype=F32)
    assert len(exact(fn, *inputs)) == kernels


@pytest.mark.parametrize(
    ("shape", "group"),
    [((5, 5120), 128), ((700, 384), 32), ((9000, 256), 128), ((4100, 512), 256), ((2, 300_032), 128)],
)
def test_norm_with_group_scales_is_one_kernel(shape, group):
    def fn(x, gamma):
        q, scale = quantize(rms_norm(x, gamma).unflatten(-1, (-1, group)))
        return q.flatten(-2), scale.squeeze(-1).t().contiguous()

    assert len(check(fn, randn(*shape), randn(shape[-1]))) <= (1 if shape[1] < 2**18 else 3)


def test_square_blocks_are_one_kernel():
    def fn(x):
        q, scale = quantize(x.view(2, 128, 3, 128), (1, 3))
        return q.view(256, 384), scale

    assert len(exact(fn, randn(256, 384))) == 1


@pytest.mark.parametrize(
    "dtypes",
    [[torch.bool, torch.int8], [F16, torch.int32], [torch.float64], [torch.float64, torch.int64]],
    ids=str,
)
@pytest.mark.parametrize("shape", [(131, 67), (2, 136, 67), (3, 65, 264)])
def test_ragged_transposes_of_several_results(dtypes, shape):
    def fn(x, y):
        return [(x + y.mT).to(dtype).mT.contiguous() for dtype in dtypes], x + 1

    exact(fn, ints(*shape, dtype=F32), ints(*shape, dtype=BF16).mT.contiguous())


@pytest.mark.parametrize("shape", [(1301, 1001), (1304, 1001), (1301, 1002), (2_000_003,), (2_000_000,)])
def test_a_large_tensor_need_not_hold_whole_runs(shape):
    exact(lambda x, y, v: (x * v + y).to(E4M3), randn(*shape), randn(2, *shape)[1], randn(shape[-1]))


def test_a_permutation_of_many_axes():
    exact(lambda x: (x + 1).permute(2, 0, 3, 1).contiguous(), randn(3, 40, 5, 24))


def test_tensors_of_many_sizes_share_a_launch():
    def fn(scales, *tensors):
        pieces = [(tensor.float() * scales[i]).to(BF16) for i, tensor in enumerate(tensors)]
        return pieces, torch.cat([tensor.flatten().float() * scales[i] for i, tensor in enumerate(tensors)])

    tensors = ints(16, 32), ints(640, 128), ints(7, 9), ints(16, 32), ints(3000)
    assert len(exact(fn, randn(5, dtype=F32), *tensors)) == 1


def test_reduction_of_a_long_vector():
    exact(lambda x: (x.amax(), x.amin(), x.sum()), ints(1_000_003, dtype=F32))


def test_integer_and_float64_reductions():
    exact(
        lambda i, d: (i.amax(-1), i.sum(-1), d.amin(-1), d.sum(-1)),
        torch.randint(-99, 99, (9, 300)),
        ints(9, 300).double(),
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t(),
        lambda x: x[1:, 3:],
        lambda x: x[::2, ::3],
        lambda x: x[:1].expand(20, 64),
        lambda x: x.flatten()[1:-63].view(47, 64),
    ],
)
def test_inputs_of_any_layout(view):
    x = view(randn(48, 64))
    exact(lambda x: (x * 2 + 1, quantize(x)), x)


def test_views_and_concatenation_inside_a_kernel():
    def rotary(x, cos, sin):
        heads = x.unflatten(-1, (4, 64))
        turned = torch.cat([-heads[..., 32:], heads[..., :32]], -1)
        return heads * cos[:, None] + turned * sin[:, None]

    assert len(exact(rotary, randn(11, 256), randn(11, 64), randn(11, 64))) == 1


def test_padded_groups():
    def fn(x):
        q, scale = quantize(F.pad(x, (0, 64)).unflatten(-1, (3, 128)))
        return q.flatten(-2)[:, :320].contiguous(), scale

    exact(fn, randn(6, 320))


def test_block_scales_with_a_partial_block():
    exact(
        lambda q, s: (q.float() * s.repeat_interleave(128, 1)[:, :320]).to(BF16), ints(6, 320), randn(6, 3, dtype=F32)
    )


def test_a_long_chain_is_cut_into_several_kernels():
    def fn(x):
        for _ in range(150):
            x = x * 0.99 + 0.5
        return x

    assert 1 < len(exact(fn, randn(8, 64))) <= 5


def test_empty_tensors():
    exact(lambda x, g: norm_quantize(x, g), randn(0, 64), randn(64))
    exact(lambda x: x.float().sum(-1), randn(5, 0))


def test_constants_and_sizes_as_values():
    exact(lambda x: (torch.full((3, 5), 2.5, device=x.device), x * x.shape[0], x.float().to(E4M3).t()), randn(6, 8))

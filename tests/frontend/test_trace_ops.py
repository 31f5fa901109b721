"""Each ATen rule against eager PyTorch. The numpy backend defines what a graph means, so it is the judge."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fp8ir
from fp8ir.ir import Constant, Map

E4M3, E5M2, BF16, F16, F32, F64 = (
    torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32, torch.float64
)  # fmt: skip


def both(fn, *args):
    got = fp8ir.compile(fn, backend="numpy", strict=True)(*args)
    return zip(tree_leaves(got), tree_leaves(fn(*args)), strict=True)


def assert_exact(fn, *args):
    for got, want in both(fn, *args):
        assert got.dtype == want.dtype
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)


def special(dtype, device="cpu"):
    x = torch.randn(16, 64) * 3
    x[0, :6] = torch.tensor([0.0, -0.0, float("inf"), -float("inf"), float("nan"), 0.1])
    return x.to(device, dtype)


def scalar(x, value=0.1234567, dtype=F32):
    return torch.tensor(value, dtype=dtype, device=x.device)


EXACT = {
    "numbers": lambda x: (x + 0.1234567, x - 0.1234567, 0.1234567 - x, x * 0.1234567, x / 0.1234567, 0.3 / x, x / 448),
    "scalar_tensors": lambda x: (x + scalar(x), x * scalar(x), scalar(x) * x, x / scalar(x), scalar(x) / x),
    "host_scalars": lambda x: (x + torch.tensor(0.1234567), torch.tensor(0.1234567) * x, x / torch.tensor(0.1234567)),
    "f64_scalar": lambda x: (x * scalar(x, dtype=F64), x + scalar(x, dtype=F64)),
    "mixed_dtypes": lambda x: (x + x.half(), x * x.double(), x + (x > 0), x * ((x > 0) * 257), (x > 0) / 3),
    "sizes_as_numbers": lambda x: (x * x.shape[0], x / (x.shape[0] + 1)),
    "compare": lambda x: (x > 0.1, x == 0.1, x <= -x, x != x, x >= scalar(x)),
    "logic": lambda x: ((x > 0) & (x < 1), ~(x > 0), (x > 0) + (x > 1), x.logical_not(), x.logical_or(x > 1)),
    "clamp": lambda x: (x.clamp(-1.1, 1.1), x.clamp(min=0.1), x.clamp_max(0.1), x.clip(x[1], x[2]), F.relu6(x)),
    "select": lambda x: (torch.where(x > 0, x, 0.1), torch.where(x > 0, 1, 0), x.masked_fill(x > 1, 0.1), x.relu()),
    "powers": lambda x: (x**2, x**3, x**-1, x.square(), x.reciprocal()),
    "rounding": lambda x: (x.floor(), x.ceil(), x.round(), x.trunc(), x.abs(), -x, x.sign()),
    "not_finite": lambda x: (x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num(), x.nan_to_num(1, 2, 3)),
    "casts": lambda x: [(x * 200).to(dtype) for dtype in (E4M3, E5M2, BF16, F16, F32, F64, torch.bool)],
    "leaky_relu": lambda x: F.leaky_relu(x, 0.1234567),
    "extremes": lambda x: (x.amax(-1), x[1:].amin(), x.max(1, keepdim=True)[0], x[1:].max(), *x.aminmax(dim=0)),
    "any_and_all": lambda x: ((x > 8).any(-1), (x > -8).all(), (x > 0).sum(-1)),
}


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_roundings_are_eagers(name, dtype, device):
    assert_exact(EXACT[name], special(dtype, device))


MOVES = {
    "views": lambda x: (x.t(), x.view(-1, 8, 8).permute(2, 0, 1), x.t().reshape(-1), x[None, :, None], x.mT.flatten()),
    "slices": lambda x: (x[1:], x[:, 3:-3:2], x[-1], x[:, -1], x[-4:, 100:], x[:1000], x.narrow(1, 8, 8)),
    "pieces": lambda x: (*x.chunk(3, -1), *x.split([8, 56], 1), *x.view(-1, 2, 32).unbind(1), *x.split(5)),
    "joins": lambda x: (torch.cat([x, x[:3]]), torch.stack([x, -x], -1), torch.cat([x, x.float(), x[:, :0]], 1)),
    "pads": lambda x: (F.pad(x, (0, 64)), F.pad(x, (3, -2, 1, 1), value=1.5)),
    "repeats": lambda x: (x.repeat_interleave(3, 1), x.repeat(2, 1, 2), x[:, :1].expand(-1, 5), x.repeat_interleave(2)),
    "fp8_copies": lambda x: (x.to(E4M3).t().clone(memory_format=torch.contiguous_format).t(), x.to(E5M2).clone()),
    "new_tensors": lambda x: (
        torch.zeros_like(x), x.new_ones(x.shape[0], 2), torch.full((2, 3), 0.1), torch.scalar_tensor(2),
        torch.tensor([1.5, 2.5]), torch.zeros(0, 4), torch.full_like(x, 3, dtype=E4M3),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MOVES)
def test_data_movement(name):
    assert_exact(MOVES[name], special(BF16))


def test_narrowing_rounds_as_often_as_this_version_of_pytorch(device):
    above_ties = [1 + 2.0**-bits + 2.0**-40 for bits in (3, 4, 8, 11)]
    x = torch.tensor([above_ties * 16], dtype=F64, device=device)
    assert_exact(lambda x: [x.to(dtype) for dtype in (BF16, F16, E4M3, E5M2)], x)
    assert_exact(lambda x: x.to(BF16), torch.full((1, 64), 2**30 + 2**22 + 1, device=device))


def test_a_norm_drops_an_axis_of_one_element(device):
    assert_exact(lambda x: (x.norm(dim=-1), x[:, None].norm(1, (-1, -2))), torch.arange(4.0, device=device)[:, None])


def test_integers_wrap():
    x = torch.tensor([[0, 1, 127, 200, 255]], dtype=torch.uint8)
    assert_exact(lambda x: (x + 100, x * x, x - 1, ~x, x.to(torch.int8), x.sum(), x**2), x)


CLOSE = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "softplus": lambda x: F.softplus(x, 2.0, 5.0),
    "mish": F.mish,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "elu": lambda x: (F.elu(x, 0.5), F.selu(x), F.celu(x, 2.0)),
    "logsigmoid": F.logsigmoid,
    "glu": F.glu,
    "powers": lambda x: (x.abs() ** 0.5, x.abs() ** 1.7, 2**x, x**-2),
    "alpha": lambda x: (torch.add(x, x[0], alpha=0.5), torch.addcmul(x, x, x, value=2), x.addcdiv(x, x.abs() + 1)),
    "softmax": lambda x: (x.softmax(-1), x.softmax(0, dtype=F64).to(x.dtype)),
    "moments": lambda x: (x.sum(0), x.mean(-1), x.var(-1), x.std(0, unbiased=False), *torch.var_mean(x, -1)),
    "norms": lambda x: (x.norm(dim=-1), torch.linalg.vector_norm(x, float("inf")), F.normalize(x)),
    "logsumexp": lambda x: x.logsumexp(-1),
    "rms_norm": lambda x: (F.rms_norm(x * 1e-3, (64,), x[0]), F.rms_norm(x.view(-1, 8, 8), (8, 8), eps=0.1)),
    "layer_norm": lambda x: (F.layer_norm(x, (64,), x[0], x[1]), F.layer_norm(x, (64,), None, x[1])),
    "products": lambda x: (x @ x.t(), F.linear(x, x, x[0, :16]), x @ x[0], x.view(2, 8, 64) @ x.view(2, 64, 8)),
    "addmm": lambda x: torch.addmm(x[:, :16], x, x.t(), beta=0.5, alpha=2),
    "einsum": lambda x: torch.einsum("bik,jk->bij", x.view(2, 8, 64), x),
}


@pytest.mark.parametrize("name", CLOSE)
def test_formulas_are_eagers(name):
    for got, want in both(CLOSE[name], torch.randn(16, 64, dtype=F64) * 3):
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("name", CLOSE)
def test_formulas_round_where_eager_does(name):
    """An extra or a missing bf16 rounding would move a quarter of the values; f32's last bit moves very few."""
    for got, want in both(CLOSE[name], torch.randn(16, 64, dtype=BF16)):
        assert got.dtype == want.dtype
        assert (got != want).sum() <= 0.01 * want.numel()


@pytest.mark.parametrize(("place", "fn", "number"), [("cpu", "div", 448.0), ("meta", "mul", 1 / 448)])
def test_only_a_gpu_divides_by_a_number_with_its_reciprocal(place, fn, number):
    [result] = fp8ir.trace(lambda x: x / 448.0, torch.empty(4, 8, device=place)).results
    assert isinstance(result, Map) and result.fn == fn
    assert isinstance(result.args[1], Constant) and result.args[1].value == number

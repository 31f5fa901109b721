"""Gradients flow through a compiled function as through the function itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import fp8ir
from fp8ir import ops
from fp8ir.dynamo import Backend
from tests.dynamo.harness import cases

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return -gradient * weight, -(gradient * x).sum(0)


def with_a_write(x, w):
    y = x * w
    y.mul_(x)
    return y.relu_()


def attends(x, w):
    heads = (x * w).view(1, -1, 2, 8).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True)


FUNCTIONS = {
    "norms": lambda x, w: F.gelu(F.rms_norm(x, [16], w)) + F.silu(F.layer_norm(x, [16], w, w)).softmax(-1),
    "views": lambda x, w: torch.cat([-x[:, 8:], x[:, :8]], 1).t() * w[:, None] + x[:, 3],
    "detach": lambda x, w: x + (x.round() * w - x).detach() + w.detach(),
    "custom": Reversed.apply,
    "write": with_a_write,
    "dropout": lambda x, w: F.dropout(x * w) * torch.rand_like(x),
    "attention": attends,
    "dequantize": lambda x, w: x * ops.dequantize(x.detach().to(torch.float8_e4m3fn), w.view(1, 16)[:, :2], (None, 8)),
}


def gradients(fn, x, weight):
    torch.manual_seed(1)
    result = fn(x)
    gradient = torch.randn(result.shape, device=x.device)
    return result, torch.autograd.grad(result, (x, weight), gradient, allow_unused=True), torch.rand(1, device=x.device)


@pytest.mark.parametrize(("name", "device"), cases(FUNCTIONS, on_gpu=["dropout", "attention"]))
def test_gradients_are_eagers_at_any_size(name, device):
    weight = nn.Parameter(torch.randn(16, device=device))

    calls = []

    def fn(x):
        calls.append(type(x) is torch.Tensor)
        return FUNCTIONS[name](x, weight)

    fast = fp8ir.compile(fn)
    for rows in 5, 7:
        x = torch.randn(rows, 16, device=device, requires_grad=True)
        assert_close(gradients(fast, x, weight), gradients(fn, x, weight), atol=1e-4, rtol=1e-4)
    assert len(fast.traces) == len(fast.backward_plans) == 1
    assert sum(calls) == 2  # only the references ran on real tensors


def test_a_module_trains_and_has_one_forward_plan():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    fast = fp8ir.compile(layer, strict=True)
    (fast(x) + layer(x)).sum().backward()
    assert_close(layer.weight.grad, 2 * x.sum(0).expand(8, 8))
    with torch.no_grad():
        assert not fast(x).requires_grad
    with torch.inference_mode():
        assert_close(fp8ir.compile(layer)(x * 2), layer(x * 2))
    assert not fp8ir.compile(torch.no_grad()(layer.forward))(x).requires_grad
    assert len(fast.plans) == 1


def test_results_may_go_unused_or_have_no_gradient():
    x = torch.ones(2, 2, requires_grad=True)
    _, same, triple, _ = fp8ir.compile(lambda x, by: (x * 2, x, by["a"] * x, x > 0))(x, {"a": 3})
    (same + triple).sum().backward()
    assert x.grad.eq(4).all()


def test_the_backward_pass_sees_the_state_of_its_forward_pass():
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    fast, first = fp8ir.compile(lambda x: layer(x) * layer.factor), layer.bias
    layer.factor = 2
    total = fast(x)
    layer.factor, layer.bias = 5, nn.Parameter(torch.zeros(2))
    (total + fast(x)).sum().backward()
    assert (first.grad.tolist(), layer.bias.grad.tolist(), layer.factor) == ([2, 2], [5, 5], 5)


def test_a_hook_runs_once_for_each_backward_pass():
    weight = nn.Parameter(torch.ones(2))
    weight.register_hook(lambda gradient: gradient * 10)
    fast = fp8ir.compile(lambda x: x * weight)
    for _ in range(2):
        fast(torch.ones(1, 2)).sum().backward()
    assert weight.grad.eq(20).all()


def test_captured_tensors_that_depend_on_each_other_count_once():
    weight = nn.Parameter(torch.ones(2))
    doubled = weight * 2
    fp8ir.compile(lambda x: x * weight + doubled)(torch.ones(1, 2)).sum().backward()
    assert weight.grad.eq(3).all()


def test_a_changed_input_is_an_error():
    weight = nn.Parameter(torch.ones(2))
    result = fp8ir.compile(lambda x: x * weight.square())(torch.ones(1, 2))
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_gradients_have_gradients():
    weight = nn.Parameter(torch.randn(3, dtype=torch.float64))
    x = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(fp8ir.compile(lambda x: (x * weight).sin() * x), x)


def test_forward_mode_and_function_transforms_see_the_function():
    fast, x = fp8ir.compile(lambda x: x * x), torch.full((2, 2), 3.0)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(fast(forward_ad.make_dual(x, torch.ones(2, 2)))).tangent.eq(6).all()
    assert torch.func.grad(lambda x: fast(x).sum())(x).eq(6).all()


def test_the_backward_pass_repeats_autocast():
    layer, x = nn.Linear(16, 16), torch.randn(4, 16, requires_grad=True)
    found = []
    for fn in layer, fp8ir.compile(layer):
        with torch.autocast("cpu", torch.bfloat16):
            result = fn(x)
        found.append(torch.autograd.grad(result.float().sum(), (x, layer.weight)))
    assert_close(*found)


def test_grad_mode_may_be_switched_on_inside():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.no_grad():
        assert fp8ir.compile(torch.enable_grad()(lambda x: x * 2))(x).requires_grad


def test_a_graph_has_no_gradients_and_says_so():
    x = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(fp8ir.Fp8irError, match="gradients do not flow through a Graph"):
        (fp8ir.compile(fp8ir.trace(torch.sin, x))(x) + x).sum().backward()


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_a_training_layer_runs_its_gradients_in_fp8(recipe):
    layer = nn.Sequential(nn.Linear(128, 256))
    fp8ir.quantize_model(layer, recipe, training=True, head=True, progress=False)
    fast, x = fp8ir.compile(layer, strict=True), torch.randn(128, 128, requires_grad=True)
    assert_close(gradients(fast, x, layer[0].weight), gradients(layer, x, layer[0].weight), atol=2e-2, rtol=2e-3)
    assert str(fast.backward_plans[0].graph).count("= matmul") == 2


@pytest.mark.parametrize("wrap", [lambda fn: fn, fp8ir.compile, torch.compile(backend=Backend())])
def test_gradients_are_refused_where_they_would_be_rounded_to_fp8(wrap):
    def fn(x, weight):
        codes, scale = ops.quantize(x)
        return ops.scaled_matmul(codes, weight, scale, 1.0).float() + x

    result = wrap(fn)(torch.randn(4, 16, requires_grad=True), torch.randn(16, 16).to(torch.float8_e4m3fn))
    with pytest.raises(fp8ir.Fp8irError, match="gradients do not flow through FP8 codes"):
        result.sum().backward()

import copy

import pytest
import torch
from torch import nn

import fp8ir
from fp8ir import Fp8irError, ops
from fp8ir.models import Fp8Experts, Fp8GroupedLinear, Fp8Linear, Scheme
from fp8ir.models.scheme import RECIPES, ROW, TENSOR
from tests.models import tiny

SCHEMES = {
    "rows": Scheme(),
    "tensor": Scheme(TENSOR, TENSOR, fast_accum=True),
    "blocks": Scheme((128, 128), (1, 128), power_of_two=True),
    "odd blocks": Scheme((24, 40), (1, 32)),
    "bounded": Scheme(input_amax_bound=1.5),
    "static": Scheme(TENSOR, TENSOR),
    "weight only": Scheme((128, 128), None),
}


def rounded_input(x, scheme, static):
    if scheme.input_block is None:
        return x.float()
    if scheme.input_amax_bound:
        static = x.float().abs().amax(1, keepdim=True).clamp(max=scheme.input_amax_bound) / x.new_tensor(448).float()
    codes, scale = ops.quantize(x, scheme.input_block, scale=static, power_of_two=scheme.power_of_two)
    return ops.dequantize(codes, scale, scheme.input_block)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_a_layer_built_from_codes_multiplies_their_values(name, scale_dtype, device):
    scheme, static = SCHEMES[name], torch.tensor([0.004], device=device) if name == "static" else None
    codes, scale = ops.quantize(torch.randn(150, 200, device=device), scheme.weight_block, scale_dtype=scale_dtype)
    bias = torch.randn(150, device=device).bfloat16()
    layer = Fp8Linear(codes, scale, scheme, bias, static)
    assert layer.codes.data_ptr() == codes.data_ptr() and layer.weight_scale is scale
    for tokens in 17, 1:
        x = torch.randn(tokens, 200, device=device).bfloat16()
        expected = rounded_input(x, scheme, static) @ ops.dequantize(codes, scale, scheme.weight_block).t() + bias
        assert tiny.snr(layer(x), expected) > 48  # bf16's own rounding gives 55


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_traces_whole(name):
    scheme, static = SCHEMES[name], torch.tensor(0.004) if name == "static" else None
    layer = Fp8Linear(*ops.quantize(torch.randn(150, 200), scheme.weight_block), scheme, torch.randn(150), static)
    fast = fp8ir.compile(layer, strict=True)
    with torch.no_grad():
        for x in torch.randn(2, 5, 200), torch.randn(3, 1, 200):
            assert tiny.snr(fast(x), layer(x)) > 100
    assert len(fast.traces) == 1


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("training", [False, True])
def test_any_size_runs(recipe, training, device):
    for features, shape in (1, (1,)), (3, (0, 3)), (33, (2, 0, 33)), (129, (2, 1, 3, 129)):
        original, x = nn.Linear(features, 5, device=device), torch.randn(shape, device=device, requires_grad=True)
        layer = fp8ir.quantize_model(copy.deepcopy(original), recipe, training=training)
        torch.testing.assert_close(layer(x), original(x), atol=0.1, rtol=0)
        layer(x).sum().backward()
        assert x.grad.shape == shape
        assert torch.equal(layer(x * 0), original(x * 0))


@pytest.mark.parametrize("options", [{}, {"weight_only": True}, {"training": True}])
def test_autocast_sets_the_dtype(options, device):
    layer = fp8ir.quantize_model(nn.Linear(32, 16, device=device), **options)
    x = torch.randn(4, 32, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert torch.equal(y, layer(x.bfloat16()))
    y.sum().backward()
    assert x.grad.dtype is layer.bias.grad.dtype is torch.float32


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda w, s: Fp8Linear(w.float(), s, Scheme()), "weight is f32"),
        (lambda w, s: Fp8Linear(w, s.t(), Scheme()), r"weight_scale is f32\[1,4\].*\[4,1\]"),
        (lambda w, s: Fp8Linear(w, s, Scheme(), torch.ones(3)), "bias is f32"),
        (lambda w, s: Fp8Linear(w, s, Scheme(ROW, TENSOR), None, torch.ones(2)), "input_scale is f32"),
        (lambda w, s: Fp8Linear(w, s, Scheme(), None, torch.ones(1)), "input_scale covers a whole input"),
        (lambda w, s: Fp8Linear(w, s, Scheme())(torch.ones(2, 4)), r"8 features, not f32\[2,4\]"),
        (lambda w, s: Fp8Linear(w, s, Scheme())(w), "not e4m3"),
    ],
)
def test_misfits_are_refused(make, message):
    with pytest.raises(Fp8irError, match=message):
        make(*ops.quantize(torch.randn(4, 8)))


@pytest.mark.parametrize("name", tiny.MIXTURES)
@pytest.mark.parametrize("options", [{}, {"weight_only": True}, {"training": True}, {"recipe": "blockwise"}])
def test_experts_route_as_the_original_does(name, options, device):
    original, (x, index, weights) = tiny.experts(name, device)
    experts = fp8ir.quantize_model(copy.deepcopy(original), **options)
    results = []
    for module in experts, original:
        y = module(x, index, weights)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, weights])])
    assert min(tiny.snr(*pair) for pair in zip(*results, strict=True)) > 18
    assert tiny.snr(results[0][0], results[1][0]) > 22
    with torch.no_grad():
        assert tiny.snr(fp8ir.compile(experts, "torch")(x, index, weights), results[0][0]) > 40


def test_choices_of_other_ranks_experts_add_nothing():
    experts, (x, index, weights) = tiny.experts("qwen3_moe", "cpu")
    fp8ir.quantize_model(experts)
    assert torch.equal(experts(x, index.where(index > 0, 4), weights), experts(x, index, weights * (index > 0)))


def test_each_expert_has_its_own_static_scale():
    experts, (x, index, weights) = tiny.experts("qwen3_moe", "cpu")
    scheme, static = Scheme(ROW, TENSOR), torch.tensor([0.002, 0.004, 0.008, 0.016])
    up, down = (Fp8GroupedLinear(*ops.quantize(w.detach()), scheme, static) for w in experts.parameters())
    Fp8Experts.adopt(experts, up, down)

    def one(layer, expert):
        return Fp8Linear(layer.codes[expert], layer.weight_scale[expert], scheme, None, static[expert])

    every = torch.stack([one(down, e)(experts.gating(experts, one(up, e)(x))) for e in range(4)], 1)
    expected = (every.take_along_dim(index[..., None], 1) * weights[..., None]).sum(1)
    assert tiny.snr(experts(x, index, weights), expected) > 60


def test_no_block_spans_gate_and_up():
    experts = fp8ir.quantize_model(tiny.experts("qwen3_moe", "cpu")[0], "blockwise")
    assert experts.gate_up_proj.scheme.weight_block == (16, 128) and experts.down_proj.scheme.weight_block == (128, 128)


@pytest.mark.parametrize("recipe, quantizers", [("rowwise", 1), ("blockwise", 1), ("tensorwise", 3)])
def test_on_an_h100_three_projections_quantize_once_and_copy_nothing(recipe, quantizers):
    with torch.device("meta"), torch.no_grad():
        layers = fp8ir.quantize_model(nn.ModuleList(nn.Linear(2048, n) for n in (2048, 512, 512)).bfloat16(), recipe)
        many, few = (
            fp8ir.explain(lambda x: [layer(x) for layer in layers], torch.empty(1, tokens, 2048).bfloat16())
            for tokens in (4096, 1)
        )
    assert sum(step.count for step in many.steps if "gemm" not in step.name) <= quantizers
    assert sum(step.count for step in few.steps if "gemm" in step.name) == 1
    assert not [x for report in (many, few) for x in report.findings if x.kind in ("copy", "pad", "fallback")]


@pytest.mark.parametrize("recipe", RECIPES)
def test_on_an_h100_experts_are_two_grouped_matmuls(recipe):
    experts, inputs = tiny.experts("qwen3_moe", "meta")
    with torch.no_grad():
        report = fp8ir.explain(fp8ir.quantize_model(experts, recipe), *inputs)
    assert sum(step.count for step in report.steps if "grouped" in step.name) == 2
    assert report.pytorch_steps <= 2 and not [x for x in report.findings if x.kind in ("copy", "pad")]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("training", [False, True])
def test_an_uncompiled_layer_uses_fp8_tensor_cores(recipe, training):
    layer = fp8ir.quantize_model(nn.Linear(200, 150, False).cuda().bfloat16(), recipe, training=training)
    x = torch.randn(17, 200).cuda().bfloat16().requires_grad_(training)
    layer(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = layer(x)
        if training:
            y.sum().backward()
    assert sum(event.name == "aten::_scaled_mm" for event in profile.events()) >= (3 if training else 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, recipe", [("qwen3_moe", "rowwise"), ("qwen3_moe", "blockwise"), ("gpt_oss", "tensorwise")]
)
def test_generated_kernels_run_experts(name, recipe):
    experts, (x, index, weights) = tiny.experts(name, "cuda")
    fp8ir.quantize_model(experts.bfloat16(), recipe)
    with torch.no_grad():
        inputs = x.bfloat16(), index, weights.bfloat16()
        assert tiny.snr(fp8ir.compile(experts, "cuda")(*inputs), experts(*inputs)) > 35

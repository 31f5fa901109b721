import copy

import pytest
import torch
from torch import nn

import fp8ir
from benchmarks.model_accuracy import training_loss
from fp8ir import ops
from fp8ir.models import converted_share
from fp8ir.models.scheme import RECIPES
from tests.models import tiny

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The gradient's format, and the blocks of activations and of weights along an axis that is summed.
BLOCKS = {
    "rowwise": (E4M3, (1, None), (1, None)),
    "tensorwise": (E5M2, (None, None), (None, None)),
    "blockwise": (E4M3, (1, 128), (128, 128)),
}


def rounded(x, block, dtype=E4M3):
    return ops.dequantize(*ops.quantize(x.detach(), block, dtype), block)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_three_products_are_in_fp8(recipe, dtype, device):
    grad_dtype, block, weight_block = BLOCKS[recipe]
    layer = fp8ir.quantize_model(nn.Linear(200, 150).to(device, dtype), recipe, training=True)
    x, grad = torch.randn(140, 200).to(device, dtype).requires_grad_(), torch.randn(140, 150).to(device, dtype)
    y, w = layer(x), layer.weight
    y.backward(grad)
    assert tiny.snr(y, rounded(x, block) @ rounded(w, weight_block).t() + layer.bias) > 50
    assert tiny.snr(x.grad, rounded(grad, block, grad_dtype) @ rounded(w.t(), weight_block).t()) > 50
    assert tiny.snr(w.grad, rounded(grad.t(), block, grad_dtype) @ rounded(x.t(), block).t()) > 50
    assert torch.equal(layer.bias.grad, grad.sum(0))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", ["gpt2", "t5", *tiny.MIXTURES])
def test_every_parameter_keeps_its_place_and_gets_its_gradient(name, recipe):
    original = tiny.model(name, **({"num_experts_per_tok": 4} if name in tiny.MIXTURES else {}))
    model = copy.deepcopy(original)
    before = {key: id(parameter) for key, parameter in model.named_parameters()}
    fp8ir.quantize_model(model, recipe, training=True)
    assert {key: id(parameter) for key, parameter in model.named_parameters()} == before
    inputs = tiny.inputs(model)
    for each in model, original:
        each(**inputs, labels=inputs["input_ids"]).loss.backward()
    pairs = [(a.grad, b.grad) for a, b in zip(model.parameters(), original.parameters(), strict=True) if a.dim() > 1]
    assert 10 < min(tiny.snr(*pair) for pair in pairs) < 40


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_a_trained_model_converts_for_inference(name):
    model = tiny.model(name)
    direct = fp8ir.quantize_model(copy.deepcopy(model))
    assert converted_share(fp8ir.quantize_model(model, "tensorwise", training=True)) == converted_share(direct)
    assert torch.equal(tiny.logits(fp8ir.quantize_model(model)), tiny.logits(direct))


@pytest.mark.parametrize("options", [{}, {"weight_only": True}, {"recipe": "blockwise"}])
def test_gradients_pass_through_a_frozen_layer(options, device):
    layer = fp8ir.quantize_model(nn.Linear(200, 150, device=device), **options)
    x, grad = torch.randn(5, 200, device=device, requires_grad=True), torch.randn(5, 150, device=device)
    layer(x).mul_(2).backward(grad)
    assert tiny.snr(x.grad, 2 * grad @ layer.weight) > 100
    assert torch.equal(layer.bias.grad, 2 * grad.sum(0)) and layer.codes.grad is None


def test_two_hundred_steps_end_within_two_percent_of_bf16(device):
    pytest.importorskip("transformers")
    expected = training_loss(None, device)
    assert expected < 2.5  # from log(64), which is 4.16
    recipe = "tensorwise" if device == "cuda" else "rowwise"  # the benchmark runs every one
    assert training_loss(recipe, device) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("input_learns", [False, True])
def test_an_unfrozen_weight_does_not_silently_stay_as_it_is(weight_only, input_learns):
    layer = fp8ir.quantize_model(nn.Linear(8, 4, bias=False), weight_only=weight_only).requires_grad_()
    y = layer(torch.randn(3, 8, requires_grad=input_learns))
    with pytest.raises(fp8ir.Fp8irError, match="training=True"):
        y.sum().backward()

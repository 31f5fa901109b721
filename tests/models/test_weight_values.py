"""Whatever reads `layer.weight` gets the weight's values, and nothing that writes to it goes unnoticed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8ir
from fp8ir import Fp8irError, ops
from fp8ir.dynamo import Backend
from tests.models import tiny

READS = {
    "linear": lambda layer, x: F.linear(x, layer.weight),
    "by name": lambda layer, x: x @ getattr(layer, "wei" + "ght").float().T,
    "data": lambda layer, x: x @ layer.weight.data.t(),
    "in a list": lambda layer, x: torch.cat([layer.weight, x]),
    "rows": lambda layer, x: layer.weight[1:3].clone().add_(1),
    "dtype": lambda layer, x: x.to(layer.weight.dtype),
}
WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "a view": lambda layer: layer.weight.data.t()[0].zero_(),
    "an item": lambda layer: layer.weight.__setitem__(0, 1.0),
    "out": lambda layer: torch.ones(8, 8, out=layer.weight),
    "init": lambda layer: nn.init.normal_(layer.weight),
    "data": lambda layer: setattr(layer.weight, "data", torch.ones(8, 8)),
    "gradients": lambda layer: layer.weight.requires_grad_(),
    "assignment": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 8))),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("run", [lambda fn: fn, fp8ir.compile, lambda fn: torch.compile(fn, backend=Backend())])
@torch.no_grad()
def test_any_read_gives_values(name, run):
    original, x = nn.Linear(32, 16), torch.randn(3, 32)
    layer = fp8ir.quantize_model(copy.deepcopy(original))
    assert tiny.snr(run(READS[name])(layer, x), READS[name](original, x)) > 28


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_write_is_refused(name, mode):
    layer = fp8ir.quantize_model(nn.Linear(8, 8))
    before = layer.weight.clone()
    with mode(), pytest.raises(Fp8irError, match="before quantize_model"):
        WRITES[name](layer)
    assert torch.equal(layer.weight, before)


def test_values_in_the_place_of_codes_are_refused():
    layer = fp8ir.quantize_model(nn.Linear(8, 8))
    layer._parameters["weight"] = nn.Parameter(layer.weight.clone())
    with pytest.raises(Fp8irError, match="cannot be changed"):
        layer(torch.ones(8))


def test_describing_a_weight_computes_nothing(monkeypatch):
    layer = fp8ir.quantize_model(nn.Linear(8, 4)).half()
    monkeypatch.delattr(ops, "dequantize")
    assert (layer.weight.dtype, layer.weight.shape, layer.weight.device.type) == (torch.float16, (4, 8), "cpu")


def test_a_conv1d_weight_keeps_its_axes():
    original = tiny.model("gpt2").transformer.h[0].attn.c_proj
    assert tiny.snr(fp8ir.quantize_model(copy.deepcopy(original)).weight, original.weight) > 28


def test_accelerate_moves_the_codes():
    modeling = pytest.importorskip("accelerate.utils.modeling")
    layer, x = fp8ir.quantize_model(nn.Linear(8, 4)), torch.randn(8)
    expected, codes = layer(x), layer.codes
    modeling.set_module_tensor_to_device(layer, "weight", "meta")
    modeling.set_module_tensor_to_device(layer, "weight", "cpu", codes)
    assert torch.equal(layer(x), expected)


def test_code_that_reads_a_weight_gets_its_values():
    def project(x, layer):
        return x @ layer.weight.float().t()

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
            self.rest = nn.ModuleList([nn.Linear(32, 32)])

        def forward(self, x):
            return project(self.encoder(x), self.rest[0])

    model, x = Reader().eval(), torch.randn(2, 5, 32)
    with torch.no_grad():
        expected = model(x)
        fp8ir.quantize_model(model)
        assert model.state_dict()["rest.0.weight"].dtype is torch.float8_e4m3fn
        assert tiny.snr(model(x), expected) > 25
        assert tiny.snr(model.double().encoder(x.double()), model.float().encoder(x)) > 25


def test_a_model_that_starts_with_a_linear_layer_keeps_its_dtype():
    kind = pytest.importorskip("transformers").Siglip2VisionModel
    model = kind(kind.config_class(hidden_size=48, intermediate_size=48, num_hidden_layers=1))
    assert fp8ir.quantize_model(model).dtype is torch.float32 and fp8ir.models.converted_share(model) > 0

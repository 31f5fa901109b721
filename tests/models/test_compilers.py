"""Converted models under Inductor, and under the compiler that `generate` starts by itself."""

import copy

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

import fp8ir
from fp8ir import dynamo
from fp8ir.models.scheme import RECIPES
from tests.models import tiny


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()


@pytest.mark.parametrize("options", [*({"recipe": name} for name in RECIPES), {"training": True}])
def test_inductor_is_given_plain_ops_and_lowered_matmuls(options):
    experts, inputs = tiny.experts("qwen3_moe", "cpu")
    fp8ir.quantize_model(experts, **options)
    called = set()

    def record(module, _):
        called.update(str(node.target) for node in module.graph.nodes if "fp8ir" in str(node.target))
        return module

    compiled = torch.compile(experts, backend=aot_autograd(fw_compiler=record, decompositions=select_decomp_table()))
    got, expected = ([y := run(*inputs), *torch.autograd.grad(y.sum(), inputs[0])] for run in (compiled, experts))
    assert min(map(tiny.snr, got, expected)) > 40 and called == {"fp8ir.lowered_matmul.default"}


@pytest.mark.gpu
@torch.no_grad()
def test_under_inductor_a_layer_uses_fp8_tensor_cores():
    layer, x = fp8ir.quantize_model(torch.nn.Linear(200, 150).cuda()), torch.randn(17, 200).cuda()
    compiled = torch.compile(layer)
    assert tiny.snr(compiled(x), layer(x)) > 40
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    assert "aten::_scaled_mm" in [event.name for event in profile.events()]


def test_generate_compiles_with_fp8ir(monkeypatch):
    model, backends = copy.deepcopy(fp8ir.quantize_model(tiny.model("llama"))), []
    monkeypatch.setattr(model, "_valid_auto_compile_criteria", lambda _, config: not config.disable_compile)  # a GPU
    monkeypatch.setattr(dynamo.Backend, "_prepare", lambda backend, _: backends.append(backend))
    options = {"inputs": tiny.inputs(model)["input_ids"], "max_new_tokens": 3, "cache_implementation": "static"}
    assert torch.equal(model.generate(**options), model.generate(**options, disable_compile=True))
    assert backends and backends[0].plans

"""Converted models give the same results compiled and uncompiled."""

import pytest
import torch

import fp8ir
from fp8ir.ir import Scatter
from fp8ir.measure.accuracy import worst_snr
from tests.dynamo.harness import cases, fp8_matmuls, in_pytorch, nodes_of
from tests.models import tiny

LEAST_SNR = 40
"""dB. A last bit of a sum can move a code of the next layer."""
INDEPENDENT_SNR = 16
"""dB. An e5m2 operand gives 25, and a gradient passes through four of them in each of two runs."""


def llama(device):
    return tiny.model("llama").to(device)


def tokens(device, *shape):
    return torch.randint(3, tiny.VOCABULARY, shape, device=device)


@pytest.mark.parametrize(("name", "device"), cases(["gpt2", "t5", "bert", "qwen3_moe"], on_gpu=["qwen3_moe"]))
@torch.no_grad()
def test_a_converted_model_compiles_whole(backend, device, name):
    model = fp8ir.quantize_model(tiny.model(name, use_cache=False).to(device), progress=False)
    inputs = tiny.inputs(model)
    got = torch.compile(model, backend=backend, fullgraph=True)(**inputs)
    assert worst_snr([got[0]], [model(**inputs)[0]]) > LEAST_SNR
    assert any(map(fp8_matmuls, backend.plans))


@pytest.mark.parametrize(("cache", "device"), cases(["dynamic", "static"], on_gpu=["static"]))
def test_generate_gives_the_same_tokens(backend, device, cache):
    mode = "reduce-overhead" if cache == "static" else "default"
    model, prompt = fp8ir.quantize_model(llama(device), progress=False), tokens(device, 2, 5)
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    want = model.generate(prompt, **options)
    model.forward = torch.compile(model.forward, backend=backend, mode=mode, fullgraph=True)
    assert torch.equal(model.generate(prompt, **options), want)
    assert len(backend.traces) <= 3
    generated = [x for plan in backend.plans for x in nodes_of(plan.graph) if isinstance(x, Scatter)]
    assert in_pytorch(backend).count("index_copy_") + len(generated) == 2 * (cache == "static")


@torch.no_grad()
def test_an_input_of_several_layers_is_quantized_once(backend):
    torch.compile(fp8ir.quantize_model(llama("cpu"), progress=False), backend=backend)(tokens("cpu", 2, 6))
    [plan] = backend.plans
    quantized = [x for x in nodes_of(plan.graph) if x.mnemonic == "cast" and x.dtype.is_fp8]
    assert (len(fp8_matmuls(plan)), len(quantized)) == (7, 4)


@pytest.mark.parametrize(("granularity", "device"), cases(["PerTensor", "PerRow"], on_gpu=["PerRow"]))
@torch.no_grad()
def test_a_model_quantized_by_torchao_compiles_unchanged(backend, device, granularity, monkeypatch):
    ao = pytest.importorskip("torchao.quantization")
    if device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch has no row scales on the CPU")
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda _: None)  # it asks for a GPU
    model, ids = llama(device).model.bfloat16(), tokens(device, 2, 8)
    ao.quantize_(model, ao.Float8DynamicActivationFloat8WeightConfig(granularity=getattr(ao, granularity)()))
    got = torch.compile(model, backend=backend, fullgraph=True)(ids, use_cache=False)
    assert worst_snr([got[0]], [model(ids, use_cache=False)[0]]) > 30  # in bf16, whose last bit is worth more
    assert {len(matmul.block_a) for plan in backend.plans for matmul in fp8_matmuls(plan)} == {2}


@pytest.mark.parametrize(("recipe", "device"), cases(["rowwise", "tensorwise"], on_gpu=["tensorwise"]))
def test_the_backward_graph_of_a_training_model_is_compiled(backend, device, recipe):
    """One last bit can move a code, and later layers then round independently. Mostly none moves on the CPU."""
    model = fp8ir.quantize_model(llama(device).train(), recipe, training=True, progress=False)
    fast, agreements = torch.compile(model, backend=backend, fullgraph=True), []
    for ids in tokens(device, 5, 2, 16):
        found = (torch.autograd.grad(each(ids, labels=ids).loss, model.parameters()) for each in (fast, model))
        agreements.append(worst_snr(*found))
    assert min(agreements) > INDEPENDENT_SNR and (device == "cuda" or max(agreements) > 90)
    assert sum(len(fp8_matmuls(plan)) for plan in backend.plans) == 3 * 7

"""Converted models give the same results compiled and uncompiled."""

import copy

import pytest
import torch

import fp8ir
from fp8ir.measure.accuracy import worst_snr
from tests.dynamo.harness import fp8_matmuls, in_pytorch, nodes_of

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=4)
    ),
    "t5": lambda: transformers.T5Model(
        transformers.T5Config(vocab_size=96, d_model=64, d_kv=16, d_ff=128, num_layers=1, use_cache=False)
    ),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**SIZES, num_attention_heads=4)),
    "qwen3-moe": lambda: transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**SIZES, **HEADS, moe_intermediate_size=32, num_experts=4, num_experts_per_tok=2)
    ),
}
LEAST_SNR = 40
"""dB. A last bit of a sum can move a code of the next layer."""


def llama(device):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)).to(device).eval()


def tokens(device, *shape):
    return torch.randint(3, 96, shape, device=device)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_converted_model_compiles_whole(backend, device, name):
    model = fp8ir.quantize_model(MODELS[name]().to(device).eval(), progress=False)
    inputs = {"input_ids": tokens(device, 2, 6)} | ({"decoder_input_ids": tokens(device, 2, 4)} if name == "t5" else {})
    got = torch.compile(model, backend=backend, fullgraph=True)(**inputs)
    assert worst_snr([got[0]], [model(**inputs)[0]]) > LEAST_SNR
    assert any(map(fp8_matmuls, backend.plans))


@pytest.mark.parametrize(("cache", "mode"), [("dynamic", "default"), ("static", "reduce-overhead")])
def test_generate_gives_the_same_tokens(backend, device, cache, mode):
    model, prompt = fp8ir.quantize_model(llama(device), progress=False), tokens(device, 2, 5)
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    want = model.generate(prompt, **options)
    model.forward = torch.compile(model.forward, backend=backend, mode=mode, fullgraph=True)
    assert torch.equal(model.generate(prompt, **options), want)
    assert len(backend.traces) <= 3
    assert in_pytorch(backend).count("index_copy_") == 2 * 2 * (cache == "static")


@torch.no_grad()
def test_an_input_of_several_layers_is_quantized_once(backend):
    torch.compile(fp8ir.quantize_model(llama("cpu"), progress=False), backend=backend)(tokens("cpu", 2, 6))
    [plan] = backend.plans
    quantized = [x for x in nodes_of(plan.graph) if x.mnemonic == "cast" and x.dtype.is_fp8]
    assert (len(fp8_matmuls(plan)), len(quantized)) == (2 * 7, 2 * 4)


@pytest.mark.parametrize("granularity", ["PerTensor", "PerRow"])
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


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_the_backward_graph_of_a_training_model_is_compiled(backend, device, recipe):
    eager = fp8ir.quantize_model(llama(device).train(), recipe, training=True, progress=False)
    ours, ids = copy.deepcopy(eager), tokens(device, 2, 16)
    for model in eager, torch.compile(ours, backend=backend, fullgraph=True):
        model(ids, labels=ids).loss.backward()
    assert worst_snr(*([x.grad for x in model.parameters()] for model in (ours, eager))) > 30  # e5m2 has 2 bits
    assert sum(len(fp8_matmuls(plan)) for plan in backend.plans) >= 3 * 7

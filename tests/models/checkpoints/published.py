"""Checkpoints as their publishers lay them out, made here from tiny models, and ways to look inside and spoil them."""

import json
import re
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8ir import ops
from fp8ir.models.stored import StoredWeight
from tests.models import tiny

_OTHERS = {
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 12}),
    "qwen3_moe_wide": ("Qwen3MoeForCausalLM", {"num_experts": 3, "moe_intermediate_size": 192}),
    "llama_wide": ("LlamaForCausalLM", {"hidden_size": 128, "intermediate_size": 256, "tie_word_embeddings": False}),
    "granitemoe": ("GraniteMoeForCausalLM", {"num_local_experts": 3}),
    "nomic_bert": ("NomicBertForMaskedLM", {"head_dim": 16}),
}
_SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
QUANTIZED = re.compile(r".*(_proj|\.w[123]|Wqkv)\.weight")


def model(name, **changes):
    if name in tiny.NAMES:
        return tiny.model(name, **changes)
    kind = getattr(pytest.importorskip("transformers"), _OTHERS[name][0])
    settings = {**_SIZES, "num_hidden_layers": 1, "num_experts_per_tok": 2, **_OTHERS[name][1], **changes}
    return kind(kind.config_class(vocab_size=tiny.VOCABULARY, **settings)).eval()


class Format(NamedTuple):
    config: dict
    block: tuple
    scale_name: str = "weight_scale"
    stored: object = lambda scale: scale
    input_name: str | None = None
    scale_dtype: torch.dtype = torch.float32


def _compressed(weights, inputs):
    fp8 = {"type": "float", "num_bits": 8}
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": inputs and fp8 | inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


_DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
_E8M0, _BLOCK, _ROW, _TENSOR = torch.float8_e8m0fnu, (128, 128), (1, None), (None, None)
FORMATS = {
    "deepseek": Format(_DEEPSEEK, _BLOCK, "weight_scale_inv"),
    "qwen": Format(_DEEPSEEK, _BLOCK, "weight_scale_inv", scale_dtype=torch.bfloat16),
    "e8m0": Format(_DEEPSEEK | {"scale_fmt": "ue8m0"}, _BLOCK, "weight_scale_inv", scale_dtype=_E8M0),
    "e8m0 bytes": Format(_DEEPSEEK, _BLOCK, "scale", lambda scale: scale.view(torch.uint8), scale_dtype=_E8M0),
    "fp8 static": Format(_STATIC, _TENSOR, "weight_scale_inv", torch.squeeze, "activation_scale"),
    "fbgemm": Format({"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}, _ROW),
    "compressed row": Format(_compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}), _ROW),
    "compressed static": Format(
        _compressed({}, {"dynamic": False}), _TENSOR, "weight_scale", torch.ravel, "input_scale"
    ),
    "modelopt": Format(_MODELOPT | {"quant_algo": "FP8"}, _TENSOR, "weight_scale", torch.squeeze, "input_scale"),
    "modelopt row": Format(_MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, _ROW, stored=torch.ravel),
    "modelopt block": Format(_MODELOPT | {"quant_algo": "FP8_PB_WO"}, _BLOCK, stored=lambda s: s[:, None, :, None]),
}


def publish(source, folder, format_name, spared=()):
    """Write the model's projections in FP8. Gives what transformers loads from the same weights dequantized."""
    form = FORMATS[format_name]
    source.save_pretrained(folder)
    with tensors_of(folder) as tensors:
        dense = dict(tensors)
        for number, key in enumerate(list(tensors)):
            if QUANTIZED.fullmatch(key) and key.removesuffix(".weight") not in spared:
                codes, scale = ops.quantize(tensors[key], form.block, scale_dtype=form.scale_dtype)
                tensors[key], tensors[key.replace("weight", form.scale_name)] = codes, form.stored(scale)
                dense[key] = ops.dequantize(codes, scale, form.block)
                if form.input_name:
                    tensors[key.replace("weight", form.input_name)] = torch.tensor(0.01 + number / 10000)
    with config_of(folder) as config:
        config["quantization_config"] = form.config
    return type(source).from_pretrained(None, config=source.config, state_dict=dense, dtype=torch.float32)


@contextmanager
def tensors_of(folder, name="model.safetensors"):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    yield tensors
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / name, {"format": "pt"})


@contextmanager
def config_of(folder, name="config.json"):
    config = json.loads((folder / name).read_text())
    yield config
    (folder / name).write_text(json.dumps(config, indent=2))


def fp8_layers(model):
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, StoredWeight)}


def values(model):
    """The state dict as it would be with no FP8 layer, in float32 and with K last."""
    found = {key: tensor.float() for key, tensor in model.state_dict().items() if not key.endswith("weight_scale")}
    for path, layer in fp8_layers(model).items():
        del found[f"{path}.weight"]
        key = f"{path}.weight" if layer.codes.dim() == 2 else path
        found[key] = ops.dequantize(layer.codes, layer.weight_scale, layer.scheme.weight_block)
    return found


def assert_same_weights(loaded, reference):
    found, wanted = values(loaded), values(reference)
    assert fp8_layers(loaded) and {key for key in found.keys() - wanted.keys() if "_scale" not in key} == set()
    for key, tensor in wanted.items():
        assert torch.equal(found[key], tensor), key


def assert_same_model(loaded, original):
    """Codes, real values, what is done to inputs, and results."""
    assert_same_weights(loaded, original)
    assert type(loaded) is type(original) and fp8_layers(loaded).keys() == fp8_layers(original).keys()
    for path, layer in fp8_layers(original).items():
        twin = loaded.get_submodule(path)
        assert torch.equal(twin.codes.view(torch.uint8), layer.codes.view(torch.uint8))
        assert {**vars(twin.scheme), "weight_block": 0} == {**vars(layer.scheme), "weight_block": 0}
    assert torch.equal(tiny.logits(loaded), tiny.logits(original))

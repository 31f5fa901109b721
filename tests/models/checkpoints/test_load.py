"""Published layouts load with every stored value, and run as their configs say."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import fp8ir
from fp8ir import ops
from fp8ir.dynamo import backend
from fp8ir.models import Fp8Linear
from tests.models import tiny
from tests.models.checkpoints import published
from tests.models.checkpoints.published import FORMATS, assert_same_weights, config_of, publish, tensors_of

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe_wide"])
def test_a_format_loads_and_saves_bit_for_bit(tmp_path, name, form):
    reference = publish(published.model(name), tmp_path, form)
    model = fp8ir.load_model(tmp_path)
    assert_same_weights(model, reference)
    key = f"{ATTENTION}.q_proj.weight"
    stored = load_file(tmp_path / "model.safetensors")[key]
    assert torch.equal(model.state_dict()[key].view(torch.uint8), stored.view(torch.uint8))
    assert not model.training and tiny.snr(tiny.logits(model), tiny.logits(reference)) > 12
    fp8ir.save_model(model, tmp_path / "again")
    published.assert_same_model(fp8ir.load_model(tmp_path / "again"), model)


@pytest.mark.parametrize("name", ["mixtral", "nomic_bert"])
@pytest.mark.parametrize("form", ["deepseek", "modelopt"])
def test_weights_that_transformers_renames_joins_or_splits(tmp_path, name, form):
    reference = publish(published.model(name), tmp_path, form)
    model = fp8ir.load_model(tmp_path)
    assert_same_weights(model, reference)
    fp8ir.save_model(model, tmp_path / "again")
    published.assert_same_model(fp8ir.load_model(tmp_path / "again"), model)


@pytest.mark.parametrize("turned", [False, True])
def test_experts_that_are_stored_stacked(tmp_path, turned):
    source = published.model("qwen3_moe_wide")
    source.save_pretrained(tmp_path, save_original_format=False)
    with tensors_of(tmp_path) as tensors, config_of(tmp_path) as config:
        config["quantization_config"] = FORMATS["deepseek"].config
        for key in (f"{MLP}.experts.gate_up_proj", f"{MLP}.experts.down_proj"):
            codes, scale = ops.quantize(tensors[key], (128, 128))
            source.get_parameter(key).data = ops.dequantize(codes, scale, (128, 128))
            tensors[key], tensors[f"{key}_scale_inv"] = (codes.mT, scale.mT) if turned else (codes, scale)
    model = fp8ir.load_model(tmp_path)
    assert_same_weights(model, source)
    fp8ir.save_model(model, tmp_path / "again")  # A block spans gate and up.
    published.assert_same_model(fp8ir.load_model(tmp_path / "again"), model)


@pytest.mark.parametrize(
    ("form", "quantized"),
    [
        ("deepseek", lambda x, _: ops.dequantize(*ops.quantize(x, (1, 128)), (1, 128))),
        ("e8m0", lambda x, _: ops.dequantize(*ops.quantize(x, (1, 128), power_of_two=True), (1, 128))),
        ("fp8 static", lambda x, stored: ops.dequantize(*ops.quantize(x, "tensor", scale=stored["activation_scale"]))),
        ("modelopt", lambda x, stored: ops.dequantize(*ops.quantize(x, "tensor", scale=stored["input_scale"]))),
        ("fbgemm", lambda x, _: ops.dequantize(*ops.quantize(x, "tensor", scale=2.0 / 448))),
        ("modelopt block", lambda x, _: x),
    ],
)
def test_inputs_are_scaled_as_the_config_says(tmp_path, form, quantized):
    layer, x = f"{MLP}.down_proj", 5 * torch.randn(7, 160)
    weight = publish(published.model("llama"), tmp_path, form).get_submodule(layer).weight
    stored = {key.removeprefix(f"{layer}."): each for key, each in load_file(tmp_path / "model.safetensors").items()}
    assert tiny.snr(fp8ir.load_model(tmp_path).get_submodule(layer)(x), quantized(x, stored) @ weight.T) > 100


def test_each_expert_keeps_its_input_scale(tmp_path):
    publish(published.model("qwen3_moe"), tmp_path, "modelopt")
    stored, experts = load_file(tmp_path / "model.safetensors"), fp8ir.load_model(tmp_path).model.layers[0].mlp.experts
    gate, up, down = (
        torch.stack([stored[f"{MLP}.experts.{number}.{part}_proj.input_scale"] for number in range(4)])
        for part in ("gate", "up", "down")
    )
    assert torch.equal(experts.down_proj.input_scale, down)
    assert torch.equal(experts.gate_up_proj.input_scale, gate.maximum(up))


@pytest.mark.parametrize(
    ("form", "key", "entries"),
    [
        ("deepseek", "modules_to_not_convert", ["lm_head", "o_proj", f"{MLP}.gate"]),
        ("deepseek", "ignored_layers", [f"{ATTENTION}.o_proj"]),
        ("compressed row", "ignore", ["lm_head", "re:.*o_proj$"]),
        ("modelopt", "ignore", ["*.self_attn.o_*"]),
    ],
)
def test_ignored_layers_stay_as_they_are(tmp_path, form, key, entries):
    reference = publish(published.model("llama"), tmp_path, form, spared=[f"{ATTENTION}.o_proj"])
    with config_of(tmp_path) as config:
        config["quantization_config"][key] = entries
    model = fp8ir.load_model(tmp_path)
    assert_same_weights(model, reference)
    assert type(model.get_submodule(f"{ATTENTION}.o_proj")) is torch.nn.Linear and len(published.fp8_layers(model)) == 6


def test_groups_match_by_name_before_class(tmp_path):
    publish(published.model("llama"), tmp_path, "compressed row")
    with config_of(tmp_path) as config:
        groups = config["quantization_config"]["config_groups"]
        groups["mlp"] = {"targets": ["re:.*mlp"], "weights": groups["group_0"]["weights"]}
        groups["attention"] = {"targets": ["LlamaAttention"], "input_activations": {"type": "float"}}
    layers = published.fp8_layers(fp8ir.load_model(tmp_path))
    assert [layer.scheme.input_block for layer in layers.values()] == [(1, None)] * 4 + [None] * 3


@pytest.mark.parametrize("mixed", [False, True])
def test_modelopts_own_config_file(tmp_path, mixed):
    reference = publish(published.model("llama"), tmp_path, "modelopt")
    with config_of(tmp_path) as config:
        del config["quantization_config"]
    layers = {path: {"quant_algo": "FP8"} for path, _ in reference.named_modules() if path.endswith("_proj")}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers} if mixed else {"quant_algo": "FP8"}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_same_weights(fp8ir.load_model(tmp_path), reference)


@pytest.mark.parametrize(
    "keys", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("k_proj.output_scale", "attn.v_scale")]
)
def test_cache_scales_are_kept_and_saved(tmp_path, keys):
    publish(published.model("llama"), tmp_path, "modelopt")
    with tensors_of(tmp_path) as tensors:
        tensors |= {f"{ATTENTION}.{key}": torch.tensor(value) for key, value in zip(keys, (0.3, 0.7), strict=True)}
    fp8ir.save_model(fp8ir.load_model(tmp_path, dtype=torch.bfloat16), tmp_path / "again")
    for state in (fp8ir.load_model(tmp_path).state_dict(), load_file(tmp_path / "again" / "model.safetensors")):
        found = torch.cat([state[f"{ATTENTION}.k_scale"], state[f"{ATTENTION}.v_scale"]])
        assert torch.equal(found, torch.tensor([0.3, 0.7]))
    with config_of(tmp_path / "again") as config:
        assert config["quantization_config"]["kv_cache_scheme"]["strategy"] == "tensor"


def shard(folder):
    """With the scales in another file than their weights."""
    tensors = load_file(folder / "model.safetensors")
    listing = {key: f"model-0000{1 + ('scale' in key)}-of-00002.safetensors" for key in tensors}
    for name in set(listing.values()):
        save_file({key: tensor for key, tensor in tensors.items() if listing[key] == name}, folder / name)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listing}, indent=2))


def test_shards_and_settings_as_an_editor_saves_them(tmp_path):
    source = published.model("llama")
    source.generation_config.max_new_tokens = 7
    reference = publish(source, tmp_path, "deepseek")
    shard(tmp_path)
    for file in tmp_path.glob("*.json"):
        file.write_text(f"\n{file.read_text()}\n\n", encoding="utf-8-sig", newline="\r\n")
    model = fp8ir.load_model(str(tmp_path))
    assert_same_weights(model, reference)
    assert model.generation_config.max_new_tokens == 7 and model.lm_head.weight is model.model.embed_tokens.weight


def test_a_hub_name_fetches_only_what_is_read(tmp_path, monkeypatch):
    remote, snapshot, revisions = tmp_path / "remote", tmp_path / "0123abc", []
    reference = publish(published.model("llama"), remote, "deepseek")
    shard(remote)
    needed = set(os.listdir(remote))
    for name in ("modeling.py", "pytorch_model.bin", "consolidated.safetensors"):
        (remote / name).touch()

    def download(name, revision, allow_patterns):
        revisions.append((name, revision))
        snapshot.mkdir(exist_ok=True)
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same_weights(fp8ir.load_model("owner/model", revision="v2"), reference)
    assert set(os.listdir(snapshot)) == needed
    assert revisions[0] == ("owner/model", "v2") and set(revisions[1:]) == {("owner/model", "0123abc")}


class Widest(TorchDispatchMode):
    """The most elements that any tensor of 16 bits or more has had memory for."""

    elements = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.element_size() > 1 and not result.is_meta:
            held = result.untyped_storage().nbytes() // result.element_size()
            self.elements = max(self.elements, min(held, result.numel()))
        return result


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_no_weight_is_ever_wider_than_fp8(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees only its own thread.
    publish(published.model(name, intermediate_size=512, moe_intermediate_size=512), tmp_path, "deepseek")
    with Widest() as widest:
        model = fp8ir.load_model(tmp_path)
    assert widest.elements == model.model.embed_tokens.weight.numel()


def test_the_model_outlives_its_files(tmp_path):
    reference = publish(published.model("llama"), tmp_path, "deepseek")
    model, file = fp8ir.load_model(tmp_path), tmp_path / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_same_weights(model, reference)


def test_a_predictor_that_the_model_lacks_is_passed_over(tmp_path):
    """As DeepSeek's checkpoints hold one more layer, which predicts further tokens."""
    publish(published.model("llama", num_hidden_layers=2), tmp_path, "deepseek")
    with config_of(tmp_path) as config:
        config |= {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    assert len(published.fp8_layers(fp8ir.load_model(tmp_path))) == 7


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_options_and_generation(tmp_path, device, name):
    reference = publish(published.model(name), tmp_path, "deepseek")
    model = fp8ir.load_model(tmp_path, device=device, dtype=torch.bfloat16, fast_accum=True)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    layer = model.get_submodule(f"{ATTENTION}.q_proj")
    assert isinstance(layer, Fp8Linear) and layer.scheme.fast_accum and layer.weight_scale.dtype is torch.float32
    assert model.dtype is torch.bfloat16 and tiny.snr(tiny.logits(model), tiny.logits(reference)) > 18
    assert model.generate(**tiny.inputs(model), max_new_tokens=2, min_new_tokens=2).shape == (2, 11)
    fp8ir.save_model(model, tmp_path / "again")
    published.assert_same_model(fp8ir.load_model(tmp_path / "again", device=device), model)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["deepseek", "e8m0", "fbgemm", "compressed row", "modelopt", "modelopt block"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe_wide"])
def test_a_format_runs_on_the_gpu_as_on_the_cpu(tmp_path, name, form):
    publish(published.model(name), tmp_path, form)
    on_cpu, on_gpu = (fp8ir.load_model(tmp_path, device=device) for device in ("cpu", "cuda"))
    assert tiny.snr(tiny.logits(on_gpu), tiny.logits(on_cpu)) > 30


@pytest.mark.parametrize(
    ("name", "form"),
    [("llama", "fbgemm"), ("llama", "e8m0"), ("qwen3_moe", "modelopt"), ("qwen3_moe_wide", "deepseek")],
)
def test_a_loaded_model_compiles(tmp_path, device, name, form):
    publish(published.model(name), tmp_path, form)
    model = fp8ir.load_model(tmp_path, device=device)
    torch.compiler.reset()
    assert tiny.snr(tiny.logits(torch.compile(model, backend=backend)), tiny.logits(model)) > 30

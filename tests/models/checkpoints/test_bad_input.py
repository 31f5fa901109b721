"""A spoilt checkpoint is an error that names the file, tensor or key, and none of its code runs."""

import json
import shutil
import sys

import pytest
import torch

import fp8ir
from fp8ir import Fp8irError
from tests.models.checkpoints import published
from tests.models.checkpoints.published import config_of, publish, tensors_of
from tests.models.checkpoints.test_load import ATTENTION, MLP, shard

Q, EXPERTS, E4M3 = f"{ATTENTION}.q_proj", f"{MLP}.experts", torch.float8_e4m3fn


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {form: tmp_path_factory.mktemp("original") for form in ("deepseek", "compressed static", "modelopt")}
    for form, folder in folders.items():
        publish(published.model("qwen3_moe_wide"), folder, form)
    return folders


@pytest.fixture
def copy(originals, tmp_path):
    return lambda form="deepseek": shutil.copytree(originals[form], tmp_path / "model")


def refusal(folder, **options):
    with pytest.raises(Fp8irError) as raised:
        fp8ir.load_model(folder, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("form", "key", "value", "cause"),
    [
        ("deepseek", f"{Q}.weight_scale_inv", None, "missing"),
        ("deepseek", f"{Q}.weight", None, "missing"),
        ("deepseek", "model.norm.weight", None, "missing"),
        ("deepseek", "model.norm.weight", torch.ones(65), "needs [64]"),
        ("deepseek", f"{Q}.weight", torch.ones(64, 32).to(E4M3), "needs [64, 64]"),
        ("deepseek", f"{Q}.weight", torch.ones(64).to(E4M3), "matrices"),
        ("deepseek", f"{Q}.weight", torch.ones(64, 64).to(torch.float8_e4m3fnuz), "matrices of e4m3"),
        ("deepseek", f"{Q}.weight", torch.ones(64, 64), "yet has"),
        ("deepseek", f"{Q}.weight", torch.ones(64, 64, dtype=torch.int8), "yet has"),
        ("deepseek", f"{Q}.weight", torch.full((64, 64), torch.nan).to(E4M3), "holds NaN"),
        ("deepseek", f"{Q}.weight", torch.full((64, 64), -torch.inf).to(torch.float8_e5m2), "holds NaN"),
        ("deepseek", "model.norm.weight", torch.ones(64, dtype=torch.int8), "needs floats"),
        ("deepseek", "model.layers.1.mlp.gate.weight", torch.ones(3, 64), "has no place"),
        ("deepseek", "model.layers.1.self_attn.q_proj.weight", torch.ones(64, 64).to(E4M3), "has no place"),
        ("deepseek", f"{MLP}.shared_expert.up_proj.weight", torch.ones(64, 64).to(E4M3), "has no place"),
        ("deepseek", f"{Q}.weight_scale_inv", torch.ones(64, 1), "takes [1, 1]"),
        ("deepseek", f"{Q}.weight_scale_inv", torch.full((1, 1), torch.nan), "holds nan"),
        ("deepseek", f"{Q}.weight_scale_inv", -torch.ones(1, 1), "holds -1"),
        ("deepseek", f"{Q}.weight_scale_inv", torch.ones(1, 1, dtype=torch.int32), "int32"),
        ("deepseek", f"{Q}.weight_scale", torch.ones(1, 1), "both"),
        ("deepseek", f"{Q}.input_scale", torch.ones(1), "not static"),
        ("deepseek", "model.embed_tokens.weight", torch.ones(96, 64).to(E4M3), "no FP8 form of Embedding"),
        ("deepseek", f"{EXPERTS}.1.up_proj.weight", None, "missing"),
        ("deepseek", f"{EXPERTS}.1.up_proj.weight", torch.ones(192, 64), "not FP8"),
        ("deepseek", f"{EXPERTS}.1.up_proj.weight", torch.ones(190, 64).to(E4M3), "needs [192, 64]"),
        ("deepseek", f"{EXPERTS}.3.up_proj.weight", torch.ones(192, 64).to(E4M3), "too many"),
        ("deepseek", f"{EXPERTS}.2.down_proj.weight_scale_inv", None, "missing"),
        ("deepseek", f"{EXPERTS}.2.gate_proj.weight_scale_inv", torch.ones(3, 1), "takes [2, 1]"),
        ("deepseek", f"{EXPERTS}.2.gate_proj.weight_scale_inv", torch.ones(1, 2), "takes [2, 1]"),
        ("modelopt", f"{Q}.input_scale", None, "missing"),
        ("modelopt", f"{Q}.input_scale", torch.zeros(()), "holds 0"),
        ("modelopt", f"{Q}.input_scale", torch.ones(64), "one static scale"),
        ("modelopt", f"{Q}.pre_quant_scale", torch.ones(64), "quantization that fp8ir lacks"),
        ("modelopt", f"{ATTENTION}.k_scale", torch.tensor(torch.inf), "holds inf"),
        ("compressed static", f"{Q}.weight_zero_point", torch.ones(1).to(E4M3), "not zero"),
    ],
)
def test_a_bad_tensor_is_named(copy, form, key, value, cause):
    folder = copy(form)
    with tensors_of(folder) as tensors:
        tensors.pop(key, None)
        tensors |= {} if value is None else {key: value}
    message = refusal(folder)
    assert key in message and cause in message


@pytest.mark.parametrize("lost", ["gate_proj", "up_proj", "down_proj"])
def test_a_projection_that_every_expert_lacks_is_named(copy, lost):
    folder = copy()
    with tensors_of(folder) as tensors:
        for key in [key for key in tensors if lost in key]:
            del tensors[key]
    assert lost in refusal(folder)


GROUP = "quantization_config.config_groups.group_0"


@pytest.mark.parametrize(
    ("form", "key", "value", "named"),
    [
        ("deepseek", "quantization_config", None, None),
        ("deepseek", "quantization_config", "fp8", None),
        ("deepseek", "quantization_config.quant_method", "awq", None),
        ("deepseek", "quantization_config.quant_method", None, None),
        ("deepseek", "quantization_config.fmt", "e2m1", None),
        ("deepseek", "quantization_config.scale_fmt", "ue4m3", None),
        ("deepseek", "quantization_config.activation_scheme", "delayed", None),
        ("deepseek", "quantization_config.weight_block_size", [128, 0], None),
        ("deepseek", "quantization_config.weight_block_size", [64, 64], "weight_scale_inv"),
        ("deepseek", "quantization_config.weight_block_size", None, "weight_scale_inv"),
        ("deepseek", "quantization_config.modules_to_not_convert", "lm_head", None),
        ("deepseek", "quantization_config.modules_to_not_convert", ["q_proj"], f"{Q}.weight"),
        ("deepseek", "model_type", "of_its_own", None),
        ("deepseek", "architectures", ["pipeline"], None),
        ("deepseek", "architectures", None, None),
        ("deepseek", "hidden_size", "wide", None),
        ("deepseek", "num_hidden_layers", 2, "model.layers.1."),
        ("deepseek", "num_hidden_layers", 10**9, None),
        ("deepseek", "vocab_size", 10**12, "needs [1000000000000, 64]"),
        ("modelopt", "quantization_config.quant_algo", "NVFP4", None),
        ("compressed static", "quantization_config.format", "pack-quantized", None),
        ("compressed static", "quantization_config.transform_config", {"config_groups": {}}, None),
        ("compressed static", "quantization_config.ignore", ["re:("], None),
        ("compressed static", "quantization_config.ignore", ["re:((a{1000}){1000}){1000}"], None),
        ("compressed static", "quantization_config.ignore", ["re:(.|..|...|....)*(?=\\d)(?=x)"], "within 1 s"),
        ("compressed static", "quantization_config.fp8ir", {"version": 2}, "Upgrade fp8ir"),
        ("compressed static", f"{GROUP}.output_activations", {"type": "int", "num_bits": 4}, None),
        ("compressed static", f"{GROUP}.weights.type", "int", None),
        ("compressed static", f"{GROUP}.weights.num_bits", 4, None),
        ("compressed static", f"{GROUP}.weights.symmetric", False, None),
        ("compressed static", f"{GROUP}.weights.strategy", "tensor_group", None),
        ("compressed static", f"{GROUP}.weights.strategy", "block", "block_structure"),
        ("compressed static", f"{GROUP}.input_activations.strategy", "token", None),
    ],
)
def test_a_bad_setting_is_named(copy, form, key, value, named):
    folder = copy(form)
    with config_of(folder) as config:
        *path, last = key.split(".")
        for part in path:
            config = config[part]
        config[last] = value
    assert (named or key) in refusal(folder)


SECOND = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        (SECOND, lambda data: data[:-1]),
        (SECOND, lambda data: data[:20]),
        (SECOND, lambda _: b""),
        (SECOND, lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
        (SECOND, None),
        ("config.json", lambda data: data[:-9]),
        ("config.json", lambda _: b"[" * 100_000),
        ("config.json", lambda _: b"[]"),
        ("config.json", None),
        ("generation_config.json", lambda _: b"\xff"),
        ("model.safetensors.index.json", lambda data: data.replace(SECOND.encode(), b"../other.safetensors")),
        ("model.safetensors.index.json", lambda data: data.replace(b"q_proj", b"r_proj")),
        ("model.safetensors.index.json", None),
    ],
)
def test_a_bad_file_is_named(copy, name, spoil):
    folder = copy()
    shard(folder)
    if spoil:
        (folder / name).write_bytes(spoil((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    assert name in refusal(folder)


def test_pickled_weights_are_not_opened(copy):
    folder = copy()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "safetensors only" in refusal(folder)


def test_code_that_a_checkpoint_names_is_not_run(copy, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder = copy()
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text("raise SystemExit('ran')")
    with config_of(folder) as config:
        config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        config |= {"attn_implementation": "owner/kernel", "_attn_implementation": "owner/kernel"}
    model = fp8ir.load_model(folder)
    assert type(model).__module__.startswith("transformers.models.") and model.config._attn_implementation == "sdpa"


def test_an_fp8_head_cannot_stand_in_for_its_embedding(tmp_path):
    publish(published.model("llama"), tmp_path, "deepseek")
    with tensors_of(tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight").to(E4M3)
        tensors["lm_head.weight_scale_inv"] = torch.ones(1, 1)
    assert "model.embed_tokens.weight is missing" in refusal(tmp_path)


def test_a_checkpoints_text_stays_text(copy):
    folder = copy()
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"\x1b[2J": 1}}))
    assert "\\x1b[2J" in refusal(folder)


def test_bad_arguments(copy, tmp_path, monkeypatch):
    def unknown(*_args, **_options):
        raise OSError("404")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unknown)
    folder = copy()
    assert "no such folder" in refusal(tmp_path / "absent")
    assert "it is a file" in refusal(folder / "model.safetensors")
    assert "owner/absent: it is no folder, and the hub did not give it (404)" in refusal("owner/absent")
    assert "dtype is 'auto'" in refusal(folder, dtype="auto")
    assert "device is 'gpu'" in refusal(folder, device="gpu")


def test_without_transformers(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'fp8ir[models]'" in refusal(tmp_path)

"""What `save_model` writes comes back whole, and a save that fails changes nothing."""

import copy
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fp8ir
from fp8ir import Fp8irError
from fp8ir.models.scheme import RECIPES
from tests.models import tiny
from tests.models.checkpoints import published
from tests.models.checkpoints.published import assert_same_model, config_of

STORED = Path(__file__).with_name("stored")


def converted(name, recipe="rowwise", **options):
    return fp8ir.quantize_model(published.model(name), recipe, progress=False, **options)


def saved_and_loaded(model, folder, **options):
    fp8ir.save_model(model, folder, **options)
    return fp8ir.load_model(folder)


@pytest.mark.filterwarnings("ignore:save_model")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", [*tiny.NAMES, "mixtral", "granitemoe", "qwen3_moe_wide"])
def test_a_converted_model_comes_back(tmp_path, name, recipe):
    model = converted(name, recipe)
    loaded = saved_and_loaded(model, tmp_path)
    assert_same_model(loaded, model)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # The same ties.


@pytest.mark.parametrize("options", [{"fast_accum": True}, {"weight_only": True}, {"head": True}])
@pytest.mark.parametrize("name", ["llama_wide", "gpt2"])
def test_options_come_back(tmp_path, name, options):
    model = converted(name, "blockwise", **options).to(torch.bfloat16)
    loaded = saved_and_loaded(model, tmp_path, max_shard_bytes=20_000)
    assert loaded.dtype is torch.bfloat16 and len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_same_model(loaded.to(torch.bfloat16), model)


def test_a_warning_where_transformers_would_not_find_the_experts(tmp_path):
    with pytest.warns(UserWarning, match="transformers cannot read the FP8 experts of GraniteMoeForCausalLM"):
        fp8ir.save_model(converted("granitemoe"), tmp_path)


def test_several_recipes_in_one_model(tmp_path):
    model = converted("qwen3_moe", "blockwise", filter=lambda name, _: "experts" in name)
    fp8ir.quantize_model(model, "tensorwise", filter=lambda name, _: "o_proj" not in name, progress=False)
    assert_same_model(saved_and_loaded(model, tmp_path), model)


def test_experts_that_were_left_alone(tmp_path):
    model = converted("mixtral", filter=lambda name, _: "attn" in name)
    assert_same_model(saved_and_loaded(model, tmp_path), model)


def test_fp8_weights_that_the_architecture_ties_stay_tied(tmp_path, monkeypatch):
    model, attention = published.model("llama"), "model.layers.0.self_attn"
    ties = {**model._tied_weights_keys, f"{attention}.v_proj.weight": f"{attention}.k_proj.weight"}
    monkeypatch.setattr(type(model), "_tied_weights_keys", ties)
    model = converted("llama")
    loaded = saved_and_loaded(model, tmp_path)
    assert_same_model(loaded, model)
    assert loaded.get_submodule(f"{attention}.v_proj").codes is loaded.get_submodule(f"{attention}.k_proj").codes


def test_a_model_in_training_is_saved_for_inference_and_left_as_it_is(tmp_path):
    model = converted("qwen3_moe", "tensorwise", training=True)
    loaded = saved_and_loaded(torch.compile(model, backend="eager"), tmp_path)
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert_same_model(loaded, fp8ir.quantize_model(model, "tensorwise", progress=False))


def test_experts_are_stored_as_vllm_takes_them(tmp_path):
    published.publish(published.model("mixtral"), tmp_path, "modelopt")
    before = load_file(tmp_path / "model.safetensors")
    fp8ir.save_model(fp8ir.load_model(tmp_path), tmp_path / "again")
    after = load_file(tmp_path / "again" / "model.safetensors")
    assert after.keys() == before.keys() and any(key.endswith("block_sparse_moe.experts.11.w3.weight") for key in after)
    assert all(torch.equal(after[key], before[key].reshape(1)) for key in after if key.endswith("weight_scale"))
    with config_of(tmp_path / "again") as config:
        (group,) = config["quantization_config"]["config_groups"].values()
        assert group["targets"] == ["Linear"] and group["weights"]["strategy"] == "tensor"
        assert {"lm_head", "model.layers.0.block_sparse_moe.gate"} <= set(config["quantization_config"]["ignore"])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != ".fp8ir-lock"}


def test_a_save_replaces_the_checkpoint_and_nothing_else(tmp_path):
    fp8ir.save_model(converted("gpt2"), tmp_path, max_shard_bytes=20_000)
    for name in ("tokenizer.json", "model_backup.safetensors", "hf_quant_config.json"):
        (tmp_path / name).write_text("{}")
    model = converted("llama")
    assert_same_model(saved_and_loaded(model, tmp_path), model)
    written = {"config.json", "generation_config.json", "model.safetensors"}
    assert contents(tmp_path).keys() == {*written, "tokenizer.json", "model_backup.safetensors"}
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode
    assert not hasattr(model.config, "quantization_config")


def test_a_full_disk_leaves_the_earlier_save(tmp_path, monkeypatch):
    fp8ir.save_model(converted("llama"), tmp_path)
    earlier = contents(tmp_path)

    def full(_file):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Fp8irError, match=r"No space left.*unchanged"):
        fp8ir.save_model(converted("bert"), tmp_path)
    assert contents(tmp_path) == earlier


def test_a_save_that_stops_at_any_move_leaves_the_earlier_one(tmp_path, monkeypatch):
    """By an exception, and by a kill, which a copy of the folder at that moment stands for."""
    folder, old, new, replace = tmp_path / "model", converted("gpt2"), converted("llama"), os.replace
    fp8ir.save_model(old, folder)
    earlier = contents(folder)
    for stop in itertools.count():
        moves, killed = itertools.count(), tmp_path / f"killed at {stop}"

        def stopping(source, target, moves=moves, stop=stop, killed=killed):
            if next(moves) == stop:
                shutil.copytree(folder, killed)
                raise KeyboardInterrupt
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", stopping)
            try:
                fp8ir.save_model(new, folder)
                break
            except KeyboardInterrupt:
                assert contents(folder) == earlier
        published.assert_same_weights(fp8ir.load_model(killed), old)
    assert stop >= 8
    assert_same_model(fp8ir.load_model(folder), new)
    assert_same_model(saved_and_loaded(new, tmp_path / "killed at 0"), new)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: published.model("llama"), "no FP8 layer.*quantize_model"),
        (lambda: converted("llama").to("meta"), "embed_tokens.weight has no data"),
        (lambda: converted("llama").model.layers[0], "LlamaDecoderLayer, not one of transformers"),
    ],
)
def test_what_cannot_be_saved(tmp_path, make, message):
    with pytest.raises(Fp8irError, match=message):
        fp8ir.save_model(make(), tmp_path)
    assert not os.listdir(tmp_path)


def test_save_pretrained_is_refused(tmp_path):
    model = copy.deepcopy(saved_and_loaded(converted("llama"), tmp_path))
    for part in (model, model.model):
        with pytest.raises(Fp8irError, match=r"Use fp8ir\.save_model"):
            part.save_pretrained(tmp_path / "wrong")


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(Fp8irError, match="cannot write to"):
        fp8ir.save_model(converted("llama"), tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt2", "gpt_oss"])
def test_a_model_that_an_earlier_release_saved(name):
    """Never write these again: they stand for what users hold. The logits are those of the model that was saved."""
    pytest.importorskip("transformers")
    expected, model = load_file(STORED / f"{name}.safetensors"), fp8ir.load_model(STORED / name)
    assert tiny.snr(model(expected.pop("input_ids")).logits, expected.pop("logits")) > 60
    values = published.values(model)
    assert expected and all(torch.equal(values[key], tensor) for key, tensor in expected.items())

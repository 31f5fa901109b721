"""Files that the formats' own libraries write and read."""

import copy

import pytest
import torch

import fp8ir
from fp8ir.models.scheme import RECIPES
from tests.models import tiny
from tests.models.checkpoints import published
from tests.models.checkpoints.published import assert_same_weights, config_of, tensors_of

transformers = pytest.importorskip("transformers")


def read_by_transformers(folder):
    pytest.importorskip("compressed_tensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def observe(layer):
    """compressed-tensors leaves the choice of scales to its callers."""
    from compressed_tensors.quantization.utils import calculate_qparams

    rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
    amax = layer.weight.abs().view(rows, len(layer.weight) // rows, columns, -1).amax((1, 3))
    scale, _ = calculate_qparams(-amax, amax, layer.quantization_scheme.weights)
    layer.weight_scale.data = scale.view_as(layer.weight_scale)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.01)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_writes(tmp_path, preset):
    library = pytest.importorskip("compressed_tensors")
    source = published.model("llama_wide", num_key_value_heads=4)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", "re:.*o_proj"])
    library.quantization.apply_quantization_config(source, config)
    for layer in source.modules():
        if hasattr(layer, "weight_scale"):
            observe(layer)
    compressor = library.ModelCompressor.from_pretrained_model(source)
    compressor.compress_model(source)
    source.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    model, reference = fp8ir.load_model(tmp_path), read_by_transformers(tmp_path)
    assert tiny.snr(tiny.logits(model), tiny.logits(reference)) > 60
    assert_same_weights(model, reference)  # It has dequantized them in its first call.


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_what_transformers_quantizes_and_dequantizes(tmp_path, scale_fmt):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    pytest.importorskip("accelerate")
    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 32), scale_fmt=scale_fmt)
    published.model("qwen3_moe_wide").save_pretrained(tmp_path)
    with tensors_of(tmp_path) as tensors, config_of(tmp_path) as config:
        chosen = {key: tensor for key, tensor in tensors.items() if published.QUANTIZED.fullmatch(key)}
        tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(settings)).convert(chosen)
        config["quantization_config"] = settings.to_dict()
    dequantized = transformers.FineGrainedFP8Config(dequantize=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantized)
    assert_same_weights(fp8ir.load_model(tmp_path), reference)


@pytest.mark.parametrize("name", ["llama_wide", "qwen3_moe"])
@pytest.mark.parametrize("preset", ["DEFAULT", "PER_CHANNEL_PER_TOKEN", "2D_BLOCKWISE_WEIGHT_ONLY"])
def test_what_modelopt_writes(tmp_path, name, preset):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    source = published.model(name, hidden_size=128, num_key_value_heads=4, moe_intermediate_size=128)
    source.config.architectures = [type(source).__name__]
    for part in ("q_proj", "k_proj", "v_proj"):  # The export gives these one scale, which the simulation does not.
        source.model.layers[0].self_attn.get_submodule(part).weight.data.clamp_(-0.05, 0.05)
    quantization.quantize(source, copy.deepcopy(getattr(quantization, f"FP8_{preset}_CFG")), tiny.logits)
    simulated = tiny.logits(source)
    export_hf_checkpoint(source, export_dir=tmp_path)
    assert tiny.snr(tiny.logits(fp8ir.load_model(tmp_path)), simulated) > 60


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_transformers_runs_what_is_saved(tmp_path, recipe, weight_only):
    options = {"weight_only": weight_only, "fast_accum": not weight_only, "head": True, "progress": False}
    model = fp8ir.quantize_model(published.model("llama_wide"), recipe, **options)
    fp8ir.save_model(model, tmp_path, max_shard_bytes=100_000)
    read = read_by_transformers(tmp_path)
    assert tiny.snr(tiny.logits(read), tiny.logits(model)) > 60
    assert_same_weights(model, read)
    with pytest.raises(fp8ir.Fp8irError, match="load_model"):
        fp8ir.quantize_model(read)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("llama", "blockwise"),
        ("gpt2", "rowwise"),
        ("gpt2", "blockwise"),
        ("mixtral", "rowwise"),
        ("qwen3_moe", "tensorwise"),
    ],
)
def test_transformers_runs_the_same_weights_where_it_cannot_quantize_the_inputs_alike(tmp_path, name, recipe):
    model = fp8ir.quantize_model(published.model(name), recipe, progress=False)
    fp8ir.save_model(model, tmp_path)
    read = read_by_transformers(tmp_path)
    assert tiny.snr(tiny.logits(read), tiny.logits(model)) > 20
    theirs = published.values(read)
    for key, ours in published.values(model).items():
        turned = theirs[key].T if name == "gpt2" and ours.dim() == 2 and ".h." in key else theirs[key]
        rounded = "experts" in key and torch.equal(turned, ours.bfloat16().float())  # as transformers 5.17 does
        assert rounded or torch.equal(turned, ours), key

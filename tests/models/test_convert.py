import contextlib
import copy
import io
import signal
import sys
import weakref

import pytest
import torch
from torch import nn

import fp8ir
from fp8ir import Fp8irError, ops
from fp8ir.models import Fp8Linear, convert, converted_share, weights
from fp8ir.models.extras import require
from fp8ir.models.scheme import RECIPES
from tests.models import tiny

E4M3 = torch.float8_e4m3fn


def mlp():
    return nn.Sequential(nn.Linear(40, 130), nn.ReLU(inplace=True), nn.Linear(130, 7))


def converted_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, Fp8Linear)}


def snapshot(model):
    tensors = {
        name: (x.dtype, x.flatten().view(torch.uint8).tolist(), x.data_ptr()) for name, x in model.state_dict().items()
    }
    return tensors, [type(module) for module in model.modules()]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize("name", tiny.NAMES)
def test_a_converted_model_is_close_to_its_original(name, recipe, weight_only, device):
    # With every expert chosen, no rounding can send a token to another one.
    model = tiny.model(name, **({"num_experts_per_tok": 4} if name in tiny.MIXTURES else {})).to(device)
    expected = tiny.logits(model)
    assert fp8ir.quantize_model(model, recipe, weight_only=weight_only) is model
    assert 24 < tiny.snr(tiny.logits(model), expected) < 45
    head = model.get_output_embeddings()
    assert type(head) is nn.Linear
    assert not [x for x in model.modules() if x is not head and type(x).__name__ in ("Linear", "Conv1D")]
    assert all(x.dtype is E4M3 for x in model.state_dict().values() if x.dim() == 3 and x.shape[-1] > 8)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(300, 200), (3, 300, 200)])
def test_slices_give_the_codes_of_the_whole(recipe, shape, monkeypatch):
    monkeypatch.setattr(weights, "_SLICE", 5000)
    weight, block = torch.randn(shape).bfloat16(), RECIPES[recipe].weight_block
    codes, scale = ops.quantize(weight, block)
    assert torch.equal(weights.weight_scales(weight, block), scale)
    assert torch.equal(weights.weight_codes(weight, scale, block).float(), codes.float())


def test_conv1d_is_stored_as_tensor_cores_read_it():
    state = fp8ir.quantize_model(tiny.model("gpt2")).state_dict()
    weight, scale = (state[f"transformer.h.0.attn.c_attn.{part}"] for part in ("weight", "weight_scale"))
    assert (weight.dtype, weight.shape, weight.stride(), scale.shape) == (E4M3, (192, 64), (64, 1), (192, 1))


def test_the_share_is_reported(capsys):
    model = nn.Sequential(nn.Embedding(10, 10), nn.Linear(10, 30, bias=False))
    fp8ir.quantize_model(model)
    assert converted_share(model) == 0.75
    assert "1 layers; 75.0%" in capsys.readouterr().err
    fp8ir.quantize_model(mlp(), progress=False)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    fp8ir.quantize_model(mlp())
    assert "Converting" in capsys.readouterr().err


def test_the_filter_narrows_and_a_second_call_converts_the_rest():
    model = tiny.model("llama", tie_word_embeddings=False)
    fp8ir.quantize_model(model, filter=lambda name, layer: "self_attn" not in name and layer.out_features != 64)
    assert converted_names(model) == {"model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"}
    codes = model.model.layers[0].mlp.up_proj.codes
    fp8ir.quantize_model(model, "blockwise", head=True)
    assert len(converted_names(model)) == 8 and model.model.layers[0].mlp.up_proj.codes is codes


def test_heads_and_routers_are_spared():
    block = nn.ModuleDict({"gate": nn.Linear(4, 2), "experts": nn.ModuleList([nn.Linear(4, 4)])})
    model = nn.ModuleDict({"block": block, "gate": nn.Linear(4, 4), "classifier": nn.Linear(4, 2)})
    assert converted_names(fp8ir.quantize_model(model)) == {"block.experts.0", "gate"}


def test_a_head_that_is_tied_to_the_embedding_stays_tied():
    model = fp8ir.quantize_model(tiny.model("llama"), head=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.dtype is torch.float32


def test_tied_layers_share_their_codes_or_are_left_together():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    assert not converted_names(fp8ir.quantize_model(model, filter=lambda name, _: name == "0"))
    fp8ir.quantize_model(model)
    for each in model, copy.deepcopy(model).bfloat16():
        assert each[0].weight is each[1].weight and each[0].codes is each[1].codes


def test_a_bare_layer_converts_and_keeps_its_hooks():
    layer = nn.Linear(8, 4)
    layer.register_forward_hook(lambda _, __, y: y * 0 + 3)
    assert isinstance(fp8ir.quantize_model(layer), Fp8Linear)
    assert layer(torch.randn(8)).tolist() == [3] * 4


def test_a_layer_that_accelerate_wraps_runs_in_fp8():
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = mlp(), torch.randn(3, 40)
    expected = fp8ir.quantize_model(copy.deepcopy(model))(x)
    hooks.add_hook_to_module(model[0], hooks.AlignDevicesHook("cpu"))
    assert torch.equal(fp8ir.quantize_model(model)(x), expected)


def test_layers_that_may_mean_something_else_are_left():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubled(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.LazyLinear(4))
    assert converted_share(fp8ir.quantize_model(model)) == 0


def test_each_weight_is_freed_before_the_next_is_converted(monkeypatch):
    model = nn.Sequential(*(nn.Linear(8, width) for width in (8, 32, 16)))
    originals, seen = [weakref.ref(layer.weight) for layer in model], []

    def recording(weight, *rest):
        seen.append((len(weight), sum(each() is not None for each in originals)))
        return weights.weight_codes(weight, *rest)

    monkeypatch.setattr(convert, "weight_codes", recording)
    fp8ir.quantize_model(model)
    assert seen == [(32, 3), (16, 2), (8, 1)]


@pytest.mark.parametrize("name", ["gpt2", "t5", "qwen3_moe"])
def test_a_converted_model_survives_moves_copies_and_loading(name, device):
    model = fp8ir.quantize_model(tiny.model(name), "blockwise")
    stored = {key: x.clone() for key, x in model.state_dict().items() if x.dtype is E4M3 or "_scale" in key}
    model.to(device, torch.bfloat16).half().to(torch.bfloat16)
    for key, before in stored.items():
        after = model.state_dict()[key]
        assert (after.dtype, after.device.type) == (before.dtype, device)
        assert torch.equal(after.cpu().float(), before.float())
    expected = tiny.logits(model)
    assert expected.dtype is torch.bfloat16 and torch.equal(tiny.logits(copy.deepcopy(model)), expected)

    torch.save(model, file := io.BytesIO())
    assert torch.equal(tiny.logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), expected)
    for assign in False, True:
        other = fp8ir.quantize_model(tiny.model(name).to(device, torch.bfloat16), "blockwise")
        other.load_state_dict(model.state_dict(), assign=assign)
        assert torch.equal(tiny.logits(other), expected)


def test_a_model_on_the_meta_device_converts_and_takes_a_state_dict():
    with torch.device("meta"):
        empty = fp8ir.quantize_model(mlp())
    source, x = fp8ir.quantize_model(mlp()), torch.randn(3, 40)
    empty.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(empty(x), source(x))


def test_a_model_converted_in_inference_mode_works_outside_it():
    model = mlp()
    with torch.inference_mode():
        fp8ir.quantize_model(model)
    model(x := torch.randn(3, 40, requires_grad=True)).sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("recipe, fault", [(None, "0.weight is f32"), ("tensorwise", r"0.weight_scale is f32\[1,1\]")])
def test_weights_of_another_kind_are_not_loaded(recipe, fault):
    model = fp8ir.quantize_model(mlp())
    other = (fp8ir.quantize_model(mlp(), recipe) if recipe else mlp()).state_dict()
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=fault):
        model.load_state_dict(other, strict=False)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "options, message",
    [
        ({"recipe": "row"}, "Choose from rowwise, tensorwise, blockwise"),
        ({"weight_only": True, "training": True}, "Leave one out"),
        ({"filter": ["0"]}, "filter is a list"),
        ({}, "2.weight holds NaN or infinity"),
    ],
)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_refused_conversion_leaves_the_model_whole(options, message, bad):
    model = mlp()
    model[2].weight.data[6, 129] = bad
    before = snapshot(model)
    with pytest.raises(Fp8irError, match=message):
        fp8ir.quantize_model(model, **options)
    assert snapshot(model) == before


def test_a_filter_that_fails_leaves_the_model_whole():
    before = snapshot(model := mlp())
    with pytest.raises(KeyError):
        fp8ir.quantize_model(model, filter=lambda name, _: {"0": True}[name])
    assert snapshot(model) == before


def test_an_interrupt_waits_for_the_last_layer(monkeypatch):
    model = mlp()

    def interrupted(weight, *rest):
        if len(weight) == 130:
            signal.raise_signal(signal.SIGINT)
        return weights.weight_codes(weight, *rest)

    monkeypatch.setattr(convert, "weight_codes", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fp8ir.quantize_model(model)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert converted_names(model) == {"0", "2"}


def test_save_pretrained_does_not_write_codes_as_values(tmp_path):
    model = fp8ir.quantize_model(tiny.model("llama"), training=True)
    model.save_pretrained(tmp_path)
    with pytest.raises(Fp8irError, match=r"fp8ir\.save_model"):
        fp8ir.quantize_model(model).save_pretrained(tmp_path)


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp"])
def test_nor_does_it_when_only_a_part_was_passed(part, tmp_path):
    model = tiny.model("llama")
    fp8ir.quantize_model(model.get_submodule(part))
    with pytest.raises(Fp8irError, match=r"fp8ir\.save_model"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    (other := tiny.model("llama")).save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(type(other).from_pretrained(tmp_path)), tiny.logits(other))


def test_weights_that_a_model_rewrites_are_left_alone():
    transformers = pytest.importorskip("transformers")
    config = transformers.RwkvConfig(vocab_size=tiny.VOCABULARY, hidden_size=32, num_hidden_layers=2, rescale_every=1)
    model = transformers.RwkvForCausalLM(config).eval()
    converted = fp8ir.quantize_model(copy.deepcopy(model))
    assert converted_names(converted) and tiny.snr(tiny.logits(converted), tiny.logits(model)) > 15


def test_a_layer_that_is_never_called_is_not_counted_as_trained_in_fp8():
    assert converted_share(fp8ir.quantize_model(nn.MultiheadAttention(32, 2), training=True)) == 0


def test_running_out_of_memory_leaves_the_model_whole(monkeypatch):
    def scarce(weight, *rest):
        if weight.numel() > 1000:
            raise torch.OutOfMemoryError
        return weights.weight_codes(weight, *rest)

    monkeypatch.setattr(convert, "weight_codes", scarce)
    before = snapshot(model := nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 200)))
    with pytest.raises(torch.OutOfMemoryError):
        fp8ir.quantize_model(model)
    assert snapshot(model) == before


@pytest.mark.gpu
def test_under_any_limit_on_gpu_memory_a_model_is_converted_or_whole():
    outcomes, total = set(), torch.cuda.get_device_properties(0).total_memory
    for room in range(0, 100 << 20, 4 << 20):
        model = nn.Sequential(*(nn.Linear(2048, n, device="cuda", dtype=torch.bfloat16) for n in (900, 12_000) * 3))
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
        try:
            with contextlib.suppress(torch.OutOfMemoryError):
                fp8ir.quantize_model(model, progress=False)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        outcomes.add(len(converted_names(model)))
    assert outcomes == {0, 6}


@pytest.fixture
def memory_ends_at_eight_rows(monkeypatch):
    def scarce(weight, *rest):
        if weight.shape[-2] == 8:
            raise torch.OutOfMemoryError
        return weights.weight_codes(weight, *rest)

    monkeypatch.setattr(convert, "weight_codes", scarce)


@pytest.mark.parametrize("keep", [lambda model: torch.optim.SGD(model.parameters()), nn.Module.state_dict])
def test_memory_that_kept_weights_use_up_leaves_the_model_whole(keep, memory_ends_at_eight_rows):
    model = nn.ModuleList([tiny.model("qwen3_moe"), tiny.model("gpt2"), *(nn.Linear(4, n) for n in (8, 9, 9))])
    model[4].weight = model[3].weight
    _kept, before, expected = keep(model), snapshot(model), [tiny.logits(each) for each in model[:2]]
    with pytest.raises(torch.OutOfMemoryError):
        fp8ir.quantize_model(model)
    assert snapshot(model) == before and model[4].weight is model[3].weight
    assert all(each.requires_grad for each in model.parameters()) and "save_pretrained" not in vars(model[0])
    assert all(map(torch.equal, map(tiny.logits, model[:2]), expected))


def test_a_failure_says_what_it_could_not_undo(memory_ends_at_eight_rows):
    model = nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 4), nn.Linear(4, 8))
    with pytest.raises(torch.OutOfMemoryError, match="2 layers stay in FP8"):
        fp8ir.quantize_model(model)
    assert converted_names(model) == {"0", "1"} and model(torch.ones(8)).isfinite().all()


def test_conversion_needs_no_extra_and_what_does_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert converted_names(fp8ir.quantize_model(mlp())) == {"0", "2"}
    with pytest.raises(Fp8irError, match=r"transformers.*pip install 'fp8ir\[models\]'"):
        require("transformers.models")

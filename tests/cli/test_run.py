from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_the_summary(cli):
    save_file({"x": torch.tensor([1.0, -2.0, torch.nan, 7.0])}, "in.safetensors")
    assert rows(cli("run model.py:double --inputs in.safetensors")) == [
        ["name", "type", "min", "max", "mean", "NaNs"],
        ["result0", "f32[4]", "-4", "14", "4", "1"],
    ]


def test_an_empty_result_has_no_figures(cli):
    assert rows(cli("run scaled.fp8ir --size m=0"))[1] == ["result0", "bf16[0,16]", "-", "-", "-", "0"]


def test_the_seed_decides_the_inputs(cli):
    assert cli("run scaled.fp8ir") == cli("run scaled.fp8ir --seed 0") != cli("run scaled.fp8ir --seed 1")


@pytest.mark.parametrize("backend", ["auto", "torch", "numpy"])
def test_given_inputs_and_saved_results(cli, device, backend):
    x, w = torch.randint(-3, 4, (5, 32)).bfloat16(), torch.randint(-3, 4, (32, 16)).to(torch.float8_e4m3fn)
    x[:, 0], w[0] = 448, 0
    save_file({"x": x, "w": w, "w_scale": torch.full((1, 16), 0.5)}, "in.safetensors")
    cli(f"run scaled.fp8ir --inputs in.safetensors --save out.safetensors --backend {backend} --device {device}")
    saved = load_file("out.safetensors")
    assert torch.equal(saved["result0"], (x.float() @ w.float() / 2).bfloat16())
    assert saved["result1"].dtype == torch.float8_e4m3fn and torch.equal(saved["result1"].bfloat16(), x)
    assert not list(Path().glob(".out*"))


def test_a_parameter_with_a_default_may_be_in_the_file(cli):
    save_file({"x": torch.ones(2), "offset": torch.ones(2)}, "in.safetensors")
    assert rows(cli("run model.py:double --inputs in.safetensors"))[1][2] == "3"


@pytest.mark.parametrize(
    ("target", "result"),
    [
        ("builder", "f32[3,4]"),
        ("net --input f32[n,4] --size n=7", "f32[7,4]"),
        ("compiled --input bf16[n,4]{0,1}", "bf16[16,4]"),
        ("running_total --input i32[5]", "i64[5]"),
    ],
)
def test_each_kind_of_python_target(cli, device, target, result):
    assert rows(cli(f"run model.py:{target} --device {device}"))[1][1] == result


def test_an_updated_argument_is_a_result(cli):
    assert [row[0] for row in rows(cli("run model.py:in_place --input f32[4] --input f32[4]"))] == ["name", "input1"]


def test_random_inputs_suit_their_types(cli):
    text = "func @f(%a: e5m2[999], %b: f32[999,1], %w_scale: bf16[9,99], %c: i64[999], %d: i1[999]) {\n"
    table = rows(cli("run -", text + "return %a, %b, %w_scale, %c, %d\n}"))[1:]
    fp8, thin, named, indices, flags = [(float(row[2]), float(row[3])) for row in table]
    assert -8 < fp8[0] < -1 and 1 < fp8[1] < 8
    assert min(*thin, *named) >= 0.5 and max(*thin, *named) <= 1.5
    assert (indices, flags) == ((0, 7), (0, 1))
    assert {row[5] for row in table} == {"0"}


def test_saved_e8m0_scales_are_read_back(cli):
    Path("make.fp8ir").write_text("func @f() {\n%a = constant {value = 4}\n%b = cast %a : e8m0[]\nreturn %b\n}")
    Path("use.fp8ir").write_text("func @f(%result0: e8m0[]) {\n%y = cast %result0 : f32[]\nreturn %y\n}")
    cli("run make.fp8ir --device cpu --save scale.safetensors")
    assert rows(cli("run use.fp8ir --device cpu --inputs scale.safetensors"))[1][2] == "4"

"""These download SmolLM2-135M-Instruct."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fp8ir
from benchmarks import model_accuracy
from fp8ir.models.scheme import RECIPES


@pytest.fixture(scope="module")
def original():
    pytest.importorskip("transformers")
    try:
        model, tokenizer = model_accuracy.pretrained("cuda" if torch.cuda.is_available() else "cpu")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    return model, tokenizer, model_accuracy.predictions(model, tokenizer)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_converted_model_predicts_what_its_original_does(original, recipe):
    model, tokenizer, expected = original
    model = fp8ir.quantize_model(copy.deepcopy(model), recipe)
    assert 0.001 < model_accuracy.mean_kl(model_accuracy.predictions(model, tokenizer), expected) <= 0.03


def test_the_example_answers_a_question(original, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate.py", "--tokens", "8"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/generate.py"), run_name="__main__")
    assert "Paris" in capsys.readouterr().out

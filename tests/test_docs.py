"""Every block of Python and every `fp8ir` command in the README and the docs runs, and every link leads somewhere."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from typer.testing import CliRunner

import fp8ir
from fp8ir import dynamo
from fp8ir.cli import app
from tests.models import tiny

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    for page, text in PAGES.items():
        for number, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S), 1):
            yield page, number, block


COMMANDS = {
    " ".join(shlex.split(line, comments=True)[1:]).partition(" > ")[0]
    for *_, block in blocks("sh")
    for line in block.replace("\\\n", "").splitlines()
    if line.startswith("fp8ir ")
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has the examples, and the user's own file that some commands name."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "model.py").write_text("from mlp import example as block")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def given(folder, request):
    """Gives the names that a block takes for granted."""

    def names(page, block):
        transformers, model = pytest.importorskip("transformers"), tiny.model("llama")
        mlp, arguments = runpy.run_path("examples/mlp.py")["example"]()
        found = {"torch": torch, "transformers": transformers, "fp8ir": fp8ir, "mlp": mlp, "fn": mlp, "model": model}
        found |= dict(zip(inspect.signature(mlp).parameters, arguments, strict=True), inputs=tiny.inputs(model))
        if page.stem == "torch-compile":
            found["x"] = found["inputs"]["input_ids"]
        if page.stem == "mlir":
            pytest.importorskip("torch_mlir")
            found |= {"model": torch.nn.Linear(8, 4), "x": torch.randn(2, 8)}
        if "mesh" in block:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
            request.addfinalizer(dist.destroy_process_group)
            found["mesh"] = dist.init_device_mesh("cpu", (2,))
        return found

    torch.compiler.reset()
    if "fp8ir" not in torch.compiler.list_backends():  # the package is not installed
        torch._dynamo.register_backend(dynamo.backend, "fp8ir")
    return names


def with_a_small_model(block):
    """In place of the one that the block would download."""
    import transformers
    from tokenizers import Tokenizer, models

    model = tiny.model("llama")
    if "load_model" in block:
        fp8ir.save_model(fp8ir.quantize_model(model), "small")
    else:
        model.save_pretrained("small")
    words = Tokenizer(models.WordLevel({str(number): number for number in range(tiny.VOCABULARY)}, "3"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="3").save_pretrained("small")
    return re.sub(r'(?m)^name = ".*"', 'name = "small"', block).replace('device="cuda"', 'device="cpu"')


@pytest.mark.parametrize("page, block", [pytest.param(p, b, id=f"{p.stem}-{n}") for p, n, b in blocks("python")])
def test_a_block_of_python_runs(page, block, given):
    names = given(page, block)
    exec(compile(with_a_small_model(block) if "\nname = " in block else block, page.name, "exec"), names)


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_a_command_runs(command, folder):
    if "cuda" in command and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if "mlir" in command or "linalg" in command:
        module = pytest.importorskip("torch_mlir.fx").export_and_import(torch.nn.Linear(8, 4), torch.randn(2, 8))
        (folder / "model.mlir").write_text(str(module))
    without_inductor = ["--against", "eager"] * command.startswith("bench")  # which compiles for half a minute
    result = CliRunner().invoke(app, command.split() + without_inductor, catch_exceptions=False)
    assert result.stdout and result.exit_code == command.endswith(":inaccurate"), result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", PAGES[target])
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

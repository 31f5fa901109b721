import ast
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import fp8ir


def test_the_command_names_its_version(cli):
    assert cli("--version") == f"fp8ir {fp8ir.__version__}\n"


def test_without_options_it_prints_the_graph_as_it_is(cli):
    assert cli("dump scaled.fp8ir") == f"{fp8ir.parse(Path('scaled.fp8ir').read_text())}\n"


def test_it_reads_its_own_output_from_standard_input(cli):
    fused = cli("dump scaled.fp8ir --passes all")
    assert "fusion" in fused and cli("dump -", fused) == fused


def test_a_file_saved_on_windows_reads_like_a_clean_one(cli):
    for name, rest in ("scaled.fp8ir", ""), ("model.py", ":builder"):
        clean = cli(f"dump {name}{rest}")
        Path(name).write_text(Path(name).read_text(), encoding="utf-8-sig", newline="\r\n")
        assert cli(f"dump {name}{rest}") == clean


def test_the_backend_chooses_the_pipeline(cli):
    def headings(options):
        return re.findall(r"^// (.*)", cli(f"dump scaled.fp8ir --print-after-all {options}"), re.MULTILINE)

    assert headings("--backend numpy") == ["input", "after canonicalize", "after fold-scales"]
    assert headings("--passes layouts,canonicalize") == ["input", "after layouts", "after canonicalize"]
    assert headings("")[-1] == "after plan-buffers"


def test_diff_shows_what_each_pass_changed(cli):
    text = cli("dump scaled.fp8ir --diff --passes canonicalize,fold-scales")
    assert re.search(r"^\+\+\+ after canonicalize\n(.*\n)*-.* = quantize .*\n(.*\n)*\+.* = reduce ", text, re.MULTILINE)
    assert text.endswith("// fold-scales changed nothing\n")


def test_sizes_pick_the_plan(cli):
    assert "few_rows" in cli("dump scaled.fp8ir --passes all --size m=1")
    assert "few_rows" not in cli("dump scaled.fp8ir --passes all")
    assert "bf16[0,16]" in cli("dump scaled.fp8ir --passes all --size m=0")


def test_example_inputs_give_the_default_sizes(cli):
    line = f"dump {Path(__file__).parents[2]}/examples/mlp.py:example --passes all"
    assert "few_rows" in cli(line) and "few_rows" not in cli(f"{line} --size m=4096")


@pytest.mark.parametrize(("emit", "telltale"), [("torch", "torch._scaled_mm("), ("numba", "def ")])
def test_emitted_source_is_python(cli, emit, telltale):
    source = cli(f"dump scaled.fp8ir --emit {emit}")
    assert telltale in source and ast.parse(source).body


def test_ptx_needs_no_gpu(cli):
    pytest.importorskip("numba")
    assert ".entry" in cli("dump - --emit ptx", "func @f(%x: f32[m,8]) {\n%y = neg %x\nreturn %y\n}")


@pytest.mark.parametrize(
    "target",
    [
        "builder",
        *(f"{name} --input f32[3,4]" for name in ("double", "net", "Net", "compiled", "builder", "uses_a_global")),
    ],
)
def test_each_kind_of_python_target(cli, target):
    text = cli(f"dump model.py:{target}")
    assert re.search(r'= mul .* : f32\[m,4\]\{1,0\} loc\("model.py":\d+\)', text)
    assert fp8ir.parse(text).results  # what the file printed is not in the way
    assert "loc(" not in cli(f"dump model.py:{target} --no-locations")


def test_an_input_has_the_layout_that_it_is_given(cli):
    assert "%x: bf16[m,8]{strides=[24,1],align=2}" in cli(
        "dump model.py:double --input bf16[n,8]{strides=[24,1],align=2}"
    )


def test_an_op_that_the_ir_lacks_is_shown(cli):
    assert "aten.cumsum.default" in cli("dump model.py:running_total --input f32[2,4]")


@pytest.mark.parametrize("options", [[], ["--passes", "all"], ["--emit", "torch"], ["--emit", "numba"]], ids=str)
def test_dumping_text_imports_no_heavy_library(options):
    command = [sys.executable, "-X", "importtime", "-m", "fp8ir", "dump", "scaled.fp8ir", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "lark" in imported and not imported & {"torch", "numba"}
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize("options", ["", "--diff --passes canonicalize", "--emit torch"])
def test_a_terminal_gets_the_same_text_in_colour(cli, options):
    leader, follower = pytest.importorskip("pty").openpty()
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    line = f"dump scaled.fp8ir {options}"
    with subprocess.Popen([sys.executable, "-m", "fp8ir", *line.split()], stdout=follower, env=environment):
        os.close(follower)
        received = b""
        with open(leader, "rb", buffering=0) as terminal, suppress(OSError):  # how Linux says that it is closed
            while chunk := terminal.read(4096):
                received += chunk
    text = received.decode().replace("\r\n", "\n")
    assert "\x1b[" in text and re.sub(r"\x1b\[[\d;]*m", "", text) == cli(line)


def test_the_parsers_cache_may_be_damaged_or_unwritable(monkeypatch):
    def dumped(cache):
        monkeypatch.setenv("FP8IR_CACHE", cache)
        return subprocess.check_output(
            [sys.executable, "-m", "fp8ir", "dump", "scaled.fp8ir"], stderr=subprocess.STDOUT
        )

    first = dumped("cache")
    [tables] = Path("cache").iterdir()
    assert dumped("cache") == first
    tables.write_bytes(tables.read_bytes()[:200])
    assert dumped("cache") == dumped("model.py/not a folder") == first


def test_a_python_file_with_its_suffix_in_capitals(cli):
    Path("model.py").rename("MODEL.PY")
    assert "func @double" in cli("dump MODEL.PY:double --input f32[4]")

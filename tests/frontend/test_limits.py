"""Text past a stated limit is refused at its line, under a cap on memory and time. Text below it is not."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import fp8ir
from fp8ir.backends import cuda
from fp8ir.backends.numpy import interpret
from fp8ir.cli import app
from fp8ir.ir import Fp8irError
from fp8ir.ir.limits import MOST_AXES, MOST_BRACKETS, MOST_NESTING, MOST_TEXT
from fp8ir.passes import run_passes

ROOT = Path(__file__).parents[2]
SYMBOLS = ", ".join(f"%p{i}: f32[a{i},b{i}]" for i in range(40))


def function(*statements, params="%0: f32[m]"):
    return "\n".join([f"func @f({params}) {{", *statements, f"return %{len(statements)}", "}"])


def sized(size, params="%0: f32[m,n]"):
    return function(f"%1 = iota {{size = {size}}}", params=params)


def chain(*statements, count, **options):
    """`%_` is the last result, and `%^` the one before it."""
    lines = (f"%{i + 1} = {statements[i % len(statements)]}" for i in range(count))
    return function(
        *(line.replace("%_", f"%{i}").replace("%^", f"%{i - 1}") for i, line in enumerate(lines)), **options
    )


def capped(*arguments, **options):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, "-m", "fp8ir", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, preexec_fn=cap, capture_output=True, text=True, **options)


TOO_MUCH = {
    "brackets": (sized("(" * 10**6), "nest at most 100"),
    "regions": ("func @f() {\n" + "fusion\nfunc @g() {\n" * 10**5, "nest at most 100"),
    "remainders": (sized("m" + "%n%m" * 10**4), "nests at most 32"),
    "power": (sized("m" + "*m" * 10**4), "in products of 128"),
    "number": (sized("9" + "*9" * 10**4), "at most 308 digits"),
    "polynomial": (sized("*".join(f"(a{i}+b{i})" for i in range(40)), SYMBOLS), "Use literal sizes"),
    "shape": (function(params=f"%0: f32[{','.join(f'a{i}+b{i}' for i in range(40))}], {SYMBOLS}"), "literal sizes"),
    "axes": (function(params=f"%0: f32[{'1,' * 10**4}]"), "at most 64 axes"),
    "inferred axes": (chain("gather %_, %_", count=40, params="%0: i32[1,1,1]"), "at most 64 axes"),
    "bytes": (function(params=f"%0: f32[{2**40},{2**40}]"), "at most 2^60 bytes"),
    "block": (function(f"%1 = reduce %0 {{kind = sum, block = [{10**30}]}}"), "Write `all`"),
    "gaps": (function(params=f"%0: f32[4]{{strides=[{2**62}]}}"), "at most 2^60 bytes"),
    "inferred bytes": (chain("concat %_, %_ {axis = 0}", count=100), "at most 2^60 bytes"),
    "inferred size": (
        chain("reduce %_ {kind = sum, block = [3]}", "concat %^, %_ {axis = 0}", count=200),
        "Use literal sizes",
    ),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_too_much_is_refused_at_its_line(name, tmp_path):
    text, message = TOO_MUCH[name]
    (path := tmp_path / "big.fp8ir").write_text(text)
    run = capped("dump", path)
    assert run.returncode == 1 and message in run.stderr and f"{path}:" in run.stderr, run.stderr[-500:]


def test_a_tensor_that_memory_cannot_hold_is_an_error(tmp_path):
    (path := tmp_path / "big.fp8ir").write_text(function("%1 = neg %0", params=f"%0: f32[{2**50}]"))
    result = CliRunner().invoke(app, ["run", str(path), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 1 and "allocate" in result.stderr


def test_a_file_is_not_read_past_the_limit(tmp_path):
    (path := tmp_path / "big.fp8ir").touch()
    os.truncate(path, 8 << 30)  # sparse
    assert "larger than the limit of 64 MiB" in capped("dump", path).stderr
    with path.open() as endless:
        assert "larger than the limit of 1,024 MiB" in capped("dump", "-", stdin=endless).stderr
    with pytest.raises(Fp8irError, match="at most 67,108,864 characters"):
        fp8ir.parse(" " * (MOST_TEXT + 1))


@pytest.mark.parametrize(
    "text",
    [
        sized("(" * (MOST_BRACKETS - 1) + "m" + ")" * (MOST_BRACKETS - 1)),
        function(f'%1 = opaque {{target = "a.b.c", args = {"[" * 99}{"]" * 99}, kwargs = []}} : f32[]'),
        sized("m" + "%n%m" * (MOST_NESTING // 2)),
        function(params=f"%0: f32[{'1,' * MOST_AXES}]"),
        function(params=f"%0: f32[{2**29},{2**29}]"),
        function(
            f"%1 = concat {', '.join(f'%p{i}' for i in range(1000))} {{axis = 0}}",
            params=", ".join(f"%p{i}: f32[m{i},8]" for i in range(1000)),
        ),
    ],
    ids=["brackets", "lists", "remainders", "axes", "bytes", "symbols"],
)
def test_the_most_that_is_allowed_round_trips(text):
    printed = str(fp8ir.parse(text))
    assert str(fp8ir.parse(printed)) == printed


@pytest.mark.parametrize("count", [3000, *[100_000] * ("FP8IR_LONG" in os.environ)])
def test_a_long_chain_goes_from_text_to_kernels(count):
    graph = fp8ir.parse(str(fp8ir.parse(chain("add %_, %0", "abs %_", count=count))))
    planned = run_passes(graph, cuda.target(None))
    assert cuda.lower(planned, cuda.target(None))
    assert interpret(planned, [np.ones(2, np.float32)])[0].tolist() == [count / 2 + 1] * 2

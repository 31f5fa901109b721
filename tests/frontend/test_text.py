"""The text form: what the printer writes, the parser reads, and what a person gets wrong is one clear error."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from fp8ir.frontend.text import parse, parse_type
from fp8ir.ir import (
    OPS,
    Constant,
    DType,
    Fp8irError,
    Graph,
    Location,
    Opaque,
    Operand,
    Param,
    TorchValue,
    apply,
    results_of,
    symbol,
)
from fp8ir.ir.printer import format_graph
from fp8ir.ir.syntax import VERSION

STORED = Path(__file__).with_name("stored")
"""Users store files like these. They must open for ever: add to them, and never edit one."""
VERSION_1 = (STORED / "version1.fp8ir").read_text().rstrip()

SMALL = "func @f(%x: f32[m,8]) {\n  %y = neg %x\n  return %y\n}"


def reread(graph):
    again = parse(str(graph))
    assert str(again) == str(graph)
    return again


def test_version_1_opens_and_prints_as_it_was_stored():
    graph = parse(VERSION_1)
    assert str(graph) == VERSION_1
    assert graph.updates == ((0, 0),)
    assert graph.last_effect.after.target == "aten.rand.default"
    texts = [path.read_text().rstrip() for path in STORED.glob("version1*.fp8ir")]
    assert [str(parse(text)) for text in texts] == texts
    assert {node.mnemonic for text in texts for node in parse(text).nodes} == set(OPS)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_file_of_each_version_opens(version):
    text = (STORED / f"version{version}.fp8ir").read_text()
    assert text.startswith(f"version {version}\n") and reread(parse(text)).results


def test_a_later_version_is_refused_before_its_syntax_is_read():
    with pytest.raises(Fp8irError, match=r"new.fp8ir:1: this text is version 2.*Upgrade fp8ir"):
        parse("version 2\n~ what comes next ~", "new.fp8ir")


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n  ", "\n\xa0\xa0"),
        lambda text: "\n\n" + text.replace("\n", "\n \t\n") + "\n\n",
        lambda text: "// first\n" + text.replace("\n", " // a comment\n") + " // last",
        lambda text: text.replace("\n", " # a comment\n"),
        lambda text: text.replace(", %g:", ",  // more\n %g:").replace("layer, ", "layer,\n"),
        lambda text: text.removeprefix("version 1\n").replace("(m // 2)", "m//2"),
    ],
    ids=["crlf", "cr", "bom", "from a web page", "blank lines", "slashes", "hashes", "wrapped", "by hand"],
)
def test_other_ways_to_save_it(change):
    assert str(parse(change(VERSION_1))) == VERSION_1


def test_what_has_one_meaning_may_be_left_out():
    graph = parse("""func @f(%x: bf16[m,8], %w: e4m3[8,4], %ws: f32[1,4]) {
        %square = mul %x, %x
        %less = lt %x, %square
        %t = transpose %x {permutation = [1, 0]} : bf16[8,m]
        %q, %s = quantize %x {block = [1, all]}
        %y = matmul %q, %w, %s, %ws
        return %square, %less, %t, %y
    }""")
    assert [str(result.type) for result in graph.results[:3]] == ["bf16[m,8]{1,0}", "i1[m,8]{1,0}", "bf16[8,m]{0,1}"]
    assert (graph.results[3].block_a, graph.results[3].block_b) == ((1, None), (None, 1))


@pytest.mark.parametrize("value", [0.0, -0.0, 1, 1.0, -3, 1e-45, 1e300, 0.1, math.inf, -math.inf, math.nan, -math.nan])
def test_numbers_come_back_exactly(value):
    again = reread(Graph("f", (), (Constant(value),))).results[0].value
    assert (repr(again), math.copysign(1, again)) == (repr(value), math.copysign(1, value))


def test_a_boolean_constant_is_a_number():
    assert reread(Graph("f", (), (Constant(True, DType.i1),))).results[0].value == 1


@pytest.mark.parametrize(
    "text", ["", "0", "a b", 'q"\\', "a\nb\r", "\x1b[31m\u2028\u202e", "模型😀", "\udcff", "#//", "a\x7f"]
)
def test_odd_strings_stay_text(text):
    x = Param(text, parse_type("f32[4]"))
    call = Opaque((x,), "my.op.default", (text,), (), (x.type,), location=Location(text, 3))
    graph = Graph(text, (x,), results_of(call))
    assert all(line.isprintable() for line in str(graph).split("\n"))
    again = reread(graph)
    call = again.results[0].source
    assert (again.name, again.params[0].name, call.args, call.location) == (text, text, (text,), (text, 3))


def test_opaque_arguments_keep_their_types():
    x = Param("x", parse_type("f32[m]"))
    m = symbol("m")
    args = (Operand(0), True, 1, 1.0, None, "f32", DType.f32, m, 1 - m, (), ((2, m // 2),), TorchValue("layout", "x"))
    again = reread(Graph("f", (x,), results_of(Opaque((x,), "my.op.default", args, (("k", args),), (x.type,) * 2))))
    call = again.results[1].source
    assert repr(call.args) == repr(call.kwargs[0][1]) == repr(args)


def test_parameters_of_one_name_stay_apart():
    params = tuple(Param(name, parse_type("f32[4]")) for name in ["x"] * 8 + ["x.0", "9"])
    again = reread(Graph("f", params, (apply("sub", params[1], params[8]),)))
    assert again.results[0].args == (again.params[1], again.params[8])


def test_locations():
    graph = parse(SMALL.replace("return", '%z = exp %y loc("model.py":7)\n return %z,'), "f.fp8ir")
    assert [str(result.location) for result in graph.results] == ["model.py:7", "f.fp8ir:2"]
    assert str(graph).count("loc(") == 1
    assert "loc(" not in format_graph(graph, locations=False)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("%y = add %x,", "syntax error: expected a %value or a word, but found the end of the line."),
        ("%y neg %x", "syntax error: expected ',' or '=', but found 'neg' in column 6."),
        ("%y = neg %x;", "syntax error: unexpected ';' in column 14."),
        ("%y = tanhh %x", "there is no op tanhh. Did you mean tanh?"),
        ("%y = param", "there is no op param."),
        ("%y = neg %z", "%z is not defined."),
        ("%y = neg %y", "%y is not defined."),
        ("%x = neg %x", "%x is already defined."),
        ("%y = norm %x {epsilon = 1}", "there is no attribute epsilon. Did you mean eps?"),
        ("%y = norm %x {eps = 1, eps = 2}", "eps is given twice"),
        ("%y = norm %x {kind = batch}", "kind is batch, but it takes rms or layer."),
        ('%y = norm %x {eps = "small"}', 'eps is "small", but it takes a number.'),
        ("%y = concat %x {axis = true}", "axis is true, but it takes an integer."),
        ("%y = concat %x {axis = 1.0}", "axis is 1.0, but it takes an integer."),
        ("%y = reduce %x {kind = sum, block = [1, m]}", "block is [1, m], but it takes [an integer or all, ...]."),
        ("%y = reduce %x {kind = sum}", "the attribute block is missing."),
        ("%y = matmul %x", "the operand b is missing."),
        ("%y = cast %x, %x : f16[m,8]", "there is no place for %x."),
        ("%y = norm %x, bias = %x", "there is no operand bias."),
        ("%y = norm %x, x = %x", "the operand x is given twice."),
        ("%y = norm beta = %x, %x", "there is no place for %x."),
        ("%y = cast %x", "the result's type cannot be inferred."),
        ("%y = neg %x : f32[m,9]", "%y is f32[m,8]{1,0}, but its type is written as f32[m,9]."),
        ("%y = neg %x : f32[m,8]{0,1}", "but its type is written as f32[m,8]{0,1}."),
        ("%y = quantize %x {block = [1, all]}", "it has 2 results."),
        ("neg %x", "it has 1 result."),
        ("%y = fusion %x {skeleton = rows}", "the body is missing."),
        ("%y = neg %x\n func @k() { return }", "this op has no region."),
        ("%y = fusion {skeleton = rows}\n func @k() { return %x }", None),
        ('%y = neg %x loc("C:\\my.py":1)', "has an unknown escape."),
        ('%y = exp %x, %x loc("model.py":9)', "exp takes 1 operands, not 2."),
        ("%y = constant {value = 1 // 0}", "divided by zero"),
        ("%y = constant {value = 1.5 * 2}", "syntax error"),
        ("%y = constant {value = pow(2, 3)}", "no function pow"),
        ("%y = constant {value = " + "9" * 5000 + "}", "at most 308 digits"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_statement(statement, message):
    with pytest.raises(Fp8irError) as caught:
        parse(SMALL.replace("%y = neg %x", statement), "f.fp8ir")
    assert caught.value.location == ("f.fp8ir", 2 if message else 3)
    assert (message or "%x is not defined") in caught.value.message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "f.fp8ir:1: syntax error: expected 'func' or 'version', but found the end of the text."),
        (SMALL[:-1], "f.fp8ir:3: syntax error: expected '}', but found the end of the text."),
        (SMALL + "\n" + SMALL, "f.fp8ir:5: syntax error: expected the end of the text, but found 'func'"),
        (SMALL.replace("return %y", "return %x into %y"), "f.fp8ir:3: %y is not a parameter"),
        (SMALL.replace("[m,8]", "[2*m,8]"), "f.fp8ir:1: param: nothing gives the size m a value."),
        (SMALL.replace("[m,8]", "[" * 3000 + "]" * 3000), "f.fp8ir:1: brackets and regions nest at most 100 deep."),
    ],
    ids=["empty", "cut short", "two functions", "into", "symbol", "deep"],
)
def test_bad_file(text, message):
    with pytest.raises(Fp8irError) as caught:
        parse(text, "f.fp8ir")
    assert str(caught.value).startswith(message)


def test_any_damage_gives_a_graph_or_one_located_error():
    words = VERSION_1.split(" ")
    for index in range(0, len(words), 2):
        if words[index]:
            try:
                reread(parse(" ".join(words[:index] + words[index + 1 :])))
            except Fp8irError as error:
                assert error.location is not None


def test_parse_type():
    assert str(parse_type("bf16[16, 4096]")) == "bf16[16,4096]{1,0}"
    assert parse_type("e4m3[k,32]{0,1}").strides == (1, symbol("k"))
    assert str(parse_type("f32[]{align=4}")) == "f32[]{align=4}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bf16", "expected '['"),
        ("float32[4]", "there is no dtype float32. Choose from f64"),
        ("f32[-1]", "has a negative entry"),
        ("f32[1.5]", "1.5 is not a size"),
        ("f32[all]", "all is not a size"),
        ("f32[4,4]{0,0}", "does not name each of the 2 axes once"),
        ("f32[4,4]{strides=[1]}", "one for each of 2 axes"),
        ("f32[4]{0,strides=[1]}", "a layout is an order"),
        ("f32[4]{pitch=4}", "a layout is an order"),
        ("f32[4]{align=3}", "a power of two up to 16"),
    ],
)
def test_bad_type(text, message):
    with pytest.raises(Fp8irError, match="is not a type like") as caught:
        parse_type(text)
    assert message in str(caught.value)


def test_parsing_imports_neither_torch_nor_numba():
    code = f"import sys, fp8ir.frontend.text as t; t.parse({SMALL!r}); print(*{{'torch', 'numba'}} & set(sys.modules))"
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, check=True).stdout.strip() == b""

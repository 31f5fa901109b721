import re
import sys

import pytest
import torch

import fp8ir
from fp8ir import Fp8irError
from fp8ir.backends import mlir
from fp8ir.ir import POINTWISE, Cast, DType, Graph, Location, Map, Overflow, Param, TensorType, apply
from fp8ir.ir.pointwise import Signature
from tests.backends.harness import FP8, INF, NAN, OURS, assert_same, bf16, every_value, f16, f32, needs_mlir

FUSED = """\
func @f(%x: bf16[m,200], %w: e4m3[200,16], %s: f32[2,1]) {
  %y = fusion %x, %w, %s {skeleton = gemm} : f32[m,16]
    func @kernel(%a: bf16[m,200], %b: e4m3[200,16], %t: f32[2,1]) {
      %q, %r = quantize %a {block = [1, 128]}
      %p = matmul %q, %b, %r, %t {block_a = [1, 128], block_b = [128, 128]}
      return %p
    }
  return %y
}
"""


def source(graph):
    return mlir.source(graph, mlir.target(None))


@needs_mlir
def test_a_fused_block_scaled_matmul_is_upstream_ops_with_dynamic_sizes():
    text = source(fp8ir.parse(FUSED, "f.fp8ir"))
    assert set(re.findall(r"= (\w+)\.[a-z]", text)) == {"arith", "func", "linalg", "math", "tensor"}
    assert 'tensor<?x200xbf16> loc("x")' in text and "-> (tensor<?x16xf32>)" in text
    assert 'loc("f.fp8ir":5:0)' in text and "fastmath" not in text


def assert_equals_the_interpreter(build, *tensors, zero_signs=True):
    params = tuple(Param("x", TensorType.dense(OURS[x.dtype], x.shape)) for x in tensors)
    graph = Graph("f", params, tuple(build(*params)))
    for got, want in zip(*(fp8ir.compile(graph, backend=name)(*tensors) for name in ("mlir", "numpy")), strict=True):
        assert_same(got, want, zero_signs)


@needs_mlir
@pytest.mark.parametrize("floats", [True, False])
def test_every_pointwise_function(floats):
    other = Signature.INTEGER if floats else Signature.FLOAT
    rows = {fn: row for fn, row in POINTWISE.items() if row.signature not in (other, Signature.SELECT)}
    x = torch.tensor([0, 1e-30, 0.3, -1.5, 2.5, -200, INF, -INF, NAN] if floats else [0, 1, -7, 31, 64, -(2**63)])
    assert_equals_the_interpreter(
        lambda *xs: [apply(fn, *xs[: row.arity]) for fn, row in rows.items()], x[:, None], x, zero_signs=False
    )


@needs_mlir
def test_every_narrow_format_there_and_back():
    def build(x):
        casts = [Cast(x, to, overflow) for to in (*FP8, DType.e8m0) for overflow in Overflow]
        return [Cast(each, f32) for each in (*casts, Cast(x, f16), Cast(x, bf16))]

    x = every_value(bf16).double()
    assert_equals_the_interpreter(build, torch.cat([x, x * (1 + 2**-8), x * (1 + 2**-40)]))


@needs_mlir
def test_names_stay_text():
    name = 'é") {\n} \\ // \udcff'
    x = Param(name, TensorType.dense(f32, [2]))
    graph = Graph(name, (x,), (Map("neg", (x,), f32, location=Location(name, 1)),))
    text, escaped = source(graph), r'"\C3\A9\22) {\0A} \5C // \5Cudcff"'
    assert all(form.format(escaped) in text for form in ("module @{}", "loc({})", "loc({}:1:0)"))


@needs_mlir
def test_an_op_that_runs_in_pytorch_is_named():
    graph = fp8ir.trace(lambda x: x.cumsum(0), torch.ones(3))
    with pytest.raises(Fp8irError, match=r"test_linalg.py:\d+: linalg cannot express aten.cumsum.default"):
        source(graph)


@needs_mlir
def test_pytorch_runs_its_ops_between_modules():
    def fn(x, y):
        early = x * 3
        values, order = (early + 1).t().sort(0)
        y.add_(1)
        return (values.cumsum(1) * x.shape[0]).t() + early, order[1:], torch.rand(2), early.t()

    fast = fp8ir.compile(fn, backend="mlir")
    for tokens in 5, 1, 9:
        x, counts = torch.randint(99, (tokens, 4)).float(), torch.zeros(2, 2)
        results = []
        for each, count in zip((fast, fn), counts, strict=True):
            torch.manual_seed(1)
            results.append((each(x, count), count))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(fast.traces) == 1


@needs_mlir
def test_a_size_that_is_only_a_stride_is_an_argument():
    graph = fp8ir.parse(
        "func @f(%x: f32[2,3]{strides=[p,1]}) {\n%c = constant {value = p % 5}\n%y = add %x, %c\nreturn %y\n}"
    )
    assert 'index loc("p")' in source(graph)
    assert fp8ir.compile(graph, backend="mlir")(torch.ones(2, 7)[:, :3]).tolist() == [[3.0] * 3] * 2


@needs_mlir
def test_a_slice_past_the_end_is_refused():
    graph = fp8ir.parse(
        "func @f(%x: f32[m]) {\n%s = slice %x {axis = 0, start = 0, size = 8}\n%y = neg %s\nreturn %y\n}"
    )
    with pytest.raises(Fp8irError, match="not all inside"):
        fp8ir.compile(graph, backend="mlir")(torch.ones(4))


@needs_mlir
def test_a_multiply_and_an_add_round_apart():
    x = torch.full([64], 1 + 2**-12)
    assert not fp8ir.compile(lambda x, y: x * x + y, backend="mlir")(x, -(x * x)).any()


@pytest.mark.parametrize(
    "use",
    [
        lambda: source(fp8ir.parse(FUSED)),
        lambda: fp8ir.import_mlir(""),
        lambda: fp8ir.compile(torch.neg, backend="mlir")(torch.ones(2)),
    ],
)
def test_without_the_bindings_the_error_says_what_to_install(monkeypatch, use):
    monkeypatch.setitem(sys.modules, "torch_mlir.ir", None)
    with pytest.raises(Fp8irError, match="pip install 'torch-mlir"):
        use()


@needs_mlir
def test_a_tensor_that_no_memory_holds_is_refused():
    text = (
        "func @f(%x: f32[1]) {\n%b = broadcast %x : f32[1000000000000000]\n%y = reduce %b {kind = max, block = [all]}"
    )
    with pytest.raises(Fp8irError, match="do not fit in memory"):
        fp8ir.compile(fp8ir.parse(text + "\nreturn %y\n}"), backend="mlir")(torch.ones(1))


@needs_mlir
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_llvm_needs_no_routine_for_short_floats(dtype):
    def padded(x):
        return torch.nn.functional.pad(x.expand(2, *x.shape).sign(), (1, 3))

    x = torch.randn(130, 24).to(dtype)
    assert_same(fp8ir.compile(padded, backend="mlir", dynamic=False)(x), padded(x))

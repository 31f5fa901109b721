"""What the torch backend's source says."""

import ast
import re

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import fp8ir
from fp8ir import parse
from fp8ir.backends import torch as backend
from fp8ir.ir import DType, Graph, Location, Map, Opaque, Operand, Param, TensorType, located, results_of, symbol

CPU = torch.device("cpu")


def steps(body, params, returned="%y"):
    graph = parse(f"func @f({params}) {{\n{body}\nreturn {returned}\n}}")
    return [line.split(" -> ")[0] for line in backend.build(graph, backend.target(None), CPU).kernels]


FP8 = "%a: e4m3[m,64], %b: e4m3[64,32]{0,1}, %sa: f32[m,1], %sb: f32[1,32], %bias: bf16[32]"
PRODUCT = "%p = matmul %a, %b, %sa, %sb {block_a = [1, all], block_b = [all, 1]}\n"
HALVES = "%a: bf16[m,64], %b: bf16[64,32], %bias: bf16[32]"


@pytest.mark.parametrize(
    ("body", "params", "want"),
    [
        (PRODUCT + "%y = cast %p : bf16[m,32]", FP8, ["torch._scaled_mm"]),
        (PRODUCT + "%y = add %p, %bias : bf16[m,32]", FP8, ["torch._scaled_mm"]),
        (PRODUCT + "%s = bias %p, %bias\n%y = cast %s : bf16[m,32]", FP8, ["torch._scaled_mm"]),
        (PRODUCT + "%r = cast %p : bf16[m,32]\n%y = add %r, %bias : bf16[m,32]", FP8, ["torch._scaled_mm", "add"]),
        (PRODUCT + "%y = neg %p", FP8, ["torch._scaled_mm", "mul", "mul", "neg"]),
        ("%p = matmul %a, %b\n%y = cast %p : bf16[m,32]", HALVES, ["torch.mm"]),
        ("%p = matmul %a, %b\n%y = add %p, %bias : bf16[m,32]", HALVES, ["torch.addmm"]),
        ("%p = matmul %a, %b\n%y = cast %p : f16[m,32]", HALVES, ["torch.mm", "cast"]),
    ],
)
def test_a_matmul_takes_its_bias_and_rounding_where_that_keeps_the_meaning(body, params, want):
    assert steps(body, params) == want


def test_a_gpu_quantizes_without_a_wide_copy_of_its_input():
    body = "%a = abs %x : f32[m,64]\n%s = reduce %a {kind = max, block = [1, all]}\n%y = div %x, %s : f32[m,64]"
    source = backend.source(parse(f"func @f(%x: bf16[m,64]) {{\n{body}\nreturn %y\n}}"), backend.target(None))
    assert "torch.div(p0, " in source and ".float()" not in source


def test_a_product_with_two_readers_is_computed_once():
    assert steps(PRODUCT + "%y = cast %p : bf16[m,32]", FP8, "%y, %p").count("torch._scaled_mm") == 1


def rounds_early(x, g):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * g


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("fn", "want"),
    [
        (lambda x, g: F.layer_norm(x, (24,), g, g), ["layer_norm"]),
        (lambda x, g: F.layer_norm(x, (24,)), ["layer_norm"]),
        (lambda x, g: F.rms_norm(x, (24,), g, 1e-3), ["rms_norm"]),
        (lambda x, g: F.gelu(x, approximate="tanh"), ["gelu"]),
        (lambda x, g: x.float().abs().amax(0), ["amax"]),
        (lambda x, g: x.clamp(-1, 2), ["min"]),
    ],
)
def test_what_eager_runs_as_one_kernel_is_one_step(fn, want, dtype, device):
    x, g = torch.randn(24, 5, dtype=dtype, device=device).t(), torch.randn(24, dtype=dtype, device=device)
    x[3, 7] = torch.nan
    fast = fp8ir.compile(fn, backend="torch", strict=True)
    names = [line.split(" -> ")[0] for line in fast.plan(x, g).program.kernels]
    assert [name for name in names if name != "relayout"] == want
    torch.testing.assert_close(fast(x, g), fp8ir.compile(fn, backend="numpy")(x, g), equal_nan=True)


def test_a_norm_keeps_a_rounding_on_its_way():
    x, g = torch.randn(8, 64).bfloat16(), torch.randn(64).bfloat16()
    assert torch.equal(fp8ir.compile(rounds_early, backend="torch")(x, g), rounds_early(x, g))


def test_readers_share_one_widening():
    assert steps("%a = exp2 %x\n%b = sin %x\n%y = add %a, %b", "%x: bf16[m,8]") == ["cast", "exp2", "sin", "add"]


def test_a_clamp_in_one_call_is_row_major_whatever_it_reads():
    graph = parse("""
        func @f(%x: f32[4,3]{0,1}) {
          %zero = constant {value = 0.0} : f32[]
          %one = constant {value = 1.0} : f32[]
          %low = max %x, %zero
          %y = min %low, %one
          return %y
        }""")
    program, x = backend.build(graph, backend.target(CPU), CPU), torch.randn(3, 4).t()
    [result] = program.bind({})([x])
    assert (len(program.kernels), result.stride()) == (1, (3, 1))
    assert torch.equal(result, x.clamp(0, 1))


def test_memory_is_reused_only_where_nothing_else_sees_it(device):
    def fn(x):
        viewed, returned, read_later, row = x + 1, x + 2, x + 3, x[0] + 4
        return viewed.t(), returned, viewed * 2, returned * 3, read_later * 5 - read_later, row * x

    x = torch.randn(4, 8, device=device)
    before = x.clone()
    torch.testing.assert_close(fp8ir.compile(fn, backend="torch", strict=True)(x), fn(before), rtol=0, atol=0)
    assert torch.equal(x, before)


def test_a_chain_of_views_of_an_argument_is_one_call(device):
    def fn(x):
        return x[1:, 2::2].t()[1].unsqueeze(0).expand(2, -1) + 1

    x = torch.randn(7, 12, device=device)[2:, 4:]
    fast = fp8ir.compile(fn, backend="torch", strict=True)
    assert torch.equal(fast(x), fn(x))
    source = backend.source(fast.plan(x).graph, backend.target(None))
    assert re.findall(r"\.(as_strided|narrow|t|reshape|expand)\(", source) == ["as_strided"]


@pytest.mark.parametrize("fn", [lambda x: (x, x.t()[1:]), lambda x: (y := x + 1, y.t())], ids=["argument", "result"])
def test_autograd_notices_a_write_through_a_shared_result(fn, device):
    saved, view = fp8ir.compile(fn, backend="torch", strict=True)(torch.ones(2, 3, device=device))
    loss = (saved * torch.ones_like(saved, requires_grad=True)).sum()
    view.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("fn", [lambda x: (x @ x).t() * 2, lambda x: x.t()], ids=["new", "view"])
def test_a_program_hides_its_ops_from_autograd_and_autocast_and_restores_both(fn, device):
    x, where = torch.randn(8, 8, device=device, requires_grad=True), torch.device(device)
    call = backend.build(fp8ir.trace(fn, x.detach(), dynamic=False), backend.target(where), where).bind({})
    with torch.autocast(device, torch.bfloat16):
        [result] = call([x])
        after = x @ x
    assert not result.requires_grad and after.requires_grad and after.dtype is torch.bfloat16
    torch.testing.assert_close(result, fn(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("wide", [False, True])
def test_a_reciprocal_needs_no_constant_and_rounds_as_a_division(dtype, wide, device):
    def fn(x):
        return 1 / (x.float() if wide else x)

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    fast = fp8ir.compile(fn, backend="torch", strict=True)
    assert "torch.full" not in backend.source(fast.plan(x).graph, backend.target(None))
    torch.testing.assert_close(fast(x), fp8ir.compile(fn, backend="numpy")(x), rtol=0, atol=0, equal_nan=True)


def test_narrow_ops_are_not_widened_and_values_are_freed():
    graph = parse("""
        func @f(%x: bf16[m,8], %y: bf16[m,8]) {
          %gate = silu %x : bf16[m,8]
          %z = mul %gate, %y : bf16[m,8]
          return %z
        }""")
    lines = [re.sub(r"  #.*", "", line).strip() for line in backend.source(graph, backend.target(None)).splitlines()]
    assert lines[lines.index("):") + 1 : -2] == [
        "v0 = torch.nn.functional.silu(p0)",
        "v1 = v0.mul_(p1)",
        "del v0",
        "return [v1]",
    ]


def test_the_cpu_makes_its_constants_once_and_never_writes_or_returns_them():
    def fn(x):
        return 2 / (x * 3 + 2), torch.full((), 2.0), x.sum() * 3

    fast, x = fp8ir.compile(fn, backend="torch", strict=True), torch.rand(2, 2).round()
    with torch.inference_mode():
        source = backend.source(fast.plan(x).graph, backend.target(CPU))
    assert source.partition("def bind")[2].count("torch.full") == 1
    for _ in range(2):
        torch.testing.assert_close(results := fast(x), fn(x))
        for result in results:
            result.zero_()


def test_a_first_call_on_fake_tensors_leaves_no_fake_constant():
    fast, x = fp8ir.compile(lambda x: x * 3, backend="torch"), torch.ones(2)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fast(x)
    assert fast(x).tolist() == [3, 3]


def test_a_library_op_may_use_autograd_inside():
    def slope(x):
        with torch.enable_grad():
            return torch.autograd.grad((x := x.detach().requires_grad_()).square().sum(), x)[0]

    with torch.library._scoped_library("slopes", "DEF") as library:
        library.define("of_square(Tensor x) -> Tensor")
        library.impl("of_square", slope, "CPU")
        library.impl("of_square", torch.empty_like, "Meta")
        fast = fp8ir.compile(lambda x: torch.ops.slopes.of_square(x) + 1, backend="torch")
        assert fast(torch.tensor([1.0, 2.0])).tolist() == [3, 5] and fast.plans


def test_the_users_names_stay_text():
    hostile = "v0'\"\\\n\r\x00\u2028\nboom() # v1"
    with located(Location(hostile, 1)):
        x = Param(hostile, TensorType.dense(DType.f32, (symbol("torch"), symbol("lambda"))))
        y = Map("neg", (x,), DType.f32)
        [z] = results_of(Opaque((y,), "aten.gelu.default", (Operand(0),), (("approximate", "tanh"),), (y.type,)))
        [bad] = results_of(Opaque((y,), "aten.gelu.default", (Operand(0), hostile), ((hostile, 1),), (y.type,)))
    target = backend.target(CPU)
    tree = ast.parse(backend.source(Graph(hostile, (x,), (z, bad)), target))
    assert "boom" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    data = torch.randn(2, 3)
    [result] = backend.build(Graph(hostile, (x,), (z,)), target, CPU).bind({"torch": 2, "lambda": 3})([data])
    assert torch.equal(result, torch.nn.functional.gelu(-data, approximate="tanh"))


def test_a_symbol_may_come_from_the_sizes_alone():
    m = symbol("m")
    x = Param("x", TensorType.dense(DType.f32, (2 * m,)))
    pairs = Opaque((x,), "aten.view_copy.default", (Operand(0), (m, 2)), (), (TensorType.dense(DType.f32, (m, 2)),))
    call = backend.build(Graph("f", (x,), results_of(pairs)), backend.target(CPU), CPU).bind({"m": 2})
    assert call([torch.arange(4.0)])[0].tolist() == [[0, 1], [2, 3]]


@pytest.mark.gpu
def test_a_call_can_be_captured_in_a_cuda_graph():
    graph = parse("""
        func @f(%x: bf16[m,64], %w: e4m3[64,32]{0,1}) {
          %q, %s = quantize %x {block = [1, all]}
          %p = matmul %q, %w, %s {block_a = [1, all]}
          %y = cast %p : bf16[m,32]
          return %y
        }""")
    gpu = torch.device("cuda")
    call = backend.build(graph, backend.target(gpu), gpu).bind({"m": 4})
    x, w = torch.randn(4, 64, device=gpu).bfloat16(), torch.randn(32, 64, device=gpu).to(torch.float8_e4m3fn).t()
    call([x, w])
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        [y] = call([x, w])
    x.normal_()
    captured.replay()
    assert torch.equal(y, call([x, w])[0])

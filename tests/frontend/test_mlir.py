import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fp8ir
from benchmarks import workloads
from fp8ir import Fp8irError
from fp8ir.ir import Matmul
from tests.backends.cuda.blocks import assert_close
from tests.backends.harness import needs_mlir
from tests.cases.harness import WORST_ROW_DB, over_elements

pytestmark = needs_mlir

SMALL = {
    workloads.add_norm_quant: (5, 64),
    workloads.swiglu_group_quant: (5, 256),
    workloads.cast_transpose: (16, 32),
    workloads.group_dequant: (3, 2),
    workloads.rowwise_mm: (16, 32, 48, True),
    workloads.weight_grad: (32, 16, 48),
    workloads.norm_linear: (1, 64, 32),
    workloads.swiglu_mlp: (5, 32, 64),
    workloads.gelu_mlp: (5, 32),
    workloads.block_linear: (16, 512, 256),
    workloads.experts: (32, 4, 32, 16),
}


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


class PlainMatmuls(torch.overrides.TorchFunctionMode):
    """The scaled products by their definitions, as the CPU lacks most of them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch._scaled_mm:
            a, b, scale_a, scale_b = args
            if scale_a.shape[1] > 1:
                scale_a, scale_b = (
                    over_elements(scale_a, (1, 128), a.shape),
                    over_elements(scale_b, (128, 128), b.shape),
                )
            product = (a.double() * scale_a) @ (b.double() * scale_b)
            return (product if kwargs.get("bias") is None else product + kwargs["bias"]).to(kwargs["out_dtype"])
        if func is torch._scaled_grouped_mm:
            a, b, scale_a, scale_b = args
            group = torch.bucketize(torch.arange(len(a)), kwargs["offs"], right=True)
            product = torch.einsum("mk,mkn->mn", a.double(), b.double()[group])
            return (product * scale_a[:, None] * scale_b[group]).to(kwargs["out_dtype"])
        return func(*args, **(kwargs or {}))


def exported(fn, *args, decomposition_table=(), **options):
    from torch_mlir import fx

    module = fx.export_and_import(Function(fn), *args, decomposition_table=decomposition_table, **options)
    return module.operation.get_asm(enable_debug_info=True)


def test_every_workload_has_a_small_size():
    assert {build.func for build in workloads.WORKLOADS.values()} == set(SMALL)


@pytest.mark.parametrize("build", SMALL, ids=lambda build: build.__name__)
def test_a_workload_goes_through_the_importer(build):
    fn, args, _ = build(*SMALL[build], "cpu")
    graph, constants = fp8ir.import_mlir(exported(fn, *args), strict=True)
    with PlainMatmuls():
        wanted = tree_leaves(fn(*args))
    assert not constants and all(node.is_fp8 for node in graph.nodes if isinstance(node, Matmul))
    for got, want in zip(tree_leaves(fp8ir.compile(graph, backend="mlir")(*args)), wanted, strict=True):
        assert_close(got, want, WORST_ROW_DB.get(want.itemsize))


def test_the_importers_default_decompositions():
    fn, args, _ = workloads.gelu_mlp(5, 32, "cpu")
    graph, _ = fp8ir.import_mlir(exported(fn, *args, decomposition_table=None), strict=True)
    with PlainMatmuls():
        want = fn(*args)
    assert_close(fp8ir.compile(graph)(*args), want, WORST_ROW_DB[2])


@pytest.mark.parametrize("with_symbols", [False, True])
def test_dynamic_sizes_literals_and_ops_that_the_ir_lacks(with_symbols):
    linear, codes = torch.nn.Linear(4, 2).requires_grad_(False), torch.randn(2).to(torch.float8_e4m3fn)

    def fn(x):
        y = (linear(x) + codes.float() * torch.tensor(2.0)).reshape(x.shape[0] * 2, 1)
        return *y.max(0), y.cumsum(0), F.rms_norm(x, (4,)), *x[:, None, 1:].split(2, -1), torch.ones(x.shape[0]).int()

    shapes = {"args": ({0: torch.export.Dim("m")},)}
    text = exported(fn, torch.ones(3, 4), dynamic_shapes=shapes, import_symbolic_shape_expressions=with_symbols)
    graph, constants = fp8ir.import_mlir(text)
    assert graph.params[0].type.brief == "f32[m,4]"
    for x in torch.randn(1, 4), torch.randn(70, 4):
        torch.testing.assert_close(fp8ir.compile(graph)(x, *constants.values()), fn(x))
    with pytest.raises(Fp8irError, match=r"test_mlir.py:\d+: the IR lacks aten.max.dim"):
        fp8ir.import_mlir(text, strict=True)


@pytest.mark.parametrize("options", [{}, {"decomposition_table": None, "experimental_support_mutation": True}])
def test_ops_that_work_in_place(options):
    def fn(x, total):
        total.add_(x)
        return (x * 2).clamp_(max=3)

    graph, _ = fp8ir.import_mlir(exported(fn, torch.ones(2), torch.ones(2), **options), strict=True)
    x, total = torch.tensor([1.0, 2.0]), torch.ones(2)
    assert fp8ir.compile(graph)(x, total).tolist() == [2, 3] and total.tolist() == [2, 3]


def test_a_module_has_the_arithmetic_of_its_device():
    for device, spelling in ("cpu", "div"), ("meta", "mul"):
        text = exported(lambda x: x.float() / 3, torch.ones(2, dtype=torch.bfloat16, device=device))
        assert fp8ir.import_mlir(text).graph.results[0].fn == spelling


def function(body, given="!torch.vtensor<[4],f32>", gives="!torch.vtensor<[4],f32>"):
    return f"func.func @f(%x: {given}) -> {gives} {{\n{body}\nreturn %y : {gives}\n}}".replace("$T", given)


@pytest.mark.parametrize(("literal", "values"), [("1.5", [1.5] * 4), ("[1.0, 2.0, 3.0, -4.0]", [1, 2, 3, -4])])
def test_literals_written_in_place(literal, values):
    text = function(f"%y = torch.vtensor.literal(dense<{literal}> : tensor<4xf32>) : $T")
    assert fp8ir.import_mlir(text).constants["constant0"].tolist() == values


FIRST_EIGHT = """%0 = torch.constant.int 0 %1 = torch.constant.int 1 %8 = torch.constant.int 8
%y = torch.aten.slice.Tensor %x, %0, %0, %8, %1 : $T, !torch.int, !torch.int, !torch.int, !torch.int -> $T"""
DYNAMIC = "!torch.vtensor<[?],f32>"
BAD = {
    "m.mlir:2: the op my.op is not supported": function('%y = "my.op"(%x) : ($T) -> $T'),
    "model.py:7: the op torch.aten.nope is": function(
        '%y = torch.operator "torch.aten.nope"(%x) : ($T) -> $T loc("model.py":7:0)'
    ),
    "m.mlir:2: the op arith.constant is": function("%c = arith.constant 1 : i32\n%y = torch.aten.neg %x : $T -> $T"),
    "m.mlir:2: the op torch.aten.save is": function('%y = torch.operator "torch.aten.save"(%x) : ($T) -> $T'),
    "m.mlir:2: neg.* expected at most 1": function('%y = torch.operator "torch.aten.neg"(%x, %x) : ($T, $T) -> $T'),
    "m.mlir:2: torch.aten.neg is declared to give": function(
        "%y = torch.aten.neg %x : $T -> !torch.vtensor<[5],f32>", gives="!torch.vtensor<[5],f32>"
    ),
    "m.mlir:2: .*mm": function("%y = torch.aten.mm %x, %x : $T, $T -> $T"),
    "m.mlir:2: the data of": function("%y = torch.vtensor.literal(dense_resource<__elided__> : tensor<4xf32>) : $T"),
    "m.mlir:2: this is not valid MLIR": function("%y = = "),
    "m.mlir:1: f32 is not a !torch.vtensor": function("%y = arith.negf %x : f32", "f32", "f32"),
    "m.mlir:1: what the module computes depends on its dynamic sizes": function(FIRST_EIGHT, DYNAMIC, DYNAMIC),
    "m.mlir:2: brackets nest at most 500 deep": function("%y = torch.vtensor.literal(dense<" + "[" * 10**6),
    "m.mlir:1: the module has 0 public": "module {" * 500 + "}" * 500,
    "m.mlir:2: the literals take over": function(
        f"%c = torch.vtensor.literal(dense<3.0> : tensor<{2**40}xf32>) : !torch.vtensor<[{2**40}],f32>\n"
        "%y = torch.aten.neg %x : $T -> $T"
    ),
    "m.mlir:1: the module has 0 public functions": "module {}",
    "m.mlir:1: ": "",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_module_is_one_error_with_its_place(message):
    with pytest.raises(Fp8irError, match=f"^{message}"):
        fp8ir.import_mlir(BAD[message], "m.mlir")

"""Compiling a graph."""

import re

import pytest
import torch

import fp8ir

x = torch.arange(32.0).view(4, 8)


def compiled(fn, *args, **options):
    return fp8ir.compile(fp8ir.parse(str(fp8ir.trace(fn, *args))), **options)


def test_a_graph_takes_any_count_and_any_layout(device):
    fast, y = compiled(lambda x, y: (x + y, -x), x, x), torch.randn(8, 8, device=device)
    for other in y, y.t(), y[::2], y[:1], y[:0], y[:1].expand(3, 8), y.flatten()[1:57].view(7, 8):
        torch.testing.assert_close(fast(other, other), (other * 2, -other), rtol=0, atol=0)


def test_updates_reach_the_callers_tensor_and_are_not_returned():
    fast, total = compiled(lambda x, total: total.add_(x) * 2, x, x), torch.ones(8, 4).t()
    assert torch.equal(fast(x, total), (x + 1) * 2) and torch.equal(total, x + 1)
    with pytest.raises(fp8ir.Fp8irError, match="shares memory"):
        fast(total, total)


def test_a_symbolic_pitch_is_read_from_the_tensor():
    fast = fp8ir.compile(
        fp8ir.parse("func @f(%x: f32[m,4]{strides=[pitch,1]}) {\n %y = neg %x : f32[m,4]{1,0}\n return %y\n}")
    )
    for other in x[:, :4], x.t(), x.view(8, 4), x[0, :4].expand(3, 4):
        assert torch.equal(fast(other), -other)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((x,), "takes (%x: f32[m,8], %y: f32[m,8]), but is given (f32[4,8])"),
        ((x, 1.0), "but is given (f32[4,8], float)"),
        ((x, x.half()), "takes %y: f32[m,8], with m = 4, but is given f16[4,8]"),
        ((x, x[:2]), "takes %y: f32[m,8], with m = 4, but is given f32[2,8]"),
        ((x[0, 0], x), "takes %x: f32[m,8], but is given f32[]"),
        ((x, x.to("meta")), "is given %x on cpu and %y on meta. Move them"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(args, message):
    with pytest.raises(fp8ir.Fp8irError, match=re.escape(message)) as caught:
        compiled(lambda x, y: x + y, x, x)(*args)
    assert caught.value.location.file == __file__


def test_a_broadcast_parameter_cannot_be_made_by_a_copy():
    with pytest.raises(fp8ir.Fp8irError, match="which no copy can be"):
        compiled(torch.neg, x[0].expand(4, 8))(x)


def test_strict_refuses_a_graph_with_an_opaque_op():
    with pytest.raises(fp8ir.Fp8irError, match=r"the IR lacks aten\.cumsum"):
        compiled(lambda x: x.cumsum(0), x, strict=True)


def test_a_plan_lists_its_kernels():
    fast = compiled(torch.neg, x)
    fast.warmup(x)
    assert fast.plans == [fast.plan(x)] and fast.plan(x).program.kernels


@pytest.mark.parametrize("backend", ["auto", "torch", "numpy"])
@pytest.mark.parametrize("part", [slice(2, 6), slice(-4, None)], ids=str)
def test_a_slice_never_leaves_its_argument(part, backend, device):
    def fn(x):
        return x.t()[:, part] + 1

    x = torch.randn(10, 4, device=device)
    fast = fp8ir.compile(fp8ir.trace(fn, x, dynamic=True), backend=backend)
    assert torch.equal(fast(x[3:]), fn(x[3:]))
    with pytest.raises(fp8ir.Fp8irError, match=r"are not all inside f32\[4,3\]"):
        fast(x[3:6])

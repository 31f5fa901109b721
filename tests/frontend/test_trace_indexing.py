"""Bits, counting, searching, indexing, and writes that fill a buffer."""

import math

import pytest
import torch
import torch.nn.functional as F

import fp8ir
from fp8ir.ir import Concat

E8M0 = torch.float8_e8m0fnu


def flip_signs(x, _):
    y = x.clone()
    y.view(torch.int32).bitwise_xor_(-(2**31))
    return y


TRACED = {
    "exponent": lambda x, _: ((x.view(torch.int32) >> 23 & 255) << 23).view(torch.float32),
    "e8m0": lambda x, _: x.abs().to(E8M0).view(torch.uint8).view(E8M0).float(),
    "written_bits": flip_signs,
    "arange": lambda x, _: x + torch.arange(2, 18, 2.0) + torch.arange(x.shape[0], 0, -1)[:, None],
    "bucketize": lambda x, i: (torch.bucketize(x * 3, i), torch.bucketize(x.round(), i, right=True, out_int32=True)),
    "searchsorted": lambda x, i: (torch.searchsorted(i, 1, side="right"), torch.searchsorted(i[:0], x)),
    "nan_is_last": lambda x, i: torch.bucketize(x * math.nan, i),
    "clamped": lambda x, i: (x[i.clamp(0, x.shape[0] - 1)], x[:, i.clamp(0, 7)[None]], x.index_select(1, i & 7)),
    "table": lambda x, i: F.embedding(i.to(torch.uint8).long() >> 5, x[:1].t()),
    "by_group": lambda x, i: x[0][torch.bucketize(x, i)],
}


@pytest.mark.parametrize("backend", ["torch", "numpy"])
@pytest.mark.parametrize("name", TRACED)
def test_it_traces_to_eagers_values(name, backend):
    x, i = torch.randn(6, 8), torch.tensor([-3, -1, 1, 1, 9])
    got = fp8ir.compile(TRACED[name], backend=backend, strict=True)(x, i)
    torch.testing.assert_close(got, TRACED[name](x, i), rtol=0, atol=0)


@pytest.mark.parametrize(
    "index",
    [
        lambda i: i,
        lambda i: i.clamp(max=7),
        lambda i: i.clamp(0, 8),
        lambda i: i.clamp(0, 7) - 1,
        lambda i: (i.clamp(0, 7) + 125).to(torch.int8).long().clamp(max=7),
        lambda i: torch.arange(i.shape[0]),
    ],
)
def test_an_index_that_may_be_outside_is_left_to_pytorch(index):
    with pytest.raises(fp8ir.Fp8irError, match=r"lacks aten\.index"):
        fp8ir.trace(lambda x, i: x[index(i)], torch.randn(8), torch.tensor([1, 2, 3]), strict=True)


@pytest.mark.parametrize("shape", [(256,), (64, 4)], ids=str)
@pytest.mark.parametrize("order", [range(64), [*range(1, 64, 2), *range(62, -1, -2)]], ids=["in order", "shuffled"])
def test_writes_that_fill_a_buffer_are_one_concat(shape, order):
    def fn(out, x):
        for i in order:
            out.view(-1)[4 * i : 4 * i + 4].view(2, 2).copy_(x + i)

    fast, x = fp8ir.compile(fn, strict=True, dynamic=False), torch.randn(2, 2)
    ours, theirs = torch.zeros(shape), torch.zeros(shape)
    fast(ours, x), fn(theirs, x)
    [graph] = fast.traces
    assert torch.equal(ours, theirs) and not graph.users[graph.params[0]]
    assert [len(node.parts) for node in graph.nodes if isinstance(node, Concat)] == [64]


def test_members_that_fill_a_fixed_buffer_are_fixed():
    def fn(out, first, second):
        out[: first.numel()] = first.flatten()
        out[first.numel() : first.numel() + second.numel()] = second.flatten()
        return out

    for fill in fn, lambda out, *parts: out.copy_(torch.cat([part.flatten() for part in parts])):
        args = torch.zeros(32), torch.randn(4, 2), torch.randn(6, 4)
        graph = fp8ir.trace(fill, *args, strict=True)
        assert not graph.symbols and not graph.users[graph.params[0]]
        assert fp8ir.compile(graph)(*args) is args[0] and torch.equal(args[0][8:], args[2].flatten())


@pytest.mark.parametrize(
    "cut", [torch.unbind, lambda x: x.split(2), lambda x: x.chunk(40), lambda x: x.tensor_split(40)]
)
def test_the_counts_in_an_axis_of_many_pieces_are_fixed(cut):
    """Left symbolic, a few thousand pieces took minutes to trace."""

    def fn(a, b):
        return cut(torch.cat([a.flatten(), b.flatten()]))[-1] + 1

    fast = fp8ir.compile(fn, strict=True)
    for args in (torch.randn(2, 3, 8), torch.randn(5, 8)), (torch.randn(3, 3, 8), torch.randn(2, 8)):
        assert not fp8ir.trace(fn, *args).symbols
        assert torch.equal(fast(*args), fn(*args))


def test_overlapping_writes_at_any_count():
    def fn(out, x):
        out[1:] = x[1:]
        out[:2] = 5
        out[-2:] += 1
        out[1:-1] *= 2

    fast = fp8ir.compile(fn, strict=True)
    for count in 9, 4, 3, 2:
        ours, theirs, x = torch.zeros(count, 2), torch.zeros(count, 2), torch.randn(count, 2)
        fast(ours, x), fn(theirs, x)
        assert torch.equal(ours, theirs)

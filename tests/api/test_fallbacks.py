"""What the IR lacks runs in PyTorch, and is an error under strict=True."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import fp8ir


@torch.library.custom_op("fp8ir_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


@torch.library.custom_op("fp8ir_tests::without_fake", mutates_args=())
def without_fake(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@torch.library.custom_op("fp8ir_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x += 1


OPAQUE = {
    "aten.cumsum": lambda x: (x * 2).cumsum(-1) + 1,
    "aten.max.dim": lambda x: x.max(-1),
    "aten.topk": lambda x: x.t().topk(2, dim=0),
    "aten.scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "aten.view_copy.dtype": lambda x: (x + 1).view(torch.int16) + 1,
    "aten.rand": lambda x: (torch.rand_like(x.t()), torch.rand_like(x), F.dropout(x), torch.empty_like(x).normal_()),
    "fp8ir_tests.triple": lambda x: triple(x + 1) + 1,
}


@pytest.mark.parametrize("op", OPAQUE)
def test_an_op_that_the_ir_lacks_runs_in_pytorch(op, device):
    fn, x = OPAQUE[op], torch.randn(4, 8, device=device)
    fast = fp8ir.compile(fn)
    torch.manual_seed(1)
    got = fast(x)
    torch.manual_seed(1)
    torch.testing.assert_close(got, want := fn(x))
    assert type(got) is type(want) and len(fast.traces) == 1
    with pytest.raises(fp8ir.Fp8irError, match=f"the IR lacks {op}") as caught:
        fp8ir.compile(fn, strict=True)(x)
    assert caught.value.location == (__file__, fn.__code__.co_firstlineno)


def swallowing(x):
    try:
        return x * x.max().item()
    except Exception:
        return x


def writes_through_a_diagonal(x):
    y = x + 1
    y.diagonal().zero_()
    return y


WEIGHT = torch.tensor([2.0, 3.0])
EAGER = {
    "item": lambda x: x / x.abs().max().item(),
    "captured_list": lambda x: x * WEIGHT.tolist()[1],
    "mask": lambda x: x[x > 0],
    "numpy": lambda x: torch.from_numpy(x.numpy() + 1),
    "complex": lambda x: torch.fft.fft(x).abs(),
    "as_strided": lambda x: x[1].as_strided((2, 2), (8, 1)),
    "no_fake_kernel": lambda x: without_fake(x),
    "mutating_op": lambda x: (y := x + 1, increment(y)),
    "batch_statistics": lambda x: (mean := torch.zeros(8), F.batch_norm(x, mean, torch.ones(8), training=True)),
    "no_fake_data": lambda x: x.tensor_split(torch.tensor([1, 3]), 1),
    "bytes_of_booleans": lambda x: (x > 0).view(torch.int8).mul_(2),
    "swallowed": swallowing,
    "diagonal": writes_through_a_diagonal,
}


@pytest.mark.parametrize("name", EAGER)
def test_a_function_without_a_graph_runs_eagerly_with_one_warning(name):
    fn = EAGER[name]
    fast = fp8ir.compile(fn)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for rows in 4, 4, 5:
            x = torch.randn(rows, 8)
            torch.testing.assert_close(fast(x), fn(x))
    assert [(w.filename, "uncompiled" in str(w.message)) for w in warned] == [(__file__, True)]
    with pytest.raises(fp8ir.Fp8irError) as caught:
        fp8ir.compile(fn, strict=True)(x)
    assert caught.value.location.file == __file__


def test_a_negated_view_is_not_read_as_its_memory(device):
    x = torch.ones(2, 4, device=device)
    function, graph = fp8ir.compile(lambda x: x * 2), fp8ir.compile(fp8ir.trace(lambda x: x * 2, x))
    assert function(x).eq(2).all() and graph(x).eq(2).all()
    with pytest.warns(UserWarning, match="uncompiled"):
        assert function(torch._neg_view(x)).eq(-2).all()
    assert graph(torch._neg_view(x)).eq(-2).all()

"""Writes, aliases and gradients behave as in eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import fp8ir


def assign(x, y):
    x[1:3, 2:] = y[:2, :6]
    x[0] = 1.5
    x.t()[0].zero_()
    return x * 2


def through_an_earlier_view(x, y):
    z = x + 1
    row = z.view(-1, 2, 4)[:, 1]
    z += y
    row *= 2
    return z, row + 0


def swap(x, y):
    before = x.clone()
    x.copy_(y)
    y.copy_(before)
    return before


def reshaped_in_place(x, y):
    z = (x + y).unsqueeze_(0).transpose_(1, 2)
    return z.mul_(2)


def strided_and_masked(x, y):
    x[:, ::2] = y[:, 1::2]
    y[y > 0] = 0
    return x.index_copy_(0, torch.tensor([3], device=x.device), y[:1]) + 1


WRITES = [
    assign,
    through_an_earlier_view,
    swap,
    reshaped_in_place,
    strided_and_masked,
    lambda x, y: torch.mul(x, 3, out=y) + 1,
    lambda x, y: x.half().add_(y * 1.0003),
    lambda x, y: F.relu(x, inplace=True) - y,
    lambda x, y: torch.tensor([1.0] * 8, device=x.device).add_(x[0]),
    lambda x, y: (x.contiguous().add_(1), y.t().contiguous().add_(1), x.float().neg_(), y.double().neg_()),
]


@pytest.mark.parametrize("fn", WRITES)
def test_writes_match_eager(fn, device):
    ours = [torch.randn(4, 8, device=device) for _ in range(2)]
    theirs = [tensor.clone() for tensor in ours]
    fast = fp8ir.compile(fn, strict=fn is not strided_and_masked)
    for _ in range(2):
        torch.testing.assert_close((fast(*ours), ours), (fn(*theirs), theirs), rtol=0, atol=0)
    assert len(fast.traces) == 1


def test_a_modules_buffers_are_updated(device):
    class History(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("largest", torch.zeros(2))
            self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

        def forward(self, x):
            self.steps += 1
            self.largest[1] = self.largest[0]
            self.largest.data[0] = x.abs().max()
            return x * self.steps

    module = History().to(device)
    fast = fp8ir.compile(module, strict=True)
    assert [fast(torch.full((2, 2), value, device=device))[0, 0].item() for value in (3.0, 5.0)] == [3, 10]
    assert (module.largest.tolist(), module.steps.item(), len(fast.traces)) == ([5, 3], 2, 1)


@pytest.mark.parametrize("pick", [lambda t: (t[:4], t[4:]), lambda t: (t[:4], t[:4]), lambda t: (t[:4], t[2:6])])
def test_arguments_may_share_memory(pick):
    def fn(x, y):
        x += 1
        return x * y

    fast, ours = fp8ir.compile(fn, strict=True), torch.randn(8, 8)
    fast(torch.zeros(4, 8), torch.zeros(4, 8))
    theirs = ours.clone()
    assert torch.equal(fast(*pick(ours)), fn(*pick(theirs))) and torch.equal(ours, theirs)


@pytest.mark.parametrize("backend", ["auto", "numpy"])
def test_fresh_results_share_memory_with_nothing(backend, device):
    def fn(x):
        y = x + 1
        return x.clone(), x.to(x.dtype, copy=True), torch.cat([x]), x.clamp(max=9), y, x + 1, y.clone(), x[0, 0].clone()

    x = torch.randn(4, 8, device=device)
    results = fp8ir.compile(fn, backend=backend, strict=True)(x)
    before = [tensor.clone() for tensor in (x, *results)]
    for tensor in x, *results:
        tensor += 1
    torch.testing.assert_close([x, *results], [tensor + 1 for tensor in before], rtol=0, atol=0)


def test_an_input_that_is_returned_is_that_input():
    x, y = torch.zeros(2, 2), torch.zeros(2, 2)
    first, second = fp8ir.compile(lambda x, y: (x.add_(1), y))(x, y)
    assert first is x and second is y


def test_a_write_to_a_tensor_that_needs_gradients_keeps_them():
    x = torch.ones(2, 2, requires_grad=True)
    fp8ir.compile(lambda h: h.mul_(3))(x + 0).sum().backward()
    assert torch.equal(x.grad, torch.full((2, 2), 3.0))


@pytest.mark.parametrize("backend", ["torch", "numpy", "emulator"])
def test_a_scatter_into_an_argument_copies_nothing(backend):
    def fn(cache, index, row):
        return cache.index_copy_(0, index, row + 1).sum(0)

    fast, inputs = fp8ir.compile(fn, backend), (torch.zeros(4, 2), torch.tensor([2]), torch.ones(1, 2))
    assert fp8ir.check(fast, *inputs).results and not inputs[0].any()
    assert fast(*inputs).tolist() == [2, 2] and inputs[0][:, 0].tolist() == [0, 0, 2, 0]
    plan = str(fast.plan(*inputs).graph)
    assert "= scatter " in plan and "overwrites = [[0, 0]]" in plan if backend == "emulator" else "index_copy_." in plan

"""Several calls in a row, around state that is not an argument's value. Each gives what it gives uncompiled."""

import collections
import contextvars
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8ir

pytestmark = pytest.mark.filterwarnings("ignore:fp8ir runs this function in PyTorch")
SCENARIOS = []
scenario = SCENARIOS.append


def learning(*shape):
    return torch.randn(shape, requires_grad=True)


def with_gradient(fn, x):
    (y := fn(x)).sum().backward()
    return y, x.grad


@scenario
def dropout_in_a_checkpoint(compiled):
    fn = compiled(lambda x: checkpoint(lambda t: F.dropout(t) * t, x, use_reentrant=False))
    return with_gradient(fn, learning(64))


@scenario
def a_reentrant_checkpoint(compiled):
    return with_gradient(compiled(lambda x: checkpoint(torch.sin, x, use_reentrant=True) * x), learning(8))


@scenario
def a_seed_inside(compiled):
    def fn(x):
        torch.manual_seed(5)
        return x + torch.rand_like(x)

    fast, x = compiled(fn), torch.randn(8)
    return fast(x), fast(x)


@scenario
def an_optimizers_step(compiled):
    w = learning(4)
    optimizer = torch.optim.SGD([w], 1.0)
    step = compiled(optimizer.step)
    for factor in 1, 10, 100:
        optimizer.zero_grad()
        (w * factor).sum().backward()
        step()
    return w


@scenario
def an_optimizers_setting(compiled):
    optimizer, x = torch.optim.SGD([learning(4)], 1.0), torch.randn(4)
    fn = compiled(lambda x: x * optimizer.param_groups[0]["lr"])
    before, optimizer.param_groups[0]["lr"] = fn(x), 0.5
    return before, fn(x)


@scenario
def an_arguments_gradient(compiled):
    w = learning(4)
    w.grad = torch.randn(4)
    return compiled(lambda p: p * 1 if p.grad is None else p - p.grad)(w)


@scenario
def whether_a_tensor_requires_gradients(compiled):
    direct = compiled(lambda x: x * (2 if x.requires_grad else 3))
    computed = compiled(lambda x: x * (2 if x.sin().requires_grad else 3))
    return [(fn(torch.randn(4)), with_gradient(fn, learning(4))) for fn in (direct, computed)]


@scenario
def a_forward_that_asks_whether_it_needs_gradients(compiled):
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (2 if ctx.needs_input_grad[0] else 3)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    fn = compiled(lambda x: Asking.apply(x.sin()))
    return fn(torch.randn(4)), with_gradient(fn, learning(4))


@scenario
def a_weight_that_is_frozen_later(compiled):
    layer = nn.Linear(4, 4)
    penalty = compiled(lambda: sum(p.square().sum() for p in layer.parameters() if p.requires_grad))
    before = penalty()
    layer.weight.requires_grad_(False)
    return before, penalty()


@scenario
def hooks_that_are_added_later(compiled):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), learning(3, 4)
    fn = compiled(model)
    fn(x).sum().backward()
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, y: y * 2):
        doubled = fn(x)
    model[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 0,))
    return doubled, with_gradient(fn, x)


@scenario
def mappings_that_are_no_dict(compiled):
    fn, batch = compiled(lambda batch: batch["x"] * 2), collections.UserDict(x=torch.randn(4))
    before, batch["x"] = fn(batch), torch.randn(4)
    return before, fn(batch), fn(collections.UserDict(x=torch.randn(4)))


@scenario
def values_of_a_thread_or_a_context(compiled):
    local, variable, x, results = threading.local(), contextvars.ContextVar("shift"), torch.randn(4), []
    fn = compiled(lambda x: x * local.factor + variable.get())

    def call(factor, shift):
        local.factor = factor
        variable.set(shift)
        results.append(fn(x))

    for values in (2, 0), (3, 0), (3, 1):
        call(*values)
    (thread := threading.Thread(target=call, args=(4, 1))).start()
    thread.join()
    return results


@scenario
def an_attribute_of_a_computed_name(compiled):
    class Settings:
        factor1 = 2

    x, number = torch.randn(4), 1
    fn = compiled(lambda x: x * getattr(Settings(), f"factor{number}"))
    before, Settings.factor1 = fn(x), 3
    return before, fn(x)


@scenario
def inference_mode(compiled):
    fn, x = compiled(lambda x: x * (2 if torch.is_inference_mode_enabled() else 3)), torch.randn(4)
    return torch.no_grad()(fn)(x), torch.inference_mode()(fn)(x)


@scenario
def attributes_of_tensors(compiled):
    def tagged(x):
        (y := x * 2).scale = x.amax()
        return y

    fn, x = compiled(lambda x: x * getattr(x, "scale", 1.0)), torch.randn(4)
    before, x.scale = fn(x), 2.0
    return before, fn(x), compiled(tagged)(torch.randn(4)).scale


@scenario
def one_tensor_twice(compiled):
    fn, x = compiled(lambda a, b: a * 2 if a is b else a - b), torch.randn(4)
    return fn(x, torch.randn(4)), fn(x, x)


@scenario
def a_result_changed_in_place(compiled):
    layer = nn.Linear(4, 4)
    y = compiled(layer)(torch.randn(2, 3, 4))
    y += 1
    y.relu_().sum().backward()
    return y, layer.weight.grad


@scenario
def a_recurrent_layer(compiled):
    return compiled(nn.LSTM(4, 4))(torch.randn(3, 2, 4))


@pytest.mark.parametrize("run", SCENARIOS, ids=lambda run: run.__name__)
def test_it_matches_eager(run):
    outcomes = []
    for compiled in fp8ir.compile, lambda fn: fn:
        torch.manual_seed(0)
        outcomes.append(run(compiled))
    torch.testing.assert_close(*outcomes)


def test_harmless_cases_are_still_compiled():
    def fn(a, b):
        y = checkpoint(torch.sin, a, use_reentrant=False) if a.requires_grad else a
        return y + b if a.dtype is b.dtype and b is not None else y

    fast, x = fp8ir.compile(fn, strict=True), learning(4)
    x.unread = 1
    torch.testing.assert_close(torch.autograd.grad(fast(x, x).sum(), x)[0], x.cos() + 1)
    assert fast.plans and fast.backward_plans

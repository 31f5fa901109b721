"""Functions under torch.compile behave as in eager PyTorch."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fp8ir.dynamo
from tests.dynamo.harness import in_pytorch


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    group = "torch_dynamo_backends"
    assert EntryPoint("fp8ir", project["entry-points"][group]["fp8ir"], group).load() is fp8ir.dynamo.backend


@pytest.mark.parametrize(
    ("option", "words"), [({"mode": "fast"}, "no mode 'fast'"), ({"options": {"a": 1}}, "given a")]
)
def test_an_unknown_option_is_refused(backend, option, words):
    with pytest.raises(Exception, match=words):
        torch.compile(lambda x: x + 1, backend=backend, **option)(torch.ones(2))


def test_ops_keep_their_lines(backend):
    def fn(x):
        return x.cumsum(0)

    torch.compile(fn, backend=backend)(torch.ones(4))
    assert backend.traces[0].results[0].location == (__file__, fn.__code__.co_firstlineno + 1)


def test_one_trace_serves_every_size(backend, device):
    def fn(x, y, w):
        both = torch.cat([x, y], 1)
        return (both.flatten(0, 1) @ w).relu() / both.shape[1], both.shape[0] * 2

    fast, w = torch.compile(fn, backend=backend, dynamic=True), torch.randn(16, 8, device=device)
    for batch, first, second in (2, 3, 5), (4, 7, 6), (3, 40, 2):
        x, y = (torch.randn(batch, length, 16, device=device) for length in (first, second))
        assert_close(fast(x, y, w), fn(x, y, w))
    assert len(backend.traces) == 1


def test_an_integer_argument_is_symbolic_too(backend, device):
    def fn(x, offset):
        return x + torch.arange(4, device=x.device) * offset

    fast, x = torch.compile(fn, backend=backend, dynamic=True), torch.ones(4, device=device)
    for offset in 5, 6, 900, 1:
        assert_close(fast(x, offset), fn(x, offset))
    assert len(backend.traces) <= 2
    for offset in 0, -3:
        assert_close(fast(x, offset), fn(x, offset))


def test_a_float_argument_may_change(backend, device):
    fast, x = torch.compile(lambda x, by: x * by + 1, backend=backend), torch.randn(4, 8, device=device)
    for by in 0.5, 1.5, 2.5, -1.0:
        assert_close(fast(x, by), x * by + 1)


class Shifted(torch.nn.Module):
    def forward(self, x):
        return x + self.by


def test_a_modules_float_is_a_constant_until_it_changes(backend):
    module, x = Shifted(), torch.zeros(4, 8)
    fast = torch.compile(module, backend=backend, dynamic=True)
    for module.by in 0.25, 1.5:
        assert fast(x).eq(module.by).all()
    assert [len(graph.params) for graph in backend.traces] == [1, 1]


def test_a_slice_of_changing_pitch_needs_no_new_trace(backend):
    fast = torch.compile(lambda x: x * 2, backend=backend, dynamic=True)
    for width in range(10, 16):
        x = torch.randn(3, width)[:, 2:6]
        assert_close(fast(x), x * 2)
    assert len(backend.traces) == 1


def write_to_cache(cache, position, x):
    cache.index_copy_(0, position, x * 2)
    position.add_(1)
    return cache.sum(0)


def write_before_complex_numbers(cache, position, x):
    cache[position] = x * 2
    position += 1
    return torch.fft.fft(cache).real.sum(0) + cache[0]


@pytest.mark.parametrize("fn", [write_to_cache, write_before_complex_numbers])
def test_a_cache_is_written_without_a_copy(backend, fn):
    ours, theirs = ([torch.zeros(8, 4), torch.tensor([2])] for _ in range(2))
    fast = torch.compile(fn, backend=backend, fullgraph=True)
    for x in torch.randn(3, 1, 4):
        assert_close(fast(*ours, x), fn(*theirs, x))
        assert_close(ours, theirs)
    assert in_pytorch(backend) in (["index_copy_"], ["index_put_"])


def test_a_cache_that_is_read_before_the_write_keeps_its_old_values(backend):
    def fn(cache, position, x):
        old = cache.clone()
        cache.index_copy_(0, position, x)
        return (cache - old).cumsum(0)

    cache, position, x = torch.ones(4, 2), torch.tensor([1]), torch.zeros(1, 2)
    assert_close(torch.compile(fn, backend=backend)(cache, position, x), fn(torch.ones_like(cache), position, x))
    assert cache.sum() == 6


def test_results_share_memory_as_in_eager(backend):
    def fn(x):
        x.mul_(2)
        y = x + 1
        return x[1:], y, y.t()

    x = torch.ones(3, 3)
    part, y, turned = torch.compile(fn, backend=backend)(x)
    part.zero_()
    y[0, 1] = 7
    assert x.sum() == 6 and turned[1, 0] == 7


def leaves_grad_mode_off(x):
    torch.set_grad_enabled(False)
    return x + 1


def test_a_change_of_grad_mode_stays(backend):
    with torch.enable_grad():
        torch.compile(leaves_grad_mode_off, backend=backend)(torch.ones(2))
        assert not torch.is_grad_enabled()


@torch.library.custom_op("fp8ir_tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x *= 2


def with_a_custom_write(x):
    y = x + 1
    double_in_place(y)
    return y - 3


BEYOND_THE_IR = {
    "complex": lambda x: torch.view_as_real(torch.view_as_complex((x + 1).view(4, 4, 2)) * 1j).flatten(1) * 2,
    "nonzero": lambda x: (x + 1)[(x > 0).any(1).nonzero()[:, 0]].sum(0) * 2,
    "item": lambda x: (x + 1) * (x > 0).sum().item(),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,)) * 2,
    "as_strided": lambda x: (x + 1).as_strided((2, 2), (8, 1), 3) * 2,
    "custom_write": with_a_custom_write,
    "on_the_cpu": lambda x: (x + 1).cpu().cumsum(0).to(x.device) * 2,
    "literal": lambda x: (x + 1) * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8], device=x.device),
    "batch_statistics": lambda x: F.batch_norm(x + 1, x[0] * 0, x[0] * 0 + 1, training=True) * 2,
}


@pytest.mark.parametrize("name", BEYOND_THE_IR)
def test_the_work_around_an_op_that_no_graph_holds_is_compiled(backend, name):
    fn = BEYOND_THE_IR[name]
    fast = torch.compile(fn, backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for x in torch.randn(2, 4, 8):
            assert_close(fast(x), fn(x))
    assert backend.plans


def test_random_numbers_are_eagers(backend, device):
    def fn(x):
        return F.dropout(x) + torch.rand_like(x)

    x, results = torch.ones(4, 8, device=device), []
    for each in fn, torch.compile(fn, backend=backend):
        torch.manual_seed(1)
        results.append([each(x), each(x)])
    assert_close(*results)


def test_autocast_is_honoured(backend):
    layer, x = torch.nn.Linear(16, 16), torch.randn(4, 16)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert_close(torch.compile(layer, backend=backend)(x), layer(x))


def test_a_compiled_function_may_be_called_inside(backend):
    inner = fp8ir.compile(lambda x: x * 2)
    assert torch.compile(lambda x: inner(x + 1) - 1, backend=backend)(torch.ones(2, 2)).eq(3).all()


def test_an_empty_cache_is_no_input(backend, device):
    def fn(x):
        return torch.cat([torch.tensor([], device=x.device), x], -2)

    x = torch.randn(2, 3, 4, device=device)
    assert_close(torch.compile(fn, backend=backend)(x), x)
    assert len(backend.traces[0].params) == 1

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from tests.dynamo.test_backend import BEYOND_THE_IR, write_before_complex_numbers, write_to_cache


def graph_launches(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    return sum(event.name == "cudaGraphLaunch" for event in profile.events())


def test_the_mode_changes_nothing_on_the_cpu(backend):
    assert torch.compile(lambda x: x + 1, backend=backend, mode="reduce-overhead")(torch.ones(1)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [write_to_cache, write_before_complex_numbers])
@pytest.mark.parametrize("static", [True, False])
def test_replays_write_to_the_callers_cache(backend, fn, static):
    ours, theirs = ([torch.zeros(8, 4, device="cuda"), torch.tensor([1], device="cuda")] for _ in range(2))
    for tensor in ours * static:
        torch._dynamo.mark_static_address(tensor)
    fast = torch.compile(fn, backend=backend, mode="reduce-overhead")
    for x in torch.randn(5, 1, 4, device="cuda"):
        assert_close(fast(*ours, x), fn(*theirs, x))
        assert_close(ours, theirs)
    assert graph_launches(lambda: fast(*ours, x)) == static


@pytest.mark.gpu
@torch.no_grad()
def test_replays_follow_sizes_and_weights(backend):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()).cuda()
    fast = torch.compile(model, backend=backend, mode="reduce-overhead", dynamic=True)
    for step, rows in enumerate([4, 4, 4, 6, 6, 6, 4, 4, 6, 6]):
        model[0].weight.mul_(1.1)
        if step == 7:
            model[0].bias = torch.nn.Parameter(torch.randn(16, device="cuda"))
        x = torch.randn(rows, 16, device="cuda")
        assert_close(fast(x), model(x))
    assert graph_launches(lambda: fast(x)) == 1


@pytest.mark.gpu
def test_a_training_step_is_two_replays(backend):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.SiLU()).cuda()
    fast, skipped = (
        torch.compile(model, backend=backend, mode="reduce-overhead"),
        counters["inductor"]["cudagraph_skips"],
    )
    for x in torch.randn(4, 8, 16, device="cuda"):
        got = torch.autograd.grad(fast(x).square().sum(), model.parameters())
        assert_close(got, torch.autograd.grad(model(x).square().sum(), model.parameters()))
        del got
    assert graph_launches(lambda: fast(x).sum().backward()) == 2
    assert counters["inductor"]["cudagraph_skips"] == skipped


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nonzero", "item", "cond", "on_the_cpu", "literal"])
def test_what_cannot_be_recorded_still_runs(backend, name):
    fn = BEYOND_THE_IR[name]
    fast = torch.compile(fn, backend=backend, mode="reduce-overhead", fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for x in torch.randn(4, 4, 8, device="cuda"):
            assert_close(fast(x), fn(x))

"""What a call allocates and when, which needs no GPU."""

from dataclasses import replace

import pytest
import torch

import fp8ir
from fp8ir.backends import cuda
from fp8ir.backends.cuda.allocation import SLOT_ALIGN, Allocation
from fp8ir.frontend.tensors import sizes_of
from fp8ir.ir import Fusion, Opaque, SizeRanges, Skeleton
from fp8ir.ir.size import evaluate, round_up
from fp8ir.passes import run_passes
from tests.backends.cuda import blocks
from tests.backends.cuda.blocks import gelu_mlp, mlp_inputs, on


def planned(fn, tokens):
    """The allocation, and the bytes held during each stage."""
    with torch.device("meta"):
        inputs = mlp_inputs(gelu_mlp, (tokens,), 768, 3072)
    traced = fp8ir.trace(fn, *inputs)
    sizes = sizes_of(traced.params, inputs)
    graph = run_passes(traced, replace(cuda.target(None), sizes=SizeRanges(sizes)))
    steps = [node for node in graph.nodes if isinstance(node, Fusion | Opaque)]
    library = {step for step in steps if isinstance(step, Opaque) or step.skeleton is Skeleton.LIBRARY}
    allocation, live, held = Allocation(graph, steps, library, sizes), {}, []
    for stage in allocation.stages:
        live |= {number: evaluate(t.span, sizes) * t.dtype.itemsize for number, t in stage.made.items()}
        held.append(sum(live.values()))
        used = [place for s in stage.steps for place in (*map(allocation.place, s.inputs), *allocation.results(s))]
        assert all(tensor < len(inputs) or offset < live[tensor] for tensor, offset in used)
        for number in stage.freed:
            del live[number]
    assert set(live) == {allocation.place(result).tensor for result in graph.results}
    return allocation, held


def test_a_small_call_is_one_stage_with_one_workspace():
    [stage] = planned(gelu_mlp, 2)[0].stages
    assert len(stage.made) == 2


@pytest.mark.parametrize("tokens", [8, 512, 16384])
def test_the_wide_intermediate_is_freed_before_the_result_is_allocated(tokens):
    assert max(planned(gelu_mlp, tokens)[1]) <= round_up(tokens * (3072 * 3 + 8), SLOT_ALIGN)


def test_the_workspace_is_held_only_from_its_first_use_to_its_last():
    def fn(x, *weights):
        return gelu_mlp(x.cumsum(0), *weights).cumsum(0)

    held = planned(fn, 8)[1]
    assert (held[0], held[-1]) == (8 * 768 * 2, 2 * 8 * 768 * 2)


@pytest.mark.gpu
def test_the_peak_on_the_gpu_is_the_planned_one():
    fast, inputs = fp8ir.compile(gelu_mlp), on("cuda", mlp_inputs(gelu_mlp, (512,), 768, 3072))
    blocks.assert_close(fast(*inputs), gelu_mlp(*inputs), decibels=30)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    fast(*inputs)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == max(planned(gelu_mlp, 512)[1])

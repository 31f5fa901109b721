"""Tall matmuls claim their tiles from a counter. Each block here takes more tiles than its queue holds."""

import pytest
import torch

import fp8ir
from fp8ir.backends.cuda.lowering import tiling
from tests.backends.cuda.blocks import BF16, on
from tests.backends.cuda.ragged import block_scaled, matmul, operands, residual

pytestmark = pytest.mark.gpu
M, K, N = 200_001, 48, 264


class Tall:
    """Each version has another result, so a tile that is left out cannot hide behind what the memory held."""

    def __init__(self):
        self.fast = fp8ir.compile(matmul, strict=True)
        a, w, sa, sw = on("cuda", operands(M, K, N))
        self.versions = [(a, w, sa * 2**version, sw) for version in range(3)]
        self.wants = [(a.float() @ w.float().t() * sa * sw).to(BF16) for a, w, sa, sw in self.versions]

    def is_right_in_turn(self):
        return all(torch.equal(self.fast(*self.versions[turn % 3]), self.wants[turn % 3]) for turn in range(7))


@pytest.mark.parametrize("tile", [(64, 32, 1), (128, 256, 1), (128, 256, 2)], ids=str)
def test_each_call_finds_its_counter_at_zero(tile, monkeypatch):
    for name, value in zip(("HEIGHTS", "WIDTHS", "CLUSTERS"), tile, strict=True):
        monkeypatch.setattr(tiling, name, (value,))
    tall = Tall()
    assert tall.is_right_in_turn()
    assert all(kernel.source.takes_counter for kernel in tall.fast.plans[0].program.generated.values())


def test_blocks_take_turns_once_the_counters_are_used_up(monkeypatch):
    from fp8ir.backends.cuda import binding

    monkeypatch.setattr(binding, "COUNTERS", 0)
    monkeypatch.setattr(binding, "_counters", {})
    assert Tall().is_right_in_turn()


def test_graphs_captured_on_one_stream_replay_side_by_side():
    tall, graphs, results = Tall(), [torch.cuda.CUDAGraph() for _ in range(3)], []
    tall.fast(*tall.versions[0])
    for graph, version in zip(graphs, tall.versions, strict=True):
        with torch.cuda.graph(graph):
            results.append(tall.fast(*version))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(10):
        for graph, result, stream in zip(graphs, results, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(500_000)
                result.zero_()
                graph.replay()
        torch.cuda.synchronize()
        assert all(map(torch.equal, results, tall.wants))


def test_a_residual_follows_the_claimed_tiles():
    a, w, sa, sw = on("cuda", operands(M, K, N))
    x = torch.randn(M, N, device="cuda", dtype=BF16)
    want = x + (a.float() @ w.float().t() * sa * sw).to(BF16)
    assert torch.equal(fp8ir.compile(residual, strict=True)(a, w, sa, sw, x), want)


def test_block_scales_follow_the_claimed_tiles():
    """The rows are independent, so short pieces, whose blocks take turns, give the same bits."""
    graph, *inputs = block_scaled(320_000)
    a, w, sa, sb = on("cuda", inputs)
    piece = fp8ir.compile(block_scaled(2000)[0])
    want = torch.cat([piece(rows, w, scales, sb) for rows, scales in zip(a.split(2000), sa.split(2000), strict=True)])
    assert torch.equal(fp8ir.compile(graph)(a, w, sa, sb), want)

"""Kernels start early and share buffers. Whatever runs beside them, each call sees what its stream wrote before it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fp8ir
from tests.backends.cuda import blocks, ragged
from tests.backends.cuda.blocks import mlp_inputs, on, randn, swiglu

pytestmark = pytest.mark.gpu
NAMES = [
    *("very long rows", "transpose", "few rows, long K", "many rows, long K", "many rows, block scales"),
    *("long columns", "FP8 weights", "many tiles, residual"),
    *("groups of rows", "weight gradient", "mlp of one token", "mlp of few tokens", "mlp of many tokens"),
]
DELAY_CYCLES = 2_000_000


def same(got, want):
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return all(torch.equal(g.float(), w.float()) for g, w in pairs)


class Program:
    """Two sets of inputs, and what each gives on an otherwise idle GPU."""

    def __init__(self, name):
        self.fast, inputs = ragged.compiled(name)
        self.inputs = on("cuda", inputs)
        self.versions = [on("cuda", inputs), on("cuda", inputs)]
        for x in self.versions[1]:
            x.copy_(x.float().roll(1) * 0.5 if x.is_floating_point() else x // 2)
        self.wants = [self.fast(*version) for version in self.versions]
        assert not same(*self.wants)

    def write(self, inputs, turn):
        """Arithmetic, since a plain copy is no kernel, and nothing overlaps with it."""
        for x, new in reversed(list(zip(inputs, self.versions[turn % 2], strict=True))):
            whole = torch.uint8 if x.itemsize == 1 else x.dtype
            torch.mul(new.view(whole), 1, out=x.view(whole))

    def alternates(self, turns):
        """On the current stream, with the GPU held back until many calls are queued."""
        inputs, results = (
            [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") for x in self.inputs],
            [],
        )
        torch.cuda._sleep(DELAY_CYCLES)
        for turn in range(turns):
            self.write(inputs, turn)
            results.append(self.fast(*inputs))
        return all(same(got, self.wants[turn % 2]) for turn, got in enumerate(results))


@pytest.fixture(params=NAMES)
def program(request):
    return Program(request.param)


def test_a_side_stream_sees_what_was_written_just_before(program):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert program.alternates(40)


def test_two_streams_at_once(program):
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
    for turn in range(80):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(program.fast(*program.versions[turn % 2]))
    torch.cuda.synchronize()
    assert all(same(got, program.wants[turn % 2]) for turn, got in enumerate(results))


@pytest.mark.parametrize("own_streams", [False, True])
def test_several_threads(program, own_streams):
    def run(_):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return program.alternates(20)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(4)))


def test_a_replayed_graph_reads_changed_inputs(program):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = program.fast(*program.inputs)
        program.write(program.inputs, 1)
        second = program.fast(*program.inputs)
    for turn in range(20):
        program.write(program.inputs, turn)
        graph.replay()
        assert same(first, program.wants[turn % 2])
        assert same(second, program.wants[1])


@pytest.mark.parametrize("tokens", [24, 700])
def test_a_captured_graph_outlives_larger_calls_and_its_function(tokens):
    fast, (x, *weights) = fp8ir.compile(swiglu, strict=True), on("cuda", mlp_inputs(swiglu, (tokens,), 512, 1024))
    graph = torch.cuda.CUDAGraph()
    gc.collect()  # an earlier graph that the collector freed during the capture would spoil it
    with torch.cuda.graph(graph):  # the very first call: tracing and loading happen in here too
        result = fast(x, *weights)
    fast(randn(2000, 512).cuda(), *weights)
    want = fast(x.copy_(randn(tokens, 512)), *weights)
    del fast
    torch.cuda.empty_cache()
    graph.replay()
    assert torch.equal(result, want)


@pytest.mark.parametrize("tokens", [24, 300])
def test_weights_that_our_own_kernel_has_just_written(tokens):
    """It lets the next kernel start at once, so a matmul that loaded its weights early would read the old ones."""

    def refresh(w, wide):
        w.copy_(wide)

    def two_layers(x, w):
        one = torch.ones((), device=x.device)
        return ragged.matmul(ragged.matmul(x, w, one, one).clamp(-3, 3).to(blocks.E4M3), w, one, one)

    def both(x, w, wide):
        refresh(w, wide)
        return two_layers(x, w)

    x, w, *wides = on(
        "cuda",
        [
            blocks.ints(tokens, 4096),
            blocks.ints(4096, 4096),
            *(blocks.ints(4096, 4096, dtype=blocks.F32) for _ in range(2)),
        ],
    )
    write, read, together = (fp8ir.compile(fn, strict=True, dynamic=False) for fn in (refresh, two_layers, both))
    wants, results = [read(x, wide.to(blocks.E4M3)) for wide in wides], []
    write(w, wides[1])
    together(x, w, wides[1])
    torch.cuda._sleep(DELAY_CYCLES)
    for _ in range(20):
        write(w, wides[0])
        results += [read(x, w), together(x, w, wides[1])]
    assert all(torch.equal(got, wants[turn % 2]) for turn, got in enumerate(results))


def test_new_threads_have_no_context_yet():
    fast, inputs = ragged.compiled("few rows")
    inputs = on("cuda", inputs)
    results = []
    for _ in range(4):  # the later threads find their arguments packed, and so launch before any other CUDA call
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(fast, *inputs).result().cpu())
    assert all(same(got, fast(*inputs).cpu()) for got in results)

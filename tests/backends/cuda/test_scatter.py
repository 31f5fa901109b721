"""Writes to rows of an argument, such as a cache's."""

import re
import subprocess
import sys

import pytest
import torch

import fp8ir
from tests.backends.cuda.blocks import BF16, E4M3, assert_equal, randn


def append(axis):
    def fn(cache, rows, index, other):
        cache.index_copy_(axis, index, (rows * 2).to(cache.dtype))
        return other + 1

    return fn


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("shape", "axis", "count", "dtype"),
    [((2, 3, 40, 64), 2, 1, BF16), ((900, 5, 7), 0, 301, torch.float32), ((16, 24), -1, 8, BF16), ((1, 1), 0, 1, BF16)],
)
def test_only_the_new_rows_are_written_and_by_the_kernel_beside_them(backend, shape, axis, count, dtype):
    rows = randn(*torch.empty(shape).narrow(axis, 0, count).shape)
    inputs = [randn(*shape, dtype=dtype), rows, torch.randperm(shape[axis])[:count], randn(3, 8)]
    given = [x.to("cuda" if backend == "cuda" else "cpu", copy=True) for x in inputs]
    fast = fp8ir.compile(append(axis), backend=backend, dynamic=False)
    assert_equal(fast(*given), append(axis)(*inputs))
    assert_equal(given[0], inputs[0])
    report = fp8ir.explain(fast, *given)
    assert (report.kernels, report.pytorch_steps) == (1, 0)
    assert report.steps[0].bytes <= 6 * rows.numel() + 8 * count + 96


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rows_that_a_reduction_makes_and_a_reader_of_the_new_cache(backend):
    def fn(cache, rows, index):
        cache.index_copy_(1, index, rows - rows.amax(-1, keepdim=True))
        return cache.amin(-1)

    inputs = [randn(64, 4, 32).transpose(0, 1), randn(4, 3, 32), torch.tensor([63, 0, 7])]
    given = [x.to("cuda" if backend == "cuda" else "cpu", copy=True) for x in inputs]
    assert_equal(fp8ir.compile(fn, backend=backend, dynamic=False)(*given), fn(*inputs))
    assert_equal(given[0], inputs[0])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.uint8, E4M3, torch.float8_e8m0fnu, torch.float64])
def test_a_cache_of_any_dtype(dtype):
    cache, rows = torch.ones(4, 8).to(dtype), randn(2, 8).abs().round().to(dtype)
    want = torch.stack([cache[0], rows[1], cache[2], rows[0]])
    fp8ir.compile(torch.Tensor.index_copy_, backend="emulator", dynamic=False)(cache, 0, torch.tensor([3, 1]), rows)
    assert_equal(cache, want)


@pytest.mark.gpu
def test_an_index_past_the_end_is_named():
    script = """
import torch, fp8ir
cache, rows, index = torch.zeros(4, 8).cuda(), torch.ones(1, 8).cuda(), torch.tensor([4]).cuda()
fp8ir.compile(lambda cache, rows, index: cache.index_copy_(0, index, rows), dynamic=False)(cache, rows, index)
torch.cuda.synchronize()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode and re.search("fp8ir.*index out of bounds", run.stderr)

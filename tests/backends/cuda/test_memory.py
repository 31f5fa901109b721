"""Kernels touch only their own tensors, and calls leave nothing behind."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fp8ir.backends import cuda
from tests.backends.cuda import ragged
from tests.backends.cuda.blocks import assert_close, on

pytestmark = pytest.mark.gpu
BAND = 1 << 20
POISONS = (0xFF, 0x7B)
"""NaN in every float format, and a huge number, which a maximum would not drop."""


class Guarded:
    """Allocates each tensor between bands of one byte, which also fills the tensor and the gaps between its rows."""

    def __init__(self, poison):
        self.poison, self.made = poison, []

    def allocate(self, shape, strides, dtype, misalignment=0):
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = torch.full((2 * BAND + span * dtype.itemsize,), self.poison, dtype=torch.uint8, device="cuda")
        tensor = memory.view(dtype).as_strided(shape, strides, (BAND + misalignment) // dtype.itemsize)
        self.made.append((memory, tensor))
        return tensor

    def copy(self, x):
        return self.allocate(x.shape, x.stride(), x.dtype, x.data_ptr() % 16).copy_(x)

    def assert_bands_are_whole(self):
        for memory, tensor in self.made:
            outside, size = memory != self.poison, tensor.itemsize
            strides = [stride * size for stride in tensor.stride()]
            outside.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size).zero_()
            assert not outside.any(), f"{outside.nonzero()[0].item() - BAND} bytes from {tensor.dtype}{tensor.shape}"


def outcome(fast, inputs):
    return [x for x in tree_leaves(fast(*inputs)) if x is not None] + list(inputs)


@pytest.mark.parametrize("name", ragged.PROGRAMS)
def test_nothing_outside_a_tensor_is_written_or_reaches_a_result(name, monkeypatch):
    from fp8ir.backends.cuda import binding

    reference, inputs = ragged.compiled(name, "numpy")
    want, runs = outcome(reference, on("cuda", inputs)), []
    for pipeline in (cuda.PIPELINE, ragged.WITHOUT_WORKSPACE):
        monkeypatch.setattr(cuda, "PIPELINE", pipeline)
        for guarded in map(Guarded, POISONS):
            monkeypatch.setattr(binding, "_allocate", guarded.allocate)
            runs.append(outcome(ragged.compiled(name)[0], [guarded.copy(x) for x in inputs]))
            guarded.assert_bands_are_whole()
    for expected, first, *others in zip(want, *runs, strict=True):
        assert_close(first, expected, decibels=33 if "mlp" in name else None)
        assert all(torch.equal(bits(other), bits(first)) for other in others)


def bits(x):
    return x.flatten().contiguous().view(torch.uint8)


def test_the_bands_show_a_write_past_a_row():
    guarded = Guarded(0xFF)
    x = guarded.allocate((3, 5), (8, 1), torch.float32)
    x.zero_()
    guarded.assert_bands_are_whole()
    x.as_strided((1, 6), (8, 1)).zero_()
    with pytest.raises(AssertionError, match="20 bytes from"):
        guarded.assert_bands_are_whole()


@pytest.mark.parametrize("name", ragged.PROGRAMS)
def test_a_thousand_repeats_give_the_same_bits(name):
    fast, inputs = ragged.compiled(name)
    inputs = on("cuda", inputs)
    buffer = next((x for x in inputs if "in place" in name and not x.is_contiguous()), torch.empty(0))
    before, differences = buffer.clone(), torch.zeros((), dtype=torch.bool, device="cuda")

    def run():
        buffer.copy_(before)
        results = [x for x in tree_leaves(fast(*inputs)) if x is not None]
        return torch.cat([bits(x) for x in results or [buffer]])

    first = run()
    for _ in range(1000):
        differences |= (run() != first).any()
    assert not differences


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    """API errors are off, for cuda-bindings asks the driver for functions that it may lack.

    racecheck cannot follow one lane's arriving at a barrier for its warp, which is how block scales are handed over.
    """
    flagged = ("many rows, block scales", "many tiles, block scales")
    names = [name for name in ragged.PROGRAMS if tool != "racecheck" or name not in flagged]
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=fp8ir_"]
    run = subprocess.run(
        [*sanitizer, "--report-api-errors", "no", sys.executable, "-m", "tests.backends.cuda.ragged", *names],
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("ran ") == 2 * len(names)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_100_000_calls_leak_neither_host_nor_gpu_memory():
    """Every fourth call has an input at an address that no recent one had, so that its arguments are packed anew."""
    fast, inputs = ragged.compiled("mlp of few tokens")
    x, *weights = on("cuda", inputs)
    pool = x.flatten().repeat(102)

    def used_after(turns):
        for turn in turns:
            fast(pool[8 * turn :][: x.numel()].view(x.shape) if turn % 4 == 0 else x, *weights)
        torch.cuda.synchronize()
        gc.collect()
        return resident_bytes(), sys.getallocatedblocks(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    before, after = used_after(range(40_000)), used_after(range(100_000))
    assert after[0] - before[0] < 2_000_000
    assert after[1] - before[1] < 1000
    assert after[2:] == before[2:]

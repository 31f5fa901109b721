"""The clocks. Times are medians, in microseconds a call."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fp8ir.frontend.structure import flatten

Function: TypeAlias = Callable[..., Any]
Arguments: TypeAlias = Sequence[Any]

REST_SECONDS = 0.02
"""Before each repeat on a GPU, so that every contender starts in the same power state."""
HEAD_START_CYCLES = 1_000_000
"""The GPU idles this long while the host queues the replays. Else a short one would wait for its launch."""
MOST_CALLS, LOOP_MICROSECONDS = 100, 5000


class KernelEnd(NamedTuple):
    microseconds: float
    name: str


class Replay:
    """A call on each set of arguments, captured in one CUDA graph so that the host's time does not count."""

    def __init__(self, fn: Function, argument_sets: Sequence[Arguments]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._outputs = [flatten(fn(*args)).tensors for args in argument_sets]  # kept, so writes leave L2 too

    def microseconds(self, repeats: int) -> float:
        times = []
        for _ in range(repeats):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            time.sleep(REST_SECONDS)
            torch.cuda._sleep(HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
            self._graph.replay()
            start.record()
            self._graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000 / len(self._outputs))
        return float(statistics.median(times))

    def fresh_outputs(self) -> list[list[torch.Tensor]]:
        """Each call's outputs, poisoned and then written by one more replay. None may be a view of an input."""
        for outputs in self._outputs:
            for tensor in outputs:
                tensor.untyped_storage().fill_(255)  # type: ignore[attr-defined]
        self._graph.replay()
        return self._outputs

    def kernel_ends(self, repeats: int) -> list[KernelEnd]:
        """All that the GPU does in some replays, in order."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(repeats):
                time.sleep(REST_SECONDS)
                self._graph.replay()
                torch.cuda.synchronize()
        on_gpu = (event for event in profile.events() or () if event.device_type.name == "CUDA")
        return sorted(KernelEnd(event.time_range.end, event.name) for event in on_gpu)


class LoopTimes(NamedTuple):
    call: float  # until the results are there
    host: float  # until the call returns


def time_loop(fn: Function, argument_sets: Sequence[Arguments], repeats: int, on_gpu: bool) -> LoopTimes:
    """From a Python loop, as a user gets it without writing CUDA graphs."""

    def once(calls: Sequence[Arguments]) -> LoopTimes:
        if on_gpu:
            torch.cuda.synchronize()
            time.sleep(REST_SECONDS)
            fn(*calls[-1])  # the first call after a rest finds the host cold, and takes twice as long or more
            torch.cuda.synchronize()
        start = time.perf_counter()
        for args in calls:
            fn(*args)
        returned = time.perf_counter()
        if on_gpu:
            torch.cuda.synchronize()
        return LoopTimes(*((end - start) * 1e6 / len(calls) for end in (time.perf_counter(), returned)))

    count = min(MOST_CALLS, LOOP_MICROSECONDS / once(argument_sets).call)
    calls = list(argument_sets) * max(1, round(count / len(argument_sets)))
    return LoopTimes(*map(statistics.median, zip(*(once(calls) for _ in range(repeats)), strict=True)))


def peak_bytes(fn: Function, args: Arguments) -> int:
    """The most GPU memory that a call holds at once, its results included and its arguments not."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn(*args)
    return torch.cuda.max_memory_allocated() - before

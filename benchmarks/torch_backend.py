"""The `torch` backend's time over eager's, on the GPU. They take turns, because a host's speed drifts."""

import argparse
import statistics

import torch

import fp8ir
from benchmarks.suite import SETS
from fp8ir.measure.timing import Replay, time_loop

TURNS, REPEATS = 7, 3


def in_turns(*clocks, turns=TURNS):
    """Each clock's median."""
    times = [[clock() for clock in clocks] for _ in range(turns)]
    return list(map(statistics.median, zip(*times, strict=True)))


def loop_times(functions, args, on_gpu):
    return in_turns(*(lambda fn=fn: time_loop(fn, [args], REPEATS, on_gpu).call for fn in functions))


def gpu_times(functions, args):
    replays = [Replay(fn, [args] * 2) for fn in functions]
    return in_turns(*(lambda replay=replay: replay.microseconds(1) for replay in replays))


@torch.no_grad()
def describe(name, build, device):
    fn, args, _ = build(device)
    functions = fp8ir.compile(fn, backend="torch", strict=True), fn
    for function in functions:
        function(*args)
    times = {"loop": loop_times(functions, args, device == "cuda")}
    if device == "cuda":
        times["gpu"] = gpu_times(functions, args)
    cells = [f"{kind} {ours:.1f}/{eager:.1f} = {ours / eager:.2f}x" for kind, (ours, eager) in times.items()]
    return "  ".join([f"{name:44}", *cells])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", default="tuned", choices=SETS, help="which workloads")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and PyTorch finds none. benchmarks.host times the backend on the CPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__} | microseconds a call, torch backend/eager")
    for name, build in SETS[options.set].items():
        print(describe(name, build, "cuda"), flush=True)


if __name__ == "__main__":
    main()

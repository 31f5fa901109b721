"""Llama layers under torch.compile with CUDA graphs: fp8ir beside bf16 and torchao under Inductor.

Each contender has a process of its own, with empty disk caches. They compile side by side, and are then timed in turn.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

import joblib
import torch
import torch._inductor.config

from benchmarks.first_call import CACHES
from benchmarks.llama import CASES, CONTENDERS, build
from fp8ir.measure.accuracy import worst_snr
from fp8ir.measure.timing import REST_SECONDS

WARMUP_CALLS, ROUNDS = 3, 7
LEAST_SNR = 15
"""dB against the bf16 model run eagerly. FP8 gives some more than this, and a wrong result gives none."""


class Contender:
    def __init__(self, case, name):
        width, task, arguments, _ = CASES[case]
        model = build(width, "cuda")
        self.task = task(model, *arguments)
        wanted = self.outcome(model)
        convert, options = CONTENDERS[name]
        if convert:
            convert(model, task.training, **options)
        torch.cuda.empty_cache()
        start = time.perf_counter()
        if name.startswith("fp8ir"):
            from fp8ir.dynamo import backend
        else:
            backend = "inductor"
        self.compiled = torch.compile(model, backend=backend, mode="reduce-overhead", fullgraph=True)
        self.outcome(self.compiled)
        self.figures = {"first_call": time.perf_counter() - start}
        for _ in range(WARMUP_CALLS):
            got = self.outcome(self.compiled)
        self.figures["snr"] = worst_snr([got], [wanted])

    def outcome(self, model):
        self.task.restart()
        return self.task(model).detach().cpu()

    def microseconds(self):
        """Of one call from a Python loop, until its result is there and until it returns."""
        self.task.restart()
        torch.cuda.synchronize()
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        for _ in range(self.task.calls):
            self.task(self.compiled)
        returned = time.perf_counter()
        torch.cuda.synchronize()
        return [(end - start) * 1e6 / self.task.calls for end in (time.perf_counter(), returned)]

    def kernels(self):
        """Each kernel of one call, with the time from the previous one's end to its own."""
        self.task.restart()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.task(self.compiled)
            torch.cuda.synchronize()
        events = sorted((x for x in profile.events() if x.device_type.name == "CUDA"), key=lambda x: x.time_range.end)
        ends = [0] + [event.time_range.end for event in events]
        return [(x.name, x.time_range.end - max(x.time_range.start, end)) for x, end in zip(events, ends, strict=False)]


def serve(case, name, cores, slots, pipe):
    """Builds one contender, and then runs each of its methods that is asked for."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ |= {cache: str(Path(folder, cache)) for cache in CACHES}
        os.environ.setdefault("LOKY_MAX_CPU_COUNT", str(cores))
        torch._inductor.config.compile_threads = cores
        torch.set_num_threads(cores)
        try:
            with slots:
                contender = Contender(case, name)
        except Exception:
            pipe.send({"error": traceback.format_exc()})
            return
        print(f"{case} {name}: built in {contender.figures['first_call']:.1f} s", flush=True)
        pipe.send(contender.figures)
        with contextlib.suppress(EOFError):
            while True:
                pipe.send(getattr(contender, pipe.recv())())


def ask(pipe, method):
    pipe.send(method)
    return pipe.recv()


def measure(entries, jobs, profiled):
    """Gives each case's name and its contenders' figures."""
    context = multiprocessing.get_context("spawn")
    slots, cores, pipes = context.Semaphore(jobs), max(1, joblib.cpu_count() // jobs), defaultdict(dict)
    for case, name in entries:
        pipes[case][name], theirs = context.Pipe()
        context.Process(target=serve, args=(case, name, cores, slots, theirs)).start()
        theirs.close()
    results = {case: {name: pipe.recv() for name, pipe in own.items()} for case, own in pipes.items()}
    for case, figures in results.items():
        built = {name: pipe for name, pipe in pipes[case].items() if "error" not in figures[name]}
        rounds = [{name: ask(pipe, "microseconds") for name, pipe in built.items()} for _ in range(ROUNDS)]
        for name, pipe in built.items():
            call, host = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
            figures[name] |= {"call": call, "host": host}
            if name.startswith(profiled):
                figures[name]["kernels"] = ask(pipe, "kernels")
        yield case, figures
    for own in pipes.values():
        for pipe in own.values():
            pipe.close()


def show(case, figures):
    peers = [own["call"] for name, own in figures.items() if "call" in own and not name.startswith("fp8ir")]
    for name, own in figures.items():
        if "error" in own:
            print(f"{case} {name} failed:\n{own['error']}")
            continue
        ratio = f"{min(peers) / own['call']:5.2f}x" if peers else ""
        times = f"{own['call']:8.1f} us {ratio}  host {own['host']:6.1f} us  first call {own['first_call']:5.1f} s"
        print(f"{case:<13}{name:<17}{times}  {own['snr']:.1f} dB", flush=True)
        for kernel, microseconds in own.get("kernels", ()):
            print(f"    {microseconds:8.1f} us  {kernel[:100]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help=f"of {', '.join(CASES)}")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="instead of each case's usual ones")
    parser.add_argument("--ours", action="store_true", help="leave the peers out")
    parser.add_argument("--kernels", nargs="+", default=[], metavar="PREFIX", help="profile these contenders")
    parser.add_argument("--jobs", type=int, default=joblib.cpu_count(), help="compiles at once; they share the cores")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    entries = [
        (case, name)
        for case, (*_, usual) in CASES.items()
        for name in options.contenders or usual
        if case.startswith(tuple(options.only)) and (name.startswith("fp8ir") or not options.ours)
    ]
    if not entries or options.jobs < 1:
        parser.error("there is nothing to run")
    results = {}
    for case, figures in measure(entries, min(options.jobs, len(entries)), tuple(options.kernels)):
        show(case, figures)
        results[case] = figures
        if options.json:
            options.json.write_text(json.dumps(results))
    raise SystemExit(not all(own.get("snr", 0) >= LEAST_SNR for case in results.values() for own in case.values()))


if __name__ == "__main__":
    main()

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
from fnmatch import fnmatch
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
        ends = [event.time_range.end for event in events]
        starts = [event.time_range.start for event in events[:1]] + ends
        return [(event.name, end - start) for event, start, end in zip(events, starts, ends, strict=False)]


def serve(case, name, caches, cores, slots, pipe):
    """Builds one contender, and then runs each of its methods that is asked for."""
    os.environ |= {cache: str(caches / case / name / cache) for cache in CACHES}
    os.environ["LOKY_MAX_CPU_COUNT"] = str(cores)  # fp8ir counts processors as joblib does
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


class Worker:
    def __init__(self, context, *arguments):
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(*arguments, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def figures(self, deadline):
        """One that is not built by then is stopped, so that it disturbs no timing."""
        with contextlib.suppress(EOFError):
            if self._pipe.poll(max(0, deadline - time.monotonic())):
                return self._pipe.recv()
        self._process.kill()
        return {"error": "it died, or was not built in time"}

    def ask(self, method):
        self._pipe.send(method)
        return self._pipe.recv()


def measure(entries, options):
    """Gives all the figures so far, each time that there are more."""
    context, workers = multiprocessing.get_context("spawn"), defaultdict(dict)
    jobs, deadline = min(options.jobs, len(entries)), time.monotonic() + options.patience
    slots, cores = context.Semaphore(jobs), options.cores or max(1, joblib.cpu_count() // jobs)
    for case, name in entries:
        workers[case][name] = Worker(context, case, name, options.caches, cores, slots)
    results = {case: {name: worker.figures(deadline) for name, worker in own.items()} for case, own in workers.items()}
    for case, figures in results.items():
        built = {name: worker for name, worker in workers[case].items() if "error" not in figures[name]}
        rounds = [{name: worker.ask("microseconds") for name, worker in built.items()} for _ in range(ROUNDS)]
        for name in built:
            call, host = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
            figures[name] |= {"call": call, "host": host}
        show(case, figures)
        yield results
    for case, name in entries:
        if f"{case}:{name}" in options.kernels and "error" not in results[case][name]:
            kernels = results[case][name]["kernels"] = workers[case][name].ask("kernels")
            print(case, name, *(f"\n    {time:8.1f} us  {kernel[:100]}" for kernel, time in kernels), flush=True)
            yield results


def show(case, figures):
    peers = [own["call"] for name, own in figures.items() if "call" in own and not name.startswith("fp8ir")]
    for name, own in figures.items():
        if "error" in own:
            print(f"{case} {name} failed: {own['error']}", flush=True)
            continue
        ratio = f"{min(peers) / own['call']:5.2f}x" if peers else ""
        times = f"{own['call']:8.1f} us {ratio}  host {own['host']:6.1f} us  first call {own['first_call']:5.1f} s"
        print(f"{case:<13}{name:<17}{times}  {own['snr']:.1f} dB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'decode/*:fp8ir*'")
    parser.add_argument("--kernels", nargs="+", default=[], metavar="CASE:CONTENDER", help="profile these too")
    parser.add_argument("--jobs", type=int, default=joblib.cpu_count(), help="contenders that compile at once")
    parser.add_argument("--cores", type=int, help="processes that each compiles with; by default, its share")
    parser.add_argument("--patience", type=float, default=3600, help="seconds, after which what is built is timed")
    parser.add_argument("--caches", type=Path, help="keep the disk caches here, so that a second run is warm")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    entries = [(case, name) for case, (*_, names) in CASES.items() for name in names]
    entries = [entry for entry in entries if any(fnmatch(":".join(entry), pattern) for pattern in options.only)]
    if not entries or options.jobs < 1:
        parser.error("there is nothing to run")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options.caches = (options.caches or Path(folder)).absolute()
        for results in measure(entries, options):
            if options.json:
                options.json.write_text(json.dumps(results))
    raise SystemExit(not all(own.get("snr", 0) >= LEAST_SNR for case in results.values() for own in case.values()))


if __name__ == "__main__":
    main()

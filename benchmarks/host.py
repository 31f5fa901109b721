"""The figures that need no GPU: `fp8ir dump`, how its time grows with the graph, and two backends on the CPU."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
HEAD = "func @model(%x0: bf16[m,512], %g: bf16[512], %w: e4m3[512,512]{0,1}, %ws: f32[1,512]) {\n"
LAYER = """\
  %h{n} = norm %x{n}, %g {{kind = rms, eps = 1e-05}} : f32[m,512]{{1,0}}
  %q{n}, %s{n} = quantize %h{n} {{block = [1, all]}} : e4m3[m,512]{{1,0}}, f32[m,1]{{1,0}}
  %p{n} = matmul %q{n}, %w, %s{n}, %ws {{block_a = [1, all], block_b = [all, 1]}} : f32[m,512]{{1,0}}
  %y{n} = cast %p{n} : bf16[m,512]{{1,0}}
  %a{n} = silu %y{n} : bf16[m,512]{{1,0}}
  %b{n} = mul %a{n}, %y{n} : bf16[m,512]{{1,0}}
  %c{n} = tanh %b{n} : bf16[m,512]{{1,0}}
  %x{next} = add %x{n}, %c{n} : bf16[m,512]{{1,0}}
"""
LAYER_NODES = 10  # a node for each op, and for each of quantize's results


def model_text(nodes):
    layers = nodes // LAYER_NODES
    return HEAD + "".join(LAYER.format(n=n, next=n + 1) for n in range(layers)) + f"  return %x{layers}\n}}\n"


def dump_seconds(path, *options, repeats=1):
    """The least wall time and CPU time of the whole process. Python may keep its bytecode, as after an install."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def clocks():
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def once():
        before = clocks()
        command = [sys.executable, "-m", "fp8ir", "dump", path, *options]
        subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, check=True)
        return [end - start for start, end in zip(before, clocks(), strict=True)]

    return [min(times) for times in zip(*(once() for _ in range(repeats)), strict=True)]


def show_dump():
    wall, cpu = dump_seconds(ROOT / "examples/linear.fp8ir", repeats=9)
    print(f"dump examples/linear.fp8ir: {wall:.2f} s, of which CPU {cpu:.2f} s")


def show_scaling(most_nodes):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.fp8ir")
        for options in [], ["--passes", "all"]:
            before = None
            for nodes in most_nodes // 100, most_nodes // 10, most_nodes:
                path.write_text(model_text(nodes))
                _, cpu = dump_seconds(path, *options)
                growth = f", {cpu / before:.1f} times the last" if before else ""
                print(f"{' '.join(['dump', *options])}, {nodes:,} nodes: CPU {cpu:.2f} s{growth}", flush=True)
                before = cpu


def show_numpy(m=1024, k=4096, n=4096):
    import numpy as np

    import fp8ir
    from benchmarks.workloads import linear, randn, weight

    fast, args = fp8ir.compile(linear, backend="numpy"), (randn("cpu", m, k), *weight("cpu", n, k))
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
    ours, theirs = (min(timeit.repeat(call, number=1, repeat=5)) for call in (lambda: fast(*args), lambda: a @ b))
    print(f"numpy backend, {m}x{k}x{n} linear: {ours:.2f} s, {ours / theirs:.1f} times np.matmul's {theirs:.2f} s")


def show_torch(n=4096):
    import fp8ir
    from benchmarks.torch_backend import in_turns
    from benchmarks.workloads import quantize, randn, rms_norm

    def fn(x, gamma):
        return quantize(rms_norm(x, gamma))

    fast = fp8ir.compile(fn, backend="torch")
    for m in 1, 16, 512, 4096:
        args = randn("cpu", m, n), randn("cpu", n)
        clocks = (partial(timeit.timeit, partial(call, *args), number=1) for call in (fast, fn))
        ours, eager = in_turns(*clocks, turns=15 + 1000 // m)
        print(f"torch backend, {m}x{n} norm with quantize: {ours * 1e6:,.0f} us, {ours / eager:.2f} times eager's")


def main():
    figures = {
        "dump": show_dump,
        "scaling": lambda: show_scaling(options.nodes),
        "numpy": show_numpy,
        "torch": show_torch,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(figures), choices=figures)
    parser.add_argument("--nodes", type=int, default=100_000, help="of the largest graph")
    options = parser.parse_args()
    for name in options.only:
        figures[name]()


if __name__ == "__main__":
    main()

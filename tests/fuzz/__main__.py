"""A long run of random programs: `python -m tests.fuzz --count 10000`. Each is made from its number alone."""

import argparse
import gc
import random
import signal
import sys
import time
import traceback

from tests.fuzz.generator import generate
from tests.fuzz.properties import check

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--count", type=int, default=1)
parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
parser.add_argument("--device", default="cpu")
parser.add_argument("--backends", default="numpy,torch,emulator,mlir", help="each takes its turn to trace")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--elements", type=int, default=4096)
parser.add_argument("--patience", type=int, default=120, help="seconds after which a program counts as hung")
options = parser.parse_args()
gc.set_threshold(100_000)  # or much of the time goes to walking PyTorch's own objects


class Hung(BaseException):
    """Not an `Exception`, which tracing would take for a reason to try again."""


def give_up(*_):
    raise Hung


signal.signal(signal.SIGALRM, give_up)
names, deadline, ran, failed = options.backends.split(","), time.monotonic() + options.seconds, 0, 0
for seed in range(options.first, options.first + options.count):
    if time.monotonic() > deadline:
        break
    program, turn = generate(random.Random(seed), options.device, options.steps, options.elements), seed % len(names)
    ran += 1
    signal.alarm(options.patience)
    try:
        check(program, names[turn:] + names[:turn], options.device)
    except (Exception, Hung):
        failed += 1
        print(f"# program {seed} fails{program}\n{traceback.format_exc(-3)}", flush=True)
    signal.alarm(0)
print(f"{ran} programs from {options.first} on, {failed} failed")
sys.exit(failed > 0)

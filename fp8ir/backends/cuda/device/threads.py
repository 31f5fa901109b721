"""Threads: who they are, how they wait for each other, and how they reduce a row together."""

import math

import numpy as np

from fp8ir.backends.cuda.config import WARP, ThreadLayout
from fp8ir.backends.cuda.device.arithmetic import COMBINE, tree
from fp8ir.backends.cuda.device.formats import decode, encode
from fp8ir.backends.cuda.device.memory import of_block, read_words, write_words
from fp8ir.backends.cuda.device.scalar import I32, Number, Scalar, architecture, assembly, effect, pure, scalar
from fp8ir.backends.cuda.device.staging import Fragment, Register, each, staged
from fp8ir.ir import DType
from fp8ir.ir.size import round_up
from fp8ir.ir.target import HOPPER


@staged
def special(name: str) -> Register:
    """A special register, such as tid.x."""
    return pure(f"mov.u32 $0, %{name};", I32)


@staged
def int32(value: Number) -> Register:
    return scalar(value, I32)


@staged
def div(a: Number, b: Number) -> Register:
    """Of non-negative 32-bit numbers, without the 64-bit floor division that Numba's `//` is."""
    return scalar(a, I32) // b


@staged
def mod(a: Number, b: Number) -> Register:
    return scalar(a, I32) % b


@staged
def warp_index() -> Register:
    """Read from one lane, so that the compiler knows that branches on it never split a warp."""
    return from_lane("idx", special("tid.x") >> 5, 0)


@staged
def is_elected() -> Register:
    """In one lane of the warp. Behind this test, unlike `lane == 0`, TMA's operands stay in uniform registers."""
    return assembly("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", [I32], [], effect=True)[0]


@staged
def sync_warp() -> None:
    effect("bar.warp.sync -1;")


@staged
def sync_threads(barrier: Number, count: Number) -> None:
    """Among `count` threads, at one of the barriers numbered 1 to 15."""
    effect("bar.sync $0, $1;", scalar(barrier, I32), scalar(count, I32))


@staged
def signal_threads(barrier: Number, count: Number) -> None:
    """Count towards a `sync_threads` of others, without waiting."""
    effect("bar.arrive $0, $1;", scalar(barrier, I32), scalar(count, I32))


@staged
def sync_block(cluster: int) -> None:
    """Among all threads of the block, or of all the blocks of a cluster."""
    effect("barrier.sync 0;" if cluster == 1 else "barrier.cluster.arrive; barrier.cluster.wait;")


@staged
def let_next_kernel_start() -> None:
    if architecture.get() >= HOPPER:
        effect("griddepcontrol.launch_dependents;")


@staged
def wait_for_previous_kernel() -> None:
    """Until this returns, a thread must not touch global memory, except to prefetch."""
    if architecture.get() >= HOPPER:
        effect("griddepcontrol.wait;")


@staged
def fold(kind: str, *parts: Fragment) -> Fragment:
    """Reduce over the columns that this thread holds."""
    columns = np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=-1)
    folded = [tree(kind, list(row)) for row in columns.reshape(-1, columns.shape[-1])]
    return np.array(folded, dtype=object).reshape(*columns.shape[:2], 1, 1)


@staged
def from_lane(mode: str, value: Number, lane: Number) -> Register:
    """A 32-bit value from another lane: `idx` names it, `up` counts back to it, and `bfly` flips these bits."""
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else 31}, -1;"
    return assembly(text, [I32], [scalar(value, I32), scalar(lane, I32)], effect=True)[0]


@staged
def running(kind: str, value: Number) -> Register:
    """The sum or the maximum over the lanes up to this one."""
    value = scalar(value, I32)
    for distance in (1, 2, 4, 8, 16):
        value = (special("laneid") >= distance).select(COMBINE[kind](value, from_lane("up", value, distance)), value)
    return value


@staged
def row_of(layout: ThreadLayout, thread: Number) -> Register:
    """A thread's first row in its block's patch."""
    thread = scalar(thread, I32)
    return (thread % layout.down if layout.down > 1 else thread // layout.row_threads) * layout.row_lanes


@staged
def column_of(layout: ThreadLayout, thread: Number) -> Register:
    own = scalar(thread, I32) // layout.down % layout.row_threads * layout.lanes
    return own + special("ctaid.x") % layout.cluster * (layout.block_columns // layout.cluster)


def _across_lanes(kind: str, x: Fragment, dtype: DType, stride: int, span: int) -> Fragment:
    """Reduce over every `stride`th lane of each `span` of them."""

    def reduced(value: Scalar) -> Scalar:
        for bit in range(stride.bit_length() - 1, span.bit_length() - 1):
            words = [from_lane("bfly", word, 1 << bit) for word in encode([value], dtype, False)]
            value = COMBINE[kind](value, decode(words, dtype, 1)[0])
        return value

    return each(reduced, x)


@staged
def across_run(kind: str, x: Fragment, dtype: str, threads: int) -> Fragment:
    """Reduce each run together with the same run of the adjacent threads."""
    own = fold(kind, x.reshape(-1, 1, 1, x.shape[3])).reshape(*x.shape[:3], 1)
    return _across_lanes(kind, own, DType[dtype], 1, threads)


@staged
def across_row(kind: str, x: Fragment, dtype: str, layout: ThreadLayout, scratch: Number) -> Fragment:
    """Reduce over the threads that share a row, and give each the result."""
    wide, thread, spanned = DType[dtype], special("tid.x"), layout.row_threads * layout.down
    size = wide.itemsize

    def lines(start: Scalar, length: int) -> list[Scalar]:
        return [start + (row_of(layout, thread) + row) * (length * size) for row in range(x.size)]

    def combined(lines: list[Scalar], length: int) -> Fragment:
        vector = math.gcd(length, 16 // size)
        reads = ([read_words(line + at * size, vector * size) for at in range(0, length, vector)] for line in lines)
        totals = [tree(kind, [value for words in read for value in decode(words, wide, vector)]) for read in reads]
        return np.array(totals, dtype=object).reshape(x.shape)

    x = _across_lanes(kind, x, wide, layout.down, min(spanned, WARP))
    by_block = lines(scalar(scratch, I32), layout.cluster)
    if spanned > WARP:
        start = scalar(scratch, I32) + round_up(layout.block_rows * layout.cluster * size, 16) * (layout.cluster > 1)
        by_warp, writes = lines(start, spanned // WARP), thread % WARP < layout.down
        for line, value in zip(by_warp, x.flat, strict=True):
            write_words(line + thread % spanned // WARP * size, encode([value], wide, False), size, writes)
        sync_threads(1, layout.threads)
        x = combined(by_warp, spanned // WARP)
    if layout.cluster > 1:
        effect("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")  # so that the other blocks have started
        to, rank = thread // layout.down, special("ctaid.x") % layout.cluster
        for line, value in zip(by_block, x.flat, strict=True):
            at = of_block(line + rank * size, to % layout.cluster).item()
            write_words(at, encode([value], wide, False), size, to < layout.cluster, "::cluster")
        sync_block(layout.cluster)
        x = combined(by_block, layout.cluster)
    return x

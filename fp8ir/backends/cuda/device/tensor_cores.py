"""wgmma on tiles in shared memory. A warpgroup's sums are a fragment of shape (2, 1, columns / 8, 2)."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from fp8ir.backends.cuda.config import LINE
from fp8ir.backends.cuda.device.arithmetic import indices, pick
from fp8ir.backends.cuda.device.formats import decode, encode
from fp8ir.backends.cuda.device.memory import load, shared, store
from fp8ir.backends.cuda.device.scalar import (
    F32,
    I32,
    I64,
    Number,
    Scalar,
    assembly,
    effect,
    placeholders,
    pure,
    scalar,
)
from fp8ir.backends.cuda.device.staging import Fragment, each, staged
from fp8ir.backends.cuda.device.threads import special
from fp8ir.ir import DType
from fp8ir.ir.target import K_INSTRUCTION

_FOUR_MATRICES = "matrix.sync.aligned.m8n8.x4.shared.b16"
_DESCRIPTOR_HIGH = 1 << 30 | 64  # a 128-byte swizzle, and 1,024 bytes between groups of eight rows


@staged
def zero_sums(columns: int) -> Fragment:
    return np.full((2, 1, columns // 8, 2), scalar(0, F32), dtype=object)


@staged
def unset_sums(columns: int) -> Fragment:
    return each(lambda _: Scalar(F32(ir.Undefined)), zero_sums(columns))


@staged
def widened(sums: Fragment, columns: int) -> Fragment:
    return np.concatenate([sums, unset_sums(columns)[:, :, sums.shape[2] :]], axis=2)


def _in_register_order(sums: Fragment) -> list[Scalar]:
    return list(sums.transpose(2, 0, 1, 3).flat)


def _as_sums(registers: Sequence[Scalar]) -> Fragment:
    return np.array(registers, dtype=object).reshape(-1, 2, 1, 2).transpose(1, 2, 0, 3)


def _descriptor(tile: Number, k: int) -> Scalar:
    low = ((scalar(tile, I32) & 0x3FFFF) >> 4) + (k >> 4)
    return pure("mov.b64 $0, {$1, $2};", I64, low, scalar(_DESCRIPTOR_HIGH, I32))


def _start(sums: Fragment, types: str, operands: Sequence[Sequence[Scalar]], keep: Number) -> Fragment:
    """One wgmma for each list of operands: a descriptor or four registers for the left, then the right's descriptor."""
    registers = _in_register_order(sums)
    size, count = len(registers), len(operands[0])
    left, untransposed = (f"${size}", "") if count == 2 else (f"{{{placeholders(size, 4)}}}", ", 0")
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, ${size + count}, 0; wgmma.mma_async.sync.aligned.m64n{2 * size}{types} "
        f"{{{placeholders(0, size)}}}, {left}, ${size + count - 1}, p, 1, 1{untransposed}; }}"
    )
    effect("wgmma.fence.sync.aligned;")
    for number, own in enumerate(operands):
        registers = assembly(
            text, [F32] * size, [*own, scalar(1 if number else keep, I32)], tied=registers, effect=True
        )
    effect("wgmma.commit_group.sync.aligned;")
    return _as_sums(registers)


@staged
def start_products(sums: Fragment, a: Number, b: Number, formats: str, count: int, keep: Number) -> Fragment:
    """Start adding `count` products along K to the sums, or to zero unless `keep`. `finish_products` gives them."""
    operands = [(_descriptor(a, k), _descriptor(b, k)) for k in range(0, count, K_INSTRUCTION)]
    return _start(sums, f"k{K_INSTRUCTION}.f32.{formats}", operands, keep)


@staged
def finish_products(sums: Fragment) -> Fragment:
    registers = _in_register_order(sums)
    text = "wgmma.wait_group.sync.aligned 0;"
    return _as_sums(assembly(text, [F32] * len(registers), [], tied=registers, effect=True))


@staged
def products(spent: Fragment, a: Number, b: Number, formats: str, count: int) -> Fragment:
    """These products alone, in the registers of the last ones. In new registers, ptxas would keep both."""
    return finish_products(start_products(spent, a, b, formats, count, 0))


@staged
def from_operand(tile: Number, row: Number, column: Number, dtype: str) -> Fragment:
    """A step of an FP8 operand's tile, held as sums are. The swizzle is applied last, to keep one address alive."""
    first = shared(tile, scalar(row, I32) * LINE + column, LINE).item()
    at = [(first ^ k & -16) + (down * LINE + k % 16) for down in (0, 8) for k in range(0, LINE, 8)]
    return load(np.array(at, dtype=object).reshape(2, 1, -1, 1), dtype, 3, 2, 2)


@staged
def products_of_registers(spent: Fragment, a: Fragment, b: Number, formats: str) -> Fragment:
    """Like `products`, in 16 bits. `a` is held as sums are, and is rounded here; `b` is boxes, one after another."""
    dtype, box_bytes, a = DType[formats.split(".")[0]], spent.shape[2] * 8 * LINE, a.reshape(2, 1, -1, 2)
    operands = []
    for run in range(0, a.shape[2], 2):
        box, at = divmod(run * 8 * dtype.itemsize, LINE)
        words = encode(_in_register_order(a[:, :, run : run + 2]), dtype, False)
        operands.append([*words, _descriptor(b, box * box_bytes + at)])
    return finish_products(_start(spent, f"k16.f32.{formats}", operands, 0))


@staged
def promote(sums: Fragment, partial: Fragment, part: int, scales: tuple[Fragment, ...]) -> Fragment:
    """Add partial sums to one part of the float32 sums' columns. `scales` is none, by row, or that and by column."""

    def ordered(instruction: str, *operands: Fragment) -> Fragment:
        text = f"{instruction}.rn.f32 {placeholders(0, 1 + len(operands))};"  # as effects, ahead of the next products
        return each(lambda *xs: assembly(text, [F32], xs, effect=True)[0], *operands)

    runs, sums = slice(part * partial.shape[2], (part + 1) * partial.shape[2]), sums.copy()
    if not scales:
        sums[:, :, runs] = ordered("add", partial, sums[:, :, runs])
        return sums
    scale = scales[0].reshape(-1, 1, 1, 1)
    for by_column in scales[1:]:
        scale = scale * by_column.reshape(1, 1, -1, min(2, by_column.size))
    sums[:, :, runs] = ordered("fma", partial, scale, sums[:, :, runs])
    return sums


@staged
def to_box(box: Number, x: Fragment, dtype: str, saturate: bool) -> None:
    """Round a warp's 16 rows, held as sums are, and write them as the swizzled lines of a box for TMA."""
    x, size, lane = x.reshape(2, 1, -1, 2), DType[dtype].itemsize, special("laneid")
    line = x.shape[2] * 8 * size
    if size != 2:
        rows, columns = indices(lane // 4, (0, 8), 0), indices(lane % 4 * 2, tuple(range(0, line // size, 8)), 2)
        store(shared(box, rows * line + columns * size, line), x, 1, dtype, saturate, 3, 2, 2)
        return
    for run in range(0, x.shape[2], 2):
        words = encode(_in_register_order(x[:, :, run : run + 2]), DType[dtype], saturate)
        effect(f"st{_FOUR_MATRICES} [$0], {{{placeholders(1, 4)}}};", _matrix_line(box, run, line), *words)


@staged
def from_box(box: Number, dtype: str, columns: int) -> Fragment:
    """The opposite of `to_box`, for a dtype of two bytes."""
    text = f"ld{_FOUR_MATRICES} {{{placeholders(0, 4)}}}, [$4];"
    lines = (_matrix_line(box, run, 2 * columns) for run in range(0, columns // 8, 2))
    words = [word for at in lines for word in assembly(text, [I32] * 4, [at], effect=True)]
    return _as_sums(decode(words, DType[dtype], 2 * len(words)))


def _matrix_line(box: Number, run: int, line: int) -> Scalar:
    """The 16 bytes that a lane names when its warp moves two runs of columns."""
    lane = special("laneid")
    at: Scalar = shared(box, lane % 16 * line + (lane // 16 + run) * 16, line).item()
    return at


@staged
def columns_of(sums: Fragment, part: Number, width: int) -> Fragment:
    return pick(np.split(sums, sums.shape[2] * 8 // width, axis=2), part)

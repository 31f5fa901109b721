"""Loads and stores of fragments. A 64-bit address is in global memory, and a 32-bit one in shared memory."""

from collections.abc import Sequence

import numpy as np

from fp8ir.backends.cuda.device.formats import decode, encode
from fp8ir.backends.cuda.device.scalar import I32, I64, Number, Scalar, assembly, effect, placeholders, pure, scalar
from fp8ir.backends.cuda.device.staging import Fragment, each, fragment, staged
from fp8ir.ir import DType

SHARED_SYMBOL = "dynamic_shared"
_ACCESSES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


@staged
def shared_start() -> Scalar:
    return pure(f"mov.u32 $0, {SHARED_SYMBOL};", I32)


@staged
def shared(start: Number, offset: Fragment, swizzle: int = 0) -> Fragment:
    """Addresses in shared memory. `swizzle` is the length of a line in which TMA or wgmma permutes 16-byte units."""

    def at(value: Number) -> Scalar:
        bytes_ = scalar(value, I32)
        return scalar(start, I32) + (bytes_ ^ (bytes_ >> 3 & swizzle - 16) if swizzle else bytes_)

    return each(at, offset)


@staged
def of_block(address: Fragment, rank: Fragment) -> Fragment:
    """The same place in the shared memory of another block of the cluster."""
    return each(lambda at, to: pure("mapa.shared::cluster.u32 $0, $1, $2;", I32, at, scalar(to, I32)), address, rank)


def _space(address: Scalar) -> str:
    return "global" if address.type == I64 else "shared"


def read_words(address: Scalar, size: int) -> list[Scalar]:
    count = max(1, size // 4)
    text = f"ld.{_space(address)}.{_ACCESSES[size]} {{{placeholders(0, count)}}}, [${count}];"
    return assembly(text, [I32] * count, [address], effect=True)


def write_words(address: Scalar, words: Sequence[Scalar], size: int, mask: Number = 1, scope: str = "") -> None:
    text = f"st.{_space(address)}{scope}.{_ACCESSES[size]} [$0], {{{placeholders(1, len(words))}}};"
    _masked(mask, text, address, *words)


def _masked(mask: Number, text: str, *operands: Scalar) -> None:
    if isinstance(mask, Scalar):
        effect(f"{{ .reg .pred p; setp.ne.b32 p, ${len(operands)}, 0; @p {text} }}", *operands, mask)
    else:
        effect(text, *operands)


@staged
def load(address: Fragment, dtype: str, axis: int, lanes: int, vector: int) -> Fragment:
    """`lanes` adjacent elements along `axis` from each address, `vector` of them an access."""
    kind, starts = DType[dtype], np.moveaxis(fragment(address), axis, -1)
    size = vector * kind.itemsize
    values = np.empty((*starts.shape[:-1], starts.shape[-1] * lanes), dtype=object)
    for *outer, run in np.ndindex(starts.shape):
        for lane in range(0, lanes, vector):
            words = read_words(starts[(*outer, run)] + lane * kind.itemsize, size)
            values[(*outer, slice(run * lanes + lane, run * lanes + lane + vector))] = decode(words, kind, vector)
    return np.moveaxis(values, -1, axis)


@staged
def own_places(like: Fragment, start: Number, thread: Number, threads: int, size: int) -> Fragment:
    """For each of a thread's addresses, `size` bytes of shared memory of its own, beside those of the next thread."""
    first = scalar(start, I32) + scalar(thread, I32) * size
    return np.array([first + number * threads * size for number in range(like.size)], dtype=object).reshape(like.shape)


@staged
def start_copies(to: Fragment, source: Fragment, size: int, unit: int) -> None:
    """From global to shared memory, through no register. Neighbouring blocks need the rest of each 256 bytes."""
    text = f"cp.async.{'cg' if unit == 16 else 'ca'}.shared.global.L2::256B [$0], [$1], {unit};"
    for offset in range(0, size, unit):
        each(lambda at, of: effect(text, at, of), to + offset, source + offset)


@staged
def finish_copies() -> None:
    effect("cp.async.wait_all;")


@staged
def prefetch(address: Fragment, mask: Fragment) -> None:
    """Into L2, which is right even while another kernel is still writing there."""
    each(lambda at, wanted: _masked(wanted, "prefetch.global.L2 [$0];", at), address, mask)


@staged
def store(
    address: Fragment, x: Fragment, mask: Fragment, dtype: str, saturate: bool, axis: int, lanes: int, vector: int
) -> None:
    """Round to the dtype and write, where the mask is set. The other arguments are those of `load`."""
    kind = DType[dtype]
    along = tuple(lanes if a == axis else 1 for a in range(4))
    shape = np.broadcast_shapes(fragment(address).shape, x.shape, fragment(mask).shape, along)
    starts, values, masks = (np.moveaxis(np.broadcast_to(fragment(f), shape), axis, -1) for f in (address, x, mask))
    for outer in np.ndindex(values.shape[:-1]):
        for lane in range(0, values.shape[-1], vector):
            words = encode(list(values[outer][lane : lane + vector]), kind, saturate)
            at = starts[outer][lane] + lane % lanes * kind.itemsize
            write_words(at, words, vector * kind.itemsize, masks[outer][lane])

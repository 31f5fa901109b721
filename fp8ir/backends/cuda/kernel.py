"""A generated kernel: its source, what was built from that, and how to launch it."""

from typing import NamedTuple

from fp8ir.ir import Size

TENSOR_MAP_BYTES = 128
MOST_ARGUMENTS = 1000
"""Numba takes no longer tuple."""
COUNTERS = 1024
"""In the module of a kernel that takes one."""


class Source(NamedTuple):
    """All that decides a kernel's code. `text` is a Python module that defines `kernel`."""

    name: str
    text: str
    arguments: int
    tensor_maps: int
    launch_bounds: tuple[int, int]
    arch: tuple[int, int]
    takes_counter: bool = False


class Binary(NamedTuple):
    ptx: str
    cubin: bytes
    report: str


class TensorMap(NamedTuple):
    """A stack of matrices with contiguous rows, as TMA sees it. A box's rows are swizzled whole."""

    argument: int
    offset: Size  # bytes from the argument's address
    itemsize: int
    rows: Size
    columns: Size
    pitch: Size  # bytes
    box_rows: Size
    box_columns: int
    batches: Size = 1
    batch_pitch: Size = 0  # bytes
    fetch: int = 256  # bytes that L2 brings at a miss


class Kernel(NamedTuple):
    """Its arguments are its tensor maps, the addresses of its region's inputs and results, then `numbers`.

    If it takes a counter, the last is the number of one that no launch beside it uses, or -1.
    """

    source: Source
    numbers: tuple[Size, ...]
    blocks: Size
    shared_bytes: int
    cluster: int
    tensor_maps: tuple[TensorMap, ...]
    summary: str
    cycles: Size = 0
    alternatives: tuple["Kernel", ...] = ()
    """Other tilings, which give the same bits. A call takes the one with the fewest `cycles` at its sizes."""

"""The names that generated source uses."""

from math import inf, nan

from fp8ir.backends.cuda.config import FewRowsConfig, GemmConfig, RowsConfig, ThreadLayout
from fp8ir.backends.cuda.device.arithmetic import (
    arrange,
    broadcast,
    divide,
    indices,
    libdevice,
    maximum,
    minimum,
    only,
    quotient,
    shift,
    where,
)
from fp8ir.backends.cuda.device.assertions import require
from fp8ir.backends.cuda.device.formats import convert, reinterpret
from fp8ir.backends.cuda.device.memory import finish_copies, load, own_places, prefetch, shared, start_copies, store
from fp8ir.backends.cuda.device.pipeline import wait
from fp8ir.backends.cuda.device.staging import device
from fp8ir.backends.cuda.device.tensor_cores import from_box, from_operand, to_box
from fp8ir.backends.cuda.device.threads import (
    across_row,
    across_run,
    column_of,
    div,
    fold,
    mod,
    row_of,
    sync_threads,
    wait_for_previous_kernel,
)
from fp8ir.backends.cuda.skeletons.few_rows import few_rows
from fp8ir.backends.cuda.skeletons.gemm import gemm
from fp8ir.backends.cuda.skeletons.rows import rows

__all__ = [
    "FewRowsConfig", "GemmConfig", "RowsConfig", "ThreadLayout", "across_row", "across_run", "arrange", "broadcast",
    "column_of", "convert", "device", "div", "divide", "few_rows", "finish_copies", "fold", "from_box", "from_operand",
    "gemm", "indices", "inf", "libdevice", "load", "maximum", "minimum", "mod", "nan", "only", "own_places", "prefetch",
    "quotient", "reinterpret", "require", "row_of", "rows", "shared", "shift", "start_copies", "store", "sync_threads",
    "to_box", "wait", "wait_for_previous_kernel", "where",
]  # fmt: skip

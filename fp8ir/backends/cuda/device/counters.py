"""Counters in global memory that the blocks of a grid share.

A counter is part of the kernel's module. It starts at zero, and each grid leaves it so.
"""

from fp8ir.backends.cuda.device.scalar import I32, I64, Number, Scalar, assembly, effect, pure, scalar
from fp8ir.backends.cuda.device.staging import Register, staged

COUNTERS_SYMBOL, COUNTER_BYTES = "counters", 8
"""A count, and how many have left it."""


def _address(counter: Number) -> Scalar:
    return pure(f"mov.u64 $0, {COUNTERS_SYMBOL};", I64) + scalar(counter, I64) * COUNTER_BYTES


@staged
def take(counter: Number, amount: Number) -> Register:
    """The count before the amount is added."""
    text = "atom.relaxed.gpu.global.add.u32 $0, [$1], $2;"
    return assembly(text, [I32], [_address(counter), scalar(amount, I32)], effect=True)[0]


@staged
def leave(counter: Number, takers: Number) -> None:
    """After a thread's last `take`. The last to leave sets the count back."""
    last = "atom.acq_rel.gpu.global.inc.u32 t, [$0+4], $1; setp.eq.u32 p, t, $1;"
    text = f"{{ .reg .pred p; .reg .b32 t; {last} @p st.relaxed.gpu.global.u32 [$0], 0; }}"
    effect(text, _address(counter), scalar(takers, I32) - 1)

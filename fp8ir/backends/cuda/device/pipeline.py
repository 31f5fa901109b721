"""Hopper's asynchronous copies (TMA), and the barriers in shared memory on which they complete."""

from fp8ir.backends.cuda.device.scalar import I32, I64, Number, Scalar, effect, pure, scalar
from fp8ir.backends.cuda.device.staging import Fragment, each, staged
from fp8ir.backends.cuda.kernel import TENSOR_MAP_BYTES

MAPS_SYMBOL = "tensor_maps"
_TENSOR_COPY = "cp.async.bulk.tensor.3d"
_LOAD = f"{_TENSOR_COPY}.shared::cluster.global.mbarrier::complete_tx::bytes"
Corner = tuple[Number, Number, Number]
"""A box's first column, row and batch."""


def _words(*values: Number) -> list[Scalar]:
    return [scalar(value, I32) for value in values]


@staged
def tensor_map(index: Number) -> Scalar:
    """The address of one of the kernel's tensor maps."""
    return pure(f"{{ .reg .u64 t; mov.u64 t, {MAPS_SYMBOL}; cvta.param.u64 $0, t; }}", I64) + index * TENSOR_MAP_BYTES


@staged
def prefetch_map(address: Scalar) -> None:
    effect("prefetch.tensormap [$0];", address)


@staged
def init_barrier(barrier: Number, arrivals: Number) -> None:
    effect("mbarrier.init.shared::cta.b64 [$0], $1;", *_words(barrier, arrivals))


@staged
def publish_barriers() -> None:
    effect("fence.mbarrier_init.release.cluster;")


@staged
def expect_bytes(barrier: Number, count: Number) -> None:
    effect("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", *_words(barrier, count))


@staged
def arrive(barrier: Number) -> None:
    effect("mbarrier.arrive.shared::cta.b64 _, [$0];", *_words(barrier))


@staged
def arrive_once(barrier: Number, lane: Number, cluster: int) -> None:
    """One arrival for the whole warp, at each block of the cluster."""
    local = "@p mbarrier.arrive.shared::cta.b64 _, [$0];"
    remote = "@p mapa.shared::cluster.u32 t, $0, $1; @p mbarrier.arrive.shared::cluster.b64 _, [t];"
    text = f"{{ .reg .pred p; .reg .b32 t; setp.lt.u32 p, $1, {cluster}; {local if cluster == 1 else remote} }}"
    effect(text, *_words(barrier, lane))


@staged
def wait(barrier: Number, parity: Number) -> None:
    """Until the barrier's phase of this parity is over."""
    text = "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra AGAIN; }"
    effect(text, *_words(barrier, parity))


@staged
def load_box(
    to: Number, source: Scalar, corner: Corner, barrier: Number, cluster: int = 1, streams: bool = False
) -> None:
    """Copy a box of a tensor map to this place in every block of the cluster. Outside the tensor, it reads zeros.

    What `streams` is not read again, so it is the first to leave L2.
    """
    setup, load, operands = "", _LOAD, "[$1], [$0, {$2, $3, $4}], [$5]"
    if cluster > 1:
        setup += f".reg .b16 m; mov.b16 m, {(1 << cluster) - 1}; "
        load, operands = f"{load}.multicast::cluster", f"{operands}, m"
    if streams:
        setup += ".reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p, 1.0; "
        load, operands = f"{load}.L2::cache_hint", f"{operands}, p"
    effect(f"{{ {setup}{load} {operands}; }}", source, *_words(to, *corner, barrier))


@staged
def send(address: Fragment, x: Fragment, barrier: Fragment) -> None:
    """Write 32-bit values to other blocks of the cluster. They count as bytes landed at the barriers there."""
    text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
    each(lambda at, value, landed: effect(text, at, value.bits_as(I32), landed), address, x, barrier)


@staged
def prefetch_box(source: Scalar, corner: Corner) -> None:
    """Into L2, which is right even while another kernel is still writing the tensor."""
    effect("cp.async.bulk.prefetch.tensor.3d.L2.global [$0, {$1, $2, $3}];", source, *_words(*corner))


@staged
def store_box(to: Scalar, corner: Corner, source: Number) -> None:
    """Copy a box to a tensor map. Of what lies outside the tensor, whole units of 16 bytes are dropped."""
    text = f"{_TENSOR_COPY}.global.shared::cta.bulk_group [$0, {{$1, $2, $3}}], [$4];"
    effect(text, to, *_words(*corner, source))


@staged
def commit_stores() -> None:
    effect("cp.async.bulk.commit_group;")


@staged
def wait_for_stores() -> None:
    """Until the thread's committed stores have read their shared memory."""
    effect("cp.async.bulk.wait_group.read 0;")


@staged
def publish_writes() -> None:
    """Make this thread's writes to shared memory visible to TMA and wgmma."""
    effect("fence.proxy.async.shared::cta;")


@staged
def set_registers(direction: str, count: int) -> None:
    """`dec` hands a warpgroup's registers back, and `inc` takes them."""
    effect(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")

"""Calls that are recorded as simpler ones. This code runs on fake tensors, and each size that it tests is guarded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._python_dispatch import _pop_mode_temporarily

from fp8ir.frontend import grouped_mm, library, scaled_mm
from fp8ir.frontend.aten import rule_for
from fp8ir.frontend.aten.indexing import MOST_BOUNDARIES
from fp8ir.frontend.derivatives import DECOMPOSITIONS
from fp8ir.frontend.mutation import functionalize, reshape_in_place, updates_statistics
from fp8ir.frontend.sizes import symbols_of

if TYPE_CHECKING:
    from fp8ir.frontend.record import Recorder

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_KEPT_WHOLE = (aten.scaled_dot_product_attention, aten.native_batch_norm)  # the kernel is chosen for the real tensors
_RECURRENT = (aten.mkldnn_rnn_layer, aten._cudnn_rnn)
_MOST_SYMBOLIC_PIECES = 32


def _row_major(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape)


OWN_SHAPES: dict[Any, Callable[..., Any]] = {
    aten._scaled_mm.default: scaled_mm.fake_result,
    aten.pow.Scalar: lambda base, x: _row_major(aten.pow.Scalar(base, x)),
    aten.log_sigmoid.default: lambda x: _row_major(aten.log_sigmoid(x)) if x.is_cpu else aten.log_sigmoid(x),
}
"""Ops whose meta function in PyTorch refuses calls that fp8ir can run, or gives other strides than its kernel."""


def simplify(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's results, recorded in another form; or NotImplemented, if it is to be recorded as it is."""
    if op is aten.copy_.default:
        return NotImplemented
    if torch.Tag.inplace_view in op.tags:
        return reshape_in_place(recorder, op, args, kwargs)
    if op._schema.is_mutable:
        return functionalize(recorder, op, args, kwargs)
    if op.overloadpacket in _RECURRENT:
        recorder.give_up(f"what {op} gives depends on its library. Leave this layer out.")
    if updates_statistics(op, args):
        recorder.give_up(f"{op} updates running statistics. Call eval(), or leave this layer out.")
    if op in _SPECIAL and (result := _SPECIAL[op](recorder, *args, **kwargs)) is not NotImplemented:
        return result
    if op in DECOMPOSITIONS and (result := DECOMPOSITIONS[op](*args, **kwargs)) is not NotImplemented:
        return result
    if rule_for(op) or op.overloadpacket in _KEPT_WHOLE or asks_for_metadata(op):
        return NotImplemented
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    return NotImplemented


def _record(recorder: Recorder, op: Any, *args: Any) -> Any:
    with _pop_mode_temporarily():
        return recorder.record(op, args, {})


def asks_for_metadata(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return bool(name.startswith("sym_") or name in ("is_contiguous", "is_same_size", "size", "stride", "numel", "dim"))


def _slice(recorder: Recorder, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    """With both bounds brought inside the axis."""
    if not -x.dim() <= dim < x.dim():
        return NotImplemented
    length = x.shape[dim]

    def inside(bound: Any) -> Any:
        if bound < 0:
            return bound + length if bound + length >= 0 else 0
        return bound if not (isinstance(bound, int) and bound >= sys.maxsize) and bound <= length else length

    start, end = 0 if start is None else inside(start), length if end is None else inside(end)
    if isinstance(length, int) and len(symbols_of([end])) > 1:
        bool(end == length)  # whether several pieces fill the axis
    return _record(recorder, aten.slice.Tensor, x, dim, start, end if end >= start else start, int(step))


def _select(recorder: Recorder, x: Any, dim: int, index: Any) -> Any:
    if not -x.dim() <= dim < x.dim() or not -x.shape[dim] <= index < x.shape[dim]:
        return NotImplemented
    return _record(recorder, aten.select.int, x, dim, index + x.shape[dim] if index < 0 else index)


def _squeeze(_: Recorder, x: Any, dim: Any = None) -> Any:
    """Whether a token axis goes depends on the count."""
    for axis in range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim:
        if -x.dim() <= axis < x.dim():
            bool(x.shape[axis] == 1)
    return NotImplemented


def _split(recorder: Recorder, x: Any, length: Any, dim: int = 0) -> Any:
    """So does the number of pieces."""
    if -x.dim() <= dim < x.dim() and not isinstance(length, list) and x.shape[dim] > _MOST_SYMBOLIC_PIECES * length:
        _fix_axis(recorder, x, dim)
    return _squeeze(recorder, x, dim)


def _cut(recorder: Recorder, x: Any, count: Any, dim: int = 0) -> Any:
    return _fix_axis(recorder, x, dim) if count > _MOST_SYMBOLIC_PIECES else NotImplemented


def _fix_axis(recorder: Recorder, x: Any, dim: int = 0) -> Any:
    """Each count in it. With only their sum or product fixed, PyTorch would reason about every piece's bounds."""
    if -x.dim() <= dim < x.dim():
        recorder.sizes.fix(symbols_of([x.shape[dim]]))
    return NotImplemented


def _matmul(_: Recorder, a: Any, b: Any) -> Any:
    """Many rows times one matrix is one product, whatever the strides."""
    if a.dim() < 3 or b.dim() != 2:
        return NotImplemented
    return aten.mm.default(a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])


def _fix(sizes: Iterable[Any]) -> Any:
    """Asking for a size's value fixes it."""
    for size in sizes:
        int(size)
    return NotImplemented


def _pad(_: Recorder, x: Any, widths: Any, value: Any = 0) -> Any:
    return _fix(width for width in widths if width < 0)


def _fix_weight(a: Any, b: Any) -> Any:
    """A matmul's N is fixed. So is its K, unless both operands count it as tokens, as in a weight's gradient."""
    if not a.dim() or b.dim() < 2:
        return NotImplemented
    left, right = a.shape[-1], b.shape[-2]
    are_counts = isinstance(left, torch.SymInt) and left.node.shape_env.are_one_count(left, right)
    return _fix(b.shape[-1:] if are_counts or statically_known_true(left == right) else b.shape[-2:])


def _bmm(recorder: Recorder, a: Any, b: Any) -> Any:
    """An outer product, such as a rotary embedding's angles, is pointwise. A sum starts from zero."""
    is_outer = a.dim() == b.dim() == 3 and statically_known_true(sym_eq((a.shape[2], b.shape[1]), (1, 1)))
    if is_outer and a.dtype is b.dtype is torch.float32 and a.shape[0] == b.shape[0]:
        return (a * b + 0.0).contiguous()
    return _fix_batched_weight(recorder, a, b)


def _fix_batched_weight(recorder: Recorder, a: Any, b: Any) -> Any:
    """N may count tokens here, as in attention. It is fixed where it is the width of an FP8 tensor."""
    of_fp8 = set(map(recorder.sizes.replace, recorder.fp8_symbols))  # some have since been found equal to others
    is_weight = symbols_of(b.shape[-1:]) & (of_fp8 - symbols_of(a.shape))
    return _fix_weight(a, b) if is_weight else NotImplemented


def _scaled_mm(recorder: Recorder, a: Any, b: Any, scale_a: Any, scale_b: Any, *options: Any) -> Any:
    return _record_scaled_mm(recorder, a, b, scale_a, scaled_mm.oriented_like(b, scale_b), *options)


def _scaled_mm_by_recipes(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    plain = scaled_mm.from_recipes(*args, **kwargs)
    return NotImplemented if plain is None else _record_scaled_mm(recorder, *plain)


def _record_scaled_mm(recorder: Recorder, a: Any, b: Any, scale_a: Any, scale_b: Any, *options: Any) -> Any:
    """With one token, a [1,1] argument may scale the row or the tensor. It is most likely of the other scale's kind."""
    own_stand_ins = recorder.sizes.stand_ins_of(scale_a.shape) - recorder.sizes.stand_ins_of(a.shape)
    if own_stand_ins and statically_known_true(scale_b.numel() == 1):
        recorder.give_up("scale_a is one element, not a token count. Leave it out of dynamic.")  # traced again, fixed
    _fix_weight(a, b)
    return _record(recorder, aten._scaled_mm.default, a, b, scale_a, scale_b, *options)


def _library_matmul(_: Recorder, a: Any, b: Any, *others: Any) -> Any:
    """The number of groups is fixed too."""
    ends = others[-2]
    _fix(() if ends is None else ends.shape)
    return _fix_weight(a, b)


def _index_copy(_: Recorder, x: Any, dim: int, index: Any, rows: Any) -> Any:
    """There are as many rows as indices, which PyTorch 2.11's fake result does not say."""
    if index.dim() == 1 and -rows.dim() <= dim < rows.dim():
        bool(index.shape[0] == rows.shape[dim])
    return NotImplemented


def _search(boundaries: Any) -> Any:
    """A short search is unrolled, for its length."""
    return _fix(boundaries.shape if boundaries.dim() == 1 and boundaries.shape[0] <= MOST_BOUNDARIES else ())


def _vector_norm(_: Recorder, x: Any, order: Any = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Counting axes from the start, or PyTorch 2.11's fake result keeps an axis of one element."""
    if not dim or not -x.dim() <= min(dim) < 0:
        return NotImplemented
    return aten.linalg_vector_norm.default(x, order, [axis + x.dim() * (axis < 0) for axis in dim], *args, **kwargs)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.linalg_vector_norm.default: _vector_norm,
    **dict.fromkeys([aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims], _squeeze),
    **dict.fromkeys([aten.split.Tensor, aten.split_with_sizes.default], _split),
    **dict.fromkeys([aten.chunk.default, aten.tensor_split.sections], _cut),
    aten.index_copy.default: _index_copy,
    aten.unbind.int: _fix_axis,
    torch.ops.prims.convert_element_type.default: lambda _, x, dtype: aten._to_copy.default(x, dtype=dtype),
    aten.lift_fresh_copy.default: lambda _, x: x.clone(),
    aten.matmul.default: _matmul,
    aten.mm.default: lambda _, a, b: _fix_weight(a, b),
    aten.bmm.default: _bmm,
    aten.addmm.default: lambda _, addend, a, b, **__: _fix_weight(a, b),
    aten.baddbmm.default: lambda recorder, addend, a, b, **_: _fix_batched_weight(recorder, a, b),
    aten._scaled_mm.default: _scaled_mm,
    aten.constant_pad_nd.default: _pad,
    aten._scaled_mm_v2.default: _scaled_mm_by_recipes,
    aten._scaled_grouped_mm.default: lambda _, *args, **kwargs: grouped_mm.scaled_grouped_mm(*args, **kwargs),
    aten._scaled_grouped_mm_v2.default: lambda _, *args, **kwargs: grouped_mm.from_recipes(*args, **kwargs),
    library.matmul: _library_matmul,
    **dict.fromkeys([aten.bucketize.Tensor, aten.bucketize.Scalar], lambda _, x, edges, **__: _search(edges)),
    **dict.fromkeys([aten.searchsorted.Tensor, aten.searchsorted.Scalar], lambda _, edges, x, **__: _search(edges)),
}

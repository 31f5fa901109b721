"""What generated source calls where one ATen op would not do."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from fp8ir.ir import ALL, Block, Fp8irError, Location
from fp8ir.ir.size import ceil_div
from fp8ir.ir.types import ALIGNED

Sizes: TypeAlias = tuple[int, ...]

_CUBLAS_HAS_BLOCK_SCALES = torch.version.cuda is None or TorchVersion(torch.version.cuda) >= "12.9"
_FLAGS_LOCK = threading.Lock()
"""PyTorch's flags belong to the process, so one thread would restore them under another's matmul."""


def e8m0(x: Tensor) -> Tensor:
    """What lies between the two least values goes up. Versions of PyTorch differ there."""
    size = x.float().abs()
    return size.masked_fill((size > 2.0**-127) & (size < 2.0**-126), 2.0**-126).to(torch.float8_e8m0fnu)


def truncated(x: Tensor) -> Tensor:
    """Saturated to i64, with NaN as its least value. NVIDIA's GPUs do that by themselves."""
    if x.is_cuda and not torch.version.hip:
        return x.long()
    x = x.double()
    return torch.where(x.abs() < 2.0**63, x, -(2.0**63)).long().masked_fill(x >= 2.0**63, 2**63 - 1)


def gather(x: Tensor, index: Tensor) -> Tensor:
    """The index is flat, because PyTorch would wait for one without axes. It lacks some kernels for FP8."""
    rows = x.view(torch.uint8) if x.itemsize == 1 else x
    chosen = rows.index_select(0, index.long().flatten().clamp(0, len(x) - 1))
    return chosen.view(x.dtype).reshape((*index.shape, *x.shape[1:])).contiguous()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The wide product. Where the caller lets f32 matmuls run in TF32 or bf16, f64 avoids that."""
    if a.itemsize == 2:
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    library: Any = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
    if a.dtype is torch.float32 and library.matmul.fp32_precision not in ("none", "ieee"):
        return torch.matmul(a.double(), b.double()).float()
    return torch.matmul(a, b).contiguous()


def summed_in_f32(product: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """A 16-bit matmul. By default, cuBLAS may round its partial sums to 16 bits when it splits K."""
    flag = f"allow_{'bf16' if operands[0].dtype is torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    with _FLAGS_LOCK:
        if not getattr(torch.backends.cuda.matmul, flag):
            return product(*operands)
        setattr(torch.backends.cuda.matmul, flag, False)
        try:
            return product(*operands)
        finally:
            setattr(torch.backends.cuda.matmul, flag, True)


def block_scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Whole blocks of 128 along K."""
    if _CUBLAS_HAS_BLOCK_SCALES:
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=out_dtype)
    a, b = (
        x.float() * expand_blocks(scale, (len(x) // len(scale), x.shape[1] // scale.shape[1]), x.shape)
        for x, scale in ((a, scale_a), (b, scale_b))
    )
    return matmul(a, b).to(out_dtype)


def scaled_grouped_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor, fast: bool) -> Tensor:
    """PyTorch trusts the boundaries, and leaves the rows past the last group unwritten."""
    ends = _in_order(ends, a.shape[0]).int()
    result = torch._scaled_grouped_mm(a, b, scale_a, scale_b, offs=ends, out_dtype=torch.bfloat16, use_fast_accum=fast)
    return _zero_past(ends, result)


def grouped_rows(a: Tensor, b: Tensor, ends: Tensor, scale_a: Tensor | None, scale_b: Tensor | None) -> Tensor:
    """[M, K] @ [G, K, N] without reading the boundaries: each group fills tiles of M / G rows, at most 2 G in all."""
    (m, k), groups = a.shape, len(b)
    height, tiles = ceil_div(m, groups), min(2 * groups, m)
    ends, rows = _in_order(ends, m).long(), torch.arange(m, device=a.device)
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    tile_counts = (ends - starts + height - 1) // height
    first_tiles = tile_counts.cumsum(0) - tile_counts
    group = torch.searchsorted(starts, rows, right=True) - 1  # the rows past the last group join it for now
    owners = torch.searchsorted(first_tiles, torch.arange(tiles, device=a.device), right=True) - 1
    places = first_tiles[group] * height + rows - starts[group]
    tiled = a.new_zeros(tiles * height, k).index_copy_(0, places, a)
    result = matmul(tiled.view(tiles, height, k), b[owners]).flatten(0, 1)[places]
    if scale_a is not None:
        result *= scale_a
    if scale_b is not None:
        result *= scale_b.expand(groups, 1, -1)[group, 0]
    return _zero_past(ends, result)


def grouped_sums(a: Tensor, b: Tensor, ends: Tensor, scale_a: Tensor | None, scale_b: Tensor | None) -> Tensor:
    """[G, M, K] @ [G, K, N], each over its own range of K. Both operands are masked, as 0 * NaN is not 0."""
    k = a.shape[-1]
    group = torch.searchsorted(_in_order(ends, k).long(), torch.arange(k, device=a.device), right=True)
    inside = group == torch.arange(len(b), device=a.device)[:, None]
    result = matmul(a.where(inside[:, None], 0), b.where(inside[:, :, None], 0))
    for scale in scale_a, scale_b:
        if scale is not None:
            result *= scale.where(inside.any(1)[:, None, None], 0)  # an empty group's scale is often NaN
    return result


def _in_order(ends: Tensor, size: int) -> Tensor:
    """Boundaries that neither decrease nor leave the axis."""
    return (ends if ends.itemsize >= 4 else ends.int()).clamp(0, size).cummax(0).values


def _zero_past(ends: Tensor, result: Tensor) -> Tensor:
    rows = torch.arange(result.shape[0], device=result.device).unsqueeze(1)
    return result.masked_fill_(rows.ge(ends[-1]), 0)


def first_rows(x: Tensor, count: int) -> Tensor:
    return x if x.shape[0] == count else x[:count]


def copy(x: Tensor, strides: Sizes) -> Tensor:
    result = x.new_empty_strided(x.shape, strides)
    if x.is_cpu and strides == (1, *x.shape[:1]):  # the CPU transposes in blocks only if the destination is row-major
        result.t().copy_(x.t())
        return result
    return result.copy_(x)


def laid_out(x: Tensor, shape: Sizes, strides: Sizes, align: int = ALIGNED) -> Tensor:
    """`x` with exactly these strides and this alignment, padded with zeros up to the shape. It copies if it must."""
    if x.shape == shape and x.data_ptr() % align == 0:
        given = x.stride()
        if given == strides:
            return x
        if all(size == 1 or old == new for size, old, new in zip(shape, given, strides, strict=True)):
            return x.as_strided(shape, strides)
    result = x.new_empty_strided(shape, strides)
    if x.shape != shape:
        result.zero_()
    distinct = tuple(slice(size if stride else 1) for size, stride in zip(x.shape, strides, strict=True))
    result[distinct].copy_(x[distinct])
    return result


def blocks(x: Tensor, block: Block, zeros: bool) -> Tensor:
    """Each axis as two: which block, and where in it. A partial block is filled with zeros or its last element."""
    shape: list[int] = []
    for axis, step in enumerate(block):
        size = x.shape[axis]
        step = size if step is ALL else min(step, size)
        if missing := -size % step:
            filling = x.narrow(axis, size - 1, 1).repeat_interleave(missing, axis)
            x = torch.cat([x, filling.zero_() if zeros else filling], axis)
        shape += [x.shape[axis] // step, step]
    return x.reshape(shape)


def expand_blocks(x: Tensor, block: Block, shape: Sizes) -> Tensor:
    """Each element repeated over its block, row-major."""
    steps = [size if step is ALL else min(step, size) for size, step in zip(shape, block, strict=True)]
    whole = x.new_empty([count * step for count, step in zip(x.shape, steps, strict=True)])
    blocks(whole, tuple(steps), zeros=False).copy_(x.reshape([size for count in x.shape for size in (count, 1)]))
    return whole[tuple(map(slice, shape))].contiguous()


class Op:
    """An op of `torch.ops`, whose results are held to the types that the graph declares."""

    def __init__(self, name: str, place: tuple[str, int] | None) -> None:
        self._name, self._location = name, place and Location(*place)
        op: Any = torch.ops
        for part in name.split("."):
            op = getattr(op, part, None)
        if not isinstance(op, torch._ops.OpOverload):
            raise self._error("PyTorch has no such op. Check its name, or import the library that defines it.")
        self._op = op

    def __call__(
        self,
        args: Sequence[object],
        kwargs: dict[str, object],
        declared: Sequence[tuple[torch.dtype, Sizes, Sizes, int]],
        device: torch.device,
    ) -> list[Tensor]:
        try:
            results = _tensors(self._op(*args, **kwargs))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise self._error(f"PyTorch failed: {error}") from error
        held = [
            laid_out(result if result.device == device else result.to(device), shape, strides, align)
            for result, (dtype, shape, strides, align) in zip(results, declared, strict=False)
            if result.dtype is dtype and result.shape == shape
        ]
        if not len(held) == len(results) == len(declared):
            given, wanted = [(result.dtype, tuple(result.shape)) for result in results], [each[:2] for each in declared]
            raise self._error(f"it gave {given}, but the graph declares {wanted}. Correct the declared types.")
        return held

    def _error(self, message: str) -> Fp8irError:
        return Fp8irError(f"{self._name}: {message}", self._location or None)


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in _tensors(item)] if isinstance(value, tuple | list) else []

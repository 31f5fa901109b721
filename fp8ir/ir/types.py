"""Tensor types: a dtype, a shape and an explicit layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from fp8ir.ir.dtype import DType
from fp8ir.ir.limits import MOST_AXES, MOST_BYTES, size_excess
from fp8ir.ir.size import Size, ceil_div, common_factor, memoized, product, substitute, terms

Shape: TypeAlias = tuple[Size, ...]
Block: TypeAlias = tuple[int | None, ...]
"""How many elements along each axis share one scale or one reduced value. `ALL` is the whole axis."""
ALL = None
ALIGNED = 16
"""Bytes. No kernel asks for more, so a larger alignment is not recorded."""


@dataclass(frozen=True)
class Layout:
    """Strides in elements, and the known alignment of the first element in bytes."""

    strides: tuple[Size, ...]
    align: int = ALIGNED

    @staticmethod
    def dense(shape: Shape, order: Iterable[int] | None = None) -> Layout:
        """Without gaps, in a minor-to-major order; row-major by default."""
        strides: list[Size] = [0] * len(shape)
        step: Size = 1
        for axis in reversed(range(len(shape))) if order is None else order:
            strides[axis] = step
            step *= shape[axis] or 1
        return Layout(tuple(strides))


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape
    layout: Layout

    def __post_init__(self) -> None:
        # A stride that no index multiplies gets its row-major value, so that equal layouts compare equal.
        if 0 in self.shape:
            object.__setattr__(self, "layout", Layout.dense(self.shape))
        elif 1 in self.shape:
            strides, step = list(self.strides), product(())
            for axis in reversed(range(self.rank)):
                if self.shape[axis] == 1:
                    strides[axis] = step
                step = strides[axis] * self.shape[axis]
            object.__setattr__(self, "layout", Layout(tuple(strides), self.layout.align))

    @staticmethod
    def dense(dtype: DType, shape: Sequence[Size], order: Iterable[int] | None = None) -> TensorType:
        return _dense_type(dtype, tuple(shape), None if order is None else tuple(order))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> tuple[Size, ...]:
        return self.layout.strides

    @cached_property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def span(self) -> Size:
        """Elements from the first to the last of a tensor that is not empty, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @cached_property
    def order(self) -> tuple[int, ...] | None:
        """The minor-to-major order of a layout without gaps or overlap, else None."""
        order: list[int] = []
        step: Size = 1
        left = list(reversed(range(self.rank)))
        while left:
            axis = next((a for a in left if self.shape[a] == 1 or self.strides[a] == step), None)
            if axis is None:
                return None
            left.remove(axis)
            order.append(axis)
            step *= self.shape[axis] or 1
        return tuple(order)

    def align_at(self, *offsets: Size) -> int:
        """The known alignment in bytes of an element at any sum of multiples of these offsets."""
        return math.gcd(self.layout.align, *(common_factor(offset) * self.dtype.itemsize for offset in offsets))

    def substitute(self, values: Mapping[str, Size]) -> TensorType:
        shape, strides = (tuple(substitute(size, values) for size in sizes) for sizes in (self.shape, self.strides))
        return TensorType(self.dtype, shape, Layout(strides, self.layout.align))

    @cached_property
    def brief(self) -> str:
        """The type without its layout, for messages."""
        return f"{self.dtype}{format_shape(self.shape)}"

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        parts = [f"strides={format_shape(self.strides)}"] if self.order is None else list(map(str, self.order))
        if self.layout.align != ALIGNED:
            parts.append(f"align={self.layout.align}")
        return self.brief + ("{" + ",".join(parts) + "}" if parts else "")


@memoized
def _dense_type(dtype: DType, shape: Shape, order: tuple[int, ...] | None) -> TensorType:
    return TensorType(dtype, shape, Layout.dense(shape, order))


@memoized
def excess(tensor: TensorType) -> str | None:
    """Which limit a type passes, if any. A symbol counts as 1."""
    if tensor.rank > MOST_AXES:
        return f"a tensor has at most {MOST_AXES} axes, not {tensor.rank}. Merge some."
    if found := next(filter(None, map(size_excess, (*tensor.shape, *tensor.strides, tensor.numel))), None):
        return found
    shape, strides = (
        [max(1, sum(abs(n) for _, n in terms(size))) for size in part] for part in (tensor.shape, tensor.strides)
    )
    elements = max(math.prod(shape), *map(operator.mul, shape, strides), 1)
    if elements * tensor.dtype.itemsize > MOST_BYTES:
        return (
            f"a tensor spans at most 2^{MOST_BYTES.bit_length() - 1} bytes, and {tensor} spans more. Make it smaller."
        )
    return None


def format_shape(shape: Iterable[Size]) -> str:
    return "[" + ",".join(map(str, shape)) + "]"


def block_grid(shape: Shape, block: Block) -> Shape:
    """How many blocks lie along each axis. The last may be partial."""
    return tuple(1 if step is None else ceil_div(size, step) for size, step in zip(shape, block, strict=True))


def block_extents(shape: Shape, block: Block) -> Shape:
    return tuple(size if step is None else step for size, step in zip(shape, block, strict=True))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape | None:
    """NumPy's broadcasting, where only a literal 1 stretches. None if the shapes do not fit."""
    if len(distinct := set(shapes) - {()}) == 1:
        return distinct.pop()
    result: list[Size] = []
    for back in range(max(map(len, shapes)), 0, -1):
        sizes = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        if len(sizes) > 1:
            return None
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def viewed_as(source: TensorType, shape: Shape) -> Layout | None:
    """The layout that shows the same memory in another shape of equal size, if there is one."""
    if 0 in shape:
        return Layout.dense(shape)
    runs: list[tuple[Size, Size]] = []  # (length, stride) of each evenly spaced run of elements, major first
    for size, stride in zip(source.shape, source.strides, strict=True):
        if size != 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    strides: list[Size] = []
    covered: Size = 1
    for size in reversed(shape):
        strides.append(runs[-1][1] * covered if runs else 1)
        covered *= size
        if runs and covered == runs[-1][0]:
            runs.pop()
            covered = 1
    return None if runs else Layout(tuple(reversed(strides)), source.layout.align)

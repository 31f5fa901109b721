"""The ops that users think in. Each is defined once, by its expansion into primitives."""

from __future__ import annotations

from enum import StrEnum, auto
from functools import cached_property

from fp8ir.ir.dtype import DType
from fp8ir.ir.errors import located
from fp8ir.ir.node import Node, op
from fp8ir.ir.ops import Cast, Expand, Gather, Iota, Overflow, Reduce, Reduction, apply, cast, check_scale
from fp8ir.ir.types import ALL, Block, Shape, TensorType
from fp8ir.ir.views import Relayout, Transpose, reshape


class Composite(Node):
    def expand(self) -> tuple[Node, ...]:
        """The results, as primitives of the same operands."""
        raise NotImplementedError

    @cached_property
    def expansion(self) -> tuple[Node, ...]:
        with located(self.location):
            return self.expand()

    def infer(self) -> TensorType | tuple[TensorType, ...]:
        types = tuple(result.type for result in self.expansion)
        return types if len(types) > 1 else types[0]

    def check_vector(self, name: str, vector: Node, x: Node) -> None:
        if not x.shape or vector.shape != x.shape[-1:]:
            self.fail(f"{name} is {vector.type.brief}, but needs one element for each column of {x.type.brief}.")


def spread(scale: Node, block: Block, shape: Shape) -> Node:
    """A scale for each block, in a form that broadcasts against the blocks' elements."""
    steps = tuple(1 if step is ALL else step for step in block)
    if all(step == 1 for step in steps):
        return scale
    return Expand(scale, steps, tuple(1 if step is ALL else size for size, step in zip(shape, block, strict=True)))


@op("scale")
class Scale(Composite):
    """Multiply each block by its scale, in the wide type: dequantization."""

    x: Node
    scale: Node
    block: Block

    def expand(self) -> tuple[Node]:
        check_scale(self, "the scale", self.scale, self.block, self.x.shape)
        x = self.x if self.x.dtype.is_float else Cast(self.x, DType.f32)
        return (apply("mul", x, spread(self.scale, self.block, x.shape)),)


@op("bias")
class Bias(Composite):
    """Add a vector to each row, in the wide type."""

    x: Node
    bias: Node

    def expand(self) -> tuple[Node]:
        self.check_vector("the bias", self.bias, self.x)
        return (apply("add", self.x, self.bias),)


class NormKind(StrEnum):
    RMS = auto()
    LAYER = auto()


@op("norm")
class Norm(Composite):
    """Normalize the last axis in the wide type, with no rounding on the way."""

    x: Node
    gamma: Node | None = None
    beta: Node | None = None
    kind: NormKind = NormKind.RMS
    eps: float = 1e-5

    def expand(self) -> tuple[Node]:
        if not self.x.shape or not self.x.dtype.is_float:
            self.fail(f"it takes floats with at least one axis, not {self.x.type.brief}.")
        x = cast(self.x, self.x.dtype.wide)
        if self.kind is NormKind.LAYER:
            x = apply("sub", x, _row_mean(x))
        y = apply("mul", x, apply("rsqrt", apply("add", _row_mean(apply("mul", x, x)), self.eps)))
        for name, fn, vector in ("gamma", "mul", self.gamma), ("beta", "add", self.beta):
            if vector is not None:
                self.check_vector(name, vector, x)
                y = apply(fn, y, vector)
        return (y,)


def _row_mean(x: Node) -> Node:
    return apply("div", Reduce(x, Reduction.SUM, (*[1] * (x.type.rank - 1), ALL)), x.shape[-1])


@op("quantize")
class Quantize(Composite):
    """(x / scale as FP8, scale), with the f32 scale max(amax, floor) / largest for each block.

    With `reciprocal`, the scale is max(amax, floor) * (1 / largest), as PyTorch computes it on CUDA.
    """

    x: Node
    block: Block
    to: DType = DType.e4m3
    floor: float = 1e-12
    reciprocal: bool = False

    def expand(self) -> tuple[Node, Node]:
        if not self.to.is_fp8:
            self.fail(f"it gives FP8, not {self.to}.")
        x, largest = cast(self.x, DType.f32), self.to.format.largest
        amax = apply("max", Reduce(apply("abs", x), Reduction.MAX, self.block), self.floor)
        scale = apply("mul", amax, 1 / largest) if self.reciprocal else apply("div", amax, largest)
        return Cast(apply("div", x, spread(scale, self.block, x.shape)), self.to, Overflow.SATURATE), scale


@op("scatter")
class Scatter(Composite):
    """x, with its rows along an axis replaced at these indices, which are distinct and inside the axis."""

    x: Node
    index: Node
    rows: Node
    axis: int

    def expand(self) -> tuple[Node]:
        x, index, rows, axis = self.x, self.index, self.rows, self.axis
        if not 0 <= axis < x.type.rank or index.type.rank != 1 or index.dtype.is_float or x.type.order is None:
            self.fail(f"it takes a dense tensor that has an axis {axis}, and a vector of integers.")
        if (rows.dtype, rows.shape) != (x.dtype, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])):
            self.fail(f"{rows.type.brief} is not one row of {x.type.brief} for each of {index.type.brief}.")
        matches = apply("eq", reshape(Iota(x.shape[axis]), (x.shape[axis], 1)), index)
        picks = Reduce(apply("where", matches, Iota(index.shape[0]), -1), Reduction.MAX, (1, ALL))
        others = [other for other in range(x.type.rank) if other != axis]
        picked = Gather(Transpose(rows, (axis, *others)), reshape(picks, (x.shape[axis],)))
        picked_rows = Transpose(picked, (*range(1, axis + 1), 0, *range(axis + 1, x.type.rank)))
        replaced = apply("ge", reshape(picks, tuple(1 if a in others else n for a, n in enumerate(x.shape))), 0)
        return (Relayout(cast(apply("where", replaced, picked_rows, x), x.dtype), x.type.strides),)

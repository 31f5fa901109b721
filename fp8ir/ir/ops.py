"""The primitives that compute. Each gives a dense, row-major result."""

from __future__ import annotations

import math
from dataclasses import field
from enum import StrEnum, auto

from fp8ir.ir.dtype import DType
from fp8ir.ir.limits import MOST_IN_A_BLOCK
from fp8ir.ir.node import Node, op
from fp8ir.ir.pointwise import POINTWISE, Signature
from fp8ir.ir.size import Expr, Size, total
from fp8ir.ir.types import ALL, Block, Shape, TensorType, block_grid, broadcast_shape, format_shape


@op("constant")
class Constant(Node):
    """A scalar: `value` rounded to the type. A symbolic size is a value too."""

    value: float | Size
    of: DType = DType.f32

    def infer(self) -> TensorType:
        if self.of.is_fp8:
            self.fail(f"a constant cannot be {self.of}. Cast an f32 constant.")
        if not self.of.is_float and not isinstance(self.value, int | Expr):
            self.fail(f"{self.value} is not an integer, so it cannot be {self.of}.")
        return TensorType.dense(self.of, ())


class Overflow(StrEnum):
    """What a cast to FP8 makes of a value that rounds past the largest finite one, infinity included."""

    SATURATE = auto()  # the largest finite value
    NONFINITE = auto()  # infinity where the format has it, else NaN


@op("cast")
class Cast(Node):
    """Round once, to nearest even. To an integer: truncate, then wrap. To a boolean: compare with zero.

    e8m0 holds only powers of two. As in PyTorch, the sign is dropped, a tie goes up, and zero becomes the least.
    """

    x: Node
    to: DType
    overflow: Overflow = Overflow.NONFINITE

    def infer(self) -> TensorType:
        if self.overflow is Overflow.SATURATE and not self.to.is_fp8:
            self.fail(f"only a cast to FP8 saturates, and this one is to {self.to}. Clamp the operand instead.")
        return TensorType.dense(self.to, self.x.shape)


@op("bitcast")
class Bitcast(Node):
    """The same bits as another dtype of their size. A NaN that was computed, not read, has no defined bits."""

    x: Node
    to: DType

    def infer(self) -> TensorType:
        if self.to.itemsize != self.x.dtype.itemsize or self.to is DType.i1:
            self.fail(f"the bits of {self.x.dtype} cannot be read as {self.to}. Choose a number type of their size.")
        return TensorType.dense(self.to, self.x.shape)


@op("iota")
class Iota(Node):
    """0, 1, 2 and so on, as i64."""

    size: Size

    def infer(self) -> TensorType:
        return TensorType.dense(DType.i64, (self.size,))


@op("gather")
class Gather(Node):
    """x[index], along the first axis. Each index is clamped into the axis."""

    x: Node
    index: Node

    def infer(self) -> TensorType:
        if self.index.dtype.is_float or self.x.shape[:1] in ((), (0,)):
            self.fail(f"{self.x.type.brief} cannot be indexed by {self.index.type.brief}. It takes rows and integers.")
        return TensorType.dense(self.x.dtype, (*self.index.shape, *self.x.shape[1:]))


@op("map")
class Map(Node):
    """A function of `POINTWISE`: broadcast the operands, widen them, compute, and round once to `to`.

    The operands are all floats or all integers, of any widths. This is how PyTorch computes on bf16.
    """

    fn: str
    args: tuple[Node, ...]
    to: DType

    def infer(self) -> TensorType:
        if self.fn not in POINTWISE:
            self.fail(f"there is no pointwise function {self.fn!r}. Choose from {', '.join(POINTWISE)}.")
        arity, signature = POINTWISE[self.fn][:2]
        given = ", ".join(arg.type.brief for arg in self.args)
        if len(self.args) != arity:
            self.fail(f"{self.fn} takes {arity} operands, not {len(self.args)}.")
        if signature is Signature.SELECT and self.args[0].dtype is not DType.i1:
            self.fail(f"{self.fn} takes an i1 condition, not {self.args[0].type.brief}. Cast it.")
        floats = {arg.dtype.is_float for arg in self.numbers}
        allowed = {Signature.FLOAT: [{True}], Signature.INTEGER: [{False}]}.get(signature, [{True}, {False}])
        if floats not in allowed:
            wanted = " or ".join("floats" if kind == {True} else "integers" for kind in allowed)
            self.fail(f"{self.fn} takes {wanted}, not {given}. Cast the operands.")
        fits = self.to is DType.i1 if signature is Signature.COMPARE else {self.to.is_float} == floats
        if not fits or self.to.is_fp8:
            self.fail(f"{self.fn} of {given} cannot give {self.to}. Cast the result.")
        shape = broadcast_shape([arg.shape for arg in self.args])
        if shape is None:
            self.fail(f"the operands of {self.fn}, {given}, do not broadcast to one shape.")
        return TensorType.dense(self.to, shape)

    @property
    def numbers(self) -> tuple[Node, ...]:
        """The operands that are widened: all but a condition."""
        return self.args[POINTWISE[self.fn].signature is Signature.SELECT :]

    @property
    def compute_dtype(self) -> DType:
        return max((arg.dtype.wide for arg in self.numbers), key=lambda dtype: dtype.itemsize)


def apply(fn: str, *args: Node | float | Size, to: DType | None = None) -> Node:
    """A `Map` whose Python numbers become constants, and whose result is by default not narrowed."""
    numbers = args[POINTWISE[fn].signature is Signature.SELECT :]
    wides = [arg.dtype.wide for arg in numbers if isinstance(arg, Node)]
    wide = max(wides, key=lambda dtype: dtype.itemsize, default=DType.f32)
    default = DType.i1 if POINTWISE[fn].signature is Signature.COMPARE else wide
    return Map(fn, tuple(arg if isinstance(arg, Node) else Constant(arg, wide) for arg in args), to or default)


def cast(x: Node, to: DType) -> Node:
    return x if x.dtype is to else Cast(x, to)


def check_block(node: Node, block: Block, shape: Shape) -> None:
    if len(block) != len(shape) or any(step is not ALL and step < 1 for step in block):
        node.fail(f"a block of {format_shape(shape)} has a positive size or `all` for each of its {len(shape)} axes.")
    if any(step is not ALL and step > MOST_IN_A_BLOCK for step in block):
        node.fail(f"a block has at most {MOST_IN_A_BLOCK:,} elements along an axis. Write `all` for the whole axis.")


def check_scale(node: Node, name: str, scale: Node, block: Block, shape: Shape) -> None:
    """A scale has one element for each block of its operand."""
    check_block(node, block, shape)
    grid = block_grid(shape, block)
    if scale.shape != grid:
        blocks = ",".join("all" if step is ALL else str(step) for step in block)
        way_out = "Transpose the scale." if scale.shape == grid[::-1] else "Reshape the scale or change the block."
        node.fail(
            f"{name} is {scale.type.brief}, but a {format_shape(shape)} operand in blocks of [{blocks}] "
            f"takes {format_shape(grid)}. {way_out}"
        )


class Reduction(StrEnum):
    SUM = auto()
    MAX = auto()
    MIN = auto()


@op("reduce")
class Reduce(Node):
    """One value for each block, computed in the wide type and rounded once. The rank stays."""

    x: Node
    kind: Reduction
    block: Block

    def infer(self) -> TensorType:
        check_block(self, self.block, self.x.shape)
        if self.x.dtype.is_fp8:
            self.fail(f"{self.x.type.brief} cannot be reduced. Cast it to f32 first.")
        result = TensorType.dense(self.x.dtype, block_grid(self.x.shape, self.block))
        if self.kind is not Reduction.SUM and self.x.type.numel == 0 and result.numel != 0:
            self.fail(f"the {self.kind} of no elements, in {self.x.type.brief}, has no value.")
        return result

    @property
    def identity(self) -> Constant:
        """The value, of the wide type, that leaves any other unchanged."""
        wide = self.dtype.wide
        most = math.inf if wide.is_float else 2 ** (8 * wide.itemsize - 1) - 1
        return Constant({Reduction.SUM: 0, Reduction.MAX: -most - 1, Reduction.MIN: most}[self.kind], wide)


@op("expand")
class Expand(Node):
    """Repeat each element over its block: the opposite of `Reduce`."""

    x: Node
    block: Block
    to: Shape

    def infer(self) -> TensorType:
        check_scale(self, "the operand", self.x, self.block, self.to)
        return TensorType.dense(self.x.dtype, self.to)


@op("concat")
class Concat(Node):
    parts: tuple[Node, ...]
    axis: int

    def infer(self) -> TensorType:
        if not self.parts or not all(0 <= self.axis < part.type.rank for part in self.parts):
            self.fail(f"it takes one or more operands that have an axis {self.axis}.")
        if len({(part.dtype, part.shape[: self.axis], part.shape[self.axis + 1 :]) for part in self.parts}) > 1:
            given = ", ".join(part.type.brief for part in self.parts)
            self.fail(f"{given} may differ only along axis {self.axis}.")
        shape = list(self.parts[0].shape)
        shape[self.axis] = total(part.shape[self.axis] for part in self.parts)
        return TensorType.dense(self.parts[0].dtype, shape)


class Accumulate(StrEnum):
    PROMOTED = auto()  # added to a float32 sum every 128 products
    FAST = auto()  # kept in the tensor cores' short accumulator


@op("matmul")
class Matmul(Node):
    """[..., M, K] @ [..., K, N], as f32 (f64 for f64 operands). Each operand may have an f32 scale a block.

    `split_k` is the number of ranges of K that are summed apart, then added in order.

    `ends` makes it grouped. Group g runs from the end of the group before it to `ends[g]`, where each end is first
    raised to the one before it and lowered to the axis's size. The operands' ranks say which axis the groups divide:
    [M, K] @ [G, K, N] multiplies each group of rows by its own matrix, and rows past the last group give zeros;
    [G, M, K] @ [G, K, N] sums each batch over its own range of K.
    """

    a: Node
    b: Node
    scale_a: Node | None = None
    scale_b: Node | None = None
    ends: Node | None = field(default=None, kw_only=True)
    block_a: Block = ()
    block_b: Block = ()
    accumulate: Accumulate = Accumulate.PROMOTED
    split_k: int = 1

    def infer(self) -> TensorType:
        a, b = self.a.type, self.b.type
        if self.ends is not None and (b.rank != 3 or self.ends.shape != b.shape[:1] or self.ends.dtype.is_float):
            self.fail(f"ends is {self.ends.type.brief} for {b.brief}. Give one integer for each [K,N] of a [G,K,N].")
        batches_match = self.groups_rows or a.shape[:-2] == b.shape[:-2]
        if min(a.rank, b.rank) < 2 or not batches_match or a.shape[-1] != b.shape[-2]:
            self.fail(f"{a.brief} cannot be multiplied by {b.brief}. The operands are [...,M,K] and [...,K,N].")
        if not (self.is_fp8 or (a.dtype is b.dtype and a.dtype.is_float)):
            self.fail(f"the operands are {a.dtype} and {b.dtype}. Cast both to FP8, or to one other float type.")
        if self.split_k < 1:
            self.fail(f"split_k is {self.split_k}, but it counts ranges of K and is at least 1.")
        for name, scale, block, operand in ("a", self.scale_a, self.block_a, a), ("b", self.scale_b, self.block_b, b):
            if scale is None:
                if block:
                    self.fail(f"block_{name} is given without scale_{name}. Give both or neither.")
            elif not self.is_fp8 or scale.dtype is not DType.f32:
                self.fail(f"scale_{name} is {scale.dtype} on a {operand.dtype} operand. Scales are f32, on FP8.")
            else:
                check_scale(self, f"scale_{name}", scale, block, operand.shape)
        return TensorType.dense(a.dtype.wide, (*a.shape[:-1], b.shape[-1]))

    @property
    def is_fp8(self) -> bool:
        return self.a.dtype.is_fp8 and self.b.dtype.is_fp8

    @property
    def groups_rows(self) -> bool:
        return self.ends is not None and self.a.type.rank == 2

    @property
    def k_blocks(self) -> frozenset[int]:
        """The lengths of the scales' blocks along K. With none, both scales apply to the finished sum."""
        steps = (*self.block_a[-1:], *self.block_b[-2:-1])
        return frozenset(step for step in steps if step is not None)

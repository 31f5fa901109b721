"""Symbolic token counts while a function runs, and the conditions under which its trace holds."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv

from fp8ir.frontend.errors import Untraceable
from fp8ir.ir import Size, symbol
from fp8ir.ir.size import CALLS, product

Axis: TypeAlias = tuple[int, int]
"""The position of a tensor among the arguments' tensors, and one of its axes."""

_CALLS = {"FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "Min": "min", "Max": "max"}


def token_axes(tensors: Sequence[torch.Tensor]) -> set[Axis]:
    """The axes that may count tokens: all but the last, which may too for token ids or one scale a row."""
    axes: set[Axis] = set()
    leading: set[tuple[int, ...]] = set()
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.nn.Parameter):
            whole = tensor.dtype in (torch.int32, torch.int64) or tuple(tensor.shape) in leading
            axes |= {(position, axis) for axis in range(tensor.dim() - (not whole))}
            leading |= {tuple(tensor.shape[:-1]), *((count,) for count in tensor.shape[:-1])}
    return axes


def symbols_of(shape: Iterable[Any]) -> set[Any]:
    return {free for size in shape if isinstance(size, torch.SymInt) for free in size.node.expr.free_symbols}


def _with_many_blocks(question: Any) -> Any:
    """A count of blocks, such as ceil(m / 128), is taken to be at least 2, as a symbol is."""
    ones = dict.fromkeys(question.free_symbols, sympy.Integer(1))
    counts = [count for count in question.atoms(FloorDiv) if count.xreplace(ones) == 1]
    return question.xreplace({count: sympy.Dummy(integer=True, nonnegative=True) + 2 for count in counts})


class Guards(NamedTuple):
    """Conditions on the symbols, beyond the parameters' types."""

    conditions: tuple[Any, ...]
    names: Mapping[Any, str]

    def hold_for(self, sizes: Mapping[str, int]) -> bool:
        values = {theirs: sympy.Integer(sizes[ours]) for theirs, ours in self.names.items()}
        return all(condition.xreplace(values) for condition in self.conditions)


class TokenSizes(ShapeEnv):
    """A `ShapeEnv` whose traces hold for one token too.

    PyTorch assumes that a symbolic size is at least 2, and makes no guard that follows from that. The assumption is
    harmless while it works out an op's shape and strides, but not when the user asks `x.shape[0] == 1`. So every
    question asked outside `assuming_many` is kept as a guard, and an example size of 1 is traced as a stand-in.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], axes: Collection[Axis]) -> None:
        from torch._dynamo.source import ConstantSource  # a second's work, during which the kernel builders start

        super().__init__(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        lengths = {length for tensor in tensors for length in tensor.shape}
        stand_in = min(set(range(2, len(lengths) + 3)) - lengths)  # equal to no real size, so that no mistake fits
        self._answers: list[Any] = []
        self._assuming = False
        self._symbols: dict[Axis, Any] = {}
        self.stand_ins = {(position, axis) for position, axis in axes if tensors[position].shape[axis] == 1}
        for position, axis in sorted(axes):
            hint = stand_in if (position, axis) in self.stand_ins else tensors[position].shape[axis]
            created = self.create_symbol(hint, ConstantSource(f"size_{position}_{axis}"), DimDynamic.DYNAMIC)
            self._symbols[position, axis] = self.create_symintnode(created, hint=hint)

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        question = sym_node.expr
        if self._assuming and sym_node.is_bool() and (assumed := _with_many_blocks(question)) in (True, False):
            return bool(assumed)
        if isinstance(question, sympy.Eq | sympy.Ne) and sym_node.hint == isinstance(question, sympy.Eq):
            self._fix_shares(question.lhs - question.rhs)
        answer = super().evaluate_sym_node(sym_node, *args, **kwargs)
        # A question with a fallback only chooses between a shortcut and a general path.
        if not self._assuming and kwargs.get("fallback_value") is None and sym_node.is_bool():
            self._answers.append(question if answer else sympy.Not(question))
        return answer

    def are_one_count(self, left: Any, right: Any) -> bool:
        """Whether both sizes are token counts, or products of them. Products are made equal factor by factor."""
        if not isinstance(left, torch.SymInt) or not isinstance(right, torch.SymInt):
            return False
        counts = {size.node.expr: size for size in self._symbols.values() if size.node.expr.is_Symbol}
        ours, theirs = (set(sympy.Mul.make_args(size.node.expr)) for size in (left, right))
        if len(ours) != len(theirs) or not ours | theirs <= counts.keys():
            return False
        pairs = zip(*([counts[name] for name in counts if name in side] for side in (ours, theirs)), strict=True)
        return len(ours) == 1 or all(a == b for a, b in pairs)

    def _fix_shares(self, zero: Any) -> None:
        """Counts that add up to a fixed size, as the members of a packed buffer do, cannot vary alone: fix them all."""
        total, shares = zero.as_coeff_add()
        if len(shares) > 1 and all((share * total).is_negative for share in shares):
            self.fix(zero.free_symbols)

    def fix(self, symbols: Collection[Any]) -> None:
        for size in self._symbols.values():
            if size.node.expr in symbols:
                int(size)

    def _get_user_frame(self) -> None:
        """It serves only PyTorch's logs, and finding it imports `torch.export`."""

    @contextmanager
    def assuming_many(self) -> Iterator[None]:
        before, self._assuming = self._assuming, True
        try:
            yield
        finally:
            self._assuming = before

    def shape_and_strides(self, position: int, tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
        """An argument's. A stride is symbolic where it follows from the sizes, and else a number."""
        shape = [self._symbols.get((position, axis), length) for axis, length in enumerate(tensor.shape)]
        strides: list[Any] = list(tensor.stride())
        reach: dict[int, Any] = {1: 1}
        for axis in sorted(range(tensor.dim()), key=tensor.stride):
            if tensor.shape[axis] > 1 and (stride := tensor.stride(axis)):
                strides[axis] = reach.get(stride, stride)
                reach[stride * tensor.shape[axis]] = strides[axis] * shape[axis]
        for axis in reversed(range(tensor.dim())):
            if tensor.shape[axis] == 1:  # its stride is arbitrary, and longer inputs are most likely row-major
                strides[axis] = strides[axis + 1] * shape[axis + 1] if axis + 1 < tensor.dim() else 1
        return shape, strides

    def stand_ins_of(self, shape: Iterable[Any]) -> set[Axis]:
        used = symbols_of(shape)
        return {axis for axis in self.stand_ins if self._symbols[axis].node.expr in used}

    def fixed_stand_ins(self) -> set[Axis]:
        """Those that the function needs to have their value, which is not the real one."""
        return {axis for axis in self.stand_ins if self._symbols[axis].node.expr.is_Integer}

    @functools.cached_property
    def _names(self) -> dict[Any, str]:
        """For the symbols that are left when the function has run: m, or b and s, and then m1, m2 and so on."""
        left = {size.node.expr: None for size in self._symbols.values() if size.node.expr.is_Symbol}
        first = [axis for axis, size in self._symbols.items() if size.node.expr in left][:2]
        usual = ["b", "s"] if len(left) > 1 and first[0][0] == first[1][0] else ["m"]
        return dict(zip(left, [*usual, *(f"m{number}" for number in range(1, len(left)))], strict=False))

    def settled_guards(self) -> Guards:
        asked = [*self._answers, *(guard.expr for guard in self.guards)]
        conditions = dict.fromkeys(self.replace(condition) for condition in asked)
        return Guards(tuple(condition for condition in conditions if condition is not sympy.true), self._names)

    def settled(self, size: Any) -> Size:
        """An int or a SymInt in the IR's terms. Call it only when the function has run."""
        return size if isinstance(size, int) else self._convert(size.node.expr)

    def _convert(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return symbol(self._names[expr])
        kind, parts = type(expr).__name__, [self._convert(part) for part in expr.args]
        if kind == "Add":
            return sum(parts)
        if kind == "Mul":
            return product(parts)
        if kind == "Pow" and isinstance(parts[1], int) and parts[1] > 0:
            return product(parts[:1] * parts[1])
        if kind == "Max" and len(parts) == 2 and parts[0] == 1 and (expr.args[1] - 1).is_nonnegative:
            return parts[1]
        if kind in _CALLS:
            return functools.reduce(CALLS[_CALLS[kind]], parts)
        raise Untraceable(f"the IR cannot express the size {expr}. Pass dynamic=False.")

"""The expression emitter that every skeleton shares: one statement an op, on whole fragments."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fp8ir.backends.cuda.lowering.frame import Frame, Run
from fp8ir.backends.cuda.lowering.region import KernelRegion
from fp8ir.ir import (
    POINTWISE,
    Bitcast,
    Cast,
    Concat,
    Constant,
    DType,
    Expand,
    Gather,
    Iota,
    Map,
    Node,
    Overflow,
    Param,
    Relayout,
    Size,
    View,
)
from fp8ir.ir.indexing import GATHERED, Element, address, concat_sources, resolve, sources, unflatten
from fp8ir.ir.size import substitute, symbol, symbols
from fp8ir.ir.types import ALIGNED, TensorType


class Emitter:
    """Emits one function's statements on demand. A value is computed once for each position at which it is read."""

    def __init__(self, region: KernelRegion, frame: Frame) -> None:
        self.region, self.frame = region, frame
        self._definitions, self._head, self._body = frame.definitions(), list[str](), list[str]()
        self.loads: list[Element] = []
        """Those whose addresses are known at the start."""
        self._values: dict[Element, str] = {}
        self._statements: dict[str, str] = {}
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._definitions + self._head + self._body

    def waiting_lines(self, prefetch_if: str = "") -> list[str]:
        """The lines of a function that may start while the previous kernel is still running."""
        asked = [self.prefetch(*element) for element in self.loads if self.prefetches(*element)]
        if asked and prefetch_if:
            asked = [f"if {prefetch_if}:", *(f"    {line}" for line in asked)]
        return [*self._definitions, *asked, "wait_for_previous_kernel()", *self.first_lines(), *self._head, *self._body]

    def first_lines(self) -> list[str]:
        return []

    def prefetches(self, param: Node, position: Size) -> bool:
        """Whether to ask L2 for this load early. Its addresses then take registers until it is made."""
        return True

    def prefetch(self, param: Node, position: Size) -> str:
        start, _ = self.access(param.type, address(param.type, position))
        return f"prefetch({self.region.inputs[param]} + ({start}), 1)"

    def emit(self, line: str) -> None:
        self._body.append(line)

    def define(self, code: str, *, early: bool = False) -> str:
        """A name for the code's value. An early statement may use index variables only."""
        if code not in self._statements:
            self._statements[code] = f"t{next(self._numbers)}"
            (self._head if early else self._body).append(f"{self._statements[code]} = {code}")
        return self._statements[code]

    @contextmanager
    def block(self, header: str, definitions: Sequence[str] = ()) -> Iterator[None]:
        """What is computed inside is forgotten afterwards."""
        outer = self._head, self._body, dict(self._values), dict(self._statements), self.loads
        self._head, self._body, self.loads = list(definitions), [], []
        yield
        inner = self._head + self._body
        self._head, self._body, self._values, self._statements, self.loads = outer
        self._body += [header, *(f"    {line}" for line in inner)]

    def value(self, node: Node, position: Size) -> str:
        element = resolve(node, position)
        if element not in self._values:
            self._values[element] = self.compute(*element)
        return self._values[element]

    def compute(self, node: Node, position: Size) -> str:
        """A skeleton's emitter extends this with the ops that it owns."""
        match node:
            case Param():
                return self._load(node, position, node.dtype)
            case Constant(value, dtype):
                literal = float(value) if dtype.is_float and isinstance(value, int) else value
                return self.define(f'convert({literal}, "{dtype}")')
            case Relayout() | Expand():
                return self.value(*sources(node, position)[0])
            case Iota():
                return self.define(self.index(position))
            case Bitcast(x, to):
                return self._reinterpret(*resolve(x, position), to)
            case Gather():
                return self._gather(node, position)
            case Concat():
                return self._select_part(node, position)
        unrounded, dtype, saturate = self.unrounded(node, position)
        if node.dtype.holds(dtype) and node.dtype.wide is dtype.wide:
            return unrounded
        return self.define(f'convert({unrounded}, "{node.dtype}"{", True" * saturate})')

    def unrounded(self, node: Node, position: Size) -> tuple[str, DType, bool]:
        """A value before the node's own rounding, which a store does anyway; its dtype; and whether that saturates."""
        while isinstance(node, View | Relayout):
            [(node, position)] = sources(node, position)
        if isinstance(node, Cast) and node.dtype.is_code:
            x, at = resolve(node.x, position)
            if isinstance(x, Map) and x.fn == "div" and x.dtype is DType.f32 and len(self.region.body.users[x]) == 1:
                dividend, divisor = (self.value(*source) for source in sources(x, at))
                return self.define(f"divide({dividend}, {divisor}, True)"), x.dtype, node.overflow is Overflow.SATURATE
        if isinstance(node, Cast):
            return self.value(node.x, position), node.x.dtype, node.overflow is Overflow.SATURATE
        if isinstance(node, Map):
            operands = [self.value(*source) for source in sources(node, position)]
            exact = node.fn in ("neg", "abs") and node.args[0].dtype in (DType.bf16, DType.f16)
            dtype = node.args[0].dtype if exact else node.compute_dtype
            return self.define(POINTWISE[node.fn].cuda.format(*operands)), dtype, False
        return self.value(node, position), node.dtype, False

    def index(self, size: Size) -> str:
        """Code for an integer expression, as a fragment."""
        return f"({size})" if any(axis.is_in(size) for axis in self.frame) else f'convert({size}, "i64")'

    def _select_part(self, concat: Concat, position: Size) -> str:
        along = self.index(unflatten(position, concat.shape)[concat.axis])
        (_, first), *others = concat_sources(concat, position)
        chosen = self.value(*first)
        for start, part in others:
            chosen = self.define(f"where({along} < {start}, {chosen}, {self.value(*part)})")
        return chosen

    def _reinterpret(self, x: Node, position: Size, to: DType) -> str:
        if isinstance(x, Param):  # read as the other type, even a NaN keeps its bits
            return self._load(x, position, to)
        return self.define(f'reinterpret({self.value(x, position)}, "{x.dtype}", "{to}")')

    def _gather(self, gather: Gather, position: Size) -> str:
        """The index's own variable becomes a symbol in the position of what it picks."""
        index, (x, picked) = sources(gather, position)
        rows = gather.x.shape[0]
        name = self.define(f'minimum(maximum(convert({self.value(*index)}, "i64"), 0), {rows - 1})')
        return self.value(x, substitute(picked, {GATHERED: symbol(name, rows)}))

    def depends_on_data(self, size: Size) -> bool:
        return not symbols(size).isdisjoint(self._statements.values())

    def access(self, tensor: TensorType, offset: Size) -> tuple[Size, Run]:
        """The byte offset of each run's start, and the run."""
        itemsize = tensor.dtype.itemsize
        for axis in reversed(self.frame):
            start = substitute(offset, {axis.lane: 0})
            if axis.lanes > 1 and offset - start == symbol(axis.lane, axis.lanes):
                vector = math.gcd(axis.lanes, math.gcd(tensor.align_at(start), ALIGNED) // itemsize or 1)
                return start * itemsize, Run(axis.number + 1, axis.lanes, vector)
        return offset * itemsize, Run(3, 1, 1)

    def loads_early(self, param: Param) -> bool:
        """Whether to start this load before any arithmetic, at the cost of its registers."""
        return True

    def load_code(self, param: Param, offset: Size, dtype: DType) -> str:
        start, run = self.access(param.type, offset)
        return f'load({self.region.inputs[param]} + ({start}), "{dtype}", {run})'

    def _load(self, param: Param, position: Size, dtype: DType) -> str:
        offset = address(param.type, position)
        code = self.load_code(param, offset, dtype)
        if self.depends_on_data(offset):
            return self.define(code)
        self.loads.append((param, position))
        return self.define(code, early=param in self.region.overwritten or self.loads_early(param))

    def store(self, node: Node, position: Size, name: str, masks: Sequence[str]) -> None:
        start, run = self.access(node.type, address(node.type, position))
        self.write(f"{name} + ({start})", node, position, run, masks)

    def write(self, at: str, node: Node, position: Size, run: Run, masks: Sequence[str]) -> None:
        value, _, saturate = self.unrounded(node, position)
        self.emit(f'store({at}, {value}, {" & ".join(masks) or 1}, "{node.dtype}", {saturate}, {run})')

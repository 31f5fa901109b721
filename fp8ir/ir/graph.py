"""Graphs, the ops that give them structure, and the walks over them. No walk recurses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, TypeAlias

from fp8ir.ir.dtype import DType
from fp8ir.ir.errors import Fp8irError
from fp8ir.ir.node import Node, op
from fp8ir.ir.size import Expr, Size, symbols
from fp8ir.ir.types import TensorType

_MOST_NODES_IN_A_NOTEBOOK = 500


@op("param")
class Param(Node):
    """An argument of a graph."""

    name: str
    declared: TensorType

    def infer(self) -> TensorType:
        return self.declared


@op("result")
class Result(Node):
    """One result of an op that has several."""

    source: Node
    index: int

    def infer(self) -> TensorType:
        if not isinstance(self.source.inferred, tuple) or not 0 <= self.index < len(self.source.types):
            self.fail(f"{self.source.mnemonic} has no result number {self.index}.")
        return self.source.types[self.index]


def results_of(node: Node) -> tuple[Node, ...]:
    if not isinstance(node.inferred, tuple):
        return (node,)
    return tuple(Result(node, index, location=node.location) for index in range(len(node.types)))


@dataclass(frozen=True)
class Operand:
    """Stands for `inputs[index]` among an opaque op's arguments."""

    index: int


@dataclass(frozen=True)
class TorchValue:
    """A value that only PyTorch knows: `kind` is device, layout or memory_format, and `name` is its spelling."""

    kind: str
    name: str


Argument: TypeAlias = "bool | float | Size | str | DType | Operand | TorchValue | tuple[Argument, ...] | None"


@op("opaque")
class Opaque(Node):
    """A call of `torch.ops.<target>`, which never changes its inputs. Its results are its tensors, flattened.

    One with `effect` (random numbers, say) is never merged or removed, and runs after `after`, the previous one.
    """

    inputs: tuple[Node, ...]
    target: str
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]
    declared: tuple[TensorType, ...]
    effect: bool = False
    after: Node | None = None

    def infer(self) -> tuple[TensorType, ...]:
        parts = self.target.split(".")
        if len(parts) != 3 or not all(part.isidentifier() for part in parts):
            self.fail(f"{self.target!r} is not an op's name. Write namespace.op.overload, as in aten.cumsum.default.")
        pending: list[Argument] = [self.args, self.kwargs]
        while pending:
            argument = pending.pop()
            if isinstance(argument, tuple):
                pending += argument
            elif isinstance(argument, Operand) and not 0 <= argument.index < len(self.inputs):
                self.fail(f"{self.target} has {len(self.inputs)} inputs, so none has the number {argument.index}.")
        return self.declared


class Skeleton(StrEnum):
    """What runs a fused region."""

    ROWS = auto()
    GEMM = auto()
    FEW_ROWS = auto()
    LIBRARY = auto()  # a matmul that PyTorch runs


@op("fusion")
class Fusion(Node):
    """A region that is one kernel. It means what its body means.

    `refused` says why it is not part of the kernels before it. `buffers` gives each result a slot of
    the call's workspace, or None for memory of its own; it is empty until buffers are planned.
    `overwrites` holds (result index, input index) pairs: such a result may be stored over that input.
    """

    inputs: tuple[Node, ...]
    body: Graph
    skeleton: Skeleton
    refused: tuple[str, ...] = ()
    buffers: tuple[int | None, ...] = ()
    overwrites: tuple[tuple[int, int], ...] = ()

    def infer(self) -> tuple[TensorType, ...]:
        given, taken = ([node.type for node in nodes] for nodes in (self.inputs, self.body.params))
        if given != taken:
            self.fail(f"it is given ({', '.join(map(str, given))}), but its body takes ({', '.join(map(str, taken))}).")
        if len(self.buffers) not in (0, len(self.body.results)):
            self.fail(f"it has {len(self.body.results)} results, but {len(self.buffers)} buffers.")
        if not all(0 <= r < len(self.body.results) and 0 <= i < len(self.inputs) for r, i in self.overwrites):
            self.fail("`overwrites` names a result or an input that it does not have.")
        return tuple(result.type for result in self.body.results)


@dataclass(frozen=True, eq=False)
class Graph:
    """A function: whatever its results and its last effect depend on. `str()` gives the text form.

    `updates` holds (result index, parameter index) pairs: each such result is written back to that argument.
    """

    name: str
    params: tuple[Param, ...]
    results: tuple[Node, ...]
    updates: tuple[tuple[int, int], ...] = ()
    last_effect: Node | None = None

    @property
    def roots(self) -> list[Node]:
        return [*self.results, *filter(None, [self.last_effect])]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node in the order in which it runs, parameters first."""
        return tuple(walk([*self.params, *self.roots]))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The distinct nodes that read each node."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    @cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset(
            name for size in {s for node in self.nodes for s in expressions(node)} for name in symbols(size)
        )

    def mapped(self, new: Mapping[Node, Node], **changes: Any) -> Graph:
        """With each root replaced by its new node. Passes use `with_nodes`, which also keeps the results' layouts."""
        results, last_effect = tuple(new[x] for x in self.results), self.last_effect and new[self.last_effect]
        return replace(self, results=results, last_effect=last_effect, **changes)

    def __str__(self) -> str:
        from fp8ir.ir.printer import format_graph  # the printer needs this module

        return format_graph(self)

    def _repr_svg_(self) -> str | None:
        """What a notebook shows. Without Graphviz, or if the picture would be too large to read, it shows the text."""
        from fp8ir.ir.picture import format_svg  # which needs this module

        size = sum(len(node.body.nodes) if isinstance(node, Fusion) else 1 for node in self.nodes)
        try:
            return format_svg(self) if size <= _MOST_NODES_IN_A_NOTEBOOK else None
        except Fp8irError:
            return None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def expressions(node: Node) -> Iterator[Expr]:
    """The symbolic sizes in a node's types and attributes."""
    pending = [*node.types, *node.attributes.values()]
    while pending:
        match pending.pop():
            case Expr() as size:
                yield size
            case TensorType() as tensor:
                pending += [*tensor.strides, *tensor.shape]
            case tuple() as items:
                pending += items


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and what they depend on, operands first. A node at which `stop` holds is listed but not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, entered = pending.pop()
        if entered:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if not stop(node):
                pending += [(operand, False) for operand in reversed(node.operands)]
    return order

"""The text of a generated module: its names, its statements, and when each value is freed.

Every name in it is ours. The user's symbols, files and strings appear only as escaped literals and comments.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fp8ir.backends.primitives import describe, is_step
from fp8ir.ir import (
    Cast,
    DType,
    Expr,
    Graph,
    Layout,
    Map,
    Matmul,
    Node,
    Opaque,
    Reduce,
    Size,
    Target,
    cast,
    located,
    storage,
    symbol,
    walk,
)
from fp8ir.ir.size import substitute, symbols

CPU, OTHER_DEVICE = (0, 0), (0, 1)
"""The architectures of what is no NVIDIA GPU."""
_VARIABLE = re.compile(r"\bv\d+\b")
_SPARE = re.compile(r"<spare (\w+)>")
_INTO_FIRST = re.compile(r"torch\.(add|sub|mul|div|clamp\w*)\((v\d+), ([^()]*), out=\2\)")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


class Module(NamedTuple):
    source: str
    steps: list[str]
    has_opaque_ops: bool
    shares_memory: bool
    """Whether a result is a view of an argument or of another result."""


class Code(NamedTuple):
    """An expression, and what to call its step if not by its node."""

    text: str
    label: str = ""


class _Statement(NamedTuple):
    node: Node
    variable: str
    code: Code

    @property
    def read(self) -> list[str]:
        return list(dict.fromkeys(_VARIABLE.findall(_STRING.sub("", self.code.text))))

    @property
    def computes(self) -> bool:
        """Whether its value is surely new memory, and no view of what it reads."""
        return isinstance(self.node, Map | Cast | Reduce | Matmul)


class Writer:
    """Every variable holds its node's value with the declared strides, but for those of axes of one element.

    `lower` gives a node's expression, or a node of equal value that is written in its place.
    """

    def __init__(self, graph: Graph, target: Target, lower: Callable[["Writer", Node], str | Code | Node]) -> None:
        self.graph, self.target, self._lower = graph, target, lower
        self._results = set(graph.results)
        self._names: dict[Node, str] = {param: f"p{index}" for index, param in enumerate(graph.params)}
        self._casts: dict[tuple[Node, DType], Node] = {
            (node.x, node.to): node for node in graph.nodes if isinstance(node, Cast) and node.x.dtype is not node.to
        }
        self._converted: set[tuple[Node, DType]] = set()
        self._statements: list[_Statement] = []
        self._symbols: dict[str, Size] = {}
        self._globals: dict[str, str] = {}

    def name(self, node: Node) -> str:
        """The variable that holds a node, whose statement is written now if it is new."""
        for new in walk([node], self._names.__contains__):
            if new not in self._names:
                with located(new.location):
                    code = self._lower(self, new)
                self._names[new] = self.name(code) if isinstance(code, Node) else self._assign(new, code)
        return self._names[node]

    def name_as(self, node: Node, dtype: DType) -> str:
        """The variable that holds a node in another type. Its readers share one conversion."""
        self._converted.add((node, dtype))
        return self.name(self._casts.setdefault((node, dtype), cast(node, dtype)))

    def is_converted(self, node: Node, dtype: DType) -> bool:
        """Whether an earlier reader has asked for `name_as`, so that another gets it for nothing."""
        return (node, dtype) in self._converted

    def has_one_reader(self, node: Node) -> bool:
        return len(self.graph.users.get(node, ())) == 1 and node not in self._results

    def size(self, size: Size) -> str:
        for name in sorted(symbols(size)):
            self._symbols.setdefault(name, symbol(f"s{len(self._symbols)}"))
        return str(substitute(size, self._symbols) if isinstance(size, Expr) else size)

    def sizes(self, sizes: Iterable[Size]) -> str:
        return format_tuple([self.size(size) for size in sizes])

    def define(self, kind: str, expression: str) -> str:
        """The name of a value that is made once, when the module is loaded."""
        return self._globals.setdefault(expression, f"{kind}{len(self._globals)}")

    def finish(self) -> Module:
        """Leave out the statements that nothing reads, and free each other value after its last reader."""
        results = [self.name(result) for result in self.graph.results]
        live = set(results)
        body, steps = [f"return [{', '.join(results)}]"], []
        viewed = {name for statement in self._statements if not statement.computes for name in statement.read}
        private = {s.variable: s.node for s in self._statements if s.computes and s.variable not in viewed}
        for statement in reversed(self._statements):
            node, variable, code = statement
            if variable in live or isinstance(node, Opaque):
                if last := [name for name in statement.read if name not in live]:
                    body.append(f"del {', '.join(last)}")
                dying = {name: private[name] for name in last if name in private}
                text = _reusing(code.text, node, dying) if statement.computes else code.text
                assignment = f"{variable} = " * (variable in live)
                body += reversed(f"{assignment}{text}  # {self._comment(node)}".splitlines())
                live.update(last)
                steps += [describe(node, code.label)] * is_step(node)
        params = [f"{self._names[param]},  # {self._comment(param)}" for param in self.graph.params]
        lines = [
            "import torch",
            "",
            "from fp8ir import rounding",
            "from fp8ir.backends.torch import runtime",
            *[""] * bool(self._globals),
            *(f"{name} = {expression}" for expression, name in self._globals.items()),
            "",
            "",
            "def bind(sizes, device):",
            *(f"    {ours} = sizes[{name!a}]" for name, ours in self._symbols.items()),
            *[""] * bool(self._symbols),
            "    def run(",
            *(f"        {param}" for param in params),
            "    ):",
            *(f"        {line}" for line in reversed(body)),
            "",
            "    return run",
        ]
        has_opaque_ops = any(isinstance(node, Opaque) for node in self._names)
        owners = {storage(result)[0] for result in self._results} - set(self.graph.params)
        return Module("\n".join(lines) + "\n", steps[::-1], has_opaque_ops, len(owners) < len(self._results))

    def _assign(self, node: Node, code: str | Code) -> str:
        variable = f"v{len(self._statements)}"
        self._statements.append(_Statement(node, variable, code if isinstance(code, Code) else Code(code)))
        return variable

    def _comment(self, node: Node) -> str:
        types = ", ".join(f"{t.dtype}[{','.join(map(self.size, t.shape))}]" for t in node.types)
        place = f" at {node.location}" if node.location else ""
        return (types + place).encode("unicode_escape").decode()

    @property
    def on_gpu(self) -> bool:
        return self.target.arch > OTHER_DEVICE

    @property
    def on_cpu(self) -> bool:
        return self.target.arch == CPU


def is_row_major(node: Node) -> bool:
    return node.type.strides == Layout.dense(node.shape).strides


def spare(dtype: DType) -> str:
    """Ends the arguments of a pointwise call that gives this type. It may become an `out`, to save an allocation."""
    return f"<spare {dtype}>"


def _reusing(text: str, node: Node, dying: Mapping[str, Node]) -> str:
    def out(mark: re.Match[str]) -> str:
        fitting = (name for name, x in dying.items() if (x.dtype.name, x.shape) == (mark[1], node.shape))
        return next((f", out={name}" for name in fitting), "")

    return _INTO_FIRST.sub(r"\2.\1_(\3)", _SPARE.sub(out, text))  # a method's arguments are parsed sooner


def format_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def format_dtype(dtype: DType) -> str:
    return f"torch.{dtype.library_name}"


def format_number(value: float) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "-" * (math.copysign(1, value) < 0) + f"torch.{abs(value)}"
    return repr(value)

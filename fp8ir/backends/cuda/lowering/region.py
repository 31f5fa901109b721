"""A fused region, prepared for code generation, and the Python module that its functions go into."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from fp8ir.backends.cuda.config import Config
from fp8ir.backends.cuda.kernel import Kernel, Source, TensorMap
from fp8ir.ir import Fusion, Graph, Node, Size, Target, TensorType, specialize, symbol
from fp8ir.ir.size import substitute, symbols

MOST_SHOWN = 8


class KernelRegion:
    """Nothing of the user's text reaches the source: arguments and symbols are numbered.

    So equal regions of different layers are one kernel.
    """

    def __init__(self, fusion: Fusion, target: Target, settled: Collection[Node]) -> None:
        self.fusion, self.target = fusion, target
        inner = {name for node in (*fusion.body.params, *fusion.body.results) for name in _inner_symbols(node.type)}
        factors = {name: target.sizes.multiple(name) if name in inner else 1 for name in sorted(fusion.body.symbols)}
        self._numbers = {f"n{number}": symbol(name) // factor for number, (name, factor) in enumerate(factors.items())}
        renamed = {name: symbol(f"n{number}") * factor for number, (name, factor) in enumerate(factors.items())}
        self.body: Graph = specialize(fusion.body, renamed)
        self.inputs: dict[Node, str] = {param: f"in{number}" for number, param in enumerate(self.body.params)}
        self.outputs = [(result, f"out{number}") for number, result in enumerate(self.body.results)]
        self.overwritten = {self.body.params[number] for _, number in fusion.overwrites}
        self.settled = {param for param, x in zip(self.body.params, fusion.inputs, strict=True) if x in settled}
        """The inputs that nothing can still be writing when the kernel starts."""
        self.takes_counter = False
        """Set before any `function`."""
        self._constants: dict[Config, str] = {}

    @property
    def arguments(self) -> list[str]:
        counter = ["counter"] * self.takes_counter
        return [*self.inputs.values(), *(name for _, name in self.outputs), *self._numbers, *counter]

    def number(self, size: Size) -> str:
        """Code for a size that the host works out, where every thread would take long. Ask before any `function`."""
        if isinstance(size, int):
            return str(size)
        name = f"n{len(self._numbers)}"
        self._numbers[name] = self.outside(size)
        return name

    def constant(self, config: Config) -> str:
        """A name in the module for a value."""
        return self._constants.setdefault(config, f"layout{len(self._constants)}")

    def outside(self, size: Size) -> Size:
        """In terms of the graph's own symbols."""
        return substitute(size, self._numbers)

    def rough(self, size: Size) -> int:
        return self.target.sizes.rough(self.outside(size))

    def estimate(self, size: Size) -> int:
        return self.target.sizes.estimate(self.outside(size))

    def function(self, name: str, parameters: str, lines: Iterable[str]) -> str:
        body = "".join(f"    {line}\n" for line in [f"{', '.join(self.arguments)}, = args", *lines])
        return f"@device\ndef {name}({', '.join(filter(None, ['args', parameters]))}):\n{body}"

    def kernel(
        self,
        config: Config,
        functions: Sequence[str],
        call: str,
        blocks: Size,
        summary: str,
        cluster: int = 1,
        maps: Sequence[TensorMap] = (),
    ) -> Kernel:
        """`call` makes the kernel of the functions and `config`."""
        constants: Mapping[Config, str] = self._constants | {config: "config"}
        head = [f"# {name}: {node.type}" for node, name in [*self.inputs.items(), *self.outputs]]
        head += ["from fp8ir.backends.cuda.skeletons.prelude import *", ""]
        head += [f"{name} = {value!r}" for value, name in constants.items()]
        text = "\n\n".join(["\n".join(head) + "\n", *functions, f"kernel = {call}\n"])
        bounds, name = (config.threads, config.blocks_per_sm), f"fp8ir_{self.fusion.skeleton}"
        return Kernel(
            Source(name, text, len(self.arguments), len(maps), bounds, self.target.arch, self.takes_counter),
            tuple(self._numbers.values()),
            self.outside(blocks),
            config.shared_bytes,
            cluster,
            tuple(TensorMap._make(map(self.outside, tensor_map)) for tensor_map in maps),
            f"{summary}: {_listed(self.fusion.body.params)} -> {_listed(self.fusion.body.results)}",
        )


def dispatch(variable: str, cases: Sequence[tuple[Size | str, Sequence[str]]]) -> list[str]:
    """A binary search for the last case that starts at or before the variable, and then that case's lines."""
    if len(cases) == 1:
        return list(cases[0][1])
    low, high = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    arms = ([f"    {line}" for line in dispatch(variable, arm)] for arm in (low, high))
    return [f"if {variable} < {high[0][0]}:", *next(arms), "else:", *next(arms)]


def _inner_symbols(tensor: TensorType) -> frozenset[str]:
    """Those of a matrix's contiguous axis, which decide how wide its accesses can be."""
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size != 1]
    is_matrix = any(isinstance(size, int) for size, _ in axes)
    return frozenset(name for size, stride in axes if stride == 1 and is_matrix for name in symbols(size))


def _listed(nodes: Sequence[Node]) -> str:
    more = [f"and {len(nodes) - MOST_SHOWN} more"] * (len(nodes) > MOST_SHOWN)
    return ", ".join([node.type.brief for node in nodes[:MOST_SHOWN]] + more)


def power_of_two(count: int) -> int:
    """The least one that is not smaller."""
    return 1 << math.ceil(math.log2(max(count, 1)))

"""An FX graph as a compiled function. PyTorch's symbolic sizes become the tracer's own."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_map
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fp8ir.compiled.base import Sized
from fp8ir.compiled.function import CompiledFunction
from fp8ir.dynamo.nodes import device_of, hint, inputs_of, location_of, value_of
from fp8ir.frontend.record import TRACING
from fp8ir.ir import located

Compile = Callable[[Callable[..., Any], Mapping[int | str, list[int]]], CompiledFunction]
"""From a function and each argument's symbolic axes."""
_PLANNERS = ThreadPoolExecutor(thread_name_prefix="fp8ir planner")


def symbolic_expression(size: Any) -> Any:
    """None for a size that is fixed."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


def _has_varying_pitch(tensor: torch.Tensor) -> bool:
    """Whether a symbolic stride leaves gaps, as in a slice of a tensor whose width changes."""
    reach = {symbolic_expression(size * stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)}
    pitches = {
        symbolic_expression(stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if _many(size)
    }
    return not pitches <= {None, *reach}


def _many(size: Any) -> bool:
    return symbolic_expression(size) is not None or size > 1


class Piece:
    """Called like its graph. The compiled function takes only tensors, so an integer travels as the length of one."""

    def __init__(self, module: fx.GraphModule, compile: Compile) -> None:
        self._module, self._compile = module, compile
        inputs = inputs_of(module.graph)
        values = [value_of(node) for node in inputs]
        self.tensors = [at for at, value in enumerate(values) if isinstance(value, torch.Tensor)]
        """The places, among the graph's inputs, of the function's first arguments."""
        self._shapes = [[symbolic_expression(size) for size in values[at].shape] for at in self.tensors]
        lengths = {size for shape in self._shapes for size in shape if size is not None}
        factors = {name for size in lengths for name in size.free_symbols}
        self._expressions = {
            at: size for at, value in enumerate(values) if (size := symbolic_expression(value)) is not None
        }
        self._numbers = [
            at
            for at, (node, value) in enumerate(zip(inputs, values, strict=True))
            if not isinstance(value, torch.Tensor) and self._expressions.get(at) not in lengths
            if node.users or self._expressions.get(at) in factors
        ]
        self._pitched = {position for position, at in enumerate(self.tensors) if _has_varying_pitch(values[at])}
        self._device = device_of(module.graph)
        self._count = len(inputs)
        self._functions: dict[tuple[Any, ...], CompiledFunction] = {}

    def __call__(self, *inputs: Any) -> Any:
        function, arguments = self.prepare(inputs)
        return function(*arguments)

    def prepare(self, inputs: Sequence[Any]) -> tuple[CompiledFunction, Sequence[torch.Tensor]]:
        """The function for these inputs, and its arguments."""
        arguments = inputs if len(self.tensors) == self._count else [inputs[at] for at in self.tensors]
        fixed = []
        for at in self._numbers:
            if at in self._expressions and inputs[at] > 0:
                length = torch.empty_strided((inputs[at],), (0,), dtype=torch.uint8, device=self._device)
                arguments = [*arguments, length]
            else:
                fixed.append((at, inputs[at]))
        if (key := tuple(fixed)) not in self._functions:
            self._functions[key] = self._function(dict(fixed))
            if self._pitched and self._functions[key].sized(*self._dense(arguments)).executable.graph.updates:
                self._pitched = set()
        return self._functions[key], self._dense(arguments) if self._pitched else arguments

    def sized_by_examples(self) -> Sized:
        """Traced on stand-ins for the inputs that PyTorch compiled it for. They all lie in one buffer."""
        values = [hint(value_of(node)) for node in inputs_of(self._module.graph)]
        with unset_fake_temporarily(), torch.no_grad():
            layouts = {at: tree_map(hint, ([*values[at].shape], [*values[at].stride()])) for at in self.tensors}
            metas = {at: torch.empty_strided(*layouts[at], dtype=values[at].dtype, device="meta") for at in layouts}
            longest = max((meta.untyped_storage().nbytes() for meta in metas.values()), default=0)
            memory = {
                x: torch.empty(longest, dtype=torch.uint8, device=x) for x in {values[at].device for at in layouts}
            }
            for at, (shape, strides) in layouts.items():
                empty = torch.empty(0, dtype=values[at].dtype, device=values[at].device)
                values[at] = empty.set_(memory[empty.device].untyped_storage(), 0, shape, strides)
            function, arguments = self.prepare(values)
            return function.sized(*arguments)

    def _dense(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A trace holds for one pitch, and a copy costs less than a trace for each. A graph that writes gets none."""
        return [x.contiguous() if position in self._pitched else x for position, x in enumerate(arguments)]

    def _function(self, fixed: dict[int, Any]) -> CompiledFunction:
        shapes = self._shapes + [[self._expressions[at]] for at in self._numbers if at not in fixed]
        axes = [[axis for axis, size in enumerate(shape) if size is not None] for shape in shapes]
        replay = _Replay(self._module, shapes, self._expressions, self.tensors, fixed)
        return self._compile(replay, {position: own for position, own in enumerate(axes) if own})


def plan_ahead(sized: Sized) -> None:
    """Its kernels are built while PyTorch goes on. The first call waits for them, and reports any fault."""
    _PLANNERS.submit(sized.executable.plan, sized.sizes)


class _Replay:
    """The graph as a function of tensors. It is no closure, which every call would check for changes."""

    __name__ = "graph"

    def __init__(
        self,
        module: fx.GraphModule,
        shapes: Sequence[Sequence[Any]],
        expressions: Mapping[int, Any],
        tensors: Sequence[int],
        fixed: Mapping[int, Any],
    ) -> None:
        self._module, self._shapes, self._expressions = module, shapes, expressions
        self._tensors, self._fixed = tensors, fixed
        self._count = len(inputs_of(module.graph))

    def __call__(self, *x: torch.Tensor) -> Any:
        lengths = self._lengths(x)
        known = {at: lengths.get(size) for at, size in self._expressions.items()}
        known |= {**self._fixed, **dict(zip(self._tensors, x, strict=False))}
        inputs = [known.get(at) for at in range(self._count)]
        return _Located(self._module).run(*inputs) if TRACING.get() else self._module(*inputs)

    def _lengths(self, tensors: Sequence[torch.Tensor]) -> dict[Any, Any]:
        """The value of each symbolic size. Comparing sizes tells the tracer what PyTorch knows of them."""
        axes = [pair for x, shape in zip(tensors, self._shapes, strict=True) for pair in zip(shape, x.shape)]  # noqa: B905
        lengths = {size: length for size, length in reversed(axes) if size is not None}
        for size, length in axes:
            if size is not None and size.free_symbols <= lengths.keys():
                bool(length == sympy_interp(PythonReferenceAnalysis, lengths, size))
            elif size is not None:
                bool(length == lengths[size])
        return lengths


class _Located(fx.Interpreter):
    """Runs a graph so that each op has the line of the user's code that it came from."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        with located(location_of(n)):
            return super().run_node(n)

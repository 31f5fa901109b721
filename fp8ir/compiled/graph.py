"""A compiled graph: it checks each call against the parameters' types."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from fp8ir.backends import Call
from fp8ir.compiled.base import MAX_CALLS, Compiled, Sized, describe, remember
from fp8ir.compiled.gradients import is_transformed
from fp8ir.compiled.outputs import overlap_test, write_back
from fp8ir.frontend.build import refuse_opaque
from fp8ir.frontend.errors import Untraceable, user_location
from fp8ir.frontend.record import TRACING
from fp8ir.frontend.tensors import brief, has_layout, has_shape, sizes_of
from fp8ir.ir import Fp8irError, Graph, Param, Relayout, specialize
from fp8ir.ir.size import evaluate
from fp8ir.ir.verify import verify


class Bound(NamedTuple):
    call: Call
    copies: dict[int, list[int]]
    """The declared strides of each input that has others."""
    device: torch.device
    overlaps: Callable[[Sequence[torch.Tensor]], bool]


class _Underived(torch.autograd.Function):
    """The IR has no `detach` or custom derivatives. Results join autograd's graph so that none is missed silently."""

    @staticmethod
    def forward(_: Any, call: Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(call(inputs))

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> NoReturn:
        raise Fp8irError("gradients do not flow through a Graph. Compile the function that it was traced from.")


class CompiledGraph(Compiled):
    """Takes a tensor for each parameter. Gives the results that are not updates: one tensor, or else a tuple."""

    def __init__(self, graph: Graph, backend: str, strict: bool, frozen: bool) -> None:
        super().__init__(backend, frozen)
        verify(graph)
        if strict:
            refuse_opaque(graph)
        self._graph = graph
        self._outputs = sorted(set(range(len(graph.results))) - {result for result, _ in graph.updates})
        self._updated = {graph.results[result]: param for result, param in graph.updates}
        self._calls: dict[Hashable, Bound] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if TRACING.get():
            raise Untraceable("a compiled graph cannot be traced. Call it outside the function.", user_location())
        self._check_arguments(args, kwargs)
        key = describe(args)
        call, copies, device, overlaps = self._calls.get(key) or self._bind(args, key)
        tracked = is_transformed() or (torch.is_grad_enabled() and any(x.requires_grad for x in args))
        if self._graph.updates and overlaps(args):
            self._refuse("updates an argument that shares memory with another. Clone one of them.")
        if self._graph.updates and tracked:
            self._refuse("updates an argument, which would lose gradients. Call it under torch.no_grad().")
        inputs = list(args)
        for position, strides in copies.items():
            tensor = args[position]
            inputs[position] = tensor.new_empty_strided(tensor.shape, strides, device=device).copy_(tensor)
        results = _Underived.apply(call, *inputs) if tracked else call(inputs)  # type: ignore[no-untyped-call]
        if self._graph.updates:
            write_back(self._graph, results, args)
            pairs = zip(self._graph.results, results, strict=True)
            results = [args[self._updated[node]] if node in self._updated else result for node, result in pairs]
        outputs = tuple(results[index] for index in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    @property
    def traces(self) -> list[Graph]:
        return [self._graph]

    def _refuse(self, message: str) -> NoReturn:
        raise Fp8irError(f"@{self._graph.name} {message}", user_location())

    def _check_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        params = self._graph.params
        if kwargs or len(args) != len(params) or not all(isinstance(arg, torch.Tensor) for arg in args):
            taken = ", ".join(f"%{param.name}: {param.type.brief}" for param in params)
            given = ", ".join([brief(arg) if torch.is_tensor(arg) else type(arg).__name__ for arg in args] + [*kwargs])
            self._refuse(f"takes ({taken}), but is given ({given}). Pass one tensor for each, in order.")

    def _sized(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sized:
        self._check_arguments(args, kwargs)
        pairs = list(zip(self._graph.params, args, strict=True))
        for param, tensor in pairs:
            if tensor.dim() != param.type.rank:
                self._refuse_tensor(param, tensor, {})
        sizes = sizes_of(self._graph.params, args)
        for param, tensor in pairs:
            dense = tensor if _rows_are_apart(tensor) else torch.empty(tensor.shape, device="meta")
            for stride, actual in zip(param.type.strides, dense.stride(), strict=True):
                if str(stride).isidentifier():
                    sizes.setdefault(str(stride), actual)
        for param, tensor in pairs:
            if not has_shape(tensor, param.type, sizes):
                self._refuse_tensor(param, tensor, sizes)
        devices = {tensor.device: param for param, tensor in pairs if tensor.dim() or tensor.device.type != "cpu"}
        if len(devices) > 1:
            places = " and ".join(f"%{param.name} on {device}" for device, param in devices.items())
            self._refuse(f"is given {places}. Move them to one device.")
        device = next(iter(devices), torch.device("cpu"))
        with self._lock:
            if device not in self._executables:
                self._executables[device] = self._executable(self._graph, device, len(args))
            return Sized(self._executables[device], sizes, args)

    def _refuse_tensor(self, param: Param, tensor: torch.Tensor, sizes: dict[str, int]) -> NoReturn:
        known = "".join(f", with {name} = {value}" for name, value in sizes.items() if name in map(str, param.shape))
        self._refuse(f"takes %{param.name}: {param.type.brief}{known}, but is given {brief(tensor)}. Pass that type.")

    def _bind(self, args: tuple[torch.Tensor, ...], key: Hashable) -> Bound:
        executable, sizes, _ = self._sized(args, {})
        specialize(self._graph, sizes)  # refuses sizes that an op cannot take, such as too few rows for a slice
        copies = {}
        for position, (param, tensor) in enumerate(zip(self._graph.params, args, strict=True)):
            if tensor.device != executable.device or tensor.is_neg() or not has_layout(tensor, param.type, dict(sizes)):
                copies[position] = [evaluate(stride, sizes) for stride in param.type.strides]
                try:
                    Relayout(Param(param.name, param.type.substitute(sizes)), tuple(copies[position]))
                except Fp8irError:
                    self._refuse(f"takes %{param.name}: {param.type}, which no copy can be. Pass those strides.")
        with self._lock:
            call = executable.plan(sizes).program.bind(sizes)
            bound = Bound(call, copies, executable.device, overlap_test(self._graph, args))
            return remember(self._calls, key, bound, MAX_CALLS)


def _rows_are_apart(tensor: torch.Tensor) -> bool:
    """Whether its own strides can give a symbolic pitch. If not, it is copied, and the pitch is the dense one."""
    strides = list(tensor.stride())
    return strides[-1:] == [1] and 0 not in strides and strides == sorted(strides, reverse=True)

"""A compiled function or module: it traces at the first call, and again only when a guard fails."""

import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from fp8ir.backends import Call, cuda
from fp8ir.compiled.base import MAX_CALLS, Compiled, Sized, describe, recognizer, remember
from fp8ir.compiled.gradients import Forward, Pullback, Recomputed, autocast_dtypes, is_transformed
from fp8ir.compiled.outputs import overlap_test, write_back
from fp8ir.executable import Executable, Plan
from fp8ir.frontend.errors import Refused, Untraceable
from fp8ir.frontend.record import TRACING
from fp8ir.frontend.state import Snapshot
from fp8ir.frontend.structure import TENSOR, Branch, flatten, unflatten
from fp8ir.frontend.tensors import PLAIN_TENSORS
from fp8ir.frontend.trace import Dynamic, Trace, trace_call
from fp8ir.ir import Graph
from fp8ir.ir.printer import format_graph
from fp8ir.ir.size import evaluate

MAX_TRACES = 64
MAX_SCOPES = 256


class Bound(NamedTuple):
    """A trace at one call's sizes, ready to launch while the captured tensors still fit `described`."""

    trace: Trace
    captured: list[torch.Tensor]
    described: Hashable
    call: Call
    package: Callable[[Sequence[torch.Tensor]], Any]
    setting: Hashable
    tracked: bool
    """Whether the results join autograd's graph."""
    fits: Callable[[Sequence[torch.Tensor]], bool]
    overlaps: Callable[[Sequence[torch.Tensor]], bool]


@dataclass
class Scope:
    """The calls that are ready for one state of the function and of the objects among its arguments."""

    state: Snapshot
    calls: dict[Hashable, Bound] = field(default_factory=dict)
    recent: Bound | None = None
    watchers: list[Any] = field(default_factory=list)


class CompiledFunction(Compiled):
    def __init__(self, fn: Callable[..., Any], backend: str, strict: bool, dynamic: Dynamic, frozen: bool) -> None:
        super().__init__(backend, frozen)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._strict, self._dynamic = fn, strict, dynamic
        self._traces: dict[Trace, tuple[Hashable, Executable]] = {}
        self._scopes: dict[tuple[int, ...], Scope] = {}
        self._pullbacks: dict[Hashable, CompiledFunction] = {}
        self._untraceable: dict[Hashable, None] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or TRACING.get() or is_transformed():
            return self._fn(*args, **kwargs)
        tensors, scope, setting = self._take_apart(args, kwargs)
        if scope.state.may_tell_apart(tensors):
            return self._fn(*args, **kwargs)
        bound = scope.recent
        if bound is None or bound.setting != setting or not bound.fits(inputs := [*tensors, *bound.captured]):
            key = setting, describe(tensors)
            bound = scope.calls.get(key)
            if bound is None or (bound.captured and bound.described != describe(bound.captured)):
                if key in self._untraceable:
                    return self._fn(*args, **kwargs)
                try:
                    bound = self._bind(args, kwargs, tensors, scope, key)
                except Untraceable as reason:
                    if self._strict:
                        raise
                    return self._fall_back(reason, key, args, kwargs)
            scope.recent, inputs = bound, [*tensors, *bound.captured]
        trace, tracked = bound.trace, bound.tracked
        if (trace.graph.updates and bound.overlaps(inputs)) or (tracked and not _can_recompute(bound)):
            return self._fn(*args, **kwargs)
        results = self._differentiable(bound, scope, (args, kwargs), inputs) if tracked else bound.call(inputs)
        if trace.graph.updates:
            write_back(trace.graph, results, inputs)
        if trace.returned_inputs:
            results = [
                inputs[trace.returned_inputs[i]] if i in trace.returned_inputs else r for i, r in enumerate(results)
            ]
        return bound.package(results)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh: kernels and locks cannot be copied."""
        return CompiledFunction, (self._fn, self._backend, self._strict, self._dynamic, self._frozen)

    @property
    def traces(self) -> list[Graph]:
        return [trace.graph for trace in self._traces]

    @property
    def backward_plans(self) -> list[Plan]:
        """The plans that backward passes have built so far."""
        return [plan for pullback in self._pullbacks.values() for plan in pullback.plans]

    def _differentiable(self, bound: Bound, scope: Scope, call: Any, inputs: Sequence[torch.Tensor]) -> Any:
        outline, _, objects = flatten(call)
        forward = Forward(self._fn, bound.trace, scope.state, outline, objects, autocast_dtypes(), self._pullback)
        return Recomputed.apply(bound.call, forward, *inputs)  # type: ignore[no-untyped-call]

    def _pullback(self, forward: Forward, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> "CompiledFunction":
        with self._lock:
            if (key := (forward.trace, wanted, given)) not in self._pullbacks:
                pullback = Pullback(forward, wanted, given)
                compiled = CompiledFunction(pullback, self._backend, self._strict, pullback.symbolic_axes, frozen=False)
                remember(self._pullbacks, key, compiled, MAX_TRACES)
            return self._pullbacks[key]

    def _take_apart(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Sequence[torch.Tensor], Scope, Hashable]:
        """The tensors, the scope, and all else that the trace may depend on."""
        outline: Hashable = len(args)
        tensors: Sequence[torch.Tensor] = args
        objects: Sequence[Any] = ()
        identities: tuple[int, ...] = ()
        if kwargs or not PLAIN_TENSORS.issuperset(map(type, args)):
            outline, tensors, objects = flatten((args, kwargs))
            outline = outline, *map(type, tensors)
            identities = tuple(map(id, objects))
        scope = self._scopes.get(identities)
        if scope is None or not scope.state.is_current():
            scope = self._new_scope(identities, objects)
        autocast = torch._C._is_any_autocast_enabled() and autocast_dtypes()
        inference = "is_inference_mode_enabled" in scope.state.used_names and torch.is_inference_mode_enabled()
        return tensors, scope, (outline, torch.is_grad_enabled(), inference, torch.get_default_dtype(), autocast)

    def _new_scope(self, identities: tuple[int, ...], objects: Sequence[Any]) -> Scope:
        """It goes when one of the objects does, for it holds their tensors."""
        with self._lock:  # another thread's trace may have changed the state for a moment
            scope, scopes = Scope(Snapshot([self._fn, *objects])), self._scopes
            try:
                scope.watchers = [weakref.ref(each, lambda _: scopes.pop(identities, None)) for each in objects]
            except TypeError:
                return scope
            return remember(scopes, identities, scope, MAX_SCOPES)

    def _fall_back(self, reason: Untraceable, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = self._fn(*args, **kwargs)
        except Exception:
            if isinstance(reason, Refused):  # the same fault, with its place
                raise reason from None
            raise
        if not self._untraceable:
            warnings.warn(f"fp8ir runs this function in PyTorch, uncompiled: {reason}", stacklevel=3)
        with self._lock:
            remember(self._untraceable, key, None, MAX_CALLS)
        return result

    def _bind(self, args: Any, kwargs: Any, tensors: Sequence[torch.Tensor], scope: Scope, key: Any) -> Bound:
        with self._lock:
            trace, sized = self._find_trace(args, kwargs, tensors, scope.state, key[0])
            call = _across_devices(trace, sized.executable.plan(sized.sizes).program.bind(sized.sizes))
            captured = trace.captured_from(scope.state)
            inputs, package = [*tensors, *captured], _packager(trace, sized.sizes)
            needs_grad = any(x.requires_grad for x in inputs) and not isinstance(self._fn, Pullback)
            tracked = trace.used_grad_mode and needs_grad
            tests = recognizer(inputs), overlap_test(trace.graph, inputs)
            bound = Bound(trace, captured, describe(captured), call, package, key[0], tracked, *tests)
            return remember(scope.calls, key, bound, MAX_CALLS)

    def _find_trace(
        self, args: Any, kwargs: Any, tensors: Sequence[torch.Tensor], state: Snapshot, setting: Hashable
    ) -> tuple[Trace, Sized]:
        key = len(tensors), setting, state.key
        for trace, (traced_key, executable) in self._traces.items():
            if traced_key == key and (sizes := trace.sizes_for([*tensors, *trace.captured_from(state)])) is not None:
                return trace, Sized(executable, sizes, [*tensors, *trace.captured_from(state)])
        if self._backend in ("auto", "cuda") and (gpus := [x.device for x in (*tensors, *state.tensors) if x.is_cuda]):
            cuda.prepare(gpus[0])
        trace = trace_call(self._fn, args, kwargs, state, self._strict, self._dynamic)
        sizes = trace.sizes_for(inputs := [*tensors, *trace.captured_from(state)])
        assert sizes is not None
        # Traces that differ in what the graph does not show, such as grad mode, share their plans.
        text = format_graph(trace.graph, locations=False), trace.device, len(tensors)
        executable = self._executables.get(text) or self._executable(trace.graph, trace.device, len(tensors))
        remember(self._executables, text, executable, MAX_TRACES)
        remember(self._traces, trace, (key, executable), MAX_TRACES)
        return trace, Sized(executable, sizes, inputs)

    def _sized(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sized:
        tensors, scope, setting = self._take_apart(args, kwargs)
        with self._lock:
            return self._find_trace(args, kwargs, tensors, scope.state, setting)[1]

    def _serves(self, executable: Executable, sizes: Mapping[str, int]) -> bool:
        return any(own is executable and trace.guards.hold_for(sizes) for trace, (_, own) in self._traces.items())


class _Method:
    """A compiled function in a class, seen from an instance."""

    def __init__(self, function: CompiledFunction, instance: object) -> None:
        self.__wrapped__ = functools.partial(function, instance)  # what a snapshot follows
        self._function, self._instance = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._function, name)
        return functools.partial(found, self._instance) if name in ("plan", "warmup") else found


def _can_recompute(bound: Bound) -> bool:
    """Not from inputs that it has overwritten, nor where one captured tensor may be derived from another."""
    return torch.is_grad_enabled() and not bound.trace.graph.updates and all(x.is_leaf for x in bound.captured)


def _across_devices(trace: Trace, call: Call) -> Call:
    """A graph runs on one device, but PyTorch allows CPU scalars beside CUDA tensors, and `.cpu()`."""
    if {*trace.input_devices, *trace.output_devices} <= {trace.device}:
        return call

    def moving(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        results = call([t if t.device == trace.device else t.contiguous().to(trace.device) for t in inputs])
        outputs = [result.to(device) for result, device in zip(results, trace.output_devices, strict=False)]
        return [*outputs, *results[len(outputs) :]]

    return moving


def _packager(trace: Trace, sizes: Mapping[str, int]) -> Callable[[Sequence[torch.Tensor]], Any]:
    """Gives results the function's own structure, with a shortcut for the two usual ones."""
    outline, count = trace.outline, len(trace.output_devices)
    if outline == TENSOR:
        return lambda results: results[0]
    if isinstance(outline, Branch) and outline.make is tuple and set(outline.children) == {TENSOR}:
        return lambda results: tuple(results[:count])
    numbers = [evaluate(size, sizes) for size in trace.output_sizes]
    return lambda results: unflatten(outline, iter(results), iter(numbers))

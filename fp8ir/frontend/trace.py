"""From a PyTorch function and example inputs to a graph, and to the calls for which that graph holds."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch._subclasses.fake_tensor import FakeTensor

from fp8ir.frontend.build import Builder, refuse_opaque
from fp8ir.frontend.errors import Untraceable, user_location
from fp8ir.frontend.recognize import recognize
from fp8ir.frontend.record import Recorder
from fp8ir.frontend.sizes import Axis, Guards, TokenSizes, token_axes
from fp8ir.frontend.state import Snapshot
from fp8ir.frontend.structure import Branch, Flat, flatten, unflatten
from fp8ir.frontend.tensors import alignment, has_layout, has_shape, sizes_of
from fp8ir.ir import Fp8irError, Graph, Opaque, Size
from fp8ir.ir.types import ALIGNED

Dynamic: TypeAlias = bool | Mapping[int | str, int | Collection[int]] | None
"""Which axes are symbolic: None or True for the leading ones, False for none, or the axes of each named argument."""
_SEEDING = frozenset({"manual_seed", "manual_seed_all", "set_rng_state", "set_state", "fork_rng"})
_FAKES_OWN = frozenset({*FakeTensor.__annotations__, *dir(FakeTensor)})


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph whose parameters are the arguments' tensors, and then those that the function `captured` by itself."""

    graph: Graph
    device: torch.device
    guards: Guards
    captured: tuple[int | torch.Tensor, ...]
    """Each one's place in a snapshot's tensors, or the tensor itself if a snapshot does not reach it."""
    input_devices: tuple[torch.device, ...]
    outline: Branch | str
    output_devices: tuple[torch.device, ...]
    output_sizes: tuple[Size, ...]
    returned_inputs: Mapping[int, int]
    """For each output that is an input itself, that input's position."""
    used_grad_mode: bool
    requires_grad: tuple[bool, ...]
    """Of each input, if the function may have asked."""

    @cached_property
    def draws_random_numbers(self) -> bool:
        """Any op with an effect may, except attention without dropout."""
        node = self.graph.last_effect
        while isinstance(node, Opaque):
            if not node.target.startswith("aten.scaled_dot_product_attention.") or any(node.args[4:5]):
                return True
            node = node.after
        return False

    def captured_from(self, state: Snapshot) -> list[torch.Tensor]:
        return [state.tensors[source] if isinstance(source, int) else source for source in self.captured]

    def sizes_for(self, inputs: Sequence[torch.Tensor]) -> dict[str, int] | None:
        """The symbols' values, if the graph is right for these inputs."""
        params = self.graph.params
        if any(tensor.dim() != param.type.rank for tensor, param in zip(inputs, params, strict=True)):
            return None
        if any(tensor.requires_grad != did for tensor, did in zip(inputs, self.requires_grad, strict=False)):
            return None
        sizes = sizes_of(params, inputs)
        if 0 in sizes.values() or not self.guards.hold_for(sizes):
            return None
        for tensor, param, device in zip(inputs, params, self.input_devices, strict=True):
            if tensor.device != device or tensor.is_neg() or not has_shape(tensor, param.type, sizes):
                return None
            slower = alignment(tensor) == ALIGNED > param.type.layout.align
            if device == self.device and (slower or not has_layout(tensor, param.type, sizes)):
                return None
        return sizes


def trace(fn: Callable[..., Any], /, *args: Any, strict: bool = False, dynamic: Dynamic = None, **kwargs: Any) -> Graph:
    """The graph of `fn(*args, **kwargs)`. Tensors may be on the CPU, a GPU or the meta device; none is read."""
    check_traceable(fn, dynamic)
    return trace_call(fn, args, kwargs, Snapshot([fn, *flatten((args, kwargs)).objects]), strict, dynamic).graph


def check_traceable(fn: object, dynamic: object) -> None:
    if not callable(fn):
        raise Fp8irError(f"a {type(fn).__name__} cannot be traced. Pass a function or an nn.Module.", user_location())
    if not isinstance(dynamic, bool | Mapping | None):
        message = f"dynamic is {dynamic!r}. Pass None, False, or each argument's axes, as in {{'x': [0]}}."
        raise Fp8irError(message, user_location())


def trace_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Snapshot,
    strict: bool,
    dynamic: Dynamic,
) -> Trace:
    """Trace with as many symbolic axes as the function allows, and at worst with none."""
    arguments = flatten((tuple(args), dict(kwargs)))
    owners = _owners(fn, args, kwargs)
    axes = _symbolic_axes(arguments.tensors, owners, dynamic)
    while True:
        sizes = TokenSizes(arguments.tensors, axes)
        recorder = Recorder(sizes)
        try:
            traced = _attempt(fn, arguments, [name for _, name in owners], state, recorder)
            if not axes or traced.sizes_for(arguments.tensors + traced.captured_from(state)) is not None:
                break
            suspects = []
        except Exception:
            if not axes:
                raise
            suspects = recorder.last_operands
        # A size of 1 that was taken for a token count is the likeliest cause, and a later operand's more so.
        blamed = (sizes.stand_ins_of(operand.shape) for operand in reversed(suspects))
        axes -= sizes.fixed_stand_ins() or next(filter(None, blamed), sizes.stand_ins) or axes
    if traced.draws_random_numbers and (recorder.draws_in_checkpoint or state.used_names & _SEEDING):
        message = "the function sets the state of its random numbers, as a checkpoint does. Do that outside it."
        raise Untraceable(message, user_location())
    if strict:
        refuse_opaque(traced.graph)
    return traced


def _attempt(fn: Callable[..., Any], arguments: Flat, names: list[str], state: Snapshot, recorder: Recorder) -> Trace:
    fakes = [recorder.add_input(tensor, position) for position, tensor in enumerate(arguments.tensors)]
    args, kwargs = unflatten(arguments.outline, iter(fakes), iter(arguments.objects))
    with _without_side_effects(state):
        outputs = flatten(recorder.run(lambda: fn(*args, **kwargs)))
    after = flatten((args, kwargs))
    if after.outline != arguments.outline or list(map(id, after.tensors)) != list(map(id, fakes)):
        raise Untraceable("the function changes a container that it is given. Return a new one.", user_location())
    for other in outputs.objects:
        if not isinstance(other, torch.SymInt):
            message = f"the function returns a {type(other).__name__}. Return tensors, numbers or containers of them."
            raise Untraceable(message, user_location())
    for tensor in (*fakes, *outputs.tensors):
        if isinstance(tensor, FakeTensor) and (added := state.used_names & (vars(tensor).keys() - _FAKES_OWN)):
            raise Untraceable(
                f"the function sets .{min(added)} on a tensor. Return that value instead.", user_location()
            )
    values = [recorder.value_of(tensor) for tensor in outputs.tensors]

    places = {id(tensor): place for place, tensor in enumerate(state.tensors)}
    captured = tuple(places.get(id(entry.tensor), entry.tensor) for entry in recorder.inputs[len(fakes) :])
    names = names + [state.names[source] if isinstance(source, int) else "constant" for source in captured]
    builder = Builder(recorder.sizes, recorder.inputs, _identifiers(names))
    for step in recorder.steps:
        builder.add(step)
    [name] = _identifiers([getattr(fn, "__name__", type(fn).__name__)])
    positions = {entry.value: position for position, entry in enumerate(recorder.inputs) if not entry.is_literal}
    return Trace(
        recognize(builder.finish(name, values)),
        builder.device,
        recorder.sizes.settled_guards(),
        captured,
        tuple(entry.value.device for entry in recorder.inputs),
        outputs.outline,
        tuple(value.device for value in values),
        tuple(map(recorder.sizes.settled, outputs.objects)),
        {index: positions[value] for index, value in enumerate(values) if value in positions},
        recorder.used_grad_mode,
        tuple(entry.tensor.requires_grad for entry in recorder.inputs if recorder.saw_requires_grad),
    )


@contextmanager
def _without_side_effects(state: Snapshot) -> Iterator[None]:
    """Undo what the function does to Python state, which a graph cannot repeat and which may hold fake tensors."""
    tallies = Snapshot(state.tallies)
    misses = [cache.cache_info().misses for cache in state.caches]
    try:
        yield
    finally:
        for cache, before in zip(state.caches, misses, strict=True):
            if cache.cache_info().misses != before:
                cache.cache_clear()
        changed = not state.is_current() or any(isinstance(t, FakeTensor) for t in Snapshot(state.tallies).tensors)
        if changed:
            state.restore()
            tallies.restore()
    if changed:
        message = "the function changes an attribute, a global or a closure. Update a tensor in place, or return it."
        raise Untraceable(message, user_location())


def _owners(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[int, str]]:
    """For each tensor, the position and the name of the argument that holds it."""
    try:
        declared = list(inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values())
    except ValueError:  # a builtin
        declared = []
    names = [parameter.name for parameter in declared if parameter.kind <= parameter.VAR_POSITIONAL] or ["x"]
    named = [(names[min(position, len(names) - 1)], value) for position, value in enumerate(args)]
    named += kwargs.items()
    return [(position, name) for position, (name, value) in enumerate(named) for _ in flatten(value).tensors]


def _symbolic_axes(tensors: Sequence[torch.Tensor], owners: Sequence[tuple[int, str]], dynamic: Dynamic) -> set[Axis]:
    axes = token_axes(tensors) if dynamic in (None, True) else set()
    for argument, chosen in dynamic.items() if isinstance(dynamic, Mapping) else ():
        positions = [position for position, owner in enumerate(owners) if argument in owner]
        if not positions:
            known = ", ".join(dict.fromkeys(name for _, name in owners))
            raise Fp8irError(
                f"dynamic names {argument!r}, which holds no tensor. Choose from {known}.", user_location()
            )
        for position in positions:
            rank = tensors[position].dim()
            for axis in chosen if isinstance(chosen, Collection) else [chosen]:
                if axis not in range(-rank, rank):
                    message = f"dynamic names axis {axis!r} of {argument!r}, which has {rank}. Choose one of those."
                    raise Fp8irError(message, user_location())
                axes.add((position, axis % rank))
    return {(position, axis) for position, axis in axes if tensors[position].numel()}


def _identifiers(names: Iterable[str]) -> list[str]:
    """Distinct names that the text form can spell."""
    taken: dict[str, int] = {}
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        candidate = stem = stem if stem[:1].isalpha() else f"x{stem}"
        while candidate in taken:
            taken[stem] += 1
            candidate = f"{stem}_{taken[stem]}"
        taken[candidate] = 0
    return list(taken)

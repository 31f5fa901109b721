"""Gradients of a compiled function. The forward pass keeps only its inputs, and the backward pass recomputes from them.

So the forward pass is the same plan, with the same bits, whether or not anything needs gradients.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fp8ir.backends import Call
from fp8ir.frontend.derivatives import autograd_on
from fp8ir.frontend.state import Snapshot
from fp8ir.frontend.structure import Branch, flatten, unflatten
from fp8ir.frontend.trace import Trace
from fp8ir.ir import Expr

_DEVICE_TYPES = ("cpu", "cuda")


def autocast_dtypes() -> tuple[Any, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work, which needs to see every op."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


class Pullback:
    """From a call's tensors and then its results' gradients, to the gradients of the inputs that are `wanted`.

    `given` says which results have a gradient. A pullback is compiled like any other function.
    """

    __name__ = "backward"

    def __init__(self, forward: "Forward", wanted: Sequence[bool], given: Sequence[bool]) -> None:
        self.__wrapped__ = forward.fn  # what a snapshot follows
        self._trace, self._outline, self._autocast = forward.trace, forward.outline, forward.autocast
        self._count, self._wanted, self._given = forward.count_of_arguments, wanted, given

    @property
    def symbolic_axes(self) -> dict[int | str, list[int]]:
        graph = self._trace.graph
        nodes = [
            *graph.params[: self._count],
            *(x for x, given in zip(graph.results, self._given, strict=True) if given),
        ]
        axes = ([axis for axis, size in enumerate(node.shape) if isinstance(size, Expr)] for node in nodes)
        return {position: own for position, own in enumerate(axes) if own}

    def __call__(self, *x: Tensor, objects: Sequence[Any], again: bool = False) -> tuple[Tensor | None, ...]:
        """With `again`, the gradients can be differentiated in their turn."""
        captured = self._trace.captured_from(Snapshot([self.__wrapped__, *objects]))
        with autograd_on(), _without_hooks(captured):
            pairs = zip(x[: self._count], self._wanted, strict=False)
            tensors = [t.view_as(t) if again else t.detach().requires_grad_(wanted) for t, wanted in pairs]
            with _autocasting(self._autocast):
                args, kwargs = unflatten(self._outline, iter(tensors), iter(objects))
                results = flatten(self.__wrapped__(*args, **kwargs)).tensors
            given = zip(
                (y for y, given in zip(results, self._given, strict=True) if given), x[self._count :], strict=True
            )
            ends = [(result, gradient) for result, gradient in given if result.requires_grad]
            inputs = [t for t, wanted in zip([*tensors, *captured], self._wanted, strict=True) if wanted]
            if not ends:
                return (None,) * len(inputs)
            outputs, gradients = zip(*ends, strict=True)
            with _autocasting([False] * len(_DEVICE_TYPES)):
                return torch.autograd.grad(outputs, inputs, gradients, create_graph=again, allow_unused=True)


class Forward(NamedTuple):
    """What a backward pass needs to know of a call."""

    fn: Callable[..., Any]
    trace: Trace
    state: Snapshot
    outline: Branch | str
    objects: Sequence[Any]
    autocast: tuple[Any, ...]
    compiled: Callable[["Forward", tuple[bool, ...], tuple[bool, ...]], Callable[..., Any]]
    """Gives the compiled pullback for the inputs that are wanted and the gradients that are given."""

    @property
    def count_of_arguments(self) -> int:
        return len(self.trace.graph.params) - len(self.trace.captured)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Call, forward: Forward, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Captured tensors are saved too, so that autograd notices a change to one."""
        count = forward.count_of_arguments
        arguments = [x.clone() if x.is_inference() else x for x in inputs[:count]]
        ctx.save_for_backward(*arguments, *(x for x in inputs[count:] if not x.is_inference()))
        ctx.set_materialize_grads(False)
        ctx.forward = forward
        ctx.seeds = _seeds(forward.trace.device) if forward.trace.draws_random_numbers else {}
        return _writable(launch(inputs), inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, wanted = ctx.forward, ctx.needs_input_grad[2:]
        given = tuple(gradient is not None for gradient in gradients)
        tensors = *ctx.saved_tensors[: forward.count_of_arguments], *(x for x in gradients if x is not None)
        with forward.state.reinstated(), _seeded(ctx.seeds):
            if torch.is_grad_enabled():
                found = Pullback(forward, wanted, given)(*tensors, objects=forward.objects, again=True)
            else:
                found = forward.compiled(forward, wanted, given)(*tensors, objects=forward.objects)
        remaining = iter(found)
        return None, None, *(next(remaining) if is_wanted else None for is_wanted in wanted)


def _writable(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Autograd forbids changing a view that a `Function` returns. One that shares memory with nothing is no view."""
    if not any(x._is_view() for x in results):
        return tuple(results)
    owners = Counter(x.untyped_storage()._cdata for x in (*results, *inputs))
    return tuple(x.detach() if owners[x.untyped_storage()._cdata] == 1 else x for x in results)


def _seeds(device: torch.device) -> dict[torch.Generator, Tensor]:
    generators = [
        torch.default_generator,
        *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else []),
    ]
    return {generator: generator.get_state() for generator in generators}


@contextmanager
def _seeded(seeds: dict[torch.Generator, Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for generator, state in seeds.items():
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        yield


@contextmanager
def _autocasting(dtypes: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, now, dtype in zip(_DEVICE_TYPES, autocast_dtypes(), dtypes, strict=True):
            if now != dtype:
                stack.enter_context(torch.autocast(kind, dtype or None, bool(dtype), cache_enabled=False))
        yield


@contextmanager
def _without_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A weight's hooks run once, on the gradient that the backward pass returns."""
    with ExitStack() as stack:
        for hooks in filter(None, [tensor._backward_hooks for tensor in tensors]):
            stack.callback(hooks.update, hooks.copy())
            hooks.clear()
        yield

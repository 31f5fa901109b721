"""What compiled functions and compiled graphs share: their plans, and the keys of their caches."""

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C._dynamo.guards import TensorGuards

from fp8ir.executable import Executable, Plan
from fp8ir.frontend.errors import user_location
from fp8ir.ir import Fp8irError, Graph
from fp8ir.ir.size import symbols
from fp8ir.ir.target import MANY, RANGE_ENDS

MAX_CALLS = 1024
"""How many distinct calls stay ready to launch. Binding one again costs no trace and no kernel."""

KeyT = TypeVar("KeyT")
ValueT = TypeVar("ValueT")


def remember(cache: dict[KeyT, ValueT], key: KeyT, value: ValueT, limit: int) -> ValueT:
    cache[key] = value
    while len(cache) > limit:
        del cache[next(iter(cache))]
    return value


def describe(tensors: Iterable[torch.Tensor]) -> Hashable:
    """All that decides whether the same launches serve other tensors."""
    try:
        return tuple(
            [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, t.requires_grad, t.is_neg()) for t in tensors]
        )
    except RuntimeError:
        raise Fp8irError("an input is sparse, nested or has no memory. Pass dense tensors.", user_location()) from None


def recognizer(tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """A quick test, in C++, that as many other tensors have the description of these. It may miss, but never errs."""
    if not tensors or any(tensor.data_ptr() & 15 for tensor in tensors):
        return lambda _: False
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    alike = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]
    address = torch.Tensor.data_ptr
    return lambda others: alike(*others) and not math.gcd(16, *map(address, others)) & 15


class Sized(NamedTuple):
    """An executable, and one call's values of its symbols and its parameters."""

    executable: Executable
    sizes: Mapping[str, int]
    inputs: Sequence[torch.Tensor]


class Compiled:
    """Called like what was compiled."""

    def __init__(self, backend: str, frozen: bool) -> None:
        self._backend, self._frozen = backend, frozen
        self._executables: dict[Hashable, Executable] = {}
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def traces(self) -> list[Graph]:
        """The graphs that serve its calls, before any pass."""
        raise NotImplementedError

    @property
    def plans(self) -> list[Plan]:
        return [plan for executable in self._executables.values() for plan in executable.plans]

    def sized(self, /, *args: Any, **kwargs: Any) -> Sized:
        """What a call with these inputs would work on, for `explain` and `check`."""
        return self._sized(args, kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan that a call with these inputs runs. Nothing is run."""
        executable, sizes, _ = self._sized(args, kwargs)
        return executable.plan(sizes)

    def warmup(self, *args: Any, **kwargs: Any) -> None:
        """Build the plans for every token count, for inputs that are otherwise like these. Nothing is run."""
        executable, sizes, _ = self._sized(args, kwargs)
        executable.plan(sizes)
        shapes = ([name for size in param.shape for name in symbols(size)] for param in executable.graph.params)
        if tokens := next(filter(None, shapes), None):
            for count in (*RANGE_ENDS, MANY):
                other = {**sizes, **dict.fromkeys(tokens, 1), tokens[-1]: count}
                if self._serves(executable, other):
                    executable.plan(other)

    def _executable(self, graph: Graph, device: torch.device, arguments: int) -> Executable:
        return Executable(graph, self._backend, device, arguments if self._frozen else None)

    def _sized(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sized:
        raise NotImplementedError

    def _serves(self, executable: Executable, sizes: Mapping[str, int]) -> bool:
        return True

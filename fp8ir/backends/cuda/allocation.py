"""Where each value of a call is, at exact sizes, and when its memory is allocated and freed.

A call runs in stages: a step of PyTorch's, or a run of kernels. Memory is allocated before a stage and freed after one,
never between a kernel's arguments being packed and its launch, as another thread on the stream might be given it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from fp8ir.ir import DType, Fusion, Graph, Node, Opaque, Result, TensorType, storage
from fp8ir.ir.size import evaluate, round_up

SLOT_ALIGN = 256
LEAST_SAVING = 8192
"""Bytes off a call's peak that are worth the host time of one more stage and one more allocation."""
MOST_CUTS_TRIED = 8

Step: TypeAlias = Fusion | Opaque
Value: TypeAlias = tuple[Node, int]  # a parameter or a step, and the number of one of its results


class Address(NamedTuple):
    """In which of the call's tensors a value is, and how many bytes into it. The first tensors are the arguments."""

    tensor: int
    offset: int = 0


class Stage(NamedTuple):
    steps: list[Step]
    made: dict[int, TensorType]
    freed: list[int]


@dataclass(eq=False)
class _Buffer:
    """Memory that is in use from one step to another."""

    first: int
    last: int
    size: int = 0
    type: TensorType | None = None  # None for a slot of a workspace


class Allocation:
    def __init__(
        self, graph: Graph, steps: Sequence[Step], in_pytorch: Collection[Step], sizes: Mapping[str, int]
    ) -> None:
        self._sizes = sizes
        self._starts = {0, len(steps), *(at + n for at, step in enumerate(steps) if step in in_pytorch for n in (0, 1))}
        homes = self._homes(graph, steps)
        self._buffers = [*dict.fromkeys(home for home in homes.values() if isinstance(home, _Buffer))]
        cut = self._best_cut()
        tensors, stage_of = self._tensors(cut), self._stage_of(cut)
        self.stages = [Stage([], {}, []) for _ in range(stage_of[-1])]
        for step, stage in zip(steps, stage_of, strict=False):
            self.stages[stage].steps.append(step)
        places: dict[_Buffer, Address] = {}
        for number, (whole, parts) in enumerate(tensors.items(), len(graph.params)):
            offsets = accumulate((part.size for part in parts), initial=0)
            places |= {part: Address(number, offset) for part, offset in zip(parts, offsets, strict=False)}
            self.stages[stage_of[whole.first]].made[number] = whole.type or TensorType.dense(DType.u8, (whole.size,))
            if whole.last < len(steps):
                self.stages[stage_of[whole.last]].freed.append(number)
        self._places = {value: places[home] if isinstance(home, _Buffer) else home for value, home in homes.items()}

    def place(self, node: Node) -> Address:
        tensor, offset = self._places[_value(node)]
        return Address(tensor, offset + evaluate(storage(node)[1], self._sizes) * node.dtype.itemsize)

    def results(self, step: Step) -> list[Address]:
        return [self._places[step, number] for number in range(len(step.types))]

    def _homes(self, graph: Graph, steps: Sequence[Step]) -> dict[Value, Address | _Buffer]:
        homes: dict[Value, Address | _Buffer] = {(param, 0): Address(n) for n, param in enumerate(graph.params)}
        slots: dict[int, _Buffer] = {}
        for at, step in enumerate(steps):
            overwritten = {r: step.inputs[i] for r, i in step.overwrites} if isinstance(step, Fusion) else {}
            for number, tensor in enumerate(step.types):
                if number in overwritten:
                    homes[step, number] = homes[overwritten[number], 0]
                    continue
                slot = step.buffers[number] if isinstance(step, Fusion) and step.buffers else None
                buffer = _Buffer(at, at, type=tensor) if slot is None else slots.setdefault(slot, _Buffer(at, at))
                size = evaluate(tensor.span, self._sizes) * tensor.dtype.itemsize if tensor.numel != 0 else 0
                buffer.size, buffer.last = max(buffer.size, round_up(size, SLOT_ALIGN)), at
                homes[step, number] = buffer
        for at, read in enumerate([*(step.inputs for step in steps), graph.results]):
            for node in read:
                if isinstance(home := homes[_value(node)], _Buffer):
                    home.last = max(home.last, at)
        return homes

    def _best_cut(self) -> int:
        """The step before which the slots that are done with are freed, to make room for later results. 0 for none."""
        slots = nlargest(MOST_CUTS_TRIED, (b for b in self._buffers if not b.type), lambda slot: slot.size)
        cuts = [0, *(slot.last + 1 for slot in slots)]
        return min(cuts, key=lambda cut: self._peak(cut) + LEAST_SAVING * (cut > 0))

    def _tensors(self, cut: int) -> dict[_Buffer, list[_Buffer]]:
        """What is allocated, and its parts: one workspace for the slots that end before the cut, one for the rest."""
        tensors = {buffer: [buffer] for buffer in self._buffers if buffer.type}
        for early in (True, False):
            if slots := [b for b in self._buffers if not b.type and (b.last < cut) == early]:
                first, last = min(slot.first for slot in slots), max(slot.last for slot in slots)
                tensors[_Buffer(first, last, sum(slot.size for slot in slots))] = slots
        return tensors

    def _stage_of(self, cut: int) -> list[int]:
        """For each step, and then for the call's end."""
        return [*accumulate((at in self._starts or at == cut for at in range(1, max(self._starts) + 1)), initial=0)]

    def _peak(self, cut: int) -> int:
        stage_of = self._stage_of(cut)
        changes = [0] * (stage_of[-1] + 2)
        for tensor in self._tensors(cut):
            changes[stage_of[tensor.first]] += tensor.size
            changes[stage_of[tensor.last] + 1] -= tensor.size
        return max(accumulate(changes))


def _value(node: Node) -> Value:
    owner = storage(node)[0]
    return (owner.source, owner.index) if isinstance(owner, Result) else (owner, 0)

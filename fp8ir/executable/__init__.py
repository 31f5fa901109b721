"""One graph on one backend: a plan for each range of sizes, each built at its first use."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from fp8ir import backends
from fp8ir.backends import cuda
from fp8ir.executable.weights import split, weight_positions
from fp8ir.ir import Expr, Graph, SizeRanges, Target, specialize
from fp8ir.ir.printer import format_graph
from fp8ir.ir.size import evaluate
from fp8ir.passes import run_passes
from fp8ir.passes.scatters import update_in_place

if TYPE_CHECKING:
    import torch

    from fp8ir.executable.kept import Kept

_AFTER_SPLIT = ("fuse", "plan-buffers")


class Plan(NamedTuple):
    graph: Graph  # after the passes
    program: backends.Program
    ranges: SizeRanges


class Executable:
    """With `frozen_from`, weights never change: the parameters from that position on, and those used as weights."""

    def __init__(self, graph: Graph, backend: str, device: "torch.device", frozen_from: int | None = None) -> None:
        if backend == "auto":
            backend = "cuda" if cuda.runs_on(device) else "torch"
        self.graph, self.backend, self.device = graph, backend, device
        self.plans: list[Plan] = []
        self._module = backends.load(backend)
        self._target = self._module.target(device)
        self._extents = {size for node in graph.nodes for t in node.types for size in t.shape if isinstance(size, Expr)}
        self._frozen_from = frozen_from
        self._kept: dict[str, Kept] = {}
        self._lock = threading.Lock()

    def on(self, backend: str) -> "Executable":
        return Executable(self.graph, backend, self.device, self._frozen_from)

    def plan(self, sizes: Mapping[str, int]) -> Plan:
        """The plan for these values of the graph's symbols."""
        if any(evaluate(extent, sizes) == 0 for extent in self._extents):
            return self._build(specialize(self.graph, sizes), {})  # to the passes, a symbolic size is never zero
        with self._lock:
            plan = next((plan for plan in self.plans if plan.ranges.hold_for(sizes)), None)
            if plan is None:
                plan = self._build(self.graph, sizes)
                self.plans.append(plan)
            return plan

    def _build(self, graph: Graph, sizes: Mapping[str, int]) -> Plan:
        target = replace(self._target, sizes=SizeRanges(sizes))
        if self._frozen_from is None:
            return self._finish(graph, target, target.passes)
        return self._build_frozen(graph, target, self._frozen_from)

    def _build_frozen(self, graph: Graph, target: Target, arguments: int) -> Plan:
        from fp8ir.executable.kept import FrozenProgram, Kept  # they need torch

        late = [name for name in target.passes if name in _AFTER_SPLIT]
        graph = run_passes(graph, target, [name for name in target.passes if name not in (*late, "layouts")])
        weights = weight_positions(graph, arguments)  # before `layouts`, which may swap a matmul's operands
        graph = run_passes(graph, target, [name for name in target.passes if name == "layouts"])
        parts = split(graph, weights, target)
        if parts is None:
            return self._finish(graph, target, late)
        text = format_graph(parts.once, locations=False)
        kept = self._kept.setdefault(text, Kept(parts.once.symbols, self.device))
        once, plan = (self._finish(part, target, late) for part in (parts.once, parts.each_call))
        return plan._replace(program=FrozenProgram(once.program, plan.program, kept, parts.positions))

    def _finish(self, graph: Graph, target: Target, passes: Sequence[str]) -> Plan:
        graph = update_in_place(run_passes(graph, target, passes))
        return Plan(graph, self._module.build(graph, target, self.device), target.sizes)

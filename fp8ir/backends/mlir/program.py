"""Running a graph in stages: modules, with the ops that only PyTorch has between them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch

import fp8ir.backends.torch as torch_backend
from fp8ir.backends import Call, Program
from fp8ir.backends.mlir.engine import Engine
from fp8ir.backends.mlir.linalg import write_module
from fp8ir.backends.primitives import as_primitives, describe, is_step
from fp8ir.backends.torch.opaque import on_its_own
from fp8ir.backends.torch.runtime import laid_out
from fp8ir.ir import Graph, Node, Opaque, Param, Result, specialize, storage, walk
from fp8ir.ir.size import evaluate

_MOST_STEPS = 48
"""In one module: LLVM's time grows faster than a function's length."""


class _Stage(NamedTuple):
    """Only nodes that own memory pass between stages. Each stage makes the views and constants that it reads."""

    program: Program
    inputs: Sequence[Node]
    outputs: Sequence[Node]


class MlirProgram:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = as_primitives(graph), device
        self._known: set[Node] = set(graph.params)
        self._stages: list[_Stage] = []
        steps = list(filter(is_step, self._graph.nodes))
        self.kernels = list(map(describe, steps))
        stage = {step: step if isinstance(step, Opaque) else index // _MOST_STEPS for index, step in enumerate(steps)}
        runs = [list(run) for _, run in groupby(steps, stage.__getitem__)]
        read = {storage(result)[0] for result in self._graph.results}
        for run in runs:
            read |= {storage(x)[0] for step in run for x in step.operands} - set(run)
        for run in runs:
            if isinstance(run[0], Opaque):
                self._add_opaque(run[0])
            else:
                outputs = [step for step in run if step in read]
                part, inputs = _cut(outputs, self._known)
                self._add(_ModuleProgram(part, device), inputs, outputs)
        views, owners = _cut(self._graph.results, self._known)
        self._results = _Stage(self._in_torch(views), owners, self._graph.results)

    def _add(self, program: Program, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._stages.append(_Stage(program, inputs, outputs))
        self._known.update(outputs)

    def _add_opaque(self, node: Opaque) -> None:
        operands, inputs = _cut(node.inputs, self._known)
        self._stages.append(_Stage(self._in_torch(operands), inputs, node.inputs))
        alone, outputs = on_its_own(node), [user for user in self._graph.users[node] if isinstance(user, Result)]
        used = replace(alone, results=tuple(alone.results[x.index] for x in outputs))
        self._add(self._in_torch(used), node.inputs, outputs)

    def _in_torch(self, graph: Graph) -> Program:
        return torch_backend.build(graph, torch_backend.target(self._device), self._device)

    def bind(self, sizes: Mapping[str, int]) -> Call:
        _check_sizes(self._graph, sizes)
        stages = [(stage, stage.program.bind(sizes)) for stage in (*self._stages, self._results)]

        def call(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            values: dict[Node, torch.Tensor] = dict(zip(self._graph.params, tensors, strict=True))
            for stage, run in stages:
                values.update(zip(stage.outputs, run([values[x] for x in stage.inputs]), strict=True))
            return [values[result] for result in self._graph.results]

        return call


def _check_sizes(graph: Graph, sizes: Mapping[str, int]) -> None:
    """Machine code checks neither its bounds nor its allocations. Making the nodes at these sizes does the first."""
    tensors = [(evaluate(t.numel, {}), node) for node in specialize(graph, sizes).nodes for t in node.types]
    if tensors:
        count, largest = max(tensors, key=lambda tensor: tensor[0])
        try:
            torch.empty(count, dtype=torch.float64, device="cpu")  # never touched
        except (RuntimeError, TypeError):
            largest.fail(f"its {count} elements do not fit in memory as a dense tensor. Use another backend.")


def _cut(results: Sequence[Node], known: Collection[Node]) -> tuple[Graph, list[Node]]:
    """The graph that gives these nodes from known ones, and those known ones."""
    new: dict[Node, Node] = {}
    params: dict[Node, Param] = {}
    for node in walk(results, known.__contains__):
        if node in known:
            new[node] = params[node] = Param(f"x{len(params)}", node.type)
        else:
            new[node] = node.with_operands(new)
    return Graph("stage", tuple(params.values()), tuple(new[result] for result in results)), list(params)


class _ModuleProgram:
    """A graph without opaque ops. The module sees row-major tensors on the CPU, and others are copied."""

    kernels = ()

    def __init__(self, graph: Graph, device: torch.device) -> None:
        text, self._size_arguments = write_module(graph)
        self._engine, self._types, self._device = Engine(text), [result.type for result in graph.results], device

    def bind(self, sizes: Mapping[str, int]) -> Call:
        values = [sizes[name] for name in self._size_arguments]
        dtypes = [getattr(torch, declared.dtype.library_name) for declared in self._types]
        shapes = [tuple(evaluate(size, sizes) for size in declared.shape) for declared in self._types]
        strides = [tuple(evaluate(size, sizes) for size in declared.strides) for declared in self._types]

        def call(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            inputs = [tensor.detach().cpu().resolve_neg().contiguous() for tensor in tensors]
            results = [
                torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in zip(shapes, dtypes, strict=True)
            ]
            self._engine(inputs, values, results)
            return list(map(laid_out, (result.to(self._device) for result in results), shapes, strides))

        return call

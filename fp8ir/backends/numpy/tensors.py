"""The interpreter's border with PyTorch: calls on tensors, and opaque ops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import fp8ir.backends.torch as torch_backend
from fp8ir.backends import Call
from fp8ir.backends.numpy.interpreter import run
from fp8ir.backends.numpy.matmul import Summation, ideal
from fp8ir.backends.numpy.numbers import Array, numpy_dtype
from fp8ir.backends.primitives import as_primitives, describe, is_step
from fp8ir.backends.torch.opaque import on_its_own
from fp8ir.backends.torch.runtime import laid_out
from fp8ir.ir import DType, Graph, Node, Opaque, Param, TensorType, storage
from fp8ir.ir.size import Size, evaluate


class NumpyProgram:
    def __init__(self, graph: Graph, device: torch.device, summation: Summation = ideal) -> None:
        graph = as_primitives(graph)
        self.kernels = [describe(node) for node in graph.nodes if is_step(node)]
        self._device, self._summation = device, summation
        # What is computed is the memory behind the results, so that a view is a view here as on the other backends.
        self._views = [(result.type, *storage(result)) for result in graph.results]
        owners = dict.fromkeys(owner for _, owner, _ in self._views if not isinstance(owner, Param))
        self._graph = replace(graph, results=tuple(owners), updates=())

    def bind(self, sizes: Mapping[str, int]) -> Call:
        return partial(self._call, dict(sizes))

    def _call(self, sizes: Mapping[str, int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        graph = self._graph
        memory: dict[Node, torch.Tensor] = {p: t.detach() for p, t in zip(graph.params, tensors, strict=True)}
        inputs = [to_array(memory[param], param.dtype) for param in graph.params]
        arrays = run(graph, inputs, sizes, self._device, self._summation)
        for owner, array in zip(graph.results, arrays, strict=True):
            memory[owner] = to_tensor(array, owner.type, sizes, self._device)
        return [
            memory[owner].as_strided(
                _evaluated(view.shape, sizes),
                _evaluated(view.strides, sizes),
                int(memory[owner].storage_offset()) + evaluate(offset, sizes),
            )
            for view, owner, offset in self._views
        ]


def run_opaque(
    node: Opaque, arrays: Sequence[Array], sizes: Mapping[str, int], device: torch.device | str
) -> list[Array]:
    """Run the op alone on the torch backend."""
    device = torch.device(device)
    call = torch_backend.build(on_its_own(node), torch_backend.target(device), device).bind(sizes)
    results = call([to_tensor(array, x.type, sizes, device) for array, x in zip(arrays, node.inputs, strict=True)])
    return [to_array(result, declared.dtype) for result, declared in zip(results, node.declared, strict=True)]


def to_array(tensor: torch.Tensor, dtype: DType) -> Array:
    """Through DLPack, because `Tensor.numpy` would leave the caller's tensor unable to grow. It lacks bf16 and FP8."""
    bits = tensor.cpu().resolve_neg().view(getattr(torch, dtype.bits.library_name))
    return np.from_dlpack(bits).view(numpy_dtype(dtype))


def to_tensor(array: Array, declared: TensorType, sizes: Mapping[str, int], device: torch.device) -> torch.Tensor:
    """A copy with the declared strides."""
    bits = torch.tensor(np.array(array.view(numpy_dtype(declared.dtype.bits)), order="C"), device=device)
    tensor = bits.view(getattr(torch, declared.dtype.library_name))
    return laid_out(tensor, array.shape, _evaluated(declared.strides, sizes))


def _evaluated(expressions: Sequence[Size], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in expressions)

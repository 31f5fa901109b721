"""A program at exact sizes: all is worked out here, so that a call only allocates and launches."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch

from fp8ir.backends import Call, Program
from fp8ir.backends.cuda import driver
from fp8ir.backends.cuda.allocation import Allocation, Place, Stage, Step
from fp8ir.backends.cuda.kernel import Kernel, Source
from fp8ir.ir import Fusion, Graph, Node, Param, TensorType, View
from fp8ir.ir.size import Size, evaluate
from fp8ir.ir.target import HOPPER

KEPT_LAUNCHES = 512
"""Sets of addresses, for each run of kernels at each size, whose packed arguments are kept."""

Run: TypeAlias = Callable[[list[Any], int], None]  # takes the call's tensors and its stream
Launch: TypeAlias = Callable[[], tuple[Any, ...]]
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]  # a third of torch.empty's time


class Built(NamedTuple):
    """What a plan runs, at any size."""

    graph: Graph
    device: int
    steps: Sequence[Step]
    generated: Mapping[Fusion, Kernel]
    functions: Mapping[Source, Any]
    in_pytorch: Mapping[Step, Program]


class Binding:
    def __init__(self, built: Built, sizes: Mapping[str, int]) -> None:
        self.built, self.sizes = built, sizes
        self.allocation = Allocation(built.graph, built.steps, built.in_pytorch, sizes)

    def size(self, size: Size) -> int:
        return evaluate(size, self.sizes)

    def geometry(self, tensor: TensorType) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(map(self.size, tensor.shape)), tuple(map(self.size, tensor.strides))

    def call(self) -> Call:
        built, device = self.built, self.built.device
        stages = [
            (self.in_pytorch(*stage.steps) if stage.steps[0] in built.in_pytorch else self.kernels(stage), stage.freed)
            for stage in self.allocation.stages
        ]
        results = [self.getter(result) for result in built.graph.results]
        spare = [None] * (self.allocation.tensor_count - len(built.graph.params))
        current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

        def call(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            if current_device() != device:
                with torch.cuda.device(device):
                    return call(arguments)
            tensors, stream = [*arguments, *spare], current_stream(device)
            for run, freed in stages:
                run(tensors, stream)
                for number in freed:
                    tensors[number] = None
            return [get(tensors) for get in results]

        return call

    def arguments(self, step: Step) -> list[Place]:
        return [*map(self.allocation.place, step.inputs), *self.allocation.results(step)]

    def getter(self, node: Node) -> Callable[[list[Any]], torch.Tensor]:
        """A function that gives the node as a tensor. Buffer planning keeps such nodes out of the workspace."""
        number, start = self.allocation.place(node)
        if not isinstance(node, View) and (isinstance(node, Param) or number >= len(self.built.graph.params)):
            return itemgetter(number)
        (shape, strides), offset = self.geometry(node.type), start // node.dtype.itemsize
        return lambda tensors: tensors[number].as_strided(shape, strides, tensors[number].storage_offset() + offset)

    def in_pytorch(self, step: Step) -> Run:
        call, getters = self.built.in_pytorch[step].bind(self.sizes), [self.getter(x) for x in step.inputs]
        numbers = [place.tensor for place in self.allocation.results(step)]

        def run(tensors: list[Any], stream: int) -> None:
            for number, result in zip(numbers, call([get(tensors) for get in getters]), strict=True):
                tensors[number] = result

        return run

    def kernels(self, stage: Stage) -> Run:
        """Consecutive kernels look their packed arguments up together."""
        made = [(n, *self.geometry(t), getattr(torch, t.dtype.library_name)) for n, t in stage.made.items()]
        kernels = [step for step in stage.steps if isinstance(step, Fusion) and step in self.built.generated]
        numbers = sorted({place.tensor for step in kernels for place in self.arguments(step)})
        packers, device = [self.packer(step) for step in kernels], self.built.device

        @lru_cache(maxsize=KEPT_LAUNCHES)
        def launches(stream: int, *addresses: int) -> list[Launch]:
            driver.ensure_context(device)
            starts = dict(zip(numbers, addresses, strict=True))
            return [pack(stream, starts) for pack in packers]

        def run(tensors: list[Any], stream: int) -> None:
            for number, shape, strides, dtype in made:
                tensors[number] = _allocate(shape, strides, dtype)
            for launch in launches(stream, *[tensors[number].data_ptr() for number in numbers]):
                if (status := launch())[0]:
                    driver.checked(launch() if driver.ensure_context(device) else status)

        return run

    def packer(self, step: Fusion) -> Callable[[int, Mapping[int, int]], Launch]:
        """A function from a stream and the tensors' addresses to a kernel's launch."""
        first, places = self.built.generated[step], self.arguments(step)
        kernel = min((first, *first.alternatives), key=lambda each: self.size(each.cycles))
        function, threads = self.built.functions[kernel.source], kernel.source.launch_bounds[0]
        numbers, blocks = [self.size(number) for number in kernel.numbers], self.size(kernel.blocks)
        maps = [tuple(map(self.size, tensor_map)) for tensor_map in kernel.tensor_maps]
        overlaps = kernel.source.arch >= HOPPER

        def pack(stream: int, starts: Mapping[int, int]) -> Launch:
            addresses = [starts[tensor] + offset for tensor, offset in places]
            encoded = b"".join(driver.encode_map(addresses[n] + at, driver.Matrix(*matrix)) for n, at, *matrix in maps)
            config = driver.launch_config(blocks, threads, kernel.shared_bytes, kernel.cluster, overlaps, stream)
            return driver.packed_launch(config, function, encoded, addresses + numbers)

        return pack

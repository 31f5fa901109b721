"""A program at exact sizes: all is worked out here, so that a call only allocates and launches."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import torch

from fp8ir.backends import Call, Program
from fp8ir.backends.cuda import driver
from fp8ir.backends.cuda.allocation import Address, Allocation, Stage, Step
from fp8ir.backends.cuda.kernel import COUNTERS, Kernel, Source
from fp8ir.ir import Fusion, Graph, Node, Param, TensorType, View
from fp8ir.ir.size import Size, evaluate
from fp8ir.ir.target import HOPPER

KEPT_LAUNCHES = 512
"""Sets of addresses, for each run of kernels at each size, whose packed arguments are kept."""

Launch: TypeAlias = Callable[[], tuple[Any, ...]]
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]  # a third of torch.empty's time
_counters: dict[Any, dict[tuple[int, int], int]] = {}
_counters_lock = threading.Lock()
_HEAD = """def call(arguments):
    if current_device() != device:
        with torch.cuda.device(device):
            return call(arguments)
    stream = current_stream(device)
"""


class Built(NamedTuple):
    """What a plan runs, at any size."""

    graph: Graph
    device: int
    steps: Sequence[Step]
    generated: Mapping[Fusion, Kernel]
    functions: Mapping[Source, Any]
    in_pytorch: Mapping[Step, Program]


class Binding:
    """Writes the call as one flat function, in which `t3` is tensor number 3. Loops and closures would cost 3 us."""

    def __init__(self, built: Built, sizes: Mapping[str, int]) -> None:
        self.built, self.sizes = built, sizes
        self.allocation = Allocation(built.graph, built.steps, built.in_pytorch, sizes)
        self.scope: dict[str, Any] = {
            "torch": torch,
            "device": built.device,
            "current_device": torch._C._cuda_getDevice,
            "current_stream": torch._C._cuda_getCurrentRawStream,
            "allocate": _allocate,
            "recover": _recover,
        }

    def call(self) -> Call:
        lines = [f"{_tensors(range(len(self.built.graph.params)))} = arguments"]
        for stage in self.allocation.stages:
            lines += self.in_pytorch(*stage.steps) if stage.steps[0] in self.built.in_pytorch else self.kernels(stage)
            lines += [f"del t{number}" for number in stage.freed]
        lines.append(f"return [{', '.join(map(self.tensor, self.built.graph.results))}]")
        exec(_compiled(_HEAD + "".join(f"    {line}\n" for line in lines)), self.scope)
        call: Call = self.scope["call"]
        return call

    def name(self, value: object) -> str:
        """What depends on the sizes stays out of the text, so that all sizes share its code."""
        self.scope[name := f"value{len(self.scope)}"] = value
        return name

    def size(self, size: Size) -> int:
        return evaluate(size, self.sizes)

    def geometry(self, tensor: TensorType) -> str:
        return ", ".join(self.name(tuple(map(self.size, sizes))) for sizes in (tensor.shape, tensor.strides))

    def arguments(self, step: Step) -> list[Address]:
        return [*map(self.allocation.place, step.inputs), *self.allocation.results(step)]

    def tensor(self, node: Node) -> str:
        """Code for the node as a tensor. Buffer planning keeps such nodes out of the workspace."""
        number, start = self.allocation.place(node)
        if not isinstance(node, View) and (isinstance(node, Param) or number >= len(self.built.graph.params)):
            return f"t{number}"
        offset = f"t{number}.storage_offset() + {self.name(start // node.dtype.itemsize)}"
        return f"t{number}.as_strided({self.geometry(node.type)}, {offset})"

    def in_pytorch(self, step: Step) -> list[str]:
        results = _tensors(place.tensor for place in self.allocation.results(step))
        call = self.name(self.built.in_pytorch[step].bind(self.sizes))
        return [f"{results} = {call}([{', '.join(map(self.tensor, step.inputs))}])"]

    def kernels(self, stage: Stage) -> list[str]:
        """Consecutive kernels look their packed arguments up together."""
        kernels = [step for step in stage.steps if isinstance(step, Fusion) and step in self.built.generated]
        numbers = sorted({place.tensor for step in kernels for place in self.arguments(step)})
        packers, device = [self.packer(step) for step in kernels], self.built.device

        @lru_cache(maxsize=KEPT_LAUNCHES)
        def launches(stream: int, *addresses: int) -> list[Launch]:
            driver.ensure_context(device)
            starts = dict(zip(numbers, addresses, strict=True))
            return [pack(stream, starts) for pack in packers]

        return [
            *(
                f"t{number} = allocate({self.geometry(made)}, {self.name(getattr(torch, made.dtype.library_name))})"
                for number, made in stage.made.items()
            ),
            f"for launch in {self.name(launches)}(stream, {', '.join(f't{number}.data_ptr()' for number in numbers)}):",
            "    if (status := launch())[0]:",
            "        recover(launch, status, device)",
        ]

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
            counter = [_counter(function, stream, addresses[-1])] if kernel.source.takes_counter else []
            return driver.packed_launch(config, function, encoded, addresses + numbers + counter)

        return pack


def _counter(function: Any, stream: int, result: int) -> int:
    """Launches that may run side by side differ in their stream, or, once captured, in their result's address.

    A captured graph may hold a counter for good, so none is given back.
    """
    with _counters_lock:
        given = _counters.setdefault(function, {})
        if len(given) < COUNTERS:
            given.setdefault((stream, result), len(given))
        return given.get((stream, result), -1)


def _tensors(numbers: Iterable[int]) -> str:
    return f"[{', '.join(f't{number}' for number in numbers)}]"


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<fp8ir launcher>", "exec")


def _recover(launch: Launch, status: tuple[Any, ...], device: int) -> None:
    """A launch fails in a thread that has made no CUDA call yet. Asking first would cost every call its time."""
    driver.checked(launch() if driver.ensure_context(device) else status)

"""From a kernel's Python source to PTX and a cubin, with no GPU and no driver."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from cuda import pathfinder
from numba import cuda
from numba.cuda import dispatcher, types

from fp8ir.backends.cuda.device.counters import COUNTER_BYTES, COUNTERS_SYMBOL
from fp8ir.backends.cuda.device.memory import SHARED_SYMBOL
from fp8ir.backends.cuda.device.pipeline import MAPS_SYMBOL
from fp8ir.backends.cuda.device.scalar import architecture
from fp8ir.backends.cuda.kernel import COUNTERS, TENSOR_MAP_BYTES, Binary, Source
from fp8ir.ir import Fp8irError
from fp8ir.ir.target import HOPPER


def prepare() -> None:
    """Do now what Numba would do during its first build."""
    with _without_a_device(HOPPER):
        cuda.compile(lambda: None, types.void(), device=False, cc=HOPPER, abi="numba")


def build(source: Source) -> Binary:
    scope: dict[str, Any] = {"__name__": source.name}
    exec(compile(source.text, f"<{source.name}>", "exec"), scope)
    capability = (*source.arch, "a") if source.arch == HOPPER else source.arch
    signature = types.void(types.UniTuple(types.int64, source.arguments))
    architecture.set(source.arch)
    with _without_a_device(capability):
        ptx, _ = cuda.compile(
            scope["kernel"], signature, device=False, cc=capability, abi="numba", launch_bounds=source.launch_bounds
        )
    ptx = _declare(ptx, source)
    return Binary(ptx, *assemble(ptx, "".join(map(str, capability))))


@contextmanager
def _without_a_device(capability: tuple[Any, ...]) -> Iterator[None]:
    """numba-cuda asks the current device what to compile helpers for, and reads a name that NumPy 2.5 removed."""
    device = SimpleNamespace(compute_capability=capability)
    with (
        mock.patch.object(dispatcher, "get_current_device", lambda: device),
        mock.patch.object(np, "row_stack", getattr(np, "row_stack", np.vstack), create=True),
    ):
        yield


def _declare(ptx: str, source: Source) -> str:
    """Name the kernel, and add what Numba cannot declare: dynamic shared memory, counters, by-value tensor maps."""
    [mangled] = re.findall(r"\.entry (\w+)", ptx)
    ptx = ptx.replace(mangled, source.name)
    if source.tensor_maps:
        maps = f"\n\t.param .align 64 .b8 {MAPS_SYMBOL}[{source.tensor_maps * TENSOR_MAP_BYTES}],"
        ptx = ptx.replace(f".entry {source.name}(", f".entry {source.name}({maps}")
    head = [".address_size 64", f".extern .shared .align 1024 .b8 {SHARED_SYMBOL}[];"]
    head += [f".global .align 8 .b8 {COUNTERS_SYMBOL}[{COUNTERS * COUNTER_BYTES}];"] * source.takes_counter
    return ptx.replace(head[0], "\n".join(head), 1)


def assemble(ptx: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and the report of registers and spills.

    nvJitLink would spare us the process, but it builds relocatable code, in which `setmaxnreg` is ignored.
    """
    ptxas = pathfinder.find_nvidia_binary_utility("ptxas")
    if ptxas is None:
        raise Fp8irError("ptxas, which builds the kernels, is missing. Run: pip install 'cuda-toolkit[nvcc]==13.*'")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        run = subprocess.run([ptxas, f"-arch=sm_{arch}", "-v", "-o", cubin, source], capture_output=True, text=True)
        if run.returncode:
            raise Fp8irError(f"{ptxas} refuses a generated kernel: {run.stderr.strip()}")
        return cubin.read_bytes(), run.stderr

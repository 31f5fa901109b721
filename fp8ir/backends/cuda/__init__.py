"""The `cuda` backend: generated Numba-CUDA kernels. On other GPUs than Hopper, PyTorch runs the matmuls."""

from typing import TYPE_CHECKING

from fp8ir.backends import Program
from fp8ir.backends.cuda.lowering import lower
from fp8ir.ir import DType, Fp8irError, Graph, Target
from fp8ir.ir.target import HOPPER
from fp8ir.ir.types import ALIGNED

if TYPE_CHECKING:
    import torch

__all__ = ["build", "lower", "prepare", "ptx", "runs_on", "source", "target", "target_for"]

PIPELINE = ("canonicalize", "fold-scales", "layouts", "fuse", "plan-buffers")
ARCHITECTURES = ((8, 0), (8, 6), (8, 7), (8, 9), HOPPER, (10, 0), (10, 3), (11, 0), (12, 0), (12, 1))
"""The compute capabilities from Ampere on that every CUDA 13 compiler knows."""
LEAST_DRIVER = 13


def target(device: "torch.device | None") -> Target:
    if device is None:
        return target_for(HOPPER, Target.sm_count)
    import torch

    if obstacle := _obstacle(device):
        raise Fp8irError(f"the cuda backend {obstacle}")
    return target_for(
        torch.cuda.get_device_capability(device), torch.cuda.get_device_properties(device).multi_processor_count
    )


def target_for(arch: tuple[int, int], sm_count: int) -> Target:
    return Target(PIPELINE, frozenset({DType.e4m3, DType.e5m2} if arch == HOPPER else ()), ALIGNED, arch, sm_count)


def runs_on(device: "torch.device") -> bool:
    return device.type == "cuda" and not _obstacle(device)


def _obstacle(device: "torch.device") -> str:
    import torch

    if not torch.cuda.is_available() or torch.version.hip:  # AMD's GPUs pass for CUDA devices, with capabilities too
        return 'needs a GPU from NVIDIA, and PyTorch finds none. Use backend "torch" or "numpy".'
    if device.type != "cuda":
        return f'takes CUDA tensors, not {device} ones. Move them, or use backend "auto".'
    if (arch := torch.cuda.get_device_capability(device)) not in ARCHITECTURES:
        return f'generates no code for compute capability {arch[0]}.{arch[1]}. Use backend "torch".'
    from fp8ir.backends.cuda import driver

    if driver.major_version() < LEAST_DRIVER:
        return (
            f'needs a driver for CUDA {LEAST_DRIVER}, not {driver.major_version()}. Update it, or use backend "torch".'
        )
    return ""


def prepare(device: "torch.device") -> None:
    """Say that a plan for this device will be built soon, so that a cold compiler can start while the caller traces."""
    if runs_on(device):
        from fp8ir.backends.cuda import cache

        cache.start_workers()


def build(graph: Graph, target: Target, device: "torch.device") -> Program:
    from fp8ir.backends.cuda.program import CudaProgram

    return CudaProgram(graph, target, device)


def source(graph: Graph, target: Target) -> str:
    """The Numba source of each kernel."""
    return "\n\n".join(f"# {kernel.summary}\n{kernel.source.text}" for kernel in lower(graph, target).values())


def ptx(graph: Graph, target: Target) -> str:
    from fp8ir.backends.cuda import cache

    kernels = lower(graph, target).values()
    built = cache.binaries(kernel.source for kernel in kernels)
    return "\n".join(f"// {kernel.summary}\n{built[kernel.source].ptx}" for kernel in kernels)

"""Other GPUs than Hopper: their kernels build anywhere, and their routes run on a GPU that is told it is one."""

import re
from types import SimpleNamespace

import pytest
import torch

import fp8ir
from fp8ir import backends
from fp8ir.backends import cuda
from fp8ir.ir import Cast, DType, Fusion, Overflow, Skeleton, apply
from fp8ir.passes import run_passes
from tests.backends.cuda import blocks, ragged
from tests.backends.cuda.blocks import assert_close, exact, graph, on
from tests.backends.cuda.test_arithmetic import near_ties
from tests.backends.cuda.test_memory import outcome

cache, driver = (pytest.importorskip(f"fp8ir.backends.cuda.{name}") for name in ("cache", "driver"))
ARCHITECTURES = [(8, 0), (8, 9), (10, 0)]
ROUTES = [
    *("very long rows", "wide columns", "transpose", "rows in place", "FP8 weights", "many rows, block scales"),
    *("groups of rows", "mlp of few tokens"),
]
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("name", ["very long rows", "long rows"])
def test_kernels_build_with_what_the_architecture_has(name, arch):
    target = cuda.target_for(arch, 108)
    kernel = ragged.planned(name, target)[1][-1]
    binary = cache.binaries([kernel.source])[kernel.source]
    assert f"for 'sm_{arch[0]}{arch[1]}'" in binary.report
    assert ("e4m3x2" in binary.ptx) == (arch >= (8, 9))
    assert ("griddepcontrol" in binary.ptx) == (arch >= (9, 0))
    assert (kernel.cluster > 1) == (name == "very long rows" and arch >= (9, 0))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kernel_fits_the_smallest_shared_memory_and_pytorch_has_the_matmuls(arch):
    target = cuda.target_for(arch, 108)
    for name in ragged.PROGRAMS:
        plan, kernels = ragged.planned(name, target)
        skeletons = {node.skeleton for node in plan.nodes if isinstance(node, Fusion)}
        assert skeletons - {Skeleton.ROWS} == ({Skeleton.LIBRARY} if name in ragged.WITH_MATMULS else set()), name
        assert all(kernel.shared_bytes <= 99 * 1024 for kernel in kernels), name


def pretend(monkeypatch, arch, cuda_version=13, hip=None):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: arch)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=108))
    monkeypatch.setattr(driver, "major_version", lambda: cuda_version)
    monkeypatch.setattr(torch.version, "hip", hip)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, (9, 0), (12, 0)])
def test_auto_generates_kernels_and_the_emulator_stays_a_hopper(arch, monkeypatch):
    pretend(monkeypatch, arch)
    assert cuda.runs_on(GPU)
    assert (cuda.target(GPU).arch, cuda.target(GPU).sm_count) == (arch, 108)
    assert backends.load("emulator").target(GPU) == cuda.target_for((9, 0), 108 if arch == (9, 0) else 132)


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [
        ({"arch": (7, 5)}, "compute capability 7.5"),
        ({"arch": (19, 0)}, "compute capability 19.0"),
        ({"arch": (9, 0), "cuda_version": 12}, "a driver for CUDA 13, not 12"),
        ({"arch": (9, 0), "hip": "7.0"}, "a GPU from NVIDIA"),
    ],
)
def test_auto_leaves_the_rest_to_pytorch(gpu, reason, monkeypatch):
    pretend(monkeypatch, **gpu)
    assert not cuda.runs_on(GPU)
    with pytest.raises(fp8ir.Fp8irError, match=reason):
        cuda.target(GPU)


def test_a_kernel_of_too_many_tensors_is_refused_before_it_is_built():
    def fn(*xs):
        return [sum(xs[first : first + 10]) for first in range(0, len(xs), 10)]

    target = cuda.target(None)
    plan = run_passes(fp8ir.trace(fn, *torch.ones(1000, 8)), target)
    with pytest.raises(fp8ir.Fp8irError, match="over 1,000 tensors"):
        cuda.build(plan, target, GPU)


@pytest.fixture(params=ARCHITECTURES, ids=lambda arch: f"sm_{arch[0]}{arch[1]}")
def arch(request, monkeypatch):
    """Plans are that architecture's, and so is the PTX, which is then assembled again for the GPU at hand."""
    from fp8ir.backends.cuda.device.build import assemble

    major, minor = torch.cuda.get_device_capability()
    if (major, minor) < min(request.param, (9, 0)):
        pytest.skip("this GPU lacks instructions that the route uses")
    build = cache.binaries

    def for_this_gpu(binary):
        ptx = re.sub(r"\.target sm_\w+", f".target sm_{major}{minor}", binary.ptx)
        return binary._replace(cubin=assemble(ptx, f"{major}{minor}")[0])

    monkeypatch.setattr(cuda, "target", lambda _: cuda.target_for(request.param, 108))
    monkeypatch.setattr(cache, "binaries", lambda sources: {s: for_this_gpu(b) for s, b in build(sources).items()})
    return request.param


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("name", ["mlp of few tokens", "mlp of many tokens", "few rows, gated"])
def test_pytorch_takes_one_step_for_a_matmul_with_row_scales(name, arch):
    target = cuda.target_for(arch, 108)
    library = [x for x in ragged.planned(name, target)[0].nodes if getattr(x, "skeleton", None) is Skeleton.LIBRARY]
    steps = [backends.load("torch").build(x.body, target, GPU).kernels for x in library]
    assert {tuple(step.split(" -> ")[0] for step in each) for each in steps} == {
        ("torch._scaled_mm" if arch >= (8, 9) else "torch.mm",)
    }


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROUTES)
def test_each_route_gives_the_interpreters_results(name, arch):
    (fast, inputs), (reference, _) = ragged.compiled(name), ragged.compiled(name, "numpy")
    for got, want in zip(*(outcome(fn, on("cuda", inputs)) for fn in (fast, reference)), strict=True):
        assert_close(got, want, decibels=33 if "mlp" in name else None)
    steps = fast.plan(*on("cuda", inputs)).program.kernels
    assert not any("gemm" in step for step in steps)
    if "mlp" in name:
        assert any("_scaled_mm" in step for step in steps) == (arch >= (8, 9))
        assert any("PyTorch" not in step for step in steps)


@pytest.mark.gpu
def test_fp8_casts_round_once_and_every_code_decodes(arch):
    def casts(x):
        narrow = [Cast(x, to, mode) for to in (DType.e4m3, DType.e5m2) for mode in Overflow]
        return narrow + [apply("neg", value) for value in narrow]

    for x in (near_ties(torch.float32), near_ties(torch.float32)[1:].clone()):
        exact(graph(casts, x), x)
    codes = torch.arange(256, dtype=torch.uint8)
    exact(lambda *xs: [x.float() for x in xs], codes.view(blocks.E4M3), codes.view(blocks.E5M2))

"""The CUDA driver: loading cubins, encoding tensor maps, and launches whose arguments are packed once."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from cuda.bindings import driver

from fp8ir.backends.cuda.kernel import TENSOR_MAP_BYTES
from fp8ir.ir import Fp8irError

MOST_COORDINATE = 2**31 - 2**16
"""TMA takes signed 32-bit coordinates, and those of the last tile lie past the end."""
_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32"}


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        meaning = (driver.cuGetErrorString(result[0])[1] or b"an unknown error").decode()
        raise Fp8irError(
            f"the CUDA driver reports {result[0].name}: {meaning}. "
            "If earlier work on the GPU may be the cause, set CUDA_LAUNCH_BLOCKING=1 to find it."
        )
    return result[-1]


def major_version() -> int:
    """Of the newest CUDA whose cubins the driver loads."""
    return int(checked(driver.cuDriverGetVersion())) // 1000


@cache
def context(device: int) -> Any:
    """The device's primary context, which is PyTorch's."""
    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


def ensure_context(device: int) -> bool:
    """Give the thread a context of the device, and say whether it had none, as a new thread hasn't."""
    failed, current = driver.cuCtxGetDevice()
    missing = bool(failed) or int(current) != device
    if missing:
        checked(driver.cuCtxSetCurrent(context(device)))
    return missing


@cache
def load_function(device: int, cubin: bytes, name: str) -> Any:
    """A module stays loaded for good, since a captured CUDA graph may hold its function."""
    checked(driver.cuCtxPushCurrent(context(device)))
    try:
        function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        checked(driver.cuFuncSetAttribute(function, limit, checked(driver.cuDeviceGetAttribute(most, device))))
        return function
    finally:
        driver.cuCtxPopCurrent()


class Matrix(NamedTuple):
    """A `TensorMap` whose sizes are known."""

    itemsize: int
    rows: int
    columns: int
    pitch: int
    box_rows: int
    box_columns: int
    batches: int
    batch_pitch: int
    fetch: int


@lru_cache(maxsize=8192)
def encode_map(address: int, matrix: Matrix) -> bytes:
    if max(matrix.rows, matrix.columns) > MOST_COORDINATE:
        raise Fp8irError(f"a matmul's sizes must be at most {MOST_COORDINATE:,}. Call it on parts of its operands.")
    u64, u32 = driver.cuuint64_t, driver.cuuint32_t
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENTS[matrix.itemsize]}"),
        3,
        address,
        [u64(matrix.columns), u64(matrix.rows), u64(matrix.batches)],
        [u64(matrix.pitch), u64(matrix.batch_pitch or matrix.pitch * matrix.rows)],
        [u32(matrix.box_columns), u32(matrix.box_rows), u32(1)],
        [u32(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{matrix.box_columns * matrix.itemsize}B"),
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{matrix.fetch}B"),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(encoded).getPtr(), TENSOR_MAP_BYTES)


@lru_cache(maxsize=4096)
def launch_config(blocks: int, threads: int, shared_bytes: int, cluster: int, overlaps: bool, stream: int) -> Any:
    """A kernel that `overlaps` may start while the one before it ends, and waits for that one itself."""
    early, clustered = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    clustered.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [early, clustered], overlaps * (1 + (cluster > 1))
    return config


def packed_launch(config: Any, function: Any, maps: bytes, numbers: Sequence[int]) -> Callable[[], tuple[Any, ...]]:
    """A call that launches the kernel with its tensor maps, if it has any, and then these 64-bit arguments."""
    values = ctypes.create_string_buffer(maps + bytes((ctypes.c_int64 * len(numbers))(*numbers)))
    start = ctypes.addressof(values)
    places = [start] * bool(maps) + list(range(start + len(maps), start + len(maps) + 8 * len(numbers), 8))
    pointers = (ctypes.c_void_p * len(places))(*places)
    launch = partial(driver.cuLaunchKernelEx, config, function, ctypes.addressof(pointers), 0)
    vars(launch)["arguments"] = values, pointers  # the driver gets only their address
    return launch

"""Built kernels on disk. A hit starts no compiler."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterable
from concurrent.futures import as_completed
from functools import cache
from importlib import metadata
from pathlib import Path

from cuda import pathfinder

from fp8ir import disk_cache
from fp8ir.backends.cuda import workers
from fp8ir.backends.cuda.kernel import Binary, Source

COMPILER_FILES = (
    *("backends/cuda/config.py", "backends/cuda/kernel.py", "backends/cuda/workers.py"),
    *("ir/dtype.py", "ir/size.py", "ir/target.py"),
    *("backends/cuda/device/**/*.py", "backends/cuda/skeletons/**/*.py"),
)
"""The part of fp8ir that turns a source into code."""
_TOOLCHAIN = ("numba", "numba-cuda", "llvmlite", "nvidia-nvvm", "nvidia-cuda-nvcc")
_pool, _pool_lock = cache(workers.Pool), threading.Lock()
if hasattr(os, "register_at_fork"):  # a child has neither the threads nor the processes
    os.register_at_fork(after_in_child=_pool.cache_clear)


def binaries(sources: Iterable[Source]) -> dict[Source, Binary]:
    """From the cache, or else built, side by side, and cached."""
    found = {source: disk_cache.read(_key(source)) for source in sources}
    if missing := [source for source, packed in found.items() if packed is None]:
        longest_first = sorted(missing, key=lambda source: -len(source.text))
        with _pool_lock:
            building = {_pool().submit(source): source for source in longest_first}
        for future in as_completed(building):
            found[building[future]] = packed = future.result()
            disk_cache.write(_key(building[future]), packed)
        disk_cache.write(_compiler(), b"")
    return {source: workers.unpack(packed) for source, packed in found.items() if packed}


def start_workers() -> None:
    """If this compiler has never cached a kernel, the next ones must be built: get ready, without waiting."""
    if disk_cache.read(_compiler()) is None:
        with _pool_lock:
            _pool().start(_pool().size // 2)


@cache
def _compiler() -> str:
    """A digest of everything but the source that decides a kernel's code."""
    package = Path(disk_cache.__file__).parent
    files = sorted(file for pattern in COMPILER_FILES for file in package.glob(pattern))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    for name in _TOOLCHAIN:
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(f"{name} {metadata.version(name)}".encode())
    if ptxas := pathfinder.find_nvidia_binary_utility("ptxas"):  # a toolkit that is no package has no version to read
        digest.update(f"ptxas {os.path.getsize(ptxas)}".encode())
    return digest.hexdigest()


def _key(source: Source) -> str:
    return f"{_compiler()} {source!r}"

"""Built kernels on disk. A hit imports neither Numba nor the compiler's libraries."""

import base64
import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

from cuda import pathfinder

from fp8ir import disk_cache
from fp8ir.backends.cuda.kernel import Binary, Source

MOST_WORKERS = 8
COMPILER_FILES = (
    *("backends/cuda/config.py", "backends/cuda/kernel.py", "ir/dtype.py", "ir/target.py"),
    *("backends/cuda/device/**/*.py", "backends/cuda/skeletons/**/*.py"),
)
"""The part of fp8ir that turns a source into code."""
_TOOLCHAIN = ("numba", "numba-cuda", "llvmlite", "nvidia-nvvm", "nvidia-cuda-nvcc")


def binaries(sources: Iterable[Source]) -> dict[Source, Binary]:
    """From the cache, or else built, side by side, and cached."""
    cached = {source: _read(source) for source in sources}
    found = {source: binary for source, binary in cached.items() if binary}
    if missing := [source for source in cached if source not in found]:
        import joblib

        workers = min(MOST_WORKERS, joblib.cpu_count()) if len(missing) > 1 else 1
        built = joblib.Parallel(workers, "loky", return_as="generator")(map(joblib.delayed(_build), missing))
        for source, binary in zip(missing, built, strict=True):
            found[source] = binary
            _write(source, binary)
    return found


def _build(source: Source) -> Binary:
    from fp8ir.backends.cuda.device.build import build

    return build(source)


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
    digest.update(ascii(sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))).encode())
    return digest.hexdigest()


def _key(source: Source) -> str:
    return f"{_compiler()} {source!r}"


def _read(source: Source) -> Binary | None:
    if (entry := disk_cache.read(_key(source))) is None:
        return None
    ptx, cubin, report = json.loads(entry)
    return Binary(ptx, base64.b64decode(cubin), report)


def _write(source: Source, binary: Binary) -> None:
    entry = json.dumps([binary.ptx, base64.b64encode(binary.cubin).decode(), binary.report])
    disk_cache.write(_key(source), entry.encode())

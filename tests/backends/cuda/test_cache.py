"""Kernels on disk: what their key covers, and what a hit spares."""

import ast
import importlib
import inspect
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import fp8ir
from fp8ir.backends import cuda
from tests.backends.cuda import blocks, ragged

cache = pytest.importorskip("fp8ir.backends.cuda.cache")
PACKAGE = Path(fp8ir.__file__).parent
COMPILER = {file for pattern in cache.COMPILER_FILES for file in PACKAGE.glob(pattern)}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8IR_CACHE", str(tmp_path / "cache"))
    return ragged.planned("pointwise", cuda.target(None))[1][0].source


@pytest.fixture
def fresh_key():
    def key(source):
        cache._compiler.cache_clear()
        return cache._key(source)

    yield key
    cache._compiler.cache_clear()


def test_a_hit_builds_and_unpickles_nothing_and_a_damaged_entry_is_rebuilt(source, tmp_path):
    built = cache.binaries([source])[source]
    script = (
        "import pickle, sys; pickle.load = pickle.loads = pickle.Unpickler = None\n"
        "from fp8ir.backends.cuda import cache; from fp8ir.backends.cuda.kernel import Source\n"
        f"[binary] = cache.binaries([{source!r}]).values()\n"
        "cache.start_workers()\n"
        "assert not cache._pool.cache_info().currsize and 'numba' not in sys.modules\n"
        "sys.stdout.buffer.write(binary.cubin)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == built.cubin
    [entry] = (file for file in (tmp_path / "cache").iterdir() if b"st.global" in file.read_bytes())
    entry.write_bytes(damaged := entry.read_bytes().replace(b"st.global", b"ld.global"))
    assert "st.global" in cache.binaries([source])[source].ptx
    assert entry.read_bytes() != damaged


def test_the_key_covers_every_module_that_the_compiler_reads():
    """Errors, and the type of a size in an annotation, decide no code."""
    for file in COMPILER - {PACKAGE / "ir/target.py"}:  # of which kernels read only numbers
        imports = (node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom))
        for module, name in ((node.module, alias.name) for node in imports for alias in node.names):
            if module.startswith("fp8ir") and name not in ("Fp8irError", "Size"):
                home = inspect.getmodule(getattr(importlib.import_module(module), name, None))
                home = home if home and home.__name__.startswith("fp8ir") else sys.modules[module]
                assert Path(home.__file__) in COMPILER, f"{file} imports {name} from {module}"


def test_the_key_changes_with_all_that_changes_a_kernel(source, fresh_key, tmp_path, monkeypatch):
    copy = shutil.copytree(PACKAGE, tmp_path / "fp8ir", ignore=shutil.ignore_patterns("__pycache__"))
    keys = [fresh_key(source)]
    monkeypatch.setattr(fp8ir.disk_cache, "__file__", str(copy / "disk_cache.py"))
    assert fresh_key(source) == keys[0]
    keys += [fresh_key(source._replace(**{field: value * 2 or 1})) for field, value in source._asdict().items()]
    with (copy / "backends/cuda/skeletons/rows.py").open("a") as file:
        file.write("\n")
    keys.append(fresh_key(source))
    monkeypatch.setattr(metadata, "version", lambda _: "0")
    keys.append(fresh_key(source))
    monkeypatch.setattr(cache.pathfinder, "find_nvidia_binary_utility", lambda _: sys.executable)
    keys.append(fresh_key(source))
    assert len(set(keys)) == len(keys)


@pytest.mark.gpu
def test_eight_processes_fill_one_cold_cache(source, tmp_path):
    script = (
        "from fp8ir.backends.cuda import cache; from fp8ir.backends.cuda.kernel import Source\n"
        f"assert cache.binaries([{source!r}])"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    [entry] = (file for file in (tmp_path / "cache").iterdir() if b"st.global" in file.read_bytes())
    written = entry.stat().st_ino
    blocks.exact(*ragged.PROGRAMS["pointwise"]())
    assert entry.stat().st_ino == written

"""The processes that build kernels."""

import os
import subprocess
import sys
import threading

import pytest

from fp8ir import Fp8irError
from fp8ir.backends import cuda
from fp8ir.backends.cuda import workers
from tests.backends.cuda import ragged

cache = pytest.importorskip("fp8ir.backends.cuda.cache")


@pytest.fixture(scope="module")
def source():
    return ragged.planned("pointwise", cuda.target(None))[1][0].source


def test_one_build_serves_all_who_ask_whatever_numba_is_told_and_after_a_crash(source, monkeypatch):
    want = cache.binaries([source])[source]
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    monkeypatch.setenv("NUMBA_CUDA_DEBUGINFO", "1")
    monkeypatch.setattr(workers, "MOST_WORKERS", 1)
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.05)
    pool, before = workers.Pool(), set(threading.enumerate())
    crashing = pool.submit(source._replace(text="import os; print('last words', flush=True); os._exit(7)"))
    first, second = pool.submit(source), pool.submit(source)
    [thread] = set(threading.enumerate()) - before
    with pytest.raises(Fp8irError, match=r"(?s)ended with status 7.*last words"):
        crashing.result()
    assert first is second
    assert workers.unpack(first.result()).report.splitlines()[-2] == want.report.splitlines()[-2]
    thread.join(60)
    assert not thread.is_alive()


def test_a_forked_child_builds_with_processes_of_its_own(source, tmp_path):
    script = (
        "import os; from fp8ir.backends.cuda import cache; from fp8ir.backends.cuda.kernel import Source\n"
        "cache._pool().start(1)\n"
        f"if os.fork() == 0: os._exit(len(cache.binaries([{source!r}])))\n"
        "print(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    environment = {**os.environ, "FP8IR_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120) == b"1\n"

"""The processes that build kernels. They start when they are needed, and end when they have been idle for a while.

So kernels build side by side, and the user's process never imports Numba, nor do its settings reach a kernel.
As a script, this is one of them: it answers each line, a source, with a line that holds what was built from it.
"""

import ast
import base64
import gc
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from fp8ir.backends.cuda.kernel import Binary, Source
from fp8ir.ir import Fp8irError

MOST_WORKERS = 16
"""Each takes about 300 MB."""
IDLE_SECONDS = 120.0
_ANSWER = b"built: "
_SHOWN_LINES = 30


def pack(binary: Binary) -> bytes:
    return json.dumps([binary.ptx, base64.b64encode(binary.cubin).decode(), binary.report]).encode()


def unpack(packed: bytes) -> Binary:
    ptx, cubin, report = json.loads(packed)
    return Binary(ptx, base64.b64decode(cubin), report)


class Pool:
    """A thread for each process. Any thread may ask, and a source that is being built is not built again."""

    def __init__(self) -> None:
        import joblib  # its count knows of a container's quota

        self.size = min(MOST_WORKERS, joblib.cpu_count())
        self._lock, self._threads = threading.RLock(), 0
        self._queue: SimpleQueue[Source] = SimpleQueue()
        self._pending: dict[Source, Future[bytes]] = {}

    def start(self, count: int) -> None:
        """Have this many processes, as far as there are processors. It does not wait for them."""
        with self._lock:
            while self._threads < min(count, self.size):
                threading.Thread(target=self._serve, name="fp8ir worker", daemon=True).start()
                self._threads += 1

    def submit(self, source: Source) -> Future[bytes]:
        with self._lock:
            if source not in self._pending:
                self._pending[source] = Future()
                self._queue.put(source)
            self.start(len(self._pending))
            return self._pending[source]

    def _serve(self) -> None:
        worker = _Worker()
        with suppress(OSError):  # if it is refused again, whoever asks for a kernel hears of it
            worker.start()
        while source := self._next():
            future = self._pending[source]
            try:
                future.set_result(worker.build(source))
            except Exception as error:
                future.set_exception(error)
            finally:
                with self._lock:
                    del self._pending[source]
        worker.stop()

    def _next(self) -> Source | None:
        while True:
            with suppress(Empty):
                return self._queue.get(timeout=IDLE_SECONDS)
            with self._lock:
                if self._queue.empty():
                    self._threads -= 1
                    return None


class _Worker:
    """It ends when its input does, and so never outlives this process. One that has died is replaced."""

    _process: "subprocess.Popen[bytes] | None" = None

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self.stop()
            environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=Path(__file__).parent,  # Numba reads settings from there too
                env=environment | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # an interrupt is for the user's code
            )
        return self._process

    def stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()  # a forked child may be holding its input open
            self._process = None

    def build(self, source: Source) -> bytes:
        process, printed = self.start(), []
        assert process.stdin and process.stdout
        with suppress(OSError):  # it has died, and what it printed says why
            process.stdin.write(f"{tuple(source)!a}\n".encode())
            process.stdin.flush()
        for line in process.stdout:
            if line.startswith(_ANSWER):
                return line.removeprefix(_ANSWER)
            printed.append(line.decode(errors="replace"))
        raise Fp8irError(
            f'the process that builds kernels ended with status {process.wait()}. Backend "torch" needs none.\n'
            + "".join(printed[-_SHOWN_LINES:])
        )


def _work() -> None:
    gc.disable()  # it would take a tenth of the time, and can wait until nobody else does
    from fp8ir.backends.cuda.device.build import build, prepare

    prepare()
    for line in sys.stdin:
        packed = pack(build(Source(*ast.literal_eval(line))))
        print(f"\n{(_ANSWER + packed).decode()}", flush=True)
        gc.collect(0)


if __name__ == "__main__":
    _work()

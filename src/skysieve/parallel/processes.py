"""Worker processes on this machine, each with a pipe of its own.

The pools of loky and multiprocessing share one pipe, and hang if a worker dies while writing to it.
"""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from skysieve.errors import WorkerError
from skysieve.parallel.payload import Payload, pickled
from skysieve.progress import console

ATTEMPTS = 3
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
PROGRAM = "import sys; sys.path = {}; from skysieve.parallel.processes import serve; serve({}, {})"
"""A worker's program. Unlike multiprocessing's, it does not run the user's script again."""


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def serve(descriptor: int, parent: int) -> None:
    """Receive a payload, and then answer each task with (result, exception)."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run handles Ctrl-C
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    os.set_inheritable(descriptor, False)  # a program that outlived us would hide our death
    with suppress(EOFError, OSError), Connection(descriptor) as pipe:  # until the run is gone
        payload = pipe.recv()
        while True:
            task = pipe.recv()
            try:
                result = payload(task)
            except Exception as error:
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                pipe.send_bytes(pickled((None, error)))
            else:
                pipe.send((result, None))


class ProcessPool:
    """Up to `count` workers, each fed by one thread. The task of one that dies is run again."""

    def __init__(self, payload: Payload, count: int) -> None:
        self.payload, self.count = payload, count
        self._threads = ThreadPoolExecutor(count)
        self._workers: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}  # by thread
        self._lock = threading.Lock()
        self._closed = False

    def _start(self, thread: int) -> None:
        pipe, theirs = Pipe()
        program = PROGRAM.format(list(map(str, sys.path)), theirs.fileno(), os.getpid())
        command = [sys.executable, "-c", program, *sys.argv[1:]]
        with self._lock, theirs:
            if self._closed:
                raise WorkerError("The workers have been stopped.")
            process = subprocess.Popen(
                command, env=os.environ | ONE_THREAD, pass_fds=[theirs.fileno()]
            )
            self._workers[thread] = process, pipe
        with suppress(OSError):  # a death is noticed when the task is sent
            pipe.send(self.payload)

    def _run(self, task: Any) -> Any:
        thread = threading.get_ident()
        for _ in range(ATTEMPTS):
            if thread not in self._workers or self._workers[thread][1].closed:
                self._start(thread)
            process, pipe = self._workers[thread]
            try:
                pipe.send(task)
                result, error = pipe.recv()
            except (EOFError, OSError):
                pipe.close()
                process.kill()
                if not self._closed:
                    console.print(f"A worker died, with status {process.wait()}.")
                continue
            if error is not None:
                raise error
            return result
        raise WorkerError(
            f"{ATTEMPTS} workers died on one task. If memory ran out, lower `workers` under "
            "[cluster]. What was finished is kept."
        )

    def submit(self, task: Any) -> Future[Any]:
        return self._threads.submit(self._run, task)

    def result(self, future: Future[Any]) -> Any:
        return future.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process, _ in self._workers.values():
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process, pipe in self._workers.values():
            process.wait()
            pipe.close()

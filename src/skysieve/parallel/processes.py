"""Workers on this machine. Each has a pipe of its own, so one's death costs no other its task."""

import os
import signal
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

# Unlike Python's own, its processes do not run the user's script again.
from joblib.externals.loky.backend.process import LokyProcess

from skysieve.errors import WorkerError
from skysieve.parallel.parcel import Parcel, packed
from skysieve.progress import console

ATTEMPTS = 3
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _serve(pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run answers Ctrl-C for all
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    try:
        parcel = pipe.recv()
        while True:
            task = pipe.recv()
            try:
                reply = parcel(task), None
            except Exception as error:
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                pipe.send_bytes(packed((None, error)))
            else:
                pipe.send(reply)
    except (EOFError, OSError):
        return  # the run is gone


class Processes:
    """Up to `count` of them, each started when its first task comes."""

    def __init__(self, parcel: Parcel, count: int) -> None:
        self.parcel, self.count, self.closed = parcel, count, False
        self._threads, self._lock = ThreadPoolExecutor(count), threading.Lock()
        self._workers: dict[int, tuple[Any, Connection]] = {}
        """By the thread that waits on each."""

    def _pipe(self) -> Connection:
        thread = threading.get_ident()
        if thread not in self._workers:
            with self._lock:
                if self.closed:
                    raise WorkerError("The pass has ended.")
                ours, theirs = Pipe()
                process = LokyProcess(target=_serve, args=(theirs, os.getpid()), env=ONE_THREAD)
                process.start()
                theirs.close()
                self._workers[thread] = process, ours
            ours.send(self.parcel)
        return self._workers[thread][1]

    def _call(self, task: Any) -> Any:
        for _ in range(ATTEMPTS):
            try:
                pipe = self._pipe()
                pipe.send(task)
                result, error = pipe.recv()
            except (EOFError, OSError):
                if self.closed or threading.get_ident() not in self._workers:
                    raise
                with self._lock:
                    process, pipe = self._workers.pop(threading.get_ident())
                    _end(process)
                pipe.close()
                console.print(f"A worker died, with status {process.exitcode}.")
                continue
            if error is not None:
                raise error
            return result
        raise WorkerError(
            f"{ATTEMPTS} workers died on one task. If memory ran out, lower `workers` under "
            "[cluster]. What was finished is kept."
        )

    def submit(self, task: Any) -> Future[Any]:
        return self._threads.submit(self._call, task)

    def result(self, future: Future[Any]) -> Any:
        return future.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self.closed = True
            for process, _ in self._workers.values():
                _end(process)
        self._threads.shutdown(cancel_futures=True)
        for _, pipe in self._workers.values():
            pipe.close()


def _end(process: Any) -> None:
    if process.is_alive():
        os.kill(process.pid, signal.SIGKILL)
    process.join()

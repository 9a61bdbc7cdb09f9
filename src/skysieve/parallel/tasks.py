"""Run tasks, a bounded number at a time, and give their results in order.

Each task runs on one thread wherever it runs, so its bytes do not depend on the workers.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import joblib
import numpy as np

from skysieve.config.cluster import Cluster
from skysieve.errors import InputError
from skysieve.parallel.payload import Payload, Sample, Work, on_one_thread
from skysieve.parallel.processes import ProcessPool
from skysieve.progress import console, track
from skysieve.store.files import RowWriter

if TYPE_CHECKING:
    from skysieve.parallel.dask_workers import DaskPool

IN_FLIGHT = 3  # tasks for each worker, finished or not, whose results have not been taken
START_S = 5.0  # about what a new process takes to import the libraries


def worth_starting(first: float, later: float, done: int, left: int, cores: int) -> int:
    """How many processes would repay their start-up, with `done` tasks finished and `left` to do.

    The first task took `first` seconds, which includes filling caches as each new process would
    have to. The others took `later` seconds in all.
    """
    if first < 20 * START_S and later < START_S / 10:
        return 0
    pace = later / (done - 1) if done > 1 else first
    count = min(cores, left, int(pace * left / (START_S + max(first - pace, 0))))
    return count if count > 1 else 0


@dataclass(frozen=True)
class Pass:
    """A parallel map of `work` over tasks, in this process or on the workers of `cluster`.

    Attributes:
        label: The name on the progress bar.
        folder: Where jobs write their logs, on the shared file system.
        proof: If `work` calls the user's code, a sample call that each worker must reproduce.
            Such code may be unsafe to run twice at once, so it gets workers only on request.
    """

    label: str
    work: Work
    cluster: Cluster
    folder: Path
    proof: Sample | None = None

    def results(self, tasks: Iterable[Any], count: int) -> Generator[Any]:
        """Yield the results of `count` tasks, taken lazily. Close it to stop the workers."""
        with closing(self._results(iter(tasks), count)) as results:
            for _, result in zip(track(range(count), self.label, count < 3), results, strict=True):
                yield result

    def _results(self, tasks: Iterator[Any], count: int) -> Generator[Any]:
        processes = min(self.cluster.workers or 1, count)
        if self.cluster.kind == "local" and processes == 1:
            processes = yield from self._in_this_process(tasks, count)
        if not processes:
            return
        with self._open(processes, count) as pool:
            pending: deque[Any] = deque()
            while True:
                room = max(IN_FLIGHT * pool.count - len(pending), 0)
                pending.extend(map(pool.submit, islice(tasks, room)))
                if not pending:
                    return
                yield pool.result(pending.popleft())

    def _in_this_process(self, tasks: Iterator[Any], count: int) -> Generator[Any, None, int]:
        """Yield results until workers would pay. Returns how many to start, or 0 at the end."""
        work = on_one_thread(self.work)
        first = later = 0.0
        cores = 1 if self.cluster.workers else joblib.cpu_count()
        for done, task in enumerate(tasks, 1):
            start = time.monotonic()
            result = work(task)
            took = time.monotonic() - start
            first, later = (took, 0.0) if done == 1 else (first, later + took)
            yield result
            if processes := worth_starting(first, later, done, count - done, cores):
                if self.proof is None:
                    return processes
                console.print(f"{self.label}: `workers` under [cluster] would use more cores.")
                cores = 1
        return 0

    def _open(self, processes: int, count: int) -> "AbstractContextManager[ProcessPool | DaskPool]":
        payload = Payload(self.work, self.proof)
        if self.cluster.kind == "local":
            return closing(ProcessPool(payload, processes))
        try:
            from skysieve.parallel.dask_workers import open_dask
        except ModuleNotFoundError as error:
            raise InputError(
                f"A cluster needs {error.name}: install skysieve with its extra, [cluster]."
            ) from error
        return open_dask(payload, self.cluster, count, self.folder / "skysieve-jobs")

    def fill(self, writer: RowWriter, step: int, task: Callable[[range], Any] = np.array) -> None:
        """Write the rows that `writer` lacks, as work(task(rows)) for `step` rows at a time."""
        with writer:
            starts = range(writer.done, writer.rows, step)
            tasks = (task(range(start, min(start + step, writer.rows))) for start in starts)
            with closing(self.results(tasks, len(starts))) as results:
                for rows in results:
                    writer.append(rows)

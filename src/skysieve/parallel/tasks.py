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
from typing import Any, Protocol

import joblib
import numpy as np

from skysieve.config.cluster import Cluster
from skysieve.errors import InputError
from skysieve.parallel.parcel import Parcel, Proof, Work, on_one_thread
from skysieve.parallel.processes import Processes
from skysieve.progress import console, track
from skysieve.store.files import RowWriter

IN_FLIGHT = 3
"""Tasks for each worker, finished or not, whose results have not been taken."""

START_S = 5.0
"""About what a new process takes to import the libraries."""

LOGS = "skysieve-jobs"


class Workers(Protocol):
    count: int

    def submit(self, task: Any) -> Any: ...

    def result(self, future: Any) -> Any: ...


def worth_starting(first: float, later: float, done: int, left: int, cores: int) -> int:
    """How many processes pay for their start, given the seconds that the tasks have taken.

    The `first` also fills caches, as each new process would have to. The `later` tell the pace.
    """
    if first < 20 * START_S and later < START_S / 10:
        return 0
    pace = later / (done - 1) if done > 1 else first
    count = min(cores, left, int(pace * left / (START_S + max(first - pace, 0))))
    return count if count > 1 else 0


@dataclass(frozen=True)
class Pass:
    """`work` is called on each task, here or on the workers of `cluster`."""

    label: str
    work: Work
    cluster: Cluster
    folder: Path
    """On the shared file system, for the logs of jobs."""
    proof: Proof | None = None
    """For work that calls the user's code, a sample of it that each worker must reproduce.

    Such code may not be safe to run twice at once, so it gets workers only when they are asked for.
    """

    def results(self, tasks: Iterable[Any], count: int) -> Generator[Any]:
        """Of the `count` tasks, which are taken as they are needed. Close it to end the workers."""
        with closing(self._results(iter(tasks), count)) as results:
            for _, result in zip(track(range(count), self.label, count < 3), results, strict=True):
                yield result

    def _results(self, tasks: Iterator[Any], count: int) -> Generator[Any]:
        cluster, processes = self.cluster, min(self.cluster.workers or 1, count)
        if not count:
            return
        here = cluster.kind == "local" and processes == 1
        if here and not (processes := (yield from self._here(tasks, count))):
            return
        with self._open(processes, count) as workers:
            flying: deque[Any] = deque()
            while True:
                room = max(IN_FLIGHT * workers.count - len(flying), 0)
                flying.extend(map(workers.submit, islice(tasks, room)))
                if not flying:
                    return
                yield workers.result(flying.popleft())

    def _here(self, tasks: Iterator[Any], count: int) -> Generator[Any, None, int]:
        """Work in this process, until the rest is worth the number of others that is returned."""
        work, first, later = on_one_thread(self.work), 0.0, 0.0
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

    def _open(self, processes: int, count: int) -> AbstractContextManager[Workers]:
        parcel = Parcel.of(self.work, self.proof)
        if self.cluster.kind == "local":
            return Processes(parcel, processes)
        try:
            from skysieve.parallel.dask_workers import open_dask
        except ModuleNotFoundError as error:
            raise InputError(
                f"A cluster needs {error.name}: install skysieve with its extra, [cluster]."
            ) from error
        return open_dask(parcel, self.cluster, count, self.folder / LOGS)

    def fill(self, writer: RowWriter, step: int, task: Callable[[range], Any] = np.array) -> None:
        """Write the rows that `writer` lacks. A `task` is made of each `step` of their numbers."""
        with writer:
            starts = range(writer.done, writer.rows, step)
            tasks = (task(range(start, min(start + step, writer.rows))) for start in starts)
            with closing(self.results(tasks, len(starts))) as results:
                for rows in results:
                    writer.append(rows)

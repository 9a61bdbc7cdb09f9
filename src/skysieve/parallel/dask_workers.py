"""Workers of a dask scheduler. Only this file and `job_queue` import dask."""

import ipaddress
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker
from distributed.client import FutureCancelledError
from distributed.comm import CommClosedError

from skysieve.config.cluster import Cluster
from skysieve.errors import InputError, WorkerError
from skysieve.parallel.job_queue import open_jobs
from skysieve.parallel.parcel import Parcel
from skysieve.progress import console

CONNECT_S, LOOK_S, REMIND_S = 10.0, 1.0, 600.0
KEPT = "What was finished is kept."


class _Delivery(WorkerPlugin):
    """The scheduler hands a plugin to every worker, also to one that joins or restarts later."""

    def __init__(self, parcel: Parcel) -> None:
        self.parcel = parcel


def _run(name: str, task: "_Opaque") -> Any:
    delivery = get_worker().plugins[name]
    assert isinstance(delivery, _Delivery)
    return delivery.parcel(task.task)


class _Opaque:
    """dask would search a task's lists and tuples for calls, and for names of other tasks."""

    def __init__(self, task: Any) -> None:
        self.task = task


class DaskWorkers:
    """`tend(finished)` is called about once a second, with the number of finished tasks."""

    def __init__(self, client: Client, name: str, hours: float, tend: Callable[[int], None]):
        self.client, self.name, self.hours, self.tend = client, name, hours, tend
        self.count, self.finished, self.looked = 1, 0, 0.0
        self.manned, self.reminder = time.monotonic(), time.monotonic() + 10

    def submit(self, task: Any) -> Future:
        key = f"{self.name}-{uuid.uuid4().hex}"
        future: Future = self.client.submit(_run, self.name, _Opaque(task), key=key)
        return future

    def _look(self) -> None:
        workers, self.looked = len(self.client.nthreads()), time.monotonic()
        self.count = max(workers, 1)
        self.tend(self.finished)
        if workers:
            self.manned, self.reminder = self.looked, self.looked + 10
        elif self.looked - self.manned > 3600 * self.hours:
            raise WorkerError(f"No worker came in {self.hours:g} hours (`wait_hours`). {KEPT}")
        elif self.looked > self.reminder:
            console.print("Waiting for workers.")
            self.reminder = self.looked + REMIND_S

    def result(self, future: Future) -> Any:
        while True:
            if time.monotonic() - self.looked >= LOOK_S:
                self._look()
            if future.done():
                self.finished += 1
                return future.result()
            with suppress(TimeoutError):
                future.exception(LOOK_S)  # it waits, and fetches no result


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _join(address: str) -> Client:
    """The certificates of a tls:// address come from dask's own configuration."""
    if address.startswith("tcp") and not _is_loopback(urlsplit(address).hostname):
        console.print(f"WARNING: whoever can reach {address} can run code as you. Use tls://.")
    try:
        return Client(address, timeout=CONNECT_S, set_as_default=False)
    except OSError as error:
        raise WorkerError(f"Cannot join the dask scheduler at {address}: {error}") from error
    except (TypeError, RuntimeError) as error:  # for want of certificates
        raise InputError(f"Cannot join the dask scheduler at {address}: {error}") from error


@contextmanager
def open_dask(parcel: Parcel, cluster: Cluster, tasks: int, logs: Path) -> Iterator[DaskWorkers]:
    name = f"skysieve_{uuid.uuid4().hex}"
    with ExitStack() as stack:
        if cluster.address:
            client = stack.enter_context(_join(cluster.address))
            workers = DaskWorkers(client, name, cluster.wait_hours, lambda finished: None)
        else:
            jobs = stack.enter_context(open_jobs(cluster, tasks, logs))
            client = stack.enter_context(Client(jobs.cluster, set_as_default=False))
            workers = DaskWorkers(client, name, cluster.wait_hours, jobs.tend)
        client.register_plugin(_Delivery(parcel), name=name)
        try:
            yield workers
        except KilledWorker as error:
            raise WorkerError(
                f"Several workers died on one task, perhaps for want of memory. {KEPT}"
            ) from error
        except (FutureCancelledError, CommClosedError) as error:
            raise WorkerError(f"The dask scheduler was lost. {KEPT}") from error
        finally:
            if cluster.address and client.status == "running":
                with suppress(OSError):
                    client.unregister_worker_plugin(name)

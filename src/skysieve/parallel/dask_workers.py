"""Workers of a dask scheduler. Only this file and `job_queue` import dask."""

import ipaddress
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker
from distributed.client import FutureCancelledError
from distributed.comm import CommClosedError

from skysieve.config.cluster import Cluster
from skysieve.errors import InputError, WorkerError
from skysieve.parallel.job_queue import Jobs, open_jobs
from skysieve.parallel.payload import Payload
from skysieve.progress import console

POLL_S = 1.0
KEPT = "What was finished is kept."


class _PayloadPlugin(WorkerPlugin):
    """Carries the payload to every worker, also to one that joins or restarts later."""

    def __init__(self, payload: Payload) -> None:
        self.payload = payload


def _run(name: str, task: Any) -> Any:
    plugin: Any = get_worker().plugins[name]
    return plugin.payload(task)


class DaskPool:
    """Runs tasks with the payload called `name`, and stops after `hours` with no worker."""

    def __init__(self, client: Client, name: str, hours: float, jobs: Jobs | None) -> None:
        self.client, self.name, self.hours, self.jobs = client, name, hours, jobs
        self.count = 1  # of workers
        self.finished = 0  # tasks
        self.next_poll = self.last_worker = time.monotonic()
        self.next_reminder = self.last_worker + 10

    def submit(self, task: Any) -> Future:
        # As an argument, the task would be searched for calls and for the keys of other tasks.
        call = partial(_run, self.name, task)
        future: Future = self.client.submit(call, key=f"{self.name}-{uuid.uuid4().hex}")
        return future

    def _poll(self, now: float) -> None:
        workers = len(self.client.nthreads())
        self.count = max(workers, 1)
        if self.jobs:
            self.jobs.replace_ended(self.finished)
        if workers:
            self.last_worker, self.next_reminder = now, now + 10
        elif now - self.last_worker > 3600 * self.hours:
            raise WorkerError(f"No worker came in {self.hours:g} hours (`wait_hours`). {KEPT}")
        elif now > self.next_reminder:
            console.print("Waiting for workers.")
            self.next_reminder = now + 600

    def result(self, future: Future) -> Any:
        while True:
            if (now := time.monotonic()) >= self.next_poll:
                self._poll(now)
                self.next_poll = now + POLL_S
            if future.done():
                self.finished += 1
                return future.result()
            with suppress(TimeoutError):
                future.exception(POLL_S)  # waits without fetching the result


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _join(address: str) -> Client:
    """Connect to a running scheduler, with the certificates in dask's own configuration."""
    if address.startswith("tcp") and not _is_loopback(urlsplit(address).hostname):
        console.print(f"WARNING: whoever can reach {address} can run code as you. Use tls://.")
    try:
        return Client(address, timeout=10, set_as_default=False)
    except OSError as error:
        raise WorkerError(f"Cannot join the dask scheduler at {address}: {error}") from error
    except (TypeError, RuntimeError) as error:  # for want of certificates
        raise InputError(f"Cannot join the dask scheduler at {address}: {error}") from error


@contextmanager
def open_dask(payload: Payload, cluster: Cluster, tasks: int, logs: Path) -> Iterator[DaskPool]:
    name = f"skysieve_{uuid.uuid4().hex}"
    with ExitStack() as stack:
        jobs = None if cluster.address else stack.enter_context(open_jobs(cluster, tasks, logs))
        client = Client(jobs.cluster, set_as_default=False) if jobs else _join(str(cluster.address))
        stack.enter_context(client)
        client.register_plugin(_PayloadPlugin(payload), name=name)
        try:
            yield DaskPool(client, name, cluster.wait_hours, jobs)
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

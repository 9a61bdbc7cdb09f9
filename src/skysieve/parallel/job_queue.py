"""A dask scheduler in this process, whose workers are jobs of SLURM or PBS."""

import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
from dask_jobqueue.core import Job, JobQueueCluster
from dask_jobqueue.pbs import PBSJob
from dask_jobqueue.slurm import SLURMJob
from distributed import Security, Status

from skysieve.config.cluster import Cluster
from skysieve.errors import InputError, WorkerError
from skysieve.progress import console

DIRECTIVES = {"slurm": ["-o /dev/null"], "pbs": ["-V", "-j oe", "-o /dev/null"]}
"""Jobs inherit the environment. Their log is named in the script's body, where it can be quoted."""

HTTP = "127.0.0.1:0"
"""dask always starts these servers, by default on every interface."""

LOST_S, FRUITLESS = 60.0, 3
"""A job has ended when its workers stay away that long. So many in a row may finish nothing."""

BAD_REQUEST = re.compile("invalid|illegal|unknown|unrecognized|violates|configuration", re.I)
"""How SLURM and PBS word the refusal of a job's settings, as against a fault of their own."""


class _Refusable(Job):
    """dask would log a refusal with its traceback."""

    refusal: str | None = None

    async def start(self) -> None:
        try:
            await super().start()
        except (RuntimeError, ValueError) as error:
            self.refusal = str(error).rpartition("stderr:")[2].strip()
            self.status = Status.running  # as dask asserts; it has no id, so none is cancelled

    async def close(self) -> None:
        await super().close()
        self.status = Status.closed  # dask asserts this too, and dask-jobqueue never sets it


class _Slurm(_Refusable, SLURMJob):
    pass


class _Pbs(_Refusable, PBSJob):
    pass


class _Certificate(Security):
    """Made for one pass. Each side refuses a peer that lacks it."""

    file: str

    def get_tls_config_for_role(self, role: str) -> dict[str, str]:
        if role == "worker":  # dask-jobqueue pastes these into the script as they are
            return dict.fromkeys(("ca_file", "cert", "key"), shlex.quote(self.file))
        return dict(super().get_tls_config_for_role(role))


def _arguments(settings: Cluster, logs: Path, security: Security) -> dict[str, Any]:
    assert settings.memory_gb
    place = {"host": settings.host} if settings.host else {"interface": settings.interface}
    own = dask.config.get(f"jobqueue.{settings.kind}.job-script-prologue", None) or []
    return {
        "cores": settings.workers,
        "processes": settings.workers,
        "memory": f"{settings.memory_gb:f}GiB",
        "walltime": settings.walltime,
        "queue": settings.queue,
        "account": settings.account,
        "job_name": "skysieve",
        "job_extra_directives": DIRECTIVES[settings.kind] + settings.options,
        "job_script_prologue": [
            f'log={shlex.quote(str(logs))}/"$(uname -n)-$$"',
            'exec >> "$log.log" 2>&1',
            """trap ': > "$log.ended"' EXIT""",
            *own,
        ],
        "python": shlex.quote(sys.executable),
        # dask counts the pages of mapped files as memory, and would pause a worker for them.
        "worker_extra_args": ["--memory-limit", "0", "--no-dashboard", "--dashboard-address", HTTP],
        "interface": settings.interface,
        "protocol": "tls",
        "security": security,
        "scheduler_options": place | {"dashboard": False, "dashboard_address": HTTP},
    }


class Jobs:
    """Keeps `count` jobs in the queue. dask-jobqueue does not replace one of several workers."""

    def __init__(self, cluster: Any, count: int, logs: Path) -> None:
        self.cluster, self.count, self.logs = cluster, count, logs
        self.seen: dict[str, float] = {}
        self.finished = self.ended = 0

    async def _replace(self, ended: list[str]) -> None:
        if ended:
            await self.cluster.scale_down(ended)
        self.cluster.scale(jobs=self.count)
        await self.cluster

    def submit(self, ended: list[str]) -> None:
        self.cluster.sync(self._replace, ended)
        for job in list(self.cluster.workers.values()):
            if job.refusal is not None:
                kind = InputError if BAD_REQUEST.search(job.refusal) else WorkerError
                raise kind(f"The queue refused a job: {job.refusal}")

    def _check_starts(self) -> None:
        """A job that fails as it starts would look like one that is still in the queue."""
        if len(ended := sorted(self.logs.glob("*.ended"))) >= min(self.count, FRUITLESS):
            log = ended[0].with_suffix(".log")
            last = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            raise WorkerError(f"The jobs end before their workers join. {log} ends with: {last}")

    def tend(self, finished: int) -> None:
        now, present = time.monotonic(), self.cluster.observed
        for job, spec in list(self.cluster.worker_spec.items()):
            if any(job + ending in present for ending in spec.get("group", [""])):
                self.seen[job] = now
        if not (self.seen or self.ended or finished):
            self._check_starts()
        if finished > self.finished:
            self.finished, self.ended = finished, 0
        if ended := [job for job, last in self.seen.items() if now - last > LOST_S]:
            self.ended += len(ended)
            if self.ended >= FRUITLESS * self.count:
                raise WorkerError(
                    f"{self.ended} jobs ended before the next task did. Raise `walltime` or "
                    f"`memory_gb`, and see the logs in {self.logs}. What was finished is kept."
                )
            console.print(f"Jobs that ended are submitted again: {len(ended)}.")
            self.seen = {job: last for job, last in self.seen.items() if job not in ended}
            self.submit(ended)


@contextmanager
def open_jobs(settings: Cluster, tasks: int, logs: Path) -> Iterator[Jobs]:
    """`logs` is a folder that the jobs can see. It is kept only if the pass fails."""
    job: Any = _Slurm if settings.kind == "slurm" else _Pbs
    logs = logs.absolute()
    if not shutil.which(command := job.submit_command):
        raise InputError(f'[cluster] has kind = "{settings.kind}", but there is no {command} here.')
    if "\n" in str(logs):  # dask would take the certificate's path for its text
        raise InputError(f"Jobs cannot use a folder with a line break in its name: {str(logs)!r}.")
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True, exist_ok=True)
    security = _Certificate.temporary()
    with (
        tempfile.NamedTemporaryFile("w", dir=logs, suffix=".pem") as file,  # for its owner alone
        dask.config.set({"distributed.scheduler.http.routes": []}),
    ):
        print(security.tls_worker_key, security.tls_worker_cert, sep="", file=file, flush=True)
        security.file = file.name
        try:
            cluster = JobQueueCluster(job_cls=job, **_arguments(settings, logs, security))
        except RuntimeError as error:
            raise InputError(f"Check `interface` and `host` under [cluster]. {error}") from error
        with cluster:
            jobs = Jobs(cluster, min(settings.jobs, -(-tasks // (settings.workers or 1))), logs)
            jobs.submit([])
            console.print(f"Jobs submitted: {jobs.count}. Logs: {logs}", soft_wrap=True)
            yield jobs
    shutil.rmtree(logs, ignore_errors=True)

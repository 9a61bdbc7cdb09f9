"""A dask scheduler in this process, whose workers are SLURM or PBS jobs."""

import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import dask
from dask_jobqueue.core import Job
from dask_jobqueue.pbs import PBSJob
from dask_jobqueue.slurm import SLURMJob
from distributed import Scheduler, Security, SpecCluster

from skysieve.config.cluster import Cluster
from skysieve.errors import InputError, WorkerError
from skysieve.progress import console

DIRECTIVES = {"slurm": ["-o /dev/null"], "pbs": ["-V", "-j oe", "-o /dev/null"]}
"""Jobs inherit the environment. Their log is named in the script's body, where it can be quoted."""

HTTP = "127.0.0.1:0"  # dask always starts HTTP servers, by default on every interface
LOST_S = 60.0  # a job has ended when its workers have been gone for this long
MAX_ROUNDS = 3  # of jobs that end with no task finished

BAD_REQUEST = re.compile("invalid|illegal|unknown|unrecognized|violates|configuration", re.I)
"""How SLURM and PBS word the refusal of a job's settings, as against a fault of their own."""


def _job_options(settings: Cluster, logs: Path, certificate: str) -> dict[str, Any]:
    # dask-jobqueue pastes every value into the script, so the paths are quoted here.
    tls = [f"--tls-{part} {shlex.quote(certificate)}" for part in ("ca-file", "cert", "key")]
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
            *(dask.config.get(f"jobqueue.{settings.kind}.job-script-prologue", None) or []),
        ],
        "python": shlex.quote(sys.executable),
        # dask counts the pages of mapped files as memory, and would pause a worker for them.
        "worker_extra_args": ["--memory-limit 0 --no-dashboard --dashboard-address", HTTP, *tls],
        "interface": settings.interface,
        "protocol": "tls",
    }


class Jobs:
    """Keeps `wanted` jobs in the queue. dask's `adapt` replaces only jobs of a single worker."""

    def __init__(self, cluster: Any, new_job: Callable[..., Job], wanted: int, logs: Path) -> None:
        self.cluster, self.new_job, self.wanted, self.logs = cluster, new_job, wanted, logs
        self.names = map("job{}".format, count())
        self.submitted: dict[str, Job] = {}
        self.last_seen: dict[str, float] = {}
        self.finished = 0
        self.ended = 0  # jobs, since a task last finished

    def top_up(self) -> None:
        while len(self.submitted) < self.wanted:
            job = self.new_job(self.cluster.scheduler_address, name=next(self.names))
            try:
                self.cluster.sync(job.start)
            except (RuntimeError, ValueError) as error:
                reason = str(error).rpartition("stderr:")[2].strip()
                kind = InputError if BAD_REQUEST.search(reason) else WorkerError
                raise kind(f"The queue refused a job: {reason}") from None
            self.submitted[job.name] = job

    def _check_startup(self) -> None:
        """Stop if the jobs fail as they start, which would look like a wait in the queue."""
        if len(ended := sorted(self.logs.glob("*.ended"))) >= min(self.wanted, MAX_ROUNDS):
            log = ended[0].with_suffix(".log")
            last = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            raise WorkerError(f"The jobs end before their workers join. {log} ends with: {last}")

    def replace_ended(self, finished: int) -> None:
        """Submit a job for each that has ended. `finished` counts the tasks so far."""
        now = time.monotonic()
        present = {worker.partition("-")[0] for worker in self.cluster.observed}
        self.last_seen |= dict.fromkeys(present & self.submitted.keys(), now)
        if not (self.last_seen or self.ended or finished):
            self._check_startup()
        if finished > self.finished:
            self.finished, self.ended = finished, 0
        for name in [name for name, seen in self.last_seen.items() if now - seen > LOST_S]:
            self.ended += 1
            if self.ended >= MAX_ROUNDS * self.wanted:
                raise WorkerError(
                    f"{self.ended} jobs ended before the next task did. Raise `walltime` or "
                    f"`memory_gb`, and see the logs in {self.logs}. What was finished is kept."
                )
            console.print("A job has ended, and is submitted again.")
            del self.last_seen[name]
            self.cluster.sync(self.submitted.pop(name).close)
        self.top_up()

    def close(self) -> None:
        for job in self.submitted.values():
            self.cluster.sync(job.close)


def _start_scheduler(settings: Cluster, security: Security) -> SpecCluster:
    options: dict[str, Any] = {"protocol": "tls", "security": security, "dashboard_address": HTTP}
    options |= {"host": settings.host} if settings.host else {"interface": settings.interface}
    scheduler = {"cls": Scheduler, "options": options | {"dashboard": False}}
    try:
        return SpecCluster(scheduler=scheduler, security=security, silence_logs="error")
    except RuntimeError as error:
        raise InputError(f"Check `interface` and `host` under [cluster]. {error}") from error


@contextmanager
def open_jobs(settings: Cluster, tasks: int, logs: Path) -> Iterator[Jobs]:
    """Submit jobs for `tasks` tasks. They must see `logs`, which is kept only on failure."""
    job_class: Any = SLURMJob if settings.kind == "slurm" else PBSJob
    logs = logs.absolute()
    if not shutil.which(command := job_class.submit_command):
        raise InputError(f'[cluster] has kind = "{settings.kind}", but there is no {command} here.')
    if "\n" in str(logs):  # dask would take the certificate's path for its text
        raise InputError(f"Jobs cannot use a folder with a line break in its name: {str(logs)!r}.")
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True, exist_ok=True)
    security = Security.temporary()  # each side refuses a peer that lacks this certificate
    with (
        tempfile.NamedTemporaryFile("w", dir=logs, suffix=".pem") as file,  # for its owner alone
        dask.config.set({"distributed.scheduler.http.routes": []}),
        _start_scheduler(settings, security) as cluster,
    ):
        print(security.tls_worker_key, security.tls_worker_cert, sep="", file=file, flush=True)
        new_job = partial(job_class, **_job_options(settings, logs, file.name))
        wanted = min(settings.jobs, -(-tasks // (settings.workers or 1)))
        with closing(Jobs(cluster, new_job, wanted, logs)) as jobs:
            jobs.top_up()
            console.print(f"Jobs submitted: {wanted}. Logs: {logs}", soft_wrap=True)
            yield jobs
    shutil.rmtree(logs, ignore_errors=True)

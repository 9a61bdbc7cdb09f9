"""Where simulations and fixed statistics are computed."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_serializer, model_validator

from skysieve.config.sections import Positive, Section

MAX_WORKERS = 1024
MAX_JOBS = 1000

_QUEUED = {"jobs", "workers", "memory_gb", "walltime", "queue", "account", "options"}
_QUEUED |= {"interface", "host", "wait_hours"}
KEYS = {
    "local": {"workers"},
    "scheduler": {"address", "wait_hours"},
    "slurm": _QUEUED,
    "pbs": _QUEUED,
}


def _like(pattern: str, wanted: str) -> AfterValidator:
    """Text for a job script must match `pattern`, so that it cannot start a command."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"this must be {wanted}, not {text[:60]!r}")
        return text

    return AfterValidator(check)


Word = Annotated[str, _like(r"\w[\w.,:@+/-]{0,199}", "one word of letters, digits and _.,:@+/-")]
Time = Annotated[str, _like(r"\d{1,4}:[0-5]\d:[0-5]\d", 'a time like "02:00:00"')]
Option = Annotated[str, _like(r"-[ -~]{1,500}", 'one line like "--constraint=cpu"')]
Address = Annotated[str, _like(r"(tcp|tls)://[\w.:\[\]-]+:\d{1,5}", 'like "tls://HOST:8786"')]


class Cluster(Section):
    """The workers. No result depends on them."""

    kind: Literal["local", "scheduler", "slurm", "pbs"] = "local"
    """This machine, a running dask scheduler, or a queue of jobs."""
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    """The number of processes on this machine: by default, as many cores as speed up the work. A
    queue requires it, as the number in each job."""
    address: Address | None = None
    """The address of a running scheduler, like `"tls://HOST:8786"`."""
    jobs: Annotated[int, Field(ge=1, le=MAX_JOBS)] = 1
    """The most jobs in the queue at a time."""
    memory_gb: Annotated[Positive, Field(le=10**5)] | None = None
    """The memory of each job. A queue requires it."""
    walltime: Time = "02:00:00"
    """The time limit of each job, as hours:minutes:seconds. It must exceed one task's time."""
    queue: Word | None = None
    """The queue or partition. By default, the site's."""
    account: Word | None = None
    """The account to charge. By default, the site's."""
    options: Annotated[list[Option], Field(max_length=64)] = []
    """More `#SBATCH` or `#PBS` lines, like `"--constraint=cpu"`."""
    interface: Word | None = None
    """The one network that workers and scheduler listen on, like `"ib0"`. A queue requires it."""
    host: Word | None = None
    """The scheduler's address on that network, if its machine names the interface differently."""
    wait_hours: Positive = 24.0
    """How long to wait for a worker from a queue or a scheduler."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if unused := self.model_fields_set - KEYS[self.kind] - {"kind"}:
            raise ValueError(f'kind = "{self.kind}" has no use for `{min(unused)}`')
        if self.kind == "scheduler" and not self.address:
            raise ValueError('give the scheduler\'s `address`, like "tls://HOST:8786"')
        if self.kind in ("slurm", "pbs"):
            if not (self.workers and self.memory_gb):
                raise ValueError("give the `workers` and the `memory_gb` of each job")
            if not self.interface:  # without one, dask's workers listen on every network
                raise ValueError('name the network `interface` that the jobs use, like "ib0"')
        return self

    @model_serializer
    def _nothing(self) -> dict[str, Any]:
        """Results do not depend on the workers, so a run's records and hashes leave them out."""
        return {}

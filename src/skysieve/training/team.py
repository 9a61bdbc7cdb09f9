"""Data-parallel training, by the processes that torchrun or srun starts together."""

import os
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, distributed

from skysieve.devices import HOST, choose
from skysieve.errors import InputError, WorkerError
from skysieve.progress import console

if TYPE_CHECKING:
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import DDPStrategy

T = TypeVar("T")
MIN_LOCAL_BATCH = 16
JOIN_TIMEOUT = timedelta(minutes=5)  # for every process to start
WORK_TIMEOUT = timedelta(days=20)  # the others wait while rank 0 simulates, measures and reports


class Team:
    """A process group: each takes a share of every batch, and only rank 0 writes files."""

    def __init__(self, device: torch.device = HOST, fabric: "Fabric | None" = None) -> None:
        self.device = device
        self.fabric = fabric  # None for a single process
        self.rank, self.size = (fabric.global_rank, fabric.world_size) if fabric else (0, 1)
        self.leads = self.rank == 0

    def alone(self) -> "Team":
        return Team(self.device)

    def batch(self, wanted: int) -> int:
        """The global batch size, raised if a process's share would be too small to normalise."""
        return max(wanted, MIN_LOCAL_BATCH * self.size) if self.fabric else wanted

    def share(self, values: np.ndarray) -> np.ndarray:
        """This process's rows. If there are too few to go round, some are used twice."""
        return values[self.rank % len(values) :: self.size]

    def own(self, rng: np.random.Generator) -> np.random.Generator:
        """This process's independent child of a generator that all the processes share."""
        return rng.spawn(self.size)[self.rank] if self.fabric else rng

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace tensors of one dtype by their means over the processes, in one all-reduce."""
        if self.fabric and tensors:
            total = self.fabric.all_reduce(torch.cat([x.reshape(-1) for x in tensors]))
            assert isinstance(total, Tensor)
            for x, mean in zip(tensors, total.split([x.numel() for x in tensors]), strict=True):
                x.copy_(mean.view(x.shape))

    def mean(self, values: Sequence[float]) -> list[float]:
        x = torch.tensor(values, dtype=torch.float64)
        self.average([x])
        return x.tolist()

    def barrier(self) -> None:
        if self.fabric:
            self.fabric.barrier()

    def decide(self, subject: str, question: Callable[[], bool]) -> bool:
        """Broadcast rank 0's answer to `question`, after checking that all have one `subject`."""
        check = float(zlib.crc32(subject.encode()))
        answer, theirs = self.mean([self.leads and question(), check])
        if abs(theirs - check) > 1e-3:
            raise InputError(
                f"The {self.size} processes that were started together train one network, but "
                f"they differ on {subject}. Give each the same analysis and folder."
            )
        return answer > 0

    def in_turn(self, work: Callable[[], T]) -> T:
        """Call `work` in one process after another, in order of rank."""
        for rank in range(self.size):
            if rank == self.rank:
                result = work()
            self.barrier()
        return result


ALONE = Team()


def _in_interactive_shell() -> bool:
    """Whether this command was typed in `srun -n 4 --pty bash`, and so runs once, not four times.

    A further srun from that shell inherits SLURM_PTY_PORT. Each of its tasks is either this
    process, or a wrapper around it whose input is srun's pipe and not a terminal.
    """
    task = os.environ.get("SLURM_TASK_PID")
    return (
        "SLURM_PTY_PORT" in os.environ
        and task != str(os.getpid())
        and not Path(f"/proc/{task}/fd/0").is_fifo()
    )


def _launched(device: torch.device) -> "Fabric | None":
    """A Fabric if torchrun or an srun step (not a mere allocation) started several processes."""
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    size = int(os.environ.get("WORLD_SIZE" if by_torchrun else "SLURM_STEP_NUM_TASKS", 1))
    if size == 1 or (not by_torchrun and _in_interactive_shell()):
        return None
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
    from lightning_fabric.strategies import DDPStrategy

    nodes = int(os.environ["GROUP_WORLD_SIZE" if by_torchrun else "SLURM_STEP_NUM_NODES"])
    if size % nodes or (device != HOST and size // nodes > torch.cuda.device_count()):
        raise InputError(
            f"{size} processes on {nodes} nodes: every node needs the same number, and each "
            "process must see all its node's GPUs, with one for itself."
        )
    if not by_torchrun:  # Fabric insists on it, and on its being the step's
        os.environ["SLURM_NTASKS_PER_NODE"] = str(size // nodes)
    launcher = TorchElasticEnvironment() if by_torchrun else SLURMEnvironment(auto_requeue=False)
    strategy = DDPStrategy(cluster_environment=launcher, timeout=WORK_TIMEOUT)
    return Fabric(
        accelerator=device.type, strategy=strategy, devices=size // nodes, num_nodes=nodes
    )


def _connect(fabric: "Fabric") -> None:
    """Launch `fabric` once all processes have started, since its only timeout is WORK_TIMEOUT."""
    launcher = cast("DDPStrategy", fabric.strategy).cluster_environment
    assert launcher is not None
    rank, size = launcher.global_rank(), launcher.world_size()
    host, port = launcher.main_address, launcher.main_port
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    try:
        store, *_ = next(distributed.rendezvous("env://", rank, size, timeout=JOIN_TIMEOUT))
        store.set(f"skysieve/{rank}", "started")
        store.wait([f"skysieve/{i}" for i in range(size)], JOIN_TIMEOUT)
    except distributed.DistError as error:
        raise WorkerError(
            f"This is process {rank} of {size}, but they did not all meet at {host}:{port} within "
            f"{JOIN_TIMEOUT.total_seconds() / 60:g} minutes ({error}). Start the same command in "
            "every task, or start one task alone with `srun --ntasks 1`."
        ) from None
    fabric.launch()  # while `store` lives, since they share its port


def joined(device: str) -> Team:
    """Join the process group that this process was started in, on "auto", "cpu" or "cuda"."""
    chosen = choose(device)
    if (fabric := _launched(chosen)) is None:
        return Team(chosen)
    if distributed.is_initialized():  # by an earlier run of this process
        fabric.launch()
    else:
        _connect(fabric)
    console.quiet = not fabric.is_global_zero
    return Team(fabric.device, fabric)

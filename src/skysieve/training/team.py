"""The processes that train one network together, as torchrun or srun starts them."""

import os
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import HOST, choose
from skysieve.errors import InputError
from skysieve.progress import console

if TYPE_CHECKING:
    from lightning_fabric import Fabric

T = TypeVar("T")
LEAST_SHARE = 16
PATIENCE = timedelta(days=20)
"""The others wait while the leader simulates, measures and reports."""


class Team:
    """Each process takes a share of every batch. The first leads: it alone writes files.

    Without `fabric`, it is one process.
    """

    def __init__(self, device: torch.device = HOST, fabric: "Fabric | None" = None) -> None:
        self.device, self.fabric = device, fabric
        self.rank, self.size = (fabric.global_rank, fabric.world_size) if fabric else (0, 1)
        self.leads = self.rank == 0

    def alone(self) -> "Team":
        return Team(self.device)

    def batch(self, wanted: int) -> int:
        """Each process normalises its own share, and a small one would pass on little gradient."""
        return max(wanted, LEAST_SHARE * self.size) if self.fabric else wanted

    def share(self, values: np.ndarray) -> np.ndarray:
        """This process's rows. If there are too few to go round, some are used twice."""
        return values[self.rank % len(values) :: self.size]

    def own(self, rng: np.random.Generator) -> np.random.Generator:
        """A stream that differs between the processes, from one that does not."""
        return rng.spawn(self.size)[self.rank] if self.fabric else rng

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of these, which share a type, by its mean over the processes."""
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
        """The leader's answer. Every process must have the same `subject`."""
        check = float(zlib.crc32(subject.encode()))
        answer, theirs = self.mean([self.leads and question(), check])
        if abs(theirs - check) > 1e-3:
            raise InputError(
                f"The {self.size} processes that were started together train one network, but "
                f"they differ on {subject}. Give each the same analysis and folder."
            )
        return answer > 0

    def in_turn(self, work: Callable[[], T]) -> T:
        """One process after another, from the leader on."""
        for rank in range(self.size):
            if rank == self.rank:
                result = work()
            self.barrier()
        return result


ALONE = Team()


def _launched(device: torch.device) -> "Fabric | None":
    """An allocation of many tasks is not enough: it is a step of srun that starts them."""
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    size = int(os.environ.get("WORLD_SIZE" if by_torchrun else "SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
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
    strategy = DDPStrategy(cluster_environment=launcher, timeout=PATIENCE)
    return Fabric(
        accelerator=device.type, strategy=strategy, devices=size // nodes, num_nodes=nodes
    )


def joined(device: str) -> Team:
    """The team that this process was started in, on the `device` that the user chose."""
    chosen = choose(device)
    if (fabric := _launched(chosen)) is None:
        return Team(chosen)
    fabric.launch()
    console.quiet = not fabric.is_global_zero
    return Team(fabric.device, fabric)

"""Variational mutual information maximisation (VMIM): train a compressor with a posterior head.

The loss is -log q(u | F(x, cut), cut), with a fresh cut for each field (Akhmetzhanova et al. 2025,
eq. 1). u are the standardised parameters, F is the compressor and q is the head.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.io.fields import ReadAhead
from skysieve.parameters.resampling import Resampler
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.simulations import Simulations
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream
from skysieve.summaries.compressor import Compressor
from skysieve.training.loop import Schedule, fit

CUT_AT_ONCE = 16


class VMIMModel(nn.Module, ABC):
    """The weights that VMIM trains."""

    @abstractmethod
    def forward(self, linear: Tensor, g: Tensor | None, context: Tensor) -> Tensor:
        """Summaries t (n, size), from linear summaries, preprocessed fields g, and cuts."""

    @abstractmethod
    def log_prob(self, u: Tensor, t: Tensor, context: Tensor) -> Tensor:
        """log q(u | t, cut), shape (n,)."""


@dataclass(frozen=True)
class Phase:
    """One training of the model, which starts from the result of the one before."""

    name: str
    schedule: Schedule
    batch: int
    chunk: int
    """The fields that pass through the network at once. Their gradients add up to a batch's."""
    reads_fields: bool
    validation_size: int
    rate_of: Callable[[str], float] = lambda weight: 1.0
    """Scales the learning rate of a weight, by its name."""
    least_gain: float | None = None
    """The phase is undone unless the validation loss falls by this many nats."""

    @property
    def label(self) -> str:
        return f"training {'the' if self.reads_fields else 'on the'} {self.name}"


Chunk = tuple[np.ndarray, Tensor, Tensor | None, Tensor]
"""Some rows of a batch, and the model's three inputs for them."""


class VMIMCompressor(Compressor):
    """A compressor that is trained by VMIM. A subclass gives the `model` and its `phases`."""

    distributed = True
    model: VMIMModel

    @abstractmethod
    def phases(self, job: Job) -> list[Phase]: ...

    def context(self, cut: np.ndarray) -> Tensor:
        """Cuts (n, n_probes) as the model sees them."""
        return self.statistics.context(cut)

    def linear_input(self, data: FieldSet, cut: np.ndarray) -> Tensor:
        return torch.from_numpy(self.linear.select(self.linear(data), cut))

    def training_input(self, x: Tensor, cut: np.ndarray, rng: np.random.Generator) -> Tensor:
        """`network_input`, with data augmentation."""
        return self.design.cuts.geometry.augment(self.network_input(x, cut), rng)

    def targets(self, theta: np.ndarray) -> np.ndarray:
        """The parameters (n, d) in the head's coordinates."""
        return self.design.frame.standardise(theta)

    def training_weights(self, simulations: Simulations) -> np.ndarray:
        """They ignore the stated prior, so that a new prior needs no new compressor."""
        return simulations.flat_weights

    def draw_cuts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self.design.cuts.draw(n, rng)

    def validation_cuts(self, n: int) -> np.ndarray:
        return self.draw_cuts(n, stream(self.design.seed, "validation cuts"))

    def draw_rows(self, pool: Resampler, n: int, rng: np.random.Generator, step: int) -> np.ndarray:
        return pool.draw(n, rng)

    @torch.no_grad()
    def _summarise(
        self, model: VMIMModel, data: FieldSet, cuts: np.ndarray, reads: bool, label: str | None
    ) -> Tensor:
        out, every = torch.empty(*cuts.shape[:2], self.size), np.arange(len(data))
        device = self.design.cuts.geometry.device
        for part in data.fields.batches(label, every, device) if reads else [every]:
            x = data.fields.tensor(data.rows[part], device) if reads else None
            some = data.take(part)
            for j, cut in enumerate(cuts[part].swapaxes(0, 1)):
                g = None if x is None else self.network_input(x, cut)
                out[part, j] = model(self.linear_input(some, cut), g, self.context(cut)).cpu()
        return out

    def compress(self, data: FieldSet, cuts: np.ndarray) -> np.ndarray:
        if self.linear in self.inputs and not data.simulated:
            self.linear(data)  # for all the fields at once
        return self._summarise(self.model, data, cuts, self.is_slow, "compressing fields").numpy()

    def validation_batch(
        self, job: Job, size: int, reads: bool
    ) -> Callable[[VMIMModel], tuple[Tensor, Tensor, Tensor]]:
        """(u, t, context) of this process's share of `size` validation fields, for any model."""
        simulations, validation = job.simulations, job.simulations.split.validation
        rows = Resampler(validation, self.training_weights(simulations)[validation]).systematic(
            size
        )
        cut = self.validation_cuts(size)
        data, cut = simulations.take(job.team.share(rows)), job.team.share(cut)
        u = torch.from_numpy(self.targets(simulations.theta[data.rows]))
        return lambda model: (
            u,
            self._summarise(model, data, cut[:, None], reads, None)[:, 0],
            self.context(cut),
        )

    def batches(
        self, job: Job, phase: Phase, label: str
    ) -> Callable[[np.random.Generator, int], Iterator[tuple[Chunk, int]]]:
        """For a step, this process's chunks of the batch, each with the size of its share."""
        simulations, team, training = job.simulations, job.team, job.simulations.split.training
        pool = Resampler(training, self.training_weights(simulations)[training])
        read = ReadAhead(simulations.fields, self.design.cuts.geometry.device)
        size = max(phase.chunk, CUT_AT_ONCE)

        def pieces(rng: np.random.Generator, step: int) -> list[tuple[np.ndarray, np.ndarray]]:
            """The rows and their cuts, in pieces that are read and cut at once."""
            rows = team.share(self.draw_rows(pool, phase.batch, rng, step))
            cut = team.share(self.draw_cuts(phase.batch, rng))
            return [(rows[i : i + size], cut[i : i + size]) for i in range(0, len(rows), size)]

        def chunks(rng: np.random.Generator, step: int) -> Iterator[tuple[Chunk, int]]:
            now, rng, following = pieces(rng, step), team.own(rng), []
            count = sum(len(rows) for rows, _ in now)
            if phase.reads_fields:
                following = [
                    *now[1:],
                    pieces(stream(self.design.seed, label, step + 1), step + 1)[0],
                ]
            for i, (rows, cut) in enumerate(now):
                linear = self.linear_input(FieldSet(simulations.fields, rows, True), cut)
                g = (
                    self.training_input(read(rows, following[i][0]), cut, rng)
                    if following
                    else None
                )
                context = self.context(cut)
                for part in (slice(j, j + phase.chunk) for j in range(0, len(rows), phase.chunk)):
                    inputs = linear[part], None if g is None else g[part], context[part]
                    yield (rows[part], *inputs), count

        return chunks

    def train_phase(self, job: Job, phase: Phase, checkpoint: Path) -> np.ndarray:
        chunks, u = self.batches(job, phase, phase.label), self.targets(job.simulations.theta)
        held = self.validation_batch(job, phase.validation_size, phase.reads_fields)

        def loss(model: VMIMModel, rng: np.random.Generator, step: int) -> Iterator[Tensor]:
            for (rows, linear, g, context), count in chunks(rng, step):
                t = model(linear, g, context)
                yield -model.log_prob(torch.from_numpy(u[rows]), t, context).sum() / count

        def validate(model: VMIMModel) -> float:
            log_q = model.log_prob(*held(model)).mean().nan_to_num(-torch.inf)
            return -job.team.mean([log_q.item()])[0]

        before = {key: value.clone() for key, value in self.model.state_dict().items()}
        history = fit(
            self.model,
            loss,
            validate,
            phase.schedule,
            seed=self.design.seed,
            stage=phase.label,
            checkpoint=checkpoint,
            rate_of=phase.rate_of,
            team=job.team,
        )
        gain = history[0, 2] - np.nanmin(history[:, 2])
        if phase.least_gain is not None and gain < phase.least_gain:
            self.model.load_state_dict(before)
        return history

    def train(self, job: Job, files: StageFiles) -> dict[str, Any]:
        """Run each phase. Returns their histories, by name."""
        return {
            phase.name: self.train_phase(
                job, phase, files.checkpoints / f"{phase.name}.safetensors"
            )
            for phase in self.phases(job)
        }

    def fit(self, job: Job, files: StageFiles) -> Notes:
        histories = self.train(job, files)
        if job.team.leads:
            files.write_weights("weights", self.model)
        return {"histories": histories}

    def load(self, files: StageFiles) -> None:
        files.read_weights("weights", self.model)

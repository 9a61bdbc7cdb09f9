"""Summaries from two generative models of uncut flat maps.

Neither model sees a true parameter, so one of each serves all the folds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import like
from skysieve.geometry import Flat
from skysieve.parameters.resampling import Resampler
from skysieve.progress import track
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.split import FOLDS
from skysieve.stage import Job, Stage
from skysieve.store.files import RowWriter
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.autoregressive import PixelModel, PixelModels
from skysieve.summaries.emulator import degree_for, polynomials
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.preprocessing import Scaling
from skysieve.summaries.regression import relevance_regression
from skysieve.summaries.trenf import TRENF
from skysieve.training.loop import M, Schedule, fit

STEPS, FLOW_PIXELS, MODEL_PIXELS, MAX_BATCH = 500, 2**16, 2**14, 64
"""The training steps, and about how many pixels each model sees in one."""

FARTHEST = 4.0
"""An estimate is drawn in to this many of the simulations' standard deviations."""


def has_field_models(design: Design) -> bool:
    """The user's own network takes their place."""
    is_built_in = design.statistics is True and design.own.network is None
    return is_built_in and isinstance(design.cuts.geometry, Flat)


@dataclass(frozen=True)
class Refinement:
    """The step from an estimate to the parameters: a polynomial, plus others times the scores.

    The latter stand for the inverse of the Fisher matrix.
    """

    scaling: Scaling
    degrees: np.ndarray
    weights: np.ndarray
    """(members, n_terms, d)."""

    def _terms(self, start: np.ndarray, scores: np.ndarray) -> np.ndarray:
        alone, factors = (polynomials(start.astype(float), degree) for degree in self.degrees)
        steps = factors[:, :, None] * self.scaling(scores)[:, None]
        return np.hstack([alone, steps.reshape(len(start), -1)])

    @classmethod
    def fit(cls, start: np.ndarray, scores: np.ndarray, u: np.ndarray, weights: np.ndarray) -> Self:
        """From arrays (n, d), and each member's `weights` (members, n) of their rows."""
        n, d = u.shape
        degrees = np.array([degree_for(d, n / 20, 3), degree_for(d, n / 20 / d, 2)])
        unfitted = cls(Scaling.fit(scores), degrees, np.empty(0))
        x, each = unfitted._terms(start, scores), []
        for w in weights:
            root = np.sqrt(w[w > 0] / w[w > 0].mean())[:, None]
            each.append(relevance_regression(x[w > 0] * root, (u - start)[w > 0] * root)[0])
        return replace(unfitted, weights=np.array(each))

    def __call__(self, start: np.ndarray, scores: np.ndarray, member: int) -> np.ndarray:
        return np.asarray(start + self._terms(start, scores) @ self.weights[member])


class FieldModels(Stage):
    """It gives each field its Fisher vectors, and an estimate that the flow has refined.

    The flow is conditioned on the `linear` estimate of the parameters. Its score there, the
    gradient of the log likelihood, says how to correct that estimate. A regression for each member
    learns the step from the two alone. Beside the statistics, it could tell from an out-of-fold
    estimate what the other folds' parameters were.
    """

    name = "field_models"
    fisher: np.ndarray
    scores: np.ndarray
    """A row of each for every simulated field. Its scores are at its out-of-fold estimate."""
    refinement: Refinement
    scaling: Scaling
    """Of the Fisher vectors."""

    def __init__(self, linear: LinearCompression) -> None:
        super().__init__(linear.design, linear)
        geometry, channels = self.design.cuts.geometry, self.design.channels
        assert isinstance(geometry, Flat)
        self.linear, self.geometry = linear, geometry
        self.preprocessing = linear.statistics.fixed.preprocessing
        with seeded_torch(self.design.seed, "field models' initial weights"):
            self.flow = TRENF(geometry.grid, channels, linear.d)
            self.pixel_models = PixelModels(
                PixelModel(geometry.grid.shape) for _ in range(channels)
            )
        self.batch = int(np.clip(FLOW_PIXELS // math.prod(geometry.grid.shape), 1, MAX_BATCH))
        observed = geometry.observed(geometry.grid, math.inf)
        self.pixels = np.flatnonzero(np.ones(geometry.grid.shape) if observed is None else observed)

    def settings(self, job: Job) -> list[Any]:
        """Not the stated prior."""
        return [job.steps]

    def _read(self, data: FieldSet, part: np.ndarray) -> Tensor:
        """Rescaled fields, on the periodic grid."""
        x = self.preprocessing.rescale(data.fields.tensor(data.rows[part], self.geometry.device))
        return self.geometry.embed(x, torch.tensor(math.inf))

    def _preprocessed(self, x: Tensor) -> Tensor:
        g: Tensor = self.preprocessing(x)
        return g.clamp(-1e3, 1e3).float()

    def _start(self, data: FieldSet, member: int | None) -> np.ndarray:
        """The uncut estimates (n, d) to refine. A simulation's is always out of fold."""
        linear = self.linear
        t = linear.stored[data.rows] if data.simulated else linear(data.for_member(member))
        return np.nan_to_num(t[:, -1, : linear.d]).clip(-FARTHEST, FARTHEST)

    def _each_batch(
        self, data: FieldSet, measure: Callable[[np.ndarray], Tensor], label: str | None = None
    ) -> Iterator[np.ndarray]:
        starts = range(0, len(data), self.batch)
        for start in track(starts, label or "", label is None):
            part = np.arange(start, min(start + self.batch, len(data)))
            yield measure(part).nan_to_num().numpy(force=True)

    def _fisher(self, data: FieldSet, part: np.ndarray) -> Tensor:
        return self.pixel_models.fisher_vectors(
            self._preprocessed(self._read(data, part)), self.pixels
        )

    @torch.enable_grad()
    def _scores(self, data: FieldSet, start: np.ndarray, part: np.ndarray) -> Tensor:
        x = self._read(data, part)
        u = like(x, start[part]).requires_grad_()
        return torch.autograd.grad(self.flow.log_prob(x, u, self.preprocessing).sum(), u)[0]

    def _train(self, job: Job, files: StageFiles, data: FieldSet) -> None:
        start, weights = self._start(data, None), job.simulations.flat_weights[data.rows]
        pool = Resampler(np.arange(len(data)), weights)

        def of_flow(flow: TRENF, rng: np.random.Generator) -> Tensor:
            x = self._read(data, part := pool.draw(self.batch, rng))
            return -flow.log_prob(x, like(x, start[part]), self.preprocessing).sum() / x.numel()

        def of_pixels(models: PixelModels, rng: np.random.Generator) -> Tensor:
            g = self._preprocessed(self._read(data, pool.draw(self.batch, rng)))
            return models.loss(g, rng.choice(self.pixels, MODEL_PIXELS // len(g)), rng)

        def train(name: str, model: M, loss: Callable[[M, Any], Tensor], rate: float) -> None:
            steps, seed = min(STEPS, job.steps or STEPS), self.design.seed
            fit(
                model,
                lambda model, rng, step: loss(model, rng),
                lambda model: loss(model, stream(seed, "field models' check")).item(),
                Schedule(steps, rate, weight_decay=0.0, interval=max(1, steps // 4)),
                seed=seed,
                stage=f"training the {name}",
                checkpoint=files.checkpoints / f"{name}.safetensors",
            )

        self.flow.start(self._preprocessed(self._read(data, pool.systematic(2 * self.batch))))
        train("flow", self.flow, of_flow, 0.03)
        train("pixel model", self.pixel_models, of_pixels, 0.01)
        files.write_weights("flow", self.flow)
        files.write_weights("pixel_model", self.pixel_models)

    def fit(self, job: Job, files: StageFiles) -> None:
        simulations, rows = job.simulations, self.linear.fitting_rows(job.simulations)
        training, every = FieldSet(simulations.fields, rows, True), np.arange(len(simulations.fold))
        self._train(job, files, training)
        for name, size in ("scores", self.linear.d), ("fisher", self.size):
            with RowWriter(files.table(name), (len(every), size), "<f4", self.batch) as writer:
                rest = FieldSet(simulations.fields, every[writer.done :], True)
                scores = partial(self._scores, rest, self._start(rest, None))
                measure = scores if name == "scores" else partial(self._fisher, rest)
                for values in self._each_batch(rest, measure, f"measuring the {name}"):
                    writer.append(values)
        scores, fisher = (files.read_table(name)[rows] for name in ("scores", "fisher"))
        u = self.design.frame.standardise(simulations.theta[rows])
        others = simulations.fold[rows] != np.arange(FOLDS)[:, None]
        start, weights = self._start(training, None), others * simulations.flat_weights[rows]
        files.write("refinement", Refinement.fit(start, scores, u, weights))
        files.write("scaling", Scaling.fit(fisher))

    def load(self, files: StageFiles) -> None:
        files.read_weights("flow", self.flow)
        files.read_weights("pixel_model", self.pixel_models)
        self.scores, self.fisher = files.read_table("scores"), files.read_table("fisher")
        self.refinement = files.read("refinement", Refinement)
        self.scaling = files.read("scaling", Scaling)

    @property
    def size(self) -> int:
        """Of `features`."""
        return self.design.channels * PixelModel.size

    def features(self, data: FieldSet) -> np.ndarray:
        """Standardised Fisher vectors (n, size)."""

        def measure() -> np.ndarray:
            return np.concatenate([*self._each_batch(data, partial(self._fisher, data))])

        values = self.fisher[data.rows] if data.simulated else data.once(self, measure)
        return self.scaling(values)

    def refined(self, data: FieldSet, member: int) -> np.ndarray:
        """One member's estimates (n, d) from the uncut fields."""
        start = self._start(data, member)
        each = self._each_batch(data, partial(self._scores, data, start))
        scores = self.scores[data.rows] if data.simulated else np.concatenate([*each])
        return self.refinement(start, scores, member)

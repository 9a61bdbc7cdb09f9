"""Neural posterior estimation (NPE): a cross-fitted ensemble of mixture density networks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import beside, like
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.posterior import Posterior
from skysieve.parameters.priors import NORMAL_EDGE, Prior
from skysieve.parameters.resampling import rows_for_members
from skysieve.simulations.split import FOLDS
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.cross_fitted import CrossFittedCompressor
from skysieve.summaries.heads import TruncatedMDN, TruncatedMixture
from skysieve.training.loop import Schedule, fit, weight_decay

COMPONENTS, BATCH, VALIDATION_DRAWS = 4, 128, 3000
MAX_FIELDS, PAIRS, MAX_CUTS = 100000, 80000, 32
CHUNK = 2**14
"""The points that are drawn or evaluated at once."""

DIVIDED_OUT = 0.97
"""Of a flat prior's precision. All of it would leave an unmeasured parameter no Gaussian."""

WORST = 30.0
"""No validation field's loss counts for more than this many nats above the median."""


def without_flat_priors(roots: np.ndarray, is_flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gaussians that, once truncated, have a regression's mean and its errors' Cholesky `roots`.

    The regression has already shrunk its estimates towards the middle of a flat prior, as a unit
    normal would. Truncation would do that again, so the unit normal is divided out.

    Returns:
        The matrices (..., d, d) that take an estimate to its Gaussian's centre, and its root.
    """
    variances, axes = np.linalg.eigh(roots @ roots.swapaxes(-1, -2))
    precision = axes / variances.clip(1e-12, 1)[..., None, :] @ axes.swapaxes(-1, -2)
    covariance = np.linalg.inv(precision - DIVIDED_OUT * np.diag(is_flat))
    return covariance @ precision, np.linalg.cholesky(covariance)


class MixturePosterior(Posterior):
    """Posteriors that are the `mixtures` (n,), in the prior's coordinates."""

    def __init__(self, prior: Prior, cut: np.ndarray, mixtures: TruncatedMixture) -> None:
        super().__init__(prior, cut)
        self.mixtures = mixtures

    def _in_chunks(self, method: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
        """A method of the mixtures, on arrays (n, m, ...)."""
        n, m = arrays[0].shape[:2]

        def along(rows: slice) -> Iterator[np.ndarray]:
            some = self.mixtures.changed(lambda part: part[rows])
            for j in range(0, m, CHUNK):
                parts = (like(some.sigma, x[rows, j : j + CHUNK].astype(float)) for x in arrays)
                yield method(some, *parts).numpy(force=True)

        step = max(1, CHUNK // m)
        return np.vstack([np.hstack([*along(slice(i, i + step))]) for i in range(0, n, step)])

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(self), size, len(self.prior.names)))
        return self._in_chunks(TruncatedMixture.from_noise, noise, rng.random(noise.shape[:2]))

    def log_density(self, u: np.ndarray) -> np.ndarray:
        return self._in_chunks(TruncatedMixture.log_prob, u)

    def propose(
        self, rows: np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """As the proposal for importance sampling."""
        some = MixturePosterior(
            self.prior, self.cut[rows], self.mixtures.changed(lambda part: part[rows])
        )
        u = some.draw(size, rng)
        return u, some.log_density(u)


class NPE(PosteriorEstimator):
    """q(u | t, cut), fitted to out-of-fold summaries. The simulations must follow the prior."""

    route = "flow"
    compressor: CrossFittedCompressor

    def __init__(self, compressor: CrossFittedCompressor, is_wanted: Callable[[Job], bool]) -> None:
        super().__init__(compressor)
        self.name, self.is_wanted = f"{compressor.linear.prefix}npe", is_wanted
        entries = math.prod(self.design.field_shape) * compressor.passes_entries
        inputs = compressor.size + entries + compressor.statistics.context_size
        with seeded_torch(self.design.seed, "posterior's initial weights"):
            self.model = TruncatedMDN(FOLDS, inputs, self.design.prior.edges, COMPONENTS)

    def check(self, job: Job) -> None:
        """Fields together take the likelihood."""

    def is_needed(self, job: Job) -> bool:
        return self.is_wanted(job)

    def settings(self, job: Job) -> list[Any]:
        return [job.simulations.key, self.design.prior_key, job.steps]

    def _inputs(self, t: np.ndarray, cut: np.ndarray) -> list[Tensor]:
        """Conditions (n, ...), the members' centres (members, n, d), roots, and each cut's root."""
        frame, levels = self.design.frame, self.compressor.linear.levels
        # The summaries change only at the levels, so the networks are told no more.
        level = np.append(0, levels)[np.searchsorted(levels, cut, "right")]
        t = np.nan_to_num(t).clip(-1e4, 1e4)
        c = torch.cat([torch.tensor(t), self.compressor.statistics.context(level)], 1).float()
        estimate = t[:, : len(frame.names)].astype(float)
        centre = (
            self.design.in_prior(estimate) + estimate - estimate.clip(-frame.edges, frame.edges)
        )
        roots, kind = self.compressor.error_roots(cut)
        gains, roots = without_flat_priors(roots, self.design.prior.edges < NORMAL_EDGE)
        centres = np.empty((FOLDS, *centre.shape))
        for i, gain in enumerate(gains):
            centres[:, kind == i] = centre[kind == i] @ gain.swapaxes(1, 2)
        return beside(self.model, c, *map(torch.tensor, (centres, roots, kind)))

    def fit(self, job: Job, files: StageFiles) -> Notes:
        simulations, cuts, seed = job.simulations, self.design.cuts, self.design.seed
        rows, rng = simulations.split.fitted, stream(seed, "npe")
        rows = thin(simulations.inside_prior(rows), simulations.groups, MAX_FIELDS, rng)
        pairs = min(PAIRS * min(len(cuts.probes), 3), BATCH * (job.steps or PAIRS))
        cut = cuts.draw(len(rows) * int(np.clip(pairs // len(rows), 2, MAX_CUTS)), rng)
        cut = cut[: len(rows)] if np.isinf(cut).all() else cut  # there is no other cut
        count = len(cut) // len(rows)
        t = self.compressor(simulations.take(rows), cut.reshape(len(rows), count, -1))
        c, centre, roots, kind = self._inputs(np.concatenate(t), cut)
        u = like(c, self.design.prior.standardise(simulations.theta[rows]).repeat(count, 0)).float()
        centre, roots, member = centre.float(), roots.float(), like(c, np.arange(FOLDS)[:, None])

        def log_q(model: TruncatedMDN, picked: np.ndarray) -> Tensor:
            i = like(c, picked)
            q: TruncatedMixture = model(c[i], centre[member, i], roots[kind[i], member])
            return q.log_prob(u[i][:, :, None])[..., 0]

        weights = thinned_weights(simulations.weights, rows, simulations.groups).repeat(count)
        held = simulations.fold[rows].repeat(count) == np.arange(FOLDS)[:, None]
        training = rows_for_members(weights * ~held)
        validation = rows_for_members(weights * held)(min(VALIDATION_DRAWS, held.sum(1).max()), rng)

        def validate(model: TruncatedMDN) -> list[float]:
            losses = -log_q(model, validation).nan_to_num(-math.inf)
            return losses.clamp(max=losses.median() + WORST).mean(1).tolist()

        examples = len(rows) * min(count, 2)
        steps = job.steps or int(np.clip(30 * examples / BATCH, 1000, 8000))
        history = fit(
            self.model,
            lambda model, rng, step: -log_q(model, training(BATCH, rng)).mean(),
            validate,
            Schedule(steps, 1e-2, weight_decay(examples), max(40, steps // 40)),
            seed=seed,
            stage="fitting the posterior",
            checkpoint=files.checkpoints / "posterior.safetensors",
        )
        files.write_weights("weights", self.model)
        return {"histories": {"posterior": history}}

    def load(self, files: StageFiles) -> None:
        files.read_weights("weights", self.model)

    @torch.no_grad()
    def posterior(
        self,
        t: np.ndarray,
        cut: np.ndarray,
        prior: Prior,
        power: np.ndarray | None = None,
        folds: np.ndarray | None = None,
    ) -> MixturePosterior:
        """The members' mean, or where `folds` (n,) names a member, that one's."""
        c, centre, roots, kind = self._inputs(t, cut)
        q: TruncatedMixture = self.model(
            c.expand(FOLDS, -1, -1), centre, roots[kind].transpose(0, 1)
        )
        own = like(c, np.full(len(t), -1) if folds is None else folds)
        if (own >= 0).all():
            q = q.changed(lambda part: part[own, like(c, np.arange(len(t)))])
        else:
            shares = torch.where(own < 0, 1 / FOLDS, own == like(c, np.arange(FOLDS)[:, None]))
            q.log_weights.add_(shares.log()[..., None])
            q = q.changed(lambda part: part.transpose(0, 1).flatten(1, 2))
        return MixturePosterior(prior, cut, q if power is None else q.tempered(like(c, power)))

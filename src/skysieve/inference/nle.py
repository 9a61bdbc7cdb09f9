"""Neural likelihood estimation (NLE): learn p(s | parameters, cut), and sample the posterior."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from skysieve.inference import likelihood
from skysieve.inference.density import Batch, Density
from skysieve.inference.ensemble import Ensemble
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.likelihood import Likelihood, Pairs, train_likelihood, with_size
from skysieve.inference.nuisances import NamedNuisance, at_normal, named_nuisances, shared_nuisances
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.parameters.priors import Prior
from skysieve.simulations.grouped import group_means
from skysieve.simulations.groups import numbered, varies_within
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.split import FOLDS, fields_each
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.compressor import Compressor

MAX_FIELDS, PAIRS, MAX_CUTS = 100000, 40000, 32
SIMULATIONS_PER_ENTRY, WITH_MODES = 500, 100
"""A likelihood of the entries themselves overfits with fewer. Several modes repay that sooner."""

FRACTIONS = (0.25, 0.5)
"""The shares of the simulations that the learning curve is measured with."""


@dataclass(frozen=True)
class LikelihoodLayout:
    """What the likelihoods are of, and what they are conditioned on."""

    entries: np.ndarray
    """Which of a short vector's entries are used as they are. Empty for learned summaries."""
    nuisances: np.ndarray
    """The quantiles of those that fields together share: see `nuisances.at_normal`."""
    simulated: np.ndarray
    """(n, d) the parameters that were trained on."""


class NLE(PosteriorEstimator):
    """An ensemble of neural likelihoods, times the prior (Thomsen et al. 2025, section IV.2).

    `single` is the likelihood of one field, with its nuisance parameters marginalised. `shared` is
    that of a box's mean, given them. With no nuisances and no boxes, the two are the same.
    """

    route = "likelihood"
    members, pooling, version = FOLDS, Likelihood, 3
    has_learning_curve = True
    takes_other_priors = True
    layout: LikelihoodLayout
    single: Likelihood
    shared: Likelihood

    def __init__(self, compressor: Compressor, is_wanted: Callable[[Job], bool] = bool) -> None:
        super().__init__(compressor)
        self.is_wanted = is_wanted
        self.statistics, self.is_baseline = compressor.statistics, bool(compressor.linear.prefix)
        self.name, self.d = f"{compressor.linear.prefix}likelihood", len(self.design.priors)
        self.inputs.append(self.statistics)
        self.codes = self.statistics.context_size + 1
        """The size of the networks' context: the cut, and the number of fields averaged."""

    @property
    def confined(self) -> dict[str, list[int]]:
        """Parameters that only some channels see. With those off, their estimates are dropped."""
        return self.design.confined if self.compressor.likelihood_size == self.d else {}

    @property
    def size(self) -> int:
        """How many numbers the likelihood is of."""
        return len(self.layout.entries) or self.compressor.likelihood_size

    def new_density(self, parameters: int) -> Density:
        return Ensemble(self.size, parameters, self.codes, self.members, 4, 16, bool(self.confined))

    def _new(self, nuisances: int = 0) -> Likelihood:
        with seeded_torch(self.design.seed, "likelihood's initial weights"):
            density = self.new_density(self.d + nuisances)
        return self.pooling(density).to(self.design.cuts.geometry.device).eval()

    @property
    def has_shared(self) -> bool:
        return (len(self.layout.nuisances) > 0 or self.design.box_size > 1) and not self.is_baseline

    def is_needed(self, job: Job) -> bool:
        return self.is_wanted(job)

    def settings(self, job: Job) -> list[Any]:
        """Not the prior of the inferred parameters."""
        simulations = job.simulations
        table = [[p.values, p.prior and astuple(p.prior)] for p in simulations.nuisances]
        data = [simulations.theta, table, simulations.nuisance_weights, self.design.box_size]
        return [type(self).__name__, data, self.design.confined, self.design.cuts.ladder, job.steps]

    def fitting_rows(self, simulations: Simulations) -> np.ndarray:
        return simulations.split.fitted

    def folds(self, simulations: Simulations, shuffled: np.ndarray) -> np.ndarray:
        """The member (n_fields,) that each field validates, given the shuffled simulations."""
        return simulations.fold

    def _rows(self, simulations: Simulations) -> tuple[np.ndarray, np.ndarray]:
        """The fields to use (n,), in order of simulation, and each member's fold (members, n)."""
        groups, rng = simulations.groups, stream(self.design.seed, "likelihood's fields")
        rows = self.fitting_rows(simulations)
        rows = rows[simulations.nuisance_weights[rows] > 0]
        shuffled = rng.permutation(np.unique(groups[rows]))
        # The likelihood of fields together learns a box's scatter from boxes that are whole.
        whole = shuffled[: max(200, MAX_FIELDS // fields_each(groups))]
        in_whole_box = np.isin(groups[rows], whole) & (self.design.box_size > 1)
        rows = np.union1d(thin(rows, groups, MAX_FIELDS, rng), rows[in_whole_box])
        rows = rows[np.argsort(simulations.boxes[rows], kind="stable")]
        return rows, self.folds(simulations, shuffled)[rows] == np.arange(self.members)[:, None]

    def _nuisances(self, simulations: Simulations, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fitted = self._rows(simulations)[0]
        return shared_nuisances(simulations, fitted, self.statistics.of_simulations, at)

    def _entries(self, rows: np.ndarray, simulations: int) -> np.ndarray:
        """A short vector needs no compression, if its entries have a density to learn."""
        varies, none = self.statistics.standardiser.varies, np.empty(0, bool)
        has_modes = self.compressor.likelihood_size > self.d
        most = max(self.d + 1, simulations // (WITH_MODES if has_modes else SIMULATIONS_PER_ENTRY))
        if not (self.compressor.passes_entries and 0 < varies.sum() <= most):
            return none
        z = self.statistics.of_simulations(rows[:: -(-len(rows) // 2000)])[:, varies]
        repeats = max(np.unique(x, return_counts=True)[1].max() for x in z.T) / len(z)
        dependent = np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(z.T)))[0] < 1e-6
        return none if repeats > 0.02 or dependent else varies

    def _pairs(self, job: Job, rows: np.ndarray, u: np.ndarray) -> Pairs:
        """Each simulation's summaries, at several cuts of its own."""
        simulations, compressor, probes = job.simulations, self.compressor, self.design.cuts.probes
        rng, groups = stream(self.design.seed, "likelihood's cuts"), simulations.groups
        slow = compressor.is_slow and not (compressor.passes_entries or compressor.is_cross_fitted)
        pairs = PAIRS // 3 if slow else PAIRS * (1 if len(probes) == 1 else 6)
        count = int(np.clip(min(pairs, 128 * (job.steps or PAIRS)) // len(rows), 2, MAX_CUTS))
        index = np.unique(groups[rows], return_inverse=True)[1]
        cuts = self.design.cuts.draw(count * (index[-1] + 1), rng)
        count = 1 if np.isinf(cuts).all() else count  # there is no other cut
        cuts = cuts.reshape(index[-1] + 1, -1, cuts.shape[-1])[index, :count]
        t, cut = np.concatenate(compressor(simulations.take(rows), cuts)), np.concatenate(cuts)
        s = self.data(t, cut, rng.standard_normal((len(t), self.size)))
        parts = s, self._kept(cut), self.statistics.context(cut).numpy()
        s, kept, context = (part.reshape(*cuts.shape[:2], -1) for part in parts)
        weights = thinned_weights(simulations.nuisance_weights, rows, groups)
        return Pairs(s, kept, context, u, weights, groups[rows])

    def fit(self, job: Job, files: StageFiles) -> Notes:
        simulations, seed = job.simulations, self.design.seed
        rows, held = self._rows(simulations)
        u = self.design.frame.standardise(simulations.theta[rows])
        nuisances, quantiles = self._nuisances(simulations, rows)
        entries = self._entries(rows, len(np.unique(simulations.groups[rows])))
        self.layout = LikelihoodLayout(
            entries, quantiles, np.unique(simulations.theta[rows], axis=0)
        )

        def train(model: Likelihood, pairs: Pairs, used: np.ndarray, name: str) -> np.ndarray:
            options = job.steps, seed, f"fitting {name}", files.checkpoints
            return train_likelihood(model, pairs, used, held, *options)

        pairs, single = self._pairs(job, rows, u), self._new()
        histories = {"likelihood": train(single, pairs, ~held, "the likelihood")}
        notes: Notes = {"histories": histories}
        files.write("layout", self.layout)
        files.write("named", named_nuisances(simulations, rows, nuisances, quantiles))
        notes["has_names"] = True
        files.write_weights("single", single)
        if self.has_shared:
            weights = thinned_weights(simulations.equal_weights, rows, simulations.groups)
            phi, shared = np.hstack([u, nuisances]), self._new(len(quantiles))
            ids = simulations.boxes[rows] if self.design.box_size > 1 else pairs.ids
            boxes = replace(pairs, phi=phi, weights=weights, ids=ids, box=self.design.box_size)
            histories["together"] = train(shared, boxes, ~held, "fields together")
            files.write_weights("shared", shared)
            alike = not any(varies_within(numbered(ids), x).any() for x in phi.T)
            notes["boxes_are_universes"] = alike or self.design.box_size == 1
        is_quoted = len(entries) or not simulations.follow_the_prior
        if is_quoted and self.has_learning_curve and not self.is_baseline:
            # The members take the fractions in turn, so one training measures them all.
            rng, kind = stream(seed, "fewer simulations"), np.arange(self.members) % len(FRACTIONS)
            order = rng.random(pairs.ids.max() + 1)[pairs.ids]
            fewer, used = self._new(), order < np.array(FRACTIONS)[kind, None]
            train(fewer, pairs, used & ~held, "fewer simulations")
            examples = pairs.drawing(held)(4000, rng)
            gaps = (
                (single.each(examples) - fewer.each(examples)).clamp(-10, 10).mean(1).cpu().numpy()
            )
            notes["bits_lost"] = np.bincount(kind, gaps) / np.bincount(kind) / np.log(2)
        return notes

    def load(self, files: StageFiles) -> None:
        self.layout = files.read("layout", LikelihoodLayout)
        if self.notes.get("has_names"):
            self.named_nuisances = files.read("named", list[NamedNuisance])
        self.single = self.shared = self._new()
        files.read_weights("single", self.single)
        if self.has_shared:
            self.shared = self._new(len(self.layout.nuisances))
            files.read_weights("shared", self.shared)

    def _kept(self, cut: np.ndarray) -> np.ndarray:
        """Which of the likelihood's numbers (n, size) survive `cut` (n, n_probes)."""
        cuts = self.design.cuts
        scales = cut[:, cuts.probe_of_channel]
        if len(self.layout.entries):
            kept = cuts.geometry.kept(torch.from_numpy(scales)).flatten(1).numpy()
            return np.asarray(kept & self.layout.entries)
        kept = np.ones((len(cut), self.size), bool)
        for name, channels in self.confined.items():
            kept[:, self.design.prior.names.index(name)] = scales[:, channels].any(1)
        return kept

    def data(self, t: np.ndarray, cut: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """The likelihood's numbers s (n, size) among the summaries t."""
        if len(self.layout.entries):
            return np.asarray(t[:, self.compressor.size :] * self._kept(cut))
        return self.compressor.for_likelihood(t, cut, noise)

    def batch(self, s: np.ndarray, cut: np.ndarray, fields: np.ndarray | None = None) -> Batch:
        """Observed numbers s (n, size), each the mean of that many `fields` (n,) of one box."""
        sizes = np.ones(len(s)) if fields is None else fields
        code = with_size(self.statistics.context(cut).numpy(), sizes, self.design.box_size)
        parts = (np.nan_to_num(s).clip(-1e4, 1e4), self._kept(cut), np.empty((len(s), 0)), code)
        return Batch(*(torch.tensor(part, dtype=torch.float32)[None] for part in parts))

    def in_frame(self, prior: Prior, u: np.ndarray) -> np.ndarray:
        """From the coordinates of `prior` to those that the networks were trained in."""
        return self.design.frame.standardise(prior.physical(u))

    def posterior(
        self,
        t: np.ndarray,
        cut: np.ndarray,
        prior: Prior,
        power: np.ndarray | None = None,
        folds: np.ndarray | None = None,
    ) -> LikelihoodPosterior:
        """Each field's likelihood may be raised to its own `power` (n,), or be one member's."""
        observed = self.batch(self.data(t, cut), cut)

        def log_likelihood(
            rows: np.ndarray, u: np.ndarray, member: int | None = None
        ) -> np.ndarray:
            own = folds if member is None else np.full(len(t), member)
            log_p = likelihood.single(self.single, observed, rows, self.in_frame(prior, u), own)
            return log_p if power is None else np.asarray(power[rows] * log_p)

        return self._posterior(prior, cut, log_likelihood, 0)

    def _posterior(
        self, prior: Prior, cut: np.ndarray, log_l: Callable[..., np.ndarray], nuisances: int
    ) -> LikelihoodPosterior:
        posterior = LikelihoodPosterior(prior, cut, log_l, None, self.design.seed, nuisances)
        posterior.members = [partial(log_l, member=k) for k in range(self.members)]
        return posterior

    def _box_means(
        self, t: np.ndarray, boxes: np.ndarray, cut: np.ndarray, noise: np.ndarray | None = None
    ) -> Batch:
        """Of fields at `cut` (n, n_probes). `noise` gives them the training's jitter."""
        _, first, sizes = np.unique(boxes, return_index=True, return_counts=True)
        return self.batch(group_means(self.data(t, cut, noise), boxes), cut[first], sizes)

    def _with_nuisances(self, prior: Prior, u: np.ndarray) -> np.ndarray:
        inferred, nuisances = np.split(u, [self.d], axis=1)
        return np.hstack(
            [self.in_frame(prior, inferred), at_normal(self.layout.nuisances, nuisances)]
        )

    def together(
        self, t: np.ndarray, boxes: np.ndarray, cut: np.ndarray, prior: Prior, power: float = 1.0
    ) -> LikelihoodPosterior:
        """The product over boxes, with the nuisance parameters shared and marginalised once."""
        order, seed = np.lexsort(t.T[::-1]), self.design.seed
        # The jitter must not depend on the fields' order, or move their mean.
        noise = stream(seed, "jitter").standard_normal((len(t), self.size))
        observed = self._box_means(
            t[order], boxes[order], cut.repeat(len(t), 0), noise - noise.mean(0)
        )

        def log_likelihood(
            rows: np.ndarray, u: np.ndarray, member: int | None = None
        ) -> np.ndarray:
            phi = self._with_nuisances(prior, u)
            return power * likelihood.product(self.shared, observed, phi, member)

        return self._posterior(prior, cut, log_likelihood, len(self.layout.nuisances))

    def of_boxes(
        self, simulations: Simulations, boxes: np.ndarray, t: np.ndarray, cut: np.ndarray
    ) -> Callable[[np.ndarray], LikelihoodPosterior]:
        """`together` for each simulated box alone, out of fold, as a function of its power (n,).

        `boxes` (n, box_size) are the fields' rows, and t (n, box_size, size) their summaries. Each
        is given its true nuisance parameters: a survey has dozens, too many to sample for each box.
        """
        prior, (n, size) = self.design.prior, boxes.shape
        observed = self._box_means(
            np.concatenate(t), np.arange(n).repeat(size), cut.repeat(size, 0)
        )
        nuisances = self._nuisances(simulations, boxes[:, 0])[0]
        folds = np.where(
            np.isin(boxes[:, 0], self.fitting_rows(simulations)), simulations.fold[boxes[:, 0]], -1
        )

        def log_likelihood(power: np.ndarray, rows: np.ndarray, u: np.ndarray) -> np.ndarray:
            phi = np.hstack([self.in_frame(prior, u), nuisances[rows]])
            return np.asarray(
                power[rows] * likelihood.single(self.shared, observed, rows, phi, folds)
            )

        return lambda power: LikelihoodPosterior(
            prior, cut, partial(log_likelihood, power), None, self.design.seed
        )

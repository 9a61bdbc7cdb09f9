"""The default posterior estimator, which chooses between NPE and NLE."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp

from skysieve.errors import InputError
from skysieve.inference import tempering
from skysieve.inference.density import Batch
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.nle import NLE
from skysieve.inference.npe import FlowPosterior
from skysieve.inference.posterior import Posterior
from skysieve.inference.proposal import EXAMPLES, Proposal, train_proposal
from skysieve.parameters.priors import Prior
from skysieve.simulations.grouped import mean_and_error
from skysieve.simulations.split import fields_each
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.compressor import Compressor
from skysieve.summaries.heads import PosteriorFlow
from skysieve.summaries.hybrid import HybridCompressor

TEMPERED_FIELDS, COMPARED_FIELDS, DRAWS = 12800, 1000, 96
MIN_GAIN = 0.02
"""NPE needs no sampler, so NLE must beat it by that many nats to be chosen."""


class NPEorNLE(PosteriorEstimator):
    """Neural posterior estimation (NPE) where it is valid and no worse, and else NLE.

    The NPE is the head that was trained with the compressor, so it holds only for simulations that
    follow the stated prior. Fields together, and any other prior, always take the NLE. On the NLE
    route this stage also fits a proposal for importance sampling, and the likelihood's tempering.
    A two-point baseline takes the route of the estimator that it `follows`.
    """

    likelihood_kind = NLE
    proposal_examples = EXAMPLES
    is_tempered = True
    takes_other_priors = True

    def __init__(self, compressor: Compressor, follows: PosteriorEstimator | None = None) -> None:
        super().__init__(compressor)
        self.name, self.follows = f"{compressor.linear.prefix}route", follows
        self.nle = self.likelihood_kind(
            compressor, lambda job: not follows or self.wanted(job) != "flow"
        )
        self.inputs.append(self.nle)
        self.proposal: Proposal | None = None
        self.tempering = np.zeros(2 * self.nle.codes)
        """The coefficients of the power that one field's likelihood is raised to, at each cut."""

    @property
    def _head(self) -> PosteriorFlow | None:
        compressor = self.compressor
        head = compressor.model.flow if isinstance(compressor, HybridCompressor) else None
        return head if isinstance(head, PosteriorFlow) else None

    def npe(self, t: np.ndarray, cut: np.ndarray) -> Posterior:
        assert self._head is not None and isinstance(self.compressor, HybridCompressor)
        c = self.compressor.conditions(t, cut)
        return FlowPosterior(self.design.prior, cut, self._head, c, self.design.frame)

    def _npe_is_valid(self, job: Job) -> bool:
        return self._head is not None and job.simulations.follow_the_prior

    def wanted(self, job: Job) -> str:
        """ "flow" for NPE, "likelihood" for NLE, or "auto" to compare them."""
        route: str = job.config.inference.route
        if self.follows:
            route = "flow" if self.follows.route == "flow" else "likelihood"
        return route if self._npe_is_valid(job) else "likelihood"

    def check(self, job: Job) -> None:
        if job.config.inference.route == "flow" and not self._npe_is_valid(job):
            raise InputError(
                'route = "flow" needs simulations that follow the stated priors, and no '
                "[constraints]. Remove it: the likelihood needs neither."
            )

    def settings(self, job: Job) -> list[Any]:
        return [*super().settings(job), self.wanted(job)]

    def _validation_fields(self, job: Job, most: int) -> tuple[np.ndarray, ...]:
        """Validation fields from the prior: their rows, summaries, random cuts, and true u."""
        simulations, cuts = job.simulations, self.design.cuts
        rows = simulations.split.validation
        data = simulations.as_prior(rows, min(most, 4 * len(rows) * len(cuts.probes) ** 2))
        cut = cuts.draw(len(data), stream(self.design.seed, "route's cuts"))
        truth = self.design.prior.standardise(simulations.theta[data.rows])
        return data.rows, self.compressor(data, cut[:, None])[:, 0], cut, truth

    def _log_likelihood(self, t: np.ndarray, cut: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Shape (n, m), for each of n fields at its own points u (n, m, d)."""
        log_likelihood = self.nle.posterior(t, cut, self.design.prior).log_likelihood
        log_l = log_likelihood(np.arange(len(u)).repeat(u.shape[1]), np.concatenate(u))
        return log_l.reshape(u.shape[:2])

    def _gain(self, job: Job) -> tuple[float, float]:
        """NLE's log posterior at the truth less NPE's, on validation fields, and its error."""
        rows, t, cut, truth = self._validation_fields(job, COMPARED_FIELDS)
        npe, rng = self.npe(t, cut), stream(self.design.seed, "route")
        u = np.hstack([truth[:, None], npe.draw(DRAWS, rng)])
        log_w = self._log_likelihood(t, cut, u) + self.design.prior.log_density(u)
        log_w -= npe.log_density(u)
        # With the truth among the draws that normalise it, a poor NPE flatters neither route.
        gain = log_w[:, 0] - logsumexp(log_w, 1) + np.log(u.shape[1])
        mean, error = mean_and_error(gain, np.ones(len(gain)), job.simulations.groups[rows])
        return float(mean), float(error)

    def _new_proposal(self) -> Proposal:
        with seeded_torch(self.design.seed, "proposal's initial weights"):
            proposal = Proposal(self.nle.d, self.nle.size, self.nle.codes)
        return proposal.to(self.design.cuts.geometry.device)

    def _fit_proposal(self, job: Job, files: StageFiles) -> Proposal:
        nle, design, proposal = self.nle, self.design, self._new_proposal()

        def draw(n: int, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
            u, cut = design.prior.draw(n, rng), design.cuts.draw(n, rng)
            given = torch.tensor(nle.in_frame(design.prior, u)).float()[None]
            return u, replace(nle.batch(np.zeros((n, nle.size)), cut), given=given)

        examples = min(self.proposal_examples, 128 * (job.steps or EXAMPLES))
        train_proposal(
            proposal, nle.single, draw, examples, job.steps, design.seed, files.checkpoints
        )
        return proposal

    def _terms(self, cut: np.ndarray) -> np.ndarray:
        return tempering.terms_of(cut, self.compressor.statistics.context(cut).numpy())

    def _fit_tempering(self, job: Job, proposal: Proposal) -> np.ndarray:
        nle, prior, rng = self.nle, self.design.prior, stream(self.design.seed, "tempering")
        rows, t, cut, truth = self._validation_fields(job, TEMPERED_FIELDS)
        u, log_q = proposal.truth_and_draws(truth, nle.batch(nle.data(t, cut), cut), DRAWS, rng)
        log_l = self._log_likelihood(t, cut, u.clip(-prior.edges, prior.edges))
        # A field counts as independent at each rung, and so do up to eight of a simulation's.
        rungs = np.searchsorted([0, *self.design.cuts.ladder], cut, "right")
        distinct = len(np.unique(np.column_stack([rows, rungs]), axis=0))
        independent = distinct * min(1, 8 / fields_each(job.simulations.groups))
        return tempering.fit(log_l, prior.log_density(u) - log_q, self._terms(cut), independent)

    def fit(self, job: Job, files: StageFiles) -> Notes:
        route, gain = self.wanted(job), None
        if route == "auto":
            gain = self._gain(job)
            route = "likelihood" if gain[0] > MIN_GAIN + 2 * gain[1] else "flow"
        if route == "likelihood":
            proposal = self._fit_proposal(job, files)
            files.write_weights("proposal", proposal)
            power = self._fit_tempering(job, proposal) if self.is_tempered else self.tempering
            files.write("tempering", power)
        return {"route": route, "likelihood_gain": gain}

    def load(self, files: StageFiles) -> None:
        self.route = self.notes["route"]
        if self.route == "likelihood":
            self.proposal = self._new_proposal()
            files.read_weights("proposal", self.proposal)
            self.tempering = files.read("tempering", np.ndarray)

    def posterior(self, t: np.ndarray, cut: np.ndarray, prior: Prior) -> Posterior:
        is_stated = prior is self.design.prior
        if is_stated and self.route == "flow":
            return self.npe(t, cut)
        self.nle.require("a posterior under another prior")
        power = tempering.power(self.tempering, self._terms(cut))
        posterior = self.nle.posterior(t, cut, prior, power)
        # The proposal knows the run's prior alone, and might miss what another adds to it.
        if self.proposal is not None and is_stated:
            observed = self.nle.batch(self.nle.data(t, cut), cut)
            posterior.propose = partial(self.proposal.propose, observed)
        return posterior

    @property
    def takes_fields_together(self) -> bool:
        return self.nle.is_fitted

    def together(
        self, t: np.ndarray, boxes: np.ndarray, cut: np.ndarray, prior: Prior
    ) -> Posterior:
        self.nle.require("a posterior of fields together")
        return self.nle.together(t, boxes, cut, prior)

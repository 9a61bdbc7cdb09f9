"""The default posterior estimator, which chooses between NPE and NLE, and recalibrates both."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp

from skysieve.errors import InputError
from skysieve.inference.density import Batch
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.nle import NLE
from skysieve.inference.npe import NPE
from skysieve.inference.posterior import Posterior
from skysieve.inference.proposal import EXAMPLES, Proposal, train_proposal
from skysieve.inference.recalibration import Recalibration, terms_of
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.parameters.priors import Prior
from skysieve.simulations.grouped import mean_and_error
from skysieve.simulations.simulations import Simulations
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.compressor import Compressor
from skysieve.summaries.cross_fitted import CrossFittedCompressor

QUOTED_FIELDS, OTHER_FIELDS, BOXES = 6000, 1500, 600
"""The most that recalibrate the quoted posterior, a likelihood that is not, and fields together."""

COMPARED_FIELDS, DRAWS = 2000, 96
NEGLIGIBLE = 0.02
"""NLE learns from fewer simulations, and NPE needs no sampler. So NPE is chosen once it is shown,
by two standard errors, to lose no more than this many nats."""

CLEAR_GAIN = 0.1
"""Beyond this the NPE is too poor to be NLE's proposal. With systematics, whose many amplitudes
make sampling slow, NLE must gain as much."""


@dataclass(frozen=True)
class Recalibrations:
    """One for each kind of posterior that the run has."""

    flow: Recalibration | None = None
    likelihood: Recalibration | None = None
    together: Recalibration | None = None


class NPEorNLE(PosteriorEstimator):
    """Neural posterior estimation (NPE) where it is valid and no worse, and else NLE.

    The NPE holds only for simulations that follow the stated prior. Fields together, and any other
    prior, always take the NLE. That is sampled by importance, from the NPE or else from a proposal
    that this stage fits. A two-point baseline takes the route of the estimator that it `follows`.
    """

    version = 3
    likelihood_kind = NLE
    proposal_examples = EXAMPLES
    is_recalibrated = is_cross_fitted = takes_other_priors = True

    def __init__(self, compressor: Compressor, follows: PosteriorEstimator | None = None) -> None:
        super().__init__(compressor)
        self.name, self.follows = f"{compressor.linear.prefix}route", follows
        self.nle = self.likelihood_kind(
            compressor, lambda job: not follows or self.wanted(job) != "flow"
        )
        self.inputs.append(self.nle)
        self.npe: NPE | None = None
        if isinstance(compressor, CrossFittedCompressor):
            self.npe = NPE(compressor, self._npe_is_valid)
            self.inputs.append(self.npe)
        self.proposal: Proposal | None = None
        self.recalibrations = Recalibrations()

    @property
    def recalibration(self) -> Recalibration | None:  # type: ignore[override]
        return self.recalibrations.flow if self.route == "flow" else self.recalibrations.likelihood

    def _npe_is_valid(self, job: Job) -> bool:
        return self.npe is not None and job.simulations.follow_the_prior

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

    def _unseen(self, job: Job) -> np.ndarray:
        """The fields that neither the compressor nor their own fold's density has seen."""
        split = job.simulations.split
        return split.fitted if self.compressor.is_cross_fitted else split.validation

    def _draw_cuts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """None is below the first level, where the likelihood is noise that no beta would mend."""
        cut = self.design.cuts.draw(n, rng)
        return np.where(cut > 0, np.maximum(cut, self.compressor.linear.levels[0]), 0)

    def _unseen_fields(self, job: Job, most: int) -> tuple[np.ndarray, ...]:
        """Such fields from the prior: their rows, their summaries, and the random cuts of those."""
        rows, cuts = self._unseen(job), self.design.cuts
        data = job.simulations.as_prior(rows, min(most, 4 * len(rows) * len(cuts.probes) ** 2))
        cut = self._draw_cuts(len(data), stream(self.design.seed, "route's cuts"))
        return data.rows, self.compressor(data, cut[:, None])[:, 0], cut

    def _gain(self, job: Job) -> tuple[float, float]:
        """NLE's out-of-fold log posterior at the truth less NPE's, and its error."""
        simulations, prior = job.simulations, self.design.prior
        rows, t, cut = self._unseen_fields(job, COMPARED_FIELDS)
        npe = self.by_flow(t, cut, simulations.fold[rows])
        nle = self.nle.posterior(t, cut, prior, None, simulations.fold[rows])
        truth = prior.standardise(simulations.theta[rows])
        u = np.hstack([truth[:, None], npe.draw(DRAWS, stream(self.design.seed, "route"))])
        log_w = nle.relative_likelihood(u) - npe.relative_likelihood(u)
        # With the truth among the draws that normalise it, a poor NPE flatters neither route.
        gain = log_w[:, 0] - logsumexp(log_w, 1) + np.log(u.shape[1])
        mean, error = mean_and_error(gain, np.ones(len(gain)), simulations.groups[rows])
        return float(mean), float(error)

    def new_proposal(self) -> Proposal:
        with seeded_torch(self.design.seed, "proposal's initial weights"):
            proposal = Proposal(self.nle.d, self.nle.size, self.nle.codes)
        return proposal.to(self.design.cuts.geometry.device)

    def _fit_proposal(self, job: Job, files: StageFiles) -> Proposal:
        nle, design, proposal = self.nle, self.design, self.new_proposal()

        def draw(n: int, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
            u, cut = design.prior.draw(n, rng), design.cuts.draw(n, rng)
            given = torch.tensor(nle.in_frame(design.prior, u)).float()[None]
            return u, replace(nle.batch(np.zeros((n, nle.size)), cut), given=given)

        examples = min(self.proposal_examples, 128 * (job.steps or EXAMPLES))
        train_proposal(
            proposal, nle.single, draw, examples, job.steps, design.seed, files.checkpoints
        )
        return proposal

    def terms(self, cut: np.ndarray) -> np.ndarray:
        return terms_of(cut, self.compressor.statistics.context(cut).numpy())

    def power(self, recalibration: Recalibration | None, cut: np.ndarray) -> np.ndarray:
        """beta (n,) at `cut` (n, n_probes)."""
        return recalibration.power(self.terms(cut)) if recalibration else np.ones(len(cut))

    def _recalibrate(
        self, job: Job, rows: np.ndarray, cut: np.ndarray, at: Callable[[np.ndarray], Posterior]
    ) -> Recalibration:
        """For the posteriors of the fields in `rows`, which `at` gives for each one's beta."""
        simulations, rng = job.simulations, stream(self.design.seed, "recalibration")

        def quickly(power: np.ndarray) -> Posterior:
            if isinstance(posterior := at(power).for_checks(), LikelihoodPosterior):
                posterior.runs_chains = False
            return posterior

        truth = self.design.prior.standardise(simulations.theta[rows])[:, : simulations.reported]
        return Recalibration.fit(quickly, truth, self.terms(cut), simulations.groups[rows], rng)

    def _recalibrate_single(
        self, job: Job, by: Callable[..., Posterior], most: int
    ) -> Recalibration:
        rows, t, cut = self._unseen_fields(job, min(most, 10 * (job.steps or most)))
        return self._recalibrate(job, rows, cut, partial(by, t, cut, job.simulations.fold[rows]))

    def affordable(self, fields: int) -> int:
        """Fewer for many parameters, which take longer to sample and each say as much."""
        return int(fields * np.clip(3 / self.nle.d, 0.25, 1))

    def _recalibrate_boxes(self, job: Job) -> Recalibration:
        simulations, rng = job.simulations, stream(self.design.seed, "boxes' cuts")
        boxes = simulations.whole_boxes(
            self._unseen(job), self.affordable(min(BOXES, 2 * (job.steps or BOXES)))
        )
        cut = self._draw_cuts(len(boxes), rng)
        t = self.compressor.at(simulations.take(boxes.ravel()), cut.repeat(boxes.shape[1], 0))
        at = self.by_box(simulations, boxes, t.reshape(*boxes.shape, -1), cut)
        return self._recalibrate(job, boxes[:, 0], cut, at)

    @property
    def has_whole_boxes(self) -> bool:
        """Whether a simulation's fields are a universe, on which `together` can be tested."""
        return bool(self.nle.notes.get("boxes_are_universes"))

    def fit(self, job: Job, files: StageFiles) -> Notes:
        self.route, gain = self.wanted(job), None
        if self.route != "flow" and self._npe_is_valid(job):
            gain = self._gain(job)
        if self.route == "auto" and gain:
            has_amplitudes = job.simulations.reported < self.nle.d
            may_gain = (
                gain[0] > CLEAR_GAIN if has_amplitudes else gain[0] + 2 * gain[1] > NEGLIGIBLE
            )
            self.route = "likelihood" if may_gain else "flow"
        has_proposal = self.route == "likelihood" and not (gain and gain[0] < CLEAR_GAIN)
        if has_proposal:
            self.proposal = self._fit_proposal(job, files)
            files.write_weights("proposal", self.proposal)
        found = {}
        if self.is_recalibrated and self.route == "flow" and self.npe:
            found["flow"] = self._recalibrate_single(job, self.by_flow, QUOTED_FIELDS)
        if self.is_recalibrated and self.nle.is_fitted:
            is_quoted = self.route == "likelihood" and not self.follows
            most = QUOTED_FIELDS if is_quoted else self.affordable(OTHER_FIELDS)
            found["likelihood"] = self._recalibrate_single(job, self.by_likelihood, most)
        if self.is_recalibrated and self.has_whole_boxes:
            found["together"] = self._recalibrate_boxes(job)
        if found:
            files.write("recalibrations", Recalibrations(**found))
        return {
            "route": self.route,
            "likelihood_gain": gain,
            "has_proposal": has_proposal,
            "recalibrated": [*found],
        }

    def load(self, files: StageFiles) -> None:
        self.route, self.named_nuisances = self.notes["route"], self.nle.named_nuisances
        if self.notes.get("has_proposal", self.route == "likelihood"):
            self.proposal = self.new_proposal()
            files.read_weights("proposal", self.proposal)
        if self.notes.get("recalibrated"):
            self.recalibrations = files.read("recalibrations", Recalibrations)

    def by_flow(
        self, t: np.ndarray, cut: np.ndarray, folds: np.ndarray, power: np.ndarray | None = None
    ) -> Posterior:
        """The NPE's posterior. Here and below, beta is the recalibration's unless it is given."""
        assert self.npe is not None
        power = self.power(self.recalibrations.flow, cut) if power is None else power
        return self.npe.posterior(t, cut, self.design.prior, power, folds)

    def by_likelihood(
        self,
        t: np.ndarray,
        cut: np.ndarray,
        folds: np.ndarray,
        power: np.ndarray | None = None,
        prior: Prior | None = None,
    ) -> LikelihoodPosterior:
        self.nle.require("a posterior under another prior")
        power = self.power(self.recalibrations.likelihood, cut) if power is None else power
        posterior = self.nle.posterior(t, cut, prior or self.design.prior, power, folds)
        # The proposals know the run's prior alone, and might miss what another adds to it.
        if posterior.prior is self.design.prior and self.proposal is not None:
            observed = self.nle.batch(self.nle.data(t, cut), cut)
            posterior.propose = partial(self.proposal.propose, observed)
        elif posterior.prior is self.design.prior and self.npe and self.npe.is_fitted:
            wider = np.full(len(t), 1 / (1 + 0.5 / self.nle.d))
            posterior.propose = self.npe.posterior(t, cut, posterior.prior, wider, folds).propose
        return posterior

    def by_box(
        self, simulations: Simulations, boxes: np.ndarray, t: np.ndarray, cut: np.ndarray
    ) -> Callable[[np.ndarray], LikelihoodPosterior]:
        """As `NLE.of_boxes`, with the proposal for one field at the box's mean summaries."""
        at = self.nle.of_boxes(simulations, boxes, t, cut)
        propose = self.by_likelihood(t.mean(1), cut, simulations.fold[boxes[:, 0]]).propose

        def posterior(power: np.ndarray) -> LikelihoodPosterior:
            found = at(power)
            found.propose = propose
            return found

        return posterior

    def posterior(self, t: np.ndarray, cut: np.ndarray, prior: Prior) -> Posterior:
        return self.out_of_fold(t, cut, prior, np.full(len(t), -1))

    def out_of_fold(
        self, t: np.ndarray, cut: np.ndarray, prior: Prior, folds: np.ndarray
    ) -> Posterior:
        if prior is self.design.prior and self.route == "flow":
            return self.by_flow(t, cut, folds)
        return self.by_likelihood(
            t, cut, folds if self.is_cross_fitted else np.full(len(t), -1), None, prior
        )

    @property
    def takes_fields_together(self) -> bool:
        return self.nle.is_fitted

    def together(
        self, t: np.ndarray, boxes: np.ndarray, cut: np.ndarray, prior: Prior
    ) -> Posterior:
        self.nle.require("a posterior of fields together")
        return self.nle.together(t, boxes, cut, prior, self.power(self.of_together, cut)[0])

    @property
    def of_together(self) -> Recalibration | None:
        found = self.recalibrations
        return found.together if self.nle.has_shared else found.likelihood

"""The posterior to quote for an observation: from which model, and at which cut."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skysieve.checks.fault_filters import SyntheticFaultTest
from skysieve.checks.mistakes import MARGIN, find_mistakes, overall_score
from skysieve.checks.ranks import Verdict
from skysieve.checks.trust import NOTHING_LEARNED, has_learned
from skysieve.errors import InputError
from skysieve.inference.assumptions import Assumptions
from skysieve.inference.combination import ObservedLikelihood, combine, marginalised_in, values_at
from skysieve.inference.external import External
from skysieve.inference.marginal import MarginalPosterior
from skysieve.inference.model_comparison import Tension, draws_and_members, shift_tension
from skysieve.inference.posterior import Posterior
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.parameters.priors import Prior
from skysieve.progress import track
from skysieve.recipes.model import Model
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.observations import Observed
from skysieve.streams import stream
from skysieve.systematics.operators import built_in

MAX_BIAS = 0.7
"""In sigmas: how far a misfit that nothing explains may move the posterior at its cut."""

HINT = 1.8
"""The search for a gain or an offset is slow, so it waits for a filter to show this many sigmas."""

UNSAFE = "the systematics do not explain the misfit, and it could bias the posterior at any cut"
OLD_RUN = (
    "This run is from a release that marginalised no systematics, so its posteriors take the "
    "simulations as they are. A rerun with `skysieve run` adds them."
)
NO_SYSTEMATICS = (
    "This run marginalises no systematics. They are off in [systematics] and in the presets, and "
    "a vector without entry_scales has no built-in ones."
)


def lacks_systematics(design: Design) -> bool:
    """Whether it is from a release without them, and would have them if it were run again."""
    is_old = design.amplitudes is None
    return is_old and design.preset is None and bool(built_in(design.cuts.geometry))


def _is_mistaken(model: Model, data: FieldSet) -> bool:
    """Whether undoing a mistake, such as a wrong unit, fits better than the systematics do."""
    marginalised = model.default.calibrator
    filters = marginalised.find(SyntheticFaultTest)
    is_hinted = filters is not None and filters.on_every_scale(data) > HINT
    score = overall_score(marginalised, data)
    mistakes = find_mistakes(model.calibrator, data, precise=False, layouts_only=not is_hinted)
    return bool(mistakes) and mistakes[0][0] < score - MARGIN


def _cut_back(model: Model, data: FieldSet, verdict: Verdict, row: int) -> np.ndarray:
    """The scales (n_probes,) that are safe for data that fail the `verdict` with systematics.

    A test finds a fault only once it is several sigma, so the last rung that passes is not safe.
    The cut goes one rung further back, and on until the misfit could not bias the posterior.
    """
    ladder, trusted = model.design.cuts.ladder, verdict.trusted_scales[row]
    harmless = np.ones(len(ladder), bool)
    if filters := model.default.calibrator.find(SyntheticFaultTest):
        bias = filters.bias(data, verdict.decisive_rung[row], len(model.design.priors))
        harmless = np.logical_and.accumulate(bias * np.sqrt(len(data)) <= MAX_BIAS)
    coarser = np.where(harmless & (ladder < trusted[:, None]), ladder, 0).max(1)
    return np.where(trusted < ladder[-1], coarser, trusted)


def safe_scales(model: Model, observed: Observed, passes: np.ndarray) -> np.ndarray:
    """How far (n, n_probes) the model with systematics may be used for each result. 0 is nowhere.

    A result that `passes` (n,) the plain verdict gets that model's trusted scales. One that fails
    gets every scale if that model passes, and is otherwise cut back. A mistake that acts on every
    scale leaves nothing.
    """
    verdict = model.default.verdict(observed)
    safe = verdict.trusted_scales.copy()
    for row in track(np.flatnonzero(~passes).tolist(), "choosing safe cuts", passes.size < 50):
        data = observed.data if observed.together else observed.data.take([row])
        if not verdict.passes[row]:
            safe[row] = _cut_back(model, data, verdict, row)
        elif _is_mistaken(model, data):
            safe[row] = 0
    return safe


@dataclass(frozen=True)
class Quote:
    """An observation's posteriors from `model`, which is `plain` or the one with systematics."""

    plain: Model
    model: Model
    observed: Observed
    limits: np.ndarray
    """(n, n_probes) how far the verdicts allow `model` to be used."""
    passes: np.ndarray
    """(n,) the plain verdict."""

    @classmethod
    def of(cls, plain: Model, observed: Observed, systematics: bool, mean: bool = False) -> "Quote":
        """With `mean` there is one result, whose limits are the fields' median."""
        observed = replace(observed, mean=True) if mean else observed
        model, verdict = plain.default if systematics else plain, plain.verdict(observed)
        limits = (
            verdict.trusted_scales
            if model is plain
            else safe_scales(plain, observed, verdict.passes)
        )
        if mean:
            middle = np.sort(limits, 0)[[(len(limits) - 1) // 2]]
            return cls(plain, model, observed, middle, verdict.passes.mean(keepdims=True) > 0.5)
        return cls(plain, model, observed, limits, verdict.passes)

    @property
    def cut(self) -> np.ndarray:
        """(n, n_probes) the best that is safe and robust. It is all 0 where there is none.

        With systematics, a sky that passes always has one. If none is safe it is the coarsest.
        """
        cut = self.model.default_cut(self.observed, self.limits)
        if self.model is self.plain:
            return cut
        return np.where((self.passes & ~cut.any(1))[:, None], self.model.design.cuts.rungs[0], cut)

    def likelihood(
        self, cut: np.ndarray, rows: Sequence[int], assumptions: Assumptions
    ) -> ObservedLikelihood:
        """Of the results in `rows` (n,), at `cut` (n, n_probes)."""
        estimator, prior = self.model.estimator, self.plain.design.prior
        wanted = marginalised_in(assumptions)
        for name in wanted - {one.name for one in estimator.named_nuisances}:
            raise InputError(
                f"The likelihood cannot be told {name!r}: it has no effect, or follows other "
                "parameters. List it under [marginalised] or [priors], and run again."
            )
        return ObservedLikelihood.of(estimator, self.observed, cut, rows, prior.names, bool(wanted))

    def combined(
        self, cut: np.ndarray, rows: Sequence[int], assumptions: Assumptions
    ) -> LikelihoodPosterior:
        """The likelihood times all that is assumed."""
        likelihood = self.likelihood(cut, rows, assumptions)
        return combine(likelihood, assumptions, cut, self.plain.design.seed)

    def tension(
        self, cut: np.ndarray, row: int, assumptions: Assumptions, other: External
    ) -> Tension:
        """Of one result alone, at `cut` (1, n_probes), with the `other` experiment."""
        alone, seed = replace(assumptions, external={}), self.plain.design.seed
        likelihood = self.likelihood(cut, [row], replace(alone, external={"other": other}))
        posterior, rng = combine(likelihood, alone, cut, seed), stream(seed, "tension")
        u, members = draws_and_members(posterior, rng)
        ours = other.points(values_at(u, posterior.prior, likelihood, alone), posterior.prior)
        return Tension(*shift_tension(ours, members, other, rng), other.names, alone.describe())

    def whole(self, cut: np.ndarray, rows: Sequence[int], assumptions: Assumptions) -> Posterior:
        """The posteriors of the free parameters, followed by any amplitudes and the like."""
        if not assumptions.is_only_a_prior:
            return self.combined(cut, rows, assumptions)
        return self.model.estimator(
            self.observed, cut, list(rows), self.whole_prior(assumptions.prior)
        )

    def whole_prior(self, prior: Prior) -> Prior:
        """`prior`, and then the priors of any amplitudes."""
        is_stated = prior is self.plain.design.prior
        return self.model.design.prior if is_stated else self.model.with_amplitudes(prior)

    def marginal(self, whole: Posterior, prior: Prior) -> Posterior:
        """`whole`, for the parameters of `prior` alone."""
        if whole.prior.names == prior.names:
            return whole
        return MarginalPosterior(whole, prior, self.plain.design.seed)

    def doubts(
        self, cut: np.ndarray, default: bool, two_point: bool = False, other_prior: bool = False
    ) -> list[str]:
        """For posteriors at `cut` (n, n_probes), why each is not to be trusted, or ""."""
        reasons = self.model.doubts(self.observed, cut, default, two_point, other_prior)
        if not has_learned(self.plain.validation.result):
            reasons = [NOTHING_LEARNED] * len(cut)
        is_safe = (cut <= self.limits).all(1) & self.model.selection.is_robust(cut)
        for row in np.flatnonzero(~is_safe & cut.any(1)):
            reasons[row] = "the scale is not trusted (see Analysis.check and Analysis.robustness)"
            if default and self.limits[row].any():
                reasons[row] = "no cut is robust to the listed contaminations"
            elif default:
                reasons[row] = "the model with systematics fails at every scale"
        return reasons

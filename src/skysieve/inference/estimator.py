"""The interface of every posterior estimator."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from skysieve.errors import InputError
from skysieve.inference.nuisances import NamedNuisance
from skysieve.inference.posterior import Posterior
from skysieve.inference.recalibration import Recalibration
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.parameters.priors import Prior
from skysieve.simulations.observations import Observed
from skysieve.stage import Job, Stage
from skysieve.summaries.compressor import Compressor


class PosteriorEstimator(Stage):
    """Turns a compressor's summaries into posteriors.

    To write one, define `fit`, `load` and `posterior`, and `together` if the method allows it.
    """

    route = "own"
    """What results.json calls it."""
    takes_other_priors = False
    """Whether `posterior` follows its `prior`. The coverage test sees only the run's own."""
    is_cross_fitted = False
    """Whether `out_of_fold` holds for training fields. If not, the run sets some aside."""
    recalibration: Recalibration | None = None
    """What was fitted to the widths of `posterior`."""
    draws = 200
    """Posterior draws for each field that a coverage test ranks."""

    named_nuisances: Sequence[NamedNuisance] = ()
    """Those that `together` samples after the parameters, and that users may give priors."""

    def __init__(self, compressor: Compressor) -> None:
        super().__init__(compressor.design, compressor)
        self.compressor = compressor
        self.name = f"{compressor.linear.prefix}estimator"

    @abstractmethod
    def posterior(self, t: np.ndarray, cut: np.ndarray, prior: Prior) -> Posterior:
        """Each field's posterior, from its summaries t (n, size) at its `cut` (n, n_probes).

        `prior` is `design.prior`, or with `takes_other_priors` another for the same parameters. The
        posterior works in the coordinates of `prior.standardise`. For a short vector, the default
        compressor appends the vector's entries to t.
        """

    def together(
        self, t: np.ndarray, boxes: np.ndarray, cut: np.ndarray, prior: Prior
    ) -> Posterior:
        """One posterior for n fields of one universe, at `cut` (1, n_probes).

        `boxes` (n,) labels the fields that share a box. Different boxes are independent.
        """
        raise NotImplementedError

    def require_together(self) -> None:
        if type(self).together is PosteriorEstimator.together:
            raise InputError(
                f"{type(self).__name__} gives no posterior of fields together. Define its "
                "`together`, or take the fields singly."
            )

    def require_other_priors(self) -> None:
        if not self.takes_other_priors:
            raise InputError(
                f"{type(self).__name__} knows the run's own prior alone. If its `posterior` "
                "follows the prior that it is given, set `takes_other_priors = True`."
            )

    def check(self, job: Job) -> None:
        if any(observed.together for observed in job.observations.values()):
            self.require_together()

    @property
    def takes_fields_together(self) -> bool:
        return type(self).together is not PosteriorEstimator.together

    def for_publication(self, posterior: Posterior) -> Posterior:
        """The same posterior with the sampler for quoted results, where the checks use another."""
        if isinstance(posterior, LikelihoodPosterior):
            posterior.approximate = False
        return posterior

    def out_of_fold(
        self, t: np.ndarray, cut: np.ndarray, prior: Prior, folds: np.ndarray
    ) -> Posterior:
        """`posterior`, from the member (n,) that never saw each field. -1 means that none did."""
        return self.posterior(t, cut, prior)

    def at_cuts(
        self, t: np.ndarray, cuts: np.ndarray, rows: np.ndarray | None, prior: Prior | None = None
    ) -> list[Posterior]:
        """The posteriors at each of `cuts` (m, n_probes), from summaries (n, m, size).

        Simulated fields give their `rows` (n,), and are then predicted out of fold.
        """
        folds = self.compressor.linear.folds_of_rows(np.full(len(t), -1) if rows is None else rows)
        return [
            self.out_of_fold(s, np.tile(cut, (len(s), 1)), prior or self.design.prior, folds)
            for s, cut in zip(t.swapaxes(0, 1), cuts, strict=True)
        ]

    def at_rungs(self, t: np.ndarray, rows: np.ndarray | None = None) -> list[Posterior]:
        return self.at_cuts(t, self.design.cuts.rungs, rows)

    def __call__(
        self,
        observed: Observed,
        cut: np.ndarray,
        rows: np.ndarray | list[int] | None = None,
        prior: Prior | None = None,
    ) -> Posterior:
        """The posteriors of an observation's fields in `rows` (n,), at `cut` (n, n_probes).

        Fields that are taken together have one posterior, and one row of `cut`.
        """
        prior, data = prior or self.design.prior, observed.data
        if observed.mean:
            t = self.compressor.at(data, cut.repeat(len(data), 0))
            return self.posterior(t.mean(0, keepdims=True), cut, prior)
        if not observed.together:
            data = data if rows is None else data.take(rows)
            t = self.compressor.at(data, cut)
            return self.out_of_fold(t, cut, prior, self.compressor.linear.folds(data))
        return self.joint(observed, cut, prior)

    def joint(self, observed: Observed, cut: np.ndarray, prior: Prior) -> Posterior:
        """`together`, for an observation. It is kept, since its chains are slow."""
        self.require_together()
        if (key := (self, cut.tobytes(), prior)) not in observed.posteriors:
            t = self.compressor.at(observed.data, cut.repeat(len(observed.data), 0))
            observed.posteriors[key] = self.together(t, observed.boxes, cut, prior)
        joint: Posterior = observed.posteriors[key]
        return joint

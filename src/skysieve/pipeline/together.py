"""Many fields of one universe: one verdict and one posterior, from their mean statistics."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from skysieve.checks.diagnosis import Diagnosis, causes
from skysieve.checks.goodness import TYPICAL, GoodnessOfFit, Training, names_of_tests, shares
from skysieve.checks.ranks import Calibration, Verdict
from skysieve.checks.residuals import Expectation
from skysieve.checks.universes import Drawn, Universes, box_means, relevant_nuisances
from skysieve.compression.statistics import Family, Statistic
from skysieve.inference.importance import ImportancePosterior
from skysieve.pipeline.hybrid import Catalogue, Hybrid
from skysieve.pipeline.trained import Measured
from skysieve.storage import read_record
from skysieve.streams import stream

MAX_SIMULATIONS, MAX_VALUES = 4000, 2**25
FITTED, NULL = 2000, 999
"""Synthetic universes to fit the tests on, and to rank against."""


@dataclass(frozen=True)
class Tests:
    """The tests for one arrangement of boxes. `inverses` take mean estimates to parameters."""

    inverses: list[Expectation]
    goodness: list[GoodnessOfFit]
    used: np.ndarray
    """Which of the tests count."""

    def centre(self, y: np.ndarray, j: int, edges: np.ndarray) -> np.ndarray:
        """From universes' statistics y (n, ...), whose last are the estimates at each rung."""
        estimates = y[:, -len(self.inverses) * len(edges) :].reshape(len(y), -1, len(edges))
        u: np.ndarray = self.inverses[j].mean(estimates[:, j].clip(-20, 20)).clip(-edges, edges)
        return u

    def scores(self, y: np.ndarray, edges: np.ndarray) -> np.ndarray:
        each = [tests.scores(y, self.centre(y, j, edges)) for j, tests in enumerate(self.goodness)]
        return np.stack(each, axis=1)[..., self.used]


class Together:
    """Fitted when first asked, from the statistics that the run has cached.

    A field's vector is its statistics, and then its estimates of the parameters at each rung. A
    universe's is the fields' mean, with the log variance of those estimates in between.
    """

    def __init__(self, trained: Hybrid) -> None:
        self.trained, self.features, self.cuts = trained, trained.features, trained.cuts
        self.catalogue = read_record(
            trained.folders["verdict"] / "catalogue.safetensors", Catalogue
        )
        self.p, self.edges = len(self.features.statistics.labels), trained.prior.edges
        self.labels = [*self.features.statistics.labels] + [
            Statistic(f"scatter of {name} between fields", Family.AGREEMENT, (), k, (0.0, k))
            for k in self.cuts.ladder.tolist()
            for name in trained.prior.names
        ]
        self.names = np.array(names_of_tests(self.labels))
        ids, fitted = self.catalogue.ids, self.catalogue.fitted
        most = np.clip(MAX_VALUES // (self.p * trained.design.box_size), 200, MAX_SIMULATIONS)
        chosen = stream(trained.seed, "together").permutation(np.unique(ids[fitted]))[:most]
        self.rows = fitted[np.isin(ids[fitted], chosen)]
        self.fit = lru_cache(4)(self._fit)

    def _estimates(self, projected: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        select, d = self.features.projection.select, len(self.edges)
        each = [select(projected, np.tile(cut, (len(projected), 1)))[:, -d:] for cut in cuts]
        return np.hstack(each).astype(float)

    def _vectors(self, z: np.ndarray, projected: np.ndarray) -> np.ndarray:
        return np.hstack([z, self._estimates(projected, self.cuts.rungs)])

    @cached_property
    def _simulated(self) -> np.ndarray:
        return self._vectors(*self.trained.cached(self.rows))

    @cached_property
    def _phi(self) -> np.ndarray:
        c, rows = self.catalogue, self.rows
        nuisances = relevant_nuisances(self._simulated, c.u[rows], c.others[rows], c.ids[rows])
        return np.hstack([c.u[rows], nuisances])

    def _universes(self, y: np.ndarray) -> Universes:
        return Universes(
            y, self._phi, self.catalogue.weights[self.rows], self.catalogue.ids[self.rows]
        )

    @cached_property
    def _at_rungs(self) -> Universes:
        return self._universes(self._simulated)

    def _joined(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        floor = 0.01 * self._at_rungs.emulator.scatter(self._phi[:200]).mean(0)[self.p :] ** 2
        scatter = np.log(variance[:, self.p :].clip(0) + floor)
        return np.hstack([mean[:, : self.p], scatter, mean[:, self.p :]])

    def _of_boxes(self, y: np.ndarray, ids: np.ndarray, size: float = np.inf) -> np.ndarray:
        mean = box_means(y, ids, size)
        return self._joined(mean, box_means(y**2, ids, size) - mean**2)

    def _held_out(self, sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray] | None:
        """Held-out simulations as such universes, and their weights, if they are large enough."""
        held, nuisances = self.trained.held_out, self._phi[:, len(self.edges) :]
        ids = np.unique(self.catalogue.ids[self.rows], return_inverse=True)[1]
        shared = np.allclose(box_means(nuisances, ids)[ids], nuisances)
        counts = np.unique(held.ids, return_counts=True)[1]
        if len(sizes) > 1 or counts.min() < sizes[0] or not shared:
            return None
        y = self._of_boxes(self._vectors(*self.trained.cached(held.rows)), held.ids, sizes[0])
        return y, box_means(held.weights[:, None], held.ids)[:, 0] * counts

    def _fit(self, sizes: tuple[int, ...]) -> tuple[Tests, Calibration, bool]:
        """Tests are fitted on half of the simulations, and the null comes from the other half."""
        rng, d = stream(self.trained.seed, "universes"), len(self.edges)

        def draw(count: int, half: int) -> tuple[np.ndarray, Drawn]:
            drawn = self._at_rungs.draw(sizes, count, half, rng)
            return self._joined(drawn.mean, drawn.variance), drawn

        y, drawn = draw(FITTED, 0)
        truth, ids = drawn.phi[:, :d], drawn.ids
        estimates = drawn.mean[:, self.p :].reshape(FITTED, -1, d).swapaxes(0, 1)
        exact = self._held_out(sizes)
        # A synthetic null errs on the wide side, beside which faithful data would be too typical.
        unfair = [] if exact else [TYPICAL]
        if sizes[-1] > self.trained.design.box_size:  # no simulation shows how such a box scatters
            unfair.append(Family.AGREEMENT)
        inverses = [Expectation.fit(truth, e, len(np.unique(ids))) for e in estimates]
        tests = Tests(inverses, [], ~np.isin(self.names, unfair))
        units = np.append(self.features.standardiser.std, np.ones(len(self.labels) - self.p))
        training = Training(self.labels, units, y, truth, ids, 0.03 * self.p / len(np.unique(ids)))
        scales = np.array([np.nan if s.family in unfair else s.scale for s in self.labels])
        for j, k in enumerate(self.cuts.ladder):
            tests.goodness.append(
                GoodnessOfFit.fit(training, scales <= k, tests.centre(y, j, self.edges))
            )
        null, weights = exact or (draw(NULL, 1)[0], np.ones(NULL))
        validation, null = (tests.scores(y, self.edges) for y in (draw(NULL, 1)[0], null))
        calibration = Calibration.fit(
            validation, null, weights, np.arange(len(null)), shares(self.names.tolist())[tests.used]
        )
        return tests, calibration, exact is None

    def _observed(self, measured: Measured) -> np.ndarray:
        y = self._vectors(measured.z, measured.projected)
        return self._of_boxes(y, np.zeros(len(y), dtype=int))

    def verdict(self, measured: Measured, boxes: np.ndarray) -> Verdict:
        tests, calibration, approximate = self.fit(_sizes(boxes))
        scores = tests.scores(self._observed(measured), self.edges)
        verdict = calibration.verdict(scores, self.cuts.ladder, self.names[tests.used].tolist())
        return replace(verdict, approximate=approximate)

    def diagnose(
        self, measured: Measured, boxes: np.ndarray, verdict: Verdict, draws: np.ndarray
    ) -> Diagnosis:
        (tests, calibration, _), j = self.fit(_sizes(boxes)), verdict.decisive_rung[0]
        y, single = self._observed(measured), self.trained.vocabulary

        def restore(z: np.ndarray, columns: np.ndarray) -> np.ndarray:
            return single.restore(z, columns) if columns[0] < self.p else z

        vocabulary = replace(single, labels=self.labels, restore=restore)
        found = causes(tests.goodness[j], y, tests.centre(y, j, self.edges), draws, vocabulary)
        test = verdict.tests[calibration.standard(tests.scores(y, self.edges))[0, j].argmax()]
        return Diagnosis(float(self.cuts.ladder[j]), bool(verdict.passes[0]), test, found, None)

    def posterior(
        self, measured: Measured, boxes: np.ndarray, cut: np.ndarray
    ) -> ImportancePosterior:
        """From a Gaussian likelihood for the mean estimate at `cut` (1, n_probes).

        Its moments are those of synthetic universes, so they hold what the fields share.
        """
        rng, d = stream(self.trained.seed, "posterior together"), len(self.edges)
        universes = self._universes(self._estimates(self.trained.cached_projection[self.rows], cut))
        halves = [universes.draw(_sizes(boxes), 2 * FITTED, half, rng) for half in (0, 1)]
        y, truth = np.vstack([h.mean for h in halves]), np.vstack([h.phi[:, :d] for h in halves])
        observed = self._estimates(measured.projected, cut).mean(0)
        model = Expectation.fit(y, truth, len(universes.leverage))
        r = model.residuals(y, truth)

        def given(r: np.ndarray) -> ImportancePosterior:
            whitening = np.linalg.inv(np.linalg.cholesky(r.T @ r / len(r) + 1e-6 * np.eye(d)))

            def log_likelihood(u: np.ndarray) -> np.ndarray:
                chi2 = ((model.residuals(observed, u) @ whitening.T) ** 2).sum(1)
                # Gaussian for a few sigma. Data beyond that have failed, and need only stay finite.
                log_l: np.ndarray = -500 * np.log1p(chi2 / 1000) - np.log(model.scatter(u)).sum(1)
                return log_l

            return ImportancePosterior(self.trained.prior, cut, log_likelihood, rng)

        # The estimates' correlations turn with the parameters: take them from near the fit.
        distance = np.linalg.norm(truth - given(r).draw(100, rng)[0].mean(0), axis=1)
        return given(r[distance <= np.quantile(distance, 0.3)])


def _sizes(boxes: np.ndarray) -> tuple[int, ...]:
    return tuple(np.sort(np.unique(boxes, return_counts=True)[1]).tolist())

"""Many fields of one universe: one verdict and one predictive check, of their mean statistics."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from skysieve.checks.diagnosis import Diagnosis, causes, first_causes
from skysieve.checks.goodness import TYPICAL, GoodnessOfFit, Training, names_of_tests, shares
from skysieve.checks.predictive import Predictive, Predictor, Replicas
from skysieve.checks.probes import ProbeTests
from skysieve.checks.ranks import Calibration, Verdict, probe_tests
from skysieve.checks.residuals import Expectation
from skysieve.checks.universes import (
    Drawn,
    Universes,
    box_means,
    relevant_nuisances,
    standard_ranks,
)
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.trained import Measured
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.streams import stream
from skysieve.summaries.statistics import Family, Statistic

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
    alone: list[Expectation]
    """As `inverses`, for each probe and rung, if there are several probes."""
    probes: ProbeTests | None = None

    def own(self, y: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Each probe's own parameters (n, n_probes, n_scales, d)."""
        rungs, d = len(self.inverses), len(edges)
        estimates = y[:, -(len(self.alone) + rungs) * d :].reshape(len(y), -1, d).clip(-20, 20)
        u = np.stack([f.mean(estimates[:, i]) for i, f in enumerate(self.alone)], 1)
        return np.asarray(u.reshape(len(y), -1, rungs, d).clip(-edges, edges))

    def centre(self, y: np.ndarray, j: int, edges: np.ndarray) -> np.ndarray:
        """From universes' statistics y (n, ...), whose last are the estimates at each rung."""
        estimates = y[:, -len(self.inverses) * len(edges) :].reshape(len(y), -1, len(edges))
        u: np.ndarray = self.inverses[j].mean(estimates[:, j].clip(-20, 20)).clip(-edges, edges)
        return u

    def scores(self, y: np.ndarray, edges: np.ndarray) -> np.ndarray:
        each = [tests.scores(y, self.centre(y, j, edges)) for j, tests in enumerate(self.goodness)]
        more = [self.probes.scores(y, self.own(y, edges))] if self.probes else []
        return np.dstack([np.stack(each, axis=1)[..., self.used], *more])


class Together:
    """Fitted when first asked, from the statistics that the run has cached.

    A field's vector is its statistics, any probes' own estimates of the parameters, and the joint
    ones at each rung. A universe's is the fields' mean, with the log variance of the joint
    estimates after the statistics.
    """

    def __init__(self, trained: Hybrid) -> None:
        self.trained, self.features, self.cuts = trained, trained.features, trained.cuts
        self.catalogue = trained.catalogue
        self.p, self.edges = len(self.features.statistics.labels), trained.prior.edges
        self.labels = [*self.features.statistics.labels] + [
            Statistic(f"scatter of {name} between fields", Family.AGREEMENT, (), k, (0.0, k))
            for k in self.cuts.ladder.tolist()
            for name in trained.prior.names
        ]
        self.names = np.array(names_of_tests(self.labels))
        self.joint = -len(self.cuts.ladder) * len(self.edges)
        ids, fitted = self.catalogue.ids, self.catalogue.fitted
        rng, box = stream(trained.seed, "together"), trained.design.box_size
        chosen = rng.permutation(np.unique(ids[fitted]))[:MAX_SIMULATIONS]
        # Universes are drawn from whole boxes, so no simulation is thinned to less than one.
        most = max(MAX_VALUES // self.p, 200 * box)
        self.rows = thin(fitted[np.isin(ids[fitted], chosen)], ids, most, rng, least=box)
        self.fit, self.predictor = lru_cache(4)(self._fit), lru_cache(4)(self._fit_predictor)

    def _vectors(self, z: np.ndarray, projected: np.ndarray) -> np.ndarray:
        select, d, trained = self.features.projection.select, len(self.edges), self.trained
        rungs = range(len(self.cuts.ladder))
        own = [trained.alone(projected).reshape(len(z), -1)] if trained.probes else []
        joint = (select(projected, trained.rung(j, len(z)))[:, -d:] for j in rungs)
        return np.hstack([z, *own, *joint])

    @cached_property
    def _simulated(self) -> np.ndarray:
        # Not the cross-fitted estimates: their folds' offsets would not average away.
        z = self.trained.cached_z(self.rows)
        return self._vectors(z, self.features.project(z))

    @cached_property
    def _phi(self) -> np.ndarray:
        c, rows = self.catalogue, self.rows
        kept = relevant_nuisances(self._simulated, c.u[rows], c.others[rows], c.ids[rows])
        return np.hstack([c.u[rows], standard_ranks(c.others[rows])[:, kept]])

    def _universes(self, y: np.ndarray) -> Universes:
        ids = self.catalogue.ids
        weights = thinned_weights(self.catalogue.weights, self.rows, ids)
        return Universes(y, self._phi, weights, ids[self.rows])

    @cached_property
    def _at_rungs(self) -> Universes:
        return self._universes(self._simulated)

    def _joined(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        floor = 0.01 * self._at_rungs.emulator.scatter(self._phi[:200]).mean(0)[self.joint :] ** 2
        scatter = np.log(variance[:, self.joint :].clip(0) + floor)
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
        if (
            len(sizes) > 1
            or min(counts.min(), self.trained.design.box_size) < sizes[0]
            or not shared
        ):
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
        rungs = len(self.cuts.ladder)
        tests = Tests(inverses[-rungs:], [], ~np.isin(self.names, unfair), inverses[:-rungs])
        units = np.append(self.features.standardiser.std, np.ones(len(self.labels) - self.p))
        training = Training(self.labels, units, y, truth, ids, 0.03 * self.p / len(np.unique(ids)))
        scales = np.array([np.nan if s.family in unfair else s.scale for s in self.labels])
        for j, k in enumerate(self.cuts.ladder):
            tests.goodness.append(
                GoodnessOfFit.fit(training, scales <= k, tests.centre(y, j, self.edges))
            )
        null, weights = exact or (draw(NULL, 1)[0], np.ones(NULL))
        validation, more = draw(NULL, 1)[0], probe_tests(self.cuts.probes)
        if more:
            allowed = self.features.statistics.alone(self.cuts)
            sets = tests.own(y, self.edges), (validation, tests.own(validation, self.edges))
            found = ProbeTests.fit(training, allowed, *sets, tests.used)
            tests = replace(tests, probes=found)
        validation, null = (tests.scores(y, self.edges) for y in (validation, null))
        each_share = shares([*self.names, *more])[[*tests.used, *[True] * len(more)]]
        calibration = Calibration.fit(validation, null, weights, np.arange(len(null)), each_share)
        return tests, calibration, exact is None

    def _observed(self, measured: Measured) -> np.ndarray:
        y = self._vectors(measured.z, measured.projected)
        return self._of_boxes(y, np.zeros(len(y), dtype=int))

    def verdict(self, measured: Measured, boxes: np.ndarray) -> Verdict:
        tests, calibration, approximate = self.fit(_sizes(boxes))
        scores = tests.scores(self._observed(measured), self.edges)
        names = self.names[tests.used].tolist() + probe_tests(self.cuts.probes)
        verdict = calibration.verdict(scores, self.cuts.ladder, names)
        probes = {name: replace(v, approximate=approximate) for name, v in verdict.probes.items()}
        return replace(verdict, approximate=approximate, probes=probes)

    def diagnose(
        self, measured: Measured, boxes: np.ndarray, verdict: Verdict, draws: np.ndarray
    ) -> Diagnosis:
        tests, calibration, _ = self.fit(_sizes(boxes))
        y, single = self._observed(measured), self.trained.vocabulary

        def restore(z: np.ndarray, columns: np.ndarray) -> np.ndarray:
            return single.restore(z, columns) if columns[0] < self.p else z

        vocabulary = replace(single, labels=self.labels, restore=restore)
        j, found = first_causes(
            lambda j: causes(
                tests.goodness[j], y, tests.centre(y, j, self.edges), draws, vocabulary
            ),
            range(verdict.decisive_rung[0], len(tests.goodness)),
        )
        test = verdict.tests[calibration.standard(tests.scores(y, self.edges))[0, j].argmax()]
        return Diagnosis(float(self.cuts.ladder[j]), bool(verdict.passes[0]), test, found, None)

    def _fit_predictor(self, sizes: tuple[int, ...]) -> Predictor:
        c, held, columns = self.catalogue, self.trained.held_out, self._spectra
        y = self.trained.cached_z(self.rows)[:, columns]
        if sizes == (1,):
            sets = [
                Replicas(y, c.u[self.rows], c.ids[self.rows]),
                Replicas(self.trained.cached_z(held.rows)[:, columns], c.u[held.rows], held.ids),
            ]
        else:
            universes, rng = self._universes(y), stream(self.trained.seed, "predictive")
            halves = [universes.draw(sizes, FITTED, half, rng) for half in (0, 1)]
            sets = [Replicas(h.mean, h.phi[:, : len(self.edges)], h.ids) for h in halves]

        def restore(z: np.ndarray) -> np.ndarray:
            values = self.features.standardiser.restore(z, columns)
            return self.features.statistics.in_field_units(values, columns)

        return Predictor([self.labels[i] for i in columns], restore, *sets)

    @cached_property
    def _spectra(self) -> np.ndarray:
        """The columns of the band powers and cross-spectra, or of a vector's entries."""
        labels = self.features.statistics.labels
        return np.flatnonzero([s.is_two_point or s.family == Family.ENTRIES for s in labels])

    def predictive(
        self, z: np.ndarray, boxes: np.ndarray, draws: np.ndarray, cut: np.ndarray
    ) -> Predictive:
        """For the mean of one or more fields' z (n, p), given posterior `draws` at `cut`."""
        used = (self.features.statistics.needs(self.cuts)[self._spectra] <= cut).all(1)
        rng = stream(self.trained.seed, "replicas")
        return self.predictor(_sizes(boxes))(z[:, self._spectra].mean(0), draws, used, rng)


def _sizes(boxes: np.ndarray) -> tuple[int, ...]:
    return tuple(np.sort(np.unique(boxes, return_counts=True)[1]).tolist())

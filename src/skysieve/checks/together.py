"""One verdict for many fields of one universe: the same tests, with another null.

A universe's statistic is the mean over its fields. The null is that of whole held-out simulations
where those have as many fields. Otherwise it is a parametric bootstrap, and is called approximate.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from skysieve.checks.bootstrap import Bootstrap, Universes
from skysieve.checks.calibrator import Calibrator
from skysieve.checks.diagnosis import Cause, Diagnosis, Vocabulary, causes, first_causes
from skysieve.checks.goodness import (
    TYPICAL,
    GoodnessOfFit,
    TrainingSet,
    bonferroni_weights,
    names_of_tests,
)
from skysieve.checks.probes import ProbeTests
from skysieve.checks.ranks import Calibration, Verdict, probe_tests
from skysieve.checks.replicas import ReplicaPool, box_sizes
from skysieve.parameters.weights import effective_size
from skysieve.simulations.grouped import group_means
from skysieve.simulations.observations import Observed
from skysieve.simulations.split import MIN_HELD_OUT
from skysieve.streams import stream
from skysieve.summaries.emulator import Emulator
from skysieve.summaries.statistics import Family, Statistic

FITTED, NULL = 2000, 999
"""Synthetic universes to fit the tests on, and to rank against."""

Sizes = tuple[int, ...]
"""The number of fields in each of a universe's boxes."""


@dataclass(frozen=True)
class _Null:
    """The tests for one arrangement of boxes. `scores` takes universes' statistics (n, m)."""

    scores: Callable[[np.ndarray], np.ndarray]
    columns: list[str]
    calibration: Calibration
    approximate: bool


class JointScores:
    """For any tests: a universe's statistics are its fields' mean scores.

    The bootstrap draws on the calibration set's own scores, since no test was fitted on those.
    """

    def __init__(self, calibrator: Calibrator, pool: ReplicaPool) -> None:
        self.calibrator, self.pool, self.design = calibrator, pool, calibrator.design
        self.null = lru_cache(4)(self._null)

    def observed(self, observed: Observed) -> np.ndarray:
        """The universe's statistics (1, m)."""
        return self.calibrator.scores(observed.data).reshape(len(observed.data), -1).mean(0)[None]

    def held_out(self, size: int) -> np.ndarray:
        """The statistics of each held-out simulation's first `size` fields."""
        scores, held = self.calibrator.calibration.null, self.calibrator.held_out
        return group_means(scores.reshape(len(scores), -1), held.ids, size)

    def fit(
        self, sizes: Sizes, exact: bool, rng: np.random.Generator
    ) -> tuple[Callable[[np.ndarray], np.ndarray], list[str], np.ndarray, np.ndarray]:
        """The scoring function, its columns, and the validation and the null universes."""
        scores, columns = self.calibrator.calibration.null, self.calibrator.columns
        bootstrap = self.pool.bootstrap(
            scores.reshape(len(scores), -1), self.calibrator.held_out.rows
        )

        def draw() -> np.ndarray:
            return np.vstack([bootstrap.draw(sizes, NULL // 2, half, rng).mean for half in (0, 1)])

        null = self.held_out(sizes[0]) if exact else draw()
        return lambda y: y.reshape(len(y), -1, len(columns)), columns, draw(), null

    def weights(self, columns: list[str]) -> np.ndarray:
        return bonferroni_weights(columns)

    def _null(self, sizes: Sizes) -> _Null:
        held, rng = self.calibrator.held_out, stream(self.design.seed, "universes")
        counts = np.unique(held.ids, return_counts=True)[1]
        large_enough = min(counts.min(), self.design.box_size) >= sizes[0]
        totals = group_means(held.weights[:, None], held.ids)[:, 0] * counts
        can_fail = effective_size(totals) >= MIN_HELD_OUT - 1  # one fold may be too few
        exact = bool(len(sizes) == 1 and large_enough and can_fail)
        exact = exact and self.pool.nuisances_are_shared
        scores, columns, validation, null = self.fit(sizes, exact, rng)
        weights, ids = totals if exact else np.ones(len(null)), np.arange(len(null))
        calibration = Calibration.fit(
            scores(validation), scores(null), weights, ids, self.weights(columns)
        )
        return _Null(scores, columns, calibration, not exact)

    def __call__(self, observed: Observed) -> Verdict:
        null = self.null(box_sizes(observed.boxes))
        scores = null.scores(self.observed(observed))
        verdict = null.calibration.verdict(scores, self.design.cuts.ladder, null.columns)
        probes = {
            name: replace(own, approximate=null.approximate) for name, own in verdict.probes.items()
        }
        return replace(verdict, approximate=null.approximate, probes=probes)

    def causes(
        self, observed: Observed, rungs: range, draws: np.ndarray
    ) -> tuple[int, list[Cause]]:
        return rungs[0], []

    def diagnose(self, observed: Observed, verdict: Verdict, draws: np.ndarray) -> Diagnosis:
        """`draws` (m, d) are of the parameters that the trusted scales allow."""
        null, ladder = self.null(box_sizes(observed.boxes)), self.design.cuts.ladder
        j, found = self.causes(observed, range(verdict.decisive_rung[0], len(ladder)), draws)
        standard = null.calibration.standard(null.scores(self.observed(observed)))
        test = verdict.tests[standard[0, j].argmax()]
        return Diagnosis(float(ladder[j]), bool(verdict.passes[0]), test, found, None)


@dataclass(frozen=True)
class _JointFit:
    """Goodness-of-fit tests of universes' statistics y (n, m), which end in parameter estimates."""

    unbiased: list[Emulator]
    """They take mean estimates to parameters: for each probe and rung, and then each rung."""
    edges: np.ndarray
    rungs: int
    used: np.ndarray
    """Which of the goodness-of-fit columns count."""
    goodness: list[GoodnessOfFit]
    probes: ProbeTests | None = None

    def parameters(self, y: np.ndarray) -> np.ndarray:
        """Shape (n, n_probes + 1, n_scales, d): each of several probes' own, and then the joint."""
        d = len(self.edges)
        estimates = y[:, -len(self.unbiased) * d :].reshape(len(y), -1, d).clip(-20, 20)
        u = np.stack([f.mean(estimates[:, i]) for i, f in enumerate(self.unbiased)], 1)
        return np.asarray(u.reshape(len(y), -1, self.rungs, d).clip(-self.edges, self.edges))

    def __call__(self, y: np.ndarray) -> np.ndarray:
        u = self.parameters(y)
        each = [tests.scores(y, u[:, -1, j]) for j, tests in enumerate(self.goodness)]
        more = [self.probes.scores(y, u[:, :-1])] if self.probes else []
        return np.dstack([np.stack(each, axis=1)[..., self.used], *more])


class JointGoodnessOfFit(JointScores):
    """The goodness-of-fit tests, fitted again to mean statistics. A weak fault so adds up.

    A field's vector is its statistics, any probes' own estimates of the parameters, and the joint
    ones at each rung. A universe's is the fields' mean, with the log variance of the joint
    estimates after the statistics.
    """

    def __init__(self, calibrator: Calibrator, pool: ReplicaPool) -> None:
        super().__init__(calibrator, pool)
        self.linear = calibrator.compressor.linear
        self.statistics = calibrator.compressor.statistics
        self.p = len(self.statistics.labels)
        self.labels = [*self.statistics.labels] + [
            Statistic(f"scatter of {name} between fields", Family.AGREEMENT, (), k, (0.0, k))
            for k in self.design.cuts.ladder.tolist()
            for name in self.design.prior.names
        ]
        self.names = np.array(names_of_tests(self.labels))
        self.joint = slice(self.p - len(self.labels), None)
        """Where the joint estimates stand in a field's vector."""

    def _vectors(self, z: np.ndarray) -> np.ndarray:
        # One member's, for every field: the folds' own offsets would not average away.
        linear, cuts, projected = (
            self.linear,
            self.design.cuts,
            self.linear.project(z, self.calibrator.member),
        )
        own = [linear.by_probe(projected).reshape(len(z), -1)] if len(cuts.probes) > 1 else []
        return np.hstack([z, *own, *(linear.estimate(projected, cut) for cut in cuts.rungs)])

    @cached_property
    def _bootstrap(self) -> Bootstrap:
        return self.pool.bootstrap(self._vectors(self.statistics.of_simulations(self.pool.rows)))

    def _universe(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        scatter = self._bootstrap.emulator.scatter(self._bootstrap.phi[:200]).mean(0)[self.joint]
        log_variance = np.log(variance[:, self.joint].clip(0) + 0.01 * scatter**2)
        return np.hstack([mean[:, : self.p], log_variance, mean[:, self.p :]])

    def _of_groups(self, z: np.ndarray, ids: np.ndarray, size: float = np.inf) -> np.ndarray:
        y = self._vectors(z)
        mean = group_means(y, ids, size)
        return self._universe(mean, group_means(y**2, ids, size) - mean**2)

    def observed(self, observed: Observed) -> np.ndarray:
        return self._of_groups(self.statistics(observed.data), np.zeros(len(observed.data), int))

    def held_out(self, size: int) -> np.ndarray:
        held = self.calibrator.held_out
        return self._of_groups(self.statistics.of_simulations(held.rows), held.ids, size)

    def weights(self, columns: list[str]) -> np.ndarray:
        every = [*self.names, *probe_tests(self.design.cuts.probes)]
        return np.asarray(bonferroni_weights(every)[np.isin(every, columns)])

    def fit(
        self, sizes: Sizes, exact: bool, rng: np.random.Generator
    ) -> tuple[_JointFit, list[str], np.ndarray, np.ndarray]:
        """The tests are fitted on half of the simulations, and the null comes from the rest."""
        cuts, edges = self.design.cuts, self.design.prior.edges

        def draw(count: int = NULL, half: int = 1) -> tuple[np.ndarray, Universes]:
            drawn = self._bootstrap.draw(sizes, count, half, rng)
            return self._universe(drawn.mean, drawn.variance), drawn

        y, drawn = draw(FITTED, 0)
        truth, simulations = drawn.phi[:, : len(edges)], len(np.unique(drawn.ids))
        # The bootstrap errs on the wide side, beside which a faithful chi-squared would be too low.
        unfair = [] if exact else [TYPICAL]
        if sizes[-1] > self.design.box_size:  # no simulation shows how such a box scatters
            unfair.append(Family.AGREEMENT)
        estimates = drawn.mean[:, self.p :].reshape(FITTED, -1, len(edges)).swapaxes(0, 1)
        unbiased = [Emulator.fit(truth, estimate, simulations) for estimate in estimates]
        tests = _JointFit(unbiased, edges, len(cuts.ladder), ~np.isin(self.names, unfair), [])
        units = np.append(self.statistics.standardiser.std, np.ones(len(self.labels) - self.p))
        training = TrainingSet(self.labels, units, y, truth, drawn.ids, 0.03 * self.p / simulations)
        scales = np.array([np.nan if s.family in unfair else s.scale for s in self.labels])
        u = tests.parameters(y)
        for j, k in enumerate(cuts.ladder):
            tests.goodness.append(GoodnessOfFit.fit(training, scales <= k, u[:, -1, j]))
        columns = self.names[tests.used].tolist() + probe_tests(cuts.probes)
        null = self.held_out(sizes[0]) if exact else draw()[0]
        held = draw()[0]
        if len(cuts.probes) > 1:
            allowed = self.statistics.fixed.alone(cuts)
            own = u[:, :-1], (held, tests.parameters(held)[:, :-1])
            tests = replace(tests, probes=ProbeTests.fit(training, allowed, *own, tests.used))
        return tests, columns, held, null

    def causes(
        self, observed: Observed, rungs: range, draws: np.ndarray
    ) -> tuple[int, list[Cause]]:
        tests, y = self.null(box_sizes(observed.boxes)).scores, self.observed(observed)
        assert isinstance(tests, _JointFit)
        single, u = Vocabulary.of(self.statistics), tests.parameters(y)[:, -1]

        def restore(z: np.ndarray, columns: np.ndarray) -> np.ndarray:
            return single.restore(z, columns) if columns[0] < self.p else z

        vocabulary = replace(single, labels=self.labels, restore=restore)
        return first_causes(
            lambda j: causes(tests.goodness[j], y, u[:, j], draws, vocabulary), rungs
        )

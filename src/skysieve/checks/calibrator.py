"""The stage that turns every test's scores into p-values and a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from skysieve.checks.goodness import FINEST_SYNTHETIC, SYNTHETIC, bonferroni_weights
from skysieve.checks.ranks import Calibration, Null, Verdict
from skysieve.checks.test import Test
from skysieve.errors import InputError
from skysieve.parameters.resampling import Resampler
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job, Notes, Stage
from skysieve.store.stage_files import StageFiles

T = TypeVar("T", bound=Test)


@dataclass(frozen=True)
class HeldOut:
    """The calibration set, kept so that coverage can be tested without the simulations."""

    rows: np.ndarray
    summaries: np.ndarray
    """(n, n_scales, size)."""
    theta: np.ndarray
    weights: np.ndarray
    ids: np.ndarray
    """Each field's simulation."""

    def take(self, index: np.ndarray) -> "HeldOut":
        return HeldOut(*(values[index] for values in vars(self).values()))

    def at_most(self, size: int) -> "HeldOut":
        """That many fields or fewer, by systematic resampling over the simulations."""
        if len(self.rows) <= size:
            return self
        order = np.argsort(self.ids, kind="stable")
        drawn = Resampler(order, self.weights[order]).systematic(size)
        chosen, counts = np.unique(drawn, return_counts=True)
        return replace(self.take(chosen), weights=counts.astype(float))

    def positions(self, part: "HeldOut") -> np.ndarray:
        """Where the fields of `part` stand among these."""
        return np.searchsorted(self.rows, part.rows)


@dataclass(frozen=True)
class ParameterTable:
    """The parameters of every simulated field, kept to build the null for fields together."""

    u: np.ndarray
    """(n_fields, d) the inferred parameters, standardised by the prior."""
    others: np.ndarray
    """(n_fields, q) the nuisance parameters."""
    weights: np.ndarray
    ids: np.ndarray
    fitted: np.ndarray
    """The rows of the training and validation sets that lie inside the prior."""


class Calibrator(Stage):
    """It standardises the scores on the validation set, and ranks them in the calibration set.

    A cross-fitted run has one for each fold, with its own tests. The first serves the diagnosis.
    """

    name, version = "verdict", 2
    calibration: Calibration
    held_out: HeldOut
    table: ParameterTable
    """None in a run that was stored without fixed statistics."""

    def __init__(self, tests: Sequence[Test]) -> None:
        self.compressor, self._tests = tests[0].compressor, tests
        super().__init__(tests[0].design, self.compressor, *tests)

    @property
    def tests(self) -> list[Test]:
        return [test for test in self._tests if test.is_fitted]

    def find(self, kind: type[T]) -> T | None:
        return next((test for test in self.tests if isinstance(test, kind)), None)

    @property
    def columns(self) -> list[str]:
        return [column for test in self.tests for column in test.columns]

    def scores(self, data: FieldSet) -> np.ndarray:
        """Every test statistic (n, n_scales, n_columns)."""
        own = data.for_member(self.member)
        return data.once(self, lambda: np.dstack([test.scores(own) for test in self.tests]))

    @property
    def member(self) -> int | None:
        """The compressor's member that made the calibration set's summaries, and so makes a sky's.

        The ensemble's would be closer to the truth, and their scores not comparable.
        """
        return self.notes.get("member")

    @property
    def _order(self) -> list[str]:
        """The calibration knows each test by its position."""
        return [test.name for test in self._tests if test.is_fitted or test.author]

    def _checked_scores(self, test: Test, data: FieldSet) -> np.ndarray:
        """A NaN would count as the most unusual simulation, and then no field could fail."""
        if not test.author:
            return test.scores(data)
        columns = getattr(test, "columns", "")
        if isinstance(columns, str) or max(map(self.columns.count, columns), default=0) != 1:
            raise InputError(f'{test.author} needs `columns` with new names, as ("mine",).')
        scores = test.scores(data)
        shape = len(data), len(self.design.cuts.ladder), len(columns)
        if np.shape(scores) != shape:
            raise InputError(
                f"{test.author}.scores must have the shape (n, n_scales, n_columns), here "
                f"{shape}, not {np.shape(scores)}."
            )
        if not np.isfinite(scores).all():
            raise InputError(f"{test.author}.scores is NaN or infinite for some simulations.")
        return scores

    def fit(self, job: Job, files: StageFiles) -> Notes:
        simulations, held = job.simulations, job.simulations.held_out
        theta, weights, groups = simulations.theta, simulations.weights, simulations.groups
        rows, split = held.rows, simulations.split
        validation, null = (
            np.dstack([self._checked_scores(test, data) for test in self.tests])
            for data in (simulations.validation, held)
        )
        shares = np.tile(bonferroni_weights(self.columns), (null.shape[1], 1))
        shares[-1, np.equal(self.columns, SYNTHETIC)] *= FINEST_SYNTHETIC
        calibration = Calibration.fit(validation, null, weights[rows], groups[rows], shares)
        files.write("calibration", calibration)
        t = self.compressor.at_rungs(held)
        files.write("held_out", HeldOut(rows, t, theta[rows], weights[rows], groups[rows]))
        notes = {"tests": self._order, "member": simulations.member}
        if self.fold:
            return notes
        others = np.reshape([p.values for p in simulations.nuisances], (-1, len(theta))).T
        fitted = simulations.inside_prior(split.fitted)
        u = self.design.prior.standardise(theta)
        files.write("catalogue", ParameterTable(u, others, weights, groups, fitted))
        return notes

    def load(self, files: StageFiles) -> None:
        if (order := self.notes.get("tests", self._order)) != self._order:
            raise InputError(
                f"This run was calibrated for the tests {order}, but the recipe has {self._order}. "
                "Restore the recipe, or call skysieve.run again."
            )
        self.calibration = files.read("calibration", Calibration)
        self.held_out = files.read("held_out", HeldOut)
        if not self.fold:
            self.table = files.read("catalogue", ParameterTable | None)  # type: ignore[arg-type]

    def __call__(self, data: FieldSet) -> Verdict:
        """The verdict on each field alone."""
        return self.calibration.verdict(self.scores(data), self.design.cuts.ladder, self.columns)


class CrossConformal:
    """The verdict of all the folds: each scores a field with its own model, and ranks it."""

    def __init__(self, calibrators: Sequence[Calibrator]) -> None:
        self.stages, self.first = list(calibrators), calibrators[0]
        self.ladder = self.first.design.cuts.ladder

    @cached_property
    def _fitted(self) -> list[Calibrator]:
        return [calibrator for calibrator in self.stages if calibrator.is_fitted]

    @property
    def columns(self) -> list[str]:
        return self.first.columns

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(np.concatenate([c.held_out.rows for c in self._fitted]), kind="stable")

    @cached_property
    def held_out(self) -> HeldOut:
        """Every fold's calibration fields, in order of row."""
        parts = zip(*(vars(c.held_out).values() for c in self._fitted), strict=True)
        return HeldOut(*map(np.concatenate, parts)).take(self._order)

    @cached_property
    def null(self) -> Null:
        """Of the same fields."""
        null = Null.of([c.calibration for c in self._fitted])
        return Null(*(values[self._order] for values in vars(null).values()))

    def __call__(self, data: FieldSet) -> Verdict:
        """The verdict on each field alone."""
        z = np.stack([c.calibration.standard(c.scores(data)) for c in self._fitted])
        folds = self.first.compressor.linear.folds(data)
        own = np.flatnonzero((folds >= 0) & (folds < len(z)))  # simulations, passed as skies
        z[:, own] = z[folds[own], own]
        return self.null.verdict(z, self.ladder, self.columns)

    def of_held_out(self, part: HeldOut) -> Verdict:
        """The verdict on calibration fields, each against the other simulations."""
        z = self.null.as_every_model(self.null.z[self.held_out.positions(part)])
        return self.null.verdict(z, self.ladder, self.columns, part.ids)

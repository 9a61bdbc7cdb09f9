"""P-values as ranks among held-out simulations, and the verdict that follows from them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from skysieve.progress import text_table
from skysieve.simulations.grouped import mean_and_error

ALPHA = 0.05
COARSE_SHARE = 0.4
"""The weight of all coarser rungs beside the finest, whose tests see nearly all that theirs do."""

ALONE, PROBES_AGREE = " alone", "agreement of probes"


def probe_tests(probes: Collection[str]) -> list[str]:
    """The names of the tests that several probes add."""
    return [*(name + ALONE for name in probes), PROBES_AGREE] * (len(probes) > 1)


@dataclass(frozen=True, repr=False)
class Verdict:
    """How well the simulations describe each of n fields, scale by scale."""

    scales: np.ndarray
    """(n_scales,) the ladder."""
    p_values: np.ndarray
    """(n, n_scales) each valid by itself, not corrected for the other scales."""
    p_value: np.ndarray
    """(n,) overall, corrected for looking at many scales and tests."""
    trusted_scale: np.ndarray
    """(n,) the finest rung that passes, with all coarser ones, for every probe; 0 if none."""
    decisive_rung: np.ndarray
    """(n,) the index of the coarsest rung that fails the data by itself, or else of the finest."""
    tests: list[str]
    test_p_values: np.ndarray
    """(n, n_scales, n_tests) each test alone."""
    smallest_p_value: float
    """The least p-value that the calibration set can give."""
    approximate: bool = False
    """True where no held-out groups were that large, and the null is from a fitted model."""
    probes: dict[str, "Verdict"] = field(default_factory=dict)
    """Of several probes, each one's own verdict, which no other probe affects."""

    @property
    def trusted_scales(self) -> np.ndarray:
        """(n, n_probes) each probe's trusted scale.

        The probes that fail soonest alone get the joint `trusted_scale`, and so do all if each
        passes alone. The others keep their own.
        """
        if not self.probes:
            return self.trusted_scale[:, None]
        own = np.column_stack([verdict.trusted_scale for verdict in self.probes.values()])
        blamed = own == own.min(1, keepdims=True)
        limits = np.where(blamed, np.minimum(own, self.trusted_scale[:, None]), own)
        return np.where(self.passes[:, None], self.scales[-1], limits)

    @property
    def agreement(self) -> np.ndarray | None:
        """(n, n_scales) the p-value that the probes prefer the same parameters."""
        return self.test_p_values[..., self.tests.index(PROBES_AGREE)] if self.probes else None

    @property
    def passes(self) -> np.ndarray:
        """(n,) p_value > 0.05."""
        return self.p_value > ALPHA

    def __repr__(self) -> str:
        if len(self.p_value) > 1:
            return (
                f"Verdict on {len(self.p_value)} fields: {self.passes.sum()} pass. The median "
                f"p-value is {np.median(self.p_value):.2g}."
            )
        outcome = "passes" if self.passes[0] else f"FAILS, trusted to {self.trusted_scale[0]:g}"
        rows = [
            ["scale", *(f"{k:g}" for k in self.scales)],
            ["p", *(f"{p:.2g}" for p in self.p_values[0])],
        ]
        p = f"{'approximate ' * self.approximate}p = {self.p_value[0]:.2g}"
        return f"Verdict: {outcome} ({p})\n{text_table(rows)}"


def rank_p_values(
    scores: np.ndarray,
    null: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
    leave_out: np.ndarray | None = None,
    folds: np.ndarray | int = 0,
) -> np.ndarray:
    """(1 + rank) / (n + 1) of `scores` (m,) among the `null` scores of calibration fields.

    n counts simulations: each adds to the rank the share of its fields that score as high. That
    stays valid however strongly its fields are correlated. With unequal weights the 1 is a
    typical simulation's weight under the prior, so n is the effective number.

    For scores of calibration fields, `leave_out` (m,) names the simulation of each. It is then
    ranked among the other simulations only, as a new field would be.

    Where the calibration fields are in several `folds`, each scored by its own model, `scores`
    (n_folds, m) are each model's. They are ranked within their folds, and the counts are pooled.
    """
    simulations, index = np.unique(ids, return_inverse=True)
    totals, order = np.bincount(index, weights), np.argsort(null)
    places = np.searchsorted(null[order], np.atleast_2d(scores))
    above = sum(_tail_sums((weights * (folds == k))[order])[x] for k, x in enumerate(places))
    total, squares = totals.sum(), (totals**2).sum()
    if leave_out is not None:
        own, n, place = np.searchsorted(simulations, leave_out), len(null), places[0]
        # Sorted by simulation and then by score, the fields to leave out are one stretch.
        keys = np.sort(index[order] * n + np.arange(n))
        tails = _tail_sums(weights[order][keys % n])
        start, end = np.searchsorted(keys, own * n + place), np.searchsorted(keys, (own + 1) * n)
        above = above - (tails[start] - tails[end])
        total, squares = total - totals[own], squares - totals[own] ** 2
    one = squares / total
    p: np.ndarray = (one + above) / (one + total)
    return p.round(12)  # so that exactly 1 / 20 is not above 0.05


def _tail_sums(values: np.ndarray) -> np.ndarray:
    """The sum of values[i:], for i from 0 to len(values)."""
    return np.append(np.cumsum(values[::-1])[::-1], 0.0)


@dataclass(frozen=True)
class Calibration:
    """Turns scores (n, n_scales, n_tests), larger where more unusual, into verdicts."""

    centre: np.ndarray
    spread: np.ndarray
    null: np.ndarray
    weights: np.ndarray
    ids: np.ndarray

    @classmethod
    def fit(
        cls,
        validation: np.ndarray,
        calibration: np.ndarray,
        weights: np.ndarray,
        ids: np.ndarray,
        shares: np.ndarray,
    ) -> Self:
        """Standardise on the validation set, and keep the calibration set to rank against.

        It is the tests' upper tails that compete, so each score is scaled to rise as -log p does,
        from the median to the mean of the top tenth, and then offset by the log of its test's
        share (n_tests,) or (n_scales, n_tests). `weights` and `ids` are the calibration fields'.
        """
        ordered = np.sort(_finite(validation), axis=0)
        centre, top = np.median(ordered, axis=0), ordered[-max(1, len(ordered) // 10) :]
        # One wild simulation must not blunt a test.
        top = np.minimum(top, centre + 4 * (top[0] - centre))
        spread = np.maximum(top.mean(0) - centre, 1e-6) / (1 + np.log(5))
        return cls(centre - spread * np.log(shares), spread, calibration, weights, ids)

    def standard(self, scores: np.ndarray) -> np.ndarray:
        standard: np.ndarray = (_finite(scores) - self.centre) / self.spread
        return standard

    def overall(self, scores: np.ndarray) -> np.ndarray:
        """The score (n,) that the overall p-value ranks. It rises about as -log p does."""
        return np.asarray(_weighted(self.standard(scores)).max(-1))

    def verdict(self, scores: np.ndarray, scales: np.ndarray, tests: list[str]) -> Verdict:
        return Null.of([self]).verdict(self.standard(scores)[None], scales, tests)


def _weighted(z: np.ndarray) -> np.ndarray:
    """Each rung's largest standardised score (..., n_scales), offset by the log of its share."""
    coarser = z.shape[-2] - 1
    shares = np.append(np.full(coarser, COARSE_SHARE / max(coarser, 1)), 1)
    return np.asarray(z.max(-1) + np.log(shares))


@dataclass(frozen=True)
class Null:
    """Standardised scores z (n, n_scales, n_tests) of calibration fields, from one fold or more.

    Scores that are ranked against them have a first axis more, for each fold's model.
    """

    z: np.ndarray
    weights: np.ndarray
    ids: np.ndarray
    folds: np.ndarray

    @classmethod
    def of(cls, each: Sequence[Calibration]) -> Self:
        parts = [
            (c.standard(c.null), c.weights, c.ids, np.full(len(c.ids), k))
            for k, c in enumerate(each)
        ]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def _so_far(
        self, scores: np.ndarray, null: np.ndarray, leave_out: np.ndarray | None
    ) -> np.ndarray:
        """P-values (n, n_scales) with the look-elsewhere correction.

        The running maximum over scales is ranked against the simulations' maximum over all scales.
        """
        largest = np.maximum.accumulate(scores, axis=-1)
        overall = np.broadcast_to(null.max(1, keepdims=True), null.shape)
        return self._rank(largest, overall, leave_out)

    def _rank(
        self, scores: np.ndarray, null: np.ndarray, leave_out: np.ndarray | None = None
    ) -> np.ndarray:
        """Each column of `scores` (n_folds, n, ...) against that of `null`."""
        each = np.moveaxis(scores.reshape(*scores.shape[:2], -1), -1, 0)
        columns = zip(each, null.reshape(len(null), -1).T, strict=True)
        p = [rank_p_values(a, b, self.weights, self.ids, leave_out, self.folds) for a, b in columns]
        return np.stack(p, axis=1).reshape(scores.shape[1:])

    def verdict(
        self,
        z: np.ndarray,
        scales: np.ndarray,
        tests: list[str],
        leave_out: np.ndarray | None = None,
    ) -> Verdict:
        """To judge calibration fields themselves, give their simulations (n,) as `leave_out`."""
        null = self.z
        # Every rung meets the overall threshold, so faithful data are cut short 5% of the time.
        corrected = self._so_far(_weighted(z), _weighted(null), leave_out)
        p_values = self._rank(z.max(-1), null.max(-1), leave_out)
        # Once data have failed, coarse rungs get no benefit of the doubt. A fault tends to begin
        # before it is plain, so the last trusted rung must also pass by itself.
        clear = (corrected > ALPHA) & (self._so_far(z.max(-1), null.max(-1), leave_out) > ALPHA)
        trusted = np.where(clear & (p_values > ALPHA), scales, 0.0).max(1)
        found = Verdict(
            scales=scales.copy(),
            p_values=p_values,
            p_value=corrected[:, -1],
            trusted_scale=np.where(corrected[:, -1] > ALPHA, scales[-1], trusted),
            decisive_rung=(corrected[:, :-1] > ALPHA).sum(1),
            tests=list(tests),
            test_p_values=self._rank(z, null, leave_out),
            smallest_p_value=self.smallest_p_value,
            probes={
                test.removesuffix(ALONE): replace(self, z=null[..., [i]]).verdict(
                    z[..., [i]], scales, ["all"], leave_out
                )
                for i, test in enumerate(tests)
                if test.endswith(ALONE)
            },
        )
        return replace(found, trusted_scale=found.trusted_scales.min(1))

    @property
    def smallest_p_value(self) -> float:
        return float(self._rank(self.as_every_model(np.array([np.inf])), np.zeros(len(self.z)))[0])

    def as_every_model(self, z: np.ndarray) -> np.ndarray:
        """Scores that only one model may give, such as a simulation's, repeated for each."""
        return np.broadcast_to(z, (self.folds.max() + 1, *z.shape))

    def false_alarms(self, quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rate in each third of each parameter's prior, and its error, both (d, 3).

        `quantiles` (n, d) place the calibration fields in the prior.
        """
        overall = _weighted(self.z).max(1)
        alarm = self._rank(self.as_every_model(overall), overall, leave_out=self.ids) <= ALPHA
        third = np.minimum((3 * quantiles).astype(int), 2)
        rate, error = np.full((2, quantiles.shape[1], 3), np.nan)
        for i, j in np.ndindex(rate.shape):
            if (part := third[:, i] == j).any():
                rate[i, j], error[i, j] = mean_and_error(
                    alarm[part], self.weights[part], self.ids[part]
                )
                # No alarm among n simulations does not mean no uncertainty.
                error[i, j] = np.fmax(error[i, j], 1 / len(np.unique(self.ids[part])))
        return rate, error


def _finite(scores: np.ndarray) -> np.ndarray:
    """A score that overflowed belongs to data far from every simulation."""
    return np.nan_to_num(scores.astype(float), nan=1e30, posinf=1e30, neginf=1e30)

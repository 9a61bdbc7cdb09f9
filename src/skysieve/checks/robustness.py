"""How far a known systematic moves the posterior (DES paper, VI.1.1 and VI.1.2)."""

from dataclasses import dataclass
from itertools import combinations, product
from typing import Self

import numpy as np
from scipy import stats

from skysieve.inference.summary import covariance
from skysieve.simulations.grouped import group_totals

MAX_SHIFT, MAX_OFFSET = 0.3, 0.5
"""In sigmas: the limits on a contamination's shift, and on the miss of a known cosmology."""

MIN_DETECTED, MIN_BOXES = 0.5, 4


def _whitening(c: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.linalg.cholesky(c + 1e-9 * np.diag(np.diag(c) + 1e-290)))


@dataclass(frozen=True)
class Shift:
    """The mean move of the posterior, from clean mocks to their contaminated twins."""

    sigmas: float
    """The Mahalanobis distance, with the part that noise would give taken off."""
    error: float
    offset: np.ndarray
    """(k,) in physical units."""
    covariance: np.ndarray
    """(k, k) of the clean posteriors."""
    summaries: np.ndarray | None = None
    """The mean move of the compressor's summaries, if the run stored it."""

    @property
    def passes(self) -> bool:
        return self.sigmas + self.error <= MAX_SHIFT

    def in_widths_of(self, c: np.ndarray) -> float:
        """The same move, in the sigmas of another posterior, whose covariance is c (k, k)."""
        new, old = (np.linalg.norm(_whitening(x) @ self.offset) for x in (c, self.covariance))
        return float(self.sigmas * new / (old + 1e-300))

    @classmethod
    def of(cls, contaminated: np.ndarray, clean: np.ndarray, boxes: np.ndarray) -> Self:
        """From the twins' posterior samples (n, m, k), and their boxes (n,).

        Where the mocks span many posteriors' widths, shifts of opposite sign could cancel. The
        thirds at each end of each parameter are then tested too, and the worst counts.
        """
        after, before, each = contaminated.mean(1), clean.mean(1), covariance(clean)
        groups = [np.ones(len(boxes), bool)]
        if len(np.unique(boxes)) >= 3 * MIN_BOXES:
            # Ranked on both twins, so that the choice is unrelated to their difference's noise.
            for x in (after + before).T[before.var(0) > 2 * np.diag(each.mean(0))]:
                groups += [x <= np.quantile(x, 1 / 3), x >= np.quantile(x, 2 / 3)]
        shifts = [
            cls._of((after - before)[g], each[g].mean(0), boxes[g], clean.shape[1]) for g in groups
        ]
        return max(shifts, key=lambda shift: shift.sigmas + shift.error)

    @classmethod
    def _of(cls, offsets: np.ndarray, c: np.ndarray, boxes: np.ndarray, draws: int) -> Self:
        z = offsets @ _whitening(c).T
        mean, totals = z.mean(0), group_totals(z - z.mean(0), boxes) / len(z)
        noise = totals.T @ totals * len(totals) / max(len(totals) - 1, 1)
        if len(totals) < MIN_BOXES:  # too few to show their scatter: at least the sampler's
            noise = noise + 2 / (len(z) * draws) * np.eye(len(mean))
        along = mean @ noise @ mean / (mean @ mean + 1e-300)
        sigmas = np.sqrt(max(mean @ mean - np.trace(noise), 0))
        return cls(float(sigmas), float(np.sqrt(along)), offsets.mean(0), c)


@dataclass(frozen=True)
class Contamination:
    """One systematic, at each rung."""

    name: str
    n_fields: int
    shifts: list[Shift]
    detected: np.ndarray
    """The share of its fields whose verdict stops short of the rung."""
    false_alarms: np.ndarray
    """The same for their clean twins."""
    by_cut: list[Shift] | None = None
    """At each of `Robustness.tried`, if the run stored those."""

    @property
    def passes(self) -> np.ndarray:
        return np.array([shift.passes for shift in self.shifts])

    @property
    def dangerous(self) -> np.ndarray:
        """Biased, yet undetected in most fields."""
        return np.asarray(~self.passes & (self.detected < MIN_DETECTED))


@dataclass(frozen=True, repr=False)
class Robustness:
    """Every contamination, and the search for a cut. Cuts are scales, with 0 for "off"."""

    plane: list[str]
    contaminations: list[Contamination]
    limits: np.ndarray
    """(n_scales, n_probes) the cut for data that are trusted to each rung; all 0 if none passes."""
    tried: np.ndarray
    """(m, n_probes) the cuts that were tried, for which the next two are given."""
    merits: np.ndarray
    passed: np.ndarray
    complete: bool

    @property
    def cut(self) -> np.ndarray:
        """(n_probes,) the one of highest merit that passes every contamination."""
        return np.asarray(self.limits[-1])

    def best_below(self, trusted: np.ndarray, ladder: np.ndarray) -> np.ndarray:
        """The cuts (n, n_probes) for data whose probes are `trusted` (n, n_probes) that far."""
        finest = trusted.max(1)
        limits = np.where(finest[:, None] > 0, self.limits[np.searchsorted(ladder, finest)], 0)
        fits = (self.tried <= np.minimum(trusted, self.cut)[:, None]).all(2) & self.passed
        best = self.tried[np.where(fits, self.merits, -1).argmax(1)]
        best = np.where(fits.any(1, keepdims=True), best, 0)
        return np.where((limits <= trusted).all(1, keepdims=True), limits, best)

    def shifts_at(self, cut: np.ndarray, ladder: np.ndarray) -> dict[str, Shift]:
        """At `cut` (n_probes,), rounded up to rungs. If that was not tried, at its finest rung."""
        rungs = np.searchsorted(ladder, cut).clip(max=len(ladder) - 1)
        tried = np.flatnonzero((self.tried == np.where(cut > 0, ladder[rungs], 0)).all(1))
        return {
            one.name: one.by_cut[tried[0]] if one.by_cut and len(tried) else one.shifts[rungs.max()]
            for one in self.contaminations
        }

    def allows(self, cuts: np.ndarray, ladder: np.ndarray) -> np.ndarray:
        """Which `cuts` (n, n_probes) were shown to pass, or lie between cuts that were.

        Being coarser than the robust cut is not enough: there, two probes' shifts may cancel.
        """
        scales = np.append(0, ladder)
        passed = {*map(tuple, self.tried[self.passed].tolist()), (0.0,) * cuts.shape[1]}
        below = scales[np.searchsorted(scales, cuts, "right") - 1].tolist()
        above = np.append(scales, np.nan)[np.searchsorted(scales, cuts)].tolist()
        corners = (
            product(*map(set, zip(*pair, strict=True))) for pair in zip(below, above, strict=True)
        )
        return np.array([passed.issuperset(each) for each in corners])

    def __repr__(self) -> str:
        names, cut = ", ".join(one.name for one in self.contaminations), self.cut
        return f"Robustness to {names}: " + (
            f"the cut is {cut}" if cut.any() else "NO cut is robust"
        )


@dataclass(frozen=True)
class Recovery:
    """Whether many fields at one known point give it back, at one cut."""

    sigmas: float
    """The miss of the fields together, in one field's widths, in the worst plane."""
    error: float
    """The width of their joint posterior in that direction."""
    passes: bool | None
    """None where the miss is over the limit, but so few fields could give it by chance."""
    plane: list[int]

    @classmethod
    def of(cls, together: np.ndarray, alone: np.ndarray, truth: np.ndarray) -> Self:
        """From samples (m, k) of the joint posterior, those (n, m, k) of each, and the truth."""
        one, joint, miss = covariance(alone).mean(0), covariance(together), together.mean(0) - truth
        planes, found = list(combinations(range(len(truth)), min(2, len(truth)))), []
        for plane in map(list, planes):
            block = np.ix_(plane, plane)
            whitening = _whitening(one[block])
            z, spread = whitening @ miss[plane], whitening @ joint[block] @ whitening.T
            chi2 = ((_whitening(joint[block]) @ miss[plane]) ** 2).sum()
            real = stats.chi2.sf(chi2, len(plane)) < 0.01 / len(planes)
            sigmas = float(np.linalg.norm(z))
            passes = True if sigmas <= MAX_OFFSET else False if real else None
            error = float(np.sqrt(z @ spread @ z) / (sigmas + 1e-300))
            found.append(cls(sigmas, error, passes, plane))
        return max(found, key=lambda r: (r.passes is False, r.sigmas))

"""Which statistics make an observation fail: in which band and channel, and in which direction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from skysieve.checks.goodness import GoodnessOfFit
from skysieve.checks.ranks import ALPHA
from skysieve.checks.scan import Scan
from skysieve.summaries.statistics import Band, Family, Statistic
from skysieve.summaries.statistics_stage import Statistics

PER_FAMILY = 2
CLEAR = 5.0
"""A cause of this many sigmas keeps its place, however strong another is."""


@dataclass(frozen=True)
class Cause:
    """A statistic that departs from the simulations, at the parameters that fit the rest."""

    statistic: str
    family: str
    channels: tuple[int, ...]
    band: Band
    """The scales, or a vector's entries, where it departs."""
    sigmas: float
    """Positive where the observation is high. Not corrected for the search."""
    fraction: float | None
    """observed / expected - 1, for a power."""
    text: str
    bands: np.ndarray
    """(n_bands, 2) the whole series, for which the next two are given."""
    offsets: np.ndarray
    """Observed minus expected. For a power it is in the logarithm. Any other statistic is of the
    rescaled or preprocessed field, and so is not in the field's units: divide by `errors`."""
    errors: np.ndarray
    """The simulations' scatter, in the units of `offsets`."""


@dataclass(frozen=True)
class Explanation:
    """A systematic, or a mistake in the data, that would explain a failure."""

    name: str
    """A marginalised systematic's, or "gain", "offset", "layout" or "mask"."""
    amplitude: float
    error: float
    p_value: float | None
    """The verdict's, once it is allowed for. None for a mask, which cannot be undone."""
    text: str


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Why one observation fails at `scale`. One that passes is examined at the finest rung.

    That is the rung that decides the verdict or, if no statistic stands out there, the next at
    which one does.
    """

    scale: float
    passes: bool
    test: str
    """The test with the largest standardised statistic there."""
    causes: list[Cause]
    anomaly: np.ndarray | None
    """Shaped as one channel of a map. 5% of faithful fields exceed 1 somewhere."""
    systematics: list[Explanation] = field(default_factory=list)
    """Those that would explain the failure, best first."""
    explanation: str = ""
    """The best of them in words, or that there is none. It is empty if the observation passes."""

    def __repr__(self) -> str:
        outcome = (
            "passes" if self.passes else f"FAILS at the scale {self.scale:g}, in “{self.test}”"
        )
        lines = [f"Diagnosis: {outcome}", *(cause.text for cause in self.causes), self.explanation]
        return "\n  ".join(filter(None, lines))


@dataclass(frozen=True)
class Vocabulary:
    """How to name statistics, and to undo their standardisation."""

    labels: Sequence[Statistic]
    restore: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Called with values (n, m) and their columns (m,)."""
    symbol: str
    unit: str
    channels: int
    names: Sequence[str] = ()
    """The channels', if they have any."""

    @classmethod
    def of(cls, statistics: Statistics) -> "Vocabulary":
        design, geometry = statistics.design, statistics.design.cuts.geometry
        scales, channels = (geometry.symbol, geometry.unit), (design.channels, design.channel_names)
        return cls(statistics.labels, statistics.standardiser.restore, *scales, *channels)

    def subject(self, label: Statistic, band: Band) -> str:
        low, high = band
        if label.family == Family.ENTRIES:
            words = f"entry {low:g}" if low == high else f"the mean of entries {low:g} to {high:g}"
        elif high == 0 or (low == 0 and high == math.inf):
            words = label.name
        else:
            ends = [f"{float(f'{k:.3g}'):g}" for k in band]
            span = f"> {ends[0]}" if high == math.inf else f"= {ends[0]} to {ends[1]}"
            words = f"{label.name} at {self.symbol} {span} {self.unit}".rstrip()
        if self.channels == 1 or label.family in (Family.OWN, Family.AGREEMENT):
            return words
        one = len(label.channels) == 1
        if self.names:
            listed = " and ".join(self.names[c] for c in label.channels)
            return f"{words} {'in' if one else 'between'} {listed}"
        where = "in channel" if one else "between channels"
        return f"{words} {where} {' and '.join(map(str, label.channels))}"


def _cause(
    tests: GoodnessOfFit,
    scan: Scan,
    z: np.ndarray,
    draws: np.ndarray,
    vocabulary: Vocabulary,
    alpha: float,
) -> Cause | None:
    """The run of bands, and its offset, that best explain a series while the parameters float."""
    columns, n = tests.columns[scan.columns], len(scan.columns)
    mean, sigma = (
        f(draws)[:, scan.columns] for f in (tests.expectation.mean, tests.expectation.scatter)
    )
    observed, expected = (vocabulary.restore(x, columns) for x in (z[:, columns], mean))
    errors = np.maximum(
        np.median(vocabulary.restore(mean + sigma, columns) - expected, axis=0), 1e-100
    )
    r = (observed[0] - expected.mean(0)).clip(-1e30, 1e30) / errors
    floating = np.atleast_2d(np.cov((expected / errors).T))
    precision = np.linalg.pinv(scan.covariance + floating, hermitian=True)
    first, last = np.triu_indices(n)
    cores = (first[:, None] <= np.arange(n)) & (np.arange(n) <= last[:, None])
    filters = cores / errors @ precision
    information = (filters * cores / errors).sum(1)
    sizes, sigmas = filters @ r / information, filters @ r / np.sqrt(information)
    best, trials = np.abs(sigmas).argmax(), max(n / 2, 4)  # bands are correlated
    if abs(sigmas[best]) < stats.norm.isf(alpha / 2 / trials):
        return None
    offsets = errors * (r - floating @ precision @ (r - sizes[best] * cores[best] / errors))
    labels = [vocabulary.labels[i] for i in columns.tolist()]
    label, bands = labels[0], np.array([label.band for label in labels])
    band = (float(bands[cores[best], 0].min()), float(bands[cores[best], 1].max()))
    fraction = math.expm1(min(sizes[best], 700)) if label.family == Family.POWER else None
    size = "high" if sigmas[best] > 0 else "low"
    if fraction is not None:
        size = (
            f"{abs(fraction):.0%} {size}" if fraction < 2 else f"{1 + fraction:.2g} times too high"
        )
    text = f"{vocabulary.subject(label, band)} is {size} ({min(abs(sigmas[best]), 1e6):.1f} sigma)"
    return Cause(
        label.name,
        label.family.value,
        label.channels,
        band,
        float(sigmas[best]),
        fraction,
        text,
        bands,
        offsets,
        errors,
    )


def causes(
    tests: GoodnessOfFit, z: np.ndarray, u: np.ndarray, draws: np.ndarray, vocabulary: Vocabulary
) -> list[Cause]:
    """Each family's clearest departures, for one observation's z (1, p) and u (1, d).

    Only those count that would stand out among all the series, and then among a series' bands.
    A fault drags u with it, which can hide it. So sizes are measured from `draws` (m, d) of the
    parameters that the trusted scales allow, and a family that shows nothing at u is tried there.
    Families come in their own order, with the easiest to act on first, but a cause that the
    strongest dwarfs goes last.
    """

    def surprise_at(point: np.ndarray) -> np.ndarray:
        r = tests.residuals(z, point)
        return np.array([scan.minus_log_p(r, point)[0] for scan in tests.scans])

    def strongest(members: np.ndarray, minus_log_p: np.ndarray) -> list[Scan]:
        clear = members[minus_log_p[members] > math.log(len(tests.scans) / ALPHA)]
        return [tests.scans[i] for i in clear[np.argsort(-minus_log_p[clear])][:PER_FAMILY]]

    dragged, trusted, found = surprise_at(u), surprise_at(draws.mean(0, keepdims=True)), []
    for members in map(np.flatnonzero, tests.families):
        scans, alpha = strongest(members, dragged), ALPHA
        if not scans:  # the trusted parameters' own error adds surprise, so the bar is higher
            scans, alpha = strongest(members, trusted), ALPHA / len(tests.scans)
        candidates = [_cause(tests, scan, z, draws, vocabulary, alpha) for scan in scans]
        found += sorted(filter(None, candidates), key=lambda cause: cause.statistic != "power")
    largest = max((abs(cause.sigmas) for cause in found), default=0)
    return sorted(found, key=lambda cause: abs(cause.sigmas) < min(largest / 4, CLEAR))


def first_causes(causes_at: Callable[[int], list[Cause]], rungs: range) -> tuple[int, list[Cause]]:
    """The first of `rungs` to show any. A narrow, coarse failure must not hide a plain one."""
    return next(((j, found) for j in rungs if (found := causes_at(j))), (rungs[0], []))

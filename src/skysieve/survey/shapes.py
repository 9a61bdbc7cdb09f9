"""Shape noise: the weighted mean of randomly turned ellipticities (DES paper, III.4.2)."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats

from skysieve.errors import InputError

MAX_EXPLICIT = 10
"""In pixels with at most this many galaxies, every ellipticity is drawn."""

MAX_TABULATED = 512
SAMPLE_SIZE = 2**18
EDGES = np.geomspace(1e-15, 1e15, 30 * 64 + 1)
"""Galaxies are grouped by weight, in steps of 4%."""


@dataclass(frozen=True)
class Shapes:
    """The distribution of one bin's ellipticities, divided by the response, and weights.

    Drawing every galaxy would take most of a mock's time. So a fuller pixel gets one draw, with the
    exact variance and kurtosis of the weighted mean of that many.
    """

    sample: np.ndarray
    """(2, n) |e| and the weight w of a random sample of the galaxies."""
    groups: np.ndarray
    """(5, n_groups) for each group of weights, the sums of 1, w, w^2, (w |e|)^2 and (w |e|)^4."""

    @classmethod
    def of(cls, chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> "Shapes":
        """From a catalogue's |e| and weights, a chunk at a time."""
        tally = ShapeTally()
        for e, w in chunks:
            tally.add(e, w)
        return tally.shapes()

    @classmethod
    def from_distribution(cls, sigma_e: float, efficiency: float) -> "Shapes":
        """Gaussian ellipticities, and gamma-distributed weights with n_eff / n = `efficiency`."""
        u = (stats.qmc.Sobol(2, scramble=False).random(2**14) + 2.0**-15).T
        w = np.ones(len(u[0]))
        if efficiency < 0.999:
            w = stats.gamma.ppf(u[1], efficiency / (1 - efficiency))
        e = stats.rayleigh.ppf(u[0])
        return cls.of([(e * sigma_e / cls.of([(e, w)]).sigma_e, w)])

    @property
    def sigma_e(self) -> float:
        """For one component. The noise power is sigma_e^2 / n_eff."""
        return float(np.sqrt(self.groups[3].sum() / self.groups[2].sum() / 2))

    @property
    def efficiency(self) -> float:
        """n_eff / n."""
        n, w, w2 = self.groups[:3].sum(1)
        return float(w**2 / (n * w2))

    def moments(self, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means of |noise|^2 and |noise|^4 in pixels of `n` galaxies, for n > 4.

        With 1 / W^k = int dt t^(k - 1) exp(-t W) / (k - 1)!, the galaxies are independent.
        """
        count, w, _, second, fourth = self.groups / self.groups[0].sum()
        log_x = np.linspace(-14, 9, 120)
        t = np.exp(log_x) / (n[:, None] * w.sum())
        decay = np.exp(-t[..., None] * (w / count))
        m, a, b, n = decay @ count, decay @ second, decay @ fourth, n[:, None]
        pairs = n * b * m ** (n - 1) + 2 * n * (n - 1) * a**2 * m ** (n - 2)
        integrands = t**2 * n * a * m ** (n - 1), t**4 / 6 * pairs
        return np.trapezoid(integrands[0], log_x), np.trapezoid(integrands[1], log_x)

    @cached_property
    def _table(self) -> np.ndarray:
        """(2, MAX_TABULATED + 1) s and a, for n |noise|^2 = s X (1 + a X) with X exponential.

        That is the Cornish-Fisher form, which is right in every moment to first order in 1 / n.
        """
        n, a = np.geomspace(MAX_EXPLICIT, MAX_TABULATED, 24), np.geomspace(0.05, 100, 5000) - 0.1
        second, fourth = self.moments(n)
        a = np.interp(fourth / second**2, (2 + 12 * a + 24 * a**2) / (1 + 2 * a) ** 2, a)
        s = n * second / (1 + 2 * a)
        inverse = 1 / np.arange(MAX_TABULATED + 1).clip(MAX_EXPLICIT)
        return np.array([np.interp(-inverse, -1 / n, x) for x in (s, a)], np.float32)

    def _parameters(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        s, a = self._table.take(np.minimum(counts, MAX_TABULATED).astype(int), 1)
        if counts.max(initial=0) > MAX_TABULATED:  # both reach their limits as 1 / n
            limit = 2 * self.sigma_e**2 / self.efficiency
            share = MAX_TABULATED / counts.clip(MAX_TABULATED)
            s, a = limit + (s - limit) * share, a * share
        return s, a

    def galaxies(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Complex ellipticities (n,) and their weights."""
        size, w = self.sample[:, rng.integers(self.sample.shape[1], size=n)]
        return size * np.exp(2j * np.pi * rng.random(n, np.float32)), w

    def noise(self, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The shear (2, n_pixels) of pixels with `counts` galaxies. An empty pixel gets 0."""
        u, angle = rng.random((2, len(counts)), np.float32)
        s, a = self._parameters(counts)
        x = -np.log(1 - u)
        size = np.sqrt(s * x * (1 + a * x) / counts.clip(1))
        angle *= np.float32(2 * np.pi)
        few = np.flatnonzero(counts <= MAX_EXPLICIT)
        pixel = np.arange(len(few)).repeat(counts[few].astype(int))
        e, w = self.galaxies(len(pixel), rng)
        total, *sums = (np.bincount(pixel, x, len(few)) for x in (w, w * e.real, w * e.imag))
        size[few] = np.hypot(*sums) / (total + 1e-300)
        return np.stack([size * np.cos(angle), size * np.sin(angle)])


class ShapeTally:
    """Accumulates a catalogue's `Shapes` in fixed memory."""

    def __init__(self) -> None:
        self.groups = np.zeros((5, len(EDGES) + 1))
        self.sample = np.empty((3, 0))
        self.rng = np.random.default_rng(0)
        self.threshold = 1.0

    def add(self, e: np.ndarray, w: np.ndarray) -> None:
        e, w = e.astype(float), w.astype(float)
        group, square = np.searchsorted(EDGES, w), (w * e) ** 2
        for total, x in zip(self.groups, (None, w, w**2, square, square**2), strict=True):
            total += np.bincount(group, x, len(total))
        # Reservoir sampling: keep the galaxies with the lowest random numbers.
        lots = self.rng.random(len(e))
        self.sample = np.hstack([self.sample, np.stack([e, w, lots])[:, lots < self.threshold]])
        if self.sample.shape[1] > SAMPLE_SIZE:
            self.sample = self.sample[:, np.argpartition(self.sample[2], SAMPLE_SIZE)[:SAMPLE_SIZE]]
            self.threshold = self.sample[2].max()

    def shapes(self, response: float = 1.0) -> Shapes:
        if not self.groups[3].any():
            raise InputError("A source bin has no galaxy with a shape and a weight.")
        groups = self.groups[:, self.groups[0] > 0] / response ** np.c_[[0, 0, 0, 2, 4]]
        return Shapes((self.sample[:2] / np.c_[[response, 1]]).astype(np.float32), groups)

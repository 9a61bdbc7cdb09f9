"""Fixed statistics of a periodic box: spectra, one-point distributions and band-pass moments."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from skysieve.compression.preprocessing import Preprocessing
from skysieve.compression.statistics import FixedStatistics, Statistic
from skysieve.geometry import Box

QUANTILES = (0.005, 0.03, 0.1, 0.27, 0.5, 0.73, 0.9, 0.97, 0.995)
POWER, SHAPE, ONE_POINT = "band powers", "non-Gaussian", "one-point"

Term = tuple[str, str, float, Tensor]
"""Name, family, scale, and values (n, channels), or (n, channels, channels) for pairs."""


def band_edges(box: Box, wanted: np.ndarray, rungs: Sequence[float]) -> list[float]:
    """Edges from 0 to inf: the rungs, and those `wanted` that are not close to one.

    An edge that would leave a band with no modes is dropped.
    """
    finite = [k for k in rungs if k < math.inf]
    gap = math.log(wanted[-1] / wanted[-2]) / 2 if len(wanted) > 1 else 0.1
    apart = [float(k) for k in wanted if all(abs(math.log(k / r)) > gap for r in finite)]
    edges = [0.0]
    for k in sorted(apart + finite):
        if box.band(edges[-1], k).any():
            edges.append(k)
    return [*map(float, edges), math.inf]


class Bands:
    """Sums of a product of two fields' modes over sharp bands, which add up to the covariance."""

    def __init__(self, box: Box, edges: Sequence[float]) -> None:
        self.edges = [(low, high) for low, high in pairwise(edges) if box.band(low, high).any()]
        self.multiplicity = box.multiplicity
        # Modes in no band go to a last bin, which is dropped.
        self.index = torch.full(box.q.shape, len(self.edges))
        for j, (low, high) in enumerate(self.edges):
            self.index[box.band(low, high)] = j

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """Shape (..., n_bands) from modes (..., rows, columns)."""
        product = ((a.real * b.real + a.imag * b.imag) * self.multiplicity).flatten(-2)
        total = product.new_zeros(*product.shape[:-1], len(self.edges) + 1)
        return total.index_add_(-1, self.index.flatten(), product)[..., :-1]

    def names(self) -> list[str]:
        return [f"k = {low:.3g} to {high:.3g}" for low, high in self.edges]


def _mean(x: Tensor) -> Tensor:
    return x.mean((-2, -1))


class BoxStatistics(FixedStatistics):
    """Statistics of the raw field x in sharp bands, and of the preprocessed field g at each level.

    Sharp bands of x see the top of a cut's band, which the cut's kernel all but removes. At a
    level k, g is the preprocessed field cut at k. Levels are the rungs and steps of sqrt(2).
    """

    def __init__(self, box: Box, channels: int, ladder: Sequence[float]) -> None:
        self.box, self.fitting_fields = box, 256
        self.preprocessing = Preprocessing((channels, 1, 1))
        # Even in sqrt(k): between log bands, too sparse at low k, and even ones, too wide there.
        fine = np.linspace(math.sqrt(2 * box.fundamental), math.sqrt(box.nyquist), 14) ** 2
        self.fine = Bands(box, band_edges(box, fine[:: 1 if box.pixels >= 32 else 2], ladder))
        steps = box.nyquist / math.sqrt(2) ** np.arange(12)[::-1]
        self.levels = band_edges(box, steps[steps > 3.9 * box.fundamental], ladder)[1:]
        self.grids = {k: box.coarsened(k) for k in self.levels}
        self.windows = {
            k: self.grids[k].window(torch.tensor(k, dtype=torch.float64)) for k in self.levels[:-1]
        }
        self.bands = {
            k: Bands(self.grids[k], [0.0, k / 4, k / 2, k, math.inf]) for k in self.levels[:-1]
        }
        self.bands[math.inf] = self.fine
        self.pairs = torch.triu_indices(channels, channels, 1)
        singles = [(c,) for c in range(channels)]
        pairs = [tuple(pair) for pair in self.pairs.T.tolist()]
        self.labels = [
            Statistic(name, family, group, scale)
            for name, family, scale, values in self._terms(torch.zeros(1, channels, *box.shape))
            for group in (singles if values.ndim == 2 else pairs)
        ]

    def alike(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pixels = x.reshape(*x.shape[:2], -1)
        chosen = rng.permutation(pixels.shape[-1])[:4096]
        return pixels[..., chosen].swapaxes(1, 2).reshape(-1, x.shape[1])

    def __call__(self, x: Tensor) -> Tensor:
        i, j = self.pairs
        return torch.cat([v if v.ndim == 2 else v[:, i, j] for *_, v in self._terms(x)], dim=1)

    @property
    def floor(self) -> float:
        """Variances below this are rounding noise, which follows every scale, cut or not."""
        return float(self.preprocessing.eps) ** 2

    def _normalised(self, x: Tensor) -> Tensor:
        """`x` at zero mean and unit variance, or zero if it is only rounding noise."""
        x = x - _mean(x)[..., None, None]
        variance = _mean(x * x)[..., None, None]
        return x * torch.where(variance > self.floor, variance.rsqrt(), 0)

    def _power(self, bands: Bands, modes: Tensor) -> Tensor:
        return bands(modes, modes).clamp(min=self.floor)

    def _terms(self, x: Tensor) -> Iterator[Term]:
        x = self.preprocessing.rescale(x)
        modes = self.box.modes(x)
        yield "mean", ONE_POINT, self.box.scale_range[0], modes[..., 0, 0].real
        yield from self._raw_spectra(modes)
        for low, k in pairwise([0.0, *self.levels]):
            grid = self.grids[k]
            kept = grid.crop(modes) * grid.below(k)
            g = self.preprocessing(grid.field(kept * self.windows[k]) if k < math.inf else x)
            g_modes, delta = grid.modes(g), self._normalised(g)
            yield from self._one_point(g, k)
            yield from self._spectra(g, g_modes, k)
            yield from self._morphology(delta, k)
            for start in (low, 0.0) if 0 < low < k < math.inf else (low,):
                band = grid.field(kept * grid.band(start, k))
                yield from self._moments(band, delta, f"k = {start:.3g} to {k:.3g}", k)
            if k == math.inf:
                yield from self._uncut(g_modes, modes)

    def _raw_spectra(self, modes: Tensor) -> Iterator[Term]:
        power = self._power(self.fine, modes)
        cross = torch.stack([self.fine(modes[:, [c]], modes) for c in range(modes.shape[1])], 1)
        r = self._fisher(cross, power[:, :, None], power[:, None])
        for j, (name, (_, k)) in enumerate(zip(self.fine.names(), self.fine.edges, strict=True)):
            yield f"power at {name}", POWER, k, power[..., j].log()
            yield f"correlation of channels at {name}", POWER, k, r[..., j]

    def _one_point(self, g: Tensor, k: float, of: str = "g") -> Iterator[Term]:
        ordered = torch.from_numpy(np.sort(g.flatten(-2).numpy()))  # ten times torch's speed
        mean, std = ordered.mean(-1), ordered.var(-1).clamp(min=self.floor).sqrt()
        yield f"mean of {of}", ONE_POINT, k, mean
        yield f"spread of {of}", ONE_POINT, k, std.log()
        # Means between quantiles: less noisy than the quantiles, and smooth for counts.
        cuts = np.unique(np.round(np.array([0, *QUANTILES, 1]) * ordered.shape[-1]).astype(int))
        for a, b in pairwise(cuts):
            name = f"{of} from quantile {a / cuts[-1]:.3g} to {b / cuts[-1]:.3g}"
            yield name, ONE_POINT, k, (ordered[..., a:b].mean(-1) - mean) / std

    def _spectra(self, g: Tensor, g_modes: Tensor, k: float) -> Iterator[Term]:
        """The power of g, its skew spectrum <g g^2>, and its channels' correlations."""
        bands = self.bands[k]
        delta = g - _mean(g)[..., None, None]
        squared = self.grids[k].modes(delta**2)
        power, power2 = self._power(bands, g_modes), self._power(bands, squared)
        skew = self._fisher(bands(g_modes, squared), power, power2)
        for j, name in enumerate(bands.names()):
            yield f"power of g at {name}", POWER if k == math.inf else SHAPE, k, power[..., j].log()
            yield f"skew spectrum of g at {name}", SHAPE, k, skew[..., j]
        covariance = delta.flatten(-2) @ delta.flatten(-2).mT / delta[0, 0].numel()
        variance = _mean(delta**2)
        r = self._fisher(covariance, variance[:, :, None], variance[:, None])
        yield "correlation of channels in g", SHAPE, k, r

    def _moments(self, band: Tensor, delta: Tensor, name: str, k: float) -> Iterator[Term]:
        """The shape of a band-passed field's distribution, and how its amplitude follows g.

        `delta` is g, normalised.
        """
        b = self._normalised(band)
        square, size = b * b, b.abs()
        yield f"sparsity at {name}", SHAPE, k, (_mean(size) + 0.01).log()
        yield f"skewness at {name}", SHAPE, k, _mean(square * b).asinh()
        yield f"kurtosis at {name}", SHAPE, k, (_mean(square * square) + 0.01).log()
        yield f"coupling to g at {name}", SHAPE, k, _mean(size * delta)
        yield f"coupling to g^2 at {name}", SHAPE, k, _mean(size * delta**2) - _mean(size)

    def _morphology(self, delta: Tensor, k: float, of: str = "g") -> Iterator[Term]:
        """Slopes and curvatures of the normalised g, which tell peaks from filaments and voids."""
        f = delta.float()
        up, down, left, right = (f.roll(step, axis) for axis in (-2, -1) for step in (1, -1))
        dx, dxx, dyy = up - down, up + down - 2 * f, left + right - 2 * f
        dxy = (dx.roll(1, -1) - dx.roll(-1, -1)) / 4
        shear = ((dxx - dyy) ** 2 + 4 * dxy**2).sqrt()
        measures = {
            "slope": (dx**2 + (left - right) ** 2).sqrt(),
            "shear": shear,
            "upper curvature": (dxx + dyy + shear).abs(),
            "lower curvature": (dxx + dyy - shear).abs(),
        }
        for name, size in measures.items():
            mean = _mean(size) + 1e-6
            relative = size / mean[..., None, None]
            yield f"{name} of {of}", SHAPE, k, mean.log()
            yield f"evenness of the {name} of {of}", SHAPE, k, _mean((relative + 0.1).log())
            yield f"{name} of {of} against its value", SHAPE, k, _mean(relative * f)
            yield f"{name} of {of} against its square", SHAPE, k, _mean(relative * f * f)

    def _uncut(self, g_modes: Tensor, modes: Tensor) -> Iterator[Term]:
        """With no cut, g itself may be filtered."""
        box, inf = self.box, math.inf
        powers = self._power(self.fine, modes), self._power(self.fine, g_modes)
        r = self._fisher(self.fine(modes, g_modes), *powers)
        for j, name in enumerate(self.fine.names()):
            yield f"correlation of x and g at {name}", SHAPE, inf, r[..., j]
        edges = [k for k in box.nyquist / 2.0 ** np.arange(4) if k > 3.9 * box.fundamental]
        for high, low in pairwise([inf, *edges]):
            # Gaussian tapers keep each band local, so that it can follow its environment.
            coarse, finer = (torch.exp(-2 * (box.q / k) ** 2) for k in (low, high))
            smooth = box.field(g_modes * coarse)
            band = box.field(g_modes * (finer - coarse))
            delta, name = self._normalised(smooth), f"g smoothed at k = {low:.3g}"
            yield from self._moments(band, delta, f"k = {low:.3g} to {high:.3g} in g", inf)
            yield from self._one_point(smooth, inf, name)
            if low > box.nyquist / 3:
                yield from self._morphology(delta, inf, name)

    def _fisher(self, covariance: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Fisher's transform of a correlation, from variances `a` and `b`. Finite at 1."""
        r = torch.where(torch.minimum(a, b) > self.floor, covariance / (a * b).sqrt(), 0)
        return torch.atanh(r.clamp(-1 + 1e-6, 1 - 1e-6))

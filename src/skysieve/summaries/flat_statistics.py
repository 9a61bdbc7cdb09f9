"""Fixed statistics of boxes and patches: spectra, one-point distributions and band-pass moments."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import sort
from skysieve.geometry import Flat
from skysieve.summaries.levels import (
    Bands,
    Level,
    band_edges,
    direction_weights,
    fisher,
    quantile_levels,
)
from skysieve.summaries.preprocessing import Preprocessing
from skysieve.summaries.statistics import (
    GAUSSIANISED,
    RAW,
    Band,
    Family,
    FixedStatistics,
    Statistic,
)

QUANTILES = (0.005, 0.03, 0.1, 0.27, 0.5, 0.73, 0.9, 0.97, 0.995)
POWER, SHAPE, ONE_POINT = Family.POWER, Family.SHAPE, Family.ONE_POINT

Term = tuple[str, Family, Band, Tensor]
"""Name, family, band, and values (n, channels), or (n, channels, channels) for pairs."""


class FlatStatistics(FixedStatistics):
    """Statistics of the raw field x in sharp bands, and of the preprocessed field g at each level.

    Sharp bands of x see the top of a cut's band, which the cut's kernel all but removes. At a
    level k, g is the Gaussianised field cut at k. Levels are the rungs and steps of sqrt(2).
    """

    def __init__(self, geometry: Flat, channels: int, ladder: Sequence[float]) -> None:
        self.geometry, grid = geometry, geometry.grid
        self.fitting_fields = int(np.clip(2**28 // math.prod(grid.shape), 16, 256))
        self.preprocessing = Preprocessing((channels, *[1] * len(grid.shape)))
        # Even in sqrt(k): between log bands, too sparse at low k, and even ones, too wide there.
        low, high = np.sqrt(geometry.scale_range)
        fine = np.linspace(low, high, 14) ** 2
        self.fine = Bands(
            grid, band_edges(grid, fine[:: 1 if geometry.pixels >= 32 else 2], ladder)
        )
        steps = geometry.nyquist / math.sqrt(2) ** np.arange(12)[::-1]
        self.levels = band_edges(grid, steps[steps > 3.9 * geometry.fundamental], ladder)[1:]
        self._levels = [Level(geometry, *ends) for ends in pairwise([0.0, *self.levels])]
        self._bands = {
            level.k: Bands(level.grid, [0.0, level.k / 4, level.k / 2, level.k, math.inf])
            for level in self._levels[:-1]
        } | {math.inf: self.fine}
        # A rung's tests must see the spectrum's shape as sharply as its posterior does.
        self._rung_bands = {
            level.k: Bands(level.grid, [0.0, *(level.k * np.linspace(0.3, 1, 9) ** 2).tolist()])
            for level in self._levels[:-1]
            if level.k in ladder
        }
        self._directions = {level.k: direction_weights(level.grid) for level in self._levels}
        self._wide = Bands(grid, [0.0, *self.levels])
        self.pairs = torch.triu_indices(channels, channels, 1)
        singles = [(c,) for c in range(channels)]
        pairs = [tuple(pair) for pair in self.pairs.T.tolist()]
        self.labels = [
            Statistic(name, family, group, scale, band)
            for scale, (name, family, band, values) in self._terms(
                torch.zeros(1, channels, *geometry.shape, dtype=torch.float64)
            )
            for group in (singles if values.ndim == 2 else pairs)
        ]

    def alike(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mask = self.geometry.mask
        pixels = x.reshape(*x.shape[:2], -1) if mask is None else x[..., mask]
        chosen = rng.choice(pixels.shape[-1], min(pixels.shape[-1], 4096), replace=False)
        return pixels[..., chosen].swapaxes(1, 2).reshape(-1, x.shape[1])

    def __call__(self, x: Tensor) -> Tensor:
        i, j = self.pairs
        values = (term[-1] for _, term in self._terms(x))
        return torch.cat([v if v.ndim == 2 else v[:, i, j] for v in values], dim=1)

    def power_kept(self, label: Statistic) -> float:
        # A chequerboard has unit power and no mean, so embedding it leaves the squared weights.
        level = next(level for level in self._levels if label.scale <= level.k)
        board = self.geometry.tensor((-1.0) ** np.indices(self.geometry.shape).sum(0))
        return self.geometry.embed(board[None, None], level.scale).square().mean().item()

    @property
    def floor(self) -> float:
        """Variances below this are rounding noise, which follows every scale, cut or not."""
        return float(self.preprocessing.eps) ** 2

    def _normalised(self, level: Level, x: Tensor) -> Tensor:
        """`x` at zero mean and unit variance, or zero if it is only rounding noise."""
        x = level.centred(x)
        variance = level.grid.spread(level.mean(x * x))
        return x * torch.where(variance > self.floor, variance.rsqrt(), 0)

    def _power(self, bands: Bands, modes: Tensor) -> Tensor:
        return bands(modes, modes).clamp(min=self.floor)

    def _terms(self, x: Tensor) -> Iterator[tuple[float, Term]]:
        """Each term, with the finest scale that it depends on."""
        x, geometry, spectra = self.preprocessing.rescale(x), self.geometry, None
        for level in self._levels:
            if spectra is None or geometry.mask is not None:  # edges are treated for each level
                modes = geometry.grid.modes(geometry.embed(x, level.scale))
                spectra = list(self._raw_spectra(modes))
            if level.low == 0:
                mean = geometry.grid.flatten(modes)[..., 0].real
                yield geometry.scale_range[0], ("mean", ONE_POINT, (0.0, 0.0), mean)
            yield from ((t[2][1], t) for t in spectra if level.low < t[2][1] <= level.k)
            yield from ((level.k, term) for term in self._at_level(level, x, modes))

    def _at_level(self, level: Level, x: Tensor, modes: Tensor) -> Iterator[Term]:
        grid, low, k = level.grid, level.low, level.k
        kept = grid.crop(modes) * grid.below(k)
        if k < math.inf:
            g = self.preprocessing(grid.field(kept * level.window))
        else:
            g = self.geometry.embed(self.preprocessing(x), level.scale)
        g_modes, delta = grid.modes(g), self._normalised(level, g)
        yield from self._one_point(level, g, GAUSSIANISED, k)
        yield from self._spectra(level, g, g_modes)
        yield from self._morphology(level, delta, GAUSSIANISED, k)
        top = kept * grid.band(low, k)
        yield from self._isotropy(level, top, RAW, (low, k))
        yield from self._moments(level, grid.field(top), delta, RAW, (low, k))
        if 0 < low < k < math.inf:
            yield from self._moments(
                level, grid.field(kept), delta, "the low-passed field", (0.0, k)
            )
        if k == math.inf:
            yield from self._uncut(level, g_modes, modes)

    def _raw_spectra(self, modes: Tensor) -> Iterator[Term]:
        power = self._power(self.fine, modes)
        cross = torch.stack([self.fine(modes[:, [c]], modes) for c in range(modes.shape[1])], 1)
        r = self._fisher(cross, power[:, :, None], power[:, None])
        for j, band in enumerate(self.fine.edges):
            yield "power", POWER, band, power[..., j].log()
            yield "correlation", Family.CHANNELS, band, r[..., j]

    def _one_point(self, level: Level, g: Tensor, of: str, k: float) -> Iterator[Term]:
        ordered = sort(level.pixels(g))
        mean, std = ordered.mean(-1), ordered.var(-1).clamp(min=self.floor).sqrt()
        yield f"mean of {of}", ONE_POINT, (0.0, k), mean
        yield f"standard deviation of {of}", ONE_POINT, (0.0, k), std.log()
        for ends, values in quantile_levels(ordered, QUANTILES):
            name = f"trimmed mean of {of} between quantiles {ends}"
            yield name, ONE_POINT, (0.0, k), (values - mean) / std

    def _spectra(self, level: Level, g: Tensor, g_modes: Tensor) -> Iterator[Term]:
        """The Gaussianised field's power, skew spectrum <g g^2> and channels' correlations."""
        bands, uncut = self._bands[level.k], level.k == math.inf
        delta = level.centred(g)
        squared = level.grid.modes(delta**2)
        power, power2 = self._power(bands, g_modes), self._power(bands, squared)
        skew = self._fisher(bands(g_modes, squared), power, power2)
        of = GAUSSIANISED if uncut else f"{GAUSSIANISED} (cut at {level.k:.3g})"
        for j, band in enumerate(bands.edges):
            if level.k not in self._rung_bands:
                yield f"power of {of}", POWER if uncut else SHAPE, band, power[..., j].log()
            yield f"skew spectrum of {of}", SHAPE, band, skew[..., j]
        if finer := self._rung_bands.get(level.k):
            for band, values in zip(
                finer.edges, self._power(finer, g_modes).unbind(-1), strict=True
            ):
                yield f"power of {of}", POWER, band, values.log()
        pixels = level.pixels(delta)
        covariance = pixels @ pixels.mT / pixels.shape[-1]
        variance = covariance.diagonal(dim1=1, dim2=2)
        r = self._fisher(covariance, variance[:, :, None], variance[:, None])
        yield f"correlation in {GAUSSIANISED}", Family.CHANNELS, (0.0, level.k), r

    def _isotropy(self, level: Level, modes: Tensor, of: str, band: Band) -> Iterator[Term]:
        """How the power of `modes`, which are zero outside `band`, depends on direction."""
        grid = level.grid
        power = grid.flatten((modes.real**2 + modes.imag**2) * grid.multiplicity)
        total = power.sum(-1)
        for name, weight in self._directions[level.k].items():
            moment = torch.where(total > self.floor, power @ weight.flatten().double() / total, 0)
            yield f"{name} in {of}", Family.DIRECTION, band, moment

    def _moments(
        self, level: Level, field: Tensor, delta: Tensor, of: str, band: Band
    ) -> Iterator[Term]:
        """The shape of a band-passed `field`'s distribution, and how its amplitude follows g.

        These are isotropic scattering and phase-harmonic coefficients. `delta` is g, normalised.
        """
        b, mean = self._normalised(level, field), level.mean
        square, size = b * b, b.abs()
        yield f"L1/L2 ratio of {of}", SHAPE, band, (mean(size) + 0.01).log()
        yield f"skewness of {of}", SHAPE, band, mean(square * b).asinh()
        yield f"kurtosis of {of}", SHAPE, band, (mean(square * square) + 0.01).log()
        yield (
            f"correlation of the modulus of {of} with the local level",
            SHAPE,
            band,
            mean(size * delta),
        )
        yield (
            f"correlation of the modulus of {of} with the squared level",
            SHAPE,
            band,
            mean(size * delta**2) - mean(size),
        )

    def _morphology(self, level: Level, delta: Tensor, of: str, k: float) -> Iterator[Term]:
        """Slopes and curvatures of the normalised g, which tell peaks from filaments and voids."""
        f, axes = delta.float(), level.grid.axes
        sides = [(f.roll(1, axis), f.roll(-1, axis)) for axis in axes]
        slopes = [up - down for up, down in sides]
        curvatures = torch.stack([up + down - 2 * f for up, down in sides])
        trace = curvatures.sum(0)
        shear = 2 * ((curvatures - trace / len(axes)) ** 2).sum(0)
        for i, j in combinations(axes, 2):
            shear += (slopes[i].roll(1, j) - slopes[i].roll(-1, j)) ** 2 / 4
        shear = shear.sqrt()
        measures = {
            "slope": torch.stack(slopes).square().sum(0).sqrt(),
            "shear": shear,
            "upper curvature": (trace + shear).abs(),
            "lower curvature": (trace - shear).abs(),
        }
        f, band = level.pixels(f), (0.0, k)
        for name, size in measures.items():
            size = level.pixels(size)
            mean = size.mean(-1) + 1e-6
            relative = size / mean[..., None]
            yield f"{name} of {of}", SHAPE, band, mean.log()
            yield (
                f"geometric over arithmetic mean of the {name} of {of}",
                SHAPE,
                band,
                (relative + 0.1).log().mean(-1),
            )
            yield (
                f"correlation of the {name} of {of} with its value",
                SHAPE,
                band,
                (relative * f).mean(-1),
            )
            yield (
                f"correlation of the {name} of {of} with its square",
                SHAPE,
                band,
                (relative * f * f).mean(-1),
            )

    def _uncut(self, level: Level, g_modes: Tensor, modes: Tensor) -> Iterator[Term]:
        """With no cut, g itself may be filtered."""
        grid, nyquist = level.grid, self.geometry.nyquist
        powers = self._power(self.fine, modes), self._power(self.fine, g_modes)
        r = self._fisher(self.fine(modes, g_modes), *powers)
        for j, band in enumerate(self.fine.edges):
            yield "correlation of the raw and Gaussianised fields", SHAPE, band, r[..., j]
        for j, band in enumerate(self._wide.edges):
            yield from self._isotropy(level, g_modes * (self._wide.index == j), GAUSSIANISED, band)
        edges = [k for k in nyquist / 2.0 ** np.arange(4) if k > 3.9 * self.geometry.fundamental]
        for high, low in pairwise([math.inf, *map(float, edges)]):
            # Gaussian tapers keep each band local, so that it can follow its environment.
            coarse, finer = (grid.gaussian(2 / k) for k in (low, high))
            smooth, field = grid.field(g_modes * coarse), grid.field(g_modes * (finer - coarse))
            delta = self._normalised(level, smooth)
            yield from self._moments(level, field, delta, GAUSSIANISED, (low, high))
            yield from self._one_point(level, smooth, "smoothed g", low)
            if low > nyquist / 3:
                yield from self._morphology(level, delta, "smoothed g", low)

    def _fisher(self, covariance: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return fisher(covariance, a, b, self.floor)

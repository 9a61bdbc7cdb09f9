"""Fixed statistics on the sphere: spectra, moments across bins, wavelets, and peaks and voids."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, combinations_with_replacement, pairwise

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import like, sort, take
from skysieve.geometry import Sphere
from skysieve.geometry.harmonics import degrees, orders
from skysieve.geometry.pixels import Pixels
from skysieve.geometry.sphere import window
from skysieve.geometry.transforms import Transforms
from skysieve.summaries.levels import edges_apart, fisher, quantile_levels
from skysieve.summaries.preprocessing import Preprocessing
from skysieve.summaries.sphere_spectra import Spectra
from skysieve.summaries.statistics import GAUSSIANISED, Family, FixedStatistics, Statistic

QUANTILES, HEIGHTS = (0.01, 0.1, 0.35, 0.65, 0.9, 0.99), (0.5, 2.0)
ALL_TRIPLES = 8
"""With more channels, third moments are of pairs alone."""

SHAPE, ONE_POINT = Family.SHAPE, Family.ONE_POINT

Term = tuple[str, Family, Tensor]
"""Name, family, and values (n, channels), or for each of the pairs or triples of channels."""


class SphereLevel:
    """The sphere cut at `k`, sampled on about as many pixels as it has modes."""

    def __init__(self, sphere: Sphere, channels: int, low: float, k: float) -> None:
        self.low, self.k, self.pixels = low, k, sphere.pixels
        self.ell = np.broadcast_to(sphere.multipoles(k), channels)
        self.lmax = int(self.ell.max()) - 1
        if k < math.inf:
            nside = min(sphere.nside, max(4, 2 ** math.ceil(math.log2((self.lmax + 1) / 4))))
            parents, places = sphere.pixels.parents(nside)
            depth = np.bincount(places, sphere.taper(int(self.ell.min())))
            deep = depth >= min(0.5 * depth.max(), np.sort(depth)[-32:][0])
            self.pixels = Pixels(nside, parents.pixels[deep])
            smoothing = [np.pad(window(top), (0, self.lmax + 1 - top)) for top in self.ell.tolist()]
            self.window = torch.from_numpy(np.array(smoothing)[:, degrees(self.lmax)])
            self.transforms = Transforms(self.pixels.rings, self.lmax)
        ell = degrees(self.lmax)
        top = (ell >= sphere.multipoles(low)[:, None]) * np.where(orders(self.lmax), 2, 1)
        across = (orders(self.lmax) / (ell + 0.5)) ** 2 - 1 / 3
        self.directions = torch.tensor(np.stack([top, top * across], -1), dtype=torch.float32)
        self.neighbours = torch.from_numpy(self.pixels.neighbours)

    def around(self, x: Tensor) -> list[Tensor]:
        """The values in each pixel's eight neighbours."""
        return [take(x, near) for near in self.neighbours]


class SphereStatistics(FixedStatistics):
    """Spectra of the raw field x in sharp bands, and at each octave the statistics of its maps.

    There g is the Gaussianised cut field, and the wavelet is what the cut's kernel takes from
    the modes below k. With no cut, it is a pixel's excess over its neighbours.
    """

    def __init__(
        self, sphere: Sphere, channels: int, ladder: Sequence[float], bands: int = 14
    ) -> None:
        self.sphere, self.preprocessing = sphere, Preprocessing((channels, 1))
        self.fitting_fields = int(np.clip(2**26 // (channels * sphere.shape[0]), 16, 256))
        self.levels = edges_apart(np.array(sphere.octaves(2)), ladder)
        mapped = [0.0, *edges_apart(np.array(sphere.octaves()), ladder)]
        self._levels = [SphereLevel(sphere, channels, *ends) for ends in pairwise(mapped)]
        low, high = np.sqrt([max(sphere.lmin, 2 * sphere.fundamental), sphere.lmax + 1])
        steps = np.linspace(low, high, min(bands, 2 + sphere.nside // 2) + 1) ** 2
        wanted = steps[bool(sphere.lmin) : -1] / sphere.distances.min()
        edges = [0.0, *edges_apart(wanted, [*self.levels, *mapped[1:]])]
        self._spectra = [
            Spectra(sphere, channels, [k for k in edges if level.low <= k <= level.k], level.lmax)
            for level in self._levels
        ]
        self._g_spectra = Spectra(sphere, channels, edges, 2 * sphere.nside - 1, crosses=False)
        every = combinations_with_replacement(range(channels), 3)
        self._groups: dict[Family, list[tuple[int, ...]]] = {
            Family.CHANNELS: list(combinations(range(channels), 2)),
            Family.MOMENTS: [t for t in every if 1 < len(set(t)) <= 2 + (channels <= ALL_TRIPLES)],
        }
        self.labels = self._label(channels)

    def _label(self, channels: int) -> list[Statistic]:
        labels, singles = [], [(c,) for c in range(channels)]
        for level, spectra in zip(self._levels, self._spectra, strict=True):
            blank = torch.zeros(1, channels, len(level.pixels))
            labels += spectra.labels("power")
            labels += [
                Statistic("elongation", Family.DIRECTION, c, level.k, (level.low, level.k))
                for c in singles
            ]
            labels += [
                Statistic(name, family, group, level.k, (level.low * ("wavelet" in name), level.k))
                for name, family, _ in self._of_maps(level, blank, blank, blank)
                for group in self._groups.get(family, singles)
            ]
        return labels + self._g_spectra.labels(f"power of {GAUSSIANISED}", math.inf)

    def _uncut(self, x: Tensor) -> Tensor:
        return self.sphere.cut(x, x.new_full(x.shape[:2], math.inf))

    def alike(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.choice(x.shape[-1], min(x.shape[-1], 4096), replace=False)
        values = self._uncut(self.sphere.tensor(x)).numpy(force=True)[..., chosen]
        return values.swapaxes(1, 2).reshape(-1, x.shape[1])

    def power_kept(self, label: Statistic) -> float:
        level = next(level for level in self._levels if label.scale <= level.k)
        if level.k == math.inf:
            return 1.0
        return float(np.mean(self.sphere.taper(int(level.ell[label.channels[0]])) ** 2))

    @property
    def floor(self) -> float:
        """Variances below this are rounding noise, here also that of the transforms."""
        return max(float(self.preprocessing.eps), 1e-7) ** 2

    def _modes(self, x: Tensor, lmax: int) -> Tensor:
        """Of fields without their means, and with no apodisation."""
        maps = (x - x.mean(-1, keepdim=True)).flatten(0, 1)
        return self.sphere.transforms.analyse(maps, lmax).reshape(*x.shape[:2], -1)

    def _cut(self, level: SphereLevel, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The a_lm below the level, their map, and the cut field."""
        ell, mean = degrees(level.lmax), x.new_empty(*x.shape[:2], 1)
        alm = x.new_zeros(*x.shape[:2], len(ell), dtype=torch.complex64)
        for c, top in enumerate(level.ell.tolist()):
            kept = slice(None) if top > level.lmax else like(x, ell < top)
            mean[:, c], alm[:, c, kept] = self.sphere.analyse(x[:, c], top)
        both = torch.stack([alm, alm * level.window]).reshape(-1, len(ell))
        sharp, smooth = level.transforms.synthesise(both, level.lmax).reshape(2, *x.shape[:2], -1)
        return alm, sharp, smooth + mean

    def __call__(self, x: Tensor) -> Tensor:
        values, raw = [], self.preprocessing.rescale(x).clamp(-1e8, 1e8)
        for level, spectra in zip(self._levels, self._spectra, strict=True):
            if level.k < math.inf:
                alm, sharp, smooth = self._cut(level, raw)
                wavelet = sharp - smooth.float()
            else:
                smooth = self.preprocessing.rescale(self._uncut(x)).clamp(-1e8, 1e8)
                sharp = (smooth - smooth.mean(-1, keepdim=True)).float()
                alm, wavelet = self._modes(sharp, level.lmax), sharp - sum(level.around(sharp)) / 8
            g = self.preprocessing(smooth).float()
            power = torch.view_as_real(alm).square()
            sums = (power[..., 0] + power[..., 1])[:, :, None] @ level.directions
            values += [spectra(alm, self.floor), sums[..., 0, 1] / (sums[..., 0, 0] + self.floor)]
            values += [term[-1] for term in self._of_maps(level, sharp, g, wavelet)]
        values.append(self._g_spectra(self._modes(g, self._g_spectra.lmax), self.floor))
        return torch.cat([v.double() for v in values], 1)

    def _normalised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` at zero mean and unit variance, or zero if it is rounding; and its log spread."""
        x = x - x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True)
        normalised = x * torch.where(variance > self.floor, variance.rsqrt(), 0)
        return normalised, variance[..., 0].clamp(min=self.floor).log() / 2

    def _of_maps(
        self, level: SphereLevel, sharp: Tensor, g: Tensor, wavelet: Tensor
    ) -> Iterator[Term]:
        (f, spread), (nu, g_spread) = self._normalised(sharp), self._normalised(g)
        yield f"mean of {GAUSSIANISED}", ONE_POINT, g.mean(-1)
        yield f"standard deviation of {GAUSSIANISED}", ONE_POINT, g_spread
        for name, values in quantile_levels(sort(nu), QUANTILES):
            yield f"trimmed mean of {GAUSSIANISED} between quantiles {name}", ONE_POINT, values
        square = f * f
        yield "standard deviation of the field", SHAPE, spread
        yield "skewness of the field", SHAPE, (square * f).mean(-1).asinh()
        yield "kurtosis of the field", SHAPE, ((square * square).mean(-1) + 0.01).log()
        yield from self._wavelet(wavelet, nu)
        yield from self._extrema(level, nu)
        if pairs := self._groups[Family.CHANNELS]:
            one, (i, j) = nu.new_ones(()), like(nu, np.transpose(pairs))
            r = (nu @ nu.mT / nu.shape[-1])[:, i, j]
            yield f"correlation in {GAUSSIANISED}", Family.CHANNELS, fisher(r, one, one, self.floor)
            moments = [(f[:, c:] * f[:, [c]]) @ f[:, c:].mT for c in range(f.shape[1])]
            third = [moments[a][:, b - a, c - a] for a, b, c in self._groups[Family.MOMENTS]]
            yield "third moment", Family.MOMENTS, (torch.stack(third, 1) / f.shape[-1]).asinh()

    def _wavelet(self, wavelet: Tensor, nu: Tensor) -> Iterator[Term]:
        """Its distribution, and how its amplitude follows g: scattering and phase harmonics."""
        w, spread = self._normalised(wavelet)
        square, size = w * w, w.abs()
        yield "standard deviation of the wavelet", SHAPE, spread
        yield "L1/L2 ratio of the wavelet", SHAPE, (size.mean(-1) + 0.01).log()
        yield "skewness of the wavelet", SHAPE, (square * w).mean(-1).asinh()
        yield "kurtosis of the wavelet", SHAPE, ((square * square).mean(-1) + 0.01).log()
        yield (
            "correlation of the wavelet's modulus with the local level",
            SHAPE,
            (size * nu).mean(-1),
        )
        yield (
            "correlation of the wavelet's modulus with the squared level",
            SHAPE,
            (size * (nu * nu - 1)).mean(-1),
        )

    def _extrema(self, level: SphereLevel, nu: Tensor) -> Iterator[Term]:
        """Counts above soft thresholds, in sigmas, under a root that evens out their noise."""
        around = torch.stack(level.around(nu))
        yield f"curvature of {GAUSSIANISED}", SHAPE, self._normalised(nu - around[::2].mean(0))[1]
        for name, sign, rim in (("peaks", 1, around.amax(0)), ("voids", -1, around.amin(0))):
            # Soft too in being an extremum, so that ties and rounding move nothing by a step.
            found = (1 + 20 * sign * (nu - rim)).clamp(0, 1)
            for height in HEIGHTS:
                share = (found * (0.5 + sign * nu - height).clamp(0, 1)).mean(-1)
                yield f"count of {name} beyond {height:g} sigma", SHAPE, (share + 1e-3).sqrt()

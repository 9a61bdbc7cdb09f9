"""The footprint, turned so that several copies of it fit on one sky (DES paper, III.3)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skysieve.errors import InputError
from skysieve.geometry.harmonics import Rings, healpix, pixel_area, symmetric
from skysieve.geometry.pixels import Pixels, coordinates, rotation_matrix
from skysieve.io.healpix import Sparse

SYMMETRIES = ((0, False), (2, False), (0, True), (2, True))
"""Each cut-out's quarter turns, and whether it is mirrored in the equator."""

MAX_SHARED = 0.02
"""Pixels that two cut-outs would share are dropped. Past this share, fewer cut-outs are made."""

MIN_PIXELS = 100
WELL_COVERED = 0.95
SQUARE_DEGREES = (180 / np.pi) ** 2


def spin_phase(rotation: np.ndarray, v: np.ndarray) -> np.ndarray:
    """What a shear at the directions v (n, 3) is multiplied by when `rotation` moves it.

    Shears are |g| exp(2 i alpha), with the long axis at alpha from east towards north.
    """
    (x, y, z), (a, b, c) = v.T, rotation[2]
    # The new pole, along the old north and east, both times cos(dec).
    pole = (c * (x * x + y * y) - z * (a * x + b * y)) + 1j * (b * x - a * y)
    return np.asarray((pole / (np.abs(pole) + 1e-300)) ** 2)


def _subpixels(nside: int, pixels: np.ndarray, factor: int) -> Iterator[np.ndarray]:
    """The centres (n, factor^2, 3) of the children of NEST `pixels`, in parts."""
    for part in np.array_split(pixels, 1 + len(pixels) * factor**2 // 2**20):
        children = part[:, None] * factor**2 + np.arange(factor**2)
        yield healpix(nside * factor, "NEST").pix2vec(children)


def _oversampling(nside: int, mask: Sparse) -> int:
    """Subpixels along a pixel's side. Fewer than the mask's would add noise to the coverage."""
    return max(mask.nside // nside, 256 // nside, 4)


@dataclass(frozen=True)
class Footprint:
    """The observed pixels, in the rotated frame. Maps on them are arrays (..., n_pixels)."""

    nside: int
    angles: np.ndarray
    """(2,) as `rotation_matrix` takes them."""
    pixels: np.ndarray
    """NEST, ascending."""
    coverage: np.ndarray
    """The share of each pixel that is observed."""
    symmetries: np.ndarray
    """Which of `SYMMETRIES` give cut-outs."""

    @classmethod
    def of(
        cls, nside: int, angles: Sequence[float], pixels: np.ndarray, coverage: np.ndarray
    ) -> "Footprint":
        """The footprint of `pixels`, with as many cut-outs as fit on the sky."""
        ring = healpix(nside).nest2ring(pixels)
        images = [symmetric(nside, ring, turns, flip_ud=flip) for turns, flip in SYMMETRIES]
        shared = [np.isin(image, ring) for image in images]
        chosen, kept = [0], np.ones(len(ring), bool)
        for group in ([0, 1, 2, 3], [0, 1], [0, 2], [0, 3]):
            if (lost := np.any([shared[i] for i in group[1:]], 0)).sum() <= MAX_SHARED * len(ring):
                chosen, kept = group, ~lost
                break
        if kept.sum() < MIN_PIXELS:
            raise InputError(
                f"The footprint has {kept.sum()} pixels at nside {nside}, and needs {MIN_PIXELS}. "
                "Raise nside."
            )
        parts = np.array(angles, float), pixels[kept], coverage[kept].astype("f4"), np.array(chosen)
        return cls(nside, *parts)

    @classmethod
    def from_rule(
        cls, nside: int, angles: Sequence[float], inside: Callable[..., np.ndarray]
    ) -> "Footprint":
        """The pixels whose centres satisfy `inside(ra, dec)`."""
        parts = _subpixels(nside, np.arange(12 * nside**2), 1)
        found = [inside(*coordinates(v[:, 0] @ rotation_matrix(angles))) for v in parts]
        pixels = np.flatnonzero(np.concatenate(found))
        return cls.of(nside, angles, pixels, np.ones(len(pixels)))

    @classmethod
    def from_mask(cls, nside: int, angles: Sequence[float], mask: Sparse) -> "Footprint":
        """The best covered pixels, as many as have the area of the equatorial `mask`.

        Any that are nearly as well covered as is usual are kept too.
        """
        coarse, rotation = min(nside, mask.nside, 64), rotation_matrix(angles)
        base, parents = healpix(coarse, "NEST"), mask.pixels // (mask.nside // coarse) ** 2
        near = np.unique(base.vec2pix(base.pix2vec(np.unique(parents)) @ rotation.T))
        for _ in range(2):
            near = np.union1d(near, base.neighbors(near))
            near = near[near >= 0]
        pixels = Pixels(coarse, near).children(nside).pixels
        parts = _subpixels(nside, pixels, _oversampling(nside, mask))
        coverage = np.concatenate([mask.at(v @ rotation).mean(1) for v in parts])
        best = np.argsort(-coverage, kind="stable")[: max(1, round(coverage.sum(dtype=float)))]
        best = np.union1d(best, np.flatnonzero(coverage > WELL_COVERED * np.median(coverage[best])))
        return cls.of(nside, angles, pixels[best], coverage[best])

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def area(self) -> float:
        """In square degrees."""
        return len(self) * pixel_area(self.nside) * SQUARE_DEGREES

    @property
    def arcmin2(self) -> np.ndarray:
        """The area (n_pixels,) that is observed."""
        return self.coverage * np.float32(pixel_area(self.nside) * SQUARE_DEGREES * 3600)

    @cached_property
    def rotation(self) -> np.ndarray:
        return rotation_matrix(self.angles)

    @cached_property
    def cutouts(self) -> np.ndarray:
        """RING pixels (n_cutouts, n_pixels). The first are the footprint's own."""
        ring = healpix(self.nside).nest2ring(self.pixels)
        moves = (SYMMETRIES[i] for i in self.symmetries)
        return np.array([symmetric(self.nside, ring, turns, flip_ud=flip) for turns, flip in moves])

    @property
    def mirrored(self) -> np.ndarray:
        """Whether each cut-out is mirrored, which changes the sign of gamma_2."""
        return np.array([SYMMETRIES[i][1] for i in self.symmetries])

    @cached_property
    def rings(self) -> Rings:
        return Rings(self.nside, self.cutouts[0], threaded=False)

    @cached_property
    def _places(self) -> np.ndarray:
        places = np.full(12 * self.nside**2, -1, np.int32)
        places[self.pixels] = np.arange(len(self))
        return places

    def locate(self, v: np.ndarray) -> np.ndarray:
        """The index in `pixels` of each equatorial direction (n, 3), or -1 outside."""
        return np.asarray(self._places[healpix(self.nside, "NEST").vec2pix(v @ self.rotation.T)])

    def mean_weight(self, weights: Sparse, mask: Sparse | None) -> np.ndarray:
        """Each pixel's harmonic mean of a weight that multiplies counts, and is 1 where unset."""
        means = []
        for v in _subpixels(self.nside, self.pixels, _oversampling(self.nside, mask or weights)):
            v = v @ self.rotation
            seen = np.ones(v.shape[:2]) if mask is None else mask.at(v)
            means.append(seen.sum(1) / (seen / weights.at(v, 1.0)).sum(1))
        return np.concatenate(means).astype(np.float32)

    def full_sky(self, maps: np.ndarray, outside: float) -> np.ndarray:
        """`maps` as RING maps (..., 12 nside^2), with the value `outside` elsewhere."""
        sky = np.full((*maps.shape[:-1], 12 * self.nside**2), outside, np.float32)
        sky[..., self.cutouts[0]] = maps
        return sky

    def padded(self, maps: np.ndarray, nside: int = 16) -> tuple[np.ndarray, np.ndarray]:
        """`maps` filled out with zeros to whole pixels of `nside`, and their NEST pixels."""
        whole = Pixels(self.nside, self.pixels).parents(nside)[0].children(self.nside)
        out = np.zeros((*maps.shape[:-1], len(whole)), maps.dtype)
        out[..., whole.places(self.pixels)] = maps
        return out, whole.pixels

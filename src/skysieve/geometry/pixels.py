"""Sets of HEALPix pixels: their neighbours, their parents, and their picture."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from skysieve.geometry.harmonics import Rings, healpix


def directions(ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """Unit vectors (..., 3), from degrees."""
    ra, dec = np.radians(ra, dtype=float), np.radians(dec, dtype=float)
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], -1)


def coordinates(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """RA, from 0 to 360, and Dec, in degrees."""
    x, y, z = np.moveaxis(v, -1, 0)
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


def rotation_matrix(angles: Sequence[float] | np.ndarray) -> np.ndarray:
    """From equatorial vectors to the maps', whose axes are turned about y and then z [radians]."""
    return np.asarray(Rotation.from_euler("yz", -np.asarray(angles, float)).as_matrix())


class Pixels:
    """Ascending NEST `pixels` of `nside`. Maps on them are arrays (..., n_pixels)."""

    def __init__(self, nside: int, pixels: np.ndarray) -> None:
        self.nside, self.pixels, self.base = nside, pixels, healpix(nside, "NEST")
        self.share = len(pixels) / (12 * nside**2)

    def __len__(self) -> int:
        return len(self.pixels)

    @cached_property
    def rings(self) -> Rings:
        return Rings(self.nside, self.base.nest2ring(self.pixels))

    @cached_property
    def vectors(self) -> np.ndarray:
        return np.asarray(self.base.pix2vec(self.pixels))

    def places(self, pixels: np.ndarray) -> np.ndarray:
        """The index of each of the NEST `pixels` among these, or -1."""
        places = np.searchsorted(self.pixels, pixels).clip(max=len(self) - 1)
        return np.where(self.pixels[places] == pixels, places, -1)

    @cached_property
    def neighbours(self) -> np.ndarray:
        """Indices (8, n_pixels); even rows share a side. A pixel stands in for a missing one."""
        places = self.places(self.base.neighbors(self.pixels).T)
        return np.where(places < 0, np.arange(len(self)), places)

    def parents(self, nside: int) -> tuple["Pixels", np.ndarray]:
        """The pixels of a lower `nside` that hold these, and each one's parent's place."""
        parents, places = np.unique(self.pixels // (self.nside // nside) ** 2, return_inverse=True)
        return Pixels(nside, parents), places

    def children(self, nside: int) -> "Pixels":
        count = (nside // self.nside) ** 2
        return Pixels(nside, (self.pixels[:, None] * count + np.arange(count)).ravel())

    def plane(self, rotation: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, list[float]]:
        """An equal-area image: its pixels' indices or -1, their equatorial directions, its extent.

        North is up and east is left. It is Lambert's about the middle, or for much sky Hammer's.
        """
        from astropy.wcs import WCS  # slow to import

        wcs = WCS({"CDELT1": -np.degrees(1), "CDELT2": np.degrees(1), "CRPIX1": 1, "CRPIX2": 1})
        if self.share > 0.4:
            wcs.wcs.ctype = "RA---AIT", "DEC--AIT"
            low, high = -np.sqrt([8, 2]), np.sqrt([8, 2])
        else:
            v = self.vectors @ rotation
            wcs.wcs.ctype = "RA---ZEA", "DEC--ZEA"
            wcs.wcs.crval = coordinates(v.mean(0) + np.array([1e-6, 0, 0]))
            xy = np.transpose(wcs.wcs_world2pix(*coordinates(v), 0))
            low, high = xy.min(0) - 1.5 / self.nside, xy.max(0) + 1.5 / self.nside
        step = (high - low).max() / width
        grid = np.meshgrid(np.arange(low[0], high[0], step), np.arange(low[1], high[1], step))
        v = directions(*wcs.wcs_pix2world(*grid, 0))  # NaN beyond the sky's edge
        places = self.places(self.base.vec2pix(np.nan_to_num(v, nan=1) @ rotation.T))
        return np.where(np.isnan(v[..., 0]), -1, places), v, [low[0], high[0], low[1], high[1]]

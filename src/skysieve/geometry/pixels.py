"""Sets of HEALPix pixels: their neighbours, their parents, and their picture."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from skysieve.geometry.harmonics import Rings, healpix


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
        """Where NEST `pixels` stand among these, or -1."""
        places = np.searchsorted(self.pixels, pixels).clip(max=len(self) - 1)
        return np.where(self.pixels[places] == pixels, places, -1)

    @cached_property
    def neighbours(self) -> np.ndarray:
        """Places (8, n_pixels), of which the even ones share a side. A missing one is the pixel."""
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
        """An equal-area picture: its places (rows, columns), equatorial directions, and extent.

        North is up and east is left. It is Lambert's about the middle, or for much sky Hammer's.
        """
        v, wide = self.vectors @ rotation, self.share > 0.4
        middle = np.array([1.0, 0, 0]) if wide else v.mean(0) + np.array([1e-6, 0, 0])
        middle /= np.linalg.norm(middle)
        west = np.cross(middle, [0, 0, 1]) / np.hypot(*middle[:2])
        axes = np.array([west, np.cross(west, middle)])
        xy = v @ axes.T * np.sqrt(2 / (1 + v @ middle).clip(1e-9))[:, None]
        low, high = xy.min(0) - 1.5 / self.nside, xy.max(0) + 1.5 / self.nside
        if wide:
            low, high = np.sqrt([8, 2]) * [[-1], [1]]
        step = (high - low).max() / width
        grid = np.stack(np.meshgrid(*map(np.arange, low, high, [step] * 2)), -1) / [1 + wide, 1]
        r2 = (grid**2).sum(-1, keepdims=True)
        directions = grid @ axes * np.sqrt((1 - r2 / 4).clip(0)) + middle * (1 - r2 / 2)
        if wide:  # a hemisphere, with its longitudes doubled
            z = directions[..., 0] + 1j * directions[..., 1]
            directions[..., :2] = (z * z / (np.abs(z) + 1e-300))[..., None].view(float)
        on_sky = r2 < (2 if wide else 4)
        places = self.places(self.base.vec2pix(directions @ rotation.T))
        extent = [low[0], high[0], low[1], high[1]]
        return np.where(on_sky[..., 0], places, -1), np.where(on_sky, directions, np.nan), extent

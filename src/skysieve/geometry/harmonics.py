"""HEALPix maps: their harmonic transforms, their symmetries and their pixel window."""

import math
from functools import cache

import ducc0
import numpy as np
import torch
from scipy.special import j0


def healpix(nside: int, ordering: str = "RING") -> ducc0.healpix.Healpix_Base:
    return ducc0.healpix.Healpix_Base(nside, ordering)


def pixel_area(nside: int) -> float:
    """In steradians."""
    return np.pi / (3 * nside**2)


@cache
def degrees(lmax: int) -> np.ndarray:
    """The multipole of each a_lm, in healpy's order."""
    return np.concatenate([np.arange(m, lmax + 1, dtype=np.int32) for m in range(lmax + 1)])


@cache
def orders(lmax: int) -> np.ndarray:
    """The m of each a_lm."""
    return np.arange(lmax + 1, dtype=np.int32).repeat(np.arange(lmax + 1, 0, -1))


def spectra(alm: np.ndarray) -> np.ndarray:
    """C_l (n, lmax + 1) from a_lm (n, ...)."""
    lmax = math.isqrt(2 * alm.shape[1]) - 1
    power = np.abs(alm, dtype=float) ** 2 * np.where(orders(lmax), 2, 1)
    return np.array([np.bincount(degrees(lmax), x) for x in power]) / (2 * np.arange(lmax + 1) + 1)


class Rings:
    """Spherical harmonic transforms, in single precision, of maps on the RING `pixels`.

    Maps are zero elsewhere, so only the rings that hold those pixels are transformed. Without
    `pixels` they cover the whole sky. `threaded` uses as many threads as torch has.

    Scalar maps are (n, n_pixels). Spin-2 maps are (n, 2, n_pixels), and their a_lm are the E modes.
    """

    def __init__(self, nside: int, pixels: np.ndarray | None = None, threaded: bool = True) -> None:
        self.nside, self.lmax = nside, 3 * nside - 1
        self.threaded = threaded
        self.geometry = healpix(nside).sht_info()
        self.places = None  # of the pixels, within the rings that are kept
        if pixels is not None:
            starts = self.geometry["ringstart"].astype(np.int64)
            ring = np.searchsorted(starts, pixels, "right") - 1
            used, place = np.unique(ring, return_inverse=True)
            self.geometry = {key: values[used] for key, values in self.geometry.items()}
            self.geometry["ringstart"] = self.geometry["nphi"].cumsum() - self.geometry["nphi"]
            self.places = pixels - starts[ring] + self.geometry["ringstart"].astype(np.int64)[place]
        self.size = int(self.geometry["nphi"].sum())

    def _arguments(self, lmax: int | None, spin: int) -> dict[str, object]:
        return self.geometry | {
            "lmax": self.lmax if lmax is None else lmax,
            "spin": spin,
            "mode": "GRAD_ONLY" if spin else "STANDARD",
            "nthreads": torch.get_num_threads() if self.threaded else 1,
        }

    def analyse_each(self, maps: np.ndarray, lmax: int | None = None, spin: int = 0) -> np.ndarray:
        """a_lm (n, n_alm) = sum of pixel area x map x Y*_lm, as healpy's map2alm with iter=0."""
        whole = np.zeros((len(maps), 2 if spin else 1, self.size), np.float32)
        for row, x in zip(
            whole.reshape(-1, self.size), maps.reshape(-1, maps.shape[-1]), strict=True
        ):
            row[slice(None) if self.places is None else self.places] = x
        alm = ducc0.sht.adjoint_synthesis(map=whole, **self._arguments(lmax, spin))[:, 0]
        return np.asarray(alm * np.float32(pixel_area(self.nside)))

    def synthesise_each(
        self, alm: np.ndarray, lmax: int | None = None, spin: int = 0
    ) -> np.ndarray:
        maps = ducc0.sht.synthesis(
            alm=np.asarray(alm, "c8")[:, None], **self._arguments(lmax, spin)
        )
        maps = maps if spin else maps[:, 0]
        return np.asarray(maps if self.places is None else maps.take(self.places, -1))

    def filtered(self, maps: np.ndarray, transfer: np.ndarray) -> np.ndarray:
        """Maps (n, n_pixels) with each multipole times its `transfer`, and none beyond it."""
        lmax = len(transfer) - 1
        return self.synthesise_each(self.analyse_each(maps, lmax) * transfer[degrees(lmax)], lmax)


def symmetric(
    nside: int, pixels: np.ndarray, turns: int = 0, flip_lr: bool = False, flip_ud: bool = False
) -> np.ndarray:
    """Where RING `pixels` go under quarter turns in phi, then phi -> -phi, then z -> -z."""
    theta, phi = healpix(nside).pix2ang(pixels).T
    phi = (phi + turns * np.pi / 2) * (-1 if flip_lr else 1) % (2 * np.pi)
    return np.asarray(healpix(nside).ang2pix(np.c_[np.pi - theta if flip_ud else theta, phi]))


@cache
def pixel_window(nside: int) -> np.ndarray:
    """w_l up to 3 nside - 1: w_l^2 is the mean of P_l between two points of one pixel.

    It is computed here because healpy's `pixwin` downloads its table.
    """
    fine, pixels = 8, np.linspace(0, 12 * nside**2, 384, endpoint=False) + nside**2 / 64
    pixels = pixels.astype(int) + np.arange(384) * 7919 % max(nside**2 // 64, 1)
    points = healpix(fine * nside, "NEST").pix2vec(pixels[:, None] * fine**2 + np.arange(fine**2))
    chords = np.sqrt(np.maximum(2 - 2 * points @ points.swapaxes(1, 2), 0))
    # A grid of points has a variance short of the pixel's by 1 / fine^2.
    share, edges = np.histogram(chords / np.sqrt(1 - fine**-2), 1000)
    ell, angles = np.arange(3 * nside), (edges[1:] + edges[:-1]) / 2
    return np.asarray(np.sqrt(j0(np.sqrt(ell * (ell + 1))[:, None] * angles) @ share / chords.size))

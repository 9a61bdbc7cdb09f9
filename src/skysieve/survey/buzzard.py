"""DES-like samples from Buzzard's galaxies (DES paper, V.2). Tested on imitation files only."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import brentq
from scipy.spatial import KDTree

from skysieve.errors import InputError
from skysieve.geometry.pixels import directions
from skysieve.io.catalogues import Columns
from skysieve.io.hdf5 import dataset, open_hdf5
from skysieve.io.healpix import Sparse, seen
from skysieve.survey.catalogues import (
    SLICES,
    CatalogueMaps,
    GalaxyChunk,
    check_covered,
    ellipticity,
    places_of,
    slice_of,
    slice_shares,
)
from skysieve.survey.des_y3 import LENS_EDGES
from skysieve.survey.mocks import observed_maps
from skysieve.survey.survey import Survey

DEEP = ("deep_g", "deep_r", "deep_i", "deep_z")
WIDE = ("flags", "snr", "size_ratio", "T", "e_1", "e_2", "mag_r", "mag_i", "mag_z", "bin")
BANDS = ("g", "r", "i", "z_band")


def is_metacal(wide: Columns) -> np.ndarray:
    """The source selection of V.2.1. A galaxy with a NaN, which was not detected, fails it."""
    snr, T, r, i, z = (wide[name] for name in ("snr", "T", "mag_r", "mag_i", "mag_z"))
    with np.errstate(invalid="ignore", divide="ignore"):
        binary = (np.log10(T) < (22.25 - r) / 3.5) & (np.hypot(wide["e_1"], wide["e_2"]) > 0.8)
    ranges: list[tuple[np.ndarray, float, float]]
    ranges = [(snr, 10, 1000), (i, 18, 23.5), (r, 15, 26), (z, 15, 26)]
    ranges += [(colour, -1.5, 4) for colour in (r - i, z - i)]
    good = (wide["flags"] == 0) & (wide["size_ratio"] > 0.5) & (T < 10) & ~((T > 2) & (snr < 30))
    return np.asarray(good & ~binary & np.all([(a < x) & (x < b) for x, a, b in ranges], axis=0))


def is_maglim(i: np.ndarray, z_photo: np.ndarray) -> np.ndarray:
    return np.asarray(i < 4 * z_photo + 18)


class Injections:
    """Deep-field galaxies, each measured several times as if it were in the wide field."""

    def __init__(self, table: Columns) -> None:
        magnitudes = np.column_stack([table[name] for name in DEEP])
        if not np.isfinite(magnitudes).all():
            raise InputError("An injection has a deep-field magnitude that is not finite.")
        deep, ids, self.counts = np.unique(
            magnitudes, axis=0, return_inverse=True, return_counts=True
        )
        self.tree = KDTree(deep)
        self.first = self.counts.cumsum() - self.counts
        self.bins = np.where(is_metacal(table), table["bin"], -1)[ids.argsort(kind="stable")]

    def draw(self, magnitudes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The source bin (n,) of an injection of the nearest deep galaxy; -1 if not selected."""
        nearest = self.tree.query(magnitudes, workers=-1)[1]
        return np.asarray(self.bins[self.first[nearest] + rng.integers(self.counts[nearest])])


class PhotoZ:
    """p(z_photo | z_true), from galaxies that have both."""

    def __init__(self, z_true: np.ndarray, z_photo: np.ndarray) -> None:
        known = np.isfinite(z_true) & np.isfinite(z_photo)
        if known.sum() < 100:
            raise InputError("Imputing photometric redshifts needs 100 galaxies that have one.")
        order = z_true[known].argsort()
        self.z, self.errors = z_true[known][order], (z_photo - z_true)[known][order]

    def draw(self, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add to each `z` the photo-z error of a known galaxy within 0.005, or else of the next."""
        low, high = np.searchsorted(self.z, [z - 0.005, z + 0.005])
        rows = rng.integers(low, np.maximum(high, low + 1)).clip(max=len(self.z) - 1)
        return np.asarray(z + self.errors[rows])


def keep_probabilities(have: np.ndarray, shares: np.ndarray, total: float) -> np.ndarray:
    """The probability of keeping each redshift slice's galaxies, to get `total` in `shares`."""

    def kept(log_scale: float) -> np.ndarray:
        return np.asarray(np.minimum(have, np.exp(log_scale) * total * (shares + 1e-12)))

    if have.sum() <= total:
        return np.ones(len(have))
    return np.asarray(kept(brentq(lambda x: kept(x).sum() - total, -1, 40)) / have.clip(1))


def buzzard_galaxies(
    chunks: Iterable[Columns],
    convention: str,
    injections: Injections,
    photo_z: PhotoZ,
    survey: Survey,
    mask: Sparse | None,
    rng: np.random.Generator,
) -> Iterator[GalaxyChunk]:
    """Select, tune to the survey's n(z) and densities, and add its shape noise.

    The tuning needs every galaxy counted first, so the selected ones wait in a scratch file.
    """
    sources, lenses, footprint = survey.sources, survey.lenses, survey.footprint
    shares = slice_shares(np.vstack([sources.nz, lenses.nz]))
    totals = np.append(sources.per_arcmin2, lenses.per_arcmin2) * footprint.arcmin2.sum(dtype=float)
    have = np.zeros((len(totals), len(SLICES) - 1))
    waiting = []  # the bin of each array in the scratch file
    with tempfile.TemporaryFile() as scratch:
        for chunk in chunks:
            if bad := [name for name, x in chunk.items() if not np.isfinite(x).all()]:
                raise InputError(f"A Buzzard galaxy has a value of {bad[0]} that is not finite.")
            inside = places_of(directions(chunk["ra"], chunk["dec"]), footprint, mask) >= 0
            g = {name: x[inside] for name, x in chunk.items()}
            source = injections.draw(np.column_stack([g[band] for band in BANDS]), rng)
            z_photo = photo_z.draw(g["z"], rng)
            lens = np.where(is_maglim(g["i"], z_photo), np.digitize(z_photo, LENS_EDGES) - 1, -1)
            rows = np.array([g[name] for name in ("ra", "dec", "z", "gamma1", "gamma2")])
            for k, number in enumerate([*sources.numbers, *lenses.numbers]):
                chosen = rows[:, (source if k < len(sources) else lens) == number - 1]
                have[k] += np.bincount(slice_of(chosen[2]), minlength=have.shape[1])
                np.save(scratch, chosen)
                waiting.append(k)
        for name, n, total in zip(survey.columns, have.sum(1), totals, strict=True):
            if n < 0.9 * total:
                raise InputError(
                    f"{n:.0f} galaxies are selected for {name}, which needs {total:.0f}. Check "
                    "that the tables cover the footprint, as a DES cut-out does and the whole "
                    "light cone does not, and that the magnitudes are DES's griz."
                )
        keep = [keep_probabilities(*each) for each in zip(have, shares, totals, strict=True)]
        scratch.seek(0)
        for k in waiting:
            rows = np.load(scratch)
            ra, dec, z, g1, g2 = rows[:, rng.random(rows.shape[1]) < keep[k][slice_of(rows[2])]]
            if k < len(sources):
                e, w = sources.shapes[k].galaxies(len(z), rng)
                yield GalaxyChunk(k, ra, dec, w, e + ellipticity(g1, g2, convention), z=z)
            else:
                yield GalaxyChunk(k - len(sources), ra, dec, np.ones(len(z)), z=z)


def _file_with(name: str, paths: Sequence[Path]) -> Path:
    found = []
    for path in paths:
        with open_hdf5(path) as file:
            if name in file:
                found.append(path)
    if len(found) != 1:
        raise InputError(
            f"{name} is in {len(found)} of the files {', '.join(map(str, paths))}. List one mock's "
            'two files, as in file = ["..._shear_noise+WL_....h5", "..._Buzzard_0_Y3a.h5"].'
        )
    return found[0]


def buzzard_maps(paths: Sequence[Path], survey: Survey) -> CatalogueMaps:
    """The DES paper's own mocks: RING maps of shear and counts, already in the turned frame."""
    footprint = survey.footprint

    def read(name: str) -> np.ndarray:
        with open_hdf5(path := _file_with(name, paths)) as file:
            x = dataset(file, name)[()]
        if x.shape != (12 * footprint.nside**2,):
            raise InputError(
                f"{name} in {path} is {x.shape}, not a map of nside {footprint.nside}."
            )
        x = x[footprint.cutouts[0]]
        if not seen(x).all():
            raise InputError(f"{name} in {path} is UNSEEN or NaN inside the footprint.")
        return np.asarray(x, np.float32)

    shears = [
        np.array([read(f"metacal/raw_gamma{c}_bin{i}") for c in (1, 2)])
        for i in survey.sources.numbers
    ]
    lenses = [read(f"maglim/galaxy_counts_bin{i}") for i in survey.lenses.numbers]
    counts = np.reshape(lenses, (-1, len(footprint)))
    for x in counts:
        check_covered(x, "galaxy of the Buzzard mock")
    for gamma in shears:
        check_covered(np.where(gamma.any(0), 100, 0), "shear of the Buzzard mock")
    return CatalogueMaps(observed_maps(survey, shears, counts), None, [], [], [])

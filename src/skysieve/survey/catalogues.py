"""Maps from galaxy catalogues, with the mocks' mask and mass mapping; and mock catalogues."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
from scipy.integrate import cumulative_trapezoid

from skysieve.errors import InputError
from skysieve.geometry.harmonics import healpix
from skysieve.geometry.pixels import coordinates, directions
from skysieve.io.healpix import Sparse
from skysieve.survey.footprint import Footprint, spin_phase
from skysieve.survey.mocks import ExpectedMaps, observed_maps
from skysieve.survey.redshifts import Z
from skysieve.survey.shapes import Shapes, ShapeTally
from skysieve.survey.survey import Survey

CONVENTIONS = {"des": (1, -1), "buzzard": (1, 1), "iau": (-1, 1)}
"""The signs that turn a catalogue's (e1, e2) into the (gamma_1, gamma_2) of `mass_mapping`."""

SLICES = Z[::4]
"""The edges of thin slices of redshift."""

MAX_EMPTY = 0.02
"""The share of pixels that may be empty, beyond what chance and clustering give."""

DRAWN_AT_ONCE = 2**20


def ellipticity(e1: np.ndarray, e2: np.ndarray, convention: str) -> np.ndarray:
    return np.asarray(CONVENTIONS[convention][0] * e1 + 1j * CONVENTIONS[convention][1] * e2)


def slice_of(z: np.ndarray) -> np.ndarray:
    return (z / SLICES[1]).clip(0, len(SLICES) - 2).astype(int)


def slice_shares(nz: np.ndarray) -> np.ndarray:
    """The share of each n(z) in each slice, shape (bins, len(SLICES) - 1)."""
    return np.diff(cumulative_trapezoid(nz, Z, initial=0)[:, ::4])


@dataclass(frozen=True)
class GalaxyChunk:
    """Some galaxies of one tomographic `bin`, counted from 0. RA and Dec are in degrees."""

    bin: int
    ra: np.ndarray
    dec: np.ndarray
    weight: np.ndarray
    e: np.ndarray | None = None
    """The complex ellipticity, in the convention of `mass_mapping`. Lenses have none."""
    response: np.ndarray | None = None
    z: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "GalaxyChunk":
        arrays: dict[str, Any] = {
            k: x[rows] for k, x in vars(self).items() if isinstance(x, np.ndarray)
        }
        return replace(self, **arrays)

    def check(self) -> None:
        """Refuse values that are not finite, or are out of range."""
        for name, x in vars(self).items():
            if isinstance(x, np.ndarray) and not np.isfinite(x).all():
                raise InputError(f"A galaxy of bin {self.bin + 1} has a {name} that is not finite.")
        if (np.abs(self.dec) > 90).any() or (self.weight < 0).any():
            raise InputError(f"A galaxy of bin {self.bin + 1} has |dec| > 90, or a weight below 0.")
        if self.e is not None and (np.abs(self.e) > 10).any():
            raise InputError(
                f"A galaxy of bin {self.bin + 1} has |e| = {np.abs(self.e).max():g}. Leave out "
                "the galaxies whose shapes were not measured."
            )


def places_of(v: np.ndarray, footprint: Footprint, mask: Sparse | None) -> np.ndarray:
    """The footprint's pixel for each direction `v`; -1 outside it or in a hole of `mask`."""
    places = footprint.locate(v)
    if mask is not None:
        inside = np.flatnonzero(places >= 0)
        places[inside[mask.at(v[inside]) == 0]] = -1
    return places


@dataclass(frozen=True)
class BinProperties:
    """A row of the DES paper's Table 4 or 5. What does not apply, or is not known, is NaN."""

    galaxies: int
    per_arcmin2: float
    mean_z: float
    overlap: float
    n_eff: float = np.nan
    sigma_e: float = np.nan
    response: float = np.nan

    @classmethod
    def joined(cls, rows: Sequence["BinProperties"]) -> "BinProperties":
        """The row for all bins together, with the noise power of their optimal combination."""
        n, density, z, _, n_eff, sigma_e, _ = np.array([astuple(row) for row in rows]).T
        sigma = np.sqrt(n_eff.sum() / (n_eff / sigma_e**2).sum())
        return cls(int(n.sum()), density.sum(), n @ z / n.sum(), np.nan, n_eff.sum(), sigma)


@dataclass(frozen=True)
class CatalogueMaps:
    """A catalogue's maps, laid out as `Mock.maps`, and what was measured of each bin."""

    maps: np.ndarray
    source_counts: np.ndarray | None
    shapes: list[Shapes]
    sources: list[BinProperties]
    lenses: list[BinProperties]


class _Tally:
    """Running sums over the galaxies of one bin."""

    def __init__(self, footprint: Footprint, mask: Sparse | None) -> None:
        self.footprint, self.mask = footprint, mask
        self.shapes = ShapeTally()
        self.count, self.weight, self.g1, self.g2 = np.zeros((4, len(footprint)))
        self.slices = np.zeros(len(SLICES) - 1)
        self.z = self.response = 0.0

    def add(self, galaxies: GalaxyChunk) -> None:
        galaxies = galaxies.take(galaxies.weight != 0)
        galaxies.check()
        v = directions(galaxies.ra, galaxies.dec)
        places = places_of(v, self.footprint, self.mask)
        g, v, places = galaxies.take(places >= 0), v[places >= 0], places[places >= 0]
        n, w = len(self.count), g.weight
        self.count += np.bincount(places, minlength=n)
        self.weight += np.bincount(places, w, n)
        if g.z is not None:
            self.slices += np.bincount(slice_of(g.z), w, len(self.slices))
            self.z += w @ g.z
        if g.e is not None:
            turned = w * g.e * spin_phase(self.footprint.rotation, v)
            self.g1 += np.bincount(places, turned.real, n)
            self.g2 += np.bincount(places, turned.imag, n)
            self.shapes.add(np.abs(g.e), w)
            self.response += w.sum() if g.response is None else w @ g.response

    def properties(self, nz: np.ndarray) -> BinProperties:
        total = self.weight.sum()
        mean_z = overlap = np.nan
        if self.slices.any():
            mean_z = self.z / total
            overlap = np.minimum(self.slices / total, slice_shares(nz[None])).sum()
        density = self.count.sum() / self.footprint.arcmin2.sum(dtype=float)
        return BinProperties(int(self.count.sum()), density, mean_z, overlap)


def check_covered(counts: np.ndarray, what: str) -> None:
    """Counts (n_pixels,) must have no more empty pixels than chance and clustering give."""
    if (empty := np.mean(counts == 0)) > MAX_EMPTY + np.exp(-counts.mean() / 2) or empty == 1:
        raise InputError(
            f"{empty:.0%} of the footprint's pixels hold no {what}, though the mocks fill them. "
            "Check that the mask is this catalogue's, and that RA and Dec are in degrees."
        )


def to_maps(
    chunks: Iterable[GalaxyChunk],
    survey: Survey,
    mask: Sparse | None = None,
    more_response: Sequence[float] | None = None,
) -> CatalogueMaps:
    """The shear is sum(w e) / (R sum(w)), with one R for a bin: its mean, plus `more_response`."""
    footprint = survey.footprint
    sources, lenses = (
        [_Tally(footprint, mask) for _ in x.nz] for x in (survey.sources, survey.lenses)
    )
    for galaxies in chunks:
        (lenses if galaxies.e is None else sources)[galaxies.bin].add(galaxies)
    for kind, tallies in (("source", sources), ("lens", lenses)):
        for i, tally in enumerate(tallies):
            check_covered(tally.count, f"galaxy of {kind} bin {i + 1}")
    shears, shapes, rows = [], [], []
    for i, tally in enumerate(sources):
        R = tally.response / tally.weight.sum() + (more_response[i] if more_response else 0)
        if not 0.05 < R < 5:
            raise InputError(f"Source bin {i + 1} has the shear response {R:.3g}.")
        shears.append(np.array([tally.g1, tally.g2]) / (R * tally.weight + 1e-300))
        shapes.append(found := tally.shapes.shapes(R))
        row = tally.properties(survey.sources.nz[i])
        n_eff = row.per_arcmin2 * found.efficiency
        rows.append(replace(row, n_eff=n_eff, sigma_e=found.sigma_e, response=R))
    # Weights move galaxies between pixels, and leave their number.
    counts = np.array([t.weight * t.count.sum() / t.weight.sum() for t in lenses])
    return CatalogueMaps(
        observed_maps(survey, shears, counts.reshape(len(lenses), len(footprint))),
        np.array([tally.count for tally in sources], np.float32) if sources else None,
        shapes,
        rows,
        [tally.properties(nz) for tally, nz in zip(lenses, survey.lenses.nz, strict=True)],
    )


def _positions(
    places: np.ndarray, footprint: Footprint, mask: Sparse | None, rng: np.random.Generator
) -> np.ndarray:
    """Equatorial directions (n, 3), uniform over the observed part of each pixel."""
    fine = 2**10  # positions are the centres of pixels this many times smaller
    v = np.empty((len(places), 3))
    left = np.arange(len(places))
    while len(left):
        children = footprint.pixels[places[left]] * fine**2 + rng.integers(fine**2, size=len(left))
        v[left] = healpix(footprint.nside * fine, "NEST").pix2vec(children) @ footprint.rotation
        left = left[:0] if mask is None else left[mask.at(v[left]) == 0]
    return v


def draw_galaxies(
    expected: ExpectedMaps, rng: np.random.Generator, mask: Sparse | None = None
) -> Iterator[GalaxyChunk]:
    """A catalogue with new shapes, and the counts that `expected.draw` gets from `rng`."""
    footprint = expected.survey.footprint
    sources, lenses = expected.counts(rng)
    for k, counts in enumerate([*sources, *lenses]):
        is_source = k < len(sources)
        i = k if is_source else k - len(sources)
        for part in np.array_split(np.arange(len(counts)), 1 + int(counts.sum()) // DRAWN_AT_ONCE):
            places = part.repeat(counts[part].astype(int))
            v = _positions(places, footprint, mask, rng)
            e, w = None, np.ones(len(places))
            if is_source:
                e, w = expected.survey.sources.shapes[i].galaxies(len(places), rng)
                g1, g2 = expected.shear[i][:, places]
                e = (e + g1 + 1j * g2) / spin_phase(footprint.rotation, v)
            yield GalaxyChunk(i, *coordinates(v), w, e)

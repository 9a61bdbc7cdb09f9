"""The FITS files of `skysieve mock` and `skysieve maps`, and what a survey reads back."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from skysieve.errors import InputError
from skysieve.geometry.harmonics import healpix
from skysieve.io.catalogues import CHUNK, MAPS_VERSION, warn_of_outdated_maps
from skysieve.io.hdf5 import dataset, open_hdf5
from skysieve.io.headers import UNSEEN
from skysieve.io.opening import FITS, open_fits
from skysieve.survey.catalogues import CatalogueMaps
from skysieve.survey.footprint import Footprint
from skysieve.survey.shapes import Shapes
from skysieve.survey.survey import Survey


def map_table(
    footprint: Footprint,
    names: Sequence[str],
    maps: np.ndarray,
    cards: Mapping[str, Any],
    partial: bool = False,
) -> fits.BinTableHDU:
    """A HEALPix table that healpy reads. A `partial` one lists only the footprint's pixels."""
    order = footprint.cutouts[0].argsort()
    values = maps[:, order] if partial else footprint.full_sky(maps, UNSEEN)
    columns = [fits.Column("PIXEL", "J", array=footprint.cutouts[0][order])] if partial else []
    columns += [fits.Column(name, "E", array=x) for name, x in zip(names, values, strict=True)]
    table = fits.BinTableHDU.from_columns(columns)
    table.header.update(PIXTYPE="HEALPIX", ORDERING="RING", NSIDE=footprint.nside, BAD_DATA=UNSEEN)
    if partial:
        table.header.update(INDXSCHM="EXPLICIT", OBJECT="PARTIAL")
    else:
        table.header.update(INDXSCHM="IMPLICIT", OBJECT="FULLSKY")
        table.header.update(FIRSTPIX=0, LASTPIX=values.shape[1] - 1)
    for axis, angle in zip("YZ", footprint.angles.tolist(), strict=True):
        table.header[f"ROT_{axis}"] = angle, "[rad] the axes' turn from equatorial"
    if not footprint.angles.any():
        table.header["COORDSYS"] = "C"
    table.header.update(cards)
    return table


def append_table(path: Path, table: fits.BinTableHDU) -> None:
    if not path.exists():
        fits.PrimaryHDU().writeto(path)
    fits.append(path, table.data, table.header, verify=False)


def catalogue_tables(
    survey: Survey, found: CatalogueMaps
) -> Iterable[fits.PrimaryHDU | fits.BinTableHDU | fits.ImageHDU]:
    """A FITS file's parts: the maps, and then what a forward model takes from the catalogue."""
    yield fits.PrimaryHDU(header=fits.Header([MAPS_VERSION]))
    yield map_table(survey.footprint, survey.columns, found.maps, {})
    if found.source_counts is not None:
        names = [f"sources_{i + 1}" for i in range(len(found.shapes))]
        yield map_table(survey.footprint, names, found.source_counts, {"EXTNAME": "SOURCES"}, True)
    for i, shapes in enumerate(found.shapes, 1):
        yield fits.ImageHDU(shapes.sample, name=f"SAMPLE_{i}")
        yield fits.ImageHDU(shapes.groups, name=f"GROUPS_{i}")


def _extension(file: Any, name: str) -> Any:
    if name not in file:
        raise InputError(f"{file.filename()} has no {name}: make it with `skysieve maps`.")
    return file[name]


def read_source_counts(path: Path, footprint: Footprint, bins: int) -> np.ndarray:
    """The source counts (bins, n_pixels) in the output of `skysieve maps`."""
    with open_fits(path) as file:
        table = _extension(file, "SOURCES")
        pixels, *counts = (np.array(table.data[name]) for name in table.columns.names)
        same = table.header["NSIDE"] == footprint.nside and len(counts) == bins
    nested = healpix(footprint.nside).ring2nest(pixels.astype(np.int64)) if same else pixels
    if not (same and np.array_equal(np.sort(nested), footprint.pixels)):
        raise InputError(f"{path} has another nside, footprint or number of bins than the survey.")
    return np.array(counts, np.float32)[:, nested.argsort()]


def read_shapes(path: Path, numbers: np.ndarray) -> list[Shapes]:
    """Each bin's shapes, from `skysieve maps` or the DES paper's file of e1 / R, e2 / R, weight."""
    if path.suffix.lower() in FITS:
        with open_fits(path) as file:
            warn_of_outdated_maps(file)
            # Maps that were made of these bins alone count them from 1.
            every = f"SAMPLE_{len(numbers) + 1}" in file
            return [
                Shapes(
                    _extension(file, f"SAMPLE_{i}").data.astype(np.float32),
                    _extension(file, f"GROUPS_{i}").data.astype(float),
                )
                for i in (numbers if every else range(1, len(numbers) + 1))
            ]

    def chunks(table: Any) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(table), CHUNK):
            x = table[start : start + CHUNK]
            if x.shape[1:] != (3,) or not np.isfinite(x).all() or (x[:, 2] < 0).any():
                raise InputError(f"{table.name} in {path} must be rows of e1, e2 and a weight.")
            yield np.hypot(x[:, 0], x[:, 1])[x[:, 2] > 0], x[x[:, 2] > 0, 2]

    with open_hdf5(path) as file:
        return [Shapes.of(chunks(dataset(file, f"metacal{i}/cat"))) for i in numbers]

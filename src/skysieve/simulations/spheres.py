"""A sphere's part of the design: its pixels, and how its files are laid out."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.config.analysis import Config, SphereGeometry
from skysieve.errors import InputError
from skysieve.geometry.harmonics import spectra
from skysieve.geometry.pixels import Pixels
from skysieve.geometry.sphere import MAX_NSIDE
from skysieve.io.fields import Fields
from skysieve.io.headers import header_of
from skysieve.io.healpix import MapTable, nside_of, read_sparse
from skysieve.io.opening import FITS, fits_tables, open_fits
from skysieve.io.skies import Layout, MapTables
from skysieve.simulations.design import pack_mask


def read_pixels(geometry: SphereGeometry, path: Path, coordinates: str) -> Pixels:
    assert geometry.mask is not None
    entry, is_fits = geometry.mask, path.suffix.lower() in FITS
    ordering = entry.ordering or (None if is_fits else geometry.ordering)
    mask = read_sparse(path, ordering, entry.nside, entry.column, coordinates or None)
    if (mask.values != 1).any():
        raise InputError(
            f"The mask {path} is {mask.values[mask.values != 1][0]:g} in a pixel. It must be 1 "
            "where the sky is observed and 0 elsewhere."
        )
    return Pixels(mask.nside, mask.pixels)


def lay_out_skies(
    geometry: SphereGeometry, mask: Path | None, stored: Any, source: str
) -> tuple[Pixels, Layout, Fields]:
    """Of simulations, as `open_skies` gives them."""
    ordering, pixels, header = geometry.ordering, None, header_of(stored)
    if isinstance(stored, MapTables):
        frame = stored.columns, stored.coordinates, stored.angles, stored.units, header.polarisation
        layout, size = Layout(len(stored.columns), ordering, ordering, *frame), 12 * stored.nside**2
    elif len(shape := tuple(stored.shape or ())) in (2, 3):
        channels, size = shape[1] if len(shape) == 3 else 1, shape[-1]
        frame = [], header.coordinates, [0.0, 0.0], [header.unit] * channels, header.polarisation
        layout = Layout(channels, ordering, ordering, *frame)
    else:
        raise InputError(
            f"{source} has shape {shape}, but a sphere needs (n, pixels) or (n, channels, pixels)."
        )
    if size > 12 * MAX_NSIDE**2:
        raise InputError(f"{source} has {size} pixels; the limit is nside {MAX_NSIDE}.")
    if mask is not None:
        pixels = read_pixels(geometry, mask, layout.coordinates)
        if mask.suffix.lower() in FITS and not layout.coordinates:
            with open_fits(mask) as file:
                table = MapTable(mask, file, fits_tables(file)[0])
            layout = replace(layout, coordinates=table.coordinates)
        if size not in (len(pixels), 12 * pixels.nside**2):
            raise InputError(
                f"{source} has {size} pixels, but the mask has {len(pixels)} of nside "
                f"{pixels.nside}."
            )
    pixels = pixels or Pixels(nside_of(size, source), np.arange(size))
    return pixels, layout, layout.fields(stored, source, pixels)


def describe_sphere(
    config: Config, pixels: Pixels, layout: Layout, lmin: int, distances: Sequence[float] | None
) -> dict[str, Any]:
    """Scales are comoving if the ladder lists lengths."""
    ladder = [k for k in config.scales.ladder or () if k != math.inf]
    lengths = [k for k in ladder if isinstance(k, str)]
    if lengths and len(lengths) < len(ladder):
        raise InputError("scales.ladder mixes multipoles and lengths. Give one kind.")
    if distances and len(distances) != layout.channels:
        raise InputError(f"distances_mpc_h must list each of the {layout.channels} channels'.")
    observed = np.zeros((1, 12 * pixels.nside**2), bool)
    observed[0, pixels.pixels] = True
    return {
        "nside": pixels.nside,
        "mask": pack_mask(observed),
        "layout": asdict(layout),
        "lmin": lmin if config.scales.l_min is None else config.scales.l_min,
        "distances": list(distances) if lengths and distances else None,
    }


def mean_spectra(pixels: Pixels, x: np.ndarray) -> np.ndarray:
    """The C_l (channels, 3 nside) of fields x (n, channels, n_pixels), over the share observed."""
    each = [
        pixels.rings.analyse_each(f - f.mean(1, keepdims=True), 3 * pixels.nside - 1) for f in x
    ]
    return np.asarray(np.mean([spectra(alm) for alm in each], 0) / pixels.share)

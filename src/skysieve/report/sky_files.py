"""The files of `skysieve mock` and `skysieve maps` for a survey: FITS maps, with their picture."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from astropy.io import fits

from skysieve.errors import InputError
from skysieve.progress import track
from skysieve.report.sky_figures import sky_maps
from skysieve.store.files import atomic, check_disk, refuse_existing
from skysieve.survey.catalogues import BinProperties, CatalogueMaps
from skysieve.survey.forward_model import ForwardModel
from skysieve.survey.map_files import append_table, catalogue_tables, map_table
from skysieve.survey.mocks import Mock
from skysieve.survey.survey import Survey

MISMATCH = 0.02


def _picture_beside(out: Path, *others: Path) -> Path:
    if out.suffix.lower() != ".fits":
        raise InputError(f"A survey's maps are written as a .fits file, not as {out}.")
    refuse_existing([out, picture := out.with_suffix(".png"), *others])
    return picture


def _draw(path: Path, survey: Survey, maps: np.ndarray) -> None:
    with atomic(path) as scratch:
        sky_maps(survey, maps).savefig(scratch, format="png", dpi=110, metadata={"Software": None})


def write_mocks(
    model: ForwardModel,
    out: Path,
    changes: Mapping[str, float],
    seed: int | None,
    n: int,
    draws: int,
    contamination: tuple[str, float | None] | None,
) -> list[Path]:
    """Write a FITS extension for each mock, with clean twins in a second file. Return the paths."""
    survey, footprint = model.survey, model.survey.footprint
    paths = [out]
    if contamination:
        paths.append(out.with_stem(f"{out.stem}_clean"))
        each: Iterator[Sequence[Mock]] = model.twins(*contamination, n, changes, seed, draws)
    else:
        each = zip(model.mocks(n, changes, seed, draws))
    picture = _picture_beside(out, *paths[1:])
    pixels = n * len(footprint) if n > 1 else 12 * footprint.nside**2
    check_disk(out, len(paths) * 4 * (len(survey.columns) + 1) * pixels)
    labels = ["=".join(str(x) for x in contamination if x is not None) if contamination else "", ""]
    with ExitStack() as stack:
        scratches = [stack.enter_context(atomic(path)) for path in paths]
        for i, mocks in zip(track(range(n), "drawing mocks"), each, strict=True):
            for scratch, mock, label in zip(scratches, mocks, labels, strict=False):
                cards = {
                    "SKY": mock.origin[0],
                    "CUTOUT": mock.origin[1],
                    "CONTAM": label or "none",
                    "SEED": model.seed if seed is None else seed,
                    **mock.parameters,
                }
                append_table(scratch, map_table(footprint, survey.columns, mock.maps, cards, n > 1))
            if not i:
                first = mocks[0].maps
        _draw(picture, survey, first)
    return [*paths, picture]


def write_catalogue_maps(model: ForwardModel, out: Path) -> tuple[CatalogueMaps, list[Path]]:
    picture = _picture_beside(out)
    found = model.catalogue_maps()
    with atomic(out) as scratch:
        fits.HDUList([*catalogue_tables(model.survey, found)]).writeto(scratch)
    _draw(picture, model.survey, found.maps)
    return found, [out, picture]


def _row(name: str, row: BinProperties, columns: Mapping[str, str]) -> str:
    values = ((getattr(row, key), form) for key, form in columns.items())
    return name.ljust(8) + "".join(
        ("-" if math.isnan(x) else format(x, f)).rjust(13) for x, f in values
    )


def properties_table(survey: Survey, found: CatalogueMaps) -> str:
    """The DES paper's Tables 4 and 5, and where the mocks' noise would differ from the data's."""
    common = {"galaxies": ",d", "per_arcmin2": ".4f", "mean_z": ".3f", "overlap": ".2f"}
    shear = {"n_eff": ".3f", "sigma_e": ".3f", "response": ".4f"}
    lines = []
    for kind, rows, columns in (
        ("sources", found.sources, common | shear),
        ("lenses", found.lenses, common),
    ):
        if rows:
            lines += [kind.ljust(8) + "".join(key.rjust(13) for key in columns)]
            lines += [_row(str(i), row, columns) for i, row in enumerate(rows, 1)]
            lines += [_row("all", BinProperties.joined(rows), columns), ""]
    sources = zip(found.sources, survey.sources.shapes, survey.sources.per_arcmin2, strict=False)
    noise = [r.sigma_e**2 / r.n_eff * n * s.efficiency / s.sigma_e**2 for r, s, n in sources]
    density = [
        r.per_arcmin2 / n for r, n in zip(found.lenses, survey.lenses.per_arcmin2, strict=False)
    ]
    for what, ratios in (("shape-noise power of source", noise), ("density of lens", density)):
        lines += [
            f"WARNING: the {what} bin {i} differs from the mocks' by {ratio - 1:+.0%}. Give "
            "[simulations] this catalogue's values."
            for i, ratio in enumerate(ratios, 1)
            if abs(ratio - 1) > MISMATCH
        ]
    return "\n".join(lines)

"""A survey and its catalogue, from their configuration and the files that it names."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from skysieve.config import survey as config
from skysieve.errors import InputError
from skysieve.io.arrays import files_of
from skysieve.io.catalogues import read_chunks, read_whole
from skysieve.io.healpix import Sparse, read_sparse
from skysieve.io.opening import FITS
from skysieve.io.redshifts import read_redshifts
from skysieve.simulations.sources import resolve
from skysieve.survey import buzzard, des_y3
from skysieve.survey.catalogues import CatalogueMaps, GalaxyChunk, ellipticity, to_maps
from skysieve.survey.des_catalogue import des_lenses, des_sources, selection_response
from skysieve.survey.footprint import Footprint
from skysieve.survey.map_files import read_shapes, read_source_counts
from skysieve.survey.redshifts import Z, mean_redshift, on_grid
from skysieve.survey.shapes import Shapes
from skysieve.survey.survey import Lenses, Sources, Survey

SOURCE_BIAS = (1.0, 0.85, 1.15)  # the factors of the usual, low and high source bias
MAX_PER_ARCMIN2 = 200.0

Numbers = Sequence[float] | np.ndarray | None


def _map(entry: config.MapFile, path: Path) -> Sparse:
    return read_sparse(path, entry.ordering, entry.nside, entry.column)


def read_mask(settings: config.SurveySimulations, base: Path) -> Sparse | None:
    if settings.mask is None:
        return None
    mask = _map(settings.mask, path := resolve(base, settings.mask.file))
    if mask.values.min() < 0 or mask.values.max() > 1.001:
        raise InputError(
            f"The mask {path} runs from {mask.values.min():g} to {mask.values.max():g}. It must "
            "be the share of each pixel that is observed."
        )
    return mask


def _redshifts(sample: config.GalaxySample, kind: str, des: bool, base: Path) -> np.ndarray:
    if sample.nz is None and not des:
        raise InputError(f"The {kind} sample needs `nz`.")
    nz = des_y3.redshifts(kind)
    if sample.nz is not None:
        paths = [path for name in sample.nz for path in files_of(resolve(base, name))]
        nz = np.array([on_grid(*one) for path in paths for one in read_redshifts(path, kind)])
    if sample.bins and (max(sample.bins) > len(nz) or len(set(sample.bins)) < len(sample.bins)):
        raise InputError(
            f"`bins` must be different numbers from 1 to {len(nz)}, for the {kind} n(z)."
        )
    nz = nz[np.array(sample.bins) - 1] if sample.bins else nz
    if des and len(nz) != 4:
        raise InputError(
            f"des-y3 has four {kind} bins, and these n(z) have {len(nz)}. Choose them, as in "
            "bins = [1, 2, 3, 4], or remove `survey` and describe your own."
        )
    # DES Y3's densities and priors are assigned in the order of the bins.
    if des and np.abs(mean_redshift(nz) - mean_redshift(des_y3.redshifts(kind))).max() > 0.1:
        raise InputError(
            f"The {kind} n(z) have the means {mean_redshift(nz).round(2).tolist()}, which are not "
            "des-y3's. Check their order, or remove `survey` and describe your own."
        )
    if len(nz) > config.MAX_BINS:
        raise InputError(f"There are {len(nz)} {kind} bins; the limit is {config.MAX_BINS}.")
    return nz


def _numbers(sample: config.GalaxySample, nz: np.ndarray) -> np.ndarray:
    return np.array(sample.bins or range(1, len(nz) + 1))


def _per_bin(name: str, stated: Numbers, default: Numbers, bins: int) -> np.ndarray:
    values = default if stated is None else stated
    if values is None or len(values) != bins:
        raise InputError(f"{name} must list a number for each of the {bins} bins.")
    if max(values) > MAX_PER_ARCMIN2:
        raise InputError(f"{name} reaches {max(values):g}. Densities are per square arcminute.")
    return np.array(values, float)


def _sources(sample: config.SourceSample, des: bool, footprint: Footprint, base: Path) -> Sources:
    nz = _redshifts(sample, "source", des, base)

    def per_bin(name: str, default: Numbers) -> np.ndarray:
        return _per_bin(f"sources.{name}", getattr(sample, name), default, len(nz))

    n = per_bin("per_arcmin2", des_y3.SOURCES_PER_ARCMIN2 if des else None)
    if sample.shapes:
        if (file := resolve(base, sample.shapes)).suffix.lower() not in FITS:
            des_y3.check_bins("source", nz, _numbers(sample, nz), file)
        shapes = read_shapes(file, _numbers(sample, nz))
    else:
        efficiency = des_y3.N_EFF / des_y3.SOURCES_PER_ARCMIN2 if des else 1.0
        efficiency = per_bin("n_eff", n * efficiency) / n
        sigma_e = per_bin("sigma_e", des_y3.SIGMA_E if des else None)
        if efficiency.min() < 0.3 or efficiency.max() > 1.001 or sigma_e.max() > 1:
            raise InputError("n_eff must be 0.3 to 1 times per_arcmin2, and sigma_e below 1.")
        shapes = [Shapes.from_distribution(*pair) for pair in zip(sigma_e, efficiency, strict=True)]
    bias = np.outer(SOURCE_BIAS, per_bin("bias", np.ones(len(nz))))
    bias = np.array(des_y3.SOURCE_BIAS) if des and not sample.bias else bias
    path = sample.counts and resolve(base, sample.counts)
    counts = read_source_counts(path, footprint, len(nz)) if path else None
    return Sources(nz, n, shapes, bias, counts, sample.trim, _numbers(sample, nz))


def _lenses(
    sample: config.LensSample, des: bool, footprint: Footprint, mask: Sparse | None, base: Path
) -> Lenses:
    nz = _redshifts(sample, "lens", des, base)
    default = des_y3.LENSES_PER_ARCMIN2 if des else None
    n = _per_bin("lenses.per_arcmin2", sample.per_arcmin2, default, len(nz))
    if sample.weights is None:
        return Lenses(nz, n, None, _numbers(sample, nz))
    files = [(e, path) for e in sample.weights for path in files_of(resolve(base, e.file))]
    if len(files) != len(nz):
        raise InputError(f"lenses.weights names {len(files)} maps, for {len(nz)} bins.")
    weights = np.array([footprint.mean_weight(_map(*file), mask) for file in files])
    if not ((weights > 0.1) & (weights < 10)).all():
        raise InputError("A lens weight lies outside 0.1 to 10. They multiply the counts.")
    return Lenses(nz, n, weights * (1 / weights).mean(1, keepdims=True), _numbers(sample, nz))


def open_survey(settings: config.SurveySimulations, mask: Sparse | None, base: Path) -> Survey:
    des = settings.survey is not None
    angles = settings.rotation_rad or (des_y3.ANGLES if des else (0.0, 0.0))
    if mask is None:
        footprint = Footprint.from_rule(settings.nside, angles, des_y3.inside)
    else:
        footprint = Footprint.from_mask(settings.nside, angles, mask)
    no_bins = np.empty((0, len(Z)))
    sources = Sources(no_bins, np.empty(0), [], np.empty((3, 0)), None, 0.0, np.empty(0, int))
    lenses = Lenses(no_bins, np.empty(0), None, np.empty(0, int))
    if des or settings.sources:
        sources = _sources(settings.sources or config.SourceSample(), des, footprint, base)
    if des or settings.lenses:
        lenses = _lenses(settings.lenses or config.LensSample(), des, footprint, mask, base)
    return Survey(footprint, sources, lenses)


def _table(
    entry: config.Galaxies | None, kind: str, bins: int, base: Path
) -> Iterator[GalaxyChunk]:
    listed = 0 if entry is None else len(entry.labels or (entry.edges or [])[1:])
    if listed != bins:
        raise InputError(f"catalogue.{kind} has {listed} bins, and the survey has {bins}.")
    return iter(()) if entry is None else _rows(entry, bins, base)


def _rows(entry: config.Galaxies, bins: int, base: Path) -> Iterator[GalaxyChunk]:
    keys = {"ra", "dec", "weight", "z", "bin", "e1", "e2"}
    columns = entry.model_dump(include=keys, exclude_none=True)
    shear = entry if isinstance(entry, config.ShearGalaxies) else None
    if shear:
        responses = {f"R{i}": name for i, name in enumerate(shear.response_columns or ())}
        columns |= responses
        stated = shear.response or [1.0]
        R = _per_bin("response", stated * (bins if len(stated) == 1 else 1), None, bins)
    for x in read_chunks(resolve(base, entry.file), **columns):
        ones = np.ones(len(x["ra"]))
        every = GalaxyChunk(0, x["ra"], x["dec"], x.get("weight", ones), z=x.get("z"))
        if shear:
            response = np.mean([x[name] for name in responses] or [ones], axis=0)
            e = ellipticity(x["e1"], x["e2"], shear.convention)
            every = replace(every, e=e, response=response)
        labels = x["bin"] if entry.labels else np.digitize(x["bin"], entry.edges or [])
        for i, label in enumerate(entry.labels or range(1, bins + 1)):
            one = replace(every.take(labels == label), bin=i)
            yield one if one.response is None else replace(one, response=one.response * R[i])


def catalogue_maps(
    entry: config.AnyCatalogue,
    survey: Survey,
    mask: Sparse | None,
    base: Path,
    rng: np.random.Generator,
) -> CatalogueMaps:
    sources, lenses = len(survey.sources), len(survey.lenses)
    more = None  # the selection response
    if not isinstance(entry, config.Tables):
        for kind, sample in (("source", survey.sources), ("lens", survey.lenses)):
            des_y3.check_bins(kind, sample.nz, sample.numbers, f'kind = "{entry.kind}"')
    if isinstance(entry, config.Buzzard | config.BuzzardMaps):  # it has no selection to undo
        survey = replace(survey, lenses=replace(survey.lenses, weights=None))
    if isinstance(entry, config.BuzzardMaps):
        paths = [p for name in entry.file for p in files_of(resolve(base, name), any_order=True)]
        return buzzard.buzzard_maps(paths, survey)
    if isinstance(entry, config.Tables):
        if entry.lenses and entry.lenses.weight and survey.lenses.weights is not None:
            raise InputError(
                "The lenses would be weighted twice. Remove catalogue.lenses.weight, and keep "
                "simulations.lenses.weights, which the mocks have too."
            )
        galaxies: Iterator[GalaxyChunk] = chain(
            _table(entry.lenses, "lenses", lenses, base),
            _table(entry.sources, "sources", sources, base),
        )
    elif isinstance(entry, config.DesCatalogue):
        has_maps = survey.lenses.weights is not None  # which then weight the counts instead
        if entry.unweighted_lenses and has_maps:
            raise InputError("Remove catalogue.unweighted_lenses, or simulations.lenses.weights.")
        index, numbers = resolve(base, entry.index), survey.sources.numbers
        more = entry.selection_response or selection_response(index, numbers, entry.source_bins)
        if len(more) != sources:
            raise InputError(f"selection_response must list a number for each of {sources} bins.")
        galaxies = chain(
            des_lenses(index, survey.lenses.numbers, not (has_maps or entry.unweighted_lenses)),
            des_sources(index, numbers, entry.source_bins),
        )
    else:
        wanted = {name: name for name in (*buzzard.DEEP, *buzzard.WIDE)}
        injections = buzzard.Injections(read_whole(resolve(base, entry.injections), **wanted))
        true, photo = entry.photo_z_columns
        photo_z = buzzard.PhotoZ(
            **read_whole(resolve(base, entry.photo_z), z_true=true, z_photo=photo)
        )
        columns = entry.columns.model_dump(exclude={"convention"})
        chunks = read_chunks(resolve(base, entry.galaxies), **columns)
        steps = entry.columns.convention, injections, photo_z
        galaxies = buzzard.buzzard_galaxies(chunks, *steps, survey, mask, rng)
    return to_maps(galaxies, survey, mask, more)

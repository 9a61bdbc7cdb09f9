"""A survey's forward model: mocks, stored simulations, and the maps of a catalogue."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from skysieve.config import survey as survey_config
from skysieve.config.analysis import Config
from skysieve.config.cluster import MAX_WORKERS, Cluster
from skysieve.config.reading import read_config
from skysieve.errors import InputError
from skysieve.simulations.sources import resolve
from skysieve.streams import stream
from skysieve.survey import systematics
from skysieve.survey.catalogues import CatalogueMaps, GalaxyChunk, draw_galaxies
from skysieve.survey.cosmogrid import CosmoGridMapSkies, CosmoGridShellSkies
from skysieve.survey.cosmology import BARYONS, COSMOLOGY, MATTER, Cosmology, Point
from skysieve.survey.gower_street import GowerStreet
from skysieve.survey.inputs import catalogue_maps, open_survey, read_mask
from skysieve.survey.lognormal import LognormalSkies
from skysieve.survey.mocks import ExpectedMaps, Mock, cut_out
from skysieve.survey.priors import PHOTO_Z, TABLE_1, Parameters
from skysieve.survey.redshifts import shifted
from skysieve.survey.shards import (
    Provenance,
    ShardFolder,
    ShardMaker,
    Shards,
    hashable,
    signal_inputs,
)
from skysieve.survey.shells import Projected, boundaries, kernels
from skysieve.survey.skies import Request, Skies
from skysieve.survey.systematics import CLEAN, Systematics

MAX_MOCKS, MAX_SKIES = 10**5, 10**6
STANDARD = {name: TABLE_1[name][0] for name in COSMOLOGY}


class Signature(NamedTuple):
    """All that stored maps depend on. They are found by its hash, so its layout must not change."""

    signal: list[Any]
    """The settings behind the noise-free maps."""
    noise: list[Any]
    """The survey and the fiducial point, which turn those into mocks."""
    files: list[str]
    """The fingerprints of the shells' files."""


class ForwardModel:
    """A survey's simulator, from matter shells to noisy maps of lensing and clustering.

    It follows section III of Thomsen et al. 2025. Shells are projected to full skies in the Born
    approximation (eqs. 1 to 4). Up to four copies of the footprint are cut out of each sky, and
    get intrinsic alignment, galaxy bias, shear bias and noise (eqs. 7 to 9).

    Args:
        config: A TOML file whose `[simulations]` has `kind = "survey"`, or its parsed form.
        base: The folder that a parsed configuration's paths are relative to.

    Example:
        ```python
        model = skysieve.ForwardModel("survey.toml")
        mock = next(model.mocks(changes={"sigma_8": 0.9}))
        shards = model.simulate("sims")
        ```
    """

    def __init__(self, config: str | Path | Config, base: Path = Path()) -> None:
        self._config = config if isinstance(config, Config) else read_config(Path(config))
        self._base = base if isinstance(config, Config) else Path(config).parent
        settings = self._config.simulations
        if not isinstance(settings, survey_config.SurveySimulations):
            raise InputError(f'This needs simulations of kind = "survey", and {config} has none.')
        self._settings = settings
        self._mask = read_mask(settings, self._base)
        self.seed = self._config.seed
        self.survey = open_survey(settings, self._mask, self._base)
        stored = self._stored_skies()
        absent = (() if settings.baryons else BARYONS) + (stored.built_in if stored else ())
        neutrinos = stored is not None and any(
            "m_nu" in point for point in (stored.fiducial, *stored.grid.values())
        )
        self.parameters = Parameters.of(self._config, settings, self.survey, absent, neutrinos)
        self._skies = stored or self._lognormal_skies()
        self._check_free(settings.fiducial)
        if (count := len(self._skies.grid) * settings.skies) > MAX_SKIES:
            raise InputError(f"These settings give {count:,} skies; the limit is {MAX_SKIES:,}.")
        if stored and (fixed := {*settings.fixed} & {*MATTER}):
            raise InputError(f"{min(fixed)} cannot be `fixed`: the simulations vary it.")

    def _stored_skies(self) -> Skies | None:
        shells, baryons = self._settings.shells, self._settings.baryons
        if isinstance(shells, survey_config.LognormalShells):
            return None
        root = resolve(self._base, shells.folder)
        if isinstance(shells, survey_config.CosmoGridShells):
            return CosmoGridShellSkies(root, baryons, shells.version)
        if isinstance(shells, survey_config.CosmoGridMaps):
            return CosmoGridMapSkies(
                root, root / shells.maps, baryons, (shells.sources, shells.lenses)
            )
        return GowerStreet(root, resolve(self._base, shells.parameters), shells.fiducial)

    def _lognormal_skies(self) -> Skies:
        shells, survey = self._settings.shells, self.survey
        assert isinstance(shells, survey_config.LognormalShells)
        # The shells must resolve the lenses' n(z) even where photo-z errors narrow it.
        narrowed = shifted(survey.lenses.nz, np.zeros(len(survey.lenses)), 0.85)
        w = kernels(Cosmology(STANDARD, "eisenstein_hu"), survey.sources.nz, narrowed)
        grid = self.parameters.design(self._config, shells.n, shells.narrow)
        return LognormalSkies(grid, boundaries(w), shells.spectrum, self._settings.baryons)

    def _check_free(self, changes: Point) -> None:
        self.parameters.check(changes)
        if fixed := changes.keys() & self._skies.fiducial.keys():
            raise InputError(f"{min(fixed)} cannot be set: the fiducial simulations fix it.")

    @property
    def fiducial(self) -> dict[str, float]:
        """The parameters at which mocks are made, by name."""
        return self.parameters.shown(self.parameters.fiducial | dict(self._skies.fiducial))

    @property
    def design(self) -> dict[int, Point]:
        """The training cosmologies by number, each with the parameters that vary between them."""
        return dict(self._skies.grid)

    def _request(self, changes: Point | None, faults: Systematics, skies: int) -> Request:
        self._check_free(changes or {})
        self._skies.fingerprints(None, skies, faults)
        point = {**self.parameters.fiducial, **self._skies.fiducial, **(changes or {})}
        return Request(None, 0, point, faults)

    def _seed(self, seed: int | None) -> int:
        return self.seed if seed is None else seed

    def _project(self, request: Request, seed: int | None) -> Projected:
        rng = stream(self._seed(seed), "mock sky", request.index)
        return self._skies.project(request, self.survey, rng)

    def sky(
        self, index: int = 0, changes: Point | None = None, seed: int | None = None
    ) -> Projected:
        """The noise-free RING maps, each (bins, 12 nside^2), that mocks are cut from.

        Args:
            index: Which realisation of the sky, from 0. The rest are as for `mocks`.
        """
        return self._project(replace(self._request(changes, CLEAN, index + 1), index=index), seed)

    def _noise(self, seed: int | None, sky: int, cutout: int, draw: int) -> np.random.Generator:
        return stream(self._seed(seed), f"mock noise {cutout} {draw}", sky)

    def observe(
        self,
        sky: Projected,
        changes: Point | None = None,
        draws: int = 1,
        seed: int | None = None,
        index: int = 0,
        faults: Systematics = CLEAN,
    ) -> Iterator[Mock]:
        """Turn a full sky into mocks, on every core: `draws` of them for each cut-out.

        Args:
            sky: The output of `self.sky(index, changes, seed)`. The rest are as for `mocks`.
        """
        point = self._request(changes, faults, index + 1).point
        cores = joblib.cpu_count()
        with ThreadPoolExecutor(cores) as pool, threadpool_limits(1):
            signals = cut_out(sky, self.survey, point["sigma_8"], pool.map)
            expect = partial(ExpectedMaps.of, survey=self.survey, point=point, systematics=faults)
            expected = list(pool.map(expect, signals))

            def draw(job: tuple[int, int]) -> Mock:
                maps = expected[job[0]].draw(self._noise(seed, index, *job))
                return Mock(maps, self.parameters.shown(point), (index, job[0]))

            jobs = np.ndindex(len(signals), draws)
            while batch := list(islice(jobs, 4 * cores)):
                yield from pool.map(draw, batch)

    def _skies_for(self, n: int, draws: int = 1) -> int:
        return -(-n // (draws * len(self.survey.footprint.symmetries)))

    def mocks(
        self,
        n: int = 1,
        changes: Point | None = None,
        seed: int | None = None,
        draws: int = 1,
        faults: Systematics = CLEAN,
    ) -> Iterator[Mock]:
        """Mock observations, from skies that no training simulation uses.

        Args:
            n: How many. They run through the draws of noise, then the cut-outs, then the skies.
            changes: Parameters that differ from the fiducial point, such as `{"w": -0.9}`.
            seed: Replaces the configuration's seed.
            draws: The number of noise realisations of each cut-out.
            faults: Systematics to apply. `twins` chooses them by name.
        """
        if not (1 <= n <= MAX_MOCKS and draws >= 1):
            raise InputError(f"Ask for 1 to {MAX_MOCKS} mocks, with 1 or more draws of noise.")
        skies = self._skies_for(n, draws)
        request = self._request(changes, faults, skies)

        def each() -> Iterator[Mock]:
            for i in range(skies):
                sky = self._project(replace(request, index=i), seed)
                yield from self.observe(sky, changes, draws, seed, i, faults)

        return islice(each(), n)

    def twins(
        self,
        contamination: str,
        strength: float | None = None,
        n: int = 1,
        changes: Point | None = None,
        seed: int | None = None,
        draws: int = 1,
    ) -> Iterator[tuple[Mock, Mock]]:
        """Pairs of a contaminated and a clean mock, which share their sky and their noise.

        Args:
            contamination: Its name, such as "no_baryons", "varying_depth" or "additive_shear".
            strength: Replaces the default of a contamination that has one.
            n: The number of pairs. The rest are as for `mocks`.
        """
        pair = systematics.twins(contamination, strength)
        sample = "lenses" if pair[0].quadratic_bias else "sources"
        acts_on_one_sample = pair[0].baryons and not (pair[0].depth or pair[0].benchmark)
        if pair[0] == pair[1] or (acts_on_one_sample and not len(getattr(self.survey, sample))):
            raise InputError(f"{contamination} would change nothing in these mocks.")
        if not pair[0].baryons and BARYONS[0] in self.parameters.hidden:
            raise InputError("These simulations have no baryons to leave out.")
        contaminated, clean = (self.mocks(n, changes, seed, draws, faults) for faults in pair)
        return zip(contaminated, clean, strict=True)

    def galaxies(
        self, changes: Point | None = None, seed: int | None = None
    ) -> Iterator[GalaxyChunk]:
        """The first mock as a catalogue, in chunks: its counts and shear, with new shape noise."""
        request = self._request(changes, CLEAN, 1)
        signal = cut_out(self._project(request, seed), self.survey, request.point["sigma_8"])[0]
        expected = ExpectedMaps.of(signal, self.survey, request.point)
        return draw_galaxies(expected, self._noise(seed, 0, 0, 0), self._mask)

    def catalogue_maps(self) -> CatalogueMaps:
        """Map the galaxies of `[catalogue]`, with the same mask and mass mapping as mocks."""
        if self._config.catalogue is None:
            raise InputError("The configuration has no [catalogue].")
        rng = stream(self._config.seed, "catalogue")
        return catalogue_maps(self._config.catalogue, self.survey, self._mask, self._base, rng)

    def _provenance(self, number: int, sky: int) -> Provenance:
        """What the settings put in a shard, apart from the survey and the shells' files."""
        parameters, settings = self.parameters, self._settings
        photo_z = parameters.draw(PHOTO_Z, stream(self.seed, f"photo-z {sky}", number))
        point = {**parameters.fiducial, **self._skies.grid[number], **photo_z}
        kinds = {"kind", "spectrum", "maps", "sources", "lenses"}
        return {
            "seed": self.seed,
            "number": number,
            "sky": sky,
            "shells": settings.shells.model_dump(include=kinds) | {"baryons": settings.baryons},
            "point": {n: x for n, x in point.items() if n.startswith(MATTER + PHOTO_Z)},
        }

    def points(self) -> list[dict[str, float]]:
        """The parameters that each shard has built in, by cosmology and then by sky."""
        skies = range(self._settings.skies)
        return [self._provenance(number, i)["point"] for number in self._skies.grid for i in skies]

    def signature(self, n_mocks: int = 0, *faults: Systematics) -> Signature:
        """The signature of the training simulations, or of `n_mocks` with each of `faults`."""
        settings, skies = self._settings, self._skies
        if n_mocks:
            shells = settings.shells.model_dump(exclude={"n", "narrow", "folder", "parameters"})
            signal = [self.fiducial, shells, settings.baryons, [*map(repr, faults)]]
            files = [skies.fingerprints(None, self._skies_for(n_mocks), one) for one in faults]
        else:
            # Without `n`, so that a larger design keeps its shards. `files` covers `version`.
            shells = settings.shells.model_dump(exclude={"n", "folder", "parameters", "version"})
            first = [self._provenance(number, 0) for number in list(skies.grid)[:2]]
            signal = hashable([signal_inputs(self.survey), first, shells, self._config.constraints])
            files = [skies.fingerprints(number, settings.skies, CLEAN) for number in skies.grid]
        return Signature(
            signal, hashable([self.survey, self.parameters.fiducial]), [*chain(*files)]
        )

    def _maker(self, out: str | Path) -> ShardMaker:
        folder = ShardFolder(Path(out))
        return ShardMaker(folder, self._skies, self.survey, self._settings.skies, self._provenance)

    def plan(self, out: str | Path) -> int:
        """Print and return the bytes that `simulate` would add to `out`, without writing any."""
        return self._maker(out).plan()

    def simulate(self, out: str | Path, workers: int | None = None) -> Shards:
        """Simulate the design, and store its noise-free cut-outs. An interrupted call resumes.

        Args:
            out: A new folder, or one made with the same settings, whose shards are kept.
            workers: The number of processes on this machine. By default `[cluster]` decides.
        """
        if workers is not None and not 1 <= workers <= MAX_WORKERS:
            raise InputError(f"Ask for 1 to {MAX_WORKERS} workers, not {workers}.")
        maker, parameters = self._maker(out), self.parameters
        with maker.folder.locked() as folder:
            maker.make(Cluster(workers=int(workers)) if workers else self._config.cluster)
            folder.save(
                finished=True,
                seed=self._config.seed,
                numbers=list(self._skies.grid),
                skies=self._settings.skies,
                fiducial=parameters.fiducial,
                marginals={name: astuple(m) for name, m in parameters.marginals.items()},
                hidden=parameters.hidden,
            )
            return Shards(out)

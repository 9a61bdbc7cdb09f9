"""A survey's forward model: mocks, stored simulations, and the maps of a catalogue."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from skysieve.config import survey as survey_config
from skysieve.config.analysis import Config, read_config
from skysieve.config.cluster import MAX_WORKERS, Cluster
from skysieve.errors import InputError
from skysieve.simulations.sources import resolve
from skysieve.store.files import check_disk as check_disk
from skysieve.streams import stream
from skysieve.survey import systematics
from skysieve.survey.catalogues import CatalogueMaps, Galaxies, draw_galaxies
from skysieve.survey.cosmogrid import CosmoGridMaps, CosmoGridShells
from skysieve.survey.cosmology import BARYONS, COSMOLOGY, MATTER, Cosmology, Point
from skysieve.survey.gower_street import GowerStreet
from skysieve.survey.inputs import catalogue_maps, open_survey, read_mask
from skysieve.survey.mocks import Expectation
from skysieve.survey.priors import PHOTO_Z, TABLE_1, Parameters
from skysieve.survey.redshifts import shifted
from skysieve.survey.shard_making import ShardMaker, flattened, in_signal, signals_of
from skysieve.survey.shards import Mock, ShardFolder, Shards
from skysieve.survey.shells import Projected, boundaries, kernels
from skysieve.survey.skies import LognormalSkies, Request, Skies
from skysieve.survey.systematics import CLEAN, Systematics

MAX_MOCKS, MAX_SKIES = 10**5, 10**6
STANDARD = {name: TABLE_1[name][0] for name in COSMOLOGY}


class ForwardModel:
    """The survey of the TOML file `config`, whose simulations have kind = "survey"."""

    def __init__(self, config: str | Path | Config, base: Path = Path()) -> None:
        if isinstance(config, Config):
            self._config, self._base = config, base
        else:
            self._config, self._base = read_config(Path(config)), Path(config).parent
        settings = self._config.simulations
        if not isinstance(settings, survey_config.SurveySimulations):
            raise InputError(f'This needs simulations of kind = "survey", and {config} has none.')
        self._settings, self._mask = settings, read_mask(settings, self._base)
        self.seed, self.survey = self._config.seed, open_survey(settings, self._mask, self._base)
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
            return CosmoGridShells(root, baryons, shells.version)
        if isinstance(shells, survey_config.CosmoGridMaps):
            return CosmoGridMaps(root, root / shells.maps, baryons, (shells.sources, shells.lenses))
        return GowerStreet(root, resolve(self._base, shells.parameters), shells.fiducial)

    def _lognormal_skies(self) -> Skies:
        shells, survey = self._settings.shells, self.survey
        assert isinstance(shells, survey_config.LognormalShells)
        narrowed = shifted(
            survey.lenses.nz, np.zeros(len(survey.lenses)), 0.85
        )  # by photo-z errors
        w = kernels(Cosmology(STANDARD, "eisenstein_hu"), survey.sources.nz, narrowed)
        grid = self.parameters.design(self._config, shells.n, shells.narrow)
        return LognormalSkies(grid, boundaries(w), shells.spectrum, self._settings.baryons)

    def _check_free(self, changes: Point) -> None:
        self.parameters.check(changes)
        if fixed := changes.keys() & self._skies.fiducial.keys():
            raise InputError(f"{min(fixed)} cannot be set: the fiducial simulations fix it.")

    @property
    def fiducial(self) -> dict[str, float]:
        return self.parameters.shown(self.parameters.fiducial | dict(self._skies.fiducial))

    @property
    def design(self) -> dict[int, Point]:
        """The parameters that vary between the cosmologies, by number."""
        return dict(self._skies.grid)

    def _request(self, changes: Point | None, faults: Systematics, skies: int) -> Request:
        self._check_free(changes or {})
        self._skies.check(None, skies, faults)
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
        """The noise-free maps of the full sky that mocks are cut from."""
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
        """Each cut-out of `sky(index, changes)`, with `draws` of its noise, on every core."""
        point, cores = self._request(changes, faults, index + 1).point, joblib.cpu_count()
        with ThreadPoolExecutor(cores) as pool, threadpool_limits(1):
            signals = signals_of(sky, self.survey, point, pool.map)
            expect = partial(Expectation.of, survey=self.survey, point=point, systematics=faults)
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
        """At the fiducial point with `changes`. No training simulation shares their skies.

        They run through the `draws` of noise, then the cut-outs, and then the skies.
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
        """Contaminated mocks, each with the clean one that shares its random numbers."""
        pair = systematics.twins(contamination, strength)
        sample = "lenses" if pair[0].quadratic_bias else "sources"
        needs = pair[0].baryons and not (pair[0].depth or pair[0].benchmark)
        if pair[0] == pair[1] or (needs and not len(getattr(self.survey, sample))):
            raise InputError(f"{contamination} would change nothing in these mocks.")
        if not pair[0].baryons and BARYONS[0] in self.parameters.hidden:
            raise InputError("These simulations have no baryons to leave out.")
        contaminated, clean = (self.mocks(n, changes, seed, draws, faults) for faults in pair)
        return zip(contaminated, clean, strict=True)

    def galaxies(self, changes: Point | None = None, seed: int | None = None) -> Iterator[Galaxies]:
        """The first mock as a catalogue: the same counts and signal, with new shape noise."""
        request = self._request(changes, CLEAN, 1)
        signal = signals_of(self._project(request, seed), self.survey, request.point)[0]
        expected = Expectation.of(signal, self.survey, request.point)
        return draw_galaxies(expected, self._noise(seed, 0, 0, 0), self._mask)

    def catalogue_maps(self) -> CatalogueMaps:
        """The maps of the configuration's [catalogue]."""
        if self._config.catalogue is None:
            raise InputError("The configuration has no [catalogue].")
        rng = stream(self._config.seed, "catalogue")
        return catalogue_maps(self._config.catalogue, self.survey, self._mask, self._base, rng)

    def _recipe(self, number: int, sky: int) -> dict[str, Any]:
        """All that a shard depends on, but for the survey and the shells' files."""
        parameters, settings, seed = self.parameters, self._settings, self._config.seed
        photo_z = parameters.draw(PHOTO_Z, stream(seed, f"photo-z {sky}", number))
        point = {**parameters.fiducial, **self._skies.grid[number], **photo_z}
        kinds = {"kind", "spectrum", "maps", "sources", "lenses"}
        return {
            "seed": seed,
            "number": number,
            "sky": sky,
            "shells": settings.shells.model_dump(include=kinds) | {"baryons": settings.baryons},
            "point": {n: x for n, x in point.items() if n.startswith(MATTER + PHOTO_Z)},
        }

    def points(self) -> list[dict[str, float]]:
        """The parameters that each shard has built in, by cosmology and then by sky."""
        skies = range(self._settings.skies)
        return [self._recipe(number, i)["point"] for number in self._skies.grid for i in skies]

    def signature(self) -> list[Any]:
        """It changes if the shards would, but not if there are only to be more of them."""
        first = [self._recipe(number, 0) for number in list(self._skies.grid)[:2]]
        # A shard notes its files, and is made again if `version` chooses others.
        shells = self._settings.shells.model_dump(exclude={"n", "folder", "parameters", "version"})
        return flattened([in_signal(self.survey), first, shells, self._config.constraints])

    def noise_signature(self) -> list[Any]:
        return flattened([self.survey, self.parameters.fiducial])

    def file_signature(self) -> list[str]:
        """It changes with the files that the shards are made from. Empty if there are none."""
        skies = self._skies
        return [mark for n in skies.grid for mark in skies.marks(n, self._settings.skies, CLEAN)]

    def mock_signature(self, n: int, *faults: Systematics) -> list[Any]:
        """All that `n` mocks with each of `faults` depend on, but for their changes and seed."""
        shells = self._settings.shells.model_dump(exclude={"n", "narrow", "folder", "parameters"})
        files = [self._skies.marks(None, self._skies_for(n), one) for one in faults]
        model = [self.fiducial, shells, self._settings.baryons, [*map(repr, faults)], files]
        return [self.noise_signature(), model]

    def _maker(self, out: str | Path) -> ShardMaker:
        folder = ShardFolder(Path(out))
        return ShardMaker(folder, self._skies, self.survey, self._settings.skies, self._recipe)

    def plan(self, out: str | Path) -> int:
        """The bytes that `simulate` would add to `out`. It says so too, and writes nothing."""
        return self._maker(out).plan()

    def simulate(self, out: str | Path, workers: int | None = None) -> Shards:
        """Make the shards that `out` lacks: as [cluster] says, or on `workers` of this machine."""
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

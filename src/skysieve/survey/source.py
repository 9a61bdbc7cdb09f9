"""A survey's mocks as a run's simulations, observations and contaminations."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from skysieve.config.analysis import Config, Observation
from skysieve.config.survey import LognormalShells, SurveySimulations
from skysieve.errors import InputError
from skysieve.geometry.harmonics import Rings, spectra
from skysieve.geometry.pixels import Pixels
from skysieve.io.arrays import open_array
from skysieve.io.fields import MAX_FIELDS, Fields
from skysieve.io.skies import Layout
from skysieve.io.views import View
from skysieve.parallel.tasks import Pass
from skysieve.parameters.priors import Marginal
from skysieve.parameters.weights import own_marginal
from skysieve.simulations.sources import Source, resolve
from skysieve.simulations.spheres import describe_sphere
from skysieve.store.files import RowWriter
from skysieve.store.run_folder import RunFolder
from skysieve.streams import stream
from skysieve.survey import des_y3, systematics
from skysieve.survey.cosmology import MATTER, Cosmology, per_bin
from skysieve.survey.forward_model import STANDARD, ForwardModel
from skysieve.survey.kept_mocks import Draw, KeptMocks, keep_all
from skysieve.survey.mass_mapping import L_MIN
from skysieve.survey.priors import ASTROPHYSICS, CONSTRAINTS, SHEAR_BIAS, SWITCHES, latin_levels
from skysieve.survey.redshifts import mean_redshift
from skysieve.survey.shards import Mock, Shards
from skysieve.survey.systematics import CLEAN, parse_contamination

INFERRED = ("Omega_m", "sigma_8", "w", *ASTROPHYSICS)
"""The DES paper's ten, where there are four lens bins."""

S_8 = "sigma_8 * sqrt(Omega_m / 0.3)"
MAX_KEPT = 2**35
"""Mocks that take more bytes than this are drawn again whenever they are read."""


@dataclass(frozen=True)
class _Drawn:
    """The training mocks, by row. `values` are the parameters that the shards leave free."""

    shards: Shards
    seed: int
    draws: int
    values: dict[str, np.ndarray]

    def _one(self, row: int) -> np.ndarray:
        rng = stream(self.seed, "survey's noise", row)
        point = {name: x[row] for name, x in self.values.items()}
        return self.shards.draw(row // self.draws, rng, changes=point).maps

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return np.array(list(pool.map(self._one, rows.tolist())))


class SurveySource(Source):
    """A simulation is a cosmology. Each of its mocks has its own alignment, bias and noise."""

    kind = "sphere"
    redrawn_from_prior = True

    def __init__(self, config: Config, settings: SurveySimulations, base: Path) -> None:
        self.config, self.settings, self.base = config, settings, base
        self.model = ForwardModel(config, base)
        self.survey, footprint = self.model.survey, self.model.survey.footprint
        self.pixels, columns = Pixels(footprint.nside, footprint.pixels), self.survey.columns
        self.channels, sources = len(columns), len(self.survey.sources)
        groups = {"lensing": range(sources), "clustering": range(sources, self.channels)}
        self.probes = config.probes or {name: list(g) for name, g in groups.items() if g}
        layout = Layout(self.channels, "ring", "nested", columns, "C", footprint.angles.tolist())
        self.distances = self._distances()
        lmin = L_MIN * (footprint.nside >= 32)
        self.geometry = describe_sphere(config, self.pixels, layout, lmin, self.distances)
        self._listed: list[KeptMocks] = []
        self._choose_parameters()
        self._draw_parameters()

    def _distances(self) -> list[float]:
        """To each bin's mean redshift, in the paper's fiducial cosmology."""
        if self.settings.survey:
            return [round(R / np.radians(x / 60), 1) for R, row in des_y3.FWHM.items() for x in row]
        z = mean_redshift(np.vstack([self.survey.sources.nz, self.survey.lenses.nz]))
        return list(Cosmology(STANDARD, "eisenstein_hu").distance(z).round(1).tolist())

    def smooth(self, beams: list[float], noise: list[float]) -> None:
        """A probe that is off leaves its own parameters out."""
        super().smooth(beams, noise)
        self._choose_parameters()
        self._draw_parameters()

    def signal_spectra(self) -> np.ndarray:
        """The noise-free spectra of the fiducial sky, in the mocks' units."""
        sky, point, survey = self.model.sky(), self.model.fiducial, self.survey
        bias = per_bin(point, "b_g", len(survey.lenses))
        counts = survey.lenses.per_arcmin2 * survey.footprint.arcmin2.mean() * bias
        kappa = sky.lensing + point.get("A_IA", 0.0) * sky.alignment
        rings = Rings(survey.footprint.nside)
        return spectra(rings.analyse_each(np.vstack([kappa, counts[:, None] * sky.lens_delta])))

    def _choose_parameters(self) -> None:
        """What a constraint names is inferred too: it could not be marginalised by itself."""
        config, marginals = self.config, self.model.parameters.marginals
        on = np.array(self.geometry.get("beams") or np.ones(self.channels)) > 0
        lensing, lenses = np.split(np.arange(self.channels), [len(self.survey.sources)])
        biases = {f"b_g{i + 1}": [c] for i, c in enumerate(lenses.tolist())}
        self.confined = dict.fromkeys(ASTROPHYSICS[:3], lensing.tolist()) | biases
        self.confined |= {"b_2": lenses.tolist(), "additive_shear": lensing.tolist()}
        unseen = [name for name, channels in self.confined.items() if not on[channels].any()]
        usual = [n for n in marginals if n.startswith(INFERRED) and n not in unseen]
        if unvaried := config.fixed.keys() - marginals.keys():
            raise InputError(
                f"The mocks do not vary {min(unvaried)!r}. To simulate it at one value, use "
                "`fixed` under [simulations]."
            )
        names = list(config.marginals) or [n for n in usual if n not in config.marginalised]
        names += [name for name in config.fixed if name not in names]
        self.constraints = self.model.parameters.prior(config).constraints
        for name in (
            n
            for key in self.constraints
            if key not in config.constraints
            for n in CONSTRAINTS[key][0]
        ):
            names += [name] * (name not in names)
        if not names:
            raise InputError("Every parameter is fixed or marginalised. List one under [priors].")
        self.inferred = {name: marginals[name] for name in names}
        rest = [name for name in marginals if name not in names]
        self.marginalised = {n: marginals[n] for n in rest if n in MATTER}
        self._nuisances = [name for name in rest if name not in self.marginalised]
        self.redrawn = [name for name in names if name not in MATTER]
        self.derived = dict(config.derived)
        if {"Omega_m", "sigma_8"} <= self.inferred.keys():
            self.derived, self.plane = {"S_8": S_8} | self.derived, ["Omega_m", "S_8"]

    def _draw_parameters(self) -> None:
        """Those that a shard leaves free follow a Latin hypercube over each cosmology's mocks."""
        settings, marginals = self.settings, self.model.parameters.marginals
        each = len(self.survey.footprint.symmetries) * settings.draws
        if (total := len(self.model.design) * settings.skies * each) > MAX_FIELDS:
            raise InputError(
                f"These settings give {total:,} mocks; the limit is {MAX_FIELDS:,}. Lower `skies` "
                "or `draws`."
            )
        points, count = self.model.points(), settings.skies * each
        self.ids = np.arange(len(points) // settings.skies).repeat(count)
        self._free = [
            name for name in marginals if name.startswith(ASTROPHYSICS + SHEAR_BIAS + SWITCHES)
        ]
        stored = (name for name in marginals if name not in self._free)
        self._values = {name: np.repeat([p[name] for p in points], each) for name in stored}
        for name in self._free:
            rng = stream(self.config.seed, f"draw {name}")
            levels = latin_levels((self.ids[-1] + 1, count), 1, rng).ravel()
            self._values[name] = marginals[name].quantile(levels.clip(1e-12, 1 - 1e-12))
        self.theta = self.parameters[::count]
        self.others = np.reshape([self._values[n] for n in self._nuisances], (-1, len(self.ids))).T
        self.other_names = self._nuisances

    @property
    def box_size(self) -> int:
        return 1

    @property
    def parameters(self) -> np.ndarray:
        return np.column_stack([self._values[name] for name in self.inferred | self.marginalised])

    def frame(self) -> dict[str, Marginal]:
        if isinstance(self.settings.shells, LognormalShells):
            return self.inferred
        stored = (name for name in self.inferred if name not in self.redrawn)
        return self.inferred | {name: own_marginal(self._values[name]) for name in stored}

    def verify(self) -> Any:
        values = [self._values[name] for name in sorted(self._values)]
        signal, noise, files = self.model.signature()
        return [signal, noise, self.settings.draws, values, *files]

    def field(self, row: int) -> np.ndarray:
        """Of the fiducial mocks, which need no stored simulation."""
        return np.asarray(list(self.model.mocks(row + 1))[-1].maps, float)

    def keep_mocks(self, folder: RunFolder) -> None:
        keep_all(self._listed, folder)

    def fields(self, folder: RunFolder) -> Fields:
        self.keep_mocks(folder)
        if self.settings.folder:
            shards = resolve(self.base, self.settings.folder)
        else:
            shards = folder.kept("shards", self.model.signature().signal)
        values = {name: self._values[name] for name in self._free}
        drawn = _Drawn(self.model.simulate(shards), self.config.seed, self.settings.draws, values)
        shape, size = (self.channels, len(self.pixels)), self.channels * len(self.pixels)
        view = View((len(self.ids), *shape), np.dtype("<f4"), drawn)
        if 4 * size * len(self.ids) <= MAX_KEPT:
            with folder.simulations(self.verify()) as path:
                each = Pass("drawing mocks", drawn, self.config.cluster, path.parent)
                each.fill(RowWriter(path, view.shape, "<f4", 1), int(np.clip(2**20 // size, 1, 16)))
            view = open_array(path)
        return Fields(view, len(self.ids), shape, "the survey's mocks")

    def _list(self, name: str, n: int, sets: int, draw: Draw, key: Any) -> list[Fields]:
        kept = KeptMocks(name, (n, sets, self.channels, len(self.pixels)), draw, key)
        self._listed.append(kept)
        return [kept.fields(i) for i in range(sets)]

    def _seed(self, purpose: str) -> int:
        return int(stream(self.config.seed, purpose).integers(2**32))

    def twins(self, contamination: str, n: int) -> list[Fields]:
        """Contaminated and clean mocks at the fiducial point. No observation shares their skies."""
        fault, seed = parse_contamination(contamination), self._seed("twins")
        draw = partial(self.model.twins, *fault, n, seed=seed)
        draw()  # it checks the request, and draws nothing until it is iterated
        key = [self.model.signature(n, *systematics.twins(*fault)), seed]
        return self._list(contamination, n, 2, draw, key)

    def observation(self, entry: Observation) -> tuple[Fields, np.ndarray, None]:
        return *self.mocks(str(entry.mock), entry.n or 1, entry.at), None

    def mocks(self, kind: str, n: int, changes: Mapping[str, float]) -> tuple[Fields, np.ndarray]:
        """Mock observations, "clean" or with a contamination, and their inferred parameters."""
        seed, point = self._seed("observations"), self.model.fiducial | dict(changes)
        fault = None if kind == "clean" else parse_contamination(kind)

        def draw() -> Iterable[Sequence[Mock]]:
            if fault is None:
                return zip(self.model.mocks(n, changes, seed))
            return (pair[:1] for pair in self.model.twins(*fault, n, changes, seed))

        draw()
        faults = systematics.twins(*fault)[0] if fault else CLEAN
        key = [self.model.signature(n, faults), seed, sorted(changes.items())]
        return self._list(kind, n, 1, draw, key)[0], np.array([point[n] for n in self.inferred])

"""Each kind of simulations, as the pipeline sees it: a geometry, priors, and then the fields."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.data import lognormal
from skysieve.data.fields import Fields, open_array
from skysieve.data.simulations import identify_simulations
from skysieve.data.tables import read_numbers
from skysieve.errors import InputError, suggest
from skysieve.geometry import Box
from skysieve.inference.priors import Marginal, Prior
from skysieve.pipeline.config import Arrays, BoxGeometry, Config, LognormalBoxes
from skysieve.pipeline.folder import RunFolder
from skysieve.progress import track
from skysieve.storage import RowWriter
from skysieve.streams import stream


class Source(ABC):
    """Building one is quick, and checks all that it can. Fields are made or read later."""

    kind: str
    geometry: dict[str, Any]
    channels: int
    inferred: dict[str, Marginal]
    marginalised: dict[str, Marginal]
    theta: np.ndarray
    """(n_simulations, n_inferred + n_marginalised)."""
    ids: np.ndarray
    """(n_fields,) each field's row in `theta`."""

    @abstractmethod
    def verify(self) -> Any:
        """Check the fields' values, and return something that changes whenever they do."""

    @abstractmethod
    def fields(self, folder: RunFolder) -> Fields: ...


def resolve(base: Path, location: str) -> Path:
    return base / Path(location).expanduser()


class ArraySource(Source):
    def __init__(self, config: Config, arrays: Arrays, base: Path) -> None:
        path, geometry = resolve(base, arrays.fields), config.geometry
        assert geometry is not None
        self.kind = geometry.kind
        axes = ("pixels", "pixels") if isinstance(geometry, BoxGeometry) else ("entries",)
        self._fields = Fields.simulated(open_array(path), axes, str(path))
        self.channels, *shape = self._fields.shape
        if isinstance(geometry, BoxGeometry):
            if len(set(shape)) > 1:
                raise InputError(
                    f"A box is square, but {path} has shape {self._fields.array.shape}. "
                    "Channels, if any, come before the pixels."
                )
            self.geometry = {"pixels": shape[0], "side": geometry.side_mpc_h}
        else:
            listed = geometry.entry_scales
            scales = read_numbers(resolve(base, listed)).tolist() if listed else None
            self.geometry = {"entries": shape[0], "entry_scales": scales}
        self.inferred = {name: entry.marginal() for name, entry in config.priors.items()}
        self.marginalised = {name: entry.marginal() for name, entry in config.marginalised.items()}
        self.theta, self.ids = identify_simulations(
            self._fields, resolve(base, arrays.parameters), [*self.inferred, *self.marginalised]
        )

    def verify(self) -> str:
        return self._fields.verify()

    def fields(self, folder: RunFolder) -> Fields:
        return self._fields


class LognormalSource(Source):
    """Draws from the stated priors. Omega_m and sigma_8 vary even when they are not inferred."""

    def __init__(self, config: Config, settings: LognormalBoxes) -> None:
        self.seed, self.settings = config.seed, settings
        self.kind, self.channels = "box", 1
        self.geometry = {"pixels": settings.pixels, "side": settings.side_mpc_h}
        self.simulator = lognormal.Lognormal(Box(**self.geometry), settings.depth_mpc_h)
        self.fiducial = {**lognormal.FIDUCIAL, "baryons": settings.baryons}
        self._check_point(self.fiducial)
        stated = {n: e.marginal() for n, e in (config.priors | config.marginalised).items()}
        for name, marginal in stated.items():
            self._check_point({name: self.fiducial.get(name, 0.0)})
            lognormal.check_limits(name, *marginal.quantile(np.array([1e-9, 1 - 1e-9])))
        varied = {
            "Omega_m": Marginal("uniform", 0.1, 0.5),
            "sigma_8": Marginal("uniform", 0.6, 1.0),
        } | stated
        names = list(config.priors) or [name for name in varied if name not in stated]
        if not names:
            raise InputError("Every parameter is marginalised. List one under [priors].")
        self.inferred = {name: varied[name] for name in names}
        self.marginalised = {name: m for name, m in varied.items() if name not in names}
        self.prior = Prior(self.inferred | self.marginalised)
        # A stream for each name, so that the order of the priors does not change the maps.
        draws = [stream(self.seed, f"draw {name}").random(settings.n) for name in self.prior.names]
        self.theta, self.ids = self.prior.quantile(np.stack(draws, 1)), np.arange(settings.n)

    def _check_point(self, point: Mapping[str, float]) -> None:
        for name, value in point.items():
            if name not in lognormal.LIMITS:
                known = suggest(name, lognormal.LIMITS)
                raise InputError(f"The lognormal simulator has no parameter {name!r}. {known}")
            lognormal.check_limits(name, value, value)

    def verify(self) -> Any:
        return [self.seed, self.settings.model_dump(), self.prior.names, self.theta]

    def fields(self, folder: RunFolder) -> Fields:
        path = folder.stage("simulations", self.verify()) / "fields.npy"
        if not path.exists():
            shape = (len(self.theta), *self.simulator.box.shape)
            with RowWriter(path, shape, "<f4") as writer:
                for i in track(range(writer.done, shape[0]), "simulating"):
                    point = self.fiducial | dict(zip(self.prior.names, self.theta[i], strict=True))
                    writer.append(self.simulator(point, stream(self.seed, "simulation", i))[None])
        return Fields.simulated(open_array(path), ("pixels", "pixels"), str(path))

    def mock(self, changes: Mapping[str, float], seed: int, n: int = 1) -> np.ndarray:
        """Maps (n, pixels, pixels) at the fiducial point with `changes`, none used in training."""
        self._check_point(changes)
        point = {**self.fiducial, **changes}
        return np.stack([self.simulator(point, stream(seed, "mock", i)) for i in range(n)])


def open_source(config: Config, base: Path) -> Source:
    if isinstance(config.simulations, Arrays):
        return ArraySource(config, config.simulations, base)
    return LognormalSource(config, config.simulations)

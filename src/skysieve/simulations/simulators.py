"""Simulations that the run makes itself: by the built-in simulator, or by the user's."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.config.analysis import BoxGeometry, Config, Function, LognormalBoxes, SphereGeometry
from skysieve.errors import InputError, suggest
from skysieve.geometry import Box
from skysieve.io.arrays import open_array
from skysieve.io.fields import Fields
from skysieve.io.memory import in_memory
from skysieve.parallel.tasks import Pass
from skysieve.parameters.priors import Marginal, Prior
from skysieve.simulations import lognormal
from skysieve.simulations.copies import refuse_copies
from skysieve.simulations.design import Simulator
from skysieve.simulations.independence import OVERRIDE, refuse_shared_phases
from skysieve.simulations.sources import Source
from skysieve.store.files import RowWriter
from skysieve.store.run_folder import RunFolder
from skysieve.streams import stream


class SimulatedSource(Source):
    """Draws from the priors, and keeps the fields in the run's folder."""

    simulator: Simulator
    first: Fields

    def draw(self, n: int, config: Config) -> None:
        inferred = Prior(self.inferred, config.constraints, config.derived, fixed=self.constants)
        self.seed = config.seed
        inferred.check()
        self.cluster = config.cluster
        self.prior, self.ids = inferred.joined(self.marginalised), np.arange(n)
        # A stream for each name, so that neither their order nor a larger n changes a field.
        streams = [stream(self.seed, f"draw {name}") for name in self.prior.names]
        theta = np.empty((0, len(streams)))
        while len(theta) < n:
            more = self.prior.quantile(np.stack([rng.random(n) for rng in streams], 1))
            theta = np.vstack([theta, more[self.prior.allows(more)]])
        self.theta, self.others = theta[:n], np.empty((n, 0))

    @abstractmethod
    def key(self, n: int) -> Any:
        """It changes whenever the first n simulations do."""

    def verify(self) -> Any:
        return self.key(len(self.theta))

    def frame(self) -> dict[str, Marginal]:
        return self.inferred

    def point(self, i: int) -> dict[str, float]:
        return dict(zip(self.prior.names, self.theta[i].tolist(), strict=True), **self.constants)

    def simulate(self, i: int, purpose: str = "simulation") -> Any:
        """Simulation i, as an array of one field."""
        field = self.simulator(self.point(i), stream(self.seed, purpose, i))
        if field is None or isinstance(field, Mapping):
            raise InputError(f"`simulator` must return an array, not {type(field).__name__}.")
        return in_memory([field])

    def field(self, row: int) -> np.ndarray:
        """A simulation that fails is an error: dropping it would bias the posterior."""
        try:
            x, first = self.simulate(row), self.first
            if self.kind == "sphere":
                fields = self.layout.fields(x, "The field", self.pixels)
            else:
                fields = Fields.observed(x, first.shape, first.mask, first.header)
            fields.verify()
        except InputError as error:
            raise InputError(f"Simulation {row}, at {self.point(row)}: {error}") from error
        field: np.ndarray = fields.read(np.array([0]))[0]
        return field

    @property
    def _dtype(self) -> str:
        return self.first.dtype.str if self.first.dtype.kind == "f" else "<f8"

    def _rows(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.field(i) for i in rows.tolist()], self._dtype)

    def fields(self, folder: RunFolder) -> Fields:
        n = len(self.theta)
        proof = partial(self.field, 0) if isinstance(self, FunctionSource) else None
        step = int(np.clip(n // 1024, 1, self.first.batch_size))
        with folder.simulations(self.verify()) as path:
            if (
                not path.exists()
                and (earlier := folder.earlier_simulations(n, self.key)) is not None
            ):
                with RowWriter(path, (n, *self.first.shape), self._dtype, 1) as writer:
                    for start in range(writer.done, len(earlier), self.first.batch_size):
                        writer.append(earlier[start : start + self.first.batch_size])
            each = Pass("simulating", self._rows, self.cluster, path.parent, proof)
            each.fill(RowWriter(path, (n, *self.first.shape), self._dtype, 1), step)
        fields = Fields.observed(open_array(path), self.first.shape, self.first.mask)
        refuse_copies(fields, self.ids)
        return fields


class FunctionSource(SimulatedSource):
    def __init__(
        self, config: Config, settings: Function, base: Path, simulator: Simulator
    ) -> None:
        assert config.geometry is not None
        self.simulator, self.check_independence = simulator, settings.check_independence
        n = settings.n
        self.state_priors(config)
        self.draw(n, config)
        first = self.simulate(0)
        if isinstance(config.geometry, SphereGeometry):
            self.first = self.lay_out_sphere(config, base, first, "[simulator's field]")
        else:
            self.first = self.lay_out(config.geometry, base, first, "[simulator's field]")
        if not np.array_equal(first, self.simulate(0), equal_nan=True):
            raise InputError(
                "`simulator` gave two different fields for the same arguments. It must draw its "
                "random numbers from the generator that it is given."
            )
        if self.check_independence and not any(map(self._is_random, range(min(n, 30)))):
            raise InputError(
                "`simulator` gives the same field whatever generator it is given, so all the "
                "simulations would share one seed, and show no cosmic variance or noise. Draw the "
                f"initial conditions (phases) and the noise from its `rng` argument. {OVERRIDE}"
            )
        self._digests: dict[int, str] = {}
        self.verify()

    def _is_random(self, i: int) -> bool:
        """Whether another generator changes simulation i. A few counts may be equal by chance."""
        other = self.simulate(i, "another generator")
        return not np.array_equal(self.simulate(i), other, equal_nan=True)

    def fields(self, folder: RunFolder) -> Fields:
        fields = super().fields(folder)
        if self.check_independence:
            remedy = "`simulator` must draw new initial conditions from its `rng` at every call."
            refuse_shared_phases(fields, self.ids, self.theta, self.kind, remedy)
        return fields

    def key(self, n: int) -> Any:
        """The simulator counts as changed if its first fields do, or those at the prior's ends."""
        theta = self.theta[:n]
        rows = sorted({*range(min(n, 4)), *theta.argmin(0).tolist(), *theta.argmax(0).tolist()})
        for i in (i for i in rows if i not in self._digests):
            self._digests[i] = hashlib.sha256(self.field(i).data).hexdigest()
        return [self.seed, [self._digests[i] for i in rows], self.prior.names, theta]


class LognormalSource(SimulatedSource):
    """Omega_m and sigma_8 vary even when they are not inferred."""

    def __init__(self, config: Config, settings: LognormalBoxes) -> None:
        self.settings = settings
        box = Box(settings.pixels, settings.side_mpc_h)
        geometry = BoxGeometry(kind="box", side_mpc_h=box.side)
        self.first = self.lay_out(geometry, Path(), np.zeros((1, *box.shape), "<f4"), "lognormal")
        self.simulator = lognormal.Lognormal(box, settings.depth_mpc_h)
        self.state_priors(config)
        self.fiducial = {**lognormal.FIDUCIAL, "baryons": settings.baryons, **self.constants}
        self._check_point(self.fiducial)
        stated = self.inferred | self.marginalised
        for name, marginal in stated.items():
            self._check_point({name: self.fiducial.get(name, 0.0)})
            lognormal.check_limits(name, *marginal.quantile(np.array([1e-9, 1 - 1e-9])))
        varied = {
            "Omega_m": Marginal("uniform", 0.1, 0.5),
            "sigma_8": Marginal("uniform", 0.6, 1.0),
        } | stated
        varied = {name: m for name, m in varied.items() if name not in self.constants}
        names = list(self.inferred) or [name for name in varied if name not in stated]
        if not names:
            raise InputError("Every parameter is marginalised. List one under [priors].")
        self.inferred = {name: varied[name] for name in names}
        self.marginalised = {name: m for name, m in varied.items() if name not in names}
        self.draw(settings.n, config)

    def _check_point(self, point: Mapping[str, float]) -> None:
        for name, value in point.items():
            if name not in lognormal.LIMITS:
                known = suggest(name, lognormal.LIMITS)
                raise InputError(f"The lognormal simulator has no parameter {name!r}. {known}")
            lognormal.check_limits(name, value, value)

    def point(self, i: int) -> dict[str, float]:
        return self.fiducial | super().point(i)

    def key(self, n: int) -> Any:
        settings = self.settings.model_dump() | {"n": n, **self.constants}
        return [self.seed, settings, self.prior.names, self.theta[:n]]

    def mock(self, changes: Mapping[str, float], seed: int, n: int = 1) -> Iterator[np.ndarray]:
        """n maps (pixels, pixels) at the fiducial point with `changes`, none used in training."""
        self._check_point(changes)
        point = {**self.fiducial, **changes}
        return (self.simulator(point, stream(seed, "mock", i)) for i in range(n))

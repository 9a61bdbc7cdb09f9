"""A source of simulations: it gives a geometry, priors and parameters, and later the fields."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from skysieve.config.analysis import (
    AnyGeometry,
    BoxGeometry,
    Config,
    Observation,
    PatchGeometry,
    SphereGeometry,
    VectorGeometry,
)
from skysieve.errors import InputError, suggest
from skysieve.io.fields import Fields, is_packed, read_mask
from skysieve.io.memory import InMemory
from skysieve.io.sizes import check_box_side, check_pixel_size
from skysieve.io.tables import Table, from_columns, read_labels, read_numbers, read_table
from skysieve.io.views import unpacked
from skysieve.parameters.priors import Marginal
from skysieve.parameters.weights import in_thin_tail, own_marginal
from skysieve.simulations.design import pack_mask
from skysieve.simulations.spheres import describe_sphere, lay_out_skies, mean_spectra
from skysieve.simulations.split import MIN_SIMULATIONS, fields_each
from skysieve.store.run_folder import RunFolder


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
    others: np.ndarray
    """(n_fields, n_others) parameters that are known, but have no stated prior."""

    other_names: Sequence[str] = ()
    """Of `others`. One that is empty or missing has no name."""
    constants: Mapping[str, float] = {}
    """Fixed parameters that the simulations do not vary. Those that they vary are `inferred`."""
    redrawn: Sequence[str] = ()
    """Parameters that differ between a simulation's fields. `theta` has the first field's."""
    redrawn_from_prior = False
    """Whether those are known to follow their stated priors."""
    confined: Mapping[str, list[int]] = {}
    """Parameters that affect only these channels."""
    probes: Mapping[str, list[int]] = {}
    constraints: Mapping[str, str] = {}
    derived: Mapping[str, str] = {}
    plane: Sequence[str] = ()
    """These four are the simulations' own, for where the configuration has none."""

    @property
    def parameters(self) -> np.ndarray:
        """`theta` for each field."""
        return np.asarray(self.theta[self.ids])

    @property
    def box_size(self) -> int:
        """The number of fields that usually share all their parameters."""
        return fields_each(self.ids)

    @abstractmethod
    def verify(self) -> Any:
        """Check the fields' values, and return something that changes whenever they do."""

    @abstractmethod
    def fields(self, folder: RunFolder) -> Fields: ...

    def keep_mocks(self, folder: RunFolder) -> None:  # noqa: B027
        """Have any observations and twins that it draws itself read from the run."""

    @abstractmethod
    def field(self, row: int) -> np.ndarray:
        """One field (channels, ...), without waiting for the rest."""

    def frame(self) -> dict[str, Marginal]:
        """How the inferred parameters were simulated, less any thin tail outside their priors."""
        pairs = zip(self.theta.T, self.inferred.values(), strict=False)
        theta = self.theta[~np.any([in_thin_tail(x, prior) for x, prior in pairs], axis=0)]
        return {name: own_marginal(x) for name, x in zip(self.inferred, theta.T, strict=False)}

    def examples(self) -> np.ndarray:
        """The first few fields, or fewer if they are large."""
        return np.stack([self.field(i) for i in range(np.clip(2**20 // self.field(0).size, 1, 8))])

    def state_priors(self, config: Config, table: Mapping[str, np.ndarray] | None = None) -> None:
        """A fixed parameter that varies in the `table` is inferred, over its simulated range."""
        self.constants, marginals = dict(config.fixed), dict(config.marginals)
        for name, value in config.fixed.items() if table is not None else ():
            assert table is not None
            if name not in table:
                raise InputError(f"There is no parameter {name!r} to fix. {suggest(name, table)}")
            if not np.allclose(table[name], table[name][0], 1e-7, 0):
                marginals[name] = own_marginal(table[name])
                del self.constants[name]
            elif not np.isclose(table[name][0], value, 1e-6, 0):
                raise InputError(
                    f"{name} is fixed at {value:g}, but is {table[name][0]:g} in every simulation."
                )
        self.inferred = {name: marginals[name] for name in config.priors if name in marginals}
        self.marginalised = {name: entry.marginal() for name, entry in config.marginalised.items()}

    def lay_out_sphere(self, config: Config, base: Path, stored: Any, source: str) -> Fields:
        """As `lay_out`, for what `open_skies` gives."""
        geometry = config.geometry
        assert isinstance(geometry, SphereGeometry)
        mask = resolve(base, geometry.mask.file) if geometry.mask else None
        self.pixels, self.layout, fields = lay_out_skies(geometry, mask, stored, source)
        self.kind, self.channels = "sphere", self.layout.channels
        self.distances, self._skies = geometry.distances_mpc_h, fields
        self.geometry = describe_sphere(config, self.pixels, self.layout, 0, self.distances)
        return fields

    def signal_spectra(self) -> np.ndarray:
        """On the sphere, the mean C_l (channels, 3 nside) of a few fields."""
        rows = np.arange(len(self._skies))[:: -(-len(self._skies) // 16)]
        return mean_spectra(self.pixels, self._skies.read(rows))

    def smooth(self, beams: list[float], noise: list[float]) -> None:
        """On the sphere, fix the cut at each channel's beam [radians] and white noise."""
        self.geometry |= {"beams": beams, "noise": noise}

    def refuse_too_few(self) -> None:
        if len(self.theta) < MIN_SIMULATIONS:
            raise InputError(
                f"Too few simulations: {len(self.theta)}, where training and a 5% test need "
                f"{MIN_SIMULATIONS} or more. Fields that share a box or their parameters count "
                "once, unless `groups` under [simulations] says that their boxes differ."
            )

    def observation(self, entry: Observation) -> tuple[Fields, np.ndarray, np.ndarray | None]:
        """The fields, true parameters and boxes of a `mock` or a `suite` that it supplies."""
        raise NotImplementedError

    def twins(self, contamination: str, n: int) -> list[Fields]:
        """Contaminated and clean mocks, if it can draw them."""
        raise NotImplementedError

    def lay_out(self, geometry: AnyGeometry, base: Path, array: Any, source: str) -> Fields:
        """Set the geometry's arguments to suit `array`, and return it as fields."""
        self.kind = geometry.kind
        if isinstance(geometry, BoxGeometry):
            fields = Fields.simulated(array, ["pixels"] * geometry.dimensions, source)
            if len(set(fields.shape[1:])) > 1:
                raise InputError(
                    f"A box has equal sides, but {source} has shape {array.shape}. Channels, if "
                    'any, come before the pixels. For a rectangle of sky, use kind = "patch".'
                )
            side, dimensions = geometry.side_mpc_h, geometry.dimensions
            check_box_side(fields.header.sizes, side, fields.shape[1])
            self.geometry = {"pixels": fields.shape[1], "side": side, "dimensions": dimensions}
        elif isinstance(geometry, PatchGeometry):
            arcmin = geometry.pixel_arcmin
            mask = read_mask(resolve(base, geometry.mask), arcmin) if geometry.mask else None
            if mask is not None and is_packed(array, mask):
                array = unpacked(array, mask)
            elif mask is not None and array.shape[-2:] != mask.shape:
                raise InputError(
                    f"{source} has shape {array.shape}, but the mask has {mask.shape}, with "
                    f"{mask.sum()} observed pixels."
                )
            fields = Fields.simulated(array, ("rows", "columns"), source)
            fields.mask = np.ones(fields.shape[1:], bool) if mask is None else mask
            check_pixel_size(fields.header.sizes, arcmin, fields.shape[1:])
            self.geometry = {"mask": pack_mask(fields.mask), "pixel_arcmin": arcmin}
        else:
            assert isinstance(geometry, VectorGeometry)
            fields, listed = Fields.simulated(array, ["entries"], source), geometry.entry_scales
            scales = read_numbers(resolve(base, listed)).tolist() if listed else None
            self.geometry = {"entries": fields.shape[1], "entry_scales": scales}
        self.geometry |= fields.header.remembered()
        self.channels = fields.shape[0]
        return fields


def resolve(base: Path, location: str) -> Path:
    """An object in memory is passed on. The readers of arrays take it for a file."""
    if isinstance(location, InMemory):
        return cast(Path, location)
    if any(letter < " " for letter in location):  # TOML reads "data\new.npy" with a line break
        raise InputError(f"The path {location!r} has a \\ in double quotes. Write it with /.")
    return base / Path(location).expanduser()


def resolve_files(base: Path, files: str | Sequence[str]) -> Path | list[Path]:
    """One path, or each of a list."""
    return resolve(base, files) if isinstance(files, str) else [resolve(base, f) for f in files]


def open_table(path: Path, names: Sequence[str], columns: Sequence[str] | None) -> Table:
    if columns is not None:
        return read_labels(path, names, columns)
    return from_columns(path, names) if isinstance(path, InMemory) else read_table(path, names)

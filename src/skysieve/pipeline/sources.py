"""Simulations in files, as the pipeline sees them: a geometry, priors, and then the fields."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.data import camels
from skysieve.data.arrays import open_array
from skysieve.data.fields import Fields, is_packed, read_mask
from skysieve.data.simulations import fields_each, identify_simulations, refuse_copies, rows_of
from skysieve.data.skies import open_skies
from skysieve.data.tables import Table, read_labels, read_numbers, read_table
from skysieve.data.views import merged, unpacked
from skysieve.errors import InputError, suggest
from skysieve.inference.priors import Marginal
from skysieve.inference.weights import own_marginal
from skysieve.pipeline.config import (
    AnyGeometry,
    Arrays,
    BoxGeometry,
    Camels,
    Config,
    PatchGeometry,
    SphereGeometry,
    VectorGeometry,
)
from skysieve.pipeline.design import pack_mask
from skysieve.pipeline.folder import RunFolder
from skysieve.pipeline.spheres import describe_sphere, lay_out_skies, mean_spectra, paper_cut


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

    redrawn: Sequence[str] = ()
    """Inferred parameters that each field draws from their priors. `theta` has the first draw."""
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
        """How the inferred parameters were simulated."""
        return {name: own_marginal(x) for name, x in zip(self.inferred, self.theta.T, strict=False)}

    def examples(self) -> np.ndarray:
        """The first few fields, or fewer if they are large."""
        return np.stack([self.field(i) for i in range(np.clip(2**20 // self.field(0).size, 1, 8))])

    def state_priors(self, config: Config) -> None:
        self.inferred = {name: entry.marginal() for name, entry in config.priors.items()}
        self.marginalised = {name: entry.marginal() for name, entry in config.marginalised.items()}

    def lay_out_sphere(self, config: Config, base: Path, stored: Any, source: str) -> Fields:
        """As `lay_out`, for what `open_skies` gives."""
        geometry = config.geometry
        assert isinstance(geometry, SphereGeometry)
        mask = resolve(base, geometry.mask.file) if geometry.mask else None
        self.pixels, self.layout, fields = lay_out_skies(geometry, mask, stored, source)
        self.kind, self.channels, distances = (
            "sphere",
            self.layout.channels,
            geometry.distances_mpc_h,
        )

        def signal() -> np.ndarray:
            return mean_spectra(
                self.pixels, fields.read(np.arange(len(fields))[:: -(-len(fields) // 16)])
            )

        probes = config.probes or {"all": list(range(self.channels))}
        self.geometry = describe_sphere(config, self.pixels, self.layout, 0, distances)
        self.geometry |= paper_cut(config, probes, self.pixels, self.channels, distances, signal)
        return fields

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
            self.geometry = {"pixels": fields.shape[1], "side": side, "dimensions": dimensions}
        elif isinstance(geometry, PatchGeometry):
            mask = read_mask(resolve(base, geometry.mask)) if geometry.mask else None
            if mask is not None and is_packed(array, mask):
                array = unpacked(array, mask)
            elif mask is not None and array.shape[-2:] != mask.shape:
                raise InputError(
                    f"{source} has shape {array.shape}, but the mask has {mask.shape}, with "
                    f"{mask.sum()} observed pixels."
                )
            fields = Fields.simulated(array, ("rows", "columns"), source)
            fields.mask = np.ones(fields.shape[1:], bool) if mask is None else mask
            self.geometry = {"mask": pack_mask(fields.mask), "pixel_arcmin": geometry.pixel_arcmin}
        else:
            assert isinstance(geometry, VectorGeometry)
            fields, listed = Fields.simulated(array, ["entries"], source), geometry.entry_scales
            scales = read_numbers(resolve(base, listed)).tolist() if listed else None
            self.geometry = {"entries": fields.shape[1], "entry_scales": scales}
        self.channels = fields.shape[0]
        return fields


def resolve(base: Path, location: str) -> Path:
    if any(letter < " " for letter in location):  # TOML reads "data\new.npy" with a line break
        raise InputError(f"The path {location!r} has a \\ in double quotes. Write it with /.")
    return base / Path(location).expanduser()


def open_table(path: Path, names: Sequence[str], columns: Sequence[str] | None) -> Table:
    return read_table(path, names) if columns is None else read_labels(path, names, columns)


class StoredSource(Source):
    stored: Fields

    def verify(self) -> str:
        try:
            self.stored.verify()
        except InputError as error:
            raise InputError(
                f"{error} Leave out a failed simulation only if failure is unrelated to the "
                "parameters: otherwise that biases the posterior."
            ) from error
        refuse_copies(self.stored, self.ids)
        return self.stored.verify()

    def fields(self, folder: RunFolder) -> Fields:
        return self.stored

    def field(self, row: int) -> np.ndarray:
        field: np.ndarray = self.stored.read(np.array([row]))[0]
        return field


class ArraySource(StoredSource):
    def __init__(self, config: Config, arrays: Arrays, base: Path) -> None:
        assert config.geometry is not None
        self.state_priors(config)
        path, names = resolve(base, arrays.fields), [*self.inferred, *self.marginalised]
        sphere = isinstance(config.geometry, SphereGeometry)
        array = open_skies(path)[0] if sphere else open_array(path)
        table = open_table(resolve(base, arrays.parameters), names, arrays.columns)
        shape = tuple(getattr(array, "shape", ()) or ())
        if len(shape) > 2 and shape[1] > 1 and len(table.values) == shape[0] * shape[1]:
            array = merged(array)  # (cosmology, realisation, ...), with a row for each pair
        if sphere:
            self.stored = self.lay_out_sphere(config, base, array, str(path))
        else:
            self.stored = self.lay_out(config.geometry, base, array, str(path))
        self.stored.noise, self.stored.seed = arrays.noise or 0.0, config.seed
        firsts, self.ids = identify_simulations(self.stored, table)
        self.theta, self.others = table.values[firsts], table.others[rows_of(self.stored, table)]


class CamelsSource(StoredSource):
    """Without [priors], every parameter whose prior is known is inferred."""

    def __init__(self, config: Config, settings: Camels, base: Path) -> None:
        if len({field.casefold() for field in settings.fields}) < len(settings.fields):
            raise InputError(f"simulations.fields lists a field twice: {settings.fields}.")
        chosen = settings.model_dump(exclude={"kind", "folder"})
        self.selection = camels.Selection(resolve(base, settings.folder), **chosen)
        fields, table, self.ids = self.selection.open()
        box = BoxGeometry(
            kind="box", side_mpc_h=camels.SIDE_MPC_H, dimensions=3 if settings.grid else 2
        )
        self.stored = self.lay_out(box, base, fields.array, fields.source)
        self.state_priors(config)
        if not self.inferred:
            known = camels.priors(settings.suite, [n for n in table if n not in self.marginalised])
            self.inferred = {name: Marginal(*entry) for name, entry in known.items()}
        names = [*self.inferred, *self.marginalised]
        for name in names:
            if name not in table:
                raise InputError(
                    f"{settings.suite} has no parameter {name!r}. {suggest(name, table)}"
                )
        if not self.inferred:
            raise InputError("Every parameter is marginalised. List one under [priors].")
        values = np.column_stack(list(table.values()))
        columns = [list(table).index(name) for name in names]
        self.theta, self.others = values[:, columns], np.delete(values, columns, 1)[self.ids]

    def suite(self, suite: str, which: str) -> tuple[Fields, np.ndarray, np.ndarray]:
        """Another set's fields, their true inferred parameters (n, d), and their boxes (n,).

        Feedback parameters mean other physics in another suite, so their true values are NaN.
        """
        fields, table, ids = replace(self.selection, suite=suite, set=which).open()
        if suite.casefold() != self.selection.suite.casefold():
            table = {name: table[name] for name in camels.COSMOLOGY}
        unknown = np.full(ids[-1] + 1, np.nan)
        truth = np.column_stack([table.get(name, unknown) for name in self.inferred])
        # These sets rerun one seed, so all their maps show one box.
        return fields, truth[ids], ids * (which.upper() not in ("1P", "EX", "BE"))

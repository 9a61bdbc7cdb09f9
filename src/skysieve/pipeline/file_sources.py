"""Simulations in files: the user's own arrays, and CAMELS."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from skysieve.data import camels
from skysieve.data.arrays import open_array
from skysieve.data.fields import Fields
from skysieve.data.simulations import identify_simulations, refuse_copies, rows_of
from skysieve.data.skies import open_skies
from skysieve.data.views import merged
from skysieve.errors import InputError, suggest
from skysieve.inference.priors import Marginal
from skysieve.pipeline.config import (
    Arrays,
    BoxGeometry,
    Camels,
    Config,
    SphereGeometry,
)
from skysieve.pipeline.run_folder import RunFolder
from skysieve.pipeline.sources import Source, open_table, resolve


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

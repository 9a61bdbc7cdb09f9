"""Simulations in files: the user's own arrays, and CAMELS."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from skysieve.config.analysis import Arrays, BoxGeometry, Camels, Config, Observation
from skysieve.errors import InputError, suggest
from skysieve.io import camels
from skysieve.io.fields import Fields
from skysieve.io.headers import header_of
from skysieve.io.memory import name_of, open_fields
from skysieve.io.skies import open_skies
from skysieve.io.views import merged
from skysieve.parameters.priors import Marginal
from skysieve.parameters.weights import in_thin_tail, own_marginal
from skysieve.simulations.copies import refuse_copies
from skysieve.simulations.groups import (
    find_groups,
    first_rows,
    is_label,
    seed_columns,
    stated_groups,
    varies_within,
)
from skysieve.simulations.independence import (
    channels_are_alike,
    refuse_reused_seeds,
    refuse_shared_phases,
)
from skysieve.simulations.sources import Source, open_table, resolve, resolve_files
from skysieve.simulations.split import consecutive_boxes, fields_each, rows_of
from skysieve.store.run_folder import RunFolder


class StoredSource(Source):
    stored: Fields
    check_independence: bool
    remedy: str
    """What to do about fields of different simulations that share a box."""

    def verify(self) -> str:
        try:
            self.stored.verify()
        except InputError as error:
            raise InputError(
                f"{error} Leave out a failed simulation only if failure is unrelated to the "
                "parameters: otherwise that biases the posterior."
            ) from error
        refuse_copies(self.stored, self.ids)
        if self.check_independence:
            refuse_shared_phases(self.stored, self.ids, self.explanatory, self.kind, self.remedy)
        return self.stored.verify()

    @property
    def explanatory(self) -> np.ndarray:
        """The columns (n_fields, m) that may rightly make two simulations alike."""
        return np.hstack([self.parameters, self.others])

    def fields(self, folder: RunFolder) -> Fields:
        return self.stored

    def field(self, row: int) -> np.ndarray:
        field: np.ndarray = self.stored.read(np.array([row]))[0]
        return field


class ArraySource(StoredSource):
    remedy = (
        "Say which fields share a box or a seed with `groups` under [simulations], as a column of "
        "the table or a file. If only a few seeds were used, run simulations with new ones."
    )

    def __init__(self, config: Config, arrays: Arrays, base: Path) -> None:
        path, fixed = resolve(base, arrays.parameters), list(config.fixed)
        columns = list(open_table(path, fixed, arrays.columns).values.T) if fixed else []
        self.state_priors(config, dict(zip(fixed, columns, strict=True)))
        names = [*self.inferred, *self.marginalised]
        self.table = table = open_table(path, names, arrays.columns)
        self.other_names = table.other_names
        self.stored = self._open(config, arrays, base)
        self.stored.noise, self.stored.seed = arrays.noise or 0.0, config.seed
        self.check_independence, self.rows = arrays.check_independence, rows_of(self.stored, table)
        if arrays.groups is None:
            self.ids = find_groups(table)[self.rows]
        else:
            path = resolve(base, arrays.groups)
            self.ids = stated_groups(table, arrays.groups, path, len(self.stored))
        values = self.parameters
        self.theta, self.others = values[first_rows(self.ids)], table.others[self.rows]
        self.redrawn = [
            name
            for name, x in zip(names, values.T, strict=True)
            if varies_within(self.ids, x).any()
        ]

    def _open(self, config: Config, arrays: Arrays, base: Path) -> Fields:
        """The fields, with any axes (cosmology, realisation) merged."""
        assert config.geometry is not None
        files, sphere = resolve_files(base, arrays.fields), config.geometry.kind == "sphere"
        array, path = open_skies(files)[0] if sphere else open_fields(files), name_of(files)
        shape, rows = tuple(getattr(array, "shape", ()) or ()), len(self.table.values)
        pairs = len(shape) > 2 and shape[0] % rows != 0 and shape[0] * shape[1] % rows == 0
        pairs = pairs and (rows == shape[0] * shape[1] or bool(header_of(array).per_file))
        if arrays.realisations and len(shape) < 3:
            raise InputError(
                f"realisations = true, but {path} is not (cosmology, realisation, ...)."
            )
        merge = pairs if arrays.realisations is None else arrays.realisations
        array = merged(array) if merge else array
        advice = (
            "If it is (cosmology, realisation, ...), set realisations = true under [simulations]"
        )
        try:
            if sphere:
                fields = self.lay_out_sphere(config, base, array, path)
            else:
                fields = self.lay_out(config.geometry, base, array, path)
        except InputError as error:
            if merge or len(shape) < 4 or str(shape) not in str(error):
                raise
            raise InputError(f"{error} {advice}, or reshape it to merge those axes.") from None
        # An array's second axis could be either, unless the configuration speaks of channels.
        unsure = arrays.realisations is None and not (merge or config.probes) and len(shape) > 2
        theta = self.table.values[rows_of(fields, self.table)]
        # Two alike are taken for the components of a shear or a polarisation.
        if unsure and fields.shape[0] > 2 and channels_are_alike(fields, theta):
            raise InputError(
                f"{path} has shape {shape}, and its {shape[1]} channels look like realisations "
                f"of one quantity. {advice}, or reshape it to "
                f"{(shape[0] * shape[1], *shape[2:])}. If they are channels, set it to false."
            )
        return fields

    def verify(self) -> str:
        digest = super().verify()
        if self.check_independence and self.kind == "vector":
            for name, seeds in seed_columns(self.table).items():
                refuse_reused_seeds(self.stored, self.ids, self.explanatory, seeds[self.rows], name)
        return digest

    @property
    def parameters(self) -> np.ndarray:
        return np.asarray(self.table.values[self.rows])

    @property
    def explanatory(self) -> np.ndarray:
        """Not a seed or a counter, which would explain away what its fields share."""
        unlisted = {n: x for n, x in self.table.unlisted.items() if not is_label(n)}
        others = replace(self.table, read_unlisted=lambda: unlisted).others
        return np.hstack([self.parameters, others[self.rows]])

    @property
    def box_size(self) -> int:
        """Where parameters are redrawn, only neighbouring fields that repeat them count."""
        if not self.redrawn:
            return fields_each(self.ids)
        n = len(self.ids)
        return fields_each(consecutive_boxes(n, n, np.column_stack([self.ids, self.parameters])))

    def frame(self) -> dict[str, Marginal]:
        columns = zip(self.inferred.items(), self.table.values.T, strict=False)
        return super().frame() | {
            name: own_marginal(x[~in_thin_tail(x, prior)])
            for (name, prior), x in columns
            if name in self.redrawn
        }


class CamelsSource(StoredSource):
    """Without [priors], every parameter whose prior is known is inferred."""

    remedy = "Train on a set whose simulations each have their own seed, such as LH."

    def __init__(self, config: Config, settings: Camels, base: Path) -> None:
        if len({field.casefold() for field in settings.fields}) < len(settings.fields):
            raise InputError(f"simulations.fields lists a field twice: {settings.fields}.")
        self.check_independence = settings.check_independence
        chosen = settings.model_dump(exclude={"kind", "folder", "check_independence"})
        self.selection = camels.MapFiles(resolve(base, settings.folder), **chosen)
        fields, table, self.ids = self.selection.open()
        box = BoxGeometry(
            kind="box", side_mpc_h=camels.SIDE_MPC_H, dimensions=3 if settings.grid else 2
        )
        self.stored = self.lay_out(box, base, fields.array, fields.source)
        self.state_priors(config, table)
        if not config.marginals:
            others = [n for n in table if n not in {*self.marginalised, *self.constants}]
            known = camels.priors(settings.suite, others)
            self.inferred = {
                name: Marginal(*entry) for name, entry in known.items()
            } | self.inferred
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
        self.other_names = [name for name in table if name not in names]

    def observation(self, entry: Observation) -> tuple[Fields, np.ndarray, np.ndarray]:
        """Another set's fields, their true inferred parameters (n, d), and their boxes (n,).

        Feedback parameters mean other physics in another suite, so their true values are NaN.
        """
        suite, which = str(entry.suite), entry.set or "CV"
        fields, table, ids = replace(self.selection, suite=suite, set=which).open()
        if suite.casefold() != self.selection.suite.casefold():
            table = {name: table[name] for name in camels.COSMOLOGY}
        unknown = np.full(ids[-1] + 1, np.nan)
        truth = np.column_stack([table.get(name, unknown) for name in self.inferred])
        # These sets rerun one seed, so all their maps show one box.
        return fields, truth[ids], ids * (which.upper() not in ("1P", "EX", "BE"))

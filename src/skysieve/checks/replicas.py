"""The stored simulations from which data are replicated, for joint and predictive checks."""

from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from skysieve.checks.bootstrap import Allowances, Bootstrap
from skysieve.checks.calibrator import Calibrator
from skysieve.checks.predictive import Predictive, Predictor, Replicas
from skysieve.inference.nuisances import relevant_nuisances, standard_ranks
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.groups import varies_within
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.streams import stream
from skysieve.summaries.statistics import Family

MAX_SIMULATIONS, MAX_VALUES, UNIVERSES = 4000, 2**25, 2000


def box_sizes(boxes: np.ndarray) -> tuple[int, ...]:
    """The number of fields in each box, in rising order, from each field's box (n,)."""
    return tuple(np.sort(np.unique(boxes, return_counts=True)[1]).tolist())


class ReplicaPool:
    """Training and validation simulations inside the prior. Fits are made on first use."""

    allowances: Allowances | None = None
    """Of the bootstrap. By default it measures them."""

    def __init__(self, calibrator: Calibrator) -> None:
        self.calibrator, self.design = calibrator, calibrator.design
        self.statistics = calibrator.compressor.statistics
        self.predictor = lru_cache(4)(self._predictor)

    @cached_property
    def rows(self) -> np.ndarray:
        ids = self.calibrator.table.ids
        fitted = self.calibrator.table.fitted
        box = self.design.box_size
        rng = stream(self.design.seed, "together")
        chosen = rng.permutation(np.unique(ids[fitted]))[:MAX_SIMULATIONS]
        # Universes are drawn from whole boxes, so no simulation is thinned to less than one.
        most = max(MAX_VALUES // len(self.statistics.labels), 200 * box)
        return thin(fitted[np.isin(ids[fitted], chosen)], ids, most, rng, least=box)

    @cached_property
    def _nuisances(self) -> list[int]:
        """The columns of the table that are nuisance parameters, and not seeds or counters."""
        self.statistics.require("checks of fields together")
        table, rows = self.calibrator.table, self.rows
        z = self.statistics.of_simulations(rows)
        return relevant_nuisances(z, table.u[rows], table.others[rows], table.ids[rows])

    @property
    def nuisances_are_shared(self) -> bool:
        """Whether a simulation's fields have the same nuisances, as a universe's have."""
        table = self.calibrator.table
        return not any(varies_within(table.ids, table.others[:, i]).any() for i in self._nuisances)

    def bootstrap(self, y: np.ndarray, rows: np.ndarray | None = None) -> Bootstrap:
        """For any values y (n, m) of the fields in `rows`, which are by default the pool's."""
        table, rows = self.calibrator.table, self.rows if rows is None else rows
        phi = np.hstack([table.u[rows], standard_ranks(table.others[rows])[:, self._nuisances]])
        return Bootstrap(
            y,
            phi,
            thinned_weights(table.weights, rows, table.ids),
            table.ids[rows],
            self.allowances,
        )

    @cached_property
    def _spectra(self) -> np.ndarray:
        """The columns of the band powers and cross-spectra, or of a vector's entries."""
        labels = self.statistics.labels
        return np.flatnonzero([s.is_two_point or s.family == Family.ENTRIES for s in labels])

    def _predictor(self, sizes: tuple[int, ...]) -> Predictor:
        table, statistics, columns = self.calibrator.table, self.statistics, self._spectra

        def replicas(rows: np.ndarray) -> Replicas:
            z = statistics.of_simulations(rows)[:, columns]
            return Replicas(z, table.u[rows], table.ids[rows])

        def restore(z: np.ndarray) -> np.ndarray:
            values = statistics.standardiser.restore(z, columns)
            return statistics.fixed.in_field_units(values, columns)

        sets = [replicas(self.rows), replicas(self.calibrator.held_out.rows)]
        if sizes != (1,):
            bootstrap, rng = self.bootstrap(sets[0].y), stream(self.design.seed, "predictive")
            halves = [bootstrap.draw(sizes, UNIVERSES, half, rng) for half in (0, 1)]
            sets = [Replicas(h.mean, h.phi[:, : table.u.shape[1]], h.ids) for h in halves]
        return Predictor([statistics.labels[i] for i in columns], restore, *sets)

    def predictive(
        self, data: FieldSet, boxes: np.ndarray, draws: np.ndarray, cut: np.ndarray
    ) -> Predictive:
        """For the fields' mean, given posterior `draws` (m, d) at `cut` (n_probes,)."""
        z = self.statistics(data)[:, self._spectra]
        used = self.statistics.allowed(cut)[self._spectra]
        rng = stream(self.design.seed, "replicas")
        found = self.predictor(box_sizes(boxes))(z.mean(0), draws, used, rng)
        geometry = self.design.cuts.geometry
        centres, modes = np.transpose([geometry.modes_in(s.band, s.channels) for s in found.labels])
        abscissa, spectrum = geometry.spectrum_names
        return replace(found, centres=centres, modes=modes, abscissa=abscissa, spectrum=spectrum)

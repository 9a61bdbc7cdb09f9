"""The stages that train the default model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from skysieve.checks.anomaly import AnomalyMap
from skysieve.checks.goodness import GoodnessOfFit, Training, Twin, shares
from skysieve.checks.probes import ProbeTests
from skysieve.checks.ranks import Calibration
from skysieve.devices import tensor_cores
from skysieve.inference import vmim
from skysieve.inference.evidence import train_evidence
from skysieve.io.fields import Fields
from skysieve.pipeline.hybrid import EXAMPLES, Catalogue, Hybrid, Tests
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.stages import Stages
from skysieve.pipeline.trained import Measured
from skysieve.progress import track
from skysieve.simulations.observations import Twins
from skysieve.store.files import BLOCK, RowWriter, read_record, write_record, write_tensors
from skysieve.store.run_folder import RunFolder
from skysieve.streams import stream
from skysieve.summaries.leakage import with_extra_power
from skysieve.summaries.measuring import cache_statistics

FIT_VALUES = 2**25
"""Closed-form fits see at most this many statistics: rows times columns."""

LEAK_FIELDS = 16


class HybridStages(Stages):
    trained: Hybrid

    def __init__(self, inputs: Inputs, folder: RunFolder, trained: Hybrid, fields: Fields) -> None:
        super().__init__(inputs, folder, trained, fields)
        self.features, self.cuts = trained.features, trained.cuts
        self.framed = trained.design.frame.standardise(inputs.theta)
        self.u = trained.prior.standardise(inputs.theta)
        self.most = max(4000, FIT_VALUES // len(self.features.statistics.labels))
        self.fitting = self._some(self.split.training)
        """Training fields for the closed-form fits: all of them, unless that is very many."""

    def _some(self, rows: np.ndarray) -> np.ndarray:
        return np.sort(stream(self.seed, "fitting rows").permutation(rows)[: self.most])

    def measure(self) -> str:
        design, own = self.trained.design, self.trained.fingerprint("statistics").astype("f4")
        layout = [design.geometry, design.cuts.ladder, own, self.trained.labels]
        data = [self.inputs.digest, self.split.training]
        statistics = self.stage(self.statistics, data, layout, self.seed)
        if self.cuts.geometry.leaks:
            self.stage(self.leaks, statistics)
        return statistics

    def compress(self, statistics: str) -> str:
        """Neither stage depends on the stated prior."""
        design, own = self.trained.design, self.trained.fingerprint("network").astype("f4")
        data = [self.framed, design.frame.edges, self.inputs.levelled, self.ids]
        projection = self.stage(self.projection, statistics, data, design.cuts.probe_of_channel)
        training = self.training.model_dump(exclude={"device"})
        model = [design.statistics, design.network, design.preset, own, training]
        return self.stage(self.compressor, projection, model, self.split.validation, shared=True)

    def judge(self, route: str) -> str:
        """The route's stage stands for the compressor, the parameters and the stated prior."""
        return self.stage(self.verdict, route, *(pair.digest() for pair in self._to_detect))

    @property
    def _to_detect(self) -> list[Twins]:
        listed = self.inputs.config.contaminations
        return [
            pair for name, pair in self.inputs.contaminations.items() if listed[name].looked_for
        ]

    def statistics(self, path: Path) -> dict[str, Any]:
        """Fit the preprocessing on training fields, and cache every field's fixed statistics."""
        statistics, rng = self.features.statistics, stream(self.seed, "preprocessing")
        rows = rng.permutation(self.split.training)[: statistics.fitting_fields]
        statistics.fit(self.fields, rows, rng)
        cluster = self.inputs.config.cluster
        cache_statistics(path / "statistics.npy", statistics, self.fields, cluster)
        cached = np.load(path / "statistics.npy", mmap_mode="r")
        self.features.standardiser.fit(cached[self.fitting], float(statistics.preprocessing.eps))
        write_tensors(path / "scaling.safetensors", self.features.scaling.state_dict())
        write_record(path / "part.safetensors", self.trained.fingerprint("statistics"))
        write_record(path / EXAMPLES, self.trained.examples)
        return {"labels": self.trained.labels}

    def _louder(self, rows: np.ndarray, k: float) -> Fields:
        """Pairs of the fields in `rows`, with more power above k."""
        geometry, rng = self.cuts.geometry, stream(self.seed, "extra power")
        x = with_extra_power(geometry, self.features.read(self.fields, rows), k, rng)
        return Fields.observed(x.numpy(force=True), self.fields.shape, geometry.mask)

    def leaks(self, path: Path) -> dict[str, Any]:
        """The statistics' mean response (n_levels, p) to more power above each level."""
        rows = stream(self.seed, "leaks").permutation(self.split.training)[:LEAK_FIELDS]
        before, levels = self.trained.cached_z(rows).mean(0), self.features.statistics.levels
        after = [
            self.trained.standardised(self._louder(rows, k)).mean(0) if k < np.inf else before
            for k in track(levels, "measuring the mask's leak")
        ]
        leaks: np.ndarray = (np.array(after) - before) * self.features.standardiser.varies
        write_record(path / "leaks.safetensors", leaks)
        return {}

    def projection(self, path: Path) -> dict[str, Any]:
        rows, projection, z_of = self.fitting, self.features.projection, self.trained.cached_z
        z = z_of(rows) * self.features.standardiser.varies
        stored = self.trained.folders.get("leaks")
        leaks = read_record(stored / "leaks.safetensors", np.ndarray) if stored else None
        u, weights = self.framed[rows], self.inputs.levelled[rows]
        cross_fitted = projection.fit(z, u, weights, self.ids[rows], leaks)
        write_record(path / "estimators.safetensors", projection.estimators)
        if len(projection.groups) > 1:
            write_record(path / "gram.safetensors", projection.gram)
        shape = (len(self.fields), *cross_fitted.shape[1:])
        with RowWriter(path / "projected.npy", shape, "<f4") as writer:
            for start in range(writer.done, shape[0], BLOCK):
                part = np.arange(start, min(start + BLOCK, shape[0]))
                projected = self.features.project(z_of(part))
                projected[np.isin(part, rows)] = cross_fitted[np.isin(rows, part)]
                writer.append(projected)
        return {}

    def compressor(self, path: Path) -> dict[str, Any]:
        model, projected = self.trained.model, self.trained.cached_projection
        weights, team = self.inputs.levelled, self.inputs.team
        examples = vmim.Examples(
            self.features, self.fields, projected, self.framed, weights, self.ids, self.split, team
        )
        if model.compressor.network is not None and self.training.batch:
            model.compressor.network.batch = self.training.batch
        # The preset's head gives no posterior, and its likelihood is fitted in full precision.
        with tensor_cores(self.trained.design.fixed_cut and self.training.precision == "auto"):
            histories = vmim.train(
                model, examples, self.training.steps, self.seed, path / "checkpoints"
            )
        if team.leads:
            write_tensors(path / "weights.safetensors", model.state_dict())
            write_record(path / "part.safetensors", self.trained.fingerprint("network"))
        return {"histories": histories}

    def _summaries(self, rows: np.ndarray) -> Tensor:
        distinct, order = np.unique(rows, return_inverse=True)
        return self.trained.simulated(self.fields, distinct, self.cuts.rungs)[order]

    def _anomaly_map(self, *sets: tuple[np.ndarray, Tensor]) -> list[AnomalyMap]:
        """From the rows and summaries of the training set, and of the validation set."""
        if self.trained.local is None:
            return []
        arguments: list[np.ndarray] = []
        for rows, t in sets:
            part = np.unique(np.linspace(0, len(rows) - 1, 300).astype(int))
            features = self.trained.local_features(self.fields, rows[part])
            arguments += [features, self.trained.centre(t[part], -1)]
        return [AnomalyMap.fit(*arguments)]

    def _mask_shifts(self, rows: np.ndarray, t: Tensor) -> list[float]:
        """At each rung, the largest r.m.s. shift, in sigmas, from 20% more power above it."""
        rng, shifts = stream(self.seed, "mask shifts"), []
        part = rng.permutation(len(rows))[:LEAK_FIELDS]
        for j, q in enumerate(self.trained.at_rungs(t[part])):
            louder = self.trained.measure(self._louder(np.tile(rows[part], 2), self.cuts.ladder[j]))
            after = self.trained.centre(louder.summaries, j).reshape(2, 2, len(part), -1).mean(0)
            shift = (after - self.trained.centre(t[part], j)) / q.draw(200, rng).std(1)
            # The product of two draws of the noise keeps only what they have in common.
            shifts.append(float(np.sqrt(np.nanmean(shift.prod(0), 0).clip(0)).max()))
        return shifts

    def verdict(self, path: Path) -> dict[str, Any]:
        """Fit both families of test on training, standardise on validation, rank on calibration."""
        trained, rungs, z_of = self.trained, self.cuts.rungs, self.trained.cached_z
        inside = self._some(self.split.training[self.weights[self.split.training] > 0])
        rows, validation, held = (
            self.as_prior(inside),
            self.as_prior(self.split.validation),
            self.held,
        )
        t, t_validation, t_held = map(self._summaries, (rows, validation, held))
        checkpoint, codes = path / "checkpoints" / "evidence.safetensors", self.features.code(rungs)
        sets = trained.learned(t), trained.learned(t_validation)
        history = train_evidence(
            trained.evidence, *sets, codes, self.training.steps, self.seed, checkpoint
        )
        statistics, units = self.features.statistics, self.features.standardiser.std.numpy()
        truth, points = self.u[rows], len(np.unique(self.u[rows], axis=0))
        training = Training(statistics.labels, units, z_of(rows), truth, self.ids[rows], 0, points)
        needs = statistics.needs(self.cuts)
        pairs = [[trained.measure(x.fields) for x in vars(p).values()] for p in self._to_detect]

        def twins(estimate: Callable[[Measured], np.ndarray]) -> list[Twin]:
            each = ((np.array([m.z for m in p]), np.array([*map(estimate, p)])) for p in pairs)
            halves = (pair.fitted for pair in self._to_detect)
            return [(z[:, half], u[:, half]) for (z, u), half in zip(each, halves, strict=True)]

        def fit(j: int) -> GoodnessOfFit:
            known = twins(lambda measured: trained.centre(measured.summaries, j))
            return GoodnessOfFit.fit(
                training, (needs <= rungs[j]).all(1), trained.centre(t, j), known
            )

        trained.goodness = [fit(j) for j in track(range(len(rungs)), "fitting the tests")]
        if len(self.cuts.probes) > 1:
            u, unseen = (trained.alone(trained.cached_projection[r]) for r in (rows, validation))
            own = statistics.alone(self.cuts), u, (z_of(validation), unseen)
            known = twins(lambda measured: trained.alone(measured.projected))
            trained.probes = ProbeTests.fit(training, *own, twins=known)
        calibration = Calibration.fit(
            trained.scores(z_of(validation), t_validation),
            trained.scores(z_of(held), t_held),
            self.weights[held],
            self.ids[held],
            shares(trained.tests),
        )
        anomaly = self._anomaly_map((rows, t), (validation, t_validation))
        write_tensors(path / "evidence.safetensors", trained.evidence.state_dict())
        tests = Tests(trained.goodness, calibration, self.held_out(t_held), anomaly, trained.probes)
        write_record(path / "tests.safetensors", tests)
        write_record(path / "catalogue.safetensors", self._catalogue())
        shifts = self._mask_shifts(held, t_held) if self.cuts.geometry.leaks else None
        return {"histories": {"evidence": history}, "mask_leak_sigmas": shifts}

    def _catalogue(self) -> Catalogue:
        source, split = self.inputs.source, self.split
        others = np.hstack([source.parameters[:, self.u.shape[1] :], source.others])
        fitted = np.union1d(split.training, split.validation)
        return Catalogue(self.u, others, self.weights, self.ids, fitted[self.weights[fitted] > 0])

"""The stages of training. Each is skipped if its folder is finished, and resumes if it is not."""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from skysieve import __version__
from skysieve.checks.goodness import GoodnessOfFit
from skysieve.checks.ranks import Calibration
from skysieve.compression.preprocessing import resolution
from skysieve.data.fields import Fields
from skysieve.inference import vmim
from skysieve.inference.evidence import train_evidence
from skysieve.pipeline.folder import RunFolder
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.trained import HeldOut, Tests, Trained
from skysieve.progress import track
from skysieve.storage import BLOCK, RowWriter, write_json, write_record, write_tensors
from skysieve.streams import stream

FIT_VALUES = 2**25
"""Closed-form fits see at most this many statistics: rows times columns."""

LIBRARIES = ("torch", "zuko", "numpy", "scipy", "pyccl")


class Stages:
    def __init__(self, inputs: Inputs, folder: RunFolder) -> None:
        self.inputs, self.folder = inputs, folder
        self.seed, self.steps = inputs.config.seed, inputs.config.training.steps
        self.split, self.weights, self.ids = inputs.split, inputs.weights, inputs.source.ids
        self.trained = Trained(inputs.design, self.seed)
        self.features = self.trained.features
        self.u = self.trained.prior.standardise(inputs.theta)
        self.fields: Fields = inputs.source.fields(folder)
        self.paths: dict[str, Path] = {}

    def run(self) -> None:
        """Bring every stage up to date, and then commit them together."""
        design = self.inputs.design
        layout = [design.geometry, design.cuts.ladder]
        self._stage(self.statistics, self.inputs.digest, layout, self.split.training, self.seed)
        parameters = [self.u, self.trained.prior.edges, self.weights, self.ids]
        self._stage(self.projection, parameters, design.cuts.probe_of_channel)
        self._stage(self.compressor, design.statistics, design.network, self.steps)
        self._stage(self.verdict, self.inputs.theta)
        self.folder.commit(
            design=asdict(design),
            seed=self.seed,
            counts=self.inputs.counts(),
            configuration=self.inputs.config.model_dump(exclude_none=True),
            versions={"skysieve": __version__} | {name: version(name) for name in LIBRARIES},
        )

    def _stage(self, work: Callable[[Path], dict[str, Any]], *depends_on: Any) -> None:
        """A stage depends on those before it too. Its notes, written last, mark it finished."""
        name = work.__name__
        path = self.folder.stage(name, [p.name for p in self.paths.values()], *depends_on)
        self.paths[name] = path
        if not (path / "notes.json").exists():
            write_json(path / "notes.json", work(path))
        shutil.rmtree(path / "checkpoints", ignore_errors=True)
        self.trained.load(name, path)

    @cached_property
    def _fitting_rows(self) -> np.ndarray:
        """Training fields for the closed-form fits: all of them, unless that is very many."""
        rows, most = (
            self.split.training,
            max(4000, FIT_VALUES // len(self.features.statistics.labels)),
        )
        return np.sort(stream(self.seed, "fitting rows").permutation(rows)[:most])

    def _z(self, rows: np.ndarray) -> np.ndarray:
        cached = np.load(self.paths["statistics"] / "statistics.npy", mmap_mode="r")
        return self.features.standardiser(cached[rows])

    @cached_property
    def _projected(self) -> np.ndarray:
        projected: np.ndarray = np.load(self.paths["projection"] / "projected.npy", mmap_mode="r")
        return projected

    def statistics(self, path: Path) -> dict[str, Any]:
        """Fit the preprocessing on training fields, and cache every field's fixed statistics."""
        preprocessing, statistics = self.features.preprocessing, self.features.statistics
        rng = stream(self.seed, "preprocessing")
        rows = rng.permutation(self.split.training)[: statistics.fitting_fields]
        values = [
            statistics.alike(self.fields.read(r), rng) for r in self.fields.batches(None, rows)
        ]
        preprocessing.fit(np.concatenate(values), resolution(self.fields.dtype))
        shape = (len(self.fields), len(statistics.labels))
        with RowWriter(path / "statistics.npy", shape, "<f8") as writer:
            for rows in self.fields.batches(
                "measuring statistics", np.arange(writer.done, shape[0])
            ):
                writer.append(statistics(torch.from_numpy(self.fields.read(rows))).numpy())
        cached = np.load(path / "statistics.npy", mmap_mode="r")
        self.features.standardiser.fit(cached[self._fitting_rows], float(preprocessing.eps))
        write_tensors(path / "scaling.safetensors", self.features.scaling.state_dict())
        return {"n_statistics": shape[1]}

    def projection(self, path: Path) -> dict[str, Any]:
        rows, projection = self._fitting_rows, self.features.projection
        z = self._z(rows) * self.features.standardiser.varies
        cross_fitted = projection.fit(z, self.u[rows], self.weights[rows], self.ids[rows])
        write_record(path / "estimators.safetensors", projection.estimators)
        shape = (len(self.fields), *cross_fitted.shape[1:])
        with RowWriter(path / "projected.npy", shape, "<f4") as writer:
            for start in range(writer.done, shape[0], BLOCK):
                part = np.arange(start, min(start + BLOCK, shape[0]))
                projected = self.features.project(self._z(part))
                projected[np.isin(part, rows)] = cross_fitted[np.isin(rows, part)]
                writer.append(projected)
        return {}

    def compressor(self, path: Path) -> dict[str, Any]:
        examples = vmim.Examples(
            self.features, self.fields, self._projected, self.u, self.weights, self.ids, self.split
        )
        model = self.trained.model
        histories = vmim.train(model, examples, self.steps, self.seed, path / "checkpoints")
        write_tensors(path / "weights.safetensors", model.state_dict())
        return {"histories": histories}

    def _summaries(self, rows: np.ndarray) -> torch.Tensor:
        distinct, order = np.unique(rows, return_inverse=True)
        projected, rungs = self._projected[distinct], self.trained.cuts.rungs
        return self.trained.summarise(self.fields, distinct, projected, rungs)[order]

    def _as_prior(self, rows: np.ndarray) -> np.ndarray:
        """`rows`, repeated or dropped so that they follow the prior without weights."""
        return vmim.Sampler(rows, self.weights).evenly(min(len(rows), 20000))

    def verdict(self, path: Path) -> dict[str, Any]:
        """Fit both families of test on training, standardise on validation, rank on calibration."""
        trained, rungs = self.trained, self.trained.cuts.rungs
        rows = self._as_prior(self._fitting_rows)
        validation, held = self._as_prior(self.split.validation), self.split.calibration
        t, t_validation, t_held = map(self._summaries, (rows, validation, held))
        checkpoint = path / "checkpoints" / "evidence.safetensors"
        codes = self.features.code(rungs)
        history = train_evidence(
            trained.evidence, t, t_validation, codes, self.steps, self.seed, checkpoint
        )
        statistics, z = self.features.statistics, self._z(rows)
        needs = statistics.needs(trained.cuts)
        goodness = [
            GoodnessOfFit.fit(
                statistics.labels, (needs <= q.cut[0]).all(1), z, q.centre(), self.ids[rows]
            )
            for q in track(trained.at_rungs(t), "fitting the tests")
        ]
        calibration = Calibration.fit(
            trained.scores(self._z(validation), t_validation, goodness),
            trained.scores(self._z(held), t_held, goodness),
            self.weights[held],
            self.ids[held],
        )
        held_out = HeldOut(
            held, t_held.numpy(), self.inputs.theta[held], self.weights[held], self.ids[held]
        )
        write_tensors(path / "evidence.safetensors", trained.evidence.state_dict())
        write_record(path / "tests.safetensors", Tests(goodness, calibration, held_out))
        return {"histories": {"evidence": history}}

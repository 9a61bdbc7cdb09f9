"""Stages of training. Each is skipped if its folder is finished, and resumes if it is not."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skysieve.errors import InputError
from skysieve.inference.vmim import Sampler
from skysieve.io.fields import Fields
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.trained import BASELINE, HeldOut, Trained
from skysieve.simulations.split import fields_each
from skysieve.store.files import write_json
from skysieve.store.run_folder import CHECKPOINTS, NOTES, RunFolder

VERSIONS = {
    "statistics": 1,
    "leaks": 1,
    "projection": 1,
    "compressor": 1,
    "evidence": 1,
    "likelihood": 1,
    "route": 1,
    "verdict": 1,
    "validation": 1,
    "safeguards": 1,
    "sky": 1,
}
"""Raise a stage's version with any change to what it computes. A rerun then redoes it."""


def check_versions(folder: RunFolder) -> None:
    for name, record in folder.manifest["records"].items():
        if record["version"] > VERSIONS.get(name.removeprefix(BASELINE), -1):
            raise InputError(f"A later release made the {name} of {folder.path}. Upgrade skysieve.")


class Stages:
    def __init__(self, inputs: Inputs, folder: RunFolder, trained: Trained, fields: Fields) -> None:
        self.inputs, self.folder, self.trained, self.fields = inputs, folder, trained, fields
        self.seed, self.training = inputs.config.seed, inputs.config.training
        self.split, self.weights, self.ids = inputs.split, inputs.weights, inputs.source.ids
        self.held = self.split.calibration[self.weights[self.split.calibration] > 0]
        """The calibration fields that lie inside the prior."""
        self.fields_each = fields_each(self.ids)

    def stage(
        self, work: Callable[[Path], dict[str, Any]], *depends_on: Any, shared: bool = False
    ) -> str:
        """Returns a name for later stages to depend on.

        A team works on a `shared` stage together, and waits for its leader on any other.
        """
        prefix = BASELINE if self.trained.design.two_point else ""
        version = VERSIONS[work.__name__]
        path = self.folder.stage(prefix + work.__name__, version, *depends_on)
        # Setting the count also stops MKL choosing its own. A pass sets it, so a resumed run that
        # skips the pass must too, or it could round differently.
        torch.set_num_threads(torch.get_num_threads())
        team = self.inputs.team
        undone = team.decide(str(path.resolve()), lambda: self.folder.needs_work(path, depends_on))
        if undone and team.leads:
            write_json(path / NOTES, work(path))
            self.folder.finish(path, version)
        elif undone and shared:
            work(path)
        team.barrier()
        if team.leads:
            shutil.rmtree(path / CHECKPOINTS, ignore_errors=True)
        self.trained.load(work.__name__, path)
        return path.name

    def as_prior(self, rows: np.ndarray, size: int | None = None) -> np.ndarray:
        """`rows`, repeated or dropped so that they follow the prior without weights."""
        rows = rows[self.weights[rows] > 0]
        return Sampler(rows, self.weights).evenly(size or min(len(rows), 20000))

    def held_out(self, summaries: Tensor) -> HeldOut:
        theta, weights = self.inputs.theta[self.held], self.weights[self.held]
        return HeldOut(self.held, summaries.numpy(), theta, weights, self.ids[self.held])

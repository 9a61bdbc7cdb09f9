"""Stages of training. Each is skipped if its folder is finished, and resumes if it is not."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from skysieve import __version__
from skysieve.inference.vmim import Sampler
from skysieve.pipeline.folder import RunFolder
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.trained import HeldOut, Trained
from skysieve.storage import write_json

LIBRARIES = ("torch", "zuko", "numpy", "scipy", "pyccl")


class Stages(ABC):
    trained: Trained

    def __init__(self, inputs: Inputs, folder: RunFolder) -> None:
        self.inputs, self.folder = inputs, folder
        self.seed, self.training = inputs.config.seed, inputs.config.training
        self.split, self.weights, self.ids = inputs.split, inputs.weights, inputs.source.ids
        self.fields = inputs.source.fields(folder)
        self.before: list[str] = []

    @abstractmethod
    def update(self) -> None:
        """Call `stage` for each, in order."""

    def run(self) -> None:
        """Bring every stage up to date, and then commit them together."""
        self.update()
        self.folder.commit(
            design=asdict(self.inputs.design),
            seed=self.seed,
            counts=self.inputs.counts(),
            configuration=self.inputs.config.model_dump(exclude_none=True),
            versions={"skysieve": __version__} | {name: version(name) for name in LIBRARIES},
        )

    def stage(self, work: Callable[[Path], dict[str, Any]], *depends_on: Any) -> None:
        """A stage depends on those before it too. Its notes, written last, mark it finished."""
        path = self.folder.stage(work.__name__, self.before, *depends_on)
        self.before.append(path.name)
        if not (path / "notes.json").exists():
            write_json(path / "notes.json", work(path))
        shutil.rmtree(path / "checkpoints", ignore_errors=True)
        self.trained.load(work.__name__, path)

    def as_prior(self, rows: np.ndarray) -> np.ndarray:
        """`rows`, repeated or dropped so that they follow the prior without weights."""
        return Sampler(rows, self.weights).evenly(min(len(rows), 20000))

    def held_out(self, summaries: Tensor) -> HeldOut:
        rows = self.split.calibration
        theta, weights = self.inputs.theta[rows], self.weights[rows]
        return HeldOut(rows, summaries.numpy(), theta, weights, self.ids[rows])

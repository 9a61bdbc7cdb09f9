"""The trained parts of an analysis, and what they make of raw fields."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.ranks import Calibration, Verdict
from skysieve.data.fields import Fields
from skysieve.errors import InputError
from skysieve.inference.posterior import Posterior
from skysieve.pipeline.design import Design
from skysieve.storage import read_tensors


@dataclass(frozen=True)
class HeldOut:
    """The calibration set, kept so that coverage can be tested without the simulations."""

    rows: np.ndarray
    summaries: np.ndarray
    theta: np.ndarray
    weights: np.ndarray
    ids: np.ndarray


@dataclass(frozen=True)
class Measured:
    """Fields, and their summaries (n, n_scales, ...) at the rungs.

    `z` (n, p) are their standardised fixed statistics, and `projected` those compressed. Both are
    empty for a model that has none.
    """

    fields: Fields
    z: np.ndarray
    projected: np.ndarray
    summaries: Tensor


def load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(read_tensors(path))
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this run's model.") from error


class Trained(ABC):
    """Built empty from a design. Each stage's folder then fills in its part."""

    tests: list[str]
    calibration: Calibration
    held_out: HeldOut
    draws: int
    """Posterior draws for each field that coverage ranks."""

    def __init__(self, design: Design, seed: int) -> None:
        self.design, self.seed = design, seed
        self.cuts, self.prior = design.cuts, design.prior

    @abstractmethod
    def load(self, stage: str, folder: Path) -> None: ...

    @abstractmethod
    def measure(self, fields: Fields) -> Measured: ...

    @abstractmethod
    def summarise(self, measured: Measured, cut: np.ndarray) -> Tensor:
        """Summaries (n, summaries), each field at its own `cut` (n, n_probes)."""

    @abstractmethod
    def posterior(self, t: Tensor, cut: np.ndarray) -> Posterior:
        """From summaries (n, summaries) at `cut` (n, n_probes)."""

    @abstractmethod
    def log_evidence(self, summaries: Tensor) -> np.ndarray:
        """log p(t | scale), shape (n, n_scales), from summaries at the rungs."""

    @abstractmethod
    def scores(self, z: np.ndarray, summaries: Tensor) -> np.ndarray:
        """Every test's score (n, n_scales, n_tests), larger where the field is stranger."""

    @abstractmethod
    def network_input(self, x: Tensor, cut: np.ndarray) -> Tensor:
        """Raw fields, cut at `cut` (n, n_probes) and preprocessed."""

    @abstractmethod
    def diagnose(
        self, measured: Measured, verdict: Verdict, row: int, draws: np.ndarray
    ) -> Diagnosis:
        """`draws` (m, d) are of the parameters that the trusted scales allow."""

    def rung(self, j: int, n: int) -> np.ndarray:
        """The cut (n, n_probes) that puts n fields at rung j."""
        return np.repeat(self.cuts.rungs[[j]], n, axis=0)

    def at_rungs(self, summaries: Tensor) -> list[Posterior]:
        rungs = enumerate(summaries.unbind(1))
        return [self.posterior(t, self.rung(j, len(t))) for j, t in rungs]

    def pictures(self, fields: Fields, row: int, cuts: np.ndarray) -> list[np.ndarray]:
        """For each of `cuts` (m, n_probes), one field's channels as images or curves."""
        x, picture = torch.from_numpy(fields.read(np.array([row]))), self.cuts.geometry.picture
        return [
            np.stack([picture(g, cut[0]) for g in self.network_input(x, cut[None])[0].numpy()])
            for cut in cuts
        ]

"""The trained parts of an analysis, and what they make of raw fields."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.checks.coverage import Coverage
from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.ranks import Calibration, Verdict
from skysieve.checks.robustness import Robustness
from skysieve.checks.validation import MOCKS, Mocks, Tested, Validation, try_posteriors
from skysieve.devices import move
from skysieve.errors import InputError
from skysieve.inference.posterior import Posterior
from skysieve.io.fields import Fields
from skysieve.parameters.priors import Prior
from skysieve.simulations.design import Design
from skysieve.store.files import read_json, read_record, read_tensors
from skysieve.streams import stream
from skysieve.summaries.sky_notes import SkyNotes

BASELINE = "baseline_"
"""The two-point model's stages have names that start so."""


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


@dataclass(frozen=True)
class Safeguards:
    """The robust cut, and the coverage of the whole procedure, in which the verdict picks a cut."""

    robustness: Robustness | None
    coverage: Coverage | None
    refused: float
    """The share of faithful fields that get no posterior."""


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
    validation: Validation
    safeguards: Safeguards
    route: str
    """How one field gets its posterior: "flow" or "likelihood"."""
    draws: int
    """Posterior draws for each field that coverage ranks."""

    def __init__(self, design: Design, seed: int) -> None:
        self.design, self.seed = design, seed
        self.cuts, self.prior = design.cuts, design.prior
        self.plane = design.prior.index(design.plane)
        self.folders: dict[str, Path] = {}
        self.notes: dict[str, dict[str, Any]] = {}
        self.sky: SkyNotes | None = None

    def _move(self, device: torch.device, *parts: object) -> None:
        """They are built on the host, so that a seed gives the same weights on every device."""
        self.device = device
        move([self.cuts.geometry, *parts], device)

    def load(self, stage: str, folder: Path) -> None:
        """Read all that is needed of a stage now, since a rerun may replace its folder."""
        self.folders[stage], self.notes[stage] = folder, read_json(folder / "notes.json")
        if stage == "sky":
            self.sky = read_record(folder / "sky.safetensors", SkyNotes)
        if stage == "validation":
            self.validation = read_record(folder / "validation.safetensors", Validation)
        if stage == "safeguards":
            self.safeguards = read_record(folder / "safeguards.safetensors", Safeguards)

    @abstractmethod
    def measure(self, fields: Fields) -> Measured: ...

    @abstractmethod
    def summaries(
        self, fields: Fields, rows: np.ndarray, projected: np.ndarray, cuts: np.ndarray
    ) -> Tensor:
        """Shape (n, n_cuts, ...) at `cuts`, (n_cuts, n_probes) or one such for each field."""

    @abstractmethod
    def simulated(self, fields: Fields, rows: np.ndarray, cuts: np.ndarray) -> Tensor:
        """The same for the run's own simulations, whose statistics are cached."""

    @abstractmethod
    def posterior(
        self, t: Tensor, cut: np.ndarray, prior: Prior | None = None, quoted: bool = False
    ) -> Posterior:
        """From summaries (n, summaries) at `cut` (n, n_probes), under `prior` or else the run's.

        One that will be `quoted` gets the preset's own sampler, if it has one.
        """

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

    def default_cut(self, trusted: np.ndarray) -> np.ndarray:
        """The `trusted` scales (n, n_probes), or a cut below them that is robust. All 0 if none."""
        robustness = self.safeguards.robustness
        return trusted if robustness is None else robustness.best_below(trusted, self.cuts.ladder)

    @property
    def mocks(self) -> Mocks:
        held = self.held_out
        return Mocks(np.arange(len(held.ids)), held.theta, held.weights, held.ids).from_prior(MOCKS)

    def try_out(
        self,
        posteriors: Sequence[Posterior],
        mocks: Mocks,
        scales: np.ndarray,
        parameters: list[str] | None,
    ) -> Tested:
        chosen, rng = self.design.subset(parameters), stream(self.seed, "coverage")
        return try_posteriors(posteriors, mocks, scales, chosen, self.plane, self.draws, rng)

    def coverage(self, parameters: list[str] | None) -> Tested:
        """At every rung, for all the parameters or those named."""
        t = torch.from_numpy(self.held_out.summaries[self.mocks.index])
        return self.try_out(self.at_rungs(t), self.mocks, self.cuts.ladder, parameters)

    def pictures(self, fields: Fields, row: int, cuts: np.ndarray) -> list[np.ndarray]:
        """For each of `cuts` (m, n_probes), one field's channels as images or curves."""
        x, picture = fields.tensor(np.array([row]), self.device), self.cuts.geometry.picture
        return [
            np.stack(
                [picture(g, cut[0]) for g in self.network_input(x, cut[None])[0].numpy(force=True)]
            )
            for cut in cuts
        ]

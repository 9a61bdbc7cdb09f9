"""The trained parts of an analysis, and what they make of raw fields."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.checks.goodness import GoodnessOfFit, families
from skysieve.checks.ranks import Calibration, Verdict
from skysieve.compression.compressor import Features
from skysieve.compression.regression import Estimator
from skysieve.data.fields import Fields
from skysieve.errors import InputError
from skysieve.inference import vmim
from skysieve.inference.flows import EvidenceFlow
from skysieve.inference.posterior import FlowPosterior
from skysieve.pipeline.design import Design
from skysieve.storage import read_record, read_tensors
from skysieve.streams import seeded_torch


@dataclass(frozen=True)
class HeldOut:
    """The calibration set, kept so that coverage can be tested without the simulations."""

    rows: np.ndarray
    summaries: np.ndarray
    theta: np.ndarray
    weights: np.ndarray
    ids: np.ndarray


@dataclass(frozen=True)
class Tests:
    """What the verdict stage fitted."""

    goodness: list[GoodnessOfFit]
    calibration: Calibration
    held_out: HeldOut


@dataclass(frozen=True)
class Measured:
    """Standardised statistics z (n, p), their projections, and summaries (n, n_scales, ...)."""

    z: np.ndarray
    projected: np.ndarray
    summaries: Tensor


def _load_weights(module: nn.Module, path: Path) -> None:
    try:
        module.load_state_dict(read_tensors(path))
    except RuntimeError as error:
        raise InputError(f"{path} does not belong to this run.") from error


class Trained:
    """Built empty from a design. Each stage's folder then fills in its part."""

    tests: Tests

    def __init__(self, design: Design, seed: int) -> None:
        self.design, self.seed = design, seed
        self.cuts, self.prior = design.cuts, design.prior
        self.features = Features(self.cuts, len(self.prior.names))
        with seeded_torch(seed, "initial weights"):
            self.model = vmim.Model(
                self.features, self.prior.edges, design.statistics, design.network
            )
            self.evidence = EvidenceFlow(self.model.compressor.summaries, self.features.context)
        self.test_names = ["evidence", *families(self.features.statistics.labels)]

    def load(self, stage: str, folder: Path) -> None:
        match stage:
            case "statistics":
                _load_weights(self.features.scaling, folder / "scaling.safetensors")
            case "projection":
                path = folder / "estimators.safetensors"
                self.features.projection.estimators = read_record(path, list[Estimator])
            case "compressor":
                _load_weights(self.model, folder / "weights.safetensors")
            case "verdict":
                _load_weights(self.evidence, folder / "evidence.safetensors")
                self.tests = read_record(folder / "tests.safetensors", Tests)

    def summarise(
        self, fields: Fields, rows: np.ndarray, projected: np.ndarray, cuts: np.ndarray
    ) -> Tensor:
        """Summaries (n, n_cuts, ...) at `cuts`, (n_cuts, n_probes) or one such for each field."""
        cuts = np.broadcast_to(cuts, (len(rows), *cuts.shape[-2:]))
        return vmim.summarise(
            self.model, self.features, fields, rows, projected, cuts, label="compressing fields"
        )

    def measure(self, fields: Fields) -> Measured:
        statistics = [
            self.features.statistics(torch.from_numpy(fields.read(rows))).numpy()
            for rows in fields.batches("measuring fields")
        ]
        z = self.features.standardiser(np.concatenate(statistics))
        projected = self.features.project(z)
        rows = np.arange(len(fields))
        return Measured(z, projected, self.summarise(fields, rows, projected, self.cuts.rungs))

    def posterior(self, t: Tensor, cut: np.ndarray) -> FlowPosterior:
        """From summaries (n, summaries) at `cut`, (n_probes,) or (n, n_probes)."""
        cut = np.broadcast_to(cut, (len(t), cut.shape[-1])).copy()
        return FlowPosterior(self.prior, cut, self.model.flow, t, self.features.code(cut))

    def at_rungs(self, summaries: Tensor) -> list[FlowPosterior]:
        return [self.posterior(summaries[:, j], cut) for j, cut in enumerate(self.cuts.rungs)]

    @torch.no_grad()
    def scores(self, z: np.ndarray, summaries: Tensor, goodness: list[GoodnessOfFit]) -> np.ndarray:
        """Every test's score (n, n_scales, n_tests), larger where the field is stranger."""
        scores = []
        for posterior, tests in zip(self.at_rungs(summaries), goodness, strict=True):
            surprise = -self.evidence.log_prob(posterior.t, posterior.code).numpy()
            scores.append(np.column_stack([surprise, tests.scores(z, posterior.centre())]))
        return np.stack(scores, axis=1)

    def verdict(self, measured: Measured) -> Verdict:
        scores = self.scores(measured.z, measured.summaries, self.tests.goodness)
        return self.tests.calibration.verdict(scores, self.cuts.ladder, self.test_names)

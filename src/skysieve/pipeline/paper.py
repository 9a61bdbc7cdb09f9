"""The `camels-paper` presets: that paper's model, its stages, and its one test."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.goodness import EVIDENCE
from skysieve.checks.ranks import Calibration, Verdict
from skysieve.config.analysis import Camels
from skysieve.devices import HOST
from skysieve.inference import camels_paper
from skysieve.io.fields import Fields
from skysieve.parameters.priors import Prior
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.stages import Stages
from skysieve.pipeline.trained import HeldOut, Measured, Trained, load_weights
from skysieve.simulations.design import Design
from skysieve.store.files import read_record, write_record, write_tensors
from skysieve.store.run_folder import RunFolder
from skysieve.streams import seeded_torch


@dataclass(frozen=True)
class Tests:
    calibration: Calibration
    held_out: HeldOut


class Paper(Trained):
    draws, route = 100, "flow"

    def __init__(self, design: Design, seed: int, device: torch.device = HOST) -> None:
        super().__init__(design, seed)
        self.tests = [EVIDENCE]
        with seeded_torch(seed, "initial weights"):
            self.model = camels_paper.Summariser(self.cuts, len(self.prior.names), design.any_scale)
            self.evidence = camels_paper.evidence_flow()
        self._move(device, self.model.eval(), self.evidence)

    def load(self, stage: str, folder: Path) -> None:
        super().load(stage, folder)
        if stage == "compressor":
            load_weights(self.model, folder / "weights.safetensors")
        if stage == "evidence":
            load_weights(self.evidence, folder / "evidence.safetensors")
        if stage == "verdict":
            tests = read_record(folder / "tests.safetensors", Tests)
            self.calibration, self.held_out = tests.calibration, tests.held_out

    @torch.no_grad()
    def simulated(self, fields: Fields, rows: np.ndarray, cuts: np.ndarray) -> Tensor:
        scales, out = np.broadcast_to(cuts[..., 0], (len(rows), cuts.shape[-2])), []
        for part in fields.batches("compressing fields", np.arange(len(rows)), self.device):
            x = fields.tensor(rows[part], self.device)
            out.append(torch.stack([self.model(x, k) for k in scales[part].T], dim=1).cpu())
        return torch.cat(out)

    def measure(self, fields: Fields) -> Measured:
        rows, none = np.arange(len(fields)), np.empty((len(fields), 0))
        return Measured(fields, none, none, self.simulated(fields, rows, self.cuts.rungs))

    def summaries(
        self, fields: Fields, rows: np.ndarray, projected: np.ndarray, cuts: np.ndarray
    ) -> Tensor:
        return self.simulated(fields, rows, cuts)

    def posterior(
        self, t: Tensor, cut: np.ndarray, prior: Prior | None = None, quoted: bool = False
    ) -> camels_paper.MafPosterior:
        return camels_paper.MafPosterior(self.prior, cut, self.model.flow, t.to(self.device))

    @torch.no_grad()
    def log_evidence(self, summaries: Tensor) -> np.ndarray:
        codes = self.model.code(self.cuts.ladder).expand(len(summaries), -1, -1)
        log_p: np.ndarray = (
            self.evidence(codes).log_prob(summaries.to(self.device)).numpy(force=True)
        )
        return log_p

    def scores(self, z: np.ndarray, summaries: Tensor) -> np.ndarray:
        return -self.log_evidence(summaries)[..., None]

    def network_input(self, x: Tensor, cut: np.ndarray) -> Tensor:
        return self.model.prepare(x, cut[:, 0])

    def diagnose(
        self, measured: Measured, verdict: Verdict, row: int, draws: np.ndarray
    ) -> Diagnosis:
        scale = float(self.cuts.ladder[verdict.decisive_rung[row]])
        return Diagnosis(scale, bool(verdict.passes[row]), EVIDENCE, [], None)


class PaperStages(Stages):
    trained: Paper

    def __init__(self, inputs: Inputs, folder: RunFolder, trained: Paper, fields: Fields) -> None:
        super().__init__(inputs, folder, trained, fields)
        settings = inputs.config.simulations
        gas = isinstance(settings, Camels) and [f.lower() for f in settings.fields] == ["mgas"]
        self.recipe = camels_paper.Training(
            self.fields,
            inputs.theta,
            self.weights,
            self.split,
            camels_paper.peak_rates(gas, inputs.design.any_scale),
            self.training.steps,
            inputs.team.batch(self.training.batch or camels_paper.BATCH),
            self.seed,
            inputs.team,
            self.training.precision == "float32",
        )

    def fit(self) -> str:
        """Both stages that run the network."""
        inputs, design = self.inputs, self.inputs.design
        model = [design.preset, design.geometry, design.priors, self.recipe.rates, self.seed]
        data = [inputs.digest, inputs.theta, self.weights, self.ids]
        training = self.training.model_dump(exclude={"device"})
        compressor = self.stage(self.compressor, model, data, training, shared=True)
        return self.stage(self.evidence, compressor, shared=True)

    def judge(self, evidence: str) -> str:
        return self.stage(self.verdict, evidence, self.inputs.design.cuts.ladder)

    def compressor(self, path: Path) -> dict[str, Any]:
        model, checkpoint = self.trained.model, path / "checkpoints" / "weights.safetensors"
        history = self.recipe.compressor(model, self.trained.prior, checkpoint)
        if self.inputs.team.leads:
            write_tensors(path / "weights.safetensors", model.state_dict())
        return {"histories": {"network": history}}

    def evidence(self, path: Path) -> dict[str, Any]:
        flow, checkpoint = self.trained.evidence, path / "checkpoints" / "evidence.safetensors"
        history = self.recipe.evidence(self.trained.model, flow, checkpoint)
        if self.inputs.team.leads:
            write_tensors(path / "evidence.safetensors", flow.state_dict())
        return {"histories": {"evidence": history}}

    def verdict(self, path: Path) -> dict[str, Any]:
        trained, held = self.trained, self.held
        sets = (self.as_prior(self.split.validation), held)
        t = [trained.simulated(self.fields, rows, trained.cuts.rungs) for rows in sets]
        validation, null = (trained.scores(np.empty(0), summaries) for summaries in t)
        calibration = Calibration.fit(
            validation, null, self.weights[held], self.ids[held], np.ones(1)
        )
        write_record(path / "tests.safetensors", Tests(calibration, self.held_out(t[1])))
        return {}

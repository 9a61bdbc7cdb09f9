"""What the report shows of a sphere's simulations, kept so that it needs none of them."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from skysieve.geometry import Cuts, Sphere
from skysieve.io.fields import Fields
from skysieve.simulations.sources import Source
from skysieve.simulations.spheres import mean_spectra
from skysieve.stage import Job, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.survey.source import SurveySource
from skysieve.survey.survey import Survey

SPECTRA = 4


@dataclass(frozen=True)
class SkyNotes:
    spectra: np.ndarray
    """(1 + n_scales, channels, 3 nside) the mean C_l of a few fields: raw, and at each rung."""
    design: np.ndarray
    """(n_simulations, d) the inferred parameters."""
    survey: Survey | None

    @classmethod
    def of(cls, cuts: Cuts, source: Source, fields: Fields) -> "SkyNotes":
        sphere, survey = cuts.geometry, None
        assert isinstance(sphere, Sphere)
        x = fields.tensor(np.linspace(0, len(fields) - 1, SPECTRA).astype(int), sphere.device)
        unit = x.abs().amax((0, 2)).clamp(min=1e-300)[:, None]
        unit = torch.where((unit > 1e12) | (unit < 1e-12), unit, 1)  # transforms are in float32
        each = [x / unit] + [sphere.cut(x / unit, x.new_full(x.shape[:2], k)) for k in cuts.ladder]
        spectra = np.array([mean_spectra(sphere.pixels, y.numpy(force=True)) for y in each])
        if isinstance(source, SurveySource):
            survey = replace(source.survey, sources=replace(source.survey.sources, shapes=[]))
        return cls(
            spectra * unit.numpy(force=True) ** 2, source.theta[:, : len(source.inferred)], survey
        )


class SkyNotesStage(Stage):
    name = "sky"
    result: SkyNotes | None = None

    def is_needed(self, job: Job) -> bool:
        return isinstance(self.design.cuts.geometry, Sphere)

    def fit(self, job: Job, files: StageFiles) -> None:
        source, fields = job.simulations.source, job.simulations.fields
        files.write("sky", SkyNotes.of(self.design.cuts, source, fields))

    def load(self, files: StageFiles) -> None:
        self.result = files.read("sky", SkyNotes)

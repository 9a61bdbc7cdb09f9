"""The CAMELS paper's recipe: Akhmetzhanova, Cuesta-Lazaro & Mishra-Sharma 2025, arXiv:2508.05744.

A ResNet-10-T, conditioned on a Gaussian smoothing scale k_s, is trained by VMIM with a masked
autoregressive flow (MAF) as the posterior. A second MAF gives the evidence, which is its one test.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import zuko
from torch import Tensor, nn

from skysieve.checks.flow_evidence import Examples, FlowEvidence
from skysieve.checks.together import JointScores
from skysieve.config.analysis import Camels, Config
from skysieve.devices import beside, has_bfloat16
from skysieve.errors import InputError
from skysieve.inference.folded import FoldedPosterior, limits
from skysieve.inference.nle import NLE
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.io.fields import Fields
from skysieve.parameters.resampling import Resampler
from skysieve.recipes.default import Recipe
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.split import MIN_HELD_OUT, Split, check_calibration
from skysieve.stage import Job, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.resnet import resnet10t
from skysieve.summaries.vmim import Phase, VMIMCompressor, VMIMModel
from skysieve.training.loop import Epochs, Schedule

SUMMARIES, BATCH, WEIGHT_DECAY = 40, 100, 1e-5
EPOCHS = {"compressor": 300, "evidence": 100}


def maf(features: int, context: int) -> nn.Module:
    flow: nn.Module = zuko.flows.MAF(features, context, transforms=8, hidden_features=[256] * 3)
    return flow


def peak_rates(gas: bool, smoothed: bool) -> dict[str, float]:
    """The paper's learning rates for Mgas, or else those for Mtot."""
    return {"compressor": 7e-5 if gas or not smoothed else 1e-4, "evidence": 5e-3 if gas else 7e-3}


class ResNetWithMAF(VMIMModel):
    """t = F(standardised log10 of the smoothed map, k_s), and q(theta | t), which lacks k_s."""

    offset: Tensor
    mean: Tensor
    std: Tensor
    trains_in_bfloat16 = False
    """Only the convolutions do. Every score and posterior is in float32."""

    def __init__(self, channels: int, parameters: int, smoothed: bool) -> None:
        super().__init__()
        self.smoothed = smoothed
        self.network = resnet10t(channels + smoothed, SUMMARIES)
        self.flow = maf(parameters, SUMMARIES)
        for name in ("offset", "mean", "std"):
            self.register_buffer(name, torch.ones(channels, 1, 1, dtype=torch.float64))

    def fit_scaling(self, fields: Fields, rows: np.ndarray) -> None:
        """From unsmoothed maps. One with zeros is raised by 1, or by its least value if smaller."""
        least, zeros, axes = np.ones(self.offset.shape), np.zeros(self.offset.shape), (0, 2, 3)
        for part in fields.batches("finding the maps' range", rows):
            x = fields.read(part)
            if x.min() < 0:
                raise InputError(
                    f"The preset takes logarithms, but {fields.source} has negative values in "
                    f"field {part[x.min((1, 2, 3)).argmin()]}. Remove `preset`."
                )
            least = np.minimum(least, x.min(axes, initial=1, where=x > 0, keepdims=True)[0])
            zeros += (x == 0).any(axes, keepdims=True)[0]
        offset, sums = least * (zeros > 0), np.zeros((2, *least.shape))
        for part in fields.batches("standardising the maps", rows):
            y = np.log10(fields.read(part) + offset)
            sums += len(part) / len(rows) * np.mean([y, y * y], axis=(1, 3, 4))[..., None, None]
        spread = np.sqrt(np.maximum(sums[1] - sums[0] ** 2, 1e-12))
        self.offset, self.mean, self.std = beside(
            self, *map(torch.tensor, (offset, sums[0], spread))
        )

    def forward(self, linear: Tensor, g: Tensor | None, context: Tensor) -> Tensor:
        assert g is not None
        if self.smoothed:
            g = torch.cat([g, context[..., None, None].expand(-1, 1, *g.shape[2:])], dim=1)
        lower = self.trains_in_bfloat16 and self.training
        with torch.autocast(g.device.type, torch.bfloat16) if lower else nullcontext():
            h = self.network[:-3](g)
        t: Tensor = self.network[-3:](h.float())
        return t

    def log_prob(self, u: Tensor, t: Tensor, context: Tensor) -> Tensor:
        u, t = beside(self, u.float(), t)
        log_q: Tensor = self.flow(t).log_prob(u)
        return log_q


class ResNetCompressor(VMIMCompressor):
    """Sections 2.1 and 3.1.2. Each map gets a fresh k_s, turn and flip in every epoch."""

    size, is_slow = SUMMARIES, True
    model: ResNetWithMAF

    def __init__(self, linear: LinearCompression) -> None:
        super().__init__(linear)
        design, self.inputs = self.design, list[Stage]()  # it uses no fixed statistics
        self.geometry = design.cuts.geometry
        with seeded_torch(design.seed, "initial weights"):
            self.model = ResNetWithMAF(design.channels, linear.d, design.any_scale).eval()

    def settings(self, job: Job) -> list[Any]:
        simulations, design = job.simulations, self.design
        data = [simulations.digest, simulations.theta, simulations.weights, simulations.groups]
        model = [design.geometry, design.any_scale, design.priors, design.seed]
        training = job.config.training.model_dump(exclude={"device"})
        return [data, model, training, self.phase(job, "compressor").schedule.learning_rate]

    def context(self, cut: np.ndarray) -> Tensor:
        """log10 k_s / log10 45, shape (n, 1). No smoothing counts as the finest scale."""
        _, finest = self.geometry.scale_range or (1.0, 1.0)
        return self.geometry.tensor(np.log(45 * np.minimum(cut / finest, 1)) / math.log(45)).float()

    def linear_input(self, data: FieldSet, cut: np.ndarray) -> Tensor:
        return torch.empty(len(data), 0)

    def network_input(self, x: Tensor, cut: np.ndarray) -> Tensor:
        """Raw maps (n, channels, N, N), smoothed first and transformed after."""
        x = self.geometry.cut(x, self.geometry.tensor(cut.copy()).expand(x.shape[:2]))
        model = self.model
        g = ((x + model.offset).clamp(min=1e-300).log10() - model.mean) / model.std
        return g.clamp(-100, 100).float()

    def training_input(self, x: Tensor, cut: np.ndarray, rng: np.random.Generator) -> Tensor:
        pairs = zip(self.network_input(x, cut), rng.integers(8, size=len(x)).tolist(), strict=True)
        return torch.stack([(g.mT if n > 3 else g).rot90(n, (1, 2)) for g, n in pairs])

    def targets(self, theta: np.ndarray) -> np.ndarray:
        centre, half = limits(self.design.prior)
        return np.asarray((theta - centre) / half)

    def training_weights(self, simulations: Simulations) -> np.ndarray:
        return simulations.weights

    def draw_cuts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        if not (self.design.any_scale and (ends := self.geometry.scale_range)):
            return np.full((n, 1), np.inf)
        return np.asarray(ends[0] * (ends[1] / ends[0]) ** rng.random((n, 1)))

    def draw_rows(self, pool: Resampler, n: int, rng: np.random.Generator, step: int) -> np.ndarray:
        epoch, at = divmod(step, max(1, len(pool.rows) // n))
        order = stream(self.design.seed, "epoch", epoch).permutation(
            pool.systematic(len(pool.rows))
        )
        return order[at * n :][:n]

    def phase(self, job: Job, name: str) -> Phase:
        """The training of the "compressor" or of the "evidence"."""
        split, settings = job.simulations.split, job.config.simulations
        gas = isinstance(settings, Camels) and [f.lower() for f in settings.fields] == ["mgas"]
        batch = job.team.batch(job.config.training.batch or BATCH)
        epoch = max(1, len(split.training) // batch)
        rate = peak_rates(gas, self.design.any_scale)[name]
        schedule = Epochs(job.steps or EPOCHS[name] * epoch, rate, WEIGHT_DECAY, epoch)
        return Phase("network", schedule, batch, batch, True, len(split.validation))

    def phases(self, job: Job) -> list[Phase]:
        return [self.phase(job, "compressor")]

    def train(self, job: Job, files: StageFiles) -> dict[str, Any]:
        self.model.fit_scaling(job.simulations.fields, job.simulations.split.training)
        self.model.trains_in_bfloat16 = job.config.training.precision == "auto" and has_bfloat16(
            job.team.device
        )
        return super().train(job, files)

    @torch.no_grad()
    def estimate(self, t: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """Where the MAF sends zero noise."""
        (context,), (centre, half) = beside(self.model, torch.tensor(t)), limits(self.design.prior)
        v = self.model.flow(context).transform.inv(context.new_zeros(len(t), len(half)))
        return self.design.frame.standardise(centre + half * v.nan_to_num().numpy(force=True))

    @property
    def likelihood_size(self) -> int:
        return self.linear.d

    def for_likelihood(
        self, t: np.ndarray, cut: np.ndarray, noise: np.ndarray | None = None
    ) -> np.ndarray:
        return self.estimate(t, cut).clip(-30, 30)


class EstimateLikelihood(NLE):
    """The paper has none. It gives fields together, and other priors, from the MAF's estimates."""

    has_learning_curve = False


class MAFPosterior(NPEorNLE):
    likelihood_kind, route, draws = EstimateLikelihood, "flow", 100
    compressor: ResNetCompressor

    def wanted(self, job: Job) -> str:
        return "flow"

    def by_flow(
        self, t: np.ndarray, cut: np.ndarray, folds: np.ndarray, power: np.ndarray | None = None
    ) -> FoldedPosterior:
        model = self.compressor.model
        return FoldedPosterior(self.design.prior, cut, model.flow, *beside(model, torch.tensor(t)))


class MAFEvidence(FlowEvidence):
    """Section 2.2: p(t | k_s), trained on fresh draws through the frozen compressor."""

    distributed = True
    compressor: ResNetCompressor

    def new_flow(self) -> nn.Module:
        return maf(SUMMARIES, 1)

    def context(self, cut: np.ndarray) -> Tensor:
        return self.compressor.context(cut)

    def training(self, job: Job) -> tuple[Examples, Tensor, Schedule]:
        phase = self.compressor.phase(job, "evidence")
        chunks = self.compressor.batches(job, phase, "training the evidence")

        def examples(rng: np.random.Generator, step: int) -> Iterator[tuple[Tensor, Tensor]]:
            for (_, linear, g, context), _ in chunks(rng, step):
                with torch.no_grad():
                    t = self.compressor.model(linear, g, context)
                yield t, context

        return examples, self.summaries(job.simulations.validation), phase.schedule


class CamelsPaper(Recipe):
    compressor, estimator, tests = ResNetCompressor, MAFPosterior, (MAFEvidence,)
    together, geometries, has_anomaly_map = JointScores, ("box",), False
    marginalises_systematics = False

    def design(self, design: Design) -> Design:
        if own := design.own.summaries:
            raise InputError(f"{design.preset} does not support your own {own[0]}.")
        if design.prior.is_constrained:
            raise InputError(
                f"{design.preset} needs simulations that fill the prior's box, and these leave "
                "corners empty. Narrow the priors, or remove `preset`."
            )
        geometry = design.geometry | {"gaussian": True}
        return replace(design, geometry=geometry, simulated=design.priors, baseline=False)

    def split(self, config: Config, groups: np.ndarray, weights: np.ndarray) -> Split:
        """90/5/5 with the authors' shuffle, but with enough held out for a 5% test."""
        order = np.random.default_rng(1).permutation(np.flatnonzero(weights > 0))
        held = max(len(order) // 20, MIN_HELD_OUT)
        return check_calibration(Split.of(groups, order, held, held), groups, weights)


class CamelsPaperUnsmoothed(CamelsPaper):
    """Appendix A: no smoothing, and so no scale but `inf`."""

    def design(self, design: Design) -> Design:
        return replace(super().design(design), any_scale=False)

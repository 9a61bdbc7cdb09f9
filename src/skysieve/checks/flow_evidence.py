"""The evidence test with a normalising flow, as in Akhmetzhanova et al. 2025, section 2.2."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import zuko
from torch import Tensor, nn
from torch.distributions import AffineTransform

from skysieve.checks.goodness import EVIDENCE
from skysieve.checks.test import Test
from skysieve.devices import beside
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.compressor import Compressor
from skysieve.summaries.heads import start_at_identity
from skysieve.training.loop import Schedule, fit

BATCH, VALIDATION_FIELDS = 256, 2000
JITTER = 0.03
"""Noise added in training, in units of each summary's spread. The summaries outnumber the
parameters, so they lie near a surface, and the density across it would otherwise be unbounded."""

Examples = Callable[[np.random.Generator, int], Iterator[tuple[Tensor, Tensor]]]
"""For a training step, summaries and their cuts' contexts."""


class StandardisedMAF(nn.Module):
    """A masked autoregressive flow p(t | context), on summaries scaled to unit variance."""

    mean: Tensor
    spread: Tensor

    def __init__(self, summaries: int, context: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(summaries))
        self.register_buffer("spread", torch.ones(summaries))
        self.flow = zuko.flows.MAF(
            summaries, context, transforms=4, hidden_features=[64, 64], activation=nn.SiLU
        )
        start_at_identity(self.flow)

    def forward(self, context: Tensor) -> zuko.distributions.NormalizingFlow:
        scaling = AffineTransform(self.mean, self.spread, event_dim=1).inv
        return zuko.distributions.NormalizingFlow(scaling, self.flow(context))


class FlowEvidence(Test):
    """Its score is -log p(t | cut), from a flow that is fitted to the training summaries."""

    name = "evidence"

    def __init__(self, compressor: Compressor) -> None:
        super().__init__(compressor)
        self.columns = [EVIDENCE]
        with seeded_torch(self.design.seed, "evidence's initial weights"):
            self.flow = self.new_flow()

    def new_flow(self) -> nn.Module:
        return StandardisedMAF(self.compressor.size, self.statistics.context_size)

    def context(self, cut: np.ndarray) -> Tensor:
        return self.statistics.context(cut)

    def summaries(self, data: FieldSet) -> Tensor:
        """Shape (n, n_scales, size)."""
        return torch.tensor(self.compressor.at_rungs(data)[..., : self.compressor.size])

    def training(self, job: Job) -> tuple[Examples, Tensor, Schedule]:
        """The training examples, the validation summaries at the rungs, and the schedule."""
        t = self.summaries(self.statistics.training_set(job.simulations))
        spread, mean = torch.std_mean(t.flatten(0, 1), dim=0)
        spread, contexts = spread + 1e-3 * spread.max() + 1e-6, self.context(self.design.cuts.rungs)
        self.flow.load_state_dict({"mean": mean, "spread": spread}, strict=False)

        def jittered(t: Tensor, rng: np.random.Generator) -> Tensor:
            return t + JITTER * spread * torch.from_numpy(rng.standard_normal(t.shape)).float()

        def examples(rng: np.random.Generator, step: int) -> Iterator[tuple[Tensor, Tensor]]:
            rows, rungs = rng.integers(len(t), size=BATCH), rng.integers(len(contexts), size=BATCH)
            yield jittered(t[rows, rungs], rng), contexts[rungs]

        held = self.summaries(job.simulations.validation)
        held = held[:: -(-len(held) // VALIDATION_FIELDS)]
        rng = stream(self.design.seed, "evidence validation")
        return examples, jittered(held, rng), Schedule(job.steps or 1500, 5e-3)

    def _log_prob(self, flow: nn.Module, t: Tensor, context: Tensor | None = None) -> Tensor:
        """Without a `context`, t (n, n_scales, size) is at the rungs."""
        if context is None:
            context = self.context(self.design.cuts.rungs).expand(len(t), -1, -1)
        t, context = beside(flow, t, context)
        log_p: Tensor = flow(context).log_prob(t)
        return log_p

    def fit(self, job: Job, files: StageFiles) -> Notes:
        examples, held, schedule = self.training(job)
        team = job.team

        def loss(flow: nn.Module, rng: np.random.Generator, step: int) -> Tensor:
            return -torch.cat([self._log_prob(flow, *pair) for pair in examples(rng, step)]).mean()

        def validate(flow: nn.Module) -> float:
            # Clipped, so that one stray field does not choose the checkpoint.
            log_p = self._log_prob(flow, held).nan_to_num(-torch.inf)
            return -team.mean([log_p.clamp(min=log_p.median() - 100).nan_to_num().mean().item()])[0]

        history = fit(
            self.flow,
            loss,
            validate,
            schedule,
            seed=self.design.seed,
            stage="training the evidence",
            checkpoint=files.checkpoints / "evidence.safetensors",
            team=team,
        )
        if team.leads:
            files.write_weights("evidence", self.flow)
        return {"histories": {"evidence": history}}

    def load(self, files: StageFiles) -> None:
        files.read_weights("evidence", self.flow)

    @torch.no_grad()
    def scores(self, data: FieldSet) -> np.ndarray:
        return -self._log_prob(self.flow, self.summaries(data)).numpy(force=True)[..., None]

"""Training of the evidence flow, p(t | cut)."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from skysieve.inference.flows import EvidenceFlow
from skysieve.streams import stream
from skysieve.training.loop import Schedule, fit

JITTER = 0.03
"""Noise added in training, in units of each summary's spread. The summaries outnumber the
parameters, so they lie near a surface, and the density across it would otherwise be unbounded."""


def train_evidence(
    flow: EvidenceFlow,
    training: Tensor,
    validation: Tensor,
    codes: Tensor,
    steps: int | None,
    seed: int,
    checkpoint: Path,
) -> np.ndarray:
    """Fit to summaries (n, n_cuts, summaries) at the cuts with `codes`. Returns the history."""
    spread, mean = torch.std_mean(training.flatten(0, 1), dim=0)
    flow.mean.copy_(mean)
    flow.spread.copy_(spread := spread + 1e-3 * spread.max() + 1e-6)

    def jittered(t: Tensor, rng: np.random.Generator) -> Tensor:
        return t + JITTER * spread * torch.from_numpy(rng.standard_normal(t.shape)).float()

    def loss(flow: EvidenceFlow, rng: np.random.Generator, step: int) -> Tensor:
        rows, cut = rng.integers(len(training), size=256), rng.integers(len(codes), size=256)
        return -flow.log_prob(jittered(training[rows, cut], rng), codes[cut]).mean()

    held = jittered(validation[:: -(-len(validation) // 2000)], stream(seed, "evidence validation"))

    def validate(flow: EvidenceFlow) -> float:
        # Clipped, so that one stray field does not choose the checkpoint.
        return -flow.log_prob(held, codes.expand(len(held), -1, -1)).clamp(min=-100).mean().item()

    schedule = Schedule(steps or 1500, 5e-3)
    stage = "training the evidence"
    return fit(flow, loss, validate, schedule, seed=seed, stage=stage, checkpoint=checkpoint)

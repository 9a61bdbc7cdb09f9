"""The default model of release 0.1.0, as far as its stored runs need it. It is never trained.

Its posterior flow has no equivalent today. All else is converted as it is read.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import zuko
from torch import Tensor, nn
from torch.special import ndtri

from skysieve.checks.bootstrap import Allowances
from skysieve.checks.flow_evidence import FlowEvidence
from skysieve.checks.goodness_test import GoodnessOfFitTest, ProbeTest
from skysieve.devices import beside
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.likelihood import Likelihood
from skysieve.inference.nle import NLE
from skysieve.inference.npe_or_nle import NPEorNLE, Recalibrations
from skysieve.inference.posterior import Posterior
from skysieve.inference.recalibration import Recalibration, terms_of
from skysieve.parameters.priors import Prior
from skysieve.recipes.default import BASELINE, Recipe, is_two_point
from skysieve.simulations.field_set import FieldSet
from skysieve.store.stage_files import StageFiles
from skysieve.summaries.compressor import JITTER, is_short_vector
from skysieve.summaries.cross_fitted import MAX_JITTERED
from skysieve.summaries.heads import log_mass, log_normal, near, truncated_quantile
from skysieve.summaries.hybrid import HybridCompressor, Summariser, SummariserWithHead
from skysieve.summaries.leakage import MaskCoupling
from skysieve.summaries.linear import LinearCompression

ALLOWANCES = Allowances(apart=0.3, scatter=0.1, margin=1.5)
"""Its null for fields together had these, for presets too."""

CHUNK = 2**15
"""The points that the flow takes at once."""


class PosteriorFlow(nn.Module):
    """q(u | c) on the box |u_i| <= edges_i, which it cannot leave. c is the summaries and the cut.

    A spline flow in z is followed by an autoregressive truncated-normal map,
    Phi(z_i) = TruncatedNormalCDF(u_i; m_i, sigma_i), m_i = t_i + sum_{j<i} A_ij (u_j - t_j).
    That map alone is close to a Gaussian likelihood times a flat prior, so the splines learn only
    what is left, and the first summaries t_i come to estimate the parameters.
    """

    edges: Tensor

    def __init__(self, edges: np.ndarray, summaries: int, context: int) -> None:
        super().__init__()
        d, self.summaries = len(edges), summaries
        self.register_buffer("edges", torch.tensor(edges, dtype=torch.float64))
        self.shape = zuko.nn.MLP(summaries + context, d + d * d, [64, 64], activation=nn.SiLU)
        self.splines = zuko.flows.NSF(
            d, summaries + context, transforms=2, hidden_features=[64, 64], activation=nn.SiLU
        )
        self.widening = nn.Linear(context, d)

    def forward(self, c: Tensor) -> "TruncatedFlow":
        (c,), d = beside(self, c), len(self.edges)
        out = self.shape(c)
        log_sigma = (2 * out[:, :d]).clamp(-12, 3) + self.widening(c[:, self.summaries :])
        slopes = out[:, d:].unflatten(-1, (d, d)).tril(-1)
        gaussian = c[:, :d].double(), log_sigma.double().exp(), slopes.double()
        return TruncatedFlow(self.splines(c), *gaussian, self.edges)


@dataclass(frozen=True)
class TruncatedFlow:
    """The distribution that a `PosteriorFlow` gives for n conditions. It computes in float64."""

    splines: zuko.distributions.NormalizingFlow
    centre: Tensor
    sigma: Tensor
    """(n, d) each parameter's width, given those before it."""
    slopes: Tensor
    """(n, d, d) the matrix A."""
    edges: Tensor

    def log_prob(self, u: Tensor) -> Tensor:
        """Shape (n,), for standardised parameters u (n, d)."""
        edges, sigma = self.edges, self.sigma
        u = u.to(edges).clamp(-edges, edges)
        m = near(self.centre + (self.slopes @ (u - self.centre)[..., None])[..., 0], sigma, edges)
        a, y, b = (-edges - m) / sigma, (u - m) / sigma, (edges - m) / sigma
        mass, below, above = log_mass(torch.stack([a, a, y]), torch.stack([b, y, b]))
        # The splines act on |z| < 5 alone, so beyond 1e-9 the tail's exact z does not matter.
        tail = ndtri((torch.minimum(below, above) - mass).exp().clamp(min=1e-9))
        z = torch.where(below < above, tail, -tail).float()
        correction: Tensor = self.splines.log_prob(z) - log_normal(z).sum(-1)
        return (log_normal(y) - sigma.log() - mass).sum(-1) + correction

    def from_noise(self, noise: Tensor) -> Tensor:
        """Draws u (n, d), from standard normal `noise` (n, d)."""
        z = self.splines.transform.inv(noise.to(self.edges).float()).double()
        u = self.centre.clone()
        for i, edge in enumerate(self.edges):
            s = self.sigma[:, i]
            m = near(self.centre[:, i] + (self.slopes[:, i] * (u - self.centre)).sum(-1), s, edge)
            y = truncated_quantile((-edge - m) / s, (edge - m) / s, z[:, i])
            u[:, i] = (m + s * y).clamp(-edge, edge)
        return u

    @property
    def mean(self) -> Tensor:
        """A stand-in (n, d) that needs no draws: where the flow sends zero noise."""
        return self.from_noise(torch.zeros_like(self.centre))


class FlowPosterior(Posterior):
    """Posteriors read off the amortised flow, given each one's summaries and cut `c`.

    The flow works in the coordinates of `frame`, the simulations' own distribution. That is the
    prior, except that its edges are estimated. Where it overshoots the prior, the excess is folded
    back. Where it stops short, its last stretch is doubled in length to fill the gap.
    """

    def __init__(
        self, prior: Prior, cut: np.ndarray, flow: PosteriorFlow, c: Tensor, frame: Prior
    ) -> None:
        super().__init__(prior, cut)
        self.flow, self.c, self.frame = flow, c, frame
        self.low, self.high = prior.physical(np.stack([-prior.edges, prior.edges]))
        self.frame_low, self.frame_high = frame.physical(np.stack([-frame.edges, frame.edges]))
        bounded = np.isfinite([marginal.support for marginal in prior.marginals.values()]).T
        gaps = bounded * np.array([self.frame_low - self.low, self.high - self.frame_high])
        self.unstretched = (
            np.where(gaps[0] > 0, self.frame_low + gaps[0], -np.inf),
            np.where(gaps[1] > 0, self.frame_high - gaps[1], np.inf),
        )

    @torch.no_grad()
    def _apply(self, method: Callable[..., Tensor], x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """One of the flow's methods, in chunks, on points x (m, d) of the observations `rows`."""
        chunks = zip(torch.tensor(x).split(CHUNK), torch.tensor(rows).split(CHUNK), strict=True)
        parts = [method(self.flow(self.c[row]), part).cpu() for part, row in chunks]
        return torch.cat(parts).numpy()

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(self) * size, len(self.prior.names)))
        rows = np.arange(len(self)).repeat(size)
        theta = self.frame.physical(self._apply(TruncatedFlow.from_noise, noise, rows))
        theta = 2 * theta - theta.clip(*self.unstretched)
        theta = (2 * theta.clip(self.low, self.high) - theta).clip(self.low, self.high)
        u = self.prior.standardise(theta).clip(-self.prior.edges, self.prior.edges)
        return u.reshape(len(self), size, -1)

    def _images(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points theta (m, d) and their mirror images in the frame, and each one's row of theta."""
        origins = np.arange(len(theta))
        for i in range(len(self.prior.names)):
            below, above = theta.copy(), theta.copy()
            below[:, i] = 2 * self.low[i] - theta[:, i]
            above[:, i] = 2 * self.high[i] - theta[:, i]
            low, high = below[:, i] > self.frame_low[i], above[:, i] < self.frame_high[i]
            theta = np.vstack([theta, below[low], above[high]])
            origins = np.concatenate([origins, origins[low], origins[high]])
        return theta, origins

    def log_density(self, u: np.ndarray) -> np.ndarray:
        theta = self.prior.physical(np.concatenate(u))
        excess = theta - theta.clip(*self.unstretched)
        images, origins = self._images(theta - excess / 2)
        each = self._apply(
            TruncatedFlow.log_prob, self.frame.standardise(images), origins // u.shape[1]
        )
        log_q = np.full(len(theta), -np.inf)
        each = np.where(
            self.frame.contains(images), each + self.frame.log_jacobian(images), -np.inf
        )
        np.logaddexp.at(log_q, origins, each)
        log_q -= np.log(2) * np.count_nonzero(excess, axis=1) + self.prior.log_jacobian(theta)
        return log_q.reshape(u.shape[:2])


class ReleasedCompressor(HybridCompressor):
    def new_model(self) -> SummariserWithHead:
        self.size, self.passes_entries = 2 * self.linear.d + 2, is_short_vector(self.design)
        summariser = Summariser(self.linear, self.uses_statistics, self.network, self.size)
        head = PosteriorFlow(self.design.frame.edges, self.size, self.statistics.context_size)
        return SummariserWithHead(summariser, head)

    def compress(self, data: FieldSet, cuts: np.ndarray) -> np.ndarray:
        return self.with_entries(super().compress(data, cuts), data, cuts)

    @property
    def likelihood_size(self) -> int:
        return self.linear.d

    @torch.no_grad()
    def for_likelihood(
        self, t: np.ndarray, cut: np.ndarray, noise: np.ndarray | None = None
    ) -> np.ndarray:
        if noise is None:
            return t[:, : self.linear.d]
        q = self.model.flow(self.conditions(t, cut))
        mixing = np.eye(self.linear.d) - q.slopes.numpy(force=True)
        scaled = q.sigma.clamp(max=MAX_JITTERED).numpy(force=True) * noise
        return t[:, : self.linear.d] + JITTER * np.linalg.solve(mixing, scaled[..., None])[..., 0]


class MeanLikelihood(Likelihood):
    def pooled(self, log_p: Tensor) -> Tensor:
        return log_p.logsumexp(0) - np.log(len(log_p))


class ReleasedLikelihood(NLE):
    members, pooling = 4, MeanLikelihood


class ReleasedEstimator(NPEorNLE):
    """Its one likelihood was tempered on the NLE route alone, and never for fields together."""

    likelihood_kind, is_cross_fitted, of_together = ReleasedLikelihood, False, None
    compressor: ReleasedCompressor

    def terms(self, cut: np.ndarray) -> np.ndarray:
        return terms_of(cut, self.compressor.statistics.context(cut).numpy(), (0.15, 0.05))

    def load(self, files: StageFiles) -> None:
        super().load(files)
        if self.route == "likelihood":
            tempering = Recalibration.given(files.read("tempering", np.ndarray))
            self.recalibrations = Recalibrations(likelihood=tempering)

    def by_flow(
        self, t: np.ndarray, cut: np.ndarray, folds: np.ndarray, power: np.ndarray | None = None
    ) -> Posterior:
        flow, c = self.compressor.model.flow, self.compressor.conditions(t, cut)
        assert isinstance(flow, PosteriorFlow)
        return FlowPosterior(self.design.prior, cut, flow, c, self.design.frame)


class Released(Recipe):
    compressor, estimator = ReleasedCompressor, ReleasedEstimator
    tests = (FlowEvidence, GoodnessOfFitTest, ProbeTest)

    def baseline(self, coupling: MaskCoupling, main: PosteriorEstimator) -> PosteriorEstimator:
        linear = LinearCompression(coupling.statistics, coupling, is_two_point, BASELINE)
        return ReleasedEstimator(ReleasedCompressor(linear, two_point=True), main)

"""Heads: the posteriors q(u | t, cut) that VMIM trains together with a compressor.

They are called as zuko's flows are: `head(c).log_prob(u)`.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import zuko
from torch import Tensor, nn
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal
from torch.nn import functional as F
from torch.special import log_ndtr, ndtri

from skysieve.devices import beside, like

GAUSSIANS = 4
MAX_OVERSHOOT = 6.0
"""How many sigmas outside the prior a Gaussian's centre may lie. Keeps its mass representable."""


def _log_normal(z: Tensor) -> Tensor:
    return -(z**2 + math.log(2 * math.pi)) / 2


def _ndtr(z: Tensor) -> Tensor:
    # torch.special.ndtr goes through erf, and so returns 0 below about -8.
    return torch.erfc(-z / math.sqrt(2)) / 2


def _log_mass(a: Tensor, b: Tensor) -> Tensor:
    """log(Phi(b) - Phi(a)) for a < b, taken in the lower tail, where it is accurate."""
    flip = a + b > 0
    a, b = torch.where(flip, -b, a), torch.where(flip, -a, b)
    upper = log_ndtr(b)
    return upper + torch.log(-torch.expm1((log_ndtr(a) - upper).clamp(max=-1e-14)))


def _near(m: Tensor, sigma: Tensor, edge: Tensor) -> Tensor:
    reach = edge + MAX_OVERSHOOT * sigma
    return torch.clamp(m, -reach, reach)


def start_at_identity(flow: nn.Module) -> None:
    """Zero the last layer of each of a zuko flow's conditioners."""
    for name, module in flow.named_modules():
        if name.endswith("hyper"):
            last = list(module.children())[-1]
            for weight in last.parameters():
                nn.init.zeros_(weight)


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
        nn.init.zeros_(self.shape[-1].weight)
        nn.init.zeros_(self.shape[-1].bias)
        self.splines = zuko.flows.NSF(
            d, summaries + context, transforms=2, hidden_features=[64, 64], activation=nn.SiLU
        )
        start_at_identity(self.splines)
        # log sigma grows by widening(cut). It is fitted on the validation set, after training.
        self.widening = nn.Linear(context, d).requires_grad_(False)
        nn.init.zeros_(self.widening.weight)
        nn.init.zeros_(self.widening.bias)

    def forward(self, c: Tensor, widen: float = 0.0) -> "TruncatedFlow":
        """`widen` is added to the log widths."""
        (c,), d = beside(self, c), len(self.edges)
        out = self.shape(c)
        log_sigma = (2 * out[:, :d]).clamp(-12, 3) + self.widening(c[:, self.summaries :]) + widen
        slopes = out[:, d:].unflatten(-1, (d, d)).tril(-1)
        gaussian = c[:, :d].double(), log_sigma.double().exp(), slopes.double()
        return TruncatedFlow(self.splines(c), *gaussian, self.edges)

    def fit_widening(self, u: Tensor, c: Tensor, independent: float) -> None:
        """Rescale the widths to the errors made on validation fields, worth `independent` ones.

        One common factor is free. A Gaussian prior holds back its variation with the parameter and
        the cut, which a small validation set would otherwise fill with noise.
        """
        layer = self.widening.requires_grad_(True)
        weights = [layer.weight, layer.bias]
        optimiser = torch.optim.LBFGS(weights, max_iter=25, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            spread = (layer.weight**2).sum() / 0.02**2 + layer.bias.var(correction=0) / 0.03**2
            value: Tensor = -self(c).log_prob(u).mean() + spread / (2 * independent)
            layer.weight.grad, layer.bias.grad = torch.autograd.grad(value, weights)
            return value.detach()

        optimiser.step(objective)
        layer.requires_grad_(False)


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
        m = _near(self.centre + (self.slopes @ (u - self.centre)[..., None])[..., 0], sigma, edges)
        a, y, b = (-edges - m) / sigma, (u - m) / sigma, (edges - m) / sigma
        log_mass, below, above = _log_mass(torch.stack([a, a, y]), torch.stack([b, y, b]))
        # The splines act on |z| < 5 alone, so beyond 1e-9 the tail's exact z does not matter.
        tail = ndtri((torch.minimum(below, above) - log_mass).exp().clamp(min=1e-9))
        z = torch.where(below < above, tail, -tail).float()
        correction: Tensor = self.splines.log_prob(z) - _log_normal(z).sum(-1)
        return (_log_normal(y) - sigma.log() - log_mass).sum(-1) + correction

    def from_noise(self, noise: Tensor) -> Tensor:
        """Draws u (n, d), from standard normal `noise` (n, d)."""
        z = self.splines.transform.inv(noise.to(self.edges).float()).double()
        u = self.centre.clone()
        for i, edge in enumerate(self.edges):
            s = self.sigma[:, i]
            m = _near(self.centre[:, i] + (self.slopes[:, i] * (u - self.centre)).sum(-1), s, edge)
            a, b = (-edge - m) / s, (edge - m) / s
            mass = _log_mass(a, b).exp()
            below, above = _ndtr(a) + mass * _ndtr(z[:, i]), _ndtr(-b) + mass * _ndtr(-z[:, i])
            y = torch.where(below < above, ndtri(below), -ndtri(above))
            u[:, i] = (m + s * y).clamp(-edge, edge)
        return u

    @property
    def mean(self) -> Tensor:
        """A stand-in (n, d) that needs no draws: where the flow sends zero noise."""
        return self.from_noise(torch.zeros_like(self.centre))

    def offsets(self, noise: Tensor) -> Tensor:
        """Offsets (n, d) with the covariance of its Gaussian, from standard normal `noise`.

        The widths are capped: a weakly measured parameter's estimate scatters by far less.
        """
        mixing = torch.ones_like(self.edges).diag() - self.slopes
        scaled = self.sigma.clamp(max=0.35) * noise.to(self.edges)
        offsets: Tensor = torch.linalg.solve_triangular(mixing, scaled[..., None], upper=False)
        return offsets[..., 0].float()


class MixtureHead(nn.Module):
    """q(u | c): four Gaussians, with an MLP each for the weights, means and Cholesky roots."""

    def __init__(self, parameters: int, summaries: int, context: int) -> None:
        super().__init__()
        self.d = parameters
        self.parts = nn.ModuleList(
            zuko.nn.MLP(summaries + context, GAUSSIANS * size, [128, 128])
            for size in (1, self.d, self.d * (self.d + 1) // 2)
        )

    def forward(self, c: Tensor, widen: float = 0.0) -> MixtureSameFamily:
        (x,) = beside(self, c)
        logits, means, entries = (part(x).unflatten(-1, (GAUSSIANS, -1)) for part in self.parts)
        roots = x.new_zeros(*means.shape, self.d)
        (i, j) = like(x, np.array(np.tril_indices(self.d)))
        roots[..., i, j] = torch.where(i == j, F.softplus(entries) + 1e-4, entries)
        normals = MultivariateNormal(means, scale_tril=roots * math.exp(widen), validate_args=False)
        weights = Categorical(logits=logits[..., 0], validate_args=False)
        return MixtureSameFamily(weights, normals, validate_args=False)

"""Heads: networks that give a posterior q(u | c), from summaries and a cut."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import zuko
from torch import Tensor, nn
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal
from torch.nn import functional as F
from torch.special import log_ndtr, ndtri

from skysieve.devices import beside, like
from skysieve.parameters.priors import NORMAL_EDGE
from skysieve.training.members import MLPs, soft_clip

GAUSSIANS, HIDDEN = 4, 64
MAX_OVERSHOOT = 6.0
"""How many sigmas outside the prior a Gaussian's centre may lie. Keeps its mass representable."""


def log_normal(z: Tensor) -> Tensor:
    return -(z**2 + math.log(2 * math.pi)) / 2


def _ndtr(z: Tensor) -> Tensor:
    # torch.special.ndtr goes through erf, and so returns 0 below about -8.
    return torch.erfc(-z / math.sqrt(2)) / 2


def log_mass(a: Tensor, b: Tensor) -> Tensor:
    """log(Phi(b) - Phi(a)) for a < b, taken in the lower tail, where it is accurate."""
    flip = a + b > 0
    a, b = torch.where(flip, -b, a), torch.where(flip, -a, b)
    upper = log_ndtr(b)
    return upper + torch.log(-torch.expm1((log_ndtr(a) - upper).clamp(max=-1e-14)))


def near(m: Tensor, sigma: Tensor, edge: Tensor) -> Tensor:
    """Centres m, drawn in to `MAX_OVERSHOOT`."""
    reach = edge + MAX_OVERSHOOT * sigma
    return torch.clamp(m, -reach, reach)


def truncated_quantile(a: Tensor, b: Tensor, z: Tensor) -> Tensor:
    """The value of a unit normal between a and b that has the quantile of z in a whole one."""
    mass = log_mass(a, b).exp()
    below, above = _ndtr(a) + mass * _ndtr(z), _ndtr(-b) + mass * _ndtr(-z)
    return torch.where(below < above, ndtri(below), -ndtri(above))


def start_at_identity(flow: nn.Module) -> None:
    """Zero the last layer of each of a zuko flow's conditioners."""
    for name, module in flow.named_modules():
        if name.endswith("hyper"):
            last = list(module.children())[-1]
            for weight in last.parameters():
                nn.init.zeros_(weight)


@dataclass(frozen=True)
class TruncatedMixture:
    """Mixtures of C Gaussians, each truncated to the box |u_i| <= edges_i one parameter at a time.

    In a component, u_i is normal about m_i = centre_i + sum_{j<i} slopes_ij (u_j - centre_j). That
    is close to a Gaussian likelihood times a flat prior, and is smooth up to the prior's edges.
    """

    log_weights: Tensor
    """(..., C)."""
    centre: Tensor
    sigma: Tensor
    """(..., C, d) each parameter's width, given those before it."""
    slopes: Tensor
    """(..., C, d, d)."""
    edges: Tensor

    def changed(self, change: Callable[[Tensor], Tensor]) -> "TruncatedMixture":
        """With `change` applied to each part, along its leading axes."""
        parts = self.log_weights, self.centre, self.sigma, self.slopes
        return TruncatedMixture(*map(change, parts), self.edges)  # type: ignore[call-arg]

    def tempered(self, power: Tensor) -> "TruncatedMixture":
        """With each Gaussian's likelihood raised to `power` (...). A normal prior is left alone."""
        precision = self.sigma**-2
        data = (precision - 1.0 * (self.edges >= NORMAL_EDGE)).clamp(min=0)
        return replace(self, sigma=(precision + (power[..., None, None] - 1) * data).rsqrt())

    def log_prob(self, u: Tensor) -> Tensor:
        """Shape (..., m), for standardised parameters u (..., m, d)."""
        edges, sigma = self.edges.to(self.sigma), self.sigma[..., None, :]
        u, centre = u.clamp(-edges, edges)[..., None, :, :], self.centre[..., None, :]
        m = near(centre + (u - centre) @ self.slopes.mT, sigma, edges)
        mass = log_mass((-edges - m) / sigma, (edges - m) / sigma)
        each = (log_normal((u - m) / sigma) - sigma.log() - mass).sum(-1)
        return (each + self.log_weights[..., None]).logsumexp(-2)

    def from_noise(self, noise: Tensor, picks: Tensor) -> Tensor:
        """Draws (n, m, d) of n mixtures, from normal `noise` alike and uniform `picks` (n, m)."""
        which = torch.searchsorted(self.log_weights.exp().cumsum(1)[:, :-1].contiguous(), picks)
        rows = torch.arange(len(which), device=which.device)[:, None]
        centre = self.centre[rows, which]
        u = centre.clone()
        for i, edge in enumerate(self.edges):
            s, slopes = self.sigma[rows, which, i], self.slopes[rows, which, i]
            m = near(centre[..., i] + (slopes * (u - centre)).sum(-1), s, edge)
            y = truncated_quantile((-edge - m) / s, (edge - m) / s, noise[..., i])
            u[..., i] = (m + s * y).clamp(-edge, edge)
        return u


class TruncatedMDN(nn.Module):
    """An ensemble of mixture density networks. Each starts from a Gaussian, and learns the rest."""

    edges: Tensor
    offsets: Tensor
    lower: Tensor

    def __init__(self, members: int, inputs: int, edges: np.ndarray, components: int) -> None:
        super().__init__()
        self.d, self.components = len(edges), components
        self.register_buffer("edges", torch.tensor(edges, dtype=torch.float64), persistent=False)
        self.register_buffer("lower", torch.tril_indices(self.d, self.d, -1), persistent=False)
        outputs = components * (1 + 2 * self.d + self.lower.shape[1])
        self.mlps = MLPs(members, [inputs, HIDDEN, HIDDEN, outputs])
        # Components that started alike would stay alike.
        offsets = 0.25 * torch.randn(members, 1, components, 2 * self.d)
        self.register_buffer("offsets", offsets - offsets.mean(2, keepdim=True))

    def forward(self, c: Tensor, centre: Tensor, root: Tensor) -> TruncatedMixture:
        """Mixtures (members, n), given c (members, n, inputs), in the dtype of `centre`.

        The Gaussians to start from have `centre` (members, n, d) and covariance root @ root.mT.
        """
        d, out = self.d, self.mlps(soft_clip(c, 10).mT).mT.to(centre.dtype)
        out = out.unflatten(-1, (self.components, -1))
        logits, both, bends = out.tensor_split([1, 1 + 2 * d], -1)
        shift, log_factor = (both + self.offsets).chunk(2, -1)
        sigma, spread = root.diagonal(dim1=-2, dim2=-1), root.norm(dim=-1)
        slopes = (-sigma[..., None] * torch.linalg.inv(root)).tril(-1)[:, :, None]
        slopes = slopes.repeat(1, 1, self.components, 1, 1)
        i, j = self.lower
        slopes[..., i, j] += bends * (sigma[..., i] / spread[..., j])[:, :, None]
        return TruncatedMixture(
            logits[..., 0].log_softmax(-1),
            centre[:, :, None] + shift @ root.mT,
            sigma[:, :, None] * soft_clip(log_factor, 8).exp(),
            slopes,
            self.edges,
        )


class MixtureHead(nn.Module):
    """q(u | c): four Gaussians, with an MLP each for the weights, means and Cholesky roots."""

    def __init__(self, parameters: int, summaries: int, context: int) -> None:
        super().__init__()
        self.d = parameters
        self.parts = nn.ModuleList(
            zuko.nn.MLP(summaries + context, GAUSSIANS * size, [128, 128])
            for size in (1, self.d, self.d * (self.d + 1) // 2)
        )

    def forward(self, c: Tensor) -> MixtureSameFamily:
        (x,) = beside(self, c)
        logits, means, entries = (part(x).unflatten(-1, (GAUSSIANS, -1)) for part in self.parts)
        roots = x.new_zeros(*means.shape, self.d)
        (i, j) = like(x, np.array(np.tril_indices(self.d)))
        roots[..., i, j] = torch.where(i == j, F.softplus(entries) + 1e-4, entries)
        normals = MultivariateNormal(means, scale_tril=roots, validate_args=False)
        weights = Categorical(logits=logits[..., 0], validate_args=False)
        return MixtureSameFamily(weights, normals, validate_args=False)

"""Neural posterior estimation (NPE): posteriors that are read off an amortised flow."""

from collections.abc import Callable, Mapping
from itertools import product

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor, nn

from skysieve.devices import like
from skysieve.inference.posterior import Posterior
from skysieve.parameters.priors import Prior
from skysieve.summaries.heads import PosteriorFlow, TruncatedFlow

CHUNK, WIDE_CHUNK = 2**15, 2**12
"""The points that a flow, or a wide MAF, takes at once."""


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
        noise = rng.standard_normal((len(self) * size, len(self.names)))
        rows = np.arange(len(self)).repeat(size)
        theta = self.frame.physical(self._apply(TruncatedFlow.from_noise, noise, rows))
        theta = 2 * theta - theta.clip(*self.unstretched)
        theta = (2 * theta.clip(self.low, self.high) - theta).clip(self.low, self.high)
        u = self.prior.standardise(theta).clip(-self.prior.edges, self.prior.edges)
        return u.reshape(len(self), size, -1)

    def _images(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points theta (m, d) and their mirror images in the frame, and each one's row of theta."""
        origins = np.arange(len(theta))
        for i in range(len(self.names)):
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


def limits(prior: Prior) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half-width (d,) that map each parameter linearly to [-1, 1]."""
    low, high = prior.physical(np.stack([-prior.edges, prior.edges]))
    return (low + high) / 2, (high - low) / 2


class FoldedPosterior(Posterior):
    """`flow` is a zuko flow on parameters scaled to [-1, 1], given the summaries `t`."""

    def __init__(self, prior: Prior, cut: np.ndarray, flow: nn.Module, t: Tensor) -> None:
        super().__init__(prior, cut)
        self.flow, self.t = flow, t

    @torch.no_grad()
    def _each(self, function: Callable[[Tensor, Tensor], Tensor], x: np.ndarray) -> np.ndarray:
        """function(points, summaries), in chunks, for the points x (n, m, d)."""
        points, rows = like(self.t, x.astype("f4")).flatten(0, 1), torch.arange(x[..., 0].size)
        parts = [function(points[r], self.t[r // x.shape[1]]).cpu() for r in rows.split(WIDE_CHUNK)]
        return torch.cat(parts).unflatten(0, x.shape[:2]).double().numpy()

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(self), size, len(self.names)))
        v = self._each(lambda z, t: self.flow(t).transform.inv(z), noise)
        folded = 1 - np.abs((np.nan_to_num(v) + 1) % 4 - 2)
        centre, half = limits(self.prior)
        return self.prior.standardise(centre + half * folded)

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """The sum of the flow's density over the mirror images of each point.

        There are 3^d. Those in the two parameters nearest to their edges are summed exactly, and
        every other parameter's images add a factor, as if it were independent.
        """
        theta, (centre, half) = self.prior.physical(u), limits(self.prior)
        v = (theta - centre) / half
        nearness = np.argsort(np.argsort(-np.abs(v)))
        exact = min(len(half), 2)

        def log_q(edges: Mapping[int, int]) -> np.ndarray:
            """At the image in edges[j], -1 or 1, of the jth nearest parameter. 0 is no edge."""
            image = v
            for j, edge in edges.items():
                image = np.where(nearness == j, 2 * edge - v, image) if edge else image
            return self._each(lambda p, t: self.flow(t).log_prob(p), image)

        corner = [log_q(dict(enumerate(edges))) for edges in product((0, -1, 1), repeat=exact)]
        total, own = logsumexp(corner, 0), corner[0]
        for j in range(exact, len(half)):
            total += logsumexp([own, log_q({j: -1}), log_q({j: 1})], 0) - own
        return np.asarray(total - np.log(half).sum() - self.prior.log_jacobian(theta))

"""The posterior of a flow that can leave the prior, with the excess folded back at the edges."""

from collections.abc import Callable, Mapping
from itertools import product

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor, nn

from skysieve.devices import like
from skysieve.inference.posterior import Posterior
from skysieve.parameters.priors import Prior

CHUNK = 2**12
"""The points that the flow takes at once."""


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
        parts = [function(points[r], self.t[r // x.shape[1]]).cpu() for r in rows.split(CHUNK)]
        return torch.cat(parts).unflatten(0, x.shape[:2]).double().numpy()

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(self), size, len(self.prior.names)))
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

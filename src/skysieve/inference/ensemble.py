"""An ensemble of autoregressive mixture density networks, evaluated as one batched product.

Inside, the batch is the last axis: the tensors are narrow, and that keeps the work vectorised.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skysieve.devices import like
from skysieve.inference.density import LOG_ROOT_TAU, Batch, Conditional, Density
from skysieve.training.loop import Schedule

EMBEDDING = 8


class MLPs(nn.Module):
    """`count` independent MLPs, on inputs (count, sizes[0], n). They start by returning 0."""

    def __init__(self, count: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(count, b, a) / math.sqrt(a) for a, b in pairwise(sizes)
        )
        self.biases = nn.ParameterList(0.3 * torch.randn(count * b) for b in sizes[1:])
        nn.init.zeros_(self.weights[-1])
        nn.init.zeros_(self.biases[-1])

    def forward(self, x: Tensor, which: slice = slice(None)) -> Tensor:
        for i, (w, b) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(b.view(len(w), -1, 1)[which], w[which], F.silu(x) if i else x)
        return x


def _soft(z: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(z / limit)


def _least_squares(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Coefficients (D, F) for features x (F, n), with weights (D, n) for each row of y (D, n)."""
    rows = []
    for values, w in zip(y.double(), weights.double(), strict=True):
        weighted = x.double() * w
        gram = weighted @ x.double().T
        ridge = (1e-6 * gram.diagonal() + 1e-4 * w.mean() + 1e-12).diag()
        rows.append(torch.linalg.solve(gram + ridge, weighted @ values))
    return torch.stack(rows).float()


class Ensemble(Density):
    """A linear fit, then a Gaussian that a network shapes, then autoregressive mixtures.

    Each layer starts as the identity, and is trained from the result of the one before. So a
    simple density is learned from few examples, and a hard one is still within reach.
    With `paired`, x estimates the first of the `given`, and each is ignored where its x is absent.
    """

    batch = 256
    centre: Tensor
    spread: Tensor
    slope: Tensor
    log_scale: Tensor
    limits: Tensor
    mixed: Tensor
    earlier: Tensor
    below: Tensor
    left: Tensor
    offsets: Tensor

    def __init__(
        self,
        features: int,
        given: int,
        codes: int,
        members: int,
        components: int,
        hidden: int,
        paired: bool = False,
    ) -> None:
        super().__init__()
        d, context = features, given + codes
        self.d, self.given, self.members, self.hidden = d, given, members, hidden
        self.paired = paired
        for name, index in zip(("below", "left"), torch.tril_indices(d, d, -1), strict=True):
            self.register_buffer(name, index, persistent=False)
        self.trunk = MLPs(members, [context, 64, 64, 64, EMBEDDING + 3 * d + len(self.below)])
        self.warp = nn.Parameter(torch.tensor([0.1, 0.0]).repeat_interleave(members * d))
        inputs = d + context + EMBEDDING + 1
        self.first = nn.Parameter(torch.randn(members, d * hidden, inputs) / math.sqrt(context + 2))
        self.mixtures = MLPs(members * d, [hidden, hidden, 3 * components])
        self.register_buffer("offsets", torch.linspace(-0.5, 0.5, components)[:, None], False)
        mask = F.pad(torch.ones(d, d).tril(-1), (0, inputs - d), value=1)
        self.register_buffer("earlier", mask.repeat_interleave(hidden, 0), persistent=False)
        shapes = {
            "centre": (d + context, 1),
            "spread": (d + context, 1),
            "slope": (d, (given + 1) * (codes + 1)),
            "log_scale": (d, codes + 1),
            "limits": (2, d, 1),
            "mixed": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def phases(self, examples: int, steps: int | None) -> dict[str, Schedule]:
        steps = steps or int(np.clip(130 * examples / self.batch, 1000, 8000))
        interval = max(50, steps // 40)
        return {
            "Gaussian": Schedule(steps, 1e-2, 0.05, interval, patience=8),
            "mixture": Schedule(steps, 1e-2, 0.05, interval, patience=5, gain=0.005),
        }

    def enter(self, phase: str) -> None:
        self.mixed.fill_(phase == "mixture")

    def _context(self, at: Conditional) -> Tensor:
        context = ((at.c.mT - self.centre[self.d :]) / self.spread[self.d :]).contiguous()
        if self.paired:
            context[:, : self.d] *= at.kept.mT
        return context

    def _linear_terms(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """The terms of the mean, which has its own slopes for each code, and of the log scale."""
        given, code = (
            F.pad(part, (0, 0, 0, 1), value=1) for part in context.tensor_split([self.given], 1)
        )
        return (given[:, :, None] * code[:, None]).flatten(1, 2), code

    @torch.no_grad()
    def start(self, batch: Batch) -> None:
        at = self(batch.c, batch.kept)
        kept, context, examples = at.kept[0].T.float(), at.c[0].T, batch.x.to(at.c.device)
        values = torch.cat([examples[0].T, context])
        w = F.pad(kept, (0, 0, 0, len(context)), value=1)
        count = w.sum(1, keepdim=True).clamp(min=1)
        self.centre.copy_((w.double() * values).sum(1, keepdim=True) / count)
        spread = ((w * (values - self.centre) ** 2).sum(1, keepdim=True) / count).sqrt()
        self.spread.copy_(torch.where(spread > 1e-6, spread, 1))
        self.spread[self.d + self.given :] = 1  # a rare code would else be a huge one
        x = self._warped(examples[:, None])[0][0, :, 0]
        terms, code = (part[0] for part in self._linear_terms(self._context(at)))
        scale = torch.ones_like(x)
        for _ in range(3):
            self.slope.copy_(_least_squares(terms, x, kept / scale**2))
            r = (x - self.slope @ terms).abs() / scale
            typical = (r * kept).sum(1, keepdim=True) / count[: self.d]
            self.log_scale += _least_squares(code, (r + 0.5 * typical + 1e-6).log(), kept)
            scale = (self.log_scale @ code).clamp(-9, 3).exp()
        r = (x - self.slope @ terms) / scale * kept
        covariance = (r @ r.T / (count @ count.T)[: self.d, : self.d].sqrt()).double()
        rms = covariance.diagonal().sqrt().clamp(min=1e-3)
        self.log_scale[:, -1] += rms.log()
        log_scale = self.log_scale @ code
        for limit, sign in zip(self.limits, (1, -1), strict=True):
            limit[:, 0] = sign * (sign * log_scale).where(kept > 0, 3.0).amin(1)
        correlation = (covariance / rms / rms[:, None]).fill_diagonal_(1 + 1e-5)
        # Absent values can leave it indefinite. The network then finds the correlations itself.
        root, failed = torch.linalg.cholesky_ex(correlation)
        if not failed:
            whitening = root.inverse() * root.diagonal()[:, None]
            start = torch.cat([root.diagonal().log(), -whitening[self.below, self.left]])
            self.trunk.biases[-1].view(self.members, -1)[:, -len(start) :] = start

    def _bend(self) -> tuple[Tensor, Tensor]:
        """The strength and the offset of the sinh, each (members, D, 1, 1)."""
        a, b = _soft(self.warp, 2).view(2, self.members, self.d, 1, 1)
        return a.abs() + 1e-2, b

    def _warped(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """y (members, D, N, n) and log dy/dx. A sinh undoes as much of a logarithm as suits."""
        (a, b) = self._bend()
        centre = self.centre[: self.d, None]
        spread = self.spread[: self.d, None]
        v = a * (x.permute(0, 3, 1, 2).contiguous() - centre) / spread + b
        kept = v.clamp(-15, 15)  # against overflow; what is cut off must cost, or it would be used
        up, down = kept.exp() / 2, (-kept).exp() / 2
        log_slope = ((up + down) / (b.cosh() * spread)).log() - 1e3 * (v - kept).abs()
        return (up - down - b.sinh()) / (a * b.cosh()), log_slope

    def _gaussian(self, context: Tensor, inflation: Tensor | None) -> list[Tensor]:
        """The mean, the log widths before and after decorrelation, and the slopes between.

        Last come the features that the mixtures depend on.
        """
        (terms, code), context = self._linear_terms(context), context.expand(self.members, -1, -1)
        learned, out = self.trunk(context).tensor_split([EMBEDDING], 1)
        features = torch.cat([context, learned, torch.ones_like(context[:, :1])], 1)
        shift, outer, inner, slopes = out.tensor_split([self.d, 2 * self.d, 3 * self.d], 1)
        log_scale = (self.log_scale @ code).clamp(self.limits[0], self.limits[1])
        mean, outer = self.slope @ terms + log_scale.exp() * shift, log_scale + _soft(outer, 12)
        if inflation is not None:
            inflation = inflation.to(mean.device)
            mean, outer = mean * (1 - inflation[0, :, None]), outer + inflation[1, :, None]
        return [part[:, :, None] for part in (mean, outer, _soft(inner, 12), slopes, features)]

    def _mixture_log_prob(self, z: Tensor, out: Tensor) -> Tensor:
        """Of z (count, n), under the mixtures that `out` (count, 3 components, n) describes."""
        logits, mean, log_sigma = self._mixture(out)
        each = logits - log_sigma - ((z[:, None] - mean) * (-log_sigma).exp()) ** 2 / 2
        return each.logsumexp(1) - logits.logsumexp(1)

    def _mixture(self, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, mean, log_sigma = out.chunk(3, 1)
        return logits, mean + self.offsets, (log_sigma - 0.06).clamp(-7, 4)

    def evaluate(self, x: Tensor, at: Conditional) -> Tensor:
        context, kept = self._context(at), at.kept.mT[:, :, None].contiguous()
        y, log_slope = self._warped(x if x.ndim == 4 else x[:, None])
        mean, outer, inner, slopes, features = self._gaussian(context, at.inflation)
        r = (y - mean) * (-outer).exp() * kept
        z = r.index_add(1, self.below, slopes * r.index_select(1, self.left), alpha=-1)
        z = (z * (-inner).exp() * kept).clamp(-1e8, 1e8)
        log_p = -z * z / 2
        if self.mixed:
            inputs = torch.cat([_soft(z, 4), features.expand(-1, -1, z.shape[2], -1)], 1)
            hidden = F.silu(self.first * self.earlier @ inputs.flatten(2))
            out = self.mixtures(hidden.view(-1, self.hidden, hidden.shape[-1]))
            log_p = self._mixture_log_prob(z.flatten(2).flatten(0, 1), out).view(z.shape)
        total: Tensor = ((log_p + log_slope - (outer + inner + LOG_ROOT_TAU)) * kept).sum(1)
        return total if x.ndim == 4 else total[:, 0]

    def draw(self, size: int, rng: np.random.Generator, at: Conditional) -> tuple[Tensor, Tensor]:
        context, kept = self._context(at), at.kept.mT[:, :, None]
        mean, outer, inner, slopes, features = self._gaussian(context, at.inflation)
        shape = (self.members, self.d, size, context.shape[-1])
        z = like(mean, rng.standard_normal(shape, np.float32)) * kept
        log_p = self._mix(z, features, kept, rng) if self.mixed else -z * z / 2
        r = z * inner.exp()
        for i in range(1, self.d):
            r[:, i] = (r[:, i] + (slopes[:, self.below == i] * r[:, :i]).sum(1)) * kept[:, i]
        (a, b), spread = self._bend(), self.spread[: self.d, None]
        sinh = (mean + outer.exp() * r) * a * b.cosh() + b.sinh()
        cosh = (1 + sinh * sinh).sqrt()
        x = (
            self.centre[: self.d, None]
            + spread * ((sinh.abs() + cosh).log().copysign(sinh) - b) / a
        )
        log_p += (cosh / (b.cosh() * spread)).log() - (outer + inner + LOG_ROOT_TAU)
        return (x * kept).permute(0, 3, 2, 1), (log_p * kept).sum(1).mT

    def _mix(self, z: Tensor, features: Tensor, kept: Tensor, rng: np.random.Generator) -> Tensor:
        """Turn normal z (members, D, size, n) into draws of the mixtures. Returns their log q."""
        first = self.first.view(self.members, self.d, self.hidden, -1)
        log_p, soft = z.clone(), z.clone()
        for i in range(self.d):
            hidden = (first[:, i, :, :i] @ soft[:, :i].flatten(2)).unflatten(2, z.shape[2:])
            hidden += (first[:, i, :, self.d :] @ features[:, :, 0])[:, :, None]
            out = self.mixtures(F.silu(hidden).flatten(2), slice(i, None, self.d))
            logits, mean, log_sigma = self._mixture(out)
            pick = like(z, rng.random(out[:, :1].shape, np.float32))
            which = (logits.softmax(1)[:, :-1].cumsum(1) < pick).sum(1, keepdim=True)
            value = mean.gather(1, which) + log_sigma.gather(1, which).exp() * z[:, [i]].flatten(2)
            z[:, i] = value.view(z[:, i].shape) * kept[:, i]
            log_p[:, i] = self._mixture_log_prob(value[:, 0], out).view(z[:, i].shape)
            soft[:, i] = _soft(z[:, i], 4)
        return log_p

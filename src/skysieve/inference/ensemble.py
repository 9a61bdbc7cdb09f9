"""An ensemble of autoregressive mixture density networks, evaluated as one batched product.

Inside, the batch is the last axis: the tensors are narrow, and that keeps the work vectorised.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skysieve.devices import like
from skysieve.inference.density import LOG_ROOT_TAU, Batch, Conditional, Density
from skysieve.training.loop import Schedule, weight_decay
from skysieve.training.members import MLPs, soft_clip

EMBEDDING, SHRINKAGE = 8, 1e-3
INTERVAL = 200
"""The steps that weights are averaged over. With fewer, a posterior's width follows the seed."""


def _least_squares(x: Tensor, y: Tensor, weights: Tensor, shrinkage: float) -> Tensor:
    """Coefficients (D, F) for features x (F, n), with weights (D, n) for each row of y (D, n)."""
    rows = []
    for values, w in zip(y.double(), weights.double(), strict=True):
        weighted = x.double() * w
        gram = weighted @ x.double().T
        ridge = (shrinkage * gram.diagonal() + 1e-4 * w.mean() + 1e-12).diag()
        rows.append(torch.linalg.solve(gram + ridge, weighted @ values))
    return torch.stack(rows).float()


def _linear_fit(
    terms: Tensor, y: Tensor, kept: Tensor, code: Tensor, shrinkage: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """A fit of `terms` (F, n) to y (D, n), weighted by a scatter whose log is linear in the `code`.

    Returns the coefficients of the mean (D, F) and of the log scatter (D, K), and the residuals
    (D, n) in units of the scatter.
    """
    scale, count = torch.ones_like(y), kept.sum(1, keepdim=True).clamp(min=1)
    log_scale = y.new_zeros(len(y), len(code))
    for _ in range(2):
        slope = _least_squares(terms, y, kept / scale**2, shrinkage)
        for _ in range(2):
            r = (y - slope @ terms).abs() / scale
            typical = (r * kept).sum(1, keepdim=True) / count
            log_scale += _least_squares(code, (r + 0.5 * typical + 1e-6).log(), kept, 1e-6)
            scale = (log_scale @ code).clamp(-9, 3).exp()
    r = (y - slope @ terms) / scale * kept
    rms = (r.square().sum(1, keepdim=True) / count).sqrt().clamp(min=1e-3)
    log_scale[:, -1:] += rms.log()
    return slope, log_scale, r / rms


def _decorrelation(r: Tensor, kept: Tensor, code: Tensor) -> Tensor:
    """Regress each row of residuals r (D, n) on those before it, linearly in the `code` (K, n).

    Degeneracies turn and narrow with the cut. Returns the coefficients (D + D (D - 1) / 2, K) of
    the log of the scatter that is left, and then of the slopes.
    """
    widths, slopes = [code.new_zeros(1, len(code))], []
    for i in range(1, len(r)):
        terms = (r[:i, None] * code).flatten(0, 1)
        slope, width, _ = _linear_fit(terms, r[i, None], kept[i, None], code, SHRINKAGE)
        slopes.append(slope.view(i, -1))
        widths.append(width)
    return torch.cat([*widths, *slopes])


class Ensemble(Density):
    """A linear fit, then a Gaussian that a network shapes, then autoregressive mixtures.

    Each layer starts as the identity, and is trained from the result of the one before. So a
    simple density is learned from few examples, and a hard one is still within reach.
    With `paired`, x estimates the first of the `given`, and each is ignored where its x is absent.
    """

    batch, still_learning = 256, 0.04
    centre: Tensor
    spread: Tensor
    slope: Tensor
    log_scale: Tensor
    correlation: Tensor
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
        self.warp = nn.Parameter(torch.tensor([0.1, 0.0]).repeat_interleave(d).repeat(members))
        inputs = d + context + EMBEDDING + 1
        self.first = nn.Parameter(torch.randn(members, d * hidden, inputs) / math.sqrt(context + 2))
        self.mixtures = MLPs(members * d, [hidden, hidden, 3 * components])
        self.register_buffer("offsets", torch.linspace(-0.5, 0.5, components)[:, None], False)
        mask = F.pad(torch.ones(d, d).tril(-1), (0, inputs - d), value=1)
        self.register_buffer("earlier", mask.repeat_interleave(hidden, 0), persistent=False)
        shapes = {
            "centre": (d + context, 1),
            "spread": (d + context, 1),
            "slope": (members, d, (given + 1) * (codes + 1)),
            "log_scale": (members, d, codes + 1),
            "correlation": (members, d + len(self.below), codes + 1),
            "limits": (members, 2, d, 1),
            "mixed": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def phases(self, examples: int, steps: int | None) -> dict[str, Schedule]:
        steps = steps or int(np.clip(130 * examples / self.batch, 1000, 8000))
        decay, patience = weight_decay(examples), int(np.clip(steps // 1000, 3, 8))
        return {
            "Gaussian": Schedule(steps, 1e-2, decay, INTERVAL, patience),
            "mixture": Schedule(steps, 1e-2, decay, INTERVAL, min(patience, 5), gain=0.005),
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
        batch = Batch(*(part.expand(self.members, -1, -1) for part in vars(batch).values()))
        at, examples = self(batch.c, batch.kept), batch.x.to(self.centre.device)
        values = torch.cat([examples, at.c], -1).flatten(0, 1).T
        w = F.pad(at.kept.flatten(0, 1).T.float(), (0, 0, 0, at.c.shape[-1]), value=1)
        count = w.sum(1, keepdim=True).clamp(min=1)
        self.centre.copy_((w.double() * values).sum(1, keepdim=True) / count)
        spread = ((w * (values - self.centre) ** 2).sum(1, keepdim=True) / count).sqrt()
        self.spread.copy_(torch.where(spread > 1e-6, spread, 1))
        self.spread[self.d + self.given :] = 1  # a rare code would else be a huge one
        x, context = self._warped(examples[:, None])[0][:, :, 0], self._context(at)
        for k in range(self.members):
            terms, code = (part[0] for part in self._linear_terms(context[k, None]))
            self._start_member(k, x[k], at.kept[k].T.float(), terms, code)

    def _start_member(self, k: int, x: Tensor, kept: Tensor, terms: Tensor, code: Tensor) -> None:
        self.slope[k], self.log_scale[k], r = _linear_fit(terms, x, kept, code)
        for limit, sign in zip(self.limits[k], (1, -1), strict=True):
            limit[:, 0] = sign * (sign * self.log_scale[k] @ code).where(kept > 0, 3.0).amin(1)
        self.correlation[k] = _decorrelation(r, kept, code)

    def _bend(self) -> tuple[Tensor, Tensor]:
        """The strength and the offset of the sinh, each (members, D, 1, 1)."""
        a, b = soft_clip(self.warp, 2).view(self.members, 2, self.d, 1, 1).unbind(1)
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

    def _gaussian(self, context: Tensor, widen: float) -> list[Tensor]:
        """The mean, the log widths before and after decorrelation, and the slopes between.

        Last come the features that the mixtures depend on.
        """
        (terms, code), context = self._linear_terms(context), context.expand(self.members, -1, -1)
        learned, out = self.trunk(context).tensor_split([EMBEDDING], 1)
        features = torch.cat([context, learned, torch.ones_like(context[:, :1])], 1)
        shift, outer, correlation = out.tensor_split([self.d, 2 * self.d], 1)
        inner, slopes = (correlation + self.correlation @ code).tensor_split([self.d], 1)
        log_scale = (self.log_scale @ code).clamp(self.limits[:, 0], self.limits[:, 1])
        mean = self.slope @ terms + log_scale.exp() * shift
        outer = log_scale + soft_clip(outer, 12) + widen
        return [part[:, :, None] for part in (mean, outer, soft_clip(inner, 12), slopes, features)]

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
        mean, outer, inner, slopes, features = self._gaussian(context, at.widen)
        r = (y - mean) * (-outer).exp() * kept
        z = r.index_add(1, self.below, slopes * r.index_select(1, self.left), alpha=-1)
        z = (z * (-inner).exp() * kept).clamp(-1e8, 1e8)
        log_p = -z * z / 2
        if self.mixed:
            inputs = torch.cat([soft_clip(z, 4), features.expand(-1, -1, z.shape[2], -1)], 1)
            hidden = F.silu(self.first * self.earlier @ inputs.flatten(2))
            out = self.mixtures(hidden.view(-1, self.hidden, hidden.shape[-1]))
            log_p = self._mixture_log_prob(z.flatten(2).flatten(0, 1), out).view(z.shape)
        total: Tensor = ((log_p + log_slope - (outer + inner + LOG_ROOT_TAU)) * kept).sum(1)
        return total if x.ndim == 4 else total[:, 0]

    def draw(self, size: int, rng: np.random.Generator, at: Conditional) -> tuple[Tensor, Tensor]:
        context, kept = self._context(at), at.kept.mT[:, :, None]
        mean, outer, inner, slopes, features = self._gaussian(context, at.widen)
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
            soft[:, i] = soft_clip(z[:, i], 4)
        return log_p

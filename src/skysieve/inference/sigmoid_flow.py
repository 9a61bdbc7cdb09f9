"""A flow of SVD and sum-of-sigmoids blocks, the likelihood of Thomsen et al. 2025, IV.2.1."""

import numpy as np
import torch
import zuko
from torch import Tensor, nn
from torch.nn import functional as F

from skysieve.devices import beside, like
from skysieve.inference.density import LOG_ROOT_TAU, Batch, Conditional, Density
from skysieve.training.loop import Schedule

BLOCKS, SIGMOIDS, WIDTH, EMBEDDING = 4, 16, 256, 16
BATCH, STEPS = 4096, 10000
"""The paper's 200 epochs of 200,000 summaries are about that many steps."""


class SumOfSigmoids(zuko.transforms.MonotonicTransform):
    """y = sum_k v_k sigmoid(a_k (x - b_k)), with softplus tails that make it onto."""

    def __init__(self, shift: Tensor, log_slope: Tensor, log_size: Tensor, knee: Tensor) -> None:
        super().__init__(None, phi=(shift, log_slope, log_size, knee), bound=50.0, eps=1e-4)
        places = torch.linspace(-3, 3, SIGMOIDS, device=shift.device)
        self.b, self.a = shift + places, (3 * log_slope.tanh()).exp()
        self.v, self.knee = (3 * log_size.tanh()).exp() * 6 / SIGMOIDS, 3 * knee.tanh().exp()

    def f(self, x: Tensor) -> Tensor:
        return self.call_and_ladj(x)[0]

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        s, up, down = (self.a * (x[..., None] - self.b)).sigmoid(), x - self.knee, -x - self.knee
        y = (self.v * (s - 0.5)).sum(-1) + F.softplus(up) - F.softplus(down)
        slope = (self.v * self.a * s * (1 - s)).sum(-1) + up.sigmoid() + down.sigmoid()
        return y, slope.log()


class SigmoidBlock(nn.Module):
    """ActNorm, a conditional linear map U S V^T, and an autoregressive sum of sigmoids."""

    def __init__(self, d: int) -> None:
        super().__init__()
        self.shift, self.log_scale = nn.Parameter(torch.zeros(d)), nn.Parameter(torch.zeros(d))
        self.svd = zuko.nn.MLP(EMBEDDING, (2 * d + 2) * d, [WIDTH, WIDTH])
        self.reflections = nn.Parameter(torch.randn(2 * d, d))
        self.sigmoids = zuko.flows.MaskedAutoregressiveTransform(
            d,
            EMBEDDING,
            univariate=SumOfSigmoids,
            shapes=[(SIGMOIDS,)] * 3 + [()],
            hidden_features=[WIDTH, WIDTH],
        )

    def _linear(self, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Unit vectors (n, 2d, d) of the reflections in V and U, log S, and a bias."""
        out = self.svd(context).unflatten(-1, (-1, len(self.shift)))
        return F.normalize(self.reflections + out[:, 2:], dim=-1), out[:, 0].clamp(-7, 7), out[:, 1]

    @staticmethod
    def _reflect(x: Tensor, vectors: Tensor) -> Tensor:
        for v in vectors.unbind(1):
            x = x - 2 * v * (v * x).sum(-1, keepdim=True)
        return x

    def forward(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        vectors, log_s, bias = self._linear(context)
        v, u = vectors.chunk(2, 1)
        x = (x + self.shift) * self.log_scale.exp()
        x = self._reflect(self._reflect(x, v) * log_s.exp(), u) + bias
        y, log_slope = self.sigmoids(context).call_and_ladj(x)
        return y, log_slope + (log_s + self.log_scale).sum(-1)

    def inverse(self, y: Tensor, context: Tensor) -> Tensor:
        vectors, log_s, bias = self._linear(context)
        u, v = vectors.flip(1).chunk(2, 1)
        x = self._reflect(self._reflect(self.sigmoids(context).inv(y) - bias, u) / log_s.exp(), v)
        return x / self.log_scale.exp() - self.shift


class SigmoidFlow(Density):
    """One flow, not an ensemble. It ignores `kept` and `widen`, which its recipe never uses."""

    members, batch = 1, BATCH
    centre: Tensor
    spread: Tensor

    def __init__(self, features: int, given: int, codes: int) -> None:
        super().__init__()
        self.d = features
        inner = [zuko.nn.MLP(64, 64, [64], activation=nn.SiLU) for _ in range(3)]
        self.embedding = nn.Sequential(
            nn.Linear(given + codes, 64),
            *(zuko.nn.Residual(nn.SiLU(), layers) for layers in inner),
            nn.Linear(64, EMBEDDING),
        )
        self.blocks = nn.ModuleList(SigmoidBlock(features) for _ in range(BLOCKS))
        self.register_buffer("centre", torch.zeros(features + given))
        self.register_buffer("spread", torch.ones(features + given))

    def start(self, batch: Batch) -> None:
        (examples,) = beside(self, torch.cat([batch.x, batch.given], -1)[0])
        spread, self.centre = torch.std_mean(examples, dim=0)
        self.spread = spread + 1e-6

    def phases(self, examples: int, steps: int | None) -> dict[str, Schedule]:
        self.batch = int(np.clip(examples // 8, 64, BATCH))
        adam = {"betas": (0.9, 0.999), "max_gradient": 1.0, "averaging": False}
        return {"flow": Schedule(steps or STEPS, 1e-4, 0.0, 100, **adam)}  # type: ignore[arg-type]

    def _context(self, at: Conditional) -> Tensor:
        given, code = at.c[0].tensor_split([len(self.centre) - self.d], -1)
        given = (given - self.centre[self.d :]) / self.spread[self.d :]
        context: Tensor = self.embedding(torch.cat([given, code], -1))
        return context

    def _log_prob(self, x: Tensor, context: Tensor) -> Tensor:
        z = (x - self.centre[: self.d]) / self.spread[: self.d]
        total = -self.spread[: self.d].log().sum()
        for block in self.blocks:
            z, log_slope = block(z, context)
            total = total + log_slope
        return total - (z * z / 2 + LOG_ROOT_TAU).sum(-1)

    def evaluate(self, x: Tensor, at: Conditional) -> Tensor:
        x, context = x[0], self._context(at)
        shape = (*x.shape[:-2], len(context), -1)
        flat = (part.expand(shape).flatten(0, -2) for part in (x, context))
        return self._log_prob(*flat).view(1, *shape[:-1])

    def draw(self, size: int, rng: np.random.Generator, at: Conditional) -> tuple[Tensor, Tensor]:
        context = self._context(at).repeat_interleave(size, 0)
        z = like(context, rng.standard_normal((len(context), self.d), np.float32))
        for block in reversed(self.blocks):
            assert isinstance(block, SigmoidBlock)
            z = block.inverse(z, context)
        x = self.centre[: self.d] + self.spread[: self.d] * z
        return x.view(1, -1, size, self.d), self._log_prob(x, context).view(1, -1, size)

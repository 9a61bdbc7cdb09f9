"""The learned half of the compressor: (preprocessed cut field, code of the cut) -> features."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = (16, 32, 48, 64)


class Network(nn.Module):
    """Maps g (n, channels, ...) and the cut's code (n, context) to (n, `features`)."""

    features: int
    batch: int
    """Fields in a training step."""


class Renormalisation(nn.Module):
    """Batch renormalisation (Ioffe 2017): batch norm's gradient, with running values.

    Spatial means vary little about a large offset, and train slowly unless normalised. Plain batch
    norm would add the batch mean's noise, which is larger than a good posterior's width.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        # Frozen parameters, not buffers, so that they are averaged along with the weights.
        self.mean = nn.Parameter(torch.zeros(features), requires_grad=False)
        self.variance = nn.Parameter(torch.ones(features), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and torch.is_grad_enabled()):
            return (x - self.mean) / (self.variance + 1e-6).sqrt()
        variance, mean = torch.var_mean(x, dim=0)
        with torch.no_grad():
            step = 0.05 if self.mean.any() else 1.0
            self.mean.lerp_(mean, step)
            self.variance.lerp_(variance, step)
        batch, running = (variance + 1e-6).sqrt(), (self.variance + 1e-6).sqrt()
        return ((x - mean) / batch * batch.detach() + mean.detach() - self.mean) / running


def _standardise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each map at zero mean and unit variance, and the mean and log spread that it had."""
    variance, mean = torch.var_mean(x, (-2, -1), keepdim=True)
    spread = (variance + 1e-6).sqrt()
    return (x - mean) / spread, torch.cat([mean, spread.log() / 2], 1).flatten(1)


class BoxNetwork(Network):
    """A narrow periodic CNN that halves the resolution at each layer.

    A homogeneous field's sufficient statistics are spatial means, so the features are the means
    of every layer. It sees g and its Laplacian, since the finest scales hold little of g's power.
    """

    batch = 32
    wrap: Tensor

    def __init__(self, pixels: int, channels: int, context: int) -> None:
        super().__init__()
        depth = max(2, (pixels // 8).bit_length() - 1)
        widths = [WIDTHS[min(i, len(WIDTHS) - 1)] for i in range(depth)]
        inputs = [2 * channels, *widths[:-1]]
        self.layers = nn.ModuleList()
        for i, (a, b) in enumerate(zip(inputs, widths, strict=True)):
            layer = nn.Conv2d(a, b, 4 if i == 0 else 3, stride=2)
            nn.init.kaiming_normal_(layer.weight)
            self.layers.append(layer)
        self.shifts = nn.ModuleList(nn.Linear(context, width) for width in widths)
        self.features = sum(widths) + 4 * channels
        self.normalise = Renormalisation(self.features)
        # The input is wrapped once, for all layers: padding each costs as much as its convolution.
        self.periods = [math.ceil(pixels / 2 ** (i + 1)) for i in range(depth)]
        span = (self.periods[-1] + 1) * 2**depth
        self.register_buffer("wrap", torch.arange(span) % pixels, persistent=False)

    def forward(self, g: Tensor, code: Tensor) -> Tensor:
        g, moments = _standardise(g)
        neighbours = sum(g.roll(step, axis) for axis in (-2, -1) for step in (1, -1))
        laplacian, more = _standardise(neighbours - 4 * g)
        h = torch.cat([g, laplacian], 1)[..., self.wrap, :][..., self.wrap]
        h = h.contiguous(memory_format=torch.channels_last)
        features = [moments, more]
        for layer, shift, period in zip(self.layers, self.shifts, self.periods, strict=True):
            h = F.silu(layer(h) + shift(code)[..., None, None])
            # The mean over one period, as a product, whose gradient keeps the memory layout.
            inside = (torch.arange(h.shape[-1]) < period) / period
            weights = torch.outer(inside, inside).flatten().expand(len(h), 1, -1)
            features.append(torch.bmm(weights, h.permute(0, 2, 3, 1).flatten(1, 2))[:, 0])
        normalised: Tensor = self.normalise(torch.cat(features, dim=1))
        return normalised


class VectorNetwork(Network):
    """An MLP on the entries that the cut keeps."""

    batch = 256
    features = 128

    def __init__(self, entries: int, context: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(entries + context, self.features),
            nn.SiLU(),
            nn.Linear(self.features, self.features),
            nn.SiLU(),
        )

    def forward(self, g: Tensor, code: Tensor) -> Tensor:
        features: Tensor = self.layers(torch.cat([g.flatten(1), code], dim=1))
        return features

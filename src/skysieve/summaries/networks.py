"""The learned half of the compressor: (preprocessed cut field, code of the cut) -> features."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skysieve.geometry import Flat

WIDTHS = (16, 32, 48, 64)


class Network(nn.Module):
    """Maps g (n, channels, ...) and the cut's code (n, context) to (n, `features`)."""

    features: int
    normalise: nn.Module
    batch: int
    """Fields in a training step."""
    interval = 800
    """The most steps between validations, of which four without a gain end the training."""
    least_gain = 0.005
    """The share by which it must lower the errors of the fixed statistics, to be kept."""
    benefit_of_doubt = 1.0
    """In standard errors of that gain. On maps a network often gains a little, and rarely harms."""

    @property
    def chunk(self) -> int:
        """How many fields of a batch it takes at a time."""
        return 4096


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
            step = torch.where(self.mean.any(), 0.05, 1.0)
            self.mean.lerp_(mean, step)
            self.variance.lerp_(variance, step)
        batch, running = (variance + 1e-6).sqrt(), (self.variance + 1e-6).sqrt()
        if len(x) < 4:  # two values, once normalised, are constants that have no gradient
            return (x - self.mean) / running
        return ((x - mean) / batch * batch.detach() + mean.detach() - self.mean) / running


def standardise(x: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    """Each map at zero mean and unit variance where `inside` is 1, and its mean and log spread."""
    axes = tuple(range(2, x.ndim))
    area = inside.sum(axes, keepdim=True).clamp(min=1)
    mean = (x * inside).sum(axes, keepdim=True) / area
    x = (x - mean) * inside
    spread = ((x * x).sum(axes, keepdim=True) / area + 1e-6).sqrt()
    return x / spread, torch.cat([mean, spread.log() / 2], 1).flatten(1)


class FlatNetwork(Network):
    """A narrow CNN that halves the resolution at each layer. It wraps round a box.

    A homogeneous field's sufficient statistics are spatial means, so the features are the means
    of every layer. It sees the field and its Laplacian, since the finest scales hold little power.
    """

    least_gain, benefit_of_doubt = 0.03, 0.0
    """The field models find what it does below that, in a fraction of the time."""

    def __init__(self, geometry: Flat, channels: int, context: int) -> None:
        super().__init__()
        self.shape, self.axes = geometry.shape, geometry.grid.axes
        self.periodic, volume = geometry.mask is None, len(self.shape) == 3
        self.batch = min(32, max(2, 2**22 // math.prod(self.shape)))
        self.layout = torch.channels_last_3d if volume else torch.channels_last
        depth = max(2, (min(self.shape) // 8).bit_length() - 1)
        widths = [WIDTHS[min(i, len(WIDTHS) - 1)] for i in range(depth)]
        inputs = [2 * channels, *widths[:-1]]
        self.layers = nn.ModuleList()
        for i, (a, b) in enumerate(zip(inputs, widths, strict=True)):
            layer = (nn.Conv3d if volume else nn.Conv2d)(a, b, 4 if i == 0 else 3, stride=2)
            nn.init.kaiming_normal_(layer.weight)
            self.layers.append(layer)
        self.shifts = nn.ModuleList(nn.Linear(context, width) for width in widths)
        self.features = sum(widths) + 4 * channels
        self.normalise = Renormalisation(self.features)

    def _extended(self, h: Tensor) -> Tensor:
        """Padded once, for all layers: padding each costs as much as its convolution."""
        stride = 2 ** len(self.layers)
        spans = [(math.ceil(n / stride) + 1) * stride for n in self.shape]
        if not self.periodic:
            return F.pad(h, (0, spans[1] - self.shape[1], 0, spans[0] - self.shape[0]))
        for axis, n, span in zip(self.axes, self.shape, spans, strict=True):
            h = h.index_select(axis, torch.arange(span, device=h.device) % n)
        return h

    def forward(self, g: Tensor, code: Tensor) -> Tensor:
        steps = [(step, axis) for axis in self.axes for step in (1, -1)]
        inside = interior = g.new_ones(1, 1, *self.shape)
        if not self.periodic:  # a patch is exactly zero under its mask, however it was flipped
            inside = (g != 0).float()
            interior = -F.max_pool2d(-F.pad(inside, (1, 1, 1, 1)), 3, stride=1)
        g, moments = standardise(g, inside)
        laplacian, more = standardise(sum(g.roll(*s) for s in steps) - len(steps) * g, interior)
        h = self._extended(torch.cat([g, laplacian], 1)).contiguous(memory_format=self.layout)
        features = [moments, more]
        for i, (layer, shift) in enumerate(zip(self.layers, self.shifts, strict=True)):
            h = F.silu(layer(h) + shift(code).reshape(len(h), -1, *[1] * len(self.axes)))
            # The mean over the field, as a product, whose gradient keeps the memory layout.
            weights = h.new_zeros(h.shape[2:])
            weights[tuple(slice(math.ceil(n / 2 ** (i + 1))) for n in self.shape)] = 1
            weights = (weights / weights.sum()).flatten().expand(len(h), 1, -1)
            features.append(torch.bmm(weights, h.movedim(1, -1).flatten(1, -2))[:, 0])
        normalised: Tensor = self.normalise(torch.cat(features, dim=1))
        return normalised


class VectorNetwork(Network):
    """An MLP on the entries that the cut keeps."""

    batch = 256
    features = 128
    least_gain, benefit_of_doubt = 0.03, -2.0
    """The regression already has the products of a vector's leading entries."""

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

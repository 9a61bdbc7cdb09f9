"""The CAMELS paper's compressor: ResNet-10-T with circular padding (section 2.1.1)."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Wrap(torch.autograd.Function):
    """Pad maps (n, channels, N, M) periodically by one pixel, with the channels last in memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        n, channels, rows, columns = x.shape
        out = x.new_empty(n, rows + 2, columns + 2, channels).movedim(-1, 1)
        out[..., 1:-1, 1:-1] = x
        out[..., 0, 1:-1], out[..., -1, 1:-1] = x[..., -1, :], x[..., 0, :]
        out[..., 0], out[..., -1] = out[..., -2], out[..., 1]
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        out = g[..., 1:-1, 1:-1].clone(memory_format=torch.channels_last)
        for edge in (0, -1):
            out[..., ~edge, :] += g[..., edge, 1:-1]
            out[..., ~edge] += g[..., 1:-1, edge]
            for side in (0, -1):
                out[..., ~edge, ~side] += g[..., edge, side]
        return out


class Periodic(nn.Conv2d):
    """torch's own circular padding puts the channels first again, and its gradient is slow."""

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(_Wrap.apply(x), self.weight, stride=self.stride)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    layer = Periodic(inputs, outputs, 3, stride, 1, padding_mode="circular", bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    """Two convolutions and a shortcut. One that widens also halves the resolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        first = _convolution(inputs, outputs, 1 if inputs == outputs else 2)
        second, last = _convolution(outputs, outputs)
        nn.init.zeros_(last.get_parameter("weight"))
        self.residual = nn.Sequential(*first, nn.ReLU(True), second, last)
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut = nn.Sequential(
                nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False),
                nn.Conv2d(inputs, outputs, 1, bias=False),
                nn.BatchNorm2d(outputs),
            )

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.residual(x) + self.shortcut(x)
        return total.relu_()


def resnet10t(channels: int, summaries: int) -> nn.Sequential:
    """Maps (n, channels, N, N) to (n, summaries). As in the authors', the pooling does not wrap."""
    stem = [(channels, 24, 2), (24, 32, 1), (32, 64, 1)]
    return nn.Sequential(
        *(layer for sizes in stem for layer in (*_convolution(*sizes), nn.ReLU(True))),
        nn.MaxPool2d(3, 2, 1),
        *(Block(a, b) for a, b in pairwise([64, 64, 128, 256, 512])),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, summaries),
    )

"""The CAMELS paper's compressor: ResNet-10-T with circular padding (section 2.1.1)."""

from itertools import pairwise

from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, padding_mode="circular", bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    """Two convolutions and a shortcut. One that widens also halves the resolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        first = _convolution(inputs, outputs, 1 if inputs == outputs else 2)
        second, last = _convolution(outputs, outputs)
        nn.init.zeros_(last.get_parameter("weight"))
        self.residual = nn.Sequential(*first, nn.ReLU(), second, last)
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut = nn.Sequential(
                nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False),
                nn.Conv2d(inputs, outputs, 1, bias=False),
                nn.BatchNorm2d(outputs),
            )

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.residual(x) + self.shortcut(x)
        return total.relu()


def resnet10t(channels: int, summaries: int) -> nn.Sequential:
    """Maps (n, channels, N, N) to (n, summaries). As in the authors', the pooling does not wrap."""
    stem = [(channels, 24, 2), (24, 32, 1), (32, 64, 1)]
    return nn.Sequential(
        *(layer for sizes in stem for layer in (*_convolution(*sizes), nn.ReLU())),
        nn.MaxPool2d(3, 2, 1),
        *(Block(a, b) for a, b in pairwise([64, 64, 128, 256, 512])),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, summaries),
    )

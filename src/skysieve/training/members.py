"""The members of an ensemble, trained as one batch. Their weights start with a member's axis."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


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


@torch.no_grad()
def copy_member(source: nn.Module, target: nn.Module, member: int, members: int) -> None:
    """Give one member of `target` the weights that it has in `source`."""
    for theirs, ours in zip(source.parameters(), target.parameters(), strict=True):
        ours.view(members, -1)[member] = theirs.view(members, -1)[member]


def soft_clip(z: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(z / limit)

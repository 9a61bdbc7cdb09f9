"""A training step of the DES paper's network at nside 512, against plain torch.sparse. 5 minutes.

    python benchmarks/sphere_network.py [BATCH]

A step smooths eight channels, adds white noise, and runs Table 3 forwards and backwards with Adam.
The plain version has the same weights. It smooths as the paper does, by repeating a sparse kernel,
and multiplies by sparse Laplacians. `ratio` is its time over ours with torch's default sparse
layout, and `ratio_to_csr` that after converting its matrices to CSR. Only ours also removes l < 30.
"""

import copy
import sys
import time

import numpy as np
import torch
from common import SHARED, finish
from torch import nn

from skysieve.geometry import SmoothedSphere
from skysieve.geometry.graph import as_tensor, gaussian_kernels
from skysieve.geometry.harmonics import pixel_area
from skysieve.geometry.pixels import Pixels
from skysieve.geometry.sphere import FWHM
from skysieve.summaries.chebyshev_resnet import ChebyshevResNet
from skysieve.summaries.deepsphere import Chebyshev
from skysieve.survey import des_y3
from skysieve.survey.footprint import Footprint

NSIDE, NOISE = 512, [0.01] * 8
BEAMS = np.radians(np.concatenate(list(des_y3.FWHM.values())) / 60 / FWHM)
PADDING = SHARED / "des/footprint/desy3_rotated_padding_nside16_nest.txt"


class PlainChebyshev(nn.Module):
    """The recurrence on (nodes, batch x features), as DeepSphere writes it."""

    def __init__(self, layer, layout):
        super().__init__()
        self.weight, self.bias, self.matrix = layer.weight, layer.bias, layout(layer.graph.matrix)

    def forward(self, x):
        n, nodes, features = x.shape
        terms = [x.permute(1, 0, 2).reshape(nodes, -1)]
        terms.append(torch.sparse.mm(self.matrix, terms[0]))
        while len(terms) < len(self.weight):
            terms.append(2 * torch.sparse.mm(self.matrix, terms[-1]) - terms[-2])
        x = torch.stack(terms).view(-1, nodes, n, features).permute(2, 1, 0, 3).flatten(2)
        return nn.functional.linear(x, self.weight.flatten(0, 1).T, self.bias)


def plain_network(network, layout):
    network = copy.deepcopy(network)
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, Chebyshev):
                setattr(module, name, PlainChebyshev(child, layout))
    return network


def plain_smoothing(kernels, repeats):
    def smooth(x):
        channels = []
        for maps, kernel, count in zip(
            torch.from_numpy(x).unbind(1), kernels, repeats, strict=True
        ):
            maps = maps.T.contiguous()
            for _ in range(count):
                maps = torch.sparse.mm(kernel, maps)
            channels.append(maps.T)
        return torch.stack(channels, 1)

    return smooth


def timed_step(network, prepare, x, chunk):
    """The seconds for the smoothing and for the rest, after a small step to warm up."""
    optimiser = torch.optim.Adam(network.parameters(), 0.0)
    for batch in (x[:1], x):
        start = time.perf_counter()
        g = prepare(batch)
        middle = time.perf_counter()
        optimiser.zero_grad()
        for part in g.split(chunk):
            (network(part, None).square().sum() / len(g)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
    return np.array([middle - start, time.perf_counter() - middle])


def main(batch):
    if PADDING.exists():
        pixels = Pixels(16, np.sort(np.loadtxt(PADDING, int))).children(NSIDE)
    else:
        footprint = Footprint.from_rule(NSIDE, des_y3.ANGLES, des_y3.inside)
        pixels = Pixels(NSIDE, footprint.pixels).parents(16)[0].children(NSIDE)
    rng, sphere = np.random.default_rng(0), SmoothedSphere(pixels, BEAMS, NOISE, 30)
    x, network = (
        rng.standard_normal((batch, 8, len(pixels)), "f4"),
        ChebyshevResNet(pixels, sphere.on, 20),
    )
    times = {
        "ours": timed_step(
            network, lambda x: sphere.noisy(torch.from_numpy(x), rng), x, network.chunk
        )
    }
    repeats = np.ceil(BEAMS**2 / pixel_area(NSIDE)).astype(int)
    kernels = [as_tensor(k) for k in gaussian_kernels(pixels, BEAMS / np.sqrt(repeats))]
    for name, layout in {"csr": lambda m: m, "coo": lambda m: m.to_sparse_coo().coalesce()}.items():
        smooth, plain = (
            plain_smoothing([*map(layout, kernels)], repeats),
            plain_network(network, layout),
        )

        def noisy(x, smooth=smooth):
            return smooth(x) + NOISE[0] * torch.randn(x.shape)

        times[name] = timed_step(plain, noisy, x, batch)
        print(name, times, flush=True)
    sphere.lmin, inside = 0, sphere.taper(40) > 0.99  # a repeated kernel loses more at the edges
    ours, theirs = sphere.smoothed(torch.from_numpy(x[:1])), smooth(x[:1])
    outputs = [model.eval()(ours, None).detach() for model in (network, plain)]
    finish(
        ratio=times["coo"].sum() / times["ours"].sum(),
        ratio_to_csr=times["csr"].sum() / times["ours"].sum(),
        seconds_smoothing_and_network=times,
        smoothing_differs=((ours - theirs)[0][:, inside].std(1) / ours[0].std(1)).numpy(),
        network_differs=((outputs[0] - outputs[1]).abs().max() / outputs[0].std()).item(),
        batch=batch,
        nodes=len(pixels),
        threads=torch.get_num_threads(),
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 16)

"""What bfloat16 gains in the camels-paper preset, and what it costs. About 10 minutes.

Speed: training steps on 256^2 maps, smoothing and flow included. `ratio` is ours over the plain
recipe, float32 with torch's padding. Calibration: the preset is trained in each precision on the
exact field at half its resolution, and judged on 1000 new fields.
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import exact_field
import numpy as np
import torch
from common import finish, train

from skysieve.config.reading import parse_config
from skysieve.devices import HOST, has_bfloat16
from skysieve.recipes.job import open_job
from skysieve.summaries.resnet import Periodic

BATCH, STEPS = 16, 4


def new_compressor():
    """The preset's, for 256^2 maps and two parameters. Nothing is simulated."""
    maps = {"kind": "lognormal", "n": 200, "pixels": 256, "side_mpc_h": 25.0}
    config = parse_config({"preset": "camels-paper", "simulations": maps}, Path())
    return open_job(config, Path())[1].estimator.compressor


def plain(model, g, context):
    with patch.object(Periodic, "forward", torch.nn.Conv2d.forward):
        return model.network(torch.cat([g, context[..., None, None].expand_as(g)], 1))


def channels_last(model, g, context):
    return model(torch.empty(0), g, context)


def bfloat16(model, g, context):
    model.trains_in_bfloat16 = True
    return channels_last(model, g, context)


RECIPES = {"plain": plain, "channels_last": channels_last, "bfloat16": bfloat16}


def maps_per_second(summarise):
    torch.manual_seed(0)
    compressor, cut = new_compressor(), np.full((BATCH, 1), 10.0)
    model = compressor.model.train()
    optimiser, seconds = torch.optim.AdamW(model.parameters(), fused=True), []
    x, theta = torch.randn(BATCH, 1, 256, 256).double().exp(), torch.rand(BATCH, 2)
    for _ in range(1 + STEPS):
        start = time.perf_counter()
        optimiser.zero_grad()
        t = summarise(model, compressor.network_input(x, cut), compressor.context(cut))
        model.flow(t).log_prob(theta).mean().backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
    return BATCH / np.median(seconds[1:])


def simulate(n, seed):
    """The preset takes logarithms."""
    theta, x = exact_field.simulate(n, np.random.default_rng(seed))
    return theta, np.exp(x[:, ::2, ::2] / 4)


def calibration(folder, precision):
    (theta, x), (truth, new) = simulate(4000, 0), simulate(1000, 1)
    settings = f'[scales]\nladder = [1.0]\n[training]\nsteps = 400\nprecision = "{precision}"'
    analysis = train(folder, x, theta, exact_field.PRIORS, settings=settings, preset="camels-paper")
    samples = analysis[0].posterior(new, 1.0).sample(100, seed=0)
    return {
        "error": exact_field.error(samples.mean(1), truth),
        "mean_z2": ((samples.mean(1) - truth) ** 2 / samples.var(1)).mean(0),
        "false_alarms": 1 - analysis[0].check(new).passes.mean(),
        "coverage_p": analysis[0].results["coverage"]["p_value"],
    }


def main(folder):
    if not has_bfloat16(HOST):
        return finish(skipped="this processor has no bfloat16")
    print(speed := {name: maps_per_second(recipe) for name, recipe in RECIPES.items()}, flush=True)
    return finish(
        ratio=speed["bfloat16"] / speed["plain"],
        maps_per_second=speed,
        threads=torch.get_num_threads(),
        **{name: calibration(folder / name, name) for name in ("auto", "float32")},
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

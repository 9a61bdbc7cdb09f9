"""Every geometry and both presets, trained a few steps on a GPU and then opened on the CPU too.

    python benchmarks/devices.py [CASE ...]

Without a GPU it takes the stand-in of stand_in_gpu.py, which checks where tensors are and nothing
more. For each case it gives the largest difference between the two devices' summaries, and between
their posterior means in sigmas. About 5 minutes.
"""

import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import gaussian_skies
import numpy as np
import torch
from common import BOX, VECTOR, finish, train
from stand_in_gpu import stand_in

import skysieve
from skysieve import FieldSet

N, PRIORS = 110, {"amp": (0.6, 1.4)}
SPHERE = 'kind = "sphere"\nordering = "ring"\nmask = "mask.npy"'
LIKELIHOOD, BASELINE = '[inference]\nroute = "likelihood"', "[validation]\ntwo_point = false"
CASES = {
    # Each one's shape, geometry, mask, settings and preset.
    "vector": ((6,), VECTOR, None, LIKELIHOOD, None),
    "box": ((2, 16, 16), BOX, None, "", None),
    "cube": ((8, 8, 8), BOX + "\ndimensions = 3", None, BASELINE, None),
    "patch": (
        (16, 20),
        'kind = "patch"\npixel_arcmin = 2.0\nmask = "mask.npy"',
        np.arange(320).reshape(16, 20) % 37 > 1,
        BASELINE,
        None,
    ),
    "sphere": ((2, 768), SPHERE, gaussian_skies.mask(8), "[scales]\nl_min = 2\n" + BASELINE, None),
    "camels-paper": ((32, 32), BOX, None, "[scales]\nladder = [2.0]", "camels-paper"),
    "des-paper": (
        (2, 12288),
        SPHERE,
        np.arange(12288) < 300,
        "[probes]\na = [0]\nb = [1]\n[scales]\ncut = { a = 20, b = 70 }\nl_min = 2",
        "des-paper",
    ),
}


def compare(name, folder, device):
    shape, geometry, mask, settings, preset = CASES[name]
    rng = np.random.default_rng(0)
    theta = rng.uniform(*PRIORS["amp"], (N, 1))
    x = np.exp(0.3 * theta.reshape(-1, *[1] * len(shape)) * rng.standard_normal((N, *shape)))
    if mask is not None:
        np.save(folder / "mask.npy", mask)
    settings += "\n[training]\nsteps = 3\nbatch = 4"
    with device():
        analysis = train(folder, x, theta, PRIORS, geometry, settings, preset=preset)[0]
        there = outcome(analysis, x[:4])
        if name == "box":
            analysis.posterior(x[:3], np.inf, together=True).sample(10, seed=0)
    here = outcome(skysieve.load(analysis.path, device="cpu"), x[:4])
    return {
        "summaries": np.abs(here[0] - there[0]).max(),
        "mean_sigmas": (np.abs((here[1] - there[1]).mean(1)) / here[1].std(1)).max(),
    }


def outcome(analysis, x):
    """The summaries at every rung, and posterior draws at the finest."""
    estimator = analysis._model.estimator
    t = estimator.compressor.at_rungs(FieldSet.of(estimator.design.open(x)))
    return t, estimator.at_rungs(t)[-1].sample(200, seed=0)


def main(names):
    real, figures = torch.cuda.is_available(), {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            figures[name] = compare(name, Path(folder), nullcontext if real else stand_in)
        print(name, figures[name], flush=True)
    finish(device=torch.cuda.get_device_name() if real else "stand-in", **figures)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)

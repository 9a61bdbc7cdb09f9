"""Infer from your own simulator: here, counts of sources on a lognormal density.

python examples/own_simulator.py [OUT]
"""

import sys
from pathlib import Path

import numpy as np

import skysieve

CONFIG = """\
[simulations]
kind = "function"
n = 1000

[geometry]
kind = "box"
side_mpc_h = 200.0

[priors]
sigma = { uniform = [0.3, 1.0] }
slope = { uniform = [-2.5, -1.0] }

[marginalised]
density = { log_uniform = [5.0, 10.0] }
"""

_axis = np.fft.fftfreq(32, 1 / 32)
K = np.maximum(np.hypot(_axis[:, None], _axis), 1)


def counts(parameters, rng):
    """One field (32, 32). Every random number comes from `rng`."""
    transfer = K ** (parameters["slope"] / 2)
    transfer *= parameters["sigma"] / np.sqrt(np.mean(transfer**2))
    y = np.fft.ifft2(np.fft.fft2(rng.standard_normal(K.shape)) * transfer).real
    return rng.poisson(parameters["density"] * np.exp(y - parameters["sigma"] ** 2 / 2))


def write_config(folder):
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / "analysis.toml").exists():
        path.write_text(CONFIG)
    return path


def observation():
    return counts({"sigma": 0.7, "slope": -1.8, "density": 7.0}, np.random.default_rng(1))


def show(analysis):
    print(f"p = {analysis.check(observation()).p_value[0]:.2f}")
    samples = analysis.posterior(observation(), scale=np.inf).sample(2000, seed=0)[0]
    for name, mean, std in zip(analysis.names, samples.mean(0), samples.std(0), strict=True):
        print(f"{name} = {mean:.2f} +- {std:.2f}")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own_simulator")
    show(skysieve.run(write_config(folder), out=folder / "run", simulator=counts))

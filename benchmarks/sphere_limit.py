"""How near default settings come to the exact posterior on Gaussian skies. About 10 minutes.

`ratio` is the lower, of the full and the masked sky, of the exact posterior mean's error over
ours, on 500 new skies; 1 is the limit. The exact posteriors use the likelihood of the pixels.
"""

import tempfile
from pathlib import Path

import gaussian_skies as skies
import healpy as hp
import numpy as np
from common import finish, train
from scipy.linalg import cho_factor, solve_triangular
from scipy.special import softmax
from scipy.stats import qmc

NSIDE, SIMULATIONS, NEW, POINTS = 16, 4000, 500, 2**10


def harmonics(observed):
    """The real Y_lm (pixels, modes) up to l = 2 nside, and each one's l."""
    ell, m = hp.Alm.getlm(2 * NSIDE)
    modes = [(i, z) for i in range(len(ell)) for z in ((1, 1j) if m[i] else (1,)) if ell[i] > 1]
    unit = np.eye(len(ell), dtype=complex) / np.where(m, np.sqrt(2), 1)
    y = [hp.alm2map(z * unit[i], NSIDE)[observed] for i, z in modes]
    return np.transpose(y), ell[[i for i, _ in modes]]


def exact_means(x, observed):
    """By Woodbury's identity the pixels' covariance N + Y S Y^T is inverted among the modes.

    The log likelihood is smooth, so it is evaluated at a few points and interpolated to many.
    """
    (y, ell), noise = harmonics(observed), skies.NOISE / hp.nside2pixarea(NSIDE)
    gram, projected = y.T @ y / noise, y.T @ x[:, observed].T / noise
    low, high = np.transpose(list(skies.PRIORS.values()))
    nodes = np.polynomial.chebyshev.chebpts1(8)
    nodes, log_l = np.stack(np.meshgrid(nodes, nodes, nodes), -1).reshape(-1, 3), []
    for s in skies.spectrum(low + (high - low) * (nodes + 1) / 2, NSIDE)[:, ell]:
        root = cho_factor(gram + np.diag(1 / s), lower=True)[0]
        fit = (solve_triangular(root, projected, lower=True) ** 2).sum(0)
        log_l.append(fit / 2 - np.log(root.diagonal()).sum() - np.log(s).sum() / 2)
    dense = 2 * qmc.Sobol(3, seed=0).random(32 * POINTS) - 1
    terms = [np.polynomial.chebyshev.chebvander3d(*u.T, [7] * 3) for u in (nodes, dense)]
    weights = softmax(terms[1] @ np.linalg.solve(terms[0], log_l), axis=0)
    return low + (high - low) * (weights.T @ dense + 1) / 2


def measure(folder, masked):
    rng, observed = np.random.default_rng(masked), skies.mask(NSIDE) | (not masked)
    theta, truth = skies.draw(SIMULATIONS, rng), skies.draw(NEW, rng)
    fields, x = (skies.simulate(t, NSIDE, rng).astype("f4") for t in (theta, truth))
    np.save(folder / "mask.npy", observed)
    geometry = 'kind = "sphere"\nordering = "ring"' + '\nmask = "mask.npy"' * masked
    analysis, seconds = train(folder, fields, theta, skies.PRIORS, geometry)
    ours = analysis.posterior(x, np.inf).sample(300, seed=0)
    errors = [mean - truth for mean in (exact_means(x, observed), ours.mean(1))]
    exact, achieved = (np.linalg.det(e.T @ e / NEW) ** (1 / 6) for e in errors)
    return {
        "ratio": exact / achieved,
        "mean_z2": (errors[1] ** 2 / ours.var(1)).mean(0),
        "coverage": analysis.results["coverage"]["passes"],
        "leak_sigmas": analysis.results["mask_leak_sigmas"],
        "sky_fraction": observed.mean(),
        "seconds": seconds,
    }


def main():
    figures = {}
    for name in ("masked", "full"):
        with tempfile.TemporaryDirectory() as folder:
            figures[name] = measure(Path(folder), name == "masked")
        print(name, figures[name], flush=True)
    finish(ratio=min(row["ratio"] for row in figures.values()), **figures)


if __name__ == "__main__":
    main()

"""Galaxy counts from the matter density (DES paper, III.4.2 and III.5)."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import ndtri, pdtr

FEW = 12.0
"""Below this mean, the Poisson distribution is summed term by term."""

MAX_BIAS = 10.0
FITTED_PIXELS = 50000


def expected_counts(
    delta: np.ndarray, unclustered: np.ndarray, bias: float, quadratic: float = 0.0
) -> np.ndarray:
    """Eq. 9 on the footprint, clipped at 0 and scaled back to the total of `unclustered`.

    The contrast is to the footprint's own mean, as an observer's is. `quadratic` is b_2.
    """
    mean = float(delta.mean(dtype=float))
    delta = (delta - mean) / (1 + mean)
    density = 1 + float(bias) * delta
    if quadratic:
        density += quadratic / 2 * (delta**2 - delta.var())
    counts = unclustered * density.clip(0)
    return np.asarray(counts * float(unclustered.sum(dtype=float) / counts.sum(dtype=float)))


def _summed(mean: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The Poisson quantile at levels `u`, by summing the distribution's terms."""
    term, counts = np.exp(-mean), np.zeros(len(u), np.uint8)
    left = u - term
    for k in range(1, 16):
        counts += left > 0
        term *= mean
        term *= 1 / k
        left -= term
    far = np.flatnonzero(left > 0)
    counts[far] = _expanded(mean[far], u[far])
    return counts


def _expanded(mean: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The Poisson quantile by Temme's expansion, with its error bound, as in Giles 2016."""
    w, root = ndtri(u), np.sqrt(mean)
    w2 = w * w
    excess = root * w + (1 / 3 + w2 / 6) - w * (1 / 36 + w2 / 72) / root
    bound = (1 / 40 + w2 * (1 / 80 + w2 / 160)) / mean + 1e-5 * root
    quantile = mean.astype(float) + excess
    counts = np.floor(quantile + bound)
    doubtful = np.flatnonzero(quantile - bound < counts)
    while len(doubtful):
        at = counts[doubtful]
        doubtful = doubtful[pdtr(at - 1, mean[doubtful].astype(float)) >= u[doubtful]]
        counts[doubtful] -= 1
    return np.asarray(counts)


def poisson(mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Poisson counts (n,) by inverse transform, so that mocks with one seed share their noise."""
    mean = mean.astype(np.float32, copy=False)
    u = rng.random(len(mean), np.float32).clip(2**-25)
    if np.count_nonzero(few := mean < FEW) > len(mean) / 2:
        counts, rest = _summed(mean.clip(max=FEW), u).astype(np.float32), np.flatnonzero(~few)
        counts[rest] = _expanded(mean[rest], u[rest])
    else:
        counts, rest = _expanded(mean.clip(FEW), u).astype(np.float32), np.flatnonzero(few)
        counts[rest] = _summed(mean[rest], u[rest])
    return counts


def fit_bias(deltas: np.ndarray, unclustered: np.ndarray, observed: np.ndarray) -> float:
    """The bias with which `deltas` (n_cutouts, n_pixels) give the histogram of `observed` counts.

    It minimises the squared distance between the cumulative histograms, at equal mean counts.
    """
    every = slice(None, None, 1 + deltas.size // FITTED_PIXELS)
    uniform = (unclustered * (observed.mean(dtype=float) / unclustered.mean(dtype=float)))[every]
    levels = np.quantile(observed, np.linspace(0.04, 0.96, 24), method="lower")
    below = np.searchsorted(np.sort(observed), levels, "right") / len(observed)

    def distance(bias: float) -> float:
        means = np.sort(np.concatenate([expected_counts(d[every], uniform, bias) for d in deltas]))
        nodes = means[((np.arange(400) + 0.5) / 400 * len(means)).astype(int)]
        return float(((pdtr(levels[:, None], nodes).mean(1) - below) ** 2).sum())

    options = {"xatol": 1e-3}
    return float(minimize_scalar(distance, bounds=(0, MAX_BIAS), options=options).x)

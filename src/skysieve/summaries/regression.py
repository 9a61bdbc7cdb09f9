"""Sparse Bayesian regression of the parameters on many statistics, in closed form."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

ITERATIONS = 10
MAX_FEATURES = 1500
INTERACTIONS = 240


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse of a positive definite matrix, in a third of the general routine's time."""
    lower = np.tril(lapack.dpotri(np.linalg.cholesky(matrix), lower=True)[0])
    inverse: np.ndarray = lower + np.tril(lower, -1).T
    return inverse


def relevance_regression(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ridge regression of y (n, k) on x (n, p) that tunes a penalty for each feature.

    The penalties follow MacKay's evidence updates (automatic relevance determination), so a
    feature that adds nothing adds no noise. Returns the weights (p, k), and the leave-one-out
    predictions (n, k).
    """
    (n, p), k = x.shape, y.shape[1]
    weights = np.zeros((p, k))
    kept = np.flatnonzero(x.any(0))
    if p > MAX_FEATURES:
        # Keeps the cost linear in p: features must first earn a place among their neighbours.
        blocks = np.array_split(x, -(-2 * p // MAX_FEATURES), axis=1)
        size = np.concatenate([np.abs(relevance_regression(b, y)[0]).sum(1) for b in blocks])
        kept = np.argsort(-size)[: min(MAX_FEATURES, np.count_nonzero(size))]
    x = x[:, kept]
    gram, xy, yy = x.T @ x, x.T @ y, y.T @ y
    active, penalty = np.arange(len(kept)), np.full(len(kept), 1e-3 * n + len(kept) / 20)
    for iteration in range(ITERATIONS + 1):
        if not len(active):
            return weights, np.zeros_like(y)
        block = gram[np.ix_(active, active)]
        inverse = _inverse(block + np.diag(penalty))
        w = inverse @ xy[active]
        if iteration == ITERATIONS:
            break
        determined = 1 - penalty * np.diag(inverse)
        squares = yy - w.T @ xy[active] - w.T @ (penalty[:, None] * w)
        noise = squares / max(n - determined.sum(), 1) + 1e-8 * np.eye(k)
        signal = (w * np.linalg.solve(noise, w.T).T).sum(1)
        penalty = np.maximum((k * determined + 0.5) / np.maximum(signal, 1e-30), 1e-9 * n)
        useful = penalty < 100 * np.diag(block)
        active, penalty = active[useful], penalty[useful]
    x = x[:, active]
    leverage = np.minimum(((x @ inverse) * x).sum(1, keepdims=True), 1 - 1e-6)
    weights[kept[active]] = w
    return weights, (x @ w - leverage * y) / (1 - leverage)


def moments(u: np.ndarray) -> np.ndarray:
    """The parameters (n, d), their squares and, for d <= 4, their products, at zero mean."""
    d = u.shape[1]
    i, j = np.triu_indices(d) if d <= 4 else np.diag_indices(d)
    return np.hstack([u, u[:, i] * u[:, j] - (i == j)])


def _with_one(x: np.ndarray) -> np.ndarray:
    return np.hstack([x, np.ones((len(x), 1))])


def _interactions(first: np.ndarray, leading: np.ndarray, d: int) -> np.ndarray:
    """Features for a regression whose weights vary with the first estimate of the parameters."""
    bounded = 4 * np.tanh(first / 4)
    i, j = np.triu_indices(first.shape[1] if d <= 4 else d)
    local = (leading[:, :, None] * bounded[:, None, :d]).reshape(len(first), -1)
    return _with_one(np.hstack([first, bounded[:, i] * bounded[:, j], leading, local]))


@dataclass(frozen=True)
class Regression:
    """Two regressions that turn statistics z into summaries.

    The first predicts `moments(u)`, which are sufficient where log p(z | u) is quadratic in u.
    The second predicts u, from the first and from the `leading` statistics weighted by it.
    """

    first: np.ndarray
    leading: np.ndarray
    second: np.ndarray

    @classmethod
    def fit(cls, z: np.ndarray, u: np.ndarray, weights: np.ndarray) -> "Regression":
        """From statistics (n, p), standardised parameters (n, d) and each row's weight (n,)."""
        d, root = u.shape[1], np.sqrt(weights / weights.mean())[:, None]
        first, held_out = relevance_regression(_with_one(z) * root, moments(u) * root)
        leading = np.argsort(-np.abs(first[:-1, :d]).sum(1))[: min(60, INTERACTIONS // d)]
        features = _interactions(held_out / root, z[:, leading], d)
        return cls(first, leading, relevance_regression(features * root, u * root)[0])

    def __call__(self, z: np.ndarray) -> np.ndarray:
        """Summaries (n, d + n_moments), of which the first d estimate u."""
        first = _with_one(z) @ self.first
        features = _interactions(first, z[:, self.leading], self.second.shape[1])
        return np.hstack([features @ self.second, first])

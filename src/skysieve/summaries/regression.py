"""Closed-form regressions of the parameters on many statistics: sparse, MOPED, and their blend."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import nnls

from skysieve.summaries.targets import moments

ITERATIONS = 10
MAX_FEATURES = 1500
INTERACTIONS = 240
BAGS, MANY_FEATURES = 3, 200
"""So many features are fitted in three bags, each without a third of them."""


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


def _bagged(
    x: np.ndarray, y: np.ndarray, copies: np.ndarray, bags: int, first_kept: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of relevance regressions on the `copies` of the rows, and on bags of the columns.

    Which of many similar features a fit picks is partly chance, and bagging averages that away.
    Every bag has the first `first_kept` columns, and the last.
    """
    count, columns = max(bags, len(copies)), np.arange(x.shape[1])
    weights, held_out, fits = (
        np.zeros((x.shape[1], y.shape[1])),
        np.zeros(y.shape),
        np.zeros(len(y)),
    )
    always = (bags == 1) | (columns < first_kept) | (columns == columns[-1])
    for i in range(count):
        rows, used = copies[i % len(copies)], always | (columns % bags != i % bags)
        w, predictions = relevance_regression(x[np.ix_(rows, used)], y[rows])
        weights[used] += w / count
        held_out[rows] += predictions
        fits += rows
    return weights, held_out / fits[:, None]


def moped(z: np.ndarray, y: np.ndarray, weights: np.ndarray, d: int) -> np.ndarray:
    """Weights (p + 1, k) that estimate y (n, k) under the model z = y B + Gaussian noise.

    This is MOPED (Heavens et al. 2000) with the noise's covariance shrunk towards its diagonal,
    which is a ridge regression on statistics of unit noise. Leave-one-out errors in the first d
    columns of y choose the shrinkage.
    """
    if min(z.shape) > MAX_FEATURES:  # the eigenvectors of more would take minutes
        some = np.linspace(0, len(z) - 1, MAX_FEATURES).astype(int)
        z, y, weights = z[some], y[some], weights[some]
    n, share = len(z), weights / weights.sum()
    root, z_mean, y_mean = np.sqrt(n * share)[:, None], share @ z, share @ y
    x, y = (z - z_mean) * root, (y - y_mean) * root
    noise = np.sqrt((x - y @ np.linalg.lstsq(y, x)[0]).var(0) + 1e-8)
    x = x / noise
    if x.shape[1] <= n:
        power, axes = np.linalg.eigh(x.T @ x)
        basis = x @ axes / np.sqrt(power.clip(1e-9))
    else:
        power, basis = np.linalg.eigh(x @ x.T)
    power, along, squares = power.clip(0), basis.T @ y, basis**2

    def trial(penalty: float) -> tuple[float, float, np.ndarray]:
        kept = power / (power + penalty)
        leverage = np.minimum(squares @ kept + share, 1 - 1e-6)[:, None]
        held_out = (basis @ (kept[:, None] * along) - leverage * y) / (1 - leverage)
        rescaling = np.linalg.lstsq(held_out, y, 1e-6)[0]  # undoes the ridge's shrinkage
        return log_error((held_out @ rescaling - y)[:, :d]), penalty, rescaling

    _, penalty, rescaling = min(map(trial, n * np.geomspace(1e-5, 30, 14)), key=lambda t: t[0])
    w = x.T @ (basis @ (along / (power + penalty)[:, None])) @ rescaling / noise[:, None]
    return np.vstack([w, y_mean - z_mean @ w])


def _covariance(errors: np.ndarray) -> np.ndarray:
    return np.asarray(errors.T @ errors / len(errors) + 1e-12 * np.eye(errors.shape[1]))


def log_error(errors: np.ndarray) -> float:
    """The log of det(E)^(1 / 2d), where E is the mean outer product of `errors` (n, d)."""
    return float(np.linalg.slogdet(_covariance(errors))[1] / 2 / errors.shape[1])


def whitening(errors: np.ndarray) -> np.ndarray:
    """The matrix (d, d) that gives `errors` (n, d) a unit covariance, from the right."""
    return np.linalg.inv(np.linalg.cholesky(_covariance(errors))).T


def excess_error(errors: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """What each row (n,) of `errors` (n, d) adds to `log_error`, over that of the `reference`.

    That is to first order, and its scatter gives the difference an uncertainty.
    """
    white = np.array([errors, reference]) @ whitening(reference)
    return np.asarray((white[0] ** 2 - white[1] ** 2).mean(1) / 2)


def best_shares(errors: np.ndarray) -> np.ndarray:
    """Shares (c,) that add up to 1, for the best mean of c estimators with `errors` (c, n, d)."""
    white = (errors @ whitening(min(errors, key=log_error))).reshape(len(errors), -1).T
    # The last row asks for a sum of 1, which only rescales the best shares.
    system = np.vstack([white / np.sqrt(len(white)), np.ones(len(errors))])
    shares = nnls(system, np.arange(len(system)) == len(white))[0]
    return np.asarray(shares / shares.sum())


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
    def fit(
        cls, z: np.ndarray, u: np.ndarray, weights: np.ndarray, copy: np.ndarray | int = 0
    ) -> "Regression":
        """From statistics (n, p), standardised parameters (n, d) and each row's weight (n,).

        It is sparse, so it suits a few telling statistics among many. Each `copy` of the
        simulations is fitted alone: one fit would take the copies for new evidence, and overfit.
        """
        d, root = u.shape[1], np.sqrt(weights / weights.mean())[:, None]
        copies = np.broadcast_to(copy, len(z)) == np.unique(copy)[:, None]
        bags = BAGS if z.shape[1] >= MANY_FEATURES else 1
        first, held_out = _bagged(_with_one(z) * root, moments(u) * root, copies, bags, 0)
        leading = np.argsort(-np.abs(first[:-1, :d]).sum(1))[: min(60, INTERACTIONS // d)]
        features = _interactions(held_out / root, z[:, leading], d)
        second = _bagged(features * root, u * root, copies, bags, first.shape[1])[0]
        return cls(first, leading, second)

    @classmethod
    def moped(cls, z: np.ndarray, u: np.ndarray, weights: np.ndarray) -> "Regression":
        """As `fit`, for a linear signal that is spread over many statistics."""
        first, d = moped(z, moments(u), weights, u.shape[1]), u.shape[1]
        terms = _interactions(first[:1], np.empty((1, 0)), d).shape[1]
        return cls(first, np.empty(0, int), np.eye(terms, d))

    def __call__(self, z: np.ndarray) -> np.ndarray:
        """Summaries (n, d + n_moments), of which the first d estimate u."""
        first = _with_one(z) @ self.first
        features = _interactions(first, z[:, self.leading], self.second.shape[1])
        return np.hstack([features @ self.second, first])


@dataclass(frozen=True)
class Blend:
    """A weighted mean of regressions. A row of `shares` (c, width) is one's, for each summary."""

    regressions: list[Regression]
    shares: np.ndarray

    def __call__(self, z: np.ndarray, *others: np.ndarray) -> np.ndarray:
        """`others` are ready-made summaries, for any further rows of `shares`."""
        each = [*(regression(z) for regression in self.regressions), *others]
        return np.asarray((self.shares[:, None] * each).sum(0))

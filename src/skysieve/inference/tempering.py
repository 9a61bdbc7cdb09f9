"""Tempering: the power beta of a likelihood that makes its posteriors as wide as their errors.

Jitter and the mean over members widen a posterior, and overfitting narrows it, each by an amount
that depends on the cut.
"""

import numpy as np
from scipy.special import softmax

COMMON, BY_CUT = 0.15, 0.05
"""The widths of Gaussian priors on the constant in log beta, and on each feature of the cut."""

MAX_NATS = 30.0
"""No field's log likelihood counts for more than this in the response to beta."""


def terms_of(cut: np.ndarray, code: np.ndarray) -> np.ndarray:
    """What log beta is linear in (n, K), each scaled so that its coefficient is a unit normal.

    Cuts (n, n_probes) that turn a probe off have their own terms. `code` encodes the cut.
    """
    whole = cut.all(1, keepdims=True)
    return np.hstack([x * on for on in (whole, ~whole) for x in (COMMON, BY_CUT * code)])


def power(coefficients: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """beta (n,)."""
    return np.asarray(np.exp(terms @ coefficients))


def fit(log_l: np.ndarray, log_w: np.ndarray, terms: np.ndarray, independent: float) -> np.ndarray:
    """The coefficients (K,) of log beta at which the truth's mean HPD rank is 1/2.

    Each of n held-out fields has its true parameters first, and then draws of a proposal q.
    `log_l` (n, 1 + m) is the likelihood at those, and `log_w` is log(prior / q). The fields are
    worth that many `independent` ones. Ranks are used, so that a few stray fields do not decide.
    """
    log_l = np.where(np.isfinite(log_w), log_l - log_l[:, :1], 0)
    above, x = np.sign(log_l) / 2, np.zeros(terms.shape[1])
    for _ in range(10):  # Gauss-Newton, on excesses that would be uniform, with variance 1 / 12
        scaled = power(x, terms)[:, None] * log_l
        # With the truth among the draws, a calibrated posterior's mean excess is exactly 0.
        w = softmax(scaled + log_w, 1)
        excess = (w * above).sum(1)
        slope = (w * (above - excess[:, None]) * scaled.clip(-MAX_NATS, MAX_NATS)).sum(1).mean()
        weight = 12 * slope * independent / len(terms)
        curvature = weight * slope * terms.T @ terms + np.eye(len(x))
        x -= np.linalg.solve(curvature, weight * excess @ terms + x)
    return x

"""The power of a likelihood that makes its posteriors as wide as their errors.

Jitter and the mean over members widen a posterior, and overfitting narrows it, each by an amount
that depends on the cut.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

COMMON, BY_CUT = 0.15, 0.05
"""The widths of Gaussian priors on the constant in log beta, and on each of the code's terms."""

STRAY = 30.0
"""A truth that is this many nats below its best rival counts no further."""


def terms_of(cut: np.ndarray, code: np.ndarray) -> np.ndarray:
    """What log beta is linear in (n, K), each scaled so that its coefficient is a unit normal.

    Cuts (n, n_probes) that turn a probe off have terms of their own in the `code`.
    """
    whole = cut.all(1, keepdims=True)
    return np.hstack([x * on for on in (whole, ~whole) for x in (COMMON, BY_CUT * code)])


def power(coefficients: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """beta (n,)."""
    return np.asarray(np.exp(terms @ coefficients))


def fit(log_l: np.ndarray, log_w: np.ndarray, terms: np.ndarray, evidence: float) -> np.ndarray:
    """The coefficients (K,) for which prior x likelihood^beta best picks out the truth.

    Each of n held-out fields has its true parameters first, and then draws of a proposal q.
    `log_l` (n, 1 + m) is the likelihood at those, and `log_w` is log(prior / q). The fields are
    worth `evidence` independent ones.
    """
    inside = np.isfinite(log_w)
    log_l = np.where(inside, log_l - log_l[:, :1], 0).clip(max=STRAY)
    log_w = np.where(inside, log_w - log_w[:, :1], -np.inf)

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = power(x, terms)[:, None] * log_l
        slope = (softmax(scaled + log_w, 1) * scaled).sum(1) @ terms / len(terms)
        return evidence * logsumexp(scaled + log_w, 1).mean() + x @ x / 2, evidence * slope + x

    return np.asarray(minimize(objective, 0 * terms[0], jac=True, method="L-BFGS-B").x)

"""The density of a posterior that is known only by its samples."""

import numpy as np
import torch
from scipy.special import digamma, gammaln

NEIGHBOURS = 12


def neighbour_log_density(points: np.ndarray) -> np.ndarray:
    """The log density (n, m) at each of `points` (n, m, d), from its neighbours among the rest.

    With the truth as one of the points, all are treated alike, so its rank is exactly uniform
    for a calibrated posterior however rough the estimate is.
    """
    _, m, d = points.shape
    centred = points - points.mean(1, keepdims=True)
    covariance = centred.swapaxes(1, 2) @ centred / m
    root = np.linalg.cholesky(covariance + 1e-12 * np.eye(d) * covariance + 1e-300 * np.eye(d))
    white = torch.from_numpy(np.linalg.solve(root, centred.swapaxes(1, 2))).mT
    radii = [torch.cdist(w, w).kthvalue(NEIGHBOURS + 1).values for w in white.split(32)]
    log_ball = d / 2 * np.log(np.pi) - gammaln(d / 2 + 1) + np.linalg.slogdet(root)[1][:, None]
    log_radius = torch.cat(radii).clamp(min=1e-12).log().numpy()
    log_q: np.ndarray = digamma(NEIGHBOURS) - digamma(m) - log_ball - d * log_radius
    return log_q

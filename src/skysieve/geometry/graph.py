"""HEALPix pixels as a graph, as in DeepSphere (Perraudin et al. 2019; Defferrard et al. 2020)."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import eigsh
from scipy.spatial import KDTree
from torch import Tensor

from skysieve.geometry.pixels import Pixels

WIDTHS = {32: 0.05172, 64: 0.025403, 128: 0.012695, 256: 0.006351}
"""DeepSphere's kernel widths for 60 neighbours. Others follow as 1.655 / nside."""


def as_tensor(matrix: sparse.csr_array) -> Tensor:
    parts = (matrix.indptr.astype("i4"), matrix.indices.astype("i4"), matrix.data.astype("f4"))
    starts, columns, values = map(torch.from_numpy, parts)
    with warnings.catch_warnings(action="ignore"):  # torch calls its CSR a beta
        return torch.sparse_csr_tensor(starts, columns, values, matrix.shape)


def gaussian_kernels(pixels: Pixels, sigmas: Sequence[float]) -> list[sparse.csr_array]:
    """Sampled Gaussians, of up to a pixel's width [radians]. Rows sum to 1 away from edges."""
    n, k = len(pixels), min(37, len(pixels))
    chords, near = KDTree(pixels.vectors).query(pixels.vectors, k, workers=torch.get_num_threads())
    order = near.argsort(1)
    chords, near = (
        np.take_along_axis(x, order, 1) for x in (chords.astype("f4"), near.astype("i4"))
    )
    kernels = []
    for sigma in sigmas:
        w = np.exp(-((chords / np.float32(sigma)) ** 2) / 2)
        w /= np.maximum(w.sum(1, keepdims=True), np.median(w.sum(1)))
        kernels.append(sparse.csr_array((w.ravel(), near.ravel(), k * np.arange(n + 1)), (n, n)))
    return kernels


def laplacian(pixels: Pixels, neighbours: int = 60) -> sparse.csr_array:
    """The normalised Laplacian L, as 1.5 L / (1.02 lambda_max) - 1: its spectrum is -1 to 0.47.

    Each pixel is joined to its nearest `neighbours`, with the weight 2^-(chord / width)^2.
    """
    n, k = len(pixels), min(neighbours, len(pixels) - 1)
    if not k:
        return -sparse.eye_array(1, format="csr")
    width = WIDTHS.get(pixels.nside, 1.655 / pixels.nside) * np.sqrt(neighbours / 60)
    chords, near = KDTree(pixels.vectors).query(pixels.vectors, np.arange(2, k + 2))
    weights = np.maximum(2.0 ** -((chords / width) ** 2), 1e-12)  # no pixel is left unjoined
    w = sparse.csr_array((weights.ravel(), near.ravel(), k * np.arange(n + 1)), (n, n))
    w = w.maximum(w.T)
    root, identity = sparse.diags_array(w.sum(1) ** -0.5), sparse.eye_array(n)
    normalised = identity - root @ w @ root
    start = np.random.default_rng(0).standard_normal(n)
    top = eigsh(normalised, 1, which="LA", v0=start, tol=1e-4, return_eigenvectors=False)[0]
    return sparse.csr_array(1.5 / (1.02 * top) * normalised - identity).sorted_indices()

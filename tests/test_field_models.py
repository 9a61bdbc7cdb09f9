"""The two generative models of flat maps."""

import numpy as np
import pytest
import torch
from scipy import stats

from skysieve.geometry import Grid
from skysieve.summaries.autoregressive import PixelModel
from skysieve.summaries.field_models import Refinement
from skysieve.summaries.preprocessing import Preprocessing
from skysieve.summaries.trenf import TRENF


@pytest.mark.parametrize("shape", [(6, 8), (4, 4, 4)])
def test_the_flow_is_normalised_at_any_parameters(rng, shape):
    """The mean score of a normalised density is zero, and so it has no slope in a constant."""
    flow, transform = TRENF(Grid(shape, shape), 1, 2), Preprocessing((1, *[1] * len(shape)))
    transform.softening.fill_(1e3), transform.std.fill_(1e-3)
    transform.origin.zero_(), transform.mean.zero_()
    flow.weights.data[:, 1:3] = torch.tensor(rng.normal(0, 0.3, flow.weights[:, 1:3].shape))
    x, u = (
        torch.tensor(rng.standard_normal((6000, 1, *shape))),
        torch.zeros(6000, 2, requires_grad=True),
    )
    log_p = flow.log_prob(x, u, transform)
    np.testing.assert_allclose(log_p.detach(), -(x**2).flatten(1).sum(1) / 2, atol=1e-2)
    scores = torch.autograd.grad(log_p.sum(), u)[0].numpy()
    assert scores.std() > 0.5 and stats.ttest_1samp(scores, 0).pvalue.min() > 1e-3


def test_a_pixel_is_predicted_from_earlier_ones_and_the_features_are_symmetric(rng):
    model, pixels = PixelModel((12, 12)), np.arange(144)
    g = torch.tensor(rng.standard_normal((1, 12, 12)), dtype=torch.float32, requires_grad=True)
    model.loss(g, np.array([6 * 12 + 6]), 0).backward()
    assert g.grad.flatten().nonzero().max() == 6 * 12 + 6 and g.grad.count_nonzero() == 13
    g = g.detach()
    each = model.fisher_vectors(torch.cat([g, g.mT, g.flip(1), g.roll(5, 2), g.abs()]), pixels)
    np.testing.assert_allclose(each[1:4], each[[0, 0, 0]], atol=1e-3)
    assert (each[4] - each[0]).abs().max() > 0.5


def test_the_refinement_learns_a_fisher_matrix_that_varies(rng):
    u = rng.uniform(-1.7, 1.7, (3000, 2))
    start = u + rng.normal(0, 0.1, u.shape)
    scores = (u - start) / (1 + 0.3 * start[:, :1])
    step = Refinement.fit(start[:2000], scores[:2000], u[:2000], np.ones((1, 2000)))
    assert (step(start, scores, 0) - u)[2000:].std() < 0.015

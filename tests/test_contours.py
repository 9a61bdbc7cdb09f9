"""Corner plots, on samples whose densities are known."""

import numpy as np
import pytest
from scipy import stats

from skysieve.report.observation_figures import corner
from skysieve.report.style import BLUE, house_style


def corner_axes(samples, names="ab"):
    with house_style():
        figure = corner([("samples", samples, BLUE, True)], names, None)
        figure.draw_without_rendering()
    return np.reshape(figure.axes, (len(names), len(names)))


@pytest.mark.parametrize("rho", [0.0, -0.99])
def test_contours_hold_their_share_even_along_a_tight_degeneracy(rho, rng):
    drawn, fresh = rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], (2, 5000)) * [1, 1e-9]
    regions = [c.get_paths()[0] for c in corner_axes(drawn)[1, 0].collections]
    shares = [region.contains_points(fresh).mean() for region in regions]
    assert shares == pytest.approx([0.95, 0.68], abs=0.025)


def test_a_density_keeps_its_height_at_an_edge_and_its_tail_elsewhere(rng):
    samples = np.abs(rng.standard_normal((20000, 1)))
    x, density = corner_axes(samples, "a")[0, 0].lines[0].get_data()
    assert x.min() >= 0
    np.testing.assert_allclose(density, stats.norm.pdf(x) / stats.norm.pdf(0), atol=0.06)


def test_constant_and_dependent_columns_are_drawn_in_silence(rng, capfd, caplog):
    a = rng.standard_normal(300)
    axes = corner_axes(
        np.column_stack([a, 2 * a, np.sin(a) ** 2 + np.cos(a) ** 2]),
        ["$\\bad$", "twice", "constant"],
    )
    assert axes[2, 0].get_xlabel() == r"\$\bad\$"
    assert axes[1, 0].collections and not axes[2, 0].collections
    assert capfd.readouterr() == ("", "") and not caplog.records

import numpy as np
import pytest

from skysieve.checks.chi_squared import ChiSquared
from skysieve.checks.ranks import Calibration, Null, rank_p_values
from skysieve.summaries.emulator import Emulator

SCALES, TESTS = np.array([1.0, 2.0, 4.0, np.inf]), ["x", "y", "z"]
SHARES = np.array([0.6, 0.3, 0.1])


def scores(rng, n, copies=1, shared=0.0):
    """Tests in unlike units, whose fields share part of their scatter within a simulation."""
    common = rng.standard_normal((n, 4, 3)).repeat(copies, 0)
    own = rng.standard_normal(common.shape)
    return (shared**0.5 * common + (1 - shared) ** 0.5 * own) * [1, 100, 0.01] + [0, -50, 3]


def calibrate(rng, n, copies=1, shared=0.0):
    ids = np.arange(n).repeat(copies)
    null = scores(rng, n, copies, shared)
    return Calibration.fit(scores(rng, 100), null, np.ones(len(ids)) / copies, ids, SHARES)


def test_p_value_is_one_plus_rank_over_n_plus_one():
    null, ones, ids = np.arange(19.0), np.ones(19), np.arange(19)
    p = rank_p_values(np.array([99, 18, 9.5, -1]), null, ones, ids)
    assert p.tolist() == [1 / 20, 2 / 20, 10 / 20, 1]
    assert rank_p_values(np.array([99.0]), null.repeat(6), ones.repeat(6), ids.repeat(6)) == 1 / 20


@pytest.mark.parametrize(
    ("copies", "shared", "least"), [(1, 0, 0.045), (6, 1, 0.045), (6, 0.5, 0.035)]
)
def test_five_per_cent_are_cut_short_over_many_calibration_sets(rng, copies, shared, least):
    verdicts = [
        calibrate(rng, 99, copies, shared).verdict(scores(rng, 200), SCALES, TESTS)
        for _ in range(300)
    ]
    assert least < np.mean([v.trusted_scale < np.inf for v in verdicts]) < 0.055
    assert least < np.mean([v.p_values <= 0.05 for v in verdicts]) < 0.055
    assert all((v.passes == (v.trusted_scale == np.inf)).all() for v in verdicts)
    assert min(v.p_value.min() for v in verdicts) == verdicts[0].smallest_p_value == 0.01


def test_trusted_scale_stops_at_the_first_failure(rng):
    typical = np.tile([0.0, -50, 3], (4, 4, 1))
    typical[0, 0, 2], typical[1, 2, 0], typical[2, 1, 1] = 3.1, 10, np.nan
    verdict = calibrate(rng, 200).verdict(typical, SCALES, TESTS)
    assert verdict.trusted_scale.tolist() == [0, 2, 1, np.inf]
    assert verdict.passes.tolist() == [False, False, False, True]


def test_once_data_fail_the_last_trusted_rung_must_pass_by_itself(rng):
    doubtful = np.tile([0.0, -50, 3], (2, 4, 1))
    doubtful[:, 2, 0], doubtful[1, 3, 0] = 2.0, 10
    verdict = calibrate(rng, 2000).verdict(doubtful, SCALES, TESTS)
    assert (verdict.p_values[:, 2] < 0.05).all()
    assert verdict.trusted_scale.tolist() == [np.inf, 2]
    assert verdict.decisive_rung.tolist() == [3, 3]


def test_weighted_ranks_are_for_the_stated_prior(rng):
    null = rng.exponential(2, 20000)
    p = rank_p_values(np.array([3.0]), null, np.exp(-null / 2), np.arange(20000))
    assert p[0] == pytest.approx(np.exp(-3), rel=0.06)


def test_false_alarms_are_located_in_the_prior(rng):
    position = rng.random((3000, 1))
    null = scores(rng, 3000) + np.where(position > 2 / 3, 1, 0)[..., None] * [1, 100, 0.01]
    calibration = Calibration.fit(null, null, np.ones(3000), np.arange(3000), SHARES)
    rate, _ = Null.of([calibration]).false_alarms(position)
    assert rate.mean() == pytest.approx(0.05, abs=0.005)
    assert rate[0, 2] > 2 * rate[0, 0]


@pytest.mark.parametrize("n", [25, 150])
def test_calibration_fields_are_judged_as_if_their_simulation_were_not_in_the_null(rng, n):
    ids = rng.permutation(3 * np.arange(n).repeat(rng.integers(1, 5, n)))
    null, weights = scores(rng, len(ids)).round(1), rng.uniform(0.9, 1.1, len(ids))
    weights /= np.bincount(ids)[ids]
    validation, tests = scores(rng, 100), ["x", "a alone", "b alone"]
    calibration = Calibration.fit(validation, null, weights, ids, SHARES)
    pooled = Null.of([calibration])
    found = pooled.verdict(pooled.z[None], SCALES, tests, leave_out=ids)
    for own in ids == np.unique(ids)[:, None]:
        others = Calibration.fit(validation, null[~own], weights[~own], ids[~own], SHARES)
        expected = others.verdict(null[own], SCALES, tests)
        for name in ("p_value", "p_values", "test_p_values", "trusted_scales"):
            np.testing.assert_allclose(getattr(found, name)[own], getattr(expected, name))
    rate, _ = pooled.false_alarms(np.zeros((len(ids), 1)))
    assert 0 < rate[0, 0] == pytest.approx(np.average(~found.passes, weights=weights))


def test_residuals_follow_a_mean_and_scatter_that_vary(rng):
    u = rng.uniform(-1.7, 1.7, (4000, 2))
    z = u[:, :1] ** 3 + np.exp(0.6 * u[:, 1:]) * rng.standard_normal((4000, 5))
    r = Emulator.fit(z[:3000], u[:3000], 3000).residuals(z[3000:], u[3000:])
    for half in (u[3000:, 1] > 0, u[3000:, 1] < 0):
        assert r[half].std() == pytest.approx(1, abs=0.08)


def test_chi_squared_uses_correlations(rng):
    covariance = 0.9 + 0.1 * np.eye(6)
    r = rng.multivariate_normal(np.zeros(6), covariance, 4000)
    exact = (r * np.linalg.solve(covariance, r.T).T).sum(1)
    np.testing.assert_allclose(ChiSquared.fit(r, np.arange(4000))(r), exact, rtol=0.15)

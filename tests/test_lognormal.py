import numpy as np
import pytest
from scipy.integrate import trapezoid

from skysieve.geometry import Box
from skysieve.simulations.lognormal import K, Lognormal, matter_power, suppression


@pytest.fixture(scope="module")
def simulator():
    return Lognormal(Box(64, 100.0), depth=200.0)


@pytest.mark.parametrize("point", [(0.1, 0.6), (0.3, 0.8), (0.5, 1.0), (0.12, 1.0)])
def test_interpolated_power_is_pyccls(simulator, point):
    used = (K > 0.01) & (K < 30)
    ours = simulator.power(*point, baryons=0)
    np.testing.assert_allclose(ours[used], matter_power(K[used], *point), rtol=0.006)


@pytest.mark.parametrize("baryons", [0.0, 2.0])
def test_maps_have_the_projected_power_of_pyccl(simulator, rng, baryons):
    point = {"Omega_m": 0.25, "sigma_8": 0.85, "baryons": baryons}
    maps = np.stack([simulator(point, rng) for _ in range(400)])
    assert maps.min() > 0
    assert maps.mean() == pytest.approx(1, abs=0.01)
    measured = (np.abs(np.fft.rfft2(maps, norm="forward")) ** 2).mean(0) * 100.0**2
    q, k_z = simulator.box.grid.q.numpy(), np.linspace(-3, 3, 20001)
    for k in (0.3, 1.0, 1.8):
        ring = np.abs(q / k - 1) < 0.05
        k_3d = np.hypot(q[ring].mean(), k_z)
        power = matter_power(k_3d, 0.25, 0.85) * suppression(k_3d, baryons)
        expected = trapezoid(power * np.sinc(k_z * 100 / np.pi) ** 2, k_z) / (2 * np.pi)
        assert measured[ring].mean() == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize(
    ("hydro", "dark", "strength", "tolerance"),
    [("Bahamas", "Bahamas_DM2", 1.0, 0.02), ("Illustris-1", "Illustris-1-Dark", 2.5, 0.06)],
)
def test_suppression_follows_real_simulations(shared, hydro, dark, strength, tolerance):
    folder, tail = shared / "camels/hydro_vs_dmo_pk", "_delta_m_2048_z0.0_ps_kf_0.5kf.dat"
    (k, with_gas, _), (_, without, _) = (np.loadtxt(folder / (n + tail)).T for n in (hydro, dark))
    assert np.abs(suppression(k, strength) - with_gas / without)[k < 10].max() < tolerance

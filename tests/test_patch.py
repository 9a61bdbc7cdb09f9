import numpy as np
import pytest
import torch
from astropy.io import fits
from shortcuts import including
from toys import NO_NETWORK, QUICK, filtered, job_of, wavenumbers, write_analysis

import skysieve
from skysieve import InputError
from skysieve.geometry import Patch
from skysieve.io.arrays import open_array
from skysieve.io.fields import Fields, read_mask
from skysieve.summaries.flat_statistics import FlatStatistics

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")

Q = np.maximum(wavenumbers(32), 1)
FUNDAMENTAL = 21600 / (32 * 10)  # the multipole of Q = 1, for pixels of 10 arcmin
PATCH = 'kind = "patch"\npixel_arcmin = 10.0\nmask = "mask.fits"'
MASK = np.random.default_rng(5).random((28, 20)) > 0.05
MASK[8:14, 5:11] = MASK[:5, :4] = False


def whole_skies(theta, rng):
    a, b = theta.T[:, :, None, None]
    white = rng.standard_normal((len(theta), 32, 32))
    return filtered(white, np.exp(0.4 * a) * (Q / 6) ** (0.4 * b - 0.5))


def observe(x, hidden=np.nan):
    return np.where(MASK, x[:, :28, :20], hidden)


@pytest.fixture(scope="module")
@including("page")
def analysis(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("patch"), np.random.default_rng(6)
    fits.writeto(folder / "mask.fits", MASK.astype("u1"))
    theta = rng.uniform(-1, 1, (1200, 2))
    fits.writeto(folder / "sky.fits", 3 + observe(whole_skies(theta[:1], rng))[0].astype(">f4"))
    extra = f"[scales]\nladder = [{8 * FUNDAMENTAL}, inf]\n[training]\nsteps = 150\n"
    extra += '[validation]\ntwo_point = false\n[observations]\nsky = { fields = "sky.fits" }'
    config = write_analysis(folder, observe(whole_skies(theta, rng)), theta, PATCH, extra=extra)
    return skysieve.run(config, folder / "run")


def test_the_posterior_is_calibrated_and_near_the_limit(analysis, rng):
    theta = rng.uniform(-0.7, 0.7, (300, 2))
    x = observe(whole_skies(theta, rng))
    samples = analysis.posterior(x, scale=np.inf).sample(200, seed=0)
    slopes = 0.8 * np.stack([np.ones(Q.size), np.log(Q / 6).ravel()])
    limit = np.sqrt(np.diag(np.linalg.inv(slopes @ slopes.T / 2 * MASK.sum() / Q.size)))
    assert (limit / (samples.mean(1) - theta).std(0) > 0.75).all()
    np.testing.assert_allclose((samples.mean(1) - theta).std(0), samples.std(1).mean(0), rtol=0.2)
    assert analysis.results["coverage"]["passes"]
    assert analysis.check(x).passes.mean() > 0.88


@pytest.mark.parametrize("hidden", [0.0, 1e6, -1.6375e30, np.inf])
def test_what_is_under_the_mask_has_no_effect(analysis, rng, hidden):
    x = whole_skies(np.zeros((3, 2)), rng)
    forms = [observe(x), observe(x, hidden), observe(x)[:, MASK], np.ma.masked_invalid(observe(x))]
    for scale in (500.0, np.inf):
        first, *rest = (analysis.posterior(form, scale).sample(5, seed=0) for form in forms)
        assert all(np.array_equal(first, other) for other in rest)
    assert np.isnan(analysis.explain(forms[1][0]).anomaly[~MASK]).all()


def test_nan_where_the_sky_is_observed_is_refused(analysis, rng):
    x = observe(whole_skies(np.zeros((1, 2)), rng))
    x[0, 20, 15] = np.nan
    with pytest.raises(InputError, match=r"at index \[20, 15\]"):
        analysis.check(x)


@including("systematics")
def test_a_listed_contamination_is_not_taken_for_the_masks_leak(tmp_path, rng):
    fits.writeto(tmp_path / "mask.fits", MASK.astype("u1"))
    theta, twins = rng.uniform(-1, 1, (200, 2)), whole_skies(np.zeros((24, 2)), rng)
    np.save(tmp_path / "twins.npy", observe(twins))
    np.save(tmp_path / "loud.npy", observe(filtered(twins, np.where(Q > 8, 1.5, 1))))
    extra = f"{NO_NETWORK}[scales]\nladder = [inf]\n{QUICK}\n[systematics]\nbuiltin = false\n"
    extra += '[contaminations]\nloud = { fields = "loud.npy", reference = "twins.npy" }'
    config = write_analysis(tmp_path, observe(whole_skies(theta, rng)), theta, PATCH, extra=extra)
    results = skysieve.run(config, tmp_path / "run").results
    assert results["systematics"]["mask_leak_sigmas"] == pytest.approx([0], abs=1e-3)


def test_power_above_a_cut_hardly_moves_the_posterior(analysis, rng):
    x = whole_skies(rng.uniform(-1, 1, (100, 2)), rng)
    a, b = (
        analysis.posterior(observe(f), 8 * FUNDAMENTAL).sample(2000, seed=0)
        for f in (x, filtered(x, np.where(Q > 8, 1.2**0.5, 1)))
    )
    shift = np.sqrt((((b - a).mean(1) / a.std(1)) ** 2).mean(0)).max()
    assert shift < 0.1
    assert analysis.results["mask_leak_sigmas"][0] == pytest.approx(shift, abs=0.05)


def test_a_cut_keeps_constants_positivity_and_opposite_edges_apart(rng):
    patch, k = Patch(MASK, 10.0), torch.tensor([[900.0]], dtype=torch.float64)
    constant = torch.tensor(np.where(MASK, 7.0, np.nan))[None, None]
    np.testing.assert_allclose(patch.cut(constant, k), 7)
    np.testing.assert_allclose(patch.embed(constant, torch.tensor(np.inf)), 7)
    assert patch.cut(torch.tensor(rng.lognormal(0, 4, (1, 1, 28, 20))), k).min() > 0
    edge = torch.zeros(1, 1, 28, 20, dtype=torch.float64)
    edge[..., -2:] = 1
    cut = patch.cut(edge, k)[0, 0, 16:26].mean(0)
    assert abs(cut[1] - cut[10]) < 0.15 * (cut[-2] - cut[10])


def test_a_wave_has_its_multipole():
    patch = Patch(np.ones((64, 96), bool), 3.0)
    statistics = FlatStatistics(patch, 1, patch.default_ladder())
    wave = np.cos(1500 * np.radians(3 / 60) * np.arange(96)) * np.ones((1, 1, 64, 1))
    values = statistics(torch.tensor(wave))[0]
    powers = {
        s.band: v for s, v in zip(statistics.labels, values, strict=True) if s.name == "power"
    }
    low, high = max(powers, key=powers.get)
    assert low < 1500 < high


def test_the_fair_universe_layout_with_its_labels_and_noise(tmp_path, rng):
    """(cosmology, realisation, unmasked pixels) in float16, with labels in an array."""
    packed = rng.standard_normal((120, 3, MASK.sum())).astype("f2")
    labels = np.dstack([rng.uniform(-1, 1, (120, 1, 2)).repeat(3, 1), rng.random((120, 3, 1))])
    config = write_analysis(tmp_path, packed, labels[:, 0], PATCH)
    np.save(tmp_path / "label.npy", labels[..., ::-1])
    fits.writeto(tmp_path / "mask.fits", MASK.astype("f8"))
    keys = '"label.npy"\ncolumns = ["T_AGN", "b", "a"]\nnoise = 0.5'
    config.write_text(config.read_text().replace('"theta.txt"', keys))
    simulations = job_of(config).simulations
    np.testing.assert_array_equal(simulations.theta, labels[..., :2].reshape(-1, 2))
    assert simulations.design.field_shape == (1, 28, 20)
    assert simulations.counts()["n_simulations"] == 120
    x = simulations.source.stored.read(np.array([7, 7, 8]))[:, 0]
    noise = x[:, MASK] - packed[2, [1, 1, 2]]
    assert noise.std() == pytest.approx(0.5, rel=0.1)
    assert np.array_equal(noise[0], noise[1])
    assert abs(np.corrcoef(noise[1:])[0, 1]) < 0.2
    assert not x[:, ~MASK].any()


def test_whole_maps_are_not_taken_for_unmasked_pixels(rng):
    mask = np.arange(8)[:, None] == np.full(64, 3)
    assert len(Fields.observed(rng.random((5, 8, 64)), (1, 8, 64), mask)) == 5


def test_fits_files_and_their_faults(tmp_path, rng):
    x = rng.standard_normal((11, 8, 9)).astype("f4")
    for i, image in enumerate(x):
        fits.writeto(tmp_path / f"map{i}.FITS", image)
    np.testing.assert_array_equal(open_array(tmp_path / "map*.FITS")[np.arange(11)], x)
    counts = rng.integers(0, 60000, (8, 9)).astype("u2")  # stored signed, with an offset
    hdus = [fits.PrimaryHDU(), fits.ImageHDU(x, name="kappa"), fits.ImageHDU(counts, name="n")]
    fits.HDUList(hdus).writeto(tmp_path / "both.fits.gz")
    np.testing.assert_array_equal(open_array(f"{tmp_path}/both.fits.gz:kappa"), x)
    np.testing.assert_array_equal(open_array(f"{tmp_path}/both.fits.gz:N"), counts)
    fits.writeto(tmp_path / "cube.fits", x)
    for value in ("0.125", "0.2"):
        fits.writeto(tmp_path / f"Om{value}.fits", x[0])
    (tmp_path / "short.fits").write_bytes((tmp_path / "cube.fits").read_bytes()[:4000])
    for call, name, message in [
        (open_array, "both.fits.gz", "holds 2 arrays"),
        (open_array, "short.fits", "cut short"),
        (open_array, "Om*.fits", "decimal numbers"),
        (open_array, "none*.fits", "No file matches"),
        (read_mask, "map0.FITS", "must be 1 where"),
        (read_mask, "cube.fits", "2-D image"),
    ]:
        with pytest.raises(InputError, match=message):
            call(tmp_path / name)


@pytest.mark.parametrize(
    ("mask", "maps", "arcmin"),
    [
        ("lensing_maps/lenstools_mask.fit", "lensing_maps/lenstools_convergence_z103.fit", 0.41),
        (
            "fair_universe/WIDE12H_bin2_2arcmin_mask.npy",
            "fair_universe/sampled_WIDE12H_bin2_2arcmin_kappa_noisy_test.npy",
            2.0,
        ),
    ],
)
def test_real_maps_and_masks(shared, rng, mask, maps, arcmin):
    patch = Patch(read_mask(shared / "camels" / mask), arcmin)
    fields = Fields.observed(shared / "camels" / maps, (1, *patch.shape), patch.mask)
    statistics = FlatStatistics(patch, 1, patch.default_ladder())
    statistics.fit(fields, np.array([0]), rng)
    x = fields.read(np.array([0]))
    values = statistics(torch.tensor(x))[0].numpy()
    assert np.isfinite(values).all()
    power = np.exp(values[[label.name == "power" for label in statistics.labels]]).sum()
    area = patch.mask.sum() / np.prod(patch.grid.shape)
    variance = power * statistics.preprocessing.unit.item() ** 2 / area
    assert variance == pytest.approx(x[0, 0][patch.mask].var(), rel=0.25)

"""From a projected sky to mocks: footprint, mass mapping, noise and contaminations."""

from dataclasses import replace
from itertools import combinations

import healpy as hp
import numpy as np
import pytest
import torch
from forward_model import Plain
from scipy import stats
from surveys import DES, QUICK, model_of

from skysieve import InputError
from skysieve.geometry import Sphere
from skysieve.geometry.harmonics import Rings
from skysieve.geometry.pixels import Pixels, coordinates, directions, rotation_matrix
from skysieve.io.healpix import Sparse
from skysieve.survey import des_y3
from skysieve.survey.counts import expected_counts, fit_bias, poisson
from skysieve.survey.footprint import Footprint
from skysieve.survey.mass_mapping import L_MIN, mass_map, shear_of
from skysieve.survey.mocks import ExpectedMaps, cut_out
from skysieve.survey.redshifts import Z, mean_evolution, mean_redshift
from skysieve.survey.shapes import Shapes
from skysieve.survey.systematics import CONTAMINATIONS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_of(tmp_path_factory.mktemp("survey"), nside=64)


@pytest.fixture(scope="module")
def sky(model):
    return model.sky()


def test_the_rotation_is_the_papers():
    theirs = hp.Rotator(rot=(0, 0.125, -1.22), eulertype="Y", deg=False).mat
    np.testing.assert_allclose(rotation_matrix(des_y3.ANGLES), theirs, atol=1e-12)
    moved = coordinates(directions(30.0, -30.0) @ rotation_matrix(des_y3.ANGLES).T)
    assert moved == pytest.approx((102.3202, -36.1290), abs=1e-4)


@pytest.mark.parametrize("nside", [16, 64, 256])
def test_four_cutouts_of_the_right_area_never_overlap(nside):
    footprint = Footprint.from_rule(nside, des_y3.ANGLES, des_y3.inside)
    assert footprint.area == pytest.approx(4143, rel=0.03 if nside == 16 else 0.005)
    assert footprint.cutouts.shape == (4, len(footprint))
    assert all(not len(np.intersect1d(a, b)) for a, b in combinations(footprint.cutouts, 2))
    padded, pixels = footprint.padded(np.ones(len(footprint)))
    assert set(pixels[padded == 1]) == set(footprint.pixels)
    assert not (np.bincount(pixels // (nside // 16) ** 2) % (nside // 16) ** 2).any()


@pytest.mark.parametrize(
    ("radius", "dec", "cutouts"), [(20, -40, 4), (20, 0, 2), (30, 90, 2), (120, 0, 1)]
)
def test_a_footprint_gets_the_cutouts_that_fit(radius, dec, cutouts):
    pixels = np.sort(hp.query_disc(64, directions(40.0, dec), np.radians(radius), nest=True))
    footprint = Footprint.from_mask(32, (0, 0), Sparse(64, pixels, np.ones(len(pixels))))
    assert (
        len(footprint.cutouts) == cutouts
        and len(np.unique(footprint.cutouts)) == footprint.cutouts.size
    )
    assert footprint.area == pytest.approx(len(pixels) * hp.nside2pixarea(64, True), rel=0.003)


def test_the_real_files_replace_the_built_in_ones(shared, tmp_path, model):
    des = shared / "des"
    real = model_of(
        tmp_path,
        f'{DES}mask = "{des}/footprint/desy3_coverage_nside128_digitised.fits.gz"\n{QUICK}'
        f'[simulations.sources]\nnz = "{des}/nz/desy3_nz_metacal_bin*.txt"\n'
        f'[simulations.lenses]\nnz = "{des}/nz/desy3_nz_maglim_bin*.txt"\nbins = [1, 2, 3, 4]',
        128,
    ).survey
    assert real.footprint.area == pytest.approx(4183, abs=5) and len(real.footprint.cutouts) == 4
    padding = np.loadtxt(des / "footprint/desy3_rotated_padding_nside16_nest.txt")
    assert np.isin(real.footprint.pixels // 64, padding).all()
    assert np.isin(model.survey.footprint.pixels // 16, padding).all()
    for ours, theirs in ((model.survey.sources, real.sources), (model.survey.lenses, real.lenses)):
        assert np.trapezoid(np.minimum(ours.nz, theirs.nz), Z).min() > 0.94
        np.testing.assert_allclose(mean_redshift(ours.nz), mean_redshift(theirs.nz), atol=0.003)
    for trim, published in (
        (0, [0.762, 0.922, 1.120, 1.319]),
        (0.05, [0.720, 0.884, 1.116, 1.305]),
    ):
        np.testing.assert_allclose(
            mean_evolution(real.sources.nz, 1.5, trim), published, atol=0.005
        )


def test_an_e_mode_comes_back_and_a_b_mode_leaves_nothing(rng):
    sky, ell = Rings(64), hp.Alm.getlm(64)[0]
    alm = (rng.standard_normal((len(ell), 2)) @ [1, 1j]) * (ell >= 2)
    kappa = hp.alm2map(alm, 64)
    assert (mass_map(shear_of(kappa, sky, sky), sky) - kappa).std() < 5e-3 * kappa.std()
    b_mode = np.array(hp.alm2map_spin([0 * alm, alm], 64, 2, 64))
    assert mass_map(b_mode, sky).std() < 5e-3 * kappa.std()


def test_a_point_mass_shears_tangentially_in_every_cutout(model, sky):
    footprint = model.survey.footprint
    at = footprint.locate(directions(40.0, -35.0)[None])[0]
    v = np.transpose(hp.pix2vec(64, footprint.cutouts[0]))
    mass = np.zeros(hp.nside2npix(64))
    mass[footprint.cutouts[:, at]] = 1
    kappa = np.tile(hp.smoothing(mass, sigma=0.02), (4, 1))
    east = np.cross([0, 0, 1], v)
    towards = (east @ v[at]) + 1j * (np.cross(v, east) @ v[at])
    ring = np.abs(np.arccos((v @ v[at]).clip(-1, 1)) - 0.08) < 0.02
    for signal in cut_out(replace(sky, lensing=kappa), model.survey, 0.84):
        gamma = (signal.lensing[0, 0] + 1j * signal.lensing[0, 1])[ring]
        tangential = -gamma * np.exp(-2j * np.angle(towards[ring]))
        assert (tangential.real > 10 * np.abs(tangential.imag)).all()


def high_pass(maps, nside, pixels):
    return Sphere(Pixels(nside, pixels), L_MIN).uncut(torch.from_numpy(maps)).numpy()


def test_the_high_pass_removes_large_scales_alone(rng):
    ell = hp.Alm.getlm(50)[0]
    alm = rng.standard_normal((len(ell), 2)) @ [1, 1j]
    whole, small = (hp.reorder(hp.alm2map(a, 32), r2n=True) for a in (alm, alm * (ell >= 30)))
    assert (high_pass(whole[None] + 7, 32, np.arange(12288))[0] - small).std() < 3e-3 * small.std()


@pytest.mark.parametrize("mean", [0.0, 0.05, 3.0, 11.9, 12.1, 80.0, 3e5])
def test_poisson_counts_are_the_exact_quantiles(mean):
    means = mean * np.random.default_rng(1).choice([1.0, 1.0, 0.5, 3.0], 20000).astype("f4")
    u = np.random.default_rng(0).random(len(means), np.float32).astype(float)
    differences = poisson(means, np.random.default_rng(0)) - stats.poisson.ppf(
        u, means.astype(float)
    )
    assert np.abs(differences).max() <= 1 and np.mean(differences != 0) < 5e-4


@pytest.mark.parametrize("n", [0, 1, 3, 11, 40, 700])
def test_shape_noise_is_that_of_drawing_every_galaxy(n, rng):
    """Heavy tails in both the shapes and the weights, which are correlated."""
    e = rng.exponential(0.2, 50000)
    shapes = Shapes.of([(e, rng.lognormal(3, 0.5, len(e)) / (0.1 + e))])
    pixels = min(200000, 4000000 // max(n, 1))
    ours = np.hypot(*shapes.noise(np.full(400000, n, "f4"), rng))
    e, w = (x.reshape(pixels, n) for x in shapes.galaxies(pixels * n, rng))
    theirs = np.abs((e * w).sum(1)) / (w.sum(1) + 1e-30)
    for power in (2, 4):
        error = np.hypot(*((x**power).std() / np.sqrt(len(x)) for x in (ours, theirs)))
        assert abs(np.mean(ours**power) - np.mean(theirs**power)) <= 3.5 * error
    assert stats.ks_2samp(ours, theirs).statistic < 0.15 / max(n, 1) + 2 / np.sqrt(pixels)


def test_densities_and_noise_power_are_des_y3s(model, sky):
    footprint, blank = model.survey.footprint, replace(sky, lensing=0 * sky.lensing)
    mocks = np.array([m.maps for m in model.observe(blank, {"A_IA": 0.0}, draws=4)])
    density = mocks[:, 4:].sum(2) / footprint.area / 3600
    np.testing.assert_allclose(density.mean(0), [0.150, 0.107, 0.109, 0.146], rtol=1e-3)
    cl = [
        [hp.anafast(x, iter=0)[40:128].mean() for x in footprint.full_sky(m[:4], 0)] for m in mocks
    ]
    per_steradian = np.array([1.476, 1.479, 1.484, 1.461]) * (180 * 60 / np.pi) ** 2
    noise = np.square([0.244, 0.262, 0.259, 0.310]) / per_steradian
    shear = [
        s.noise(np.full(10**5, 5000, "f4"), np.random.default_rng(0))
        for s in model.survey.sources.shapes
    ]
    in_pixels = (
        np.var(shear, axis=(1, 2))
        * 5000
        / model.survey.sources.per_arcmin2
        / (180 * 60 / np.pi) ** 2
    )
    np.testing.assert_allclose(in_pixels, noise, rtol=0.015)
    # The second mask takes a little of the E modes' power with it.
    kept = np.mean(cl, axis=0) / (footprint.area / 41253) / noise
    assert ((kept > 0.88) & (kept < 1)).all()


def test_mocks_match_plain_healpy_step_by_step(tmp_path):
    model = model_of(
        tmp_path, DES + QUICK + "[simulations.sources]\nsigma_e = [1e-6, 1e-6, 1e-6, 1e-6]"
    )
    sky, plain = model.sky(), Plain(model, np.random.default_rng(0), iter=0)
    plain.noise = lambda counts, shapes: 0
    theirs = plain(sky, 1)
    ours = np.array([m.maps for m in model.observe(sky)])
    ours = high_pass(ours, model.survey.footprint.nside, model.survey.footprint.pixels)
    np.testing.assert_allclose(ours[:, :4], theirs[:, :4], atol=1e-3 * theirs[:, :4].std())
    shot = np.sqrt(2 * model.survey.lenses.per_arcmin2 * model.survey.footprint.arcmin2[0])
    np.testing.assert_allclose((ours - theirs)[:, 4:].std((0, 2)), shot, rtol=0.15)


def test_the_cutouts_agree_statistically(model):
    maps = np.array([mock.maps for mock in model.mocks(40)]).reshape(10, 4, 8, -1)
    maps -= maps.mean(-1, keepdims=True)
    for statistic in (maps**2, maps[:, :, 3:4] * maps[:, :, 4:]):
        p = stats.f_oneway(*statistic.mean(-1).swapaxes(0, 1)).pvalue
        assert p.min() > 1e-3


def test_counts_are_clipped_and_keep_their_total(rng):
    delta, uniform = rng.lognormal(0, 0.5, 5000) - 1, rng.uniform(5, 10, 5000)
    counts = expected_counts(delta, uniform, 3.0)
    assert counts.min() == 0 and counts.sum() == pytest.approx(uniform.sum())
    linear = expected_counts(0.01 * (delta - delta.mean()), np.full(5000, 8.0), 2.0)
    np.testing.assert_allclose(linear, 8 * (1 + 0.02 * (delta - delta.mean())))


@pytest.mark.parametrize(("bias", "mean"), [(0.7, 80), (1.6, 20), (1.2, 5000)])
def test_the_source_bias_is_recovered_from_a_histogram(bias, mean, rng):
    deltas, coverage = rng.lognormal(0, 0.2, (5, 40000)) - 1, rng.uniform(0.8, 1, 40000)
    observed = rng.poisson(expected_counts(deltas[0], mean * coverage, bias))
    assert fit_bias(deltas[1:], coverage, observed) == pytest.approx(bias, rel=0.04)


def test_each_parameter_acts_as_its_equation_says(model, sky):
    signal, point = cut_out(sky, model.survey, 0.84)[0], model.fiducial

    def shear(**changes):
        return ExpectedMaps.of(signal, model.survey, point | {"m_2": 0.0} | changes).shear[1]

    np.testing.assert_array_equal(shear(A_IA=0), signal.lensing[1])
    np.testing.assert_allclose(shear(m_2=0.1), 1.1 * shear(), rtol=1e-5)
    aligned = shear(A_IA=2, eta_IA=0, b_TA=0.5) - signal.lensing[1]
    np.testing.assert_allclose(
        aligned, 2 * signal.alignment[1] + signal.weighted_alignment[1], atol=1e-8
    )


@pytest.mark.parametrize(
    "name", [n for n, (key, _) in CONTAMINATIONS.items() if key != "benchmark"]
)
def test_twins_share_their_noise_and_differ_where_they_should(model, name):
    ((contaminated, clean),) = model.twins(name)
    np.testing.assert_array_equal(clean.maps, next(model.mocks()).maps)
    change = (contaminated.maps - clean.maps).std(1) / clean.maps.std(1)
    lensing, counts = (
        name != "nonlinear_bias",
        name in ("no_baryons", "nonlinear_bias", "varying_depth"),
    )
    assert ((change > 0) == [lensing] * 4 + [counts] * 4).all() and change.max() < 0.4


@pytest.mark.parametrize(
    ("parameter", "name", "value"),
    [
        ("b_2", "nonlinear_bias", 0.4),
        ("depth", "varying_depth", 0.1),
        ("additive_shear",) * 2 + (1e-3,),
    ],
)
def test_a_switch_is_a_parameter_once_it_is_named(model, tmp_path, parameter, name, value):
    with pytest.raises(InputError, match="is off"):
        model.mocks(changes={parameter: value})
    named = model_of(
        tmp_path, f"{DES}{QUICK}[marginalised]\n{parameter} = {{ uniform = [0, {value}] }}"
    )
    ((contaminated, clean),) = named.twins(name, value)
    assert clean.parameters[parameter] == 0
    np.testing.assert_array_equal(
        next(named.mocks(changes={parameter: value})).maps, contaminated.maps
    )
    shards, rng = named.simulate(tmp_path / "shards", 1), np.random.default_rng(0)
    drawn = {shards.draw(0, rng).parameters[parameter] for _ in range(3)}
    assert len(drawn) == 3 and 0 < min(drawn) < max(drawn) < value


def test_per_shell_alignment_is_the_same_model_without_evolution(model):
    ((a, b),) = model.twins("per_shell_alignment", changes={"eta_IA": 0.0})
    np.testing.assert_array_equal(a.maps, b.maps)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("box_size",), "needs CosmoGrid"),
        (("baryons",), "Did you mean 'no_baryons'"),
        (("no_baryons", 2.0), "takes no strength"),
        (("varying_depth", 0.0), "would change nothing"),
        (("additive_shear", np.nan), "limited to"),
    ],
)
def test_impossible_contaminations_are_refused(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.twins(*arguments)


def test_fine_holes_and_an_even_share_leave_the_coverage_even(rng):
    pixels = np.sort(hp.query_disc(2048, directions(40.0, -40.0), 0.22, nest=True))
    holed = pixels[rng.random(len(pixels)) < 0.9]
    coverage = Footprint.from_mask(32, (0.3, 1), Sparse(2048, holed, np.ones(len(holed)))).coverage
    assert np.ptp(np.quantile(coverage, [0.4, 0.9])) < 2.5 * np.sqrt(0.09 / 64**2)
    thin = Footprint.from_mask(64, (0, 0), Sparse(2048, pixels, np.full(len(pixels), 0.7)))
    assert len(thin) == pytest.approx(len(pixels) / 32**2, rel=0.1)  # less its rim


def test_a_generators_state_is_all_the_randomness(model, sky):
    point = model.fiducial
    expected = ExpectedMaps.of(cut_out(sky, model.survey, 0.84)[0], model.survey, point)
    a, b, c = (np.random.Generator(np.random.PCG64(0).advance(k * 10**9)) for k in (1, 2, 0))
    c.bit_generator.state = a.bit_generator.state
    first, other, again = map(expected.draw, (a, b, c))
    np.testing.assert_array_equal(first, again)
    assert np.corrcoef(first[0], other[0])[0, 1] < 0.5

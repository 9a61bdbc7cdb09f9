"""Whole analyses on the sphere: of users' maps, of a survey, and with the DES paper's preset."""

import json
from pathlib import Path
from types import SimpleNamespace

import gaussian_skies as skies
import healpy as hp
import numpy as np
import pytest
from shortcuts import including
from surveys import DES, configure, model_of
from toys import job_of, write_analysis

import skysieve
from skysieve import InputError, figures
from skysieve.checks.breakdown import Breakdown
from skysieve.config.reading import read_config
from skysieve.io.skies import Layout, open_skies
from skysieve.recipes.des_paper import WarmUpSchedule
from skysieve.recipes.job import open_source
from skysieve.store.run_folder import RunFolder
from skysieve.summaries.chebyshev_resnet import ChebyshevResNet
from skysieve.survey.redshifts import mean_evolution

NSIDE, EXAMPLES = 8, Path(__file__).parents[1] / "examples"
SPHERE = 'kind = "sphere"\nordering = "RING"\nmask = "mask.fits"'
PRIORS = "amp = { uniform = [0.6, 1.4] }"
POINT = [[1.0, -1.4, 0.5]]


def of_amplitude(amp, rng, nside=NSIDE):
    return skies.simulate(np.outer(amp, [1, 0, 0]) + np.multiply(POINT, [0, 1, 1]), nside, rng)


@pytest.fixture(scope="module")
@including("page", "images")
def analysis(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sphere"), np.random.default_rng(5)
    theta = rng.uniform(0.6, 1.4, (500, 1))
    hp.write_map(folder / "mask.fits", hp.reorder(skies.mask(NSIDE) * 1.0, r2n=True), nest=True)
    sky = of_amplitude([1.0], rng)[0]
    sky[hp.query_disc(NSIDE, [0.6, 0, 0.8], 0.3)] += 25
    hp.write_map(folder / "spot.fits", np.where(skies.mask(NSIDE), sky, hp.UNSEEN))
    extra = """
        [scales]
        ladder = [12, inf]
        [training]
        steps = 40
        [observations]
        spot = { fields = "spot.fits" }
    """
    config = write_analysis(folder, of_amplitude(theta, rng), theta, SPHERE, PRIORS, extra, "amp")
    return skysieve.run(config, folder / "run")


def test_the_posterior_and_the_verdict_on_faithful_and_on_faulty_skies(analysis, rng):
    amp = rng.uniform(0.6, 1.4, 150)
    x = of_amplitude(amp, rng)
    assert analysis.check(x).passes.mean() > 0.85
    with pytest.warns(skysieve.UntrustedScaleWarning):
        samples = analysis.posterior(x, np.inf).sample(100, seed=0)[..., 0]
    assert (samples.mean(1) - amp).std() < 0.7 * amp.std()
    assert ((samples.mean(1) - amp) / samples.std(1)).std() == pytest.approx(1, abs=0.25)
    assert analysis.check(x + rng.normal(0, 3, x.shape)).passes.mean() < 0.1
    assert not analysis.check(x[:, hp.nest2ring(NSIDE, np.arange(768))]).passes.any()


def test_the_map_of_anomalies_finds_a_spot(analysis):
    finding = analysis.examine(analysis.path.parent / "spot.fits")
    observed = np.flatnonzero(hp.reorder(skies.mask(NSIDE), r2n=True))
    worst = hp.pix2vec(NSIDE, observed[np.nanargmax(finding.diagnosis.anomaly)], nest=True)
    assert not finding.verdict.passes[0] and np.dot(worst, [0.6, 0, 0.8]) > 0.8
    assert finding.anomaly.shape == finding.pictures[0][0].shape
    assert "What the cut does to the spectra" in (analysis.path / "report.html").read_text()
    assert analysis.results["mask_leak_sigmas"][0] < 0.1


def test_a_sky_is_drawn_against_its_baseline(analysis, rng):
    finding = analysis.examine(of_amplitude([1.0], rng))
    maps, spectra = finding.breakdown.samples[:, 0, :, 0]
    assert abs(maps.mean() - spectra.mean()) < 2 * spectra.std()
    curves = figures.maps_against_spectra(finding).axes[0].lines
    for samples, curve in zip((spectra, maps), curves, strict=True):
        x, y = curve.get_data()
        assert np.average(x, weights=y) == pytest.approx(samples.mean(), abs=0.003)
    assert finding.blinded().breakdown is None


def test_the_spectra_that_are_drawn_stop_at_each_cut(analysis):
    notes = analysis._model.sky.result
    raw, *cut = notes.spectra[:, 0]
    for k, cl in zip(analysis.scales[:-1], cut, strict=False):
        assert cl[int(k) + 2 :].sum() < 0.02 * raw[int(k) + 2 :].sum() and cl[2:].sum() > 0


def test_each_bins_alignment_and_each_probes_interval_are_drawn_where_they_are(tmp_path, rng):
    survey, names = model_of(tmp_path).survey, ["A_IA", "eta_IA"]
    theta = [0.5, 2.0] + 0.01 * rng.standard_normal((2, 3, 500, 2))
    theta[..., 0] += np.arange(6).reshape(2, 3, 1)
    breakdown = Breakdown(["maps", "spectra"], ["a", "b", "a + b"], theta)
    finding = SimpleNamespace(
        names=names,
        derived=[],
        quoted=theta[0, 0],
        truth=None,
        breakdown=breakdown,
        doubts=[""],
        shown=0,
        marginalised=None,
        assumes_more=False,
    )
    dots = [line.get_xdata() for line in figures.credible_intervals(finding).axes[0].lines]
    np.testing.assert_allclose(np.ravel(dots), 0.5 + np.arange(6), atol=0.01)
    diagonal = figures.alignment_by_bin(finding, survey).axes[::5]
    expected = 0.5 * mean_evolution(survey.sources.nz, 2.0, survey.sources.trim)
    drawn = [np.average(x, weights=y) for x, y in (ax.lines[0].get_data() for ax in diagonal)]
    np.testing.assert_allclose(drawn, expected, rtol=0.01)


@including("page")
def test_the_preset_trains_the_papers_networks_at_its_one_cut(tmp_path, rng):
    theta, nside = rng.uniform(0.6, 1.4, (110, 1)), 32
    observed = np.sort(hp.query_disc(nside, [0.7, 0.7, 0], 0.3))
    np.save(tmp_path / "mask.npy", np.isin(np.arange(12 * nside**2), observed))
    x = (theta[..., None] * rng.standard_normal((110, 2, len(observed)))).astype("f4")
    geometry = SPHERE.replace(".fits", ".npy") + "\ndistances_mpc_h = [1000, 2000]"
    extra = """
        [probes]
        near = [0]
        far = [1]
        [scales]
        cut = { near = "100 Mpc/h", far = "off" }
        threshold = 0.1
        [training]
        steps = 3
        batch = 4
    """
    config = write_analysis(tmp_path, x, theta, geometry, PRIORS, extra, "amp")
    config.write_text('preset = "des-paper"\n' + config.read_text())
    analysis = skysieve.run(config, tmp_path / "run")
    model, sphere = analysis._model, analysis.results["sphere"]
    assert isinstance(model.estimator.compressor.network, ChebyshevResNet)
    assert model.baseline.compressor.model.compressor.head[1].out_features == 1024
    assert sphere["beams_arcmin"] == pytest.approx([0.1 / 2.3548 * 3437.7 / 2**0.5, 0], rel=1e-3)
    before, after = (analysis.check(y).test_p_values for y in (x[:3], x[:3] * [[1], [-5]]))
    np.testing.assert_array_equal(before, after)
    with pytest.raises(InputError, match="one cut"):
        analysis.posterior(x[0], scale=30)
    rates = [WarmUpSchedule(500000, 1e-3).rate(step) * 1e-3 for step in (0, 5000, 499999)]
    assert rates == pytest.approx([1e-4, 1e-3, 1e-3])


def test_an_observation_must_be_in_the_masks_frame(tmp_path, rng):
    hp.write_map(tmp_path / "mask.fits", skies.mask(NSIDE) * 1.0, coord="G")
    hp.write_map(tmp_path / "sky.fits", np.ones(768), coord="C")
    x, theta = rng.normal(size=(120, 768)), rng.uniform(0.6, 1.4, (120, 1))
    extra = '[observations]\nsky = { fields = "sky.fits" }'
    with pytest.raises(InputError, match="another frame"):
        job_of(write_analysis(tmp_path, x, theta, SPHERE, PRIORS, extra, "amp"))


def test_outdated_shards_outlive_a_rerun(tmp_path):
    with RunFolder(tmp_path).locked() as folder:
        (old := folder.kept("shards", 1)).mkdir()
        stage = folder.stage("model", folder.kept("shards", 2).name)
        folder.finish(stage, 1)
        folder.commit()
    assert old.is_dir() and old != folder.kept("shards", 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("[scales]\ncut = 0", "a number above 1"),
        ("[scales]\ncut = { lensing = 50 }", "must give 'clustering'"),
        ("[probes]\nlensing = [0, 1, 2, 3]\nclustering = [3, 5, 6, 7]", "each of the 8 channels"),
    ],
)
def test_the_presets_faulty_cuts_are_refused(tmp_path, settings, message):
    config = configure(tmp_path, DES + settings)
    config.write_text('preset = "des-paper"\n' + config.read_text())
    with pytest.raises(InputError, match=message):
        job_of(config)


def test_the_small_example_infers_ten_parameters_from_even_weights(tmp_path):
    text = (EXAMPLES / "des_y3_small.toml").read_text().partition("[contaminations]")[0]
    (config := tmp_path / "small.toml").write_text(text)
    simulations = job_of(config).simulations
    design, split, ids = simulations.design, simulations.split, simulations.groups
    assert len(design.priors) == 10 and design.plane == ["Omega_m", "S_8"]
    assert list(design.probes) == ["lensing", "clustering"] and len(split.calibration) == 1000
    assert not simulations.counts()["reweighted"] and not {*ids[split.training]} & {
        *ids[split.calibration]
    }
    assert np.ptp(simulations.flat_weights) == 0 and design.confined["b_g2"] == [5]
    first = simulations.theta[ids == 0]
    assert not np.ptp(first[:, :3], axis=0).any()
    assert sorted((8 * design.prior.cdf(first)[:, 3]).astype(int)) == list(range(8))


def test_a_surveys_fields_have_the_parameters_that_the_run_is_told(tmp_path, command):
    settings = f"""{DES}fixed = ["w", "n_s", "Omega_b", "H0", "Omega_m"]
        draws = 6
        folder = "sims"
        [simulations.shells]
        spectrum = "eisenstein_hu"
        n = 2
        [priors]
        b_g2 = {{ uniform = [0.5, 3] }}
    """
    config = configure(tmp_path, settings, 16)
    source = open_source(read_config(config), tmp_path)
    fields = source.fields(RunFolder(tmp_path / "run"))
    x, sigma_8 = fields.read(np.arange(48)), source.parameters[:, 1]
    assert list(source.inferred) == ["b_g2"] and len(skysieve.Shards(tmp_path / "sims")) == 8
    assert np.corrcoef(x[:, 5].std(1), source.parameters[:, 0] * sigma_8)[0, 1] > 0.9
    assert (
        command(
            "mock", config, "--out", "sky.fits", "--n", 2, "--seed", source._seed("observations")
        )[0]
        == 0
    )
    # As a run's manifest keeps it.
    layout = Layout(**json.loads(json.dumps(source.geometry))["layout"])
    stored = layout.fields(*open_skies(tmp_path / "sky.fits"), source.pixels)
    np.testing.assert_array_equal(
        *(f.read(np.arange(2)) for f in (stored, source.mocks("clean", 2, {})[0]))
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('[scales]\nladder = ["32 Mpc/h", 40]', "mixes multipoles and lengths"),
        ('[scales]\nladder = ["32 km"]', "a length like"),
        ("[scales]\nthreshold = 0.1", "are for des-paper"),
        ('[contaminations]\na = { mock = "no_baryons", fields = "a.fits" }', "or for a survey a"),
        ('[contaminations]\na = { mock = "no_baryon" }', "Did you mean 'no_baryons'"),
        ('[observations]\na = { mock = "clean", blind = true }', "cannot be `blind`"),
        ('[observations]\na = { mock = "clean", at = { s8 = 1 } }', "no parameter 's8'"),
    ],
)
def test_faulty_settings_are_refused_before_any_simulation(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        job_of(
            configure(tmp_path, f"{DES}[simulations.shells]\nn = 200\nnarrow = false\n{settings}")
        )

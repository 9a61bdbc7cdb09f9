import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import zuko
from scipy import stats
from scipy.integrate import trapezoid
from shortcuts import including
from stand_ins import FIDUCIAL, latin_hypercube, write_set
from toys import job_of

import skysieve
from skysieve import InputError
from skysieve.config.reading import read_config
from skysieve.geometry import SmoothedBox
from skysieve.inference.folded import FoldedPosterior
from skysieve.io import camels
from skysieve.parameters.priors import Marginal, Prior
from skysieve.recipes import camels_paper
from skysieve.summaries.resnet import Periodic, resnet10t
from skysieve.training.loop import Epochs

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")


@pytest.fixture(scope="module")
def downloaded(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("CMD"), np.random.default_rng(7)
    for suite in ("Astrid", "Nbody_Astrid", "SIMBA"):
        theta = latin_hypercube(suite, 100 if "Astrid" in suite else 3, rng)
        for field in ("Mtot", "Mstar"):
            write_set(folder / suite, suite, "LH", theta, rng, field)
            write_set(folder / suite, suite, "CV", np.tile(FIDUCIAL, (2, 1)), rng, field)
    return folder


@pytest.fixture
def folder(downloaded, tmp_path):
    return shutil.copytree(downloaded, tmp_path / "CMD")


def configure(folder, keys='suite = "Astrid"\nfields = "Mtot"', top=""):
    path = folder.parent / "analysis.toml"
    path.write_text(f'{top}\n[simulations]\nkind = "camels"\nfolder = "{folder.name}"\n{keys}')
    return path


def opened(*arguments):
    return job_of(configure(*arguments)).simulations


def test_fields_are_channels_and_each_suite_has_its_priors(folder):
    observations = '[observations]\ncv = { suite = "simba" }\nown = { suite = "Astrid" }'
    keys = f'suite = "astrid"\nfields = ["Mstar", "Mtot"]\n{observations}'
    job = job_of(configure(folder, keys))
    simulations = job.simulations
    assert simulations.design.priors["A_AGN2"] == ("log_uniform", 0.25, 4.0)
    assert not simulations.counts()["reweighted"]
    stars = np.load(folder / "Astrid/Maps_Mstar_Astrid_LH_z=0.00.npy")
    np.testing.assert_array_equal(simulations.source.stored.read(np.array([31]))[0, 0], stars[31])
    table = np.loadtxt(folder / "Astrid/params_LH_Astrid.txt")
    np.testing.assert_array_equal(simulations.theta[[29, 30]], table[[1, 2]])
    other, own = job.observations.values()
    np.testing.assert_array_equal(other.truth[0], [0.3, 0.8, *[np.nan] * 4])
    np.testing.assert_array_equal(own.truth[0], FIDUCIAL)
    assert own.boxes.tolist() == [0] * 15 + [1] * 15
    nbody = opened(folder, 'suite = "Nbody_Astrid"\nfields = "Mtot"')
    assert list(nbody.design.priors) == ["Omega_m", "sigma_8"]


@pytest.mark.parametrize("spelling", ["0.5", "0.50"])
def test_grids_and_old_table_names(tmp_path, rng, spelling):
    (folder := tmp_path / "CMD").mkdir()
    np.save(folder / f"Grids_Mgas_SIMBA_LH_8_z={spelling}.npy", rng.random((100, 8, 8, 8)))
    np.save(folder / "Grids_Mgas_SIMBA_LH_8_z=0.0.npy", np.zeros(3))
    np.savetxt(folder / "params_SIMBA.txt", latin_hypercube("SIMBA", 100, rng))
    simulations = opened(folder, 'suite = "SIMBA"\nfields = "Mgas"\ngrid = 8\nredshift = 0.5')
    assert simulations.design.field_shape == (1, 8, 8, 8)
    assert simulations.design.priors["A_AGN2"] == ("log_uniform", 0.5, 2.0)


def test_labels_are_cross_checked(folder):
    table = np.loadtxt(folder / "Astrid/params_LH_Astrid.txt")

    def write_other_table():
        rows = [f"LH_{i} {' '.join(map(str, row))} {i}" for i, row in enumerate(table)]
        header = "#Name Omega_m sigma_8 A_SN1 A_AGN1 A_SN2 A_AGN2 seed"
        text = "\r\n".join([header, *sorted(rows), ""])
        (folder / "CosmoAstroSeed_Astrid_L25n256_LH.txt").write_text(text)

    write_other_table()
    np.testing.assert_array_equal(opened(folder).theta[::15], table)
    table[12, 0] = 0.3
    write_other_table()
    with pytest.raises(InputError, match=r"Omega_m of simulation 12 is .* but 0\.3 in"):
        opened(folder)


def test_one_map_under_two_ids_is_reported(folder):
    maps = np.load(folder / "Astrid/Maps_Mtot_Astrid_LH_z=0.00.npy", mmap_mode="r+")
    maps[47] = maps[3]
    maps.flush()
    with pytest.raises(InputError, match="field 47, of simulation 3, is a copy of field 3"):
        opened(folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('suite = "Astird"\nfields = "Mtot"', "Did you mean 'Astrid'"),
        ('suite = "Astrid"\nfields = "Mgas"', "no Astrid LH file with field 'Mgas'"),
        ('suite = "Astrid"\nfields = "Mtot"\ngrid = 128', "with grid '128'"),
        ('suite = "Astrid"\nset = "CV"\nfields = "Mtot"', "Too few simulations"),
        ('suite = "Nbody_Astrid"\nfields = "Mtot"\n[priors]\nA_SN1.uniform = [1, 2]', "'A_SN1'"),
    ],
)
def test_wrong_choices_are_named(downloaded, keys, message):
    with pytest.raises(InputError, match=message):
        opened(downloaded, keys)


def test_a_partial_download_is_not_mislabelled(folder):
    path = folder / "Astrid/Maps_Mtot_Astrid_LH_z=0.00.npy"
    np.save(path, np.load(path)[:300])
    with pytest.raises(InputError, match=r"has 100 rows, but .* hold 20 simulations"):
        opened(folder)


def test_the_real_tables(shared):
    tables = shared / "camels/camels_params"
    for path in [*tables.glob("official/Cosmo*"), *tables.glob("cmd_format/params*")]:
        table = camels.read_parameters(path)
        assert 0.1 <= table["Omega_m"].min() <= table["Omega_m"].max() <= 0.5, path
        assert len(table) in (6, 7, 28)
    for suite, name in [
        ("IllustrisTNG", "params_LH_IllustrisTNG.txt"),
        ("SIMBA", "params_SIMBA.txt"),
        ("Astrid", "DERIVED_params_LH_Astrid.txt"),
    ]:
        table = camels.read_parameters(tables / f"official/CosmoAstroSeed_{suite}_L25n256_LH.txt")
        plain = np.loadtxt(tables / "cmd_format" / name)
        np.testing.assert_allclose(np.column_stack(list(table.values())), plain, atol=1e-5)
        for parameter, prior in camels.priors(suite, list(table)).items():
            assert stats.kstest(Marginal(*prior).cdf(table[parameter]), "uniform").statistic < 0.005


@pytest.mark.parametrize(("channels", "count"), [(2, 4_942_792), (1, 4_942_576)])
def test_resnet_has_the_papers_size(channels, count):
    network = resnet10t(channels, 40)
    assert sum(weight.numel() for weight in network.parameters()) == count
    assert network[:-3](torch.zeros(1, channels, 256, 256)).shape == (1, 512, 8, 8)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (7, 8)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_periodic_convolution_has_torchs_values_and_gradients(shape, stride, rng):
    layer = Periodic(3, 4, 3, stride, 1, padding_mode="circular", bias=False).double()
    x = torch.tensor(rng.standard_normal((2, 3, *shape)), requires_grad=True)
    ours, theirs = (
        [y, *torch.autograd.grad(y.sin().sum(), [x, layer.weight])]
        for y in (layer(x), torch.nn.Conv2d.forward(layer, x))
    )
    torch.testing.assert_close(ours, theirs)
    assert ours[0].is_contiguous(memory_format=torch.channels_last)


def test_the_papers_smoothing_split_and_schedule():
    box, wave = SmoothedBox(256, 25.0), np.cos(2 * np.pi * 10 * np.arange(256) / 256)
    assert box.default_ladder() == [2, 2.83, 3.99, 5.65, 7.98, 11.3, 15.9, 22.5, 31.8, 45]
    smooth = box.cut(torch.tensor(wave).expand(1, 1, 256, -1), torch.tensor([[2.0]]))
    np.testing.assert_allclose(smooth[0, 0, 0], wave * np.exp(-((0.4 * np.pi) ** 2) / 2), atol=1e-5)
    order = np.arange(1000)
    np.random.default_rng(1).shuffle(order)
    split = camels_paper.CamelsPaper().split(None, np.arange(15000) // 15, np.ones(1000))
    assert set(split.calibration // 15) == set(order[950:])
    assert (len(split.training), len(split.validation)) == (13500, 750)
    rates = [camels_paper.peak_rates(gas, cut) for cut in (True, False) for gas in (False, True)]
    assert [rate["compressor"] for rate in rates] == [1e-4, 7e-5, 7e-5, 7e-5]
    assert [rate["evidence"] for rate in rates[:2]] == [7e-3, 5e-3]
    optimiser = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], 1e-4)
    theirs, ours = (
        torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 30, 1e-6),
        Epochs(210, 1e-4, interval=7),
    )
    for epoch in range(30):
        assert 1e-4 * ours.rate(7 * epoch + 3) == pytest.approx(theirs.get_last_lr()[0])
        optimiser.step()
        theirs.step()
    assert len(camels_paper.maf(40, 1).transform.transforms) == 8


def test_the_mafs_posterior_is_folded_into_the_prior():
    def flow(t):
        shift = torch.distributions.AffineTransform(-t / 0.3, 1 / 0.3, event_dim=1)
        normal = torch.distributions.Independent(torch.distributions.Normal(t, 0.3), 1)
        normal.transform = shift
        return normal

    prior = Prior({"a": Marginal("log_uniform", 0.25, 4.0)})
    posterior = FoldedPosterior(prior, np.ones((1, 1)), flow, torch.tensor([[0.9]]))
    grid, samples = np.linspace(0.25, 4, 2000), posterior.sample(20000, seed=0)
    density = np.exp(posterior.log_prob(grid[:, None])[0])
    assert trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    assert trapezoid(density * grid, grid) == pytest.approx(samples.mean(), abs=0.01)
    assert samples.max() < 4


@pytest.mark.parametrize("preset", ["camels-paper", "camels-paper-unsmoothed"])
@including("page")
def test_the_preset_trains_and_reports(folder, preset, monkeypatch):
    """With small flows, since the report's searches of the paper's take most of a minute."""
    monkeypatch.setattr(camels_paper, "maf", partial(zuko.flows.MAF, transforms=2))
    smoothed = preset == "camels-paper"
    keys = f"""suite = "Astrid"\nfields = "Mstar"
        [priors]\nOmega_m.uniform = [0.1, 0.5]
        [scales]\nladder = {[2.0, 45.0] if smoothed else [np.inf]}
        [training]\nsteps = 12\nbatch = 16
        [comparison]\nreference = "astrid"
        [observations]\nastrid = {{ suite = "Astrid" }}"""
    analysis = skysieve.run(configure(folder, keys, f'preset = "{preset}"'), folder.parent / "run")
    results, x = analysis.results, np.load(folder / "SIMBA/Maps_Mstar_SIMBA_CV_z=0.00.npy")[:2]
    assert results["split"] == {"training": 60, "validation": 20, "calibration": 20}
    assert results["observations"]["astrid"]["suite"]["percentile"][0] == pytest.approx(50)
    assert "log-evidence" in (analysis.path / "report.html").read_text(encoding="utf-8")
    assert analysis.check(x).tests == ["evidence"]
    assert not analysis.check(1e9 * x + 1e20).passes.any()
    samples = analysis.posterior(x, scale=7.0 if smoothed else np.inf).sample(50, seed=0)
    assert 0.1 <= samples.min() < samples.max() <= 0.5
    with pytest.raises(InputError, match="out of range"):
        analysis.posterior(x, scale=46.0 if smoothed else 7.0)
    if smoothed:
        assert_goes_beyond_the_paper(analysis, folder)


def assert_goes_beyond_the_paper(analysis, folder):
    """Fields together, the predictive check, and another prior."""
    x = np.load(folder / "Astrid/Maps_Mstar_Astrid_CV_z=0.00.npy")
    for fields, approximate in ((x[:15], False), (x, True)):
        verdict = analysis.check(fields, together=True)
        assert (verdict.tests, verdict.approximate) == (["evidence"], approximate)
        assert verdict.passes.tolist() == [True]
        assert analysis.check(1e9 * fields + 1e20, together=True).passes.tolist() == [False]
    assert not analysis.explain(1e9 * x + 1e20, together=True).passes
    samples = analysis.posterior(x, 45.0, together=True).sample(200, seed=0)
    assert samples.shape == (1, 200, 1) and 0.1 <= samples.min() < samples.max() <= 0.5
    assert analysis.predictive(x[0], 45.0).p_value > 0.02
    assert analysis.predictive(1e3 * x[0], 45.0).p_value <= 0.05
    narrow = analysis.posterior(x[0], 45.0, priors={"Omega_m": {"normal": [0.3, 0.001]}})
    samples = narrow.sample(2000, seed=0)
    assert samples.mean() == pytest.approx(0.3, abs=0.001)
    assert samples.std() == pytest.approx(0.001, rel=0.1)


def test_the_example_configurations_are_valid():
    paths = sorted((Path(__file__).parents[1] / "examples").glob("camels_paper_*.toml"))
    assert [read_config(path).simulations.fields for path in paths] == [["Mgas"], ["Mtot"]]

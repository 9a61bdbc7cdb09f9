import io
import json
import re
import shutil
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace

import numpy as np
import pytest
from shortcuts import including
from toys import edit, small_analysis, vector_fields

import skysieve
from skysieve import InputError, figures
from skysieve.cli import app
from skysieve.geometry.pixels import Pixels
from skysieve.io.fields import Fields
from skysieve.io.fingerprints import fingerprints, recognised
from skysieve.io.skies import Layout
from skysieve.report import blinding

OBSERVATIONS = """
    [training]
    steps = 10
    [observations]
    sky = { fields = "sky.npy", blind = true }
    copy = { fields = "copy.npy" }
    mock = { fields = "mock.npy" }
"""


def command(*words):
    """All that it prints or warns of."""
    with (
        redirect_stdout(io.StringIO()) as printed,
        redirect_stderr(printed),
        warnings.catch_warnings(record=True, action="always") as warned,
    ):
        assert not app([*map(str, words)], standalone_mode=False)
    return printed.getvalue() + "".join(str(warning.message) for warning in warned)


@pytest.fixture(scope="module")
@including("page")
def original(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("blind"), np.random.default_rng(7)
    sky, mock = vector_fields(np.array([[0.37, -0.62], [0.0, 0.0]]), rng)
    for name, x in {"sky": sky, "copy": sky.astype(">f4"), "mock": mock}.items():
        np.save(folder / f"{name}.npy", x)
    printed = command("run", small_analysis(folder, extra=OBSERVATIONS), "--out", folder / "run")
    return folder, printed


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


def test_nothing_printed_or_written_shows_what_unblinding_reveals(original, folder):
    run = folder / "run"
    files = [p for p in run.rglob("*") if p.is_file() and "stages" not in p.parts]
    shown = original[1] + "".join(p.read_text(errors="ignore") for p in files if p.stem != "mock")
    before = skysieve.load(run).results["observations"]
    assert {p.stem for p in (run / "chains").iterdir()} == {"mock"}
    assert [before[name]["constraints"] is None for name in before] == [True, True, False]
    assert before["sky"]["passes"] and before["sky"]["predictive"]["p_value"] > 0

    printed = command("unblind", run)
    results = skysieve.load(run).results
    after = results["observations"]
    assert not (run / blinding.SEALED).exists() and (run / "chains/sky.txt").exists()
    assert (after["mock"], after["sky"]["p_value"]) == (before["mock"], before["sky"]["p_value"])
    for name, constraints in after["sky"]["constraints"].items():
        line = re.search(f"{name} = .*", printed).group()
        assert line not in shown
        for value in constraints.values():
            assert (
                value == "interval"
                or (f"{value:.12f}"[:9] if isinstance(value, float) else value) not in shown
            )
    (record,) = results["unblindings"]
    assert record["configuration_hash"] == results["configuration_hash"]
    assert record["checks"]["coverage_passes"] == results["coverage"]["passes"]
    assert record["checks"]["observations"]["sky"]["p_value"] == before["sky"]["p_value"]
    assert "Unblinded “sky”" in printed and "is unchanged" in (run / "report.html").read_text()
    samples = skysieve.load(run).posterior(folder / "sky.npy").sample(5000, seed=0)
    assert samples[..., 0].mean() == pytest.approx(
        after["sky"]["constraints"]["a"]["mean"], abs=0.02
    )
    with pytest.raises(InputError, match="no blinded observation"):
        skysieve.unblind(run)


def test_a_blind_section_has_no_figure_of_the_parameters(folder):
    sky, mock = ({path.stem for path in folder.glob(f"run/figures/{n}/*")} for n in ("sky", "mock"))
    assert sky == {"p_values", "predictive"} and "corner" in mock
    assert (folder / "run/report.html").read_text().count('alt="The posterior"') == 1


@including("page")
def test_python_keeps_the_secret_under_any_name(folder):
    analysis, sky, mock = (
        skysieve.load(folder / "run"),
        *(np.load(folder / f"{n}.npy") for n in ("sky", "mock")),
    )
    both = np.stack([mock, sky]).astype("f4")
    for call in (
        lambda: analysis.posterior(sky),
        lambda: analysis.posterior(both, np.inf, together=True),
        lambda: analysis.posterior(both, np.inf, mean=True),
        lambda: analysis.examine(sky, [0.0, 0.0]),
        lambda: analysis.examine(np.stack([mock, -mock]), [0.0, 0.0], reference=sky),
        lambda: analysis.search({"twins": (sky, mock)}),
    ):
        with pytest.raises(InputError, match="holds blinded data"):
            call()
    assert analysis.check(sky).passes[0] and analysis.posterior(mock).sample(2).size == 4
    finding = analysis.examine(both)
    arrays = [finding.samples, finding.quoted, finding.first_map, *finding.constraints.values()]
    assert all(np.isnan(x).all() for x in arrays) and not finding.chains
    assert (
        not finding.predictive.predicted[1].any()
        and not analysis.predictive(sky).predicted[1].any()
    )
    coarse = analysis.predictive(sky)
    assert np.isnan(replace(coarse, used=np.arange(8) < 2).blinded().observed[2:]).all()
    with pytest.raises(InputError, match="blinded"):
        figures.posteriors_against_scale(finding)
    assert analysis.apply(sky, folder / "out")["observations"]["observation"]["constraints"] is None
    assert {p.name for p in (folder / "out").glob("[!.]*")} == {
        "figures",
        "report.html",
        "results.json",
        "skysieve.json",
    }


def test_fields_that_were_not_checked_stay_blind(folder):
    config, run = folder / "analysis.toml", folder / "run"
    edit(config, '"mock.npy"', '"mock.npy", blind = true')
    skysieve.run(config, run)
    edit(config, "mock = ", "# mock = ")
    skysieve.run(config, run)
    skysieve.unblind(run)
    assert skysieve.load(run).posterior(folder / "sky.npy").sample(2).size == 4
    with pytest.raises(InputError, match="holds blinded data"):
        skysieve.load(run).posterior(folder / "mock.npy")


@including("page")
def test_only_unblind_lifts_it_and_later_edits_are_on_record(folder):
    config, run = folder / "analysis.toml", folder / "run"
    edit(config, ", blind = true", "")
    assert skysieve.run(config, run).results["observations"]["sky"]["blind"]
    manifest = (run / "skysieve.json").read_text()
    (run / "skysieve.json").write_text(json.dumps(json.loads(manifest) | {"configuration": {}}))
    with pytest.raises(InputError, match="did not finish"):
        skysieve.unblind(run)
    (run / "skysieve.json").write_text(manifest)
    skysieve.unblind(run)
    edit(config, '"sky.npy"', '"sky.npy", blind = true')
    assert not skysieve.run(config, run).results["observations"]["sky"]["blind"]
    assert "HAS CHANGED since" in (run / "report.html").read_text()


def test_an_observation_stays_blind_by_its_name_or_its_file_when_all_its_values_change(folder):
    config, run = folder / "analysis.toml", folder / "run"
    edit(config, 'sky = { fields = "sky.npy", blind = true }', 'new = { fields = "sky.npy" }')
    edit(config, '"copy.npy"', '"scaled.npy"')
    np.save(folder / "scaled.npy", 0.99 * np.load(folder / "sky.npy"))
    np.save(folder / "sky.npy", 1.01 * np.load(folder / "sky.npy"))
    found = skysieve.run(config, run).results["observations"]
    assert [found[name]["blind"] for name in ("new", "copy", "mock")] == [True, True, False]
    assert not any(one["blind"] for one in skysieve.unblind(run)["observations"].values())
    assert not any(
        one["blind"] for one in skysieve.run(config, run).results["observations"].values()
    )


@pytest.mark.parametrize("rate", [None, 0.1, 1.0, 30.0])
def test_a_field_is_recognised_under_another_mask_and_no_other_is(rate, rng):
    x = rng.poisson(rate, (300, 2, 20, 20)) if rate else rng.normal(size=(300, 2, 20, 20))
    first, second = rng.random((2, 20, 20)) > 0.3
    known = fingerprints(Fields.observed(x[0], x.shape[1:], first))
    edited = x[0].copy()
    edited[:, 5, 5:8] = 0
    for same, mask in ((x[0], second), (x[0], None), (edited, first)):
        assert recognised(Fields.observed(same, x.shape[1:], mask), known) == known.keys()
    assert not recognised(Fields.observed(x[1:], x.shape[1:], first), known)


def test_a_sky_is_recognised_under_another_mask(rng):
    x, layout = rng.normal(size=(50, 768)), Layout(1, "ring", "ring", [], "", [0, 0])
    first, second = (Pixels(8, np.flatnonzero(rng.random(768) > 0.3)) for _ in range(2))
    known = fingerprints(layout.fields(x[:1], "sky", first))
    assert recognised(layout.fields(x[:1], "sky", second), known) == known.keys()
    assert not recognised(layout.fields(x[1:], "others", second), known)


def test_true_parameters_do_not_unblind_a_recalibrated_file(folder):
    config = folder / "analysis.toml"
    np.save(folder / "sky.npy", 1.01 * np.load(folder / "sky.npy"))
    np.savetxt(folder / "truth.txt", [[0, 0]], header="a b")
    edit(config, 'sky = { fields = "sky.npy", blind = true', 'new = { fields = "./sky.npy"')
    edit(config, '"./sky.npy"', '"./sky.npy", parameters = "truth.txt"')
    with pytest.raises(InputError, match="holds blinded data"):
        skysieve.run(config, folder / "run")

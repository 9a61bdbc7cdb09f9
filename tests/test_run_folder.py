import json
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from shortcuts import including
from toys import edit, small_analysis

import skysieve
from skysieve import InputError
from skysieve.checks.validation import ValidationStage
from skysieve.examples import prepare_demo
from skysieve.simulations.split import split_by_simulation
from skysieve.store import run_folder
from skysieve.store.files import RowWriter, is_whole, write_tensors
from skysieve.store.run_folder import RunFolder
from skysieve.summaries.heads import TruncatedMixture
from skysieve.summaries.statistics import VectorStatistics

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")


def draws(analysis):
    return analysis.posterior(np.zeros(8), scale=np.inf).sample(20, seed=0)


def stage_files(run):
    return {p: p.stat().st_mtime_ns for p in (run / "stages").rglob("*") if p.is_file()}


def snapshot(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and "lock" not in p.name}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    np.save(folder / "sky.npy", np.array([0.1, -0.1, 0.3, 0.2, -0.2, 0, 0.2, -0.2]))
    config = small_analysis(
        folder, extra='[training]\nsteps = 10\n[observations]\nsky = { fields = "sky.npy" }'
    )
    return skysieve.run(config, folder / "run")


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original.path.parent, tmp_path / "copy")


def test_a_moved_run_works_without_simulations_or_pickle(original, tmp_path, monkeypatch):
    moved = shutil.copytree(original.path, tmp_path / "moved")
    assert not any(str(original.path.parent).encode() in text for text in snapshot(moved).values())
    for module, name in [(pickle, "load"), (pickle, "loads"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    analysis = skysieve.load(moved)
    np.testing.assert_array_equal(draws(analysis), draws(original))
    results = analysis.apply(original.path.parent / "sky.npy", tmp_path / "out", "sky")
    assert results == original.results
    assert {p.suffix for p in stage_files(moved)} == {".json", ".npy", ".safetensors"}


def test_a_rerun_redoes_only_what_an_edit_outdated(copy):
    def redone():
        before = stage_files(copy / "run")
        skysieve.run(copy / "analysis.toml", copy / "run")
        changed = stage_files(copy / "run").items() - before.items()
        assert len(list((copy / "run/stages").iterdir())) == 12
        return {path.parent.name.split("-")[0] for path, _ in changed}

    edit(copy / "analysis.toml", "sky = ", "renamed = ")
    assert redone() == set()
    assert {p.stem for p in (copy / "run/chains").iterdir()} == {"renamed"}
    edit(copy / "analysis.toml", "steps = 10", "steps = 11")
    after_prior = {"npe", "route", "evidence", "goodness", "verdict", "validation", "safeguards"}
    assert redone() == {"networks", "likelihood"} | after_prior
    edit(copy / "analysis.toml", "[training]", '[derived]\nc = "a + b"\n[training]')
    assert redone() == {"validation", "safeguards"}
    edit(copy / "analysis.toml", "[-1, 1]", "[-1.01, 1.01]")
    assert redone() == after_prior
    fields = np.load(copy / "fields.npy")
    fields[7, 3] += 0.01
    np.save(copy / "fields.npy", fields)
    assert (
        redone()
        == {"statistics", "projection", "networks", "compressor", "likelihood"} | after_prior
    )


def test_more_steps_refit_the_likelihood_without_a_network(copy):
    edit(copy / "analysis.toml", "[training]", "[compression]\nnetwork = false\n[training]")
    skysieve.run(copy / "analysis.toml", copy / "run")
    (before,) = (copy / "run/stages").glob("likelihood-*")
    edit(copy / "analysis.toml", "steps = 10", "steps = 11")
    skysieve.run(copy / "analysis.toml", copy / "run")
    assert not before.exists()


def test_an_interrupted_run_resumes_and_keeps_the_old_model_meanwhile(original, copy, monkeypatch):
    edit(copy / "analysis.toml", "steps = 10", "steps = 12")
    log_prob, calls = TruncatedMixture.log_prob, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) > 25:
            raise KeyboardInterrupt
        return log_prob(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TruncatedMixture, "log_prob", interrupted)
        skysieve.run(copy / "analysis.toml", copy / "run")
    np.testing.assert_array_equal(draws(skysieve.load(copy / "run")), draws(original))
    resumed, fresh = (skysieve.run(copy / "analysis.toml", copy / out) for out in ("run", "fresh"))
    np.testing.assert_array_equal(draws(resumed), draws(fresh))


def test_rows_resume_after_a_torn_write(tmp_path, rng):
    x, path = rng.random((1500, 3)), tmp_path / "x.npy"
    with RowWriter(path, x.shape, "<f8") as writer:
        writer.append(x[:1100])
        writer.file.write(b"torn")
    assert not path.exists()
    with RowWriter(path, x.shape, "<f8") as writer:
        assert writer.done == 1024
        writer.append(x[writer.done :])
    np.testing.assert_array_equal(np.load(path), x)


def test_parameters_travel_by_name(original, copy):
    np.savetxt(copy / "theta.txt", np.loadtxt(copy / "theta.txt")[:, ::-1], header="b a")
    permuted = skysieve.run(copy / "analysis.toml", copy / "fresh")
    np.testing.assert_array_equal(draws(permuted), draws(original))


def test_nothing_is_fitted_on_simulations_that_are_set_aside(copy):
    edit(copy / "analysis.toml", "[training]", "[coverage]\nsimulations = 30\n[training]")
    before = skysieve.run(copy / "analysis.toml", copy / "before")
    split = split_by_simulation(np.arange(150), np.ones(150, bool), 0)
    np.testing.assert_array_equal(split.calibration, before.calibration_rows)
    fields = np.load(copy / "fields.npy")
    fields[split.validation] *= 100
    fields[split.calibration] *= 100
    np.save(copy / "fields.npy", fields)
    skysieve.run(copy / "analysis.toml", copy / "run")
    for name in ("statistics*/scaling", "projection*/estimators"):
        a, b = (next(run.rglob(f"{name}.safetensors")) for run in (before.path, copy / "run"))
        assert a.read_bytes() == b.read_bytes()


def test_nothing_of_the_users_is_overwritten(copy):
    config, run = copy / "analysis.toml", copy / "run"
    (run / "chains/sky.txt").write_text("my own thinned chain")
    before = snapshot(copy)
    for attempt, message in [
        (lambda: skysieve.run(config, copy), "skysieve did not make it"),
        (lambda: skysieve.run(config, copy / "sky.npy"), "skysieve did not make it"),
        (lambda: skysieve.run(config, run), "sky.txt was made or edited outside"),
        (lambda: skysieve.load(run).apply(copy / "sky.npy", run), "output of `skysieve run`"),
        (lambda: skysieve.load(run).apply(copy / "sky.npy", copy), "skysieve did not make it"),
        (lambda: prepare_demo(run, 0), "another analysis"),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()
        assert snapshot(copy) == before


def test_two_runs_cannot_share_a_folder(copy):
    with RunFolder(copy / "run").locked(), pytest.raises(InputError, match="Another skysieve"):
        skysieve.run(copy / "analysis.toml", copy / "run")


def test_damaged_and_newer_runs_are_refused(copy):
    weights = next((copy / "run").rglob("weights.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"weights\.safetensors is missing or damaged"):
        skysieve.load(copy / "run")
    manifest = copy / "run/skysieve.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade skysieve"):
        skysieve.load(copy / "run")


def test_every_stored_file_is_checksummed_and_a_rerun_mends_it(original, copy):
    run = copy / "run"
    for path in [*stage_files(run), run / "skysieve.json"]:
        if path.name == "stage.json":  # the manifest has a copy
            continue
        whole = path.read_bytes()
        at = whole.index(b'"seed": 0') + 8 if path.parent == run else len(whole) - 3
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(InputError, match=f"{path.name} .*damaged"):
            skysieve.load(run)
        if path.name not in ("statistics.npy", "goodness.safetensors", "skysieve.json"):
            path.write_bytes(whole)
        else:
            skysieve.run(copy / "analysis.toml", run)
            assert path.read_bytes() == whole
    np.testing.assert_array_equal(draws(skysieve.load(run)), draws(original))


def test_a_checkpoint_knows_its_own_damage(tmp_path):
    write_tensors(path := tmp_path / "w.safetensors", {"w": np.ones(99)})
    assert is_whole(path)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert not is_whole(path)


@including("page")
def test_an_upgrade_redoes_the_stages_that_it_changed_and_claims_no_others(copy, monkeypatch):
    run, before = copy / "run", stage_files(copy / "run")
    with monkeypatch.context() as patch:
        patch.setattr(ValidationStage, "version", ValidationStage.version + 1)
        patch.setattr(
            run_folder, "_libraries", partial(dict, run_folder._libraries(), skysieve="9")
        )
        skysieve.run(copy / "analysis.toml", run)
    changed = stage_files(run).items() - before.items()
    assert {path.parent.name.split("-")[0] for path, _ in changed} == {"validation"}
    assert f"skysieve {skysieve.__version__} and 9," in (run / "report.html").read_text()
    with pytest.raises(InputError, match="A later release made the validation"):
        skysieve.load(run)


def test_statistics_in_another_order_are_not_taken_for_the_stored_ones(original, monkeypatch):
    build = VectorStatistics.__init__
    monkeypatch.setattr(
        VectorStatistics, "__init__", lambda s, *x: build(s, *x) or s.labels.reverse()
    )
    with pytest.raises(InputError, match="other statistics"):
        skysieve.load(original.path)


def test_an_open_analysis_keeps_its_own_model_and_results_through_a_rerun(original, copy):
    analysis, sky = skysieve.load(copy / "run"), copy / "sky.npy"
    np.save(copy / "fields.npy", 2 * np.load(copy / "fields.npy"))
    assert skysieve.run(copy / "analysis.toml", copy / "run").results != original.results
    assert analysis.results == original.results == analysis.apply(sky, copy / "out", "sky")


def test_a_second_apply_cannot_cost_the_first_its_results(original, tmp_path):
    sky = np.load(original.path.parent / "sky.npy")
    first = original.apply(sky, tmp_path)
    assert original.apply(sky, tmp_path) == first
    before = snapshot(tmp_path)
    for other in ({"fields": -sky}, {"fields": sky, "name": "other"}):
        with pytest.raises(InputError, match="results of another observation"):
            original.apply(out=tmp_path, **other)
    assert snapshot(tmp_path) == before

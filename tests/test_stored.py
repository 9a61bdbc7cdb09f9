"""What users stored with any release opens in this one, and gives what it gave."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from stored.archive import unpack
from stored.cases import CASES, answers, write_inputs
from stored.make import results_of
from toys import edit

import skysieve
from skysieve.store.files import key_of
from skysieve.store.folder import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"
SLACK = {"p_values": 0.05, "together": 0.03, "log_prob": 0.1, "log_prob_of_spectra": 0.1}
"""Another processor's rounding can move a rank by one, and the evidence by its own noise."""


@pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")
@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("format*")))
def test_a_stored_run_and_shard_give_their_stored_results(version, tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / version, tmp_path / "copy")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    expected = dict(np.load(folder / "expected.npz"))
    found = results_of(folder, expected.pop("fields"))
    for name, values in expected.items():
        slack = SLACK.get(name, 0.01 * np.abs(values).max())
        np.testing.assert_allclose(found[name], values, rtol=0, atol=slack, err_msg=name)


@pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_format_2_run_gives_its_answers(name, tmp_path):
    """P-values to 0.001, means to 0.1 sigma and widths to 10%."""
    expected = dict(np.load(STORED / f"format2/cases/{name}.npz"))
    run = unpack(STORED / f"format2/cases/{name}.zip", tmp_path)
    found = answers(name, run, expected.pop("fields"))
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        if key.startswith("moments"):
            assert (np.abs(found[key] - values) < 0.1 * values[1]).all(), key
        else:
            np.testing.assert_allclose(found[key], values, rtol=0, atol=1e-3, err_msg=key)


@pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")
def test_a_run_from_before_systematics_says_that_a_rerun_adds_them(tmp_path, capsys):
    x = np.load(STORED / "format2/cases/patch.npz")["fields"]
    analysis = skysieve.load(unpack(STORED / "format2/cases/patch.zip", tmp_path))
    assert np.array_equal(analysis.default_cut(x), analysis.check(x).trusted_scales)
    assert "adds them" in capsys.readouterr().err
    with pytest.raises(skysieve.InputError, match="A rerun with"):
        analysis.budget(x[0])


@pytest.mark.parametrize(("name", "reader"), [("run", "load"), ("sims", "Shards")])
def test_a_newer_format_is_refused_and_left_alone(name, reader, tmp_path):
    folder = shutil.copytree(STORED / "format2" / name, tmp_path / name)
    manifest = json.loads((path := folder / "skysieve.json").read_text())
    path.write_text(newer := json.dumps(manifest | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(skysieve.InputError, match="Upgrade skysieve"):
        getattr(skysieve, reader)(folder)
    assert path.read_text() == newer


def test_damage_to_a_format_2_run_is_noticed_by_what_later_stages_noted(tmp_path):
    run = unpack(STORED / "format2/cases/vector.zip", tmp_path)
    weights = next(run.rglob("single.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with pytest.raises(skysieve.InputError, match=r"single\.safetensors is missing or damaged"):
        skysieve.load(run)


def test_a_rerun_redoes_format_2s_stages_and_keeps_its_blinding(tmp_path, monkeypatch):
    x, config = write_inputs("blinded", tmp_path), tmp_path / "analysis.toml"
    run = unpack(STORED / "format2/cases/blinded.zip", tmp_path / "run")
    old, before = {*(run / "stages").iterdir()}, skysieve.load(run).check(x).p_values
    edit(config, ", blind = true", "")
    edit(config, "steps = 150", "steps = 10")
    np.save(tmp_path / "mask.npy", np.add.outer(np.arange(9), np.arange(9)) > 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.optim.AdamW, "step", interrupt)
        skysieve.run(config, run)
    np.testing.assert_array_equal(skysieve.load(run).check(x).p_values, before)
    assert skysieve.run(config, run).results["observations"]["sky"]["blind"]
    assert old.isdisjoint((run / "stages").iterdir())
    assert json.loads((run / "skysieve.json").read_text())["format_version"] == FORMAT_VERSION


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_the_names_of_stored_simulations_are_those_of_format_2():
    """A rerun finds shards and simulated fields by them. The value is release 0.1.0's."""
    assert key_of([1, "a", np.arange(3.0)]) == "0a661209871b0bd0"

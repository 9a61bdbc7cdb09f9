"""What users stored with any release opens in this one, and gives what it gave."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored.archive import unpack
from stored.cases import CASES, answers
from stored.make import results_of

import skysieve
from skysieve.pipeline.folder import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"
SLACK = {"p_values": 0.05, "together": 0.03, "log_prob": 0.1, "log_prob_of_spectra": 0.1}
"""Another processor's rounding can move a rank by one, and the evidence by its own noise."""


@pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")
@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_stored_run_and_shard_give_their_stored_results(version, tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / f"format{version}", tmp_path / "copy")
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


@pytest.mark.parametrize(("name", "reader"), [("run", "load"), ("sims", "Shards")])
def test_a_newer_format_is_refused_and_left_alone(name, reader, tmp_path):
    folder = shutil.copytree(STORED / "format2" / name, tmp_path / name)
    manifest = json.loads((path := folder / "skysieve.json").read_text())
    path.write_text(newer := json.dumps(manifest | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(skysieve.InputError, match="Upgrade skysieve"):
        getattr(skysieve, reader)(folder)
    assert path.read_text() == newer

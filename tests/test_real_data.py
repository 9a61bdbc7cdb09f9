import json
import sys

import camels_gas_profiles as example
import exact_field
import numpy as np


def test_simba_differs_from_illustris_tng_at_small_radii_alone(
    shared, tmp_path, monkeypatch, capsys
):
    """The example, trained briefly and without the report's 1200 posteriors."""
    brief = example.CONFIG.partition("[observations]")[0] + "[training]\nsteps = 100"
    data = shared / "camels/camels_gas_profiles"
    monkeypatch.setattr(example, "CONFIG", brief)
    monkeypatch.setattr(sys, "argv", ["example", str(data), "--out", str(tmp_path)])
    example.main()
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert figures["auroc"] >= 0.95
    assert figures["auroc_at_largest_radii"] < 0.62
    assert figures["false_alarms"] < 0.12


def test_the_exact_fields_posterior_mean_is_unbiased_and_sharp(rng):
    truth, x = exact_field.simulate(30, rng)
    errors = np.array([exact_field.posterior_mean(field) for field in x]) - truth
    assert (np.abs(errors.mean(0)) < 3 * errors.std(0) / np.sqrt(30)).all()
    assert (errors.std(0) < 0.06 * (exact_field.HIGH - exact_field.LOW)).all()

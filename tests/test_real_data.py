import json
import subprocess
import sys
from pathlib import Path

import exact_field
import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_simba_differs_from_illustris_tng_at_small_radii_alone(shared, tmp_path):
    script, data = EXAMPLES / "camels_gas_profiles.py", shared / "camels/camels_gas_profiles"
    printed = subprocess.check_output([sys.executable, script, data, "--out", tmp_path], text=True)
    figures = json.loads(printed.splitlines()[-1])
    assert figures["auroc"] >= 0.95
    assert figures["auroc_at_largest_radii"] < 0.62
    assert figures["false_alarms"] < 0.12


def test_the_exact_fields_posterior_mean_is_unbiased_and_sharp(rng):
    truth, x = exact_field.simulate(30, rng)
    errors = np.array([exact_field.posterior_mean(field) for field in x]) - truth
    assert (np.abs(errors.mean(0)) < 3 * errors.std(0) / np.sqrt(30)).all()
    assert (errors.std(0) < 0.06 * (exact_field.HIGH - exact_field.LOW)).all()

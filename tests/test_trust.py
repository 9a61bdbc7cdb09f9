"""A model that learned nothing, or fails its coverage test, vouches for no posterior."""

from dataclasses import replace

import numpy as np
import pytest
from shortcuts import including
from toys import edit, small_analysis, vector_fields

import skysieve
from skysieve.checks.trust import has_learned
from skysieve.checks.validation import Predictions


def test_rows_in_another_order_are_the_first_thing_said(tmp_path, command):
    config = small_analysis(tmp_path)
    x = np.load(tmp_path / "fields.npy")
    np.save(tmp_path / "fields.npy", x[sorted(range(len(x)), key=str)])
    np.save(tmp_path / "sky.npy", x.mean(0) + 0.2 * np.repeat([1, -1], 4))
    edit(config, "[training]", '[observations]\nsky = { fields = "sky.npy" }\n[training]')
    status, said, _ = command("run", config, "--out", "run")
    assert status == 0 and said.strip().startswith("NOTHING WAS LEARNED")
    assert "another order" in said and "Coverage passes" not in said
    analysis = skysieve.load(tmp_path / "run")
    assert (
        not analysis.results["learned"] and not analysis.results["observations"]["sky"]["trusted"]
    )
    with pytest.warns(skysieve.UntrustedScaleWarning, match="nothing was learned"):
        assert not analysis.posterior(tmp_path / "sky.npy").trusted[0]


def test_a_weak_signal_counts_as_learned_and_chance_seldom_does(vector_run, rng):
    found = vector_run.validation
    coverage = replace(found.coverage, information_bits=np.zeros(4), n_simulations=100)

    def share(correlation):
        truth, noise = rng.normal(size=(2, 300, 100, 2))
        each = (
            Predictions(a, correlation * a + b, a, a, a) for a, b in zip(truth, noise, strict=True)
        )
        return np.mean(
            [has_learned(replace(found, coverage=coverage, predictions=p)) for p in each]
        )

    assert has_learned(found) and share(0.0) < 0.03 and share(0.5) > 0.97


@including("page")
def test_a_run_that_fails_coverage_trusts_no_posterior(vector_run, rng, tmp_path, monkeypatch):
    sky, found = vector_fields(np.zeros((1, 2)), rng), vector_run.validation
    assert vector_run.posterior(sky).trusted[0]
    failing = replace(found, coverage=replace(found.coverage, p_value=0.001))
    monkeypatch.setattr(vector_run._model.validation, "result", failing)
    for scale in (None, 2.0):
        with pytest.warns(skysieve.UntrustedScaleWarning, match="fails its coverage test"):
            assert not vector_run.posterior(sky, scale).trusted[0]
    assert not vector_run.apply(sky, tmp_path)["observations"]["observation"]["trusted"]
    assert "NOT to be quoted" in (tmp_path / "report.html").read_text()

"""A cap on fields thins the simulations' fields, and keeps the simulations."""

from types import SimpleNamespace

import numpy as np
import pytest

from skysieve.inference.nle import MAX_FIELDS
from skysieve.recipes.des_paper import FlowLikelihood
from skysieve.simulations.split import split_by_simulation
from skysieve.simulations.thinning import thin, thinned_weights


def test_every_simulation_keeps_its_share_and_its_weight(rng):
    ids = rng.permutation(np.arange(50).repeat(rng.integers(1, 40, 50)))
    rows, counts = np.flatnonzero(ids < 40), np.bincount(ids)
    kept = thin(rows, ids, 200, rng)
    assert np.bincount(ids[kept]).tolist() == np.minimum(counts[:40], 5).tolist()
    weights = rng.random(50)
    each = thinned_weights((weights / counts)[ids], kept, ids)
    np.testing.assert_allclose(np.bincount(ids[kept], each), weights[:40])
    assert thin(rows, ids, len(rows), rng).tolist() == rows.tolist()
    assert len(set(ids[thin(rows, ids, 30, rng)])) == 30
    assert len(set(ids[thin(rows, ids, 200, rng, least=10)])) == 20


@pytest.mark.parametrize("box_size", [1, 400])
def test_the_des_presets_likelihood_sees_all_500_of_its_cosmologies(box_size):
    ids = np.arange(2500).repeat(400)
    split = split_by_simulation(ids, np.ones(2500, bool), 0, 0.2)
    simulations = SimpleNamespace(
        split=split, groups=ids, boxes=ids, nuisance_weights=np.ones(len(ids))
    )
    likelihood = object.__new__(FlowLikelihood)
    likelihood.design = SimpleNamespace(seed=0, box_size=box_size)
    rows, (held,) = likelihood._rows(simulations)
    counts = np.unique(ids[rows], return_counts=True)[1]
    assert set(ids[rows]) == set(ids[split.validation]) and len(counts) == 500
    assert len(set(ids[rows[held]])) == 50 and not set(ids[rows[held]]) & set(ids[rows[~held]])
    if box_size == 1:
        assert len(rows) == MAX_FIELDS
    else:
        assert len(rows) <= 2 * MAX_FIELDS and np.count_nonzero(counts == box_size) >= 200

"""What a trained analysis says of held-out simulations and of observations."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from skysieve.checks.coverage import Coverage, assess, rank_truths
from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.ranks import Verdict
from skysieve.checks.suites import Suite
from skysieve.errors import SamplingError
from skysieve.inference.posterior import Posterior
from skysieve.pipeline.comparison import compare
from skysieve.pipeline.inputs import subset_of
from skysieve.pipeline.judgement import Judgement
from skysieve.pipeline.trained import Trained
from skysieve.progress import track
from skysieve.streams import stream

COVERAGE_FIELDS = 4000
CHAIN_DRAWS, MAX_CHAINS = 5000, 20
SHOWN_PREDICTIONS = 300


def coverage(trained: Trained, parameters: list[str] | None) -> Coverage:
    """TARP, HPD and rank tests at every rung, for all the parameters or those named."""
    prior, chosen = trained.prior, subset_of(trained.prior, parameters)
    held, rng = trained.held_out, stream(trained.seed, "coverage")
    rows = np.sort(rng.permutation(len(held.theta))[:COVERAGE_FIELDS])
    truth = prior.standardise(held.theta[rows])
    log_prior = prior.log_density(truth)[:, chosen].sum(1)
    references = prior.standardise(prior.quantile(rng.random(truth.shape)))[:, chosen]
    ranks = []
    for q in track(trained.at_rungs(torch.from_numpy(held.summaries[rows])), "testing coverage"):
        u, log_q = q.draw(trained.draws, rng), None
        if len(chosen) == len(prior.names):
            log_q = q.log_density(np.concatenate([truth[:, None], u], axis=1))
        ranks.append(rank_truths(u[..., chosen], truth[:, chosen], references, log_prior, log_q))
    names = [prior.names[i] for i in chosen]
    return assess(ranks, names, trained.cuts.ladder, held.weights[rows], held.ids[rows], rng)


def constraints(
    trained: Trained, posterior: Posterior, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Mean, standard deviation, median and central 68% interval, each (n, d)."""
    return describe(posterior.sample(5 * trained.draws, rng))


def describe(samples: np.ndarray) -> dict[str, np.ndarray]:
    low, median, high = np.quantile(samples, [0.15866, 0.5, 0.84134], axis=-2)
    mean, std = samples.mean(-2), samples.std(-2)
    return {"mean": mean, "std": std, "median": median, "low": low, "high": high}


@dataclass(frozen=True)
class Predictions:
    """True parameters (n, d) beside the constraints at the finest rung."""

    truth: np.ndarray
    constraints: dict[str, np.ndarray]


def predictions(trained: Trained, summaries: torch.Tensor, truth: np.ndarray) -> Predictions:
    rng = stream(trained.seed, "predictions")
    rows = rng.permutation(len(truth))[:SHOWN_PREDICTIONS]
    return Predictions(
        truth[rows], constraints(trained, trained.at_rungs(summaries[rows])[-1], rng)
    )


@dataclass(frozen=True)
class Chain:
    samples: np.ndarray
    log_posterior: np.ndarray


@dataclass(frozen=True)
class Finding:
    """One observation, judged and fitted. A result is one field, or all of them together."""

    names: list[str]
    unit: str
    n_fields: int
    verdict: Verdict
    constraints: dict[str, np.ndarray]
    """Each (n_results, d), at each result's trusted scale; NaN where there is none."""
    chains: dict[int, Chain]
    """By result, at its trusted scale."""
    shown: int
    """The result that the next four describe: of several, that with the median p-value."""
    diagnosis: Diagnosis
    pictures: list[np.ndarray]
    """For each rung, (channels, ...)."""
    samples: np.ndarray
    """(n_scales, draws, d); NaN where a sampler failed."""
    truth: np.ndarray | None
    first_map: np.ndarray
    """(channels, ...) the first field at the finest rung. Sets that share seeds show one region."""
    predictions: Predictions | None
    suite: Suite | None
    """For several fields that are judged alone."""


def _fit(
    judgement: Judgement, rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], dict[int, Chain]]:
    """Each result's constraints at its trusted scale, and the first ones' chains."""
    trained, limit = judgement.trained, judgement.verdict.trusted_scale
    rung, usable = np.searchsorted(trained.cuts.ladder, limit), np.flatnonzero(limit > 0)
    shape, chains = (len(limit), len(trained.prior.names)), {}
    table = {key: np.full(shape, np.nan) for key in describe(np.zeros((1, 1)))}
    for row in usable[:MAX_CHAINS].tolist():
        try:
            posterior = judgement.at_rungs(np.array([row]), rung[[row]])
        except SamplingError:
            continue
        samples = posterior.sample(CHAIN_DRAWS, rng)
        chains[row] = Chain(samples[0], posterior.log_prob(samples)[0])
        for key, values in describe(samples).items():
            table[key][row] = values[0]
    for start in track(range(MAX_CHAINS, len(usable), 256), "drawing posteriors"):
        rows = usable[start : start + 256]
        for key, values in constraints(trained, judgement.at_rungs(rows, rung[rows]), rng).items():
            table[key][rows] = values
    return table, chains


def examine(
    judgement: Judgement, reference: tuple[str, Judgement] | None, parameters: list[str] | None
) -> Finding:
    """A suite is ranked against `reference`, and its bias is judged on `parameters`."""
    trained, observed, verdict = judgement.trained, judgement.observed, judgement.verdict
    rng, several = stream(trained.seed, "observation"), len(verdict.p_value) > 1
    table, chains = _fit(judgement, rng)
    shown = int(np.argsort(verdict.p_value, kind="stable")[(len(verdict.p_value) - 1) // 2])
    by_rung = np.full((len(verdict.scales), CHAIN_DRAWS, len(trained.prior.names)), np.nan)
    for j in range(len(by_rung)):
        with suppress(SamplingError):
            by_rung[j] = judgement.at_rungs(np.array([shown]), np.array([j])).sample(
                CHAIN_DRAWS, rng
            )[0]
    truth, t = observed.truth, judgement.measured.summaries
    return Finding(
        names=list(trained.prior.names),
        unit=trained.cuts.geometry.unit,
        n_fields=len(observed.fields),
        verdict=verdict,
        constraints=table,
        chains=chains,
        shown=shown,
        diagnosis=judgement.diagnose(shown),
        pictures=trained.pictures(observed.fields, shown, trained.cuts.rungs),
        samples=by_rung,
        truth=None if truth is None else truth[shown],
        first_map=trained.pictures(observed.fields, 0, trained.cuts.rungs[-1:])[0],
        predictions=predictions(trained, t, truth) if several and truth is not None else None,
        suite=compare(judgement, reference, subset_of(trained.prior, parameters))
        if several
        else None,
    )

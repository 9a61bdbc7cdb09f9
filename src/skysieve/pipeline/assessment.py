"""What a trained analysis says of held-out simulations and of observations."""

from dataclasses import dataclass

import numpy as np
import torch

from skysieve.checks.coverage import Coverage, assess, rank_truths
from skysieve.checks.ranks import Verdict
from skysieve.inference.posterior import Posterior
from skysieve.pipeline.inputs import Observed, subset_of
from skysieve.pipeline.trained import HeldOut, Trained
from skysieve.progress import track
from skysieve.streams import stream

COVERAGE_DRAWS, COVERAGE_FIELDS = 200, 4000
CHAIN_DRAWS, MAX_CHAINS = 5000, 20
SUMMARY_DRAWS = 1000
SHOWN_PREDICTIONS = 300


def coverage(trained: Trained, held: HeldOut, parameters: list[str] | None) -> Coverage:
    """TARP, HPD and rank tests at every rung, for all the parameters or those named."""
    prior, chosen = trained.prior, subset_of(trained.prior, parameters)
    rng = stream(trained.seed, "coverage")
    rows = np.sort(rng.permutation(len(held.theta))[:COVERAGE_FIELDS])
    truth = prior.standardise(held.theta[rows])
    log_prior = prior.log_density(truth)[:, chosen].sum(1)
    references = prior.standardise(prior.quantile(rng.random(truth.shape)))[:, chosen]
    ranks = []
    for q in track(trained.at_rungs(torch.from_numpy(held.summaries[rows])), "testing coverage"):
        u, log_q = q.draw(COVERAGE_DRAWS, rng), None
        if len(chosen) == len(prior.names):
            log_q = q.log_density(np.concatenate([truth[:, None], u], axis=1))
        ranks.append(rank_truths(u[..., chosen], truth[:, chosen], references, log_prior, log_q))
    names = [prior.names[i] for i in chosen]
    return assess(ranks, names, trained.cuts.ladder, held.weights[rows], held.ids[rows], rng)


def constraints(posterior: Posterior, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Mean, standard deviation, median and central 68% interval, each (n, d)."""
    return describe(posterior.sample(SUMMARY_DRAWS, rng))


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
    return Predictions(truth[rows], constraints(trained.at_rungs(summaries[rows])[-1], rng))


@dataclass(frozen=True)
class Chain:
    samples: np.ndarray
    log_posterior: np.ndarray


@dataclass(frozen=True)
class Finding:
    """One observation, judged and fitted. Its first field is the one that the report draws."""

    verdict: Verdict
    ids: np.ndarray
    constraints: dict[str, np.ndarray]
    """Each (n, d), at each field's trusted scale; NaN where there is none."""
    chains: dict[int, Chain]
    """By field, at its trusted scale."""
    pictures: list[np.ndarray]
    """For each rung, (channels, ...) of the first field."""
    samples: np.ndarray
    """(n_scales, draws, d) of the first field."""
    truth: np.ndarray | None
    predictions: Predictions | None


def examine(trained: Trained, observed: Observed) -> Finding:
    measured = trained.measure(observed.fields)
    verdict, rng = trained.verdict(measured), stream(trained.seed, "observation")
    n, cuts = len(observed.fields), trained.cuts
    rung = np.searchsorted(cuts.ladder, verdict.trusted_scale)

    def trusted(rows: np.ndarray) -> Posterior:
        return trained.posterior(measured.summaries[rows, rung[rows]], cuts.rungs[rung[rows]])

    usable = np.flatnonzero(verdict.trusted_scale > 0)
    keys = describe(np.zeros((1, 1)))
    table = {key: np.full((n, len(trained.prior.names)), np.nan) for key in keys}
    chains = {}
    for row in usable[:MAX_CHAINS].tolist():
        posterior = trusted(np.array([row]))
        samples = posterior.sample(CHAIN_DRAWS, rng)
        chains[row] = Chain(samples[0], posterior.log_prob(samples)[0])
        for key, values in describe(samples).items():
            table[key][row] = values[0]
    for start in track(range(MAX_CHAINS, len(usable), 256), "drawing posteriors"):
        rows = usable[start : start + 256]
        for key, values in constraints(trusted(rows), rng).items():
            table[key][rows] = values

    first = torch.from_numpy(observed.fields.read(np.array([0])))
    network_input = trained.features.network_input
    pictures = [
        np.stack(
            [cuts.geometry.picture(g, cut[0]) for g in network_input(first, cut[None])[0].numpy()]
        )
        for cut in cuts.rungs
    ]
    by_rung = [q.sample(CHAIN_DRAWS, rng)[0] for q in trained.at_rungs(measured.summaries[:1])]
    truth = observed.truth
    return Finding(
        verdict=verdict,
        ids=np.arange(n) if observed.ids is None else observed.ids,
        constraints=table,
        chains=chains,
        pictures=pictures,
        samples=np.stack(by_rung),
        truth=truth,
        predictions=None if truth is None else predictions(trained, measured.summaries, truth),
    )

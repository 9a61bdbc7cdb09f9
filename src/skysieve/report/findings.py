"""What a trained analysis says of an observation."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from skysieve.checks.breakdown import Breakdown, break_down
from skysieve.checks.comparison import compare
from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.predictive import Predictive
from skysieve.checks.ranks import Verdict
from skysieve.checks.robustness import Recovery
from skysieve.checks.suites import Suite
from skysieve.checks.trust import past_the_simulations
from skysieve.checks.validation import SHOWN_PREDICTIONS, Predictions
from skysieve.errors import InputError, SamplingError
from skysieve.inference.assumptions import Assumptions
from skysieve.inference.chains import Chain
from skysieve.inference.constraints import Constraint, as_statement, constraints_of
from skysieve.inference.model_comparison import Tension
from skysieve.inference.posterior import DRAWS, Diagnostics
from skysieve.inference.summary import TABLE, Summary
from skysieve.progress import track
from skysieve.recipes.budget import Budget, error_budget, explained
from skysieve.recipes.model import Model
from skysieve.recipes.quote import Quote
from skysieve.simulations.observations import Observed, varies
from skysieve.streams import stream

MAX_CHAINS, RECOVERY_FIELDS = 20, 30


@dataclass(frozen=True)
class Recovered:
    """The DES paper's Figure 7. Samples are of the parameters `names`, at `cut`."""

    names: list[str]
    rungs: list[Recovery | None]
    """At each rung; None where a sampler failed."""
    cut: np.ndarray
    """(n_probes,) the robust cut, or else the finest rung."""
    result: Recovery
    truth: np.ndarray
    together: np.ndarray
    alone: np.ndarray


@dataclass(frozen=True)
class Marginalised:
    """What systematics add to a `Finding`. The last three entries are of its shown result."""

    verdict: Verdict
    limits: np.ndarray
    """(n_results, n_probes) how far that model may be used."""
    budget: Budget | None
    cut_without: np.ndarray
    """(n_probes,) the default cut for the simulations as they are; all 0 if there is none."""
    samples_without: np.ndarray
    """(draws, k) of their posterior there."""

    def blinded(self) -> "Marginalised":
        budget = self.budget and self.budget.blinded()
        return replace(self, budget=budget, samples_without=np.nan * self.samples_without)


@dataclass(frozen=True, repr=False)
class Finding:
    """One observation, judged and fitted. A result is one field, or all of them together."""

    names: list[str]
    derived: list[str]
    """They follow `names` in every array of parameters."""
    unit: str
    n_fields: int
    verdict: Verdict
    cut: np.ndarray
    """(n_results, n_probes) safe, and robust to the contaminations; all 0 if none is."""
    constraints: dict[str, np.ndarray]
    """Each (n_results, k), at `cut`; NaN where there is none."""
    merit: np.ndarray
    """(n_results,) the figure of merit there."""
    chains: dict[int, Chain]
    sampling: dict[int, Diagnostics]
    """Both by result, at its cut."""
    doubts: list[str]
    """For each result, why its constraints are not to be trusted, or ""."""
    beyond: list[str]
    """For each result, why the simulations' limited range leaves it no constraints, or ""."""
    shown: int
    """The result that the next six describe: of several, that with the median p-value."""
    diagnosis: Diagnosis
    predictive: Predictive | None
    pictures: list[np.ndarray]
    """For each rung, (channels, ...)."""
    samples: np.ndarray
    """(n_scales, draws, k) for the simulations as they are; NaN where a sampler failed."""
    quoted: np.ndarray
    """(draws, k) at its cut; NaN if there is none."""
    truth: np.ndarray | None
    first_map: np.ndarray
    """(channels, ...) the first field at the finest rung. Sets that share seeds show one region."""
    predictions: Predictions | None
    suite: Suite | None
    """For several fields that are judged alone."""
    recovery: Recovered | None
    """For several fields at one known point."""
    breakdown: Breakdown | None
    """The shown result through each probe, and through the two-point baseline."""
    anomaly: np.ndarray | None
    """The diagnosis's map, as a picture."""
    channels: list[str]
    prior_std: np.ndarray
    marginalised: Marginalised | None
    """None if the run marginalises no systematics. Otherwise the constraints at `cut` do."""
    quotes: dict[int, dict[str, list[Constraint]]]
    """For each result that has a chain, each parameter at 68% and 95%."""
    assumes_more: bool
    """Whether the constraints have fixed values, derived parameters' priors or other experiments.
    The posteriors at each rung, the budget and the breakdown never do."""
    alone: np.ndarray | None
    """(draws, k) of the shown result without the run's other experiments. None if it has none."""
    tensions: dict[str, Tension]
    """With each of those."""
    blind: bool = False

    def blinded(self) -> "Finding":
        """Without all that tells where the posterior lies. Its widths would, so they go too."""
        is_map = self.first_map.ndim > 2  # a vector's entries may be the parameters themselves
        return replace(
            self,
            constraints={key: np.nan * values for key, values in self.constraints.items()},
            merit=np.nan * self.merit,
            chains={},
            quotes={},
            alone=None,
            tensions={},
            beyond=[""] * len(self.beyond),
            breakdown=None,
            predictive=self.predictive and self.predictive.blinded(),
            pictures=[picture if is_map else np.nan * picture for picture in self.pictures],
            samples=np.nan * self.samples,
            quoted=np.nan * self.quoted,
            first_map=self.first_map if is_map else np.nan * self.first_map,
            marginalised=self.marginalised and self.marginalised.blinded(),
            blind=True,
        )

    def __repr__(self) -> str:
        parts = [self.verdict, *([] if self.diagnosis.passes else [self.diagnosis])]
        lines = (
            as_statement(name, str(c[0])) for name, c in self.quotes.get(self.shown, {}).items()
        )
        return "\n".join([*map(repr, parts), *lines])


class _Constraints:
    """Each result's constraints at its `cut`. The first few get a chain and a MAP too."""

    def __init__(self, quote: Quote, cut: np.ndarray, rng: np.random.Generator) -> None:
        estimator, design, assumed = (
            quote.model.estimator,
            quote.plain.design,
            quote.plain.assumptions,
        )
        prior, usable = assumed.quoted, np.flatnonzero(cut.any(1)).tolist()
        self.columns = [*map(prior.shown.index, design.prior.all_names)]
        """Where the parameters of a finding stand in a chain."""
        self.table = {key: np.full((len(cut), len(self.columns)), np.nan) for key in TABLE}
        self.merit, self.beyond = np.full(len(cut), np.nan), np.full(len(cut), "", object)
        self.chains, self.sampling = dict[int, Chain](), dict[int, Diagnostics]()
        self.plane = [name for name in design.plane if name not in prior.fixed]
        for row in usable[:MAX_CHAINS]:
            whole = estimator.for_publication(quote.whole(cut[[row]], [row], assumed))
            posterior = quote.marginal(whole, prior)
            with suppress(SamplingError):
                summary = posterior.summary(DRAWS, rng)
                log_p = posterior.log_prob(summary.samples[..., : len(prior.columns)])
                self.chains[row] = Chain(summary.samples[0], log_p[0])
                self._enter([row], summary)
            self.sampling[row] = posterior.diagnostics
            self.beyond[row] = past_the_simulations(whole)[0]
        for start in track(range(MAX_CHAINS, len(usable), 256), "drawing posteriors"):
            rows = usable[start : start + 256]
            whole = quote.whole(cut[rows], rows, assumed)
            u = quote.marginal(whole, prior).draw(5 * estimator.draws, rng)
            samples = prior.table(prior.physical(u), prior.shown)
            self._enter(rows, Summary(prior, samples, np.nan * samples[:, 0]))
            self.beyond[rows] = past_the_simulations(whole)
        for values in (self.merit, *self.table.values()):
            values[self.beyond != ""] = np.nan
        self.chains = {row: chain for row, chain in self.chains.items() if not self.beyond[row]}
        self.quotes = {
            row: constraints_of(chain.samples, prior) for row, chain in self.chains.items()
        }

    def _enter(self, rows: list[int], summary: Summary) -> None:
        with suppress(InputError):  # fixed values may leave the plane empty, or degenerate
            self.merit[rows] = summary.figure_of_merit(self.plane)
        for key, values in summary.table().items():
            self.table[key][rows] = values[:, self.columns]


def _with_experiments(
    quote: Quote, row: int, rng: np.random.Generator
) -> tuple[np.ndarray | None, dict[str, Tension]]:
    """`Finding.alone` and `Finding.tensions`."""
    assumed, cut, tensions = quote.plain.assumptions, quote.cut[[row]], {}
    if not assumed.external:
        return None, {}
    for name, other in assumed.external.items():
        with suppress(SamplingError):
            tensions[name] = quote.tension(cut, row, assumed, other)
    return _samples(quote, cut[0], row, replace(assumed, external={}), rng), tensions


def _samples(
    quote: Quote, cut: np.ndarray, row: int, assumed: Assumptions, rng: np.random.Generator
) -> np.ndarray:
    prior = assumed.quoted
    u = quote.marginal(quote.whole(cut[None], [row], assumed), prior).draw(DRAWS, rng)[0]
    return prior.table(prior.physical(u), assumed.prior.all_names)


def _predictions(model: Model, observed: Observed, rng: np.random.Generator) -> Predictions | None:
    """At the finest rung, for several fields whose parameters are known."""
    if observed.truth is None or len(observed) == 1:
        return None
    prior, rows = model.design.prior, rng.permutation(len(observed))[:SHOWN_PREDICTIONS]
    cut = np.tile(model.design.cuts.rungs[-1], (len(rows), 1))
    u = model.estimator(observed, cut, rows).draw(2 * model.estimator.draws, rng)
    return Predictions.of(observed.truth[rows], prior.physical(u))


def _recover(model: Model, observed: Observed, rng: np.random.Generator) -> Recovered | None:
    """Whatever the verdict: this asks what the mocks would give if they were believed."""
    estimator, prior, cuts = model.estimator, model.design.prior, model.design.cuts
    truth = observed.truth
    if truth is None or len(truth) < 2 or varies(truth) or not estimator.takes_fields_together:
        return None
    point = prior.with_derived(truth[0])
    if not (known := [i for i in prior.index(model.design.plane) if np.isfinite(point[i])]):
        return None
    some = observed.data.take(
        np.unique(np.linspace(0, len(truth) - 1, RECOVERY_FIELDS).astype(int))
    )

    def samples(cut: np.ndarray) -> tuple[np.ndarray, np.ndarray, Recovery | None]:
        each = np.tile(cut, (len(some), 1))
        single = estimator.posterior(estimator.compressor.at(some, each), each, prior)
        together, alone = (
            prior.with_derived(prior.physical(q.draw(size, rng)))[..., known]
            for q, size in ((estimator.joint(observed, cut[None], prior), 3000), (single, 1000))
        )
        alone = alone[np.isfinite(alone).all((1, 2))]
        if not len(alone) or np.isnan(together).any():
            return together[0], alone, None
        return together[0], alone, Recovery.of(together[0], alone, point[known])

    rungs = [samples(cut) for cut in track(list(cuts.rungs), "recovering a known point")]
    cut = model.selection.default_cut(cuts.rungs[-1:])[0]
    cut = cut if cut.any() else cuts.rungs[-1]
    at_rung = (cut == cuts.rungs).all(1)
    together, alone, result = rungs[at_rung.argmax()] if at_rung.any() else samples(cut)
    names, results = [prior.all_names[i] for i in known], [found[2] for found in rungs]
    if result is None:
        return None
    return Recovered(names, results, cut, result, point[known], together, alone)


def examine(
    model: Model,
    observed: Observed,
    reference: tuple[str, Observed] | None,
    parameters: list[str] | None,
) -> Finding:
    """A suite is ranked against the named `reference`, and its bias is judged on `parameters`."""
    design, estimator, verdict = model.design, model.estimator, model.verdict(observed)
    prior, rungs, rng = design.prior, design.cuts.rungs, stream(design.seed, "observation")
    quote = Quote.of(model, observed, systematics=True)
    cuts = quote.cut
    found = _Constraints(quote, cuts, rng)
    shown = int(np.argsort(verdict.p_value, kind="stable")[(len(observed) - 1) // 2])
    cut, field = cuts[shown], observed.data.take([shown])

    def samples(cut: np.ndarray) -> np.ndarray:
        return prior.with_derived(
            prior.physical(model.draws(observed, shown, cut, DRAWS, "figures"))
        )

    by_rung = np.array([samples(rung) for rung in rungs])
    quoted, alone, tensions = np.nan * by_rung[0], None, dict[str, Tension]()
    if cut.any() and not found.beyond[shown]:
        chain, assumed = found.chains.get(shown), model.assumptions
        quoted = (
            chain.samples[:, found.columns] if chain else _samples(quote, cut, shown, assumed, rng)
        )
        alone, tensions = _with_experiments(quote, shown, rng)
    plain = Quote.of(model, observed, systematics=False)
    plain_cut, marginalised = plain.cut[shown], None
    if quote.model is not model:
        marginalised = Marginalised(
            quote.model.verdict(observed),
            quote.limits,
            error_budget(model, observed, shown, cut) if np.isfinite(quoted).all() else None,
            plain_cut,
            _samples(plain, plain_cut, shown, model.assumptions, rng)
            if plain_cut.any()
            else np.nan * quoted,
        )
    diagnosis, suite = explained(model, observed, verdict, shown), None
    if (anomaly := diagnosis.anomaly) is not None:
        anomaly = design.cuts.geometry.picture(
            anomaly.max(0) if anomaly.ndim == 3 else anomaly, np.inf
        )
    if len(observed) > 1:
        suite = compare(estimator, model.calibrator, observed, reference, design.subset(parameters))
    return Finding(
        names=list(prior.names),
        derived=list(prior.derived),
        unit=design.cuts.geometry.unit,
        n_fields=len(observed.fields),
        verdict=verdict,
        cut=cuts,
        constraints=found.table,
        merit=found.merit,
        chains=found.chains,
        sampling=found.sampling,
        doubts=quote.doubts(cuts, True, other_prior=not model.assumptions.is_only_a_prior),
        beyond=list(found.beyond),
        shown=shown,
        diagnosis=diagnosis,
        predictive=quote.model.predictive(observed, shown, cut) if cut.any() else None,
        pictures=estimator.compressor.pictures(field, rungs),
        samples=by_rung,
        quoted=quoted,
        truth=None if observed.truth is None else prior.with_derived(observed.truth[shown]),
        first_map=estimator.compressor.pictures(observed.data, rungs[-1:])[0],
        predictions=_predictions(model, observed, rng),
        suite=suite,
        recovery=_recover(model, observed, rng),
        breakdown=break_down(
            estimator, model.baseline, observed.data if observed.together else field, plain_cut
        ),
        anomaly=anomaly,
        channels=design.channel_titles,
        prior_std=prior.with_derived(prior.reference).std(0),
        marginalised=marginalised,
        quotes=found.quotes,
        assumes_more=not model.assumptions.is_only_a_prior,
        alone=alone,
        tensions=tensions,
    )

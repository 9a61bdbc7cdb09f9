"""A trained run, and all that it can be asked about fields."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.checks.contaminations import search
from skysieve.checks.coverage import Coverage
from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.predictive import Predictive
from skysieve.checks.ranks import Verdict
from skysieve.checks.robustness import Robustness
from skysieve.checks.trust import past_the_simulations
from skysieve.checks.validation import Validation
from skysieve.config.priors import Changes
from skysieve.config.reading import parse
from skysieve.errors import InputError, SamplingError, UntrustedScaleWarning, suggest
from skysieve.geometry import Scale
from skysieve.inference.assumptions import Assumptions
from skysieve.inference.combination import combine
from skysieve.inference.model_comparison import BayesFactor, Tension, log_bayes_factor
from skysieve.inference.posterior import Posterior
from skysieve.parameters.support import cut_sentence, simulated_region
from skysieve.progress import console
from skysieve.recipes.budget import Budget, error_budget, explained
from skysieve.recipes.likelihood import LogLikelihood
from skysieve.recipes.model import Model
from skysieve.recipes.quote import NO_SYSTEMATICS, OLD_RUN, UNSAFE, Quote, lacks_systematics
from skysieve.report import blinding
from skysieve.report.findings import Finding, examine
from skysieve.report.outputs import RESULTS, publish, read_results
from skysieve.simulations.observations import Observed, Twins, observe
from skysieve.store.files import key_of
from skysieve.store.folder import OutputFolder
from skysieve.store.run_folder import RunFolder
from skysieve.streams import stream

Priors = Mapping[str, Mapping[str, Any]]
Experiments = Mapping[str, Mapping[str, Any]]


class Analysis:
    """A trained run, as `run` and `load` return it.

    Three arguments mean the same in every method:

    - `fields` are raw, in the simulations' units and layout: an array (n, ...), one field without
      the first axis, a path, or a list of paths.
    - With `together` they show one universe, and give one result. Otherwise each gives its own.
    - `groups` (n,) labels the box of each field that is taken together. By default, consecutive
      fields share a box as in the simulations.

    Example:
        ```python
        analysis = skysieve.load("RUN")
        analysis.check("sky.npy").trusted_scale
        analysis.posterior("sky.npy").sample(1000, seed=0)
        ```
    """

    def __init__(self, folder: RunFolder, model: Model) -> None:
        self._folder, self._model, self._design = folder, model, model.design
        self.path = folder.path
        """The run's folder."""
        self._results = read_results(folder)
        self._said_it_is_old = False

    @property
    def names(self) -> list[str]:
        """The inferred and fixed parameters, in the order of the samples' last axis."""
        return list(self._design.prior.columns)

    def __repr__(self) -> str:
        coverage, n = self.validation.coverage, self._folder.manifest["counts"]["n_simulations"]
        return (
            f"Analysis of {', '.join(self.names)} in {self.path}, from {n} simulations. Coverage "
            f"{'passes' if coverage.passes else 'FAILS'} (p = {coverage.p_value:.2g})."
        )

    @property
    def scales(self) -> np.ndarray:
        """The ladder (n_scales,): k in h/Mpc for a box, multipoles for a patch or the sphere."""
        return self._design.cuts.ladder.copy()

    @property
    def results(self) -> dict[str, Any]:
        """The run's results.json. If a rerun has since changed the model, it is as it was."""
        self._results = read_results(self._folder) or self._results
        if self._results is None:
            raise InputError(
                f"{self.path / RESULTS} is missing, was edited, or is of an earlier model. Move it "
                "away, and let `skysieve run` make it again."
            )
        return copy.deepcopy(self._results)

    @property
    def calibration_rows(self) -> np.ndarray:
        """The rows of the simulated fields that calibrate the verdict and test coverage.

        Passed as a single sky, each is recognised, and treated by models that never saw it.
        """
        return self._model.ranks.held_out.rows.copy()

    @property
    def validation(self) -> Validation:
        """The run's coverage, gains over the two-point baseline, and need of simulations."""
        return self._model.validation.result

    @property
    def robustness(self) -> Robustness | None:
        """What the run's `[contaminations]` do without systematics, and the cut that they allow."""
        return self._model.selection.result.robustness

    @property
    def robustness_with_systematics(self) -> Robustness | None:
        """The same for the default posterior, on the twins that it was not fitted to."""
        return self._model.default.selection.result.robustness if self._model.marginalised else None

    def _observe(self, fields: Any, together: bool, groups: Any) -> Observed:
        if groups is not None and not together:
            raise InputError("`groups` has no effect on fields judged alone. Add together=True.")
        return observe(self._design, fields, None, together, groups)

    def _observe_one(self, method: str, fields: Any, together: bool, groups: Any) -> Observed:
        if (n := len(observed := self._observe(fields, together, groups))) > 1:
            raise InputError(f"{method} takes one field, or several with together=True, not {n}.")
        return observed

    def _observe_known(self, fields: Any, parameters: Any, together: bool, groups: Any) -> Observed:
        observed = observe(self._design, fields, parameters, together, groups)
        blinding.refuse_truth(self._folder, observed)
        return observed

    def _with_systematics(self, wanted: bool | None, by_default: bool) -> bool:
        """Whether a call is to use the model with systematics."""
        if not (wanted is None or isinstance(wanted, bool | np.bool_)):
            raise InputError(f"`systematics` must be True or False here, not {wanted!r}.")
        is_old = lacks_systematics(self._design)
        if wanted and not self._model.marginalised:
            raise InputError(OLD_RUN if is_old else NO_SYSTEMATICS)
        if wanted is None and by_default and is_old and not self._said_it_is_old:
            console.print(OLD_RUN, markup=False, soft_wrap=True)
            self._said_it_is_old = True
        return bool(by_default if wanted is None else wanted) and bool(self._model.marginalised)

    def check(
        self, fields: Any, together: bool = False, groups: Any = None, *, systematics: bool = False
    ) -> Verdict:
        """Test down to which scale the simulations describe the fields.

        A p-value is (1 + rank) / (n + 1), where the rank is that of the field's test statistic
        among n held-out simulations. The overall one allows for looking at every scale and test.
        The simulations are tested as they are or, with `systematics`, with those marginalised.

        Returns:
            The p-values (n, n_scales) and (n,), and the trusted scale (n,).
        """
        model = self._model.default if self._with_systematics(systematics, False) else self._model
        return model.verdict(self._observe(fields, together, groups))

    def explain(self, fields: Any, together: bool = False, groups: Any = None) -> Diagnosis:
        """Find which statistics of one field, or of several together, are off, where, and why.

        Example:
            ```python
            diagnosis = analysis.explain(sky)
            print(diagnosis.explanation)
            for found in diagnosis.systematics + diagnosis.causes:
                print(found.text)
            ```
        """
        observed = self._observe_one("explain", fields, together, groups)
        return explained(self._model, observed, self._model.verdict(observed), 0)

    def budget(
        self, fields: Any, scale: Scale | None = None, together: bool = False, groups: Any = None
    ) -> Budget:
        """Give the error budget of one field, or of several together, by default at their own cut.

        It has the constraints with systematics and without. For each systematic, it has the
        amplitude that the data allow, and the shift that it would cause if it were ignored.
        """
        observed = self._observe_one("budget", fields, together, groups)
        quote = Quote.of(self._model, observed, self._with_systematics(True, True))
        found = error_budget(self._model, observed, 0, self._cut(quote, scale)[0])
        if found is None:
            raise SamplingError("The sampler failed, so there is no error budget.")
        return found.blinded() if blinding.is_blind(self._folder, observed.fields) else found

    def default_cut(
        self,
        fields: Any,
        together: bool = False,
        groups: Any = None,
        *,
        systematics: bool | None = None,
    ) -> np.ndarray:
        """Give the cut (n, n_probes) that `posterior` takes for each field, when given no scale.

        It is all 0 for a field that gets no posterior.
        """
        observed = self._observe(fields, together, groups)
        return Quote.of(self._model, observed, self._with_systematics(systematics, True)).cut

    def _cut(self, quote: Quote, scale: Scale | None) -> np.ndarray:
        """The cuts (n, n_probes) that `scale` stands for."""
        cuts, lost = self._design.cuts, quote.limits.max(1) == 0
        if scale is not None:
            return np.tile(cuts.parse(scale), (len(lost), 1))
        if (default := quote.cut).any(1).all():
            return default
        if not lost.any():
            reason = f"No trusted scale of {_which(default.max(1) == 0)} passes the contaminations."
        elif quote.model is quote.plain:
            coarsest = cuts.describe(cuts.ladder[0])
            reason = (
                f"No scale is trusted for {_which(lost)}: the simulations fail even at {coarsest}."
            )
        else:
            reason = f"No scale is trusted for {_which(lost)}: {UNSAFE}. See Analysis.explain."
        raise InputError(
            f"{reason} To get a result anyway, ask for a scale, as in "
            f"posterior(fields, scale={cuts.ladder[0]:g})."
        )

    def _assuming(
        self, priors: Any = None, constraints: Any = None, external: Any = None
    ) -> Assumptions:
        """The run's own assumptions, with these changes."""
        own = self._model.assumptions
        if external is not None and not external:
            own = replace(own, external={})
        given = {"priors": priors, "constraints": constraints, "external": external}
        if not (changes := {key: value for key, value in given.items() if value}):
            return own
        self._model.estimator.require_other_priors()
        new = own.changed(
            parse(Changes, changes, "posterior"), self._design, self._model.simulated, Path()
        )
        if new.prior is not own.prior and new.prior.boundaries:
            console.print(cut_sentence(new.prior), markup=False, soft_wrap=True)
        return new

    def _quote(
        self, observed: Observed, scale: Scale | None, systematics: bool | None, mean: bool = False
    ) -> tuple[Quote, np.ndarray]:
        """For anything that tells where the posterior lies. Also gives the cuts."""
        marginalise = self._with_systematics(systematics, scale is None)
        blinding.refuse_blind(self._folder, observed.fields, "it has no posterior yet")
        quote = Quote.of(self._model, observed, marginalise, mean)
        return quote, self._cut(quote, scale)

    def posterior(
        self,
        fields: Any,
        scale: Scale | None = None,
        together: bool = False,
        groups: Any = None,
        *,
        mean: bool = False,
        priors: Priors | None = None,
        constraints: Mapping[str, str] | None = None,
        external: Experiments | None = None,
        two_point: bool = False,
        systematics: bool | None = None,
    ) -> Posterior:
        """Give each field's posterior, from nothing finer than a scale.

        With no `scale` it is the one to quote: systematics are marginalised, at the best safe cut.
        A posterior has `trusted` False, and gives an `UntrustedScaleWarning`, if its scale is
        beyond the default, or if the run fails its coverage test or learned nothing.

        Args:
            fields: See `Analysis`.
            scale: A number in the geometry's range, `inf`, or a dict with a scale or "off" for each
                probe. Without systematics, the default is the coarser of the trusted scale and the
                robust cut.
            together: One posterior, from the product of the boxes' likelihoods (Thomsen et al.
                2025, eq. 18).
            groups: See `Analysis`.
            mean: One posterior, of one field whose summaries are the fields' mean (their eq. 19).
            priors: Replacements for the run's, by name, as in `{"w": {"fixed": -1}}`. A parameter
                may be inferred, marginalised or derived.
            constraints: Inequalities that add to the run's or replace them, by name.
            external: Other experiments, by name, each as an entry of `[external]`. They add to the
                run's or replace them, and `{}` leaves the run's out.
            two_point: Use the baseline, which sees the power spectra alone.
            systematics: Whether to marginalise them. By default they are if there is no `scale`.

        Example:
            ```python
            samples = analysis.posterior(sky, scale=0.5).sample(1000, seed=0)  # (1, 1000, d)
            ```
        """
        assumed = self._assuming(priors, constraints, external)
        is_stated = assumed.is_only_a_prior and assumed.prior is self._design.prior
        if two_point and systematics:
            raise InputError("The two-point baseline has no systematics.")
        if together and mean:
            raise InputError("`together` joins the fields, and `mean` averages them: choose one.")
        if two_point and (together or not is_stated):
            raise InputError("The two-point baseline is for single fields and the run's own prior.")
        if two_point and self._model.baseline is None:
            raise InputError("This run has no two-point baseline: only maps get one.")
        if not assumed.quoted.names:
            raise InputError("Every parameter is fixed, so there is no posterior.")
        if scale is not None:
            self._design.cuts.parse(scale)
        observed = self._observe(fields, together, groups)
        quote, cut = self._quote(observed, scale, False if two_point else systematics, mean)
        if two_point and self._model.baseline:
            quote = replace(quote, model=replace(quote.model, estimator=self._model.baseline))
        whole = quote.whole(cut, range(len(cut)), assumed)
        trusted = _trusted(whole, quote.doubts(cut, scale is None, two_point, not is_stated))
        posterior = quote.marginal(quote.model.estimator.for_publication(whole), assumed.quoted)
        posterior.trusted = trusted
        return posterior

    def likelihood(
        self,
        fields: Any,
        scale: Scale | None = None,
        together: bool = False,
        groups: Any = None,
        *,
        systematics: bool | None = None,
    ) -> LogLikelihood:
        """Give the log likelihood of one field, or of several together, for your own sampler.

        The arguments are as for `posterior`.
        """
        quote, cut = self._quote(
            self._observe_one("likelihood", fields, together, groups), scale, systematics
        )
        prior = self._design.prior
        found = quote.likelihood(cut, [0], Assumptions(prior))
        trusted = _trusted(None, quote.doubts(cut, scale is None, other_prior=True))[0]
        return LogLikelihood(
            found, simulated_region(prior.names, self._model.simulated.theta), bool(trusted)
        )

    def tension(
        self,
        fields: Any,
        other: Mapping[str, Any] | str,
        scale: Scale | None = None,
        together: bool = False,
        groups: Any = None,
        *,
        priors: Priors | None = None,
        constraints: Mapping[str, str] | None = None,
        systematics: bool | None = None,
    ) -> Tension:
        """Measure how far one observation, by itself, lies from another experiment.

        `other` is an entry as under `[external]`, or the name of one of the run's. The remaining
        arguments are as for `posterior`.

        Example:
            ```python
            analysis.tension(sky, {"chain": "chains/planck"}).sigmas
            ```
        """
        name = other if isinstance(other, str) else "other"
        assumed = self._assuming(
            priors, constraints, None if isinstance(other, str) else {name: other}
        )
        if name not in assumed.external:
            raise InputError(
                f"The run has no experiment {name!r}. {suggest(name, assumed.external)}"
            )
        quote, cut = self._quote(
            self._observe_one("tension", fields, together, groups), scale, systematics
        )
        alone = quote.whole(cut, [0], replace(assumed, external={}))
        trusted = _trusted(alone, quote.doubts(cut, scale is None, other_prior=True))[0]
        return replace(
            quote.tension(cut, 0, assumed, assumed.external[name]), trusted=bool(trusted)
        )

    def bayes_factor(
        self,
        fields: Any,
        fixed: Mapping[str, float],
        scale: Scale | None = None,
        together: bool = False,
        groups: Any = None,
        *,
        priors: Priors | None = None,
        constraints: Mapping[str, str] | None = None,
        external: Experiments | None = None,
        systematics: bool | None = None,
    ) -> BayesFactor:
        """Compare the model in which some parameters are `fixed` with that in which they are free.

        The remaining arguments are as for `posterior`, and hold for both models.

        Example:
            ```python
            analysis.bayes_factor(sky, fixed={"w": -1.0}).log_ratio
            ```
        """
        if not (isinstance(fixed, Mapping) and fixed):
            raise InputError('`fixed` must give values by name, as in {"w": -1.0}.')
        free = self._assuming(priors, constraints, external)
        changes = parse(Changes, {"priors": {n: {"fixed": x} for n, x in fixed.items()}}, "fixed")
        nested = free.changed(changes, self._design, self._model.simulated, Path())
        for name in fixed.keys() & {*free.fixed, *free.prior.fixed}:
            raise InputError(f"{name} is fixed in both models. Give the free one's as `priors`.")
        quote, cut = self._quote(
            self._observe_one("bayes_factor", fields, together, groups), scale, systematics
        )
        likelihood, seed = quote.likelihood(cut, [0], nested), self._design.seed
        both = [combine(likelihood, one, cut, seed) for one in (nested, free)]
        reasons = quote.doubts(cut, scale is None, other_prior=True)
        trusted = all([_trusted(one, reasons)[0] for one in both])  # noqa: C419
        unstated = dict.fromkeys(fixed, "as it was simulated, or as [marginalised] states")
        found = log_bayes_factor(both[0], both[1], stream(seed, "Bayes factor"))
        return BayesFactor(
            *found, {n: float(x) for n, x in fixed.items()}, unstated | free.describe(), trusted
        )

    def predictive(
        self,
        fields: Any,
        scale: Scale | None = None,
        together: bool = False,
        groups: Any = None,
        *,
        systematics: bool | None = None,
    ) -> Predictive:
        """Run a posterior predictive check of one field, or of several together.

        Their band powers, or a vector's entries, are compared with those that the posterior at
        `scale` predicts (Thomsen et al. 2025, eq. 20). The arguments are as for `posterior`.
        """
        model, observed = self._model, self._observe_one("predictive", fields, together, groups)
        model.pool.statistics.require("a predictive check")
        quote = Quote.of(model, observed, self._with_systematics(systematics, scale is None))
        found = quote.model.predictive(observed, 0, self._cut(quote, scale)[0])
        if found is None:
            raise SamplingError("The sampler failed, so there is nothing to predict from.")
        return found.blinded() if blinding.is_blind(self._folder, observed.fields) else found

    def coverage(
        self,
        parameters: list[str] | None = None,
        *,
        systematics: bool = False,
        priors: Priors | None = None,
        constraints: Mapping[str, str] | None = None,
    ) -> Coverage:
        """Test coverage on the held-out simulations, at every rung.

        The tests are TARP (Lemos et al. 2023), expected coverage of the highest-density regions,
        and simulation-based calibration (SBC) of each parameter's rank, derived ones included.

        Args:
            parameters: The names of those to test. By default, all the inferred ones.
            systematics: Test the posterior that marginalises them, on fields that have them.
            priors: Test the posterior under other priors, given as for `posterior`.
            constraints: Likewise.
        """
        model = self._model.default if self._with_systematics(systematics, False) else self._model
        self._design.subset(parameters)
        own, assumed = self._model.assumptions, self._assuming(priors, constraints)
        if assumed.nuisances or (assumed.fixed, assumed.derived) != (own.fixed, own.derived):
            raise InputError(
                "Coverage is tested under priors of the inferred parameters, none fixed."
            )
        whole = None if assumed.prior is own.prior else model.with_amplitudes(assumed.prior)
        return model.validation.coverage(parameters or own.prior.names, whole).coverage

    def search(
        self,
        contaminations: Mapping[str, Sequence[Any]],
        plane: list[str] | None = None,
        exhaustive: bool = False,
        *,
        systematics: bool = False,
    ) -> Robustness:
        """Find the cut that is robust to other contaminations than the run's, whose cut stays.

        Args:
            contaminations: By name, `(fields, reference)` or `(fields, reference, groups)`: mocks
                with a systematic, and their clean twins in the same order.
            plane: The parameters in which shifts are measured. By default, the run's plane.
            exhaustive: Try every cut, in place of a best-first search.
            systematics: Search for the posterior that marginalises the run's systematics. Twins
                under a listed contamination's name are taken to be those that it was fitted to.

        Example:
            ```python
            analysis.search({"agn": ("agn.npy", "clean.npy")}).cut
            ```
        """
        design, twins = self._design, {}
        for name, parts in contaminations.items() if isinstance(contaminations, Mapping) else ():
            if not isinstance(parts, tuple | list) or len(parts) not in (2, 3):
                raise InputError(f"Give {name!r} as (fields, reference).")
            twins[str(name)] = pair = Twins.open(design, *parts)
            for observed in (pair.contaminated, pair.clean):
                blinding.refuse_blind(self._folder, observed.fields, "it cannot serve as mocks")
        if not twins:
            raise InputError('Give contaminations by name, as in {"agn": (fields, reference)}.')
        model = self._model.default if self._with_systematics(systematics, False) else self._model
        design.prior.plane(plane or design.plane)
        columns, fitted = (
            model.design.prior.plane(plane or design.plane),
            model.selection.fitted_twins,
        )
        return search(model.estimator, model.ranks, twins, columns, exhaustive, fitted)

    def examine(
        self,
        fields: Any,
        parameters: Any = None,
        reference: Any = None,
        together: bool = False,
        groups: Any = None,
    ) -> Finding:
        """Give all that the report says of an observation. `skysieve.figures` draws it.

        Args:
            fields: See `Analysis`.
            parameters: The true ones: a table's path, or an array (n, d) in the order of `names`.
            reference: Faithful fields at the same fixed parameters, to rank a suite against.
            together: See `Analysis`.
            groups: See `Analysis`.
        """
        against = (
            None if reference is None else ("reference", self._observe(reference, False, None))
        )
        if against:
            blinding.refuse_reference(self._folder, against[1])
        observed = self._observe_known(fields, parameters, together, groups)
        subset = self._folder.manifest["configuration"]["coverage"].get("parameters")
        finding = examine(self._model, observed, against, subset)
        return finding.blinded() if blinding.is_blind(self._folder, observed.fields) else finding

    def apply(
        self,
        fields: Any,
        out: str | Path,
        name: str = "observation",
        parameters: Any = None,
        together: bool = False,
        groups: Any = None,
    ) -> dict[str, Any]:
        """Write the report, results.json and chains for new fields.

        Args:
            fields: See `Analysis`.
            out: A new folder. One with results for other fields or another model is refused.
            name: What the report calls the observation.
            parameters: The true ones, as for `examine`.
            together: See `Analysis`.
            groups: See `Analysis`.

        Returns:
            The contents of results.json.
        """
        folder = OutputFolder(Path(out))
        observed = self._observe_known(fields, parameters, together, groups)
        if observed.together:
            self._model.estimator.require_together()
        asked = [name, observed.fields.verify(), observed.boxes, observed.truth, observed.together]
        with folder.locked():
            folder.claim(key_of([self._folder.manifest["checksum"], *asked]))
            return publish(self._model, self._folder, {name: observed}, None, folder)


def _trusted(posterior: Posterior | None, reasons: list[str]) -> np.ndarray:
    """Whether each result (n,) is free of doubt. It warns of those that are not."""
    beyond = past_the_simulations(posterior) if posterior else [""] * len(reasons)
    if all(beyond):
        raise InputError(
            f"There is no posterior, since {beyond[0]}. Add simulations there, or state a "
            "prior that stops where they do."
        )
    doubts = np.array([past or reason for past, reason in zip(beyond, reasons, strict=True)])
    for doubt in filter(None, dict.fromkeys(doubts)):
        message = f"The posterior of {_which(doubts == doubt)} may be wrong: {doubt}."
        warnings.warn(message, UntrustedScaleWarning, stacklevel=3)
    return np.asarray(doubts == "")


def _which(chosen: np.ndarray) -> str:
    if len(chosen) == 1:
        return "this observation"
    return f"{chosen.sum()} of {len(chosen)} fields (the first is field {chosen.argmax()})"

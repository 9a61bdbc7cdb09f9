"""A trained run, and all that it can be asked about fields."""

import copy
import warnings
from collections.abc import Mapping, Sequence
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
from skysieve.config.analysis import PriorChange
from skysieve.config.reading import parse
from skysieve.errors import InputError, SamplingError, UntrustedScaleWarning
from skysieve.geometry import Scale
from skysieve.inference.posterior import Posterior
from skysieve.parameters.priors import Prior
from skysieve.parameters.support import cut_sentence, cut_to_simulations, refuse_uncovered
from skysieve.progress import console
from skysieve.recipes.budget import Budget, error_budget, explained
from skysieve.recipes.model import Model
from skysieve.recipes.quote import NO_SYSTEMATICS, OLD_RUN, UNSAFE, Quote, lacks_systematics
from skysieve.report import blinding
from skysieve.report.findings import Finding, examine
from skysieve.report.outputs import RESULTS, publish, read_results
from skysieve.simulations.observations import Observed, Twins, observe
from skysieve.store.files import key_of, plain
from skysieve.store.folder import OutputFolder
from skysieve.store.run_folder import RunFolder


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
        """The inferred parameters, in the order of every array's last axis."""
        return list(self._design.prior.names)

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

    def _prior(self, priors: Mapping[str, Any] | None, constraints: Any) -> Prior:
        """The run's prior with these changes. It is the run's own object if there are none."""
        given, old = {"priors": priors, "constraints": constraints}, self._design.prior
        if not (changes := {key: plain(value) for key, value in given.items() if value}):
            return old
        change = parse(PriorChange, changes, "posterior")
        self._design.subset(list(change.priors) or None)
        stated, simulated = self._design.stated_prior, self._model.simulated_parameters
        marginals = stated.marginals | {name: e.marginal() for name, e in change.priors.items()}
        prior = stated.changed(
            marginals=marginals, constraints=old.constraints | change.constraints
        )
        prior.check()
        prior = cut_to_simulations(prior, simulated)
        refuse_uncovered(prior, simulated)
        if prior.boundaries:
            console.print(cut_sentence(prior), markup=False, soft_wrap=True)
        return prior

    def posterior(
        self,
        fields: Any,
        scale: Scale | None = None,
        together: bool = False,
        groups: Any = None,
        *,
        mean: bool = False,
        priors: Mapping[str, Mapping[str, Sequence[float]]] | None = None,
        constraints: Mapping[str, str] | None = None,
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
            priors: Replacements for the run's, by name, as in `{"w": {"normal": [-1, 0.1]}}`.
            constraints: Inequalities that add to the run's or replace them, by name.
            two_point: Use the baseline, which sees the power spectra alone.
            systematics: Whether to marginalise them. By default they are if there is no `scale`.

        Example:
            ```python
            samples = analysis.posterior(sky, scale=0.5).sample(1000, seed=0)  # (1, 1000, d)
            ```
        """
        prior = self._prior(priors, constraints)
        if two_point and systematics:
            raise InputError("The two-point baseline has no systematics.")
        marginalise = self._with_systematics(systematics, scale is None and not two_point)
        model = self._model.default if marginalise else self._model
        if together and mean:
            raise InputError("`together` joins the fields, and `mean` averages them: choose one.")
        if two_point and (together or prior is not self._design.prior):
            raise InputError("The two-point baseline is for single fields and the run's own prior.")
        if (estimator := model.baseline if two_point else model.estimator) is None:
            raise InputError("This run has no two-point baseline: only maps get one.")
        if prior is not self._design.prior:
            estimator.require_other_priors()
        if scale is not None:
            self._design.cuts.parse(scale)
        observed = self._observe(fields, together, groups)
        blinding.refuse_blind(self._folder, observed.fields, "it has no posterior yet")
        quote = Quote.of(self._model, observed, marginalise, mean)
        cut, whole = self._cut(quote, scale), quote.whole_prior(prior)
        if mean:
            t = estimator.compressor.at(observed.data, cut.repeat(len(observed.data), 0))
            posterior = estimator.posterior(t.mean(0, keepdims=True), cut, whole)
        else:
            posterior = estimator(observed, cut, prior=whole)
        reasons = quote.doubts(cut, scale is None, two_point, prior is not self._design.prior)
        if all(beyond := past_the_simulations(posterior)):
            raise InputError(
                f"There is no posterior, since {beyond[0]}. Add simulations there, or state a "
                "prior that stops where they do."
            )
        doubts = np.array([past or reason for past, reason in zip(beyond, reasons, strict=True)])
        for doubt in filter(None, dict.fromkeys(doubts)):
            message = f"The posterior of {_which(doubts == doubt)} may be wrong: {doubt}."
            warnings.warn(message, UntrustedScaleWarning, stacklevel=2)
        posterior = quote.marginal(estimator.for_publication(posterior), prior)
        posterior.trusted = doubts == ""
        return posterior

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
        priors: Mapping[str, Mapping[str, Sequence[float]]] | None = None,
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
        prior = self._prior(priors, constraints)
        whole = None if prior is self._design.prior else model.with_amplitudes(prior)
        if whole:
            model.estimator.require_other_priors()
        return model.validation.coverage(parameters or self.names, whole).coverage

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


def _which(chosen: np.ndarray) -> str:
    if len(chosen) == 1:
        return "this observation"
    return f"{chosen.sum()} of {len(chosen)} fields (the first is field {chosen.argmax()})"

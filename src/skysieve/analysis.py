"""The Python face: run or load an analysis, and ask it about fields."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from skysieve.checks.contaminations import search
from skysieve.checks.coverage import Coverage
from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.predictive import Predictive
from skysieve.checks.ranks import Verdict
from skysieve.checks.robustness import Robustness
from skysieve.checks.trust import doubts, past_the_simulations
from skysieve.checks.validation import Validation
from skysieve.config.analysis import PriorChange, parse, read_config
from skysieve.devices import choose
from skysieve.errors import InputError, SamplingError, UntrustedScaleWarning
from skysieve.geometry import Scale
from skysieve.inference.posterior import Posterior
from skysieve.parameters.priors import Prior
from skysieve.parameters.support import (
    MAX_UNCOVERED,
    cut_sentence,
    cut_to_simulations,
    refuse_uncovered,
)
from skysieve.pipeline.hybrid import EXAMPLES, Hybrid
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.judgement import Judgement
from skysieve.pipeline.paper import Paper
from skysieve.pipeline.stages import check_versions
from skysieve.pipeline.training import train
from skysieve.progress import console
from skysieve.report import blinding
from skysieve.report import findings as assessment
from skysieve.report.outputs import REPORT, RESULTS, publish, read_results, reveal
from skysieve.simulations.design import Design, Parts, Simulator
from skysieve.simulations.observations import Observed, Twins, observe
from skysieve.store.files import key_of, plain, read_record
from skysieve.store.folder import OutputFolder
from skysieve.store.run_folder import RunFolder, open_finished
from skysieve.summaries.own import Measure
from skysieve.training.team import joined


def _untrained(
    design: Design, seed: int, parts: Parts, examples: np.ndarray, device: torch.device
) -> Hybrid | Paper:
    if design.camels_paper:
        return Paper(design, seed, device)
    return Hybrid(design, seed, parts, examples, device)


class Analysis:
    """A trained run. It needs its folder, and never the simulations.

    `fields` are raw, and laid out as the simulations are: an array (n, ...), one field without
    the first axis, or a path. With `together` they show one universe, and give one result.
    Consecutive fields are taken to share a box as in the simulations, unless `groups` (n,) labels
    each field's box.
    """

    def __init__(self, folder: RunFolder, parts: Parts, device: torch.device) -> None:
        self._folder, self.path = folder, folder.path
        check_versions(folder)
        design = Design(**folder.manifest["design"])
        if design.parts != parts.trained_with:
            call = "".join(f", {name}=my_{name}" for name in design.parts)
            raise InputError(
                f"{folder.path} was trained with {' and '.join(design.parts) or 'no parts'} of "
                f"your own, and code is never stored. Open it with skysieve.load(run{call})."
            )
        examples = np.empty(0)
        if parts.statistics:
            examples = read_record(folder.finished("statistics") / EXAMPLES, np.ndarray)
        self._trained = _untrained(design, folder.manifest["seed"], parts, examples, device)
        for stage in folder.manifest["records"]:
            self._trained.load(stage, folder.finished(stage))
        self._results = read_results(folder)

    @property
    def names(self) -> list[str]:
        """The inferred parameters, in the order of every array's last axis."""
        return list(self._trained.prior.names)

    @property
    def scales(self) -> np.ndarray:
        """The ladder (n_scales,)."""
        return self._trained.cuts.ladder.copy()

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
        """The rows of the simulated fields that nothing was fitted on."""
        return self._trained.held_out.rows.copy()

    def _judge(self, fields: Any, together: bool, groups: Any) -> Judgement:
        if groups is not None and not together:
            raise InputError("`groups` has no effect on fields judged alone. Add together=True.")
        return Judgement(
            self._trained, observe(self._trained.design, fields, None, together, groups)
        )

    def check(self, fields: Any, together: bool = False, groups: Any = None) -> Verdict:
        """Down to which scale the simulations describe each field."""
        return self._judge(fields, together, groups).verdict

    def explain(self, fields: Any, together: bool = False, groups: Any = None) -> Diagnosis:
        """Which statistics of one field, or of several together, are off, and where on the map."""
        judgement = self._judge(fields, together, groups)
        if (n := len(judgement.verdict.p_value)) > 1:
            raise InputError(f"explain takes one field, or several with together=True, not {n}.")
        return judgement.diagnose(0)

    def _cut(self, limit: np.ndarray, scale: Scale | None) -> np.ndarray:
        """The cuts (n, n_probes) for results whose trusted scales are `limit` (n, n_probes)."""
        cuts, default = self._trained.cuts, self._trained.default_cut(limit)
        if scale is not None:
            return np.tile(cuts.parse(scale), (len(limit), 1))
        if not default.any(1).all():
            reason = (
                f"No scale is trusted for {_which(limit.max(1) == 0)}: the simulations fail even "
                f"at {cuts.describe(cuts.ladder[0])}."
                if not limit.any(1).all()
                else f"No trusted scale of {_which(default.max(1) == 0)} passes the contaminations."
            )
            raise InputError(
                f"{reason} To get a posterior anyway, ask for a scale, as in "
                f"posterior(fields, scale={cuts.ladder[0]:g})."
            )
        return default

    def _prior(self, priors: Mapping[str, Any] | None, constraints: Any) -> Prior | None:
        """The run's prior with these changes, or None if there are none."""
        given = {"priors": priors, "constraints": constraints}
        if not (changes := {key: plain(value) for key, value in given.items() if value}):
            return None
        change, old = parse(PriorChange, changes, "posterior"), self._trained.prior
        self._trained.design.subset(list(change.priors) or None)
        marginals = old.marginals | {name: e.marginal() for name, e in change.priors.items()}
        # What was cut off a prior that is replaced no longer applies.
        boundaries = [b for b in old.boundaries if change.priors.keys().isdisjoint(b.names)]
        constraints = old.constraints | change.constraints
        prior = old.changed(marginals=marginals, constraints=constraints, boundaries=boundaries)
        prior.check()
        simulated = self._hybrid("another prior").likelihoods.layout.simulated
        # A part of the run's own prior is known to be simulated, however few simulations it holds.
        if 1 - old.contains(prior.reference).mean() > MAX_UNCOVERED:
            prior = cut_to_simulations(prior, simulated)
            refuse_uncovered(prior, simulated)
            if len(prior.boundaries) > len(boundaries):
                console.print(cut_sentence(prior), markup=False, soft_wrap=True)
        return prior

    def _hybrid(self, wanted: str) -> Hybrid:
        if not isinstance(self._trained, Hybrid):
            raise InputError(f"{self._trained.design.preset} cannot give {wanted}.")
        return self._trained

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
    ) -> Posterior:
        """Each field's posterior, from nothing finer than `scale`.

        `scale` is any number in the geometry's range, `inf`, or a scale or "off" for each probe.
        The default is the coarser of each probe's trusted scale and the cut that is robust to the
        contaminations. One beyond that gives an `UntrustedScaleWarning`, and `trusted` is False.
        So does a run that fails its coverage test, or that learned nothing.

        `mean` gives one posterior, of one field whose summaries are the fields' mean (DES paper,
        eq. 19). `priors` and `constraints` replace or add to the run's, by name. `two_point` takes
        the baseline that sees the spectra alone.
        """
        trained, prior = self._trained, self._prior(priors, constraints)
        if together and mean:
            raise InputError("`together` joins the fields, and `mean` averages them: choose one.")
        if two_point and (together or prior):
            raise InputError("The two-point baseline is for single fields and the run's own prior.")
        if scale is not None:
            trained.cuts.parse(scale)
        judgement = self._judge(fields, together, groups)
        blinding.refuse_blind(self._folder, judgement.observed.fields, "it has no posterior yet")
        limit = judgement.verdict.trusted_scales
        limit = np.sort(limit, 0)[[(len(limit) - 1) // 2]] if mean else limit
        cut = self._cut(limit, scale)
        if two_point:
            if (baseline := self._hybrid("a two-point baseline").baseline) is None:
                raise InputError("This run has no two-point baseline: only maps get one.")
            trained, judgement = baseline, Judgement(baseline, judgement.observed)
        if mean:
            t = judgement.summaries(judgement.fields, cut.repeat(len(judgement.fields), 0))
            posterior = trained.posterior(t.mean(0, keepdim=True), cut, prior, quoted=True)
        else:
            posterior = judgement.posterior(cut, np.arange(len(cut)), prior, quoted=True)
        reasons = doubts(self._trained, cut, scale is None, two_point)
        for row in np.flatnonzero(~((cut <= limit).all(1) & self._is_robust(cut))):
            reasons[row] = "the scale is not trusted (see Analysis.check and Analysis.robustness)"
        if all(beyond := past_the_simulations(posterior)):
            raise InputError(
                f"There is no posterior, since {beyond[0]}. Add simulations there, or state a "
                "prior that stops where they do."
            )
        reasons = [past or reason for past, reason in zip(beyond, reasons, strict=True)]
        posterior.trusted = np.array(reasons) == ""
        for reason in filter(None, dict.fromkeys(reasons)):
            which = _which(np.array(reasons) == reason)
            message = f"The posterior of {which} may be wrong: {reason}."
            warnings.warn(message, UntrustedScaleWarning, stacklevel=2)
        return posterior

    def _is_robust(self, cut: np.ndarray) -> np.ndarray:
        found = self.robustness
        return np.ones(len(cut), bool) if found is None else found.allows(cut, self.scales)

    def predictive(
        self, fields: Any, scale: Scale | None = None, together: bool = False, groups: Any = None
    ) -> Predictive:
        """The band powers of one field, or of several together, against the posterior's."""
        self._hybrid("a predictive check")
        judgement = self._judge(fields, together, groups)
        if (n := len(judgement.verdict.p_value)) > 1:
            raise InputError(f"predictive takes one field, or several with together=True, not {n}.")
        found = judgement.predictive(0, self._cut(judgement.verdict.trusted_scales, scale)[0])
        if found is None:
            raise SamplingError("The sampler failed, so there is nothing to predict from.")
        hidden = blinding.is_blind(self._folder, judgement.observed.fields)
        return found.blinded() if hidden else found

    def coverage(self, parameters: list[str] | None = None) -> Coverage:
        """Coverage on the held-out simulations, of all the parameters or of those named."""
        return self._trained.coverage(parameters).coverage

    @property
    def validation(self) -> Validation:
        """The run's coverage, gains over the two-point baseline, and need of simulations."""
        return self._trained.validation

    @property
    def robustness(self) -> Robustness | None:
        """What the run's [contaminations] do, and the cut that they allow."""
        return self._trained.safeguards.robustness

    def search(
        self,
        contaminations: Mapping[str, Sequence[Any]],
        plane: list[str] | None = None,
        exhaustive: bool = False,
    ) -> Robustness:
        """The same for other mocks: by name, (fields, reference) or (fields, reference, groups).

        It leaves the run's own cut as it is. `exhaustive` tries every cut.
        """
        design, twins = self._trained.design, {}
        for name, parts in contaminations.items() if isinstance(contaminations, Mapping) else ():
            if not isinstance(parts, tuple | list) or len(parts) not in (2, 3):
                raise InputError(f"Give {name!r} as (fields, reference).")
            twins[str(name)] = pair = Twins.open(design, *parts)
            for observed in (pair.contaminated, pair.clean):
                blinding.refuse_blind(self._folder, observed.fields, "it cannot serve as mocks")
        if not twins:
            raise InputError('Give contaminations by name, as in {"agn": (fields, reference)}.')
        return search(self._trained, twins, design.prior.plane(plane or design.plane), exhaustive)

    def examine(
        self,
        fields: Any,
        parameters: Any = None,
        reference: Any = None,
        together: bool = False,
        groups: Any = None,
    ) -> assessment.Finding:
        """All that the report says of an observation. `skysieve.figures` draws it.

        `parameters` are the true ones: a table's path, or an array in the order of `names`.
        `reference` are faithful fields at the same fixed parameters, to rank a suite against.
        """
        against = None if reference is None else ("reference", self._judge(reference, False, None))
        if against:
            blinding.refuse_reference(self._folder, against[1].observed)
        observed = self._observe(fields, parameters, together, groups)
        subset = self._folder.manifest["configuration"]["coverage"].get("parameters")
        finding = assessment.examine(Judgement(self._trained, observed), against, subset)
        return finding.blinded() if blinding.is_blind(self._folder, observed.fields) else finding

    def _observe(self, fields: Any, parameters: Any, together: bool, groups: Any) -> Observed:
        observed = observe(self._trained.design, fields, parameters, together, groups)
        blinding.refuse_truth(self._folder, observed)
        return observed

    def apply(
        self,
        fields: Any,
        out: str | Path,
        name: str = "observation",
        parameters: Any = None,
        together: bool = False,
        groups: Any = None,
    ) -> dict[str, Any]:
        """Write the report, results and chains for new fields into `out`. Returns the results.

        A folder that holds the results of other fields, or of another model, is refused.
        """
        folder = OutputFolder(Path(out))
        observed = self._observe(fields, parameters, together, groups)
        asked = [name, observed.fields.verify(), observed.boxes, observed.truth, observed.together]
        with folder.locked():
            folder.claim(key_of([self._folder.manifest["checksum"], *asked]))
            return publish(self._trained, self._folder, {name: observed}, None, folder)


def _which(chosen: np.ndarray) -> str:
    if len(chosen) == 1:
        return "this observation"
    return f"{chosen.sum()} of {len(chosen)} fields (the first is field {chosen.argmax()})"


def run(
    config: str | Path,
    out: str | Path,
    *,
    statistics: Measure | None = None,
    network: nn.Module | Callable[[], nn.Module] | None = None,
    simulator: Simulator | None = None,
) -> Analysis:
    """Run every stage of the TOML file `config` in the folder `out`, and write the report.

    A rerun resumes, and redoes only what an edit outdated. Three parts may be your own:
    `statistics(field)` gives numbers that join the fixed statistics; `network` is a torch module,
    or a function that builds one, from preprocessed fields to features; and
    `simulator(parameters, rng)` gives one field, for `kind = "function"`.
    """
    settings, folder = read_config(Path(config)), RunFolder(Path(out))
    folder.check_free([REPORT, RESULTS])
    parts = Parts(statistics, network, simulator)
    team = joined(settings.training.device)
    inputs = replace(Inputs.open(settings, Path(config).parent, parts), team=team)
    examples = inputs.source.examples() if statistics else np.empty(0)
    trained = _untrained(inputs.design, settings.seed, parts, examples, team.device)
    # All have looked at the folder, and agree, before the leader changes it.
    team.decide(f"{folder.path.resolve()} ({key_of(inputs.config.model_dump())})", lambda: True)
    with folder.locked() if team.leads else nullcontext():
        if team.leads:
            inputs.source.keep_mocks(folder)
            blinding.register(folder, inputs)
        train(inputs, folder, trained)
        if team.leads:
            publish(trained, folder, inputs.observations, settings.comparison.reference, folder)
        team.barrier()
        return Analysis(open_finished(out), Parts(statistics, network), team.device)


def load(
    path: str | Path,
    *,
    statistics: Measure | None = None,
    network: nn.Module | Callable[[], nn.Module] | None = None,
    device: str = "auto",
) -> Analysis:
    """Open a finished run. One that was trained with your own parts needs them again.

    `device` is "auto", "cpu" or "cuda", whichever it was trained on.
    """
    return Analysis(open_finished(path), Parts(statistics, network), choose(device))


def unblind(path: str | Path) -> dict[str, Any]:
    """Reveal a run's blinded observations, and record its state. Returns the results."""
    with open_finished(path).locked() as folder:
        return reveal(folder)

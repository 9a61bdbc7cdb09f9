"""results.json."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from skysieve.checks.coverage import FALSE_ALARM, LEVELS, Coverage
from skysieve.checks.ranks import ALPHA
from skysieve.checks.robustness import MAX_OFFSET, MAX_SHIFT, Contamination, Recovery, Robustness
from skysieve.checks.suites import Suite
from skysieve.checks.trust import has_learned
from skysieve.checks.validation import Gains
from skysieve.geometry import Cuts
from skysieve.inference.chains import label_of, safe_names
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.parameters.support import cut_sentence
from skysieve.recipes.budget import Budget, unit_of
from skysieve.recipes.model import Model
from skysieve.recipes.quote import lacks_systematics
from skysieve.report.findings import Finding, Marginalised, Recovered
from skysieve.store.files import plain
from skysieve.store.folder import FORMAT_VERSION
from skysieve.systematics.amplitudes import amplitudes_of

Results = dict[str, Any]


def _pick(source: Any, *keys: str) -> Results:
    return {key: getattr(source, key) for key in keys}


def _cut(cuts: Cuts, cut: np.ndarray) -> tuple[Any, str | None]:
    """As `posterior` takes it, and in words."""
    return (cuts.named(cut), cuts.describe_cut(cut)) if cut.any() else (None, None)


def _diagnosis(finding: Finding) -> Results:
    diagnosis = finding.diagnosis
    keys = ("text", "statistic", "channels", "band", "sigmas", "fraction")
    where = {"field": finding.shown, "scale": diagnosis.scale}
    return where | {
        "test": diagnosis.test,
        "causes": [_pick(cause, *keys) for cause in diagnosis.causes],
        "explanation": diagnosis.explanation,
        "systematics": [*map(asdict, diagnosis.systematics)],
    }


def _budget(budget: Budget, cuts: Cuts, blind: bool) -> Results:
    def named(values: np.ndarray) -> Results | None:
        return None if blind else dict(zip(budget.names, values, strict=True))

    keys = ("mean", "std", "mean_without", "std_without")
    moments = [{key: getattr(budget, key)[i] for key in keys} for i in range(len(budget.names))]
    return {
        "cut_name": cuts.describe_cut(budget.cut),
        "constraints": named(np.array(moments)),
        "systematics": [
            asdict(one) | {"shifts": named(one.shifts), "shift_errors": named(one.shift_errors)}
            for one in budget.systematics
        ],
    }


def _marginalised(found: Marginalised, cuts: Cuts, pick: Any, blind: bool) -> Results:
    cut, name = _cut(cuts, found.cut_without)
    return {
        "p_value": found.verdict.p_value[pick],
        "p_values": found.verdict.p_values[pick],
        "passes": found.verdict.passes[pick],
        "safe_cut": [_cut(cuts, limit)[0] for limit in found.limits][pick],
        "cut_without": cut,
        "cut_name_without": name,
        "budget": found.budget and _budget(found.budget, cuts, blind),
    }


def _suite(suite: Suite) -> Results:
    keys = ("percentile", "percentile_error", "joint_percentile", "joint_percentile_error")
    tarp = suite.tarp and _pick(suite.tarp, "names", "area", "area_error", "underconfident")
    return _pick(suite, "reference", *keys, "detected", "biased", "cases") | {"tarp": tarp}


def _recovery(found: Recovered, cuts: Cuts) -> Results:
    def one(recovery: Recovery) -> Results:
        plane = [found.names[i] for i in recovery.plane]
        return _pick(recovery, "sigmas", "error", "passes") | {"plane": plane}

    cut, name = _cut(cuts, found.cut)
    rungs = [recovery and one(recovery) for recovery in found.rungs]
    return one(found.result) | {"limit": MAX_OFFSET, "cut": cut, "cut_name": name, "rungs": rungs}


def chain_roots(findings: Mapping[str, Finding]) -> dict[str, dict[int, str]]:
    """For each observation, where each result's chain goes."""
    words = safe_names(findings)
    return {
        name: {
            i: f"chains/{words[name]}" + (f"/field{i}" if len(finding.cut) > 1 else "")
            for i in finding.chains
        }
        for name, finding in findings.items()
    }


def _quotes(finding: Finding, name: str) -> dict[str, list[str | None]]:
    """For each result that has a chain, one parameter as a paper would quote it."""
    each = [finding.quotes.get(row, {}).get(name) for row in range(len(finding.cut))]
    return {
        "kind": [found[0].kind if found else None for found in each],
        "text": [str(found[0]) if found else None for found in each],
        "text95": [str(found[1]) if found else None for found in each],
        "latex": [found[0].latex if found else None for found in each],
    }


def _observation(finding: Finding, cuts: Cuts, roots: dict[int, str]) -> Results:
    """One value of each result for one field, and a list for several."""
    verdict, names = finding.verdict, finding.names + finding.derived
    pick: Any = 0 if len(verdict.p_value) == 1 else slice(None)
    named, words = zip(*(_cut(cuts, cut) for cut in finding.cut), strict=True)
    doubts = [past or doubt for past, doubt in zip(finding.beyond, finding.doubts, strict=True)]
    trusted = np.isfinite(finding.constraints["mean"][:, 0]) & (np.array(doubts) == "")
    constraints = {
        name: {key: values[pick, i] for key, values in finding.constraints.items()}
        | {key: values[pick] for key, values in _quotes(finding, name).items()}
        for i, name in enumerate(names)
    }
    truth = finding.truth
    return {
        "n_fields": finding.n_fields,
        "blind": finding.blind,
        "approximate": verdict.approximate,
        "smallest_p_value": verdict.smallest_p_value,
        "p_value": verdict.p_value[pick],
        "p_values": verdict.p_values[pick],
        "passes": verdict.passes[pick],
        "trusted_scale": verdict.trusted_scale[pick],
        "probes": {
            name: {key: getattr(own, key)[pick] for key in ("p_value", "p_values", "passes")}
            | {"trusted_scale": verdict.trusted_scales[pick, i]}
            for i, (name, own) in enumerate(verdict.probes.items())
        },
        "tests": {test: verdict.test_p_values[pick, :, i] for i, test in enumerate(verdict.tests)},
        "trusted": None if finding.blind else trusted[pick],
        "doubt": [doubt or None for doubt in doubts][pick],
        "cut": named[pick],
        "cut_name": words[pick],
        "constraints": None if finding.blind else constraints,
        "truth": None if truth is None else dict(zip(names, truth, strict=True)),
        "tensions": {
            name: _pick(one, "sigmas", "error", "p_value", "names")
            for name, one in finding.tensions.items()
        },
        "figure_of_merit": None if finding.blind else finding.merit[pick],
        "chains": list(roots.values()),
        "sampling": [
            {"field": row} | {key: values[0] for key, values in vars(diagnostics).items()}
            for row, diagnostics in finding.sampling.items()
        ],
        "diagnosis": None if finding.diagnosis.passes else _diagnosis(finding),
        "systematics": finding.marginalised
        and _marginalised(finding.marginalised, cuts, pick, finding.blind),
        "predictive": finding.predictive and _pick(finding.predictive, "p_value", "p_value_all"),
        "recovery": finding.recovery and _recovery(finding.recovery, cuts),
        "suite": finding.suite and _suite(finding.suite),
    }


def _coverage(coverage: Coverage) -> Results:
    extra = {"passes": coverage.passes, "false_alarm_rate": FALSE_ALARM, "levels": LEVELS}
    return extra | asdict(coverage)


def _recalibration(estimator: PosteriorEstimator) -> Results | None:
    """The out-of-fold coverage before it, and its factor on the widths at each rung."""
    fit = estimator.recalibration
    if not (isinstance(estimator, NPEorNLE) and fit and len(fit.raw_coverage)):
        return None
    widths = estimator.power(fit, estimator.design.cuts.rungs) ** -0.5
    return {"levels": LEVELS, "raw_coverage": fit.raw_coverage, "width_factors": widths}


def _calibration(model: Model) -> Results:
    validation = model.validation.result
    return {
        "route": model.estimator.route,
        "coverage": _coverage(validation.coverage),
        "likelihood_coverage": validation.likelihood and _coverage(validation.likelihood),
        "together_coverage": validation.together and _coverage(validation.together),
        "recalibration": _recalibration(model.estimator),
    }


def _networks(model: Model) -> Results | None:
    if model.networks is None:
        return None
    total, error = (model.joint and model.joint.notes.get("gain")) or (None, None)
    return model.networks.trial() | {"total_gain": total, "total_gain_error": error}


def _contamination(found: Contamination) -> Results:
    shifts = {
        "shift": [shift.sigmas for shift in found.shifts],
        "shift_error": [shift.error for shift in found.shifts],
    }
    return shifts | _pick(found, "n_fields", "passes", "detected", "false_alarms", "dangerous")


def _robustness(found: Robustness, cuts: Cuts) -> Results:
    cut, name = _cut(cuts, found.cut)
    tried = zip(found.tried, found.merits, found.passed, strict=True)
    return {
        "limit": MAX_SHIFT,
        "cut": cut,
        "cut_name": name,
        "complete": found.complete,
        "contaminations": {one.name: _contamination(one) for one in found.contaminations},
        "tried": [{"cut": cuts.named(c), "figure_of_merit": m, "passes": p} for c, m, p in tried],
    }


def _gains(gains: Gains, names: list[str]) -> Results:
    def model(i: int) -> Results:
        std = dict(zip(names, gains.std[i].T, strict=True))
        return {"std": std, "figure_of_merit": gains.merit[i]}

    coverage = _pick(gains.baseline, "passes", "p_value")
    gain = gains.merit[1] / gains.merit[0]
    return {"baseline": model(0), "maps": model(1), "gain": gain, "baseline_coverage": coverage}


def _systematics(model: Model) -> Results:
    """For the model that marginalises them."""
    cuts, selection = model.design.cuts, model.selection.result
    procedure = selection.coverage and _coverage(selection.coverage)
    return {
        "amplitudes": [
            _pick(one, "name", "origin", "width", "form") | {"unit": unit_of(one, cuts.geometry)}
            for one in amplitudes_of(model.design)
        ],
        **_calibration(model),
        "procedure": {"coverage": procedure},
        "robustness": selection.robustness and _robustness(selection.robustness, cuts),
        "mask_leak_sigmas": model.mask_leak.sigmas,
    }


def describe(model: Model, counts: Mapping[str, Any], findings: Mapping[str, Finding]) -> Results:
    prior, cuts, null = model.design.prior, model.design.cuts, model.ranks.null
    rate, error = null.false_alarms(prior.ranks(model.ranks.held_out.theta))
    validation, selection = model.validation.result, model.selection.result
    more, procedure, roots = validation.sufficiency, selection.coverage, chain_roots(findings)
    results = {
        "format_version": FORMAT_VERSION,
        **counts,
        "parameters": prior.names,
        "derived": list(prior.derived),
        "plane": model.design.plane,
        "priors": model.assumptions.describe(),
        "labels": {name: label_of(name, prior) for name in prior.shown},
        "external": {name: one.names for name, one in model.assumptions.external.items()},
        "prior_cut": cut_sentence(prior) or None,
        "learned": has_learned(validation),
        **_calibration(model),
        "network": _networks(model),
        "scales": cuts.ladder,
        "scale_names": [cuts.describe(k) for k in cuts.ladder],
        "threshold": ALPHA,
        "smallest_p_value": null.smallest_p_value,
        "false_alarms": {
            n: {"rate": rate[i], "error": error[i]} for i, n in enumerate(prior.names)
        },
        "procedure": {"coverage": procedure and _coverage(procedure), "refused": selection.refused},
        "robustness": selection.robustness and _robustness(selection.robustness, cuts),
        "systematics": model.marginalised and _systematics(model.marginalised),
        "predates_systematics": lacks_systematics(model.design),
        "two_point": validation.gains and _gains(validation.gains, prior.all_names),
        "probes": {
            name: {
                "coverage": _coverage(alone.coverage),
                "two_point": alone.gains and _gains(alone.gains, prior.all_names),
            }
            for name, alone in zip(cuts.probes, validation.probes, strict=False)
        },
        **cuts.geometry.facts(),
        "more_simulations": more and asdict(more) | {"would_help": more.more_would_help},
        "mask_leak_sigmas": model.mask_leak.sigmas,
        "observations": {
            name: _observation(finding, cuts, roots[name]) for name, finding in findings.items()
        },
    }
    return dict(plain(results))

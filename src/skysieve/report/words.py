"""The results in plain words, for the terminal and the page. All are built from results.json."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from skysieve.checks.goodness import TYPICAL
from skysieve.checks.ranks import PROBES_AGREE
from skysieve.inference.constraints import as_statement
from skysieve.progress import printable
from skysieve.recipes.quote import OLD_RUN, UNSAFE

Results = Mapping[str, Any]
MAX_TENSION = 3.0


def label_of_test(name: str) -> str:
    return "chi-squared too low" if name == TYPICAL else name


def p_text(found: Results) -> str:
    text = f"{'approximate ' * found['approximate']}p = {found['p_value']:.2g}"
    if found["p_value"] <= found["smallest_p_value"]:
        text += ", the least that its calibration can give"
    return text + f"; {found['n_fields']} fields together" * (found["n_fields"] > 1)


def _rung(results: Results, scale: float | str) -> int:
    """The index of a trusted scale in the ladder, or -1 for none."""
    return int(np.searchsorted(np.array(results["scales"], dtype=float), float(scale), "right")) - 1


def _reach(results: Results, scale: float | str) -> str:
    if (rung := _rung(results, scale)) == len(results["scales"]) - 1:
        return "at every scale tested"
    return f"down to {results['scale_names'][rung]}" if rung >= 0 else "at no scale"


def _trusted(found: Results) -> list[float | str]:
    """For each probe."""
    return [one["trusted_scale"] for one in found["probes"].values() or [found]]


def verdict_sentence(name: str, results: Results) -> str:
    found, names = results["observations"][name], results["scale_names"]
    if found["n_fields"] > 1 and isinstance(found["passes"], list):
        return _suite_sentence(name, results)
    p, rung = p_text(found), _rung(results, found["trusted_scale"])
    if found["passes"]:
        reach = "" if results["scales"][-1] == "inf" else f", down to {names[-1]}"
        return f"The simulations describe “{name}” at every scale tested{reach} ({p})."
    if len({*_trusted(found)}) > 1:
        each = [_reach(results, scale) for scale in _trusted(found)]
        parts = ", and ".join(f"{n} {r}" for n, r in zip(found["probes"], each, strict=True))
        return f"Of “{name}”, the simulations describe {parts} ({p})."
    if rung < 0:
        return f"The simulations do not describe “{name}” at any scale tested ({p})."
    return (
        f"The simulations describe “{name}” down to {names[rung]}, and fail on finer scales ({p})."
    )


def _suite_sentence(name: str, results: Results) -> str:
    found = results["observations"][name]
    n, failed = found["n_fields"], found["passes"].count(False)
    text = (
        f"Judged one by one, {failed} of the {n} fields of “{name}” fail ({failed / n:.0%}, where "
        f"chance gives up to {results['threshold']:.0%})"
    )
    rung = sorted(_rung(results, scale) for scale in found["trusted_scale"])[(n - 1) // 2]
    if rung == len(results["scales"]) - 1:
        return f"{text}; the typical field is trusted at every scale tested."
    if rung < 0:
        return f"{text}; the typical field is trusted at no scale."
    return f"{text}; the typical field is trusted down to {results['scale_names'][rung]}."


def cause_lines(name: str, results: Results) -> list[str]:
    """What drives a failure, clearest first."""
    diagnosis = results["observations"][name]["diagnosis"]
    if diagnosis is None:
        return []
    if diagnosis["test"] == TYPICAL:
        return ["the data scatter too little: they are closer to the mean than the simulations are"]
    alone = f"no statistic stands out alone; the test that fails is “{diagnosis['test']}”"
    return [cause["text"] for cause in diagnosis["causes"]] or [alone]


def explanation_sentence(name: str, results: Results) -> str:
    text = (results["observations"][name]["diagnosis"] or {}).get("explanation")
    return f"{text[0].upper()}{text[1:]}." if text else ""


def caution(name: str, results: Results) -> str:
    """For one verdict whose fault reaches into the trusted range, where it was too weak to fail."""
    found = results["observations"][name]
    if not found["diagnosis"] or isinstance(found["passes"], list) or found.get("systematics"):
        return ""
    starts = [c["band"][0] for c in found["diagnosis"]["causes"] if c["fraction"] is not None]
    used = max((float(k) for k in (found["cut"] or {}).values() if k != "off"), default=0)
    if not starts or float(starts[0]) >= 0.8 * used:
        return ""
    return "The fault seems to begin inside the range that is used: compare with a coarser cut."


def plus_minus(value: float, error: float) -> str:
    """Both to the error's second significant digit."""
    digits = 1 - math.floor(math.log10(error)) if error > 0 else 3
    if -3 < digits < 7:
        value, error = round(value, digits), round(error, digits)
        return f"{value:.{max(digits, 0)}f} ± {error:.{max(digits, 0)}f}"
    power = math.floor(math.log10(max(abs(value), error)))
    shown = max(digits + power, 0)
    return f"({value / 10.0**power:.{shown}f} ± {error / 10.0**power:.{shown}f})e{power}"


def constraint_lines(name: str, results: Results) -> list[str]:
    """Each parameter at the default cut, or why there are none."""
    found = results["observations"][name]
    hidden = "Blinded: the parameters stay hidden until `skysieve unblind`."
    if isinstance(found["passes"], list):
        case = f"As a suite, at the finest scale: {found['suite']['cases'][-1]}."
        return [case, hidden if found["blind"] else "Each field's constraints are in results.json."]
    if (marginalised := found.get("systematics")) and not (
        marginalised["safe_cut"] or found["cut"]
    ):
        return [f"No constraints are given, since {UNSAFE}."]
    if not (marginalised or any(_trusted(found))):
        return ["No scale is trusted, so no constraints are given."]
    if found["cut"] is None:
        return ["No trusted scale passes every contamination, so no constraints are given."]
    if found["sampling"][0]["failed"]:
        return ["The sampler failed, so no constraints are given."]
    if found["blind"]:
        return [hidden]
    if not found["chains"]:
        return [f"No constraints are given, since {found['doubt']}."]
    lines = [as_statement(p, c["text"]) for p, c in found["constraints"].items()]
    return lines + [f"NOT to be quoted: {found.get('doubt')}."] * bool(found.get("doubt"))


def _marginalised_sentence(found: Results) -> str:
    own, where = found["systematics"], f"at {found['cut_name']}".replace("at no cut", "with no cut")
    text = f"Systematics are marginalised, {where}."
    if not own["passes"]:
        text += f" Finer scales fail even with them (p = {own['p_value']:.2g})."
    if constraints := (own["budget"] or {}).get("constraints"):
        ratios = [c["std"] / c["std_without"] for c in constraints.values() if c["std_without"]]
        text += f" They make the errors up to {max(ratios):.1f} times as large."
    return text


def _information(found: Results, results: Results) -> str:
    """At the finest rung that the result uses in full."""
    cut = min(0.0 if k == "off" else float(k) for k in found["cut"].values())
    if (rung := _rung(results, cut)) < 0:
        return ""
    bits = (results["systematics"] or results)["coverage"]["information_bits"][rung]
    where = f"At {results['scale_names'][rung]}".replace("At no cut", "With no cut")
    return f"{where}, a typical simulation gains {bits:.1f} bits over the prior."


def limit_lines(name: str, results: Results) -> list[str]:
    """What limits one result: its cut, the systematics, the priors and the simulations."""
    found, lines = results["observations"][name], []
    if not (isinstance(found["passes"], bool) and found["cut"]):
        return []
    safe = [k or "off" for k in _trusted(found)]
    if marginalised := found["systematics"]:
        safe = list((marginalised["safe_cut"] or found["cut"]).values())
        lines.append(_marginalised_sentence(found))
    elif not found["passes"]:
        lines.append(f"The verdict limits the posterior to {found['cut_name']}.")
    if list(found["cut"].values()) != safe:
        lines.append(f"The contaminations limit the posterior to {found['cut_name']}.")
    kinds = {p: c["kind"] for p, c in (found["constraints"] or {}).items()}
    if bounded := [
        p for p, kind in kinds.items() if kind and kind.endswith(("limit", "unconstrained"))
    ]:
        lines.append(f"The prior bounds {', '.join(bounded)}, so that depends on its range.")
    if (results["more_simulations"] or {}).get("would_help"):
        lines.append("More simulations would probably tighten it.")
    return [*lines, *filter(None, [_information(found, results)])]


def warning_lines(name: str, results: Results) -> list[str]:
    """The checks of one observation that fail, apart from its verdict."""
    found, lines = results["observations"][name], []
    p = (found["predictive"] or {}).get("p_value")
    if isinstance(found["passes"], bool) and p is not None and p <= 0.01:
        lines.append(f"The posterior predictive check FAILS (p = {p:.2g}).")
    for other, tension in found["tensions"].items():
        if tension["sigmas"] > MAX_TENSION:
            lines.append(
                f"It is in TENSION with the experiment “{other}”: do not trust their combination."
            )
    return [*lines, *filter(None, [caution(name, results)])]


def remarks(name: str, results: Results) -> list[str]:
    """What the other checks find."""
    found = results["observations"][name]
    lines = [
        f"Combined with the experiment “{other}”, from which it differs by "
        f"{one['sigmas']:.1f} ± {max(one['error'], 0.1):.1f} sigma."
        for other, one in found["tensions"].items()
    ]
    if isinstance(found["passes"], bool) and found["probes"]:
        own = ", ".join(f"{n} {one['p_value']:.2g}" for n, one in found["probes"].items())
        p = found["tests"][PROBES_AGREE][-1]
        agree = "agree" if p > results["threshold"] else "DISAGREE"
        lines.append(f"Each probe's own p: {own}. On the parameters they {agree} (p = {p:.2g}).")
    elif found["probes"]:
        failed = (f"{n} in {one['passes'].count(False)}" for n, one in found["probes"].items())
        lines.append(f"Alone, the probes fail: {', '.join(failed)} of {found['n_fields']} fields.")
    if recovery := found["recovery"]:
        outcome = {True: "passes", False: "FAILS", None: "needs more fields"}[recovery["passes"]]
        lines.append(
            f"Recovery of the known parameters {outcome}: {recovery['sigmas']:.2f} ± "
            f"{recovery['error']:.2f} sigma at {recovery['cut_name']}, against {recovery['limit']}."
        )
    return lines


def sampling_sentence(name: str, row: int, results: Results) -> str:
    for one in results["observations"][name]["sampling"]:
        if one["field"] == row and one["sampler"] != "flow":
            text = f"The samples are worth {one['effective_size']:.0f} independent ones"
            if one["r_hat"] is None:
                return f"{text} (importance sampling)."
            state = f"R-hat {one['r_hat']:.3f}, {one['stuck']} stuck walkers"
            return f"{text} ({one['sampler']}; {state})."
    return ""


def systematics_sentence(results: Results) -> str:
    if not (found := results.get("systematics")):
        return OLD_RUN * results.get("predates_systematics", False)
    kinds = {"listed": "the contamination "}
    each = (f"{kinds.get(one['origin'], '')}“{one['name']}”" for one in found["amplitudes"])
    names = ", ".join(dict.fromkeys(each))
    rungs, procedure = found["coverage"], found["procedure"]["coverage"]
    text = (
        f"The default posterior marginalises {names}. On held-out simulations that have them, it "
        f"{'passes' if systematics_pass(results) else 'FAILS'} coverage "
        f"(p = {(procedure or rungs)['p_value']:.2g})."
    )
    if procedure and not rungs["passes"]:
        text += f" The test over all rungs FAILS (p = {rungs['p_value']:.2g}): trust no other cut."
    return text


def systematics_pass(results: Results) -> bool | None:
    """Whether the posterior with systematics passes coverage at its default cut. None if none."""
    found = results.get("systematics")
    return found and (found["procedure"]["coverage"] or found["coverage"])["passes"]


def robustness_sentence(results: Results) -> str:
    if (marginalised := results.get("systematics")) and results["robustness"]:
        alone = results["robustness"]["cut_name"] or "none"
        return (
            f"{_robust_cut(marginalised['robustness'])} Without systematics it would be: {alone}."
        )
    return _robust_cut(results["robustness"]) if results["robustness"] else ""


def _robust_cut(found: Results) -> str:
    limit = f"{found['limit']} sigma"
    if found["cut"] is None:
        errors = [min(e or 0 for e in c["shift_error"]) for c in found["contaminations"].values()]
        noisy = " The mocks are too few, or not twins." * (max(errors) > found["limit"] / 2)
        return f"NO cut keeps every contamination's shift under {limit}.{noisy}"
    best = "The best cut" if found["complete"] else "The best cut found, before the search gave up,"
    return f"{best} that keeps every contamination's shift under {limit} is: {found['cut_name']}."


def danger_lines(results: Results) -> list[str]:
    lines, posterior = [], "posterior" + " without systematics" * bool(results.get("systematics"))
    for name, c in (results["robustness"] or {}).get("contaminations", {}).items():
        if rungs := [i for i, bad in enumerate(c["dangerous"]) if bad and c["shift_error"][i]]:
            i = max(rungs, key=c["shift"].__getitem__)
            where = f"at {results['scale_names'][i]}".replace("at no cut", "without a cut,")
            lines.append(
                f"The contamination “{name}” would bias a sky undetected: {where} it shifts the "
                f"{posterior} by {c['shift'][i]:.2f} ± {c['shift_error'][i]:.2f} sigma, and the "
                f"verdict stops {c['detected'][i]:.0%} of its fields."
            )
    return lines


def procedure_sentence(results: Results) -> str:
    coverage, refused = results["procedure"]["coverage"], results["procedure"]["refused"]
    if coverage is None:
        return "No held-out field gets a default cut, so the whole procedure is not tested."
    return (
        f"The whole procedure, in which each field's cut is picked and its posterior follows, "
        f"{'passes' if coverage['passes'] else 'FAILS'} coverage (p = {coverage['p_value']:.2g}). "
        f"{refused:.1%} of faithful fields get no posterior."
    )


def route_sentence(results: Results) -> str:
    if results["route"] == "flow":
        return "A single field's posterior comes from neural posterior estimation (NPE)."
    if results["route"] == "likelihood":
        return "Posteriors come from neural likelihood estimation (NLE), times the stated prior."
    return "Posteriors come from the user's own estimator."


def network_sentence(results: Results) -> str:
    if not (found := results["network"]) or found["gain"] is None:
        return ""

    def percent(key: str) -> str:
        return f"{100 * found[key]:.1f} ± {100 * found[f'{key}_error']:.1f}%"

    fate = "five were trained" if found["kept"] else "it is not used"
    text = f"A trial embedding network lowered the errors by {percent('gain')}, so {fate}."
    if found["total_gain"] is None:
        return text
    return f"{text} All that was learned from the fields lowers them by {percent('total_gain')}."


def recalibration_sentence(results: Results) -> str:
    if (fit := results["recalibration"]) is None:
        return ""
    raw = np.interp([0.68, 0.95], fit["levels"], fit["raw_coverage"])
    low, high = min(fit["width_factors"]), max(fit["width_factors"])
    factor = f"{low:.2f}" + f" to {high:.2f}" * (f"{low:.2f}" != f"{high:.2f}")
    return (
        f"Before the recalibration, the 68% and 95% intervals of held-out simulations held the "
        f"truth {raw[0]:.1%} and {raw[1]:.1%} of the time. It multiplied the widths by {factor}. "
        "The tests below are of the result."
    )


def other_coverage_sentence(results: Results) -> str:
    subjects = {
        "likelihood_coverage": "The likelihood, which serves other priors,",
        "together_coverage": "The joint posterior of each held-out simulation's fields",
    }
    return " ".join(
        f"{subject} {'passes' if found['passes'] else 'FAILS'} coverage "
        f"(p = {found['p_value']:.2g})."
        for key, subject in subjects.items()
        if (found := results[key])
    )


def more_sentence(results: Results) -> str:
    if (found := results["more_simulations"]) is None:
        return ""
    text = "Probably." if found["would_help"] else "Not by much, on these measures."
    if found["errors"]:
        change, noise = found["errors"][-1] - 1, (found["uncertainties"] or [0.0])[-1]
        size = f"{abs(change):.1%} {'larger' if change > 0 else 'smaller'}"
        size = size if abs(change) > 2 * noise else f"the same to within {2 * noise:.1%}"
        text += f" With half of them, the regression's errors are {size}."
    if found["scatter"] is not None:
        text += f" Between seeds, the posterior's mean scatters by about {found['scatter']:.2f} σ."
    return text


def unblinding_lines(results: Results) -> list[str]:
    lines = []
    for entry in results["unblindings"]:
        checks, then = entry["checks"], entry["configuration_hash"]
        names = ", ".join(f"“{name}”" for name in checks["observations"])
        since = "is unchanged" if then == results["configuration_hash"] else "HAS CHANGED since"
        tests = [
            checks.get(f"{of}coverage_passes")
            for of in ("", "procedure_", "probes_", "systematics_")
        ]
        lines.append(
            f"Unblinded {names} at {entry['time']}, when coverage "
            f"{'FAILED' if False in tests else 'passed'}. The configuration "
            f"({then[:12]}) {since}."
        )
    return lines


def learning_sentence(results: Results) -> str:
    if results.get("learned", True):
        return ""
    return (
        "NOTHING WAS LEARNED: on held-out simulations the posterior is no better than the prior. "
        "Most often the table's rows are in another order than the fields, as when files were "
        "sorted as text (0, 1, 10, 100). The priors may also name the wrong columns, the "
        "parameters may not affect these fields, or [training] may allow too few steps."
    )


def coverage_sentence(results: Results) -> str:
    coverage = results["coverage"]
    test = f"on {coverage['n_simulations']} held-out simulations (p = {coverage['p_value']:.2g})"
    if coverage["names"] != results["parameters"]:
        test = f"for {', '.join(coverage['names'])} {test}"
    if coverage["passes"] and learning_sentence(results):
        return "Coverage says nothing here, since the prior itself would pass."
    if coverage["passes"]:
        text = f"Coverage passes {test}."
        alone = [(name, one["coverage"]) for name, one in results["probes"].items()]
        if failing := [f"{n} (p = {c['p_value']:.2g})" for n, c in alone if not c["passes"]]:
            return f"{text} It FAILS for {', '.join(failing)} alone."
        return text + " It passes for each probe alone too." * bool(alone)
    if coverage["n_failed"]:
        test += f", and the sampler failed for {coverage['n_failed']} fields"
    return (
        f"Coverage FAILS {test}: do not rely on these error bars. More simulations usually help, "
        "and more steps if [training] limits them."
    )


def leak_sentence(results: Results) -> str:
    if results["mask_leak_sigmas"] is None:
        return ""
    worst = max(
        max(one["mask_leak_sigmas"]) for one in (results, results.get("systematics")) if one
    )
    whole = results["sphere"] and results["sphere"]["sky_fraction"] == 1
    through = "pixels" if whole else "mask"
    text = (
        f"Through the {through}, 20% more power above a cut moves the posterior {worst:.2f} sigma"
    )
    return text + ("." if worst < 0.1 else ": cut a rung below a fault of that size.")


def terminal_summary(results: Results) -> str:
    lines = [coverage_sentence(results), systematics_sentence(results), leak_sentence(results)]
    lines.append(robustness_sentence(results))
    if (procedure := results["procedure"]["coverage"]) and not procedure["passes"]:
        lines.insert(1, procedure_sentence(results))
    lines = [learning_sentence(results), *lines, results.get("prior_cut") or ""]
    lines = [*filter(None, lines), *danger_lines(results), *unblinding_lines(results)]
    for name in results["observations"]:
        lines += ["", verdict_sentence(name, results)]
        why = [f"Why: {line}." for line in cause_lines(name, results)[:1]]
        details = [*why, explanation_sentence(name, results), *constraint_lines(name, results)]
        details += [
            *limit_lines(name, results),
            *remarks(name, results),
            *warning_lines(name, results),
        ]
        lines += [f"  {line}" for line in details if line]
    if not results["observations"]:
        lines += ["", "No observation was listed. Judge one with `skysieve apply`."]
    return "\n".join(map(printable, lines)) + "\n"

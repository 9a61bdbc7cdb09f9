"""The error budget: what each marginalised systematic may be, and what it would do if ignored."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from skysieve.checks.diagnosis import Diagnosis, Explanation
from skysieve.checks.fault_filters import SyntheticFaultTest
from skysieve.checks.mistakes import MARGIN, MAX_FIELDS, find_mistakes, other_mask, overall_score
from skysieve.checks.ranks import ALPHA, Verdict
from skysieve.geometry import Geometry
from skysieve.progress import text_table
from skysieve.recipes.model import Model
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.observations import Observed
from skysieve.systematics.amplitudes import Amplitude, amplitudes_of

DRAWS, RESPONSE_FIELDS, QUANTILES = 4000, 4000, 8
GOOD_FIT = 0.2
"""Above this p-value, a marginalised systematic is a better explanation than any mistake."""

SATURATIONS = (0.5, 2.0, 8.0)
"""A response is fitted as a sum of tanh(a / s), for each s of this many widths of the prior."""


@dataclass(frozen=True)
class Allowance:
    """What the data allow of one marginalised systematic."""

    name: str
    origin: str
    """"built-in", "own" or "listed"."""
    amplitude: float
    """The posterior's mean. `unit` says what it is."""
    error: float
    interval: tuple[float, float]
    """The central 95%."""
    absent: float
    """The posterior probability that it is zero, or of the other sign than its mean."""
    unit: str
    shifts: np.ndarray
    """(k,) how far it would move each parameter if it were ignored, in physical units. NaN if the
    posterior does not use the fixed statistics."""
    shift_errors: np.ndarray
    """(k,) the scatter of those over the amplitudes that the data allow."""


@dataclass(frozen=True, repr=False)
class Budget:
    """One observation's constraints at one cut, with systematics and without.

    Arrays are (k,), for the parameters and then the derived ones.
    """

    names: list[str]
    cut: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    mean_without: np.ndarray
    """For the simulations as they are, at the same cut."""
    std_without: np.ndarray
    systematics: list[Allowance]

    def blinded(self) -> "Budget":
        """The amplitudes alone."""
        hidden = np.nan * self.mean
        systematics = [replace(s, shifts=hidden, shift_errors=hidden) for s in self.systematics]
        return Budget(self.names, self.cut, hidden, hidden, hidden, hidden, systematics)

    def __repr__(self) -> str:
        rows = [["", "amplitude", *(f"shift of {name}" for name in self.names)]]
        for one in self.systematics:
            rows.append(
                [
                    one.name,
                    f"{one.amplitude:.2g} ± {one.error:.2g}",
                    *(f"{x:.2g}" for x in one.shifts),
                ]
            )
        for title, std in ("error", self.std), ("error without", self.std_without):
            rows.append([title, "", *(f"{x:.2g}" for x in std)])
        return text_table(rows)


def _finest(geometry: Geometry) -> str:
    finest = f"{(geometry.scale_range or (0, 0))[1]:.3g} {geometry.unit}".rstrip()
    return f"{geometry.symbol} = {finest}"


def unit_of(amplitude: Amplitude, geometry: Geometry) -> str:
    if amplitude.origin != "built-in":
        return "times that of the listed mocks" if amplitude.origin == "listed" else "its own unit"
    return {
        "power": f"the change of its logarithm at {_finest(geometry)}",
        "noise": "in standard deviations of the map",
        "peaks": "the r.m.s. change of the densest regions, over the map's",
        "trend": f"the shift at {_finest(geometry)}, in the entries' scatter",
    }[amplitude.systematic]


def _in_words(amplitude: Amplitude, a: np.ndarray, geometry: Geometry) -> str:
    """For draws a (m,) of the amplitude."""
    name, up = amplitude.systematic, a.mean() > 0
    a = np.expm1(a) if (amplitude.origin, name) == ("built-in", "power") else a
    size = f"{100 * abs(a.mean()):.0f} ± {max(100 * a.std(), 1):.0f}%"
    if amplitude.origin != "built-in":
        unit = " times that of its mocks" * (amplitude.origin == "listed")
        return f"“{name}”, with an amplitude of {a.mean():.2g} ± {a.std():.1g}{unit},"
    words = {
        "power": f"{'an excess' if up else 'a suppression'} of {size} at {_finest(geometry)}",
        "noise": f"extra noise of {size} of the map's standard deviation",
        "peaks": f"a {'rise' if up else 'fall'} of the densest regions, by {size} r.m.s.,",
        "trend": f"a {'rise' if up else 'fall'} of {size} of the scatter at {_finest(geometry)}",
    }[name]
    return words + f" in {amplitude.probe}" * bool(amplitude.probe)


def _amplitudes(model: Model, u: np.ndarray) -> np.ndarray:
    """Shape (n_amplitudes, m), from points u (m, ...) of the model with systematics."""
    pairs = zip(amplitudes_of(model.design), u.T[len(model.design.priors) :], strict=True)
    return np.array([amplitude.at(v) for amplitude, v in pairs])


def _absent(a: np.ndarray) -> float:
    return float(np.mean(a * np.sign(a.mean()) <= 0))


def _responses(model: Model, u: np.ndarray, a: np.ndarray) -> np.ndarray:
    """What each systematic adds to the statistics (n_amplitudes, m, p), at the amplitudes a.

    It is fitted to the simulations nearest to the parameters u (d,), against their clean originals.
    """
    clean, spoiled = model.pool.statistics, model.default.pool.statistics
    table, widths = model.default.calibrator.table, [x.width for x in amplitudes_of(model.design)]
    nearest = np.argsort(((table.u[table.fitted, : len(u)] - u) ** 2).sum(1))
    rows = table.fitted[nearest[: min(max(len(nearest) // 4, 100 * len(a)), RESPONSE_FIELDS)]]
    changes = spoiled.of_simulations(rows) - clean.of_simulations(rows % len(clean.stored))

    def terms(a: np.ndarray) -> np.ndarray:
        return np.tanh(a[..., None] / np.outer(widths, SATURATIONS)[:, None])

    x = np.hstack([*terms(_amplitudes(model, table.u[rows]))])
    slopes = np.linalg.solve(x.T @ x + 0.01 * np.eye(x.shape[1]), x.T @ changes)
    return np.asarray(terms(a) @ slopes.reshape(len(a), len(SATURATIONS), -1))


def _shifts(model: Model, data: FieldSet, cut: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The moves (n_amplitudes, QUANTILES, k) of the plain estimate, for the posterior's draws u.

    The fields' statistics are cleaned of every systematic. Each is then put back alone, at
    quantiles of its amplitude.
    """
    design, compressor = model.design, model.estimator.compressor
    a = np.quantile(_amplitudes(model, u), (np.arange(QUANTILES) + 0.5) / QUANTILES, axis=1).T
    if not design.statistics:
        return np.full((*a.shape, len(design.prior.all_names)), np.nan)
    added = _responses(model, u[:, : len(design.priors)].mean(0), a)
    changes = np.vstack([np.zeros_like(added[0, :1]), *added]) - added.mean(1).sum(0)
    copies = data.take(np.tile(np.arange(len(data)), len(changes)))
    z = compressor.statistics(copies) + changes.repeat(len(data), 0)
    changed = FieldSet(copies.fields, copies.rows, False, {compressor.statistics: z})
    cuts = np.tile(cut, (len(z), 1))
    if compressor.is_slow:  # the fields are unchanged, so a network would damp the shift
        estimates = design.in_prior(compressor.linear.estimate(compressor.linear(changed), cut))
    else:
        estimates = design.in_prior(compressor.estimate(compressor.at(changed, cuts), cuts))
    theta = design.prior.with_derived(design.prior.physical(estimates))
    theta = theta.reshape(len(changes), len(data), -1).mean(1)
    return np.asarray((theta[1:] - theta[0]).reshape(*a.shape, -1))


def error_budget(model: Model, observed: Observed, row: int, cut: np.ndarray) -> Budget | None:
    """For the result in `row`, at `cut` (n_probes,). None if a sampler fails."""
    design, prior, d = model.design, model.design.prior, len(model.design.priors)
    u, plain = (m.draws(observed, row, cut, DRAWS, "budget") for m in (model.default, model))
    if np.isnan(u).any() or np.isnan(plain).any():
        return None
    theta, without = (prior.with_derived(prior.physical(x[:, :d])) for x in (u, plain))
    data = observed.data.take(
        np.arange(len(observed.data))[:MAX_FIELDS] if observed.together else [row]
    )
    a, shifts, allowances = _amplitudes(model, u), _shifts(model, data, cut, u), []
    for amplitude, x, shift in zip(amplitudes_of(design), a, shifts, strict=True):
        low, high = np.quantile(x, [0.025, 0.975]).tolist()
        size = float(x.mean()), float(x.std()), (low, high), _absent(x)
        effect = unit_of(amplitude, design.cuts.geometry), shift.mean(0), shift.std(0)
        allowances.append(Allowance(amplitude.name, amplitude.origin, *size, *effect))
    moments = theta.mean(0), theta.std(0), without.mean(0), without.std(0)
    return Budget(list(prior.all_names), cut, *moments, allowances)


def _needed(a: np.ndarray) -> dict[int, np.ndarray]:
    """Draws of the amplitudes that the data need, by index, from draws a (n_amplitudes, m) of all.

    Two that are alike can each stand in for the other, so that neither is needed. The result is
    then those that would do by themselves: each is regressed to where the others are zero.
    """
    limit = ALPHA / len(a)  # so that what is listed survives the search
    found = {i: x for i, x in enumerate(a) if x.any() and _absent(x) < limit}
    for i in () if found or len(a) == 1 else range(len(a)):
        others = np.delete(a, i, 0)
        centre, precision = others.mean(1), np.linalg.pinv(np.atleast_2d(np.cov(others)))
        alone = a[i] - np.cov(a)[i, np.arange(len(a)) != i] @ precision @ others
        is_clear = abs(alone.mean()) > stats.norm.isf(limit / 2) * alone.std()
        if is_clear and stats.chi2.sf(centre @ precision @ centre, len(others)) > ALPHA:
            found[i] = alone
    return found


def _marginalised(model: Model, observed: Observed, row: int) -> list[Explanation]:
    """The systematics that explain the data, if the model with them fits. Clearest first."""
    verdict, design = model.default.verdict(observed), model.design
    if model.default is model or not verdict.passes[row]:
        return []
    u = model.default.draws(observed, row, design.cuts.rungs[-1], DRAWS, "budget")
    amplitudes, p, found = amplitudes_of(design), float(verdict.p_value[row]), []
    for i, a in () if np.isnan(u).any() else _needed(_amplitudes(model, u)).items():
        words = _in_words(amplitudes[i], a, design.cuts.geometry)
        text = f"{words} explains it, and with that the model fits (p = {p:.2g})"
        found.append(Explanation(amplitudes[i].name, float(a.mean()), float(a.std()), p, text))
    return sorted(found, key=lambda one: -abs(one.amplitude) / (one.error + 1e-300))


def explained(model: Model, observed: Observed, verdict: Verdict, row: int) -> Diagnosis:
    """The diagnosis of the result in `row`, with the systematics that would explain a failure."""
    diagnosis = model.diagnose(observed, verdict, row)
    if diagnosis.passes:
        return diagnosis
    data = observed.data if observed.together else observed.data.take([row])
    found, own = _marginalised(model, observed, row), model.default.verdict(observed)
    if model.pool.statistics.is_fitted:
        # A free gain or offset can always shave a little off a fit that is good already.
        is_good = bool(found) and own.p_value[row] > GOOD_FIT
        to_beat = -np.inf if is_good else overall_score(model.default.calibrator, data) - MARGIN
        mistakes = find_mistakes(model.calibrator, data)
        better, worse = ([one for s, one in mistakes if (s < to_beat) == b] for b in (True, False))
        found = [*better, *found, *worse]
    filters = model.calibrator.find(SyntheticFaultTest)
    if filters and not (found or own.passes[row]):
        found = [*filter(None, [other_mask(data, filters.responses.filled)])]
    text = "nothing that we know explains it"
    if own.passes[row]:
        text = (
            "no single systematic stands out, but with them all marginalised the model fits "
            f"(p = {own.p_value[row]:.2g})"
        )
    return replace(diagnosis, systematics=found, explanation=found[0].text if found else text)

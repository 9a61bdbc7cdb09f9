"""GetDist's files."""

import hashlib
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from skysieve.parameters.priors import Prior

GREEK = re.compile(
    "alpha|beta|[gG]amma|[dD]elta|epsilon|zeta|eta|[tT]heta|kappa|[lL]ambda|mu|nu|[xX]i|[pP]i|rho|"
    "[sS]igma|tau|[pP]hi|chi|[pP]si|[oO]mega"
)


@dataclass(frozen=True)
class Chain:
    """Samples (m, k), the derived parameters last, and their log posterior (m,)."""

    samples: np.ndarray
    log_posterior: np.ndarray


def safe_names(names: Iterable[str]) -> dict[str, str]:
    """Users' names as roots of files that any system, and GetDist, can take. Most are unchanged."""
    names = list(names)
    folded = [name.casefold() for name in names]
    words = {}
    for name in names:
        word = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:60]
        # GetDist reads ROOT_1.txt as a further chain of ROOT.
        numbered = re.sub(r"_\d+$", "", name).casefold() in set(folded) - {name.casefold()}
        if word != name or folded.count(name.casefold()) > 1 or numbered:
            word += "-" + hashlib.sha256(name.encode()).hexdigest()[:6]
        words[name] = word
    return words


def parameter_names(names: Iterable[str]) -> dict[str, str]:
    """As `safe_names`, but GetDist tells Omega_b from omega_b, and w from w_0."""
    return {name: safe_names([name])[name] for name in names}


def latex(word: str) -> str:
    """A safe name as physicists print it: Omega_m is \\Omega_{\\mathrm{m}}."""

    def symbol(text: str) -> str:
        return (
            f"\\{text}" if GREEK.fullmatch(text) else "\\mathrm{" + text.replace("_", r"\_") + "}"
        )

    head, _, index = word.partition("_")
    head = head if len(head) == 1 else symbol(head)
    return head + (f"_{{{index if index.isdigit() else symbol(index)}}}" if index else "")


def _range(prior: Prior, i: int, samples: np.ndarray) -> tuple[float, float]:
    """A parameter's limits, moved in where constraints cut an end off, which GetDist would blur."""
    marginal, values = prior.marginals[prior.names[i]], np.append(prior.reference[:, i], samples)
    ends = np.array([values.min(), values.max()])
    cut = np.abs(marginal.cdf(ends) - [0, 1]) > 0.01
    low, high = np.where(
        cut, ends + 1e-4 * np.ptp(ends) * np.array([-1, 1]), marginal.support
    ).tolist()
    return low, high


def chain_files(root: str, chain: Chain, prior: Prior) -> dict[str, bytes]:
    """GetDist's three files. The columns are weight, minus the log posterior, and parameters."""
    table = io.BytesIO()
    columns = [np.ones(len(chain.samples)), -chain.log_posterior, chain.samples]
    np.savetxt(table, np.column_stack(columns), fmt="%.12g")
    names, ranges = "", ""
    for i, (name, word) in enumerate(parameter_names(prior.all_names).items()):
        marginal = prior.marginals.get(name)
        names += f"{word}{'' if marginal else '*'}\t{prior.labels.get(name, latex(word))}\n"
        if marginal:
            edges = (
                _range(prior, i, chain.samples[:, i]) if prior.is_constrained else marginal.support
            )
            low, high = (repr(edge) if np.isfinite(edge) else "N" for edge in edges)
            ranges += f"{word} {low} {high}\n"
    return {
        f"{root}.txt": table.getvalue(),
        f"{root}.paramnames": names.encode(),
        f"{root}.ranges": ranges.encode(),
    }

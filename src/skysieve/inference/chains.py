"""Posterior samples for GetDist: its objects, its files, and names that it can take."""

import hashlib
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import getdist
import numpy as np

from skysieve.inference.fitted import hard_limits
from skysieve.parameters.priors import Prior

getdist.chains.print_load_details = False  # or each set of samples prints a line about burn-in

GREEK = re.compile(
    "alpha|beta|[gG]amma|[dD]elta|epsilon|zeta|eta|[tT]heta|kappa|[lL]ambda|mu|nu|[xX]i|[pP]i|rho|"
    "[sS]igma|tau|[pP]hi|chi|[pP]si|[oO]mega"
)


@dataclass(frozen=True)
class Chain:
    """Samples (m, k) of what the prior has `shown`, and their log posterior (m,)."""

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


def latex(word: str) -> str:
    """A safe name as physicists print it: Omega_m is \\Omega_{\\mathrm{m}}."""

    def symbol(text: str) -> str:
        return (
            f"\\{text}" if GREEK.fullmatch(text) else "\\mathrm{" + text.replace("_", r"\_") + "}"
        )

    head, _, index = word.partition("_")
    head = head if len(head) == 1 else symbol(head)
    return head + (f"_{{{index if index.isdigit() else symbol(index)}}}" if index else "")


def _range(prior: Prior, i: int, samples: np.ndarray) -> list[Any]:
    """A parameter's hard limits. Where a constraint cuts an end off, the limit moves in to it."""
    marginal = prior.marginals[prior.names[i]]
    limits = np.array(marginal.support)
    if prior.is_constrained:
        values = np.append(prior.reference[:, i], samples)
        ends = np.array([values.min(), values.max()])
        is_cut = np.abs(marginal.cdf(ends) - [0, 1]) > 0.01
        limits = np.where(is_cut, ends + 1e-4 * np.ptp(ends) * np.array([-1, 1]), limits)
    periodic = [True] * (marginal.kind == "periodic")
    return [*(limit if np.isfinite(limit) else None for limit in limits), *periodic]


def word_for(name: str) -> str:
    """GetDist's name. Unlike a file system, it tells Omega_b from omega_b, and w from w_0."""
    return safe_names([name])[name]


def label_of(name: str, prior: Prior) -> str:
    """LaTeX, without dollar signs."""
    return prior.labels.get(name, latex(word_for(name)))


def _not_from_getdist(record: logging.LogRecord) -> bool:
    return record.module != "mcsamples"


@contextmanager
def quiet_getdist() -> Iterator[None]:
    """It warns about its own grids."""
    logging.getLogger().addFilter(_not_from_getdist)
    try:
        yield
    finally:
        logging.getLogger().removeFilter(_not_from_getdist)


def to_getdist(chain: Chain, prior: Prior) -> getdist.MCSamples:
    """The samples with their labels and the prior's limits. Derived parameters are marked so."""
    columns = dict(zip(prior.shown, chain.samples.T, strict=True))
    ranges = {name: _range(prior, i, columns[name]) for i, name in enumerate(prior.names)}
    # A prior or a constraint may bound a derived parameter too, as its samples then show.
    ranges |= {n: hard_limits(columns[n]).tolist() for n in prior.derived if np.ptp(columns[n]) > 0}
    return getdist.MCSamples(
        samples=chain.samples,
        loglikes=-chain.log_posterior,
        names=[word_for(name) + "*" * (name in prior.derived) for name in columns],
        labels=[label_of(name, prior) for name in columns],
        ranges={word_for(name): limits for name, limits in ranges.items()},
        sampler="uncorrelated",
    )


def chain_files(root: str, chain: Chain, prior: Prior) -> dict[str, bytes]:
    """The contents of ROOT.txt, ROOT.paramnames and ROOT.ranges, by name."""
    samples = to_getdist(chain, prior)
    samples.precision = "%.12g"
    with tempfile.TemporaryDirectory() as folder:
        samples.saveAsText(f"{folder}/chain")
        return {root + path.suffix: path.read_bytes() for path in sorted(Path(folder).iterdir())}

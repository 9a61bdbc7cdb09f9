"""Posteriors from a likelihood: by importance sampling where that works, and else by MCMC."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np

from skysieve.inference.adaptive import StudentProposal
from skysieve.inference.importance import BLOCK, LogDensity, Propose, Weighted, importance
from skysieve.inference.marginal import FITTED_DRAWS, fitted_log_density
from skysieve.inference.mcmc import Chains, Metropolis, Target
from skysieve.inference.posterior import Diagnostics, Posterior
from skysieve.parameters.priors import Marginal, Prior
from skysieve.parameters.weights import effective_size
from skysieve.streams import stream

EVIDENCE_SIZE = 400
MAX_APPROXIMATE = 500
"""The checks on many fields take at most this many draws of each."""


def with_normals(prior: Prior, count: int) -> Prior:
    """`prior`, and then that many nuisance parameters, each a unit normal."""
    more = {f"\0{i}": Marginal("normal", 0, 1) for i in range(count)}
    return prior.joined(more) if more else prior


class LikelihoodPosterior(Posterior):
    """prior(u) x likelihood(u, w), for neural likelihood estimation (NLE).

    Args:
        prior: of the parameters, whose standard coordinates are u.
        cut: (n, n_probes) each observation's scale cut.
        log_likelihood: from observations' rows (m,) and points (m, d + nuisances), to (m,).
        propose: the proposal for importance sampling. Without it, each observation gets `chains`.
        seed: of the chains and of the evidence.
        nuisances: how many parameters w, each with a unit normal prior, are marginalised.
        chains: the sampler for observations that the proposal fails.
    """

    def __init__(
        self,
        prior: Prior,
        cut: np.ndarray,
        log_likelihood: LogDensity,
        propose: Propose | None,
        seed: int,
        nuisances: int = 0,
        chains: type[Chains] = Metropolis,
    ) -> None:
        super().__init__(prior, cut)
        self.log_likelihood, self.propose, self.seed = log_likelihood, propose, seed
        self.nuisances, self.sampler = nuisances, chains
        self.approximate = True
        """Whether a few draws may come from `StudentProposal`. It can miss a mode, so it serves
        the checks alone."""
        self.runs_chains = True
        """If not, an observation that importance sampling fails gets NaN."""
        self.members: list[LogDensity] = []
        """If the likelihood is an ensemble's, each member's own."""
        self._chains: dict[int, Chains] = {}
        self._drawn_evidence: dict[int, float] | None = None

    def for_checks(self) -> Self:
        """Without a proposal it takes the prior, since chains for many fields would be too slow."""

        def from_prior(
            rows: np.ndarray, size: int, rng: np.random.Generator
        ) -> tuple[np.ndarray, np.ndarray]:
            u = self.prior.draw(len(rows) * size, rng).reshape(len(rows), size, -1)
            return u, self.prior.log_density(u)

        self.propose = self.propose or from_prior
        self._drawn_evidence = {}  # the draws' own weights normalise it well enough
        return self

    def relative_likelihood(self, u: np.ndarray) -> np.ndarray:
        log_l = self.log_likelihood(np.arange(len(u)).repeat(u.shape[1]), np.concatenate(u))
        return log_l.reshape(u.shape[:2])

    def _log_joint(self, rows: np.ndarray, u: np.ndarray) -> np.ndarray:
        log_p = self.prior.log_density(u)
        if (inside := log_p > -np.inf).any():
            log_p[inside] += self.log_likelihood(rows[inside], u[inside])
        return log_p

    def chains(self, row: int) -> Chains:
        """One observation's chains, which are run when first asked for."""
        if row not in self._chains:
            prior = with_normals(self.prior, self.nuisances)
            target = Target(prior, lambda u: self.log_likelihood(np.full(len(u), row), u))
            self._chains[row] = self.sampler(target, stream(self.seed, "chains", row))
        return self._chains[row]

    def _weighted(
        self, rows: np.ndarray, size: int, rng: np.random.Generator
    ) -> list[Weighted | None]:
        if self.propose is None or not len(rows):
            return [None] * len(rows)
        adapt = self.approximate and size <= MAX_APPROXIMATE
        found = importance(self._log_joint, self.propose, rows, size, rng, give_up_early=adapt)
        left = np.flatnonzero([weighted is None for weighted in found])
        if adapt and len(left):
            student = StudentProposal(self.prior, len(self))
            student.fit(self._log_joint, rows[left], rng)
            again = importance(self._log_joint, student, rows[left], size, rng)
            for i, weighted in zip(left, again, strict=True):
                found[i] = weighted
        return found

    def _groups(self, size: int) -> list[np.ndarray]:
        """Rows, few enough at a time that their proposals fit in memory."""
        return np.array_split(np.arange(len(self)), min(len(self), 1 + len(self) * size // BLOCK))

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        u = np.full((len(self), size, len(self.prior.names)), np.nan)
        report = Diagnostics.of(len(self), "importance")
        needs_chains = np.zeros(len(self), bool)
        for start in range(0, size, BLOCK):
            count = min(BLOCK, size - start)
            for rows in self._groups(count):
                for row, weighted in zip(rows, self._weighted(rows, count, rng), strict=True):
                    if weighted is None:
                        needs_chains[row] = True
                        continue
                    if self._drawn_evidence is not None:
                        self._drawn_evidence[row] = weighted.log_evidence
                    chosen = weighted.resample(count, rng)
                    u[row, start : start + count] = weighted.u[chosen]
                    # Kish's formula, with each distinct draw weighted by its repeats.
                    report.effective_size[row] += effective_size(np.bincount(chosen))
        u[needs_chains] = np.nan
        # All at once: blocks from one chain are correlated, so their effective sizes do not add.
        for row in np.flatnonzero(needs_chains & self.runs_chains).tolist():
            chains = self.chains(row)
            report.sampler[row] = chains.name
            report.r_hat[row] = chains.convergence.r_hat
            report.stuck[row] = chains.convergence.stuck
            report.failed[row] = not chains.converged
            report.effective_size[row] = 0
            if chains.converged:
                draws, report.effective_size[row] = chains.draw(size, rng)
                u[row] = draws[:, : len(self.prior.names)]
        self.diagnostics = report
        return u

    @cached_property
    def log_evidence(self) -> np.ndarray:
        """Shape (n,), to about 0.05. It is NaN where the sampler fails."""
        rng = stream(self.seed, "evidence")
        values = np.full(len(self), np.nan)
        for row, value in (self._drawn_evidence or {}).items():
            values[row] = value
        for group in self._groups(EVIDENCE_SIZE):
            rows = group[np.isnan(values[group])]
            for row, weighted in zip(rows, self._weighted(rows, EVIDENCE_SIZE, rng), strict=True):
                if weighted or self.chains(row).converged:
                    values[row] = (
                        weighted.log_evidence if weighted else self.chains(row).evidence[0]
                    )
        return values

    @cached_property
    def _marginals(self) -> list[Callable[[np.ndarray], np.ndarray]]:
        """Of each observation's samples, without the nuisances."""
        rng, d = stream(self.seed, "marginal density"), len(self.prior.names)
        failed = np.full((1, d), np.nan)
        return [
            fitted_log_density(
                self.prior, c.draw(FITTED_DRAWS, rng)[0][:, :d] if c.converged else failed, rng
            )
            for c in map(self.chains, range(len(self)))
        ]

    def log_density(self, u: np.ndarray) -> np.ndarray:
        if not self.nuisances:
            log_p = self._log_joint(np.arange(len(self)).repeat(u.shape[1]), np.concatenate(u))
            return np.asarray(log_p.reshape(u.shape[:2]) - self.log_evidence[:, None])
        return np.array([density(x) for density, x in zip(self._marginals, u, strict=True)])

"""The stages that fit the likelihoods, and that choose the route to the posterior."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from skysieve.checks.ranks import mean_and_error
from skysieve.checks.universes import relevant_nuisances
from skysieve.inference import tempering
from skysieve.inference.density import Batch
from skysieve.inference.likelihood import Likelihood, Pairs, train_likelihood
from skysieve.inference.nuisances import LEVELS, independent
from skysieve.inference.proposal import EXAMPLES, Proposal, train_proposal
from skysieve.parameters.weights import own_marginal
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.likelihoods import Layout
from skysieve.pipeline.stages import Stages
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.store.files import write_record, write_tensors
from skysieve.streams import stream

MAX_FIELDS, PAIRS, MAX_CUTS = 100000, 40000, 32
SIMULATIONS_PER_ENTRY = 100
FRACTIONS = (0.25, 0.5)
TEMPERED, RIVALS = 12800, 96
COMPARED, MIN_GAIN = 1000, 0.02
"""The flow needs no sampler, so the likelihood must beat it by that many nats to be chosen."""


class LikelihoodStages(Stages):
    trained: Hybrid

    def update(self, compressor: str, route: str) -> str:
        """`route` is "auto", or the one to take. Returns the name of the last stage."""
        inputs, design, fitted = self.inputs, self.trained.design, ""
        self.likelihoods = self.trained.likelihoods
        self.wanted = route if inputs.flow_is_valid else "likelihood"
        if not (design.two_point and self.wanted == "flow"):
            marginalised = [list(vars(m).values()) for m in inputs.source.marginalised.values()]
            data = [inputs.nuisance_weights, inputs.source.parameters, inputs.source.others]
            fitted = self.stage(self.likelihood, compressor, data, marginalised, design.confined)
        return self.stage(self.route, compressor, fitted, self.wanted, inputs.stated)

    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The fields to use, in order of simulation, and which of them are for validation."""
        split, ids, rng = self.split, self.ids, stream(self.seed, "likelihood's fields")
        rows, validation = np.union1d(split.training, split.validation), split.validation
        if self.trained.design.preset:  # on none of the compressor's training fields
            rows = split.validation
        rows = rows[self.inputs.nuisance_weights[rows] > 0]
        order = rng.permutation(np.unique(ids[rows]))
        if self.trained.design.preset:
            validation = np.flatnonzero(np.isin(ids, order[: max(5, len(order) // 10)]))
        # The likelihood of fields together learns a box's scatter from boxes that are whole.
        whole = order[: max(200, MAX_FIELDS // self.fields_each)]
        in_whole_box = np.isin(ids[rows], whole) & (self.trained.design.box_size > 1)
        rows = np.union1d(thin(rows, ids, MAX_FIELDS, rng), rows[in_whole_box])
        rows = rows[np.argsort(ids[rows], kind="stable")]
        return rows, np.isin(rows, validation)

    def _entries(self, rows: np.ndarray) -> np.ndarray:
        """A short vector needs no compression, if its entries have a density to learn."""
        trained, none = self.trained, np.empty(0, bool)
        varies, simulations = trained.features.standardiser.varies, len(np.unique(self.ids[rows]))
        most = max(len(trained.prior.names) + 1, simulations // SIMULATIONS_PER_ENTRY)
        if not (trained.keeps_entries and 0 < varies.sum() <= most):
            return none
        z = trained.cached_z(rows[:: -(-len(rows) // 2000)])[:, varies]
        repeats = max(np.unique(x, return_counts=True)[1].max() for x in z.T) / len(z)
        dependent = np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(z.T)))[0] < 1e-6
        return none if repeats > 0.02 or dependent else varies

    def _nuisances(self, rows: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those that matter, for each field (n, q), and their table."""
        source, ids = self.inputs.source, self.ids[rows]
        columns, table = [u], []
        for i, (name, stated) in enumerate(source.marginalised.items(), u.shape[1]):
            x = source.parameters[:, i]
            frame = own_marginal(x if name in source.redrawn else source.theta[:, i])
            columns.append(frame.standardise(x[rows])[:, None])
            table.append(frame.standardise(stated.quantile(LEVELS)))
        known, others = np.hstack(columns), source.others[rows]
        if others.size:
            part = np.unique(np.linspace(0, len(rows) - 1, 4000).astype(int))
            z = self.trained.cached_z(rows[part])
            others = others[:, relevant_nuisances(z, known[part], others[part], ids[part])]
            others = independent(others, known, len(np.unique(ids)))
        table += [np.quantile(x, LEVELS) for x in others.T]
        return np.hstack([known[:, u.shape[1] :], others]), np.reshape(table, (-1, len(LEVELS)))

    def _pairs(self, rows: np.ndarray, u: np.ndarray) -> Pairs:
        """Each simulation's summaries, at several cuts of its own."""
        trained, rng = self.trained, stream(self.seed, "likelihood's cuts")
        slow = trained.model.compressor.needs_fields and not trained.keeps_entries
        pairs = PAIRS // 3 if slow else PAIRS * (1 if len(trained.cuts.probes) == 1 else 6)
        budget = min(pairs, 128 * (self.training.steps or PAIRS))
        count = int(np.clip(budget // len(rows), 2, MAX_CUTS))
        index = np.unique(self.ids[rows], return_inverse=True)[1]
        cuts = trained.cuts.draw(count * (index[-1] + 1), rng)
        count = 1 if np.isinf(cuts).all() else count  # there is no other cut
        cuts = cuts.reshape(index[-1] + 1, -1, cuts.shape[-1])[index, :count]
        t, cut = trained.simulated(self.fields, rows, cuts).flatten(0, 1), np.concatenate(cuts)
        s = self.likelihoods.data(t, cut, rng.standard_normal((len(t), self.likelihoods.size)))
        parts = s, self.likelihoods.kept(cut), trained.features.code(cut).numpy()
        s, kept, code = (part.reshape(*cuts.shape[:2], -1) for part in parts)
        weights = thinned_weights(self.inputs.nuisance_weights, rows, self.ids)
        return Pairs(s, kept, code, u, weights, self.ids[rows])

    def _fit(
        self, model: Likelihood, training: Pairs, validation: Pairs, name: str, path: Path
    ) -> np.ndarray:
        seen = not (self.trained.design.preset or len(self.likelihoods.layout.entries))
        steps, checkpoints = self.training.steps, path / "checkpoints"
        return train_likelihood(
            model, training, validation, seen, steps, self.seed, f"fitting {name}", checkpoints
        )

    def likelihood(self, path: Path) -> dict[str, Any]:
        likelihoods, design, (rows, held) = self.likelihoods, self.trained.design, self._rows()
        u = design.frame.standardise(self.inputs.theta[rows])
        nuisances, table = self._nuisances(rows, u)
        simulated = np.unique(self.inputs.theta[rows], axis=0)
        likelihoods.layout = Layout(self._entries(rows), table, simulated)
        write_record(path / "layout.safetensors", likelihoods.layout)
        pairs, single = self._pairs(rows, u), likelihoods.new()
        training, validation = pairs.take(~held), pairs.take(held)
        histories = {"likelihood": self._fit(single, training, validation, "the likelihood", path)}
        write_tensors(path / "single.safetensors", single.state_dict())
        if likelihoods.shares:
            phi, shared = np.hstack([u, nuisances]), likelihoods.new(len(table))
            weights = thinned_weights(self.inputs.even, rows, self.ids)
            boxes = replace(pairs, phi=phi, weights=weights, box=design.box_size)
            sets = boxes.take(~held), boxes.take(held)
            histories["together"] = self._fit(shared, *sets, "fields together", path)
            write_tensors(path / "shared.safetensors", shared.state_dict())
        if design.preset or design.two_point:
            return {"histories": histories}
        lost = self._bits_lost(single, training, validation, path)
        return {"histories": histories, "bits_lost": lost}

    def _bits_lost(
        self, whole: Likelihood, training: Pairs, validation: Pairs, path: Path
    ) -> list[float]:
        """How much worse one member fits, when trained on `FRACTIONS` of the simulations."""
        rng, lost = stream(self.seed, "fewer simulations"), []
        order, held = rng.permutation(np.unique(training.ids)), validation.draw(1, 4000, rng)
        for fraction in FRACTIONS:
            model = self.likelihoods.new(members=1)
            fewer = training.take(np.isin(training.ids, order[: round(fraction * len(order))]))
            self._fit(model, fewer, validation, f"{fraction:.0%} of the simulations", path)
            gap = whole.each(held).mean(0) - model.each(held)[0]
            lost.append(gap.clamp(-10, 10).mean().item() / np.log(2))
        return lost

    def _unseen(self, most: int) -> tuple[np.ndarray, Tensor, np.ndarray, np.ndarray]:
        """Validation fields from the prior: their rows, summaries, random cuts, and true u."""
        trained, validation = self.trained, self.split.validation
        rows = self.as_prior(
            validation, min(most, 4 * len(validation) * len(trained.cuts.probes) ** 2)
        )
        cut = trained.cuts.draw(len(rows), stream(self.seed, "route's cuts"))
        t = trained.simulated(self.fields, rows, cut[:, None])[:, 0]
        return rows, t, cut, trained.prior.standardise(self.inputs.theta[rows])

    def _log_likelihood(self, t: Tensor, cut: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Shape (n, m), for each of n fields at its own points u (n, m, d)."""
        log_likelihood = self.likelihoods.posterior(t, cut, self.trained.prior).log_likelihood
        log_l = log_likelihood(np.arange(len(u)).repeat(u.shape[1]), np.concatenate(u))
        return log_l.reshape(u.shape[:2])

    def _tempering(self, proposal: Proposal) -> np.ndarray:
        likelihoods, prior = self.likelihoods, self.trained.prior
        if self.trained.design.preset:
            return likelihoods.tempering
        rows, t, cut, truth = self._unseen(TEMPERED)
        observed = likelihoods.batch(likelihoods.data(t, cut), cut)
        u, log_q = proposal.beside(truth, observed, RIVALS, stream(self.seed, "tempering"))
        log_l = self._log_likelihood(t, cut, u.clip(-prior.edges, prior.edges))
        # A field tells something new at each rung, and so do up to eight of a simulation's fields.
        rungs = np.searchsorted([0, *self.trained.cuts.ladder], cut, "right")
        evidence = len(np.unique(np.column_stack([rows, rungs]), axis=0)) * min(
            1, 8 / self.fields_each
        )
        return tempering.fit(log_l, prior.log_density(u) - log_q, likelihoods.terms(cut), evidence)

    def _gain(self) -> tuple[float, float]:
        """The likelihood's log posterior at the truth, less the flow's, on validation fields."""
        trained, prior, rng = self.trained, self.trained.prior, stream(self.seed, "route")
        rows, t, cut, truth = self._unseen(COMPARED)
        flow = trained.amortised(t, cut)
        u = np.hstack([truth[:, None], flow.draw(RIVALS, rng)])
        log_w = self._log_likelihood(t, cut, u) + prior.log_density(u) - flow.log_density(u)
        # With the truth among the draws that normalise it, a poor flow flatters neither route.
        gain = log_w[:, 0] - logsumexp(log_w, 1) + np.log(u.shape[1])
        mean, error = mean_and_error(gain, np.ones(len(gain)), self.ids[rows])
        return float(mean), float(error)

    def route(self, path: Path) -> dict[str, Any]:
        likelihoods, trained, route, gain = self.likelihoods, self.trained, self.wanted, None
        if route == "auto":
            gain = self._gain()
            route = "likelihood" if gain[0] > MIN_GAIN + 2 * gain[1] else "flow"
        if route == "likelihood":

            def draw(n: int, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
                u, cut = trained.prior.draw(n, rng), trained.cuts.draw(n, rng)
                given = torch.tensor(likelihoods.framed(trained.prior, u)).float()[None]
                batch = likelihoods.batch(np.zeros((n, likelihoods.size)), cut)
                return u, replace(batch, given=given)

            proposal, steps = likelihoods.new_proposal(), self.training.steps
            examples = EXAMPLES // (8 if trained.design.preset else 1)  # its flow is slow to draw
            examples = min(examples, 128 * (steps or examples))
            arguments = examples, steps, self.seed, path / "checkpoints"
            train_proposal(proposal, likelihoods.single, draw, *arguments)
            write_tensors(path / "proposal.safetensors", proposal.state_dict())
            write_record(path / "tempering.safetensors", self._tempering(proposal))
        return {"route": route, "likelihood_gain": gain}

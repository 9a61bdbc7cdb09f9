"""A trained model's likelihoods, and the posteriors that they give."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from skysieve.checks.universes import box_means
from skysieve.inference import likelihood, tempering
from skysieve.inference.density import Batch, Ensemble
from skysieve.inference.des_paper import SigmoidFlow
from skysieve.inference.flows import PosteriorFlow
from skysieve.inference.likelihood import Likelihood, with_size
from skysieve.inference.mcmc import Chains, Emcee, Metropolis
from skysieve.inference.nuisances import at_normal
from skysieve.inference.proposal import Proposal
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.inference.vmim import Model
from skysieve.parameters.priors import Prior
from skysieve.pipeline.trained import load_weights
from skysieve.simulations.design import Design
from skysieve.store.files import read_record
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.compressor import Features

MEMBERS = 4
JITTER = 0.15
"""Noise added to learned summaries, in units of the posterior's width. Where the data leave a
direction free they lie on a surface, and the density across it would else be all error."""


@dataclass(frozen=True)
class Layout:
    """What the likelihoods are of, and what they are conditioned on."""

    entries: np.ndarray
    """Which of a short vector's entries are used as they are. Empty for learned summaries."""
    nuisances: np.ndarray
    """The table of those that fields together share: see `nuisances.at_normal`."""
    simulated: np.ndarray
    """(n, d) the parameters that were trained on, beyond which no prior may reach."""


class Likelihoods:
    """`single` is of one field, with its nuisances marginalised. `shared` is of a box's mean, given
    the nuisances. Where there are no nuisances and no boxes, they are the same.
    """

    layout: Layout
    single: Likelihood
    shared: Likelihood

    def __init__(self, design: Design, seed: int, features: Features, model: Model) -> None:
        self.design, self.seed, self.features, self.model = design, seed, features, model
        self.d, self.codes = len(design.priors), features.context + 1
        self.proposal: Proposal | None = None
        self.tempering = np.zeros(2 * self.codes)
        """The coefficients of the power that `single` is raised to, at each cut."""

    @property
    def size(self) -> int:
        """How many numbers the likelihood is of."""
        learned = self.model.compressor.summaries if self.design.preset else self.d
        return len(self.layout.entries) or learned

    def new(self, nuisances: int = 0, members: int = MEMBERS) -> Likelihood:
        sizes = self.size, self.d + nuisances, self.codes
        with seeded_torch(self.seed, "likelihood's initial weights"):
            paired = bool(self.design.confined)
            density = (
                SigmoidFlow(*sizes)
                if self.design.preset
                else Ensemble(*sizes, members, 4, 16, paired)
            )
        return Likelihood(density, self.size).to(self.features.cuts.geometry.device).eval()

    def new_proposal(self) -> Proposal:
        with seeded_torch(self.seed, "proposal's initial weights"):
            return Proposal(self.d, self.size, self.codes).to(self.features.cuts.geometry.device)

    @property
    def shares(self) -> bool:
        """Whether fields together need a likelihood of their own."""
        something = len(self.layout.nuisances) > 0 or self.design.box_size > 1
        return something and not self.design.two_point

    def load(self, folder: Path) -> None:
        self.layout = read_record(folder / "layout.safetensors", Layout)
        self.single = self.shared = self.new()
        load_weights(self.single, folder / "single.safetensors")
        if self.shares:
            self.shared = self.new(len(self.layout.nuisances))
            load_weights(self.shared, folder / "shared.safetensors")

    def load_proposal(self, folder: Path) -> None:
        self.proposal = self.new_proposal()
        load_weights(self.proposal, folder / "proposal.safetensors")
        self.tempering = read_record(folder / "tempering.safetensors", np.ndarray)

    def kept(self, cut: np.ndarray) -> np.ndarray:
        """Which of the likelihood's numbers (n, size) survive `cut` (n, n_probes)."""
        cuts = self.features.cuts
        if not len(self.layout.entries):
            seen, on = np.ones((len(cut), self.size), bool), cut[:, cuts.probe_of_channel] > 0
            for name, channels in () if self.design.preset else self.design.confined.items():
                seen[:, self.design.prior.names.index(name)] = on[:, channels].any(1)
            return seen
        kept = cuts.geometry.kept(torch.from_numpy(cut[:, cuts.probe_of_channel]))
        return np.asarray(kept.flatten(1).numpy() & self.layout.entries)

    def data(self, t: Tensor, cut: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """The likelihood's numbers (n, size) among the summaries t, jittered by normal `noise`."""
        learned, flow = t[:, : self.model.compressor.summaries], self.model.flow
        if len(self.layout.entries):
            return np.asarray(t[:, learned.shape[1] :].numpy() * self.kept(cut))
        s = learned[:, : self.size]
        if noise is not None and isinstance(flow, PosteriorFlow):
            with torch.no_grad():
                offsets = flow.scatter(torch.tensor(noise), learned, self.features.code(cut))
            s = s + JITTER * offsets.cpu()
        return s.numpy()

    def batch(self, s: np.ndarray, cut: np.ndarray, fields: np.ndarray | None = None) -> Batch:
        """Observed numbers s (n, size), each the mean of that many `fields` (n,) of one box."""
        sizes = np.ones(len(s)) if fields is None else fields
        code = with_size(self.features.code(cut).numpy(), sizes, self.design.box_size)
        parts = (np.nan_to_num(s).clip(-1e4, 1e4), self.kept(cut), np.empty((len(s), 0)), code)
        return Batch(*(torch.tensor(part, dtype=torch.float32)[None] for part in parts))

    def terms(self, cut: np.ndarray) -> np.ndarray:
        return tempering.terms_of(cut, self.features.code(cut).numpy())

    def framed(self, prior: Prior, u: np.ndarray) -> np.ndarray:
        """From the coordinates of `prior` to those that the networks were trained in."""
        return self.design.frame.standardise(prior.physical(u))

    def _chains(self, quoted: bool) -> type[Chains]:
        return Emcee if quoted and self.design.preset else Metropolis

    def posterior(
        self, t: Tensor, cut: np.ndarray, prior: Prior, quoted: bool = False
    ) -> LikelihoodPosterior:
        """Of each field alone. One that will be `quoted` gets the preset's sampler, if any."""
        observed, chains, propose = self.batch(self.data(t, cut), cut), self._chains(quoted), None
        beta = tempering.power(self.tempering, self.terms(cut))

        def log_likelihood(rows: np.ndarray, u: np.ndarray) -> np.ndarray:
            log_p = likelihood.single(self.single, observed, rows, self.framed(prior, u))
            return np.asarray(beta[rows] * log_p)

        # A proposal knows the run's prior alone, and might miss what another adds to it.
        if self.proposal is not None and prior is self.design.prior and chains is Metropolis:
            propose = partial(self.proposal.propose, observed)
        return LikelihoodPosterior(prior, cut, log_likelihood, propose, self.seed, chains=chains)

    def together(
        self, t: Tensor, boxes: np.ndarray, cut: np.ndarray, prior: Prior, quoted: bool = False
    ) -> LikelihoodPosterior:
        """Of fields of one universe, at `cut` (1, n_probes). Their `boxes` are independent."""
        order, each = np.lexsort(t.numpy().T[::-1]), cut.repeat(len(t), 0)
        # The jitter of training, which must not depend on the fields' order, or move their mean.
        noise = stream(self.seed, "jitter").standard_normal((len(t), self.size))
        s = self.data(t[order], each, noise - noise.mean(0))
        fields = np.unique(boxes, return_counts=True)[1]
        observed = self.batch(box_means(s, boxes[order]), each[: len(fields)], fields)
        table = self.layout.nuisances

        def log_likelihood(rows: np.ndarray, u: np.ndarray) -> np.ndarray:
            phi = np.hstack([self.framed(prior, u[:, : self.d]), at_normal(table, u[:, self.d :])])
            return likelihood.product(self.shared, observed, phi)

        chains = self._chains(quoted)
        return LikelihoodPosterior(prior, cut, log_likelihood, None, self.seed, len(table), chains)

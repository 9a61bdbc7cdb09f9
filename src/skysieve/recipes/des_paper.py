"""The DES paper's recipe: Thomsen et al. 2025, arXiv:2511.04681, sections III.6 and IV.

VMIM with a Gaussian mixture as its head, a flow for the likelihood that is fitted on other
simulations than the compressor, and emcee. On the sphere it also has the paper's one scale cut and
its networks. The verdict is the default one, without the filters for synthetic faults.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.checks.flow_evidence import FlowEvidence
from skysieve.checks.goodness_test import GoodnessOfFitTest, ProbeTest
from skysieve.config.analysis import Config
from skysieve.devices import beside, tensor_cores
from skysieve.errors import InputError, suggest
from skysieve.geometry import Cuts, Sphere
from skysieve.geometry.beams import white_noise
from skysieve.geometry.cuts import length_in
from skysieve.geometry.sphere import FWHM
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.mcmc import Emcee
from skysieve.inference.nle import NLE
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.inference.posterior import Posterior
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.inference.sigmoid_flow import SigmoidFlow
from skysieve.recipes.default import BASELINE, Recipe, is_two_point
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.sources import Source
from skysieve.simulations.split import Split, split_for_prior
from skysieve.stage import Job
from skysieve.store.stage_files import StageFiles
from skysieve.summaries.chebyshev_resnet import EPSILON, ChebyshevResNet
from skysieve.summaries.heads import MixtureHead
from skysieve.summaries.hybrid import HybridCompressor, Summariser, SummariserWithHead
from skysieve.summaries.leakage import MaskCoupling
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.networks import Network
from skysieve.summaries.vmim import Phase
from skysieve.training.loop import Schedule

PAPER_CUT = {"lensing": "8 Mpc/h", "clustering": "32 Mpc/h"}
LIKELIHOOD_SHARE = 0.2
"""The share of the simulations that the likelihood is trained on, and the compressor is not."""

MAP_STEPS, SPECTRUM_STEPS, WARM_UP, SPECTRUM_BATCH = 500000, 300000, 5000, 4096


class MixtureCompressor(HybridCompressor):
    """Two summaries for each parameter, with four Gaussians as the head (IV.1.1)."""

    def new_summariser(self) -> nn.Module:
        return Summariser(self.linear, self.uses_statistics, self.network, self.size)

    def new_model(self) -> SummariserWithHead:
        self.size = 2 * self.linear.d
        summariser = self.new_summariser()
        return SummariserWithHead(
            summariser, MixtureHead(self.linear.d, self.size, self.statistics.context_size)
        )

    @property
    def likelihood_size(self) -> int:
        return self.size


class FlowLikelihood(NLE):
    """One flow, on the simulations that the compressor was not trained on (IV.2.1)."""

    members, has_learning_curve = 1, False

    def new_density(self, parameters: int) -> SigmoidFlow:
        return SigmoidFlow(self.size, parameters, self.codes)

    def fitting_rows(self, simulations: Simulations) -> np.ndarray:
        return simulations.split.validation

    def folds(self, simulations: Simulations, shuffled: np.ndarray) -> np.ndarray:
        return np.where(np.isin(simulations.groups, shuffled[: max(5, len(shuffled) // 10)]), 0, -1)


class EmceePosterior(NPEorNLE):
    """A mixture head gives no posterior, so the route is always the likelihood."""

    likelihood_kind, is_recalibrated, is_cross_fitted = FlowLikelihood, False, False
    proposal_examples = NPEorNLE.proposal_examples // 8  # the flow is slow to draw from

    def for_publication(self, posterior: Posterior) -> Posterior:
        assert isinstance(posterior, LikelihoodPosterior)
        p = posterior
        return LikelihoodPosterior(
            p.prior, p.cut, p.log_likelihood, None, p.seed, p.nuisances, Emcee
        )


class DesPaper(Recipe):
    """For any geometry, with the default cut and network."""

    compressor, estimator = MixtureCompressor, EmceePosterior
    tests, marginalises_systematics = (FlowEvidence, GoodnessOfFitTest, ProbeTest), False

    def split(self, config: Config, groups: np.ndarray, weights: np.ndarray) -> Split:
        held = config.coverage.simulations
        return split_for_prior(groups, weights, config.seed, LIKELIHOOD_SHARE, held)

    def baseline(self, coupling: MaskCoupling, main: PosteriorEstimator) -> PosteriorEstimator:
        linear = LinearCompression(coupling.statistics, coupling, is_two_point, BASELINE)
        return EmceePosterior(MixtureCompressor(linear, two_point=True), main)


@dataclass(frozen=True)
class WarmUpSchedule(Schedule):
    """Adam, with gradients clipped to 1. The rate rises tenfold over `WARM_UP` steps, and stays."""

    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    max_gradient: float = 1.0
    averaging: bool = False

    def exhausted(self, losses: list[float]) -> bool:
        return False

    def rate(self, step: int) -> float:
        return min(1.0, 0.1 + 0.9 * step / WARM_UP)


class MapsOrSpectra(nn.Module):
    """The network alone gives the summaries. Without one, an MLP of the spectra does (IV.1.3)."""

    def __init__(self, network: Network | None, spectra: int, size: int) -> None:
        super().__init__()
        self.network, self.needs_fields = network, network is not None
        if network is None:
            blocks = [(nn.Linear(n, 1024), nn.ReLU(), nn.Dropout(0.1)) for n in (spectra, 1024)]
            self.head = nn.Sequential(
                nn.LayerNorm(spectra, EPSILON), *blocks[0], *blocks[1], nn.Linear(1024, size)
            )

    def forward(self, spectra: Tensor, g: Tensor | None, context: Tensor) -> Tensor:
        t: Tensor = self.network(g, context) if self.network else self.head(*beside(self, spectra))
        return t


class LinearSpectra(LinearCompression):
    """It passes the spectra on as they are."""

    def fit(self, job: Job, files: StageFiles) -> None:
        """There is nothing to fit."""

    def load(self, files: StageFiles) -> None:
        """Or to load."""

    def project(self, z: np.ndarray, member: int | None = None) -> np.ndarray:
        return (z * self.statistics.standardiser.varies)[:, None, self.allowed[-1]].astype("f4")

    def __call__(self, data: FieldSet) -> np.ndarray:
        return self.project(self.statistics(data))

    def select(self, projected: np.ndarray, cut: np.ndarray) -> np.ndarray:
        return np.array(projected[:, 0])


class SphereCompressor(MixtureCompressor):
    """Table 3's network. It sees the smoothed, noisy maps over their r.m.s."""

    @property
    def sphere(self) -> Any:
        return self.design.cuts.geometry

    def new_network(self) -> Network:
        return ChebyshevResNet(self.sphere.pixels, self.sphere.on, 2 * self.linear.d)

    def new_summariser(self) -> nn.Module:
        return MapsOrSpectra(self.network, int(self.linear.allowed[-1].sum()), self.size)

    def _scaled(self, x: Tensor) -> Tensor:
        return x.float() / self.statistics.fixed.preprocessing.unit.float()

    def network_input(self, x: Tensor, cut: np.ndarray) -> Tensor:
        return self._scaled(self.sphere.cut(x, torch.tensor(cut)))

    def training_input(self, x: Tensor, cut: np.ndarray, rng: np.random.Generator) -> Tensor:
        """With fresh white noise."""
        return self._scaled(self.sphere.noisy(x, rng))

    def phases(self, job: Job) -> list[Phase]:
        network, validation = self.network, min(len(job.simulations.split.validation), 5000)
        steps = job.steps or (MAP_STEPS if network else SPECTRUM_STEPS)
        schedule = WarmUpSchedule(steps, 1e-3, interval=max(50, steps // 250))
        batch = job.team.batch(network.batch if network else SPECTRUM_BATCH)
        if network is None:
            return [Phase("statistics", schedule, batch, batch, False, validation)]
        return [Phase("network", schedule, batch, network.chunk, True, validation)]

    def train(self, job: Job, files: StageFiles) -> dict[str, Any]:
        # The head gives no posterior, and the likelihood is fitted in full precision.
        with tensor_cores(job.config.training.precision == "auto"):
            return super().train(job, files)


def beam_widths(
    stated: Any, probes: Mapping[str, Sequence[int]], distances: Sequence[float] | None
) -> np.ndarray:
    """Each channel's Gaussian sigma [radians], for `scales.cut`. It is 0 where a probe is off."""
    cut = PAPER_CUT if stated is None else stated
    cut = cut if isinstance(cut, dict) else dict.fromkeys(probes, cut)
    for name in () if stated is None else cut:
        if name not in probes:
            raise InputError(f"scales.cut: there is no probe {name!r}. {suggest(name, probes)}")
    beams = np.zeros(sum(map(len, probes.values())))
    for name, group in probes.items():
        if name not in cut:
            raise InputError(f'scales.cut must give {name!r} a length, a last multipole or "off".')
        if isinstance(scale := cut[name], float):
            if not 1 < scale < math.inf:
                raise InputError(
                    f"scales.cut: a last multipole is a number above 1, not {scale:g}."
                )
            beams[group] = math.sqrt(-math.log(0.01) / (scale * (scale + 1)))
        elif scale != "off":
            if not distances:
                raise InputError("A cut at a length needs `distances_mpc_h` under [geometry].")
            beams[group] = length_in(scale) / np.array(distances)[group] / FWHM
    if not beams.any():
        raise InputError("Every probe is off, which leaves no data.")
    return beams


class DesPaperOnTheSphere(DesPaper):
    compressor, geometries = SphereCompressor, ("sphere",)

    def prepare(self, source: Source, config: Config) -> None:
        """The one cut: a Gaussian beam, and white noise that hides what is left (Appendix A).

        A `threshold` other than 1% keeps the last multipole, and trades smoothing for noise (A.2).
        """
        probes = config.probes or source.probes or {"all": list(range(source.channels))}
        Cuts(Sphere(source.pixels), source.channels, probes)  # refuses faulty probes
        threshold, nside = config.scales.threshold or 0.01, source.pixels.nside
        beams = beam_widths(config.scales.cut, probes, source.distances)
        beams *= math.sqrt(math.log(threshold) / math.log(0.01))
        pairs = zip(source.signal_spectra(), beams, strict=True)
        noise = [white_noise(cl, sigma, threshold, nside) if sigma else 0.0 for cl, sigma in pairs]
        # Rounded, so that another machine's arithmetic does not outdate a run.
        source.smooth([float(f"{x:.5g}") for x in beams], [float(f"{x:.3g}") for x in noise])

    def design(self, design: Design) -> Design:
        if own := design.own.summaries:
            raise InputError(f"{design.preset} does not support your own {own[0]}.")
        return replace(design, probes={})

    def baseline(self, coupling: MaskCoupling, main: PosteriorEstimator) -> PosteriorEstimator:
        spectra = LinearSpectra(coupling.statistics, coupling, is_two_point, BASELINE)
        return EmceePosterior(SphereCompressor(spectra, two_point=True), main)

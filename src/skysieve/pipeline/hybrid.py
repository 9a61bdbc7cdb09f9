"""The default model: fixed statistics joined with a network, and both families of test."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.checks.anomaly import AnomalyMap
from skysieve.checks.diagnosis import Cause, Diagnosis, Vocabulary, causes, first_causes
from skysieve.checks.goodness import EVIDENCE, GoodnessOfFit, names_of_tests
from skysieve.checks.probes import ProbeTests
from skysieve.checks.ranks import Calibration, Verdict, probe_tests
from skysieve.devices import HOST
from skysieve.errors import InputError
from skysieve.geometry import Vector
from skysieve.inference import vmim
from skysieve.inference.flows import EvidenceFlow, PosteriorFlow
from skysieve.inference.posterior import FlowPosterior, Posterior
from skysieve.io.fields import Fields
from skysieve.parameters.priors import Prior
from skysieve.pipeline.likelihoods import Likelihoods
from skysieve.pipeline.trained import BASELINE, HeldOut, Measured, Trained, load_weights
from skysieve.simulations.design import Design, Parts
from skysieve.store.files import read_record
from skysieve.streams import seeded_torch
from skysieve.summaries.compressor import Features
from skysieve.summaries.des_paper import PaperFeatures
from skysieve.summaries.local import LocalStatistics, SkyCells, local_statistics
from skysieve.summaries.networks import Network
from skysieve.summaries.own import OwnNetwork, OwnStatistics, sample_output
from skysieve.summaries.regression import Estimator

EXAMPLES = "examples.safetensors"
MAX_ENTRIES = 32
"""A vector up to this long may go to the likelihood without compression."""


@dataclass(frozen=True)
class Catalogue:
    """What is known of each simulated field, beside its cached statistics."""

    u: np.ndarray
    others: np.ndarray
    """The parameters that are not inferred."""
    weights: np.ndarray
    ids: np.ndarray
    fitted: np.ndarray
    """The rows of the training and validation sets that lie inside the prior."""


@dataclass(frozen=True)
class Tests:
    """What the verdict stage fitted. Only maps have an anomaly map."""

    goodness: list[GoodnessOfFit]
    calibration: Calibration
    held_out: HeldOut
    anomaly: list[AnomalyMap]
    probes: ProbeTests | None


class Hybrid(Trained):
    """`examples` are the simulated fields that the user's own statistics are recognised by.

    A two-point baseline is another of these, which takes its `features` from its parent.
    """

    draws = 200
    goodness: list[GoodnessOfFit]
    anomaly: list[AnomalyMap]
    probes: ProbeTests | None = None
    catalogue: Catalogue
    cached_statistics: np.ndarray
    cached_projection: np.ndarray

    def __init__(
        self,
        design: Design,
        seed: int,
        parts: Parts,
        examples: np.ndarray,
        device: torch.device = HOST,
        features: Features | None = None,
    ) -> None:
        super().__init__(design, seed)
        self.parts, self.examples = parts, examples
        self.own = OwnStatistics(parts.statistics, examples) if parts.statistics else None
        kind = PaperFeatures if design.fixed_cut else Features
        self.features = features or kind(self.cuts, len(self.prior.names), self.own)
        with seeded_torch(seed, "initial weights"):
            network = self._network() if design.network else None
            self.model = vmim.Model(
                self.features, design.frame.edges, design.statistics, network, bool(design.preset)
            )
            self.evidence = EvidenceFlow(self.model.compressor.summaries, self.features.context)
        self._move(device, self.features.statistics, self.model.eval(), self.evidence)
        self.likelihoods = Likelihoods(design, seed, self.features, self.model)
        short = (
            isinstance(self.cuts.geometry, Vector) and np.prod(design.field_shape) <= MAX_ENTRIES
        )
        self.keeps_entries = bool(short) and not (design.parts or design.preset)
        """Whether the summaries are followed by the preprocessed entries."""
        self.baseline: Hybrid | None = None
        if design.baseline:
            changes: Any = {"statistics": True, "network": False, "parts": [], "baseline": False}
            spectra = replace(design, two_point=True, **changes)
            self.baseline = Hybrid(
                spectra, seed, Parts(), examples, device, self.features.two_point()
            )

    @property
    def tests(self) -> list[str]:  # type: ignore[override]
        names = names_of_tests(self.features.statistics.labels, bool(self.goodness[0].known))
        return [EVIDENCE, *names, *probe_tests(self.cuts.probes)]

    @cached_property
    def labels(self) -> list[str]:
        """What each column of the stored statistics is."""
        return [
            f"{s.name} of channels {list(s.channels)} from {s.band[0]:.5g} to {s.band[1]:.5g}"
            for s in self.features.statistics.labels
        ]

    def _network(self) -> Network:
        own = self.parts.network
        if own is None:
            return self.features.network()
        module = copy.deepcopy(own) if isinstance(own, nn.Module) else own()
        if not isinstance(module, nn.Module):
            raise InputError("`network` must be a torch module, or a function that returns one.")
        return OwnNetwork(module, self.cuts)

    def fingerprint(self, part: str) -> np.ndarray:
        """What one of the user's parts makes of fixed fields. Empty if there is no such part."""
        network = self.model.compressor.network
        if part == "network" and isinstance(network, OwnNetwork):
            return (
                sample_output(copy.deepcopy(network.module).cpu(), self.cuts)
                .double()
                .numpy()
                .ravel()
            )
        if part == "statistics" and self.own is not None:
            return self.own.fingerprint()
        return np.empty(0)

    def _same_part(self, part: str, folder: Path) -> None:
        then, now = read_record(folder / "part.safetensors", np.ndarray), self.fingerprint(part)
        slack = 1e-3 * np.abs(then).max(initial=0) if part == "network" else 0
        if then.shape != now.shape or not np.allclose(now, then, 1e-4, slack, equal_nan=True):
            raise InputError(f"This `{part}` is not the one that the run was trained with.")

    def load(self, stage: str, folder: Path) -> None:
        if self.baseline is not None and stage.startswith(BASELINE):
            self.baseline.load(stage.removeprefix(BASELINE), folder)
        super().load(stage, folder)
        match stage:
            case "likelihood":
                self.likelihoods.load(folder)
            case "route":
                self.route = self.notes[stage]["route"]
                if self.route == "likelihood":
                    self.likelihoods.load_proposal(folder)
            case "statistics":
                self._same_part("statistics", folder)
                if self.notes[stage].get("labels", self.labels) != self.labels:
                    raise InputError(
                        f"{folder} holds other statistics than this version of skysieve computes. "
                        "Upgrade skysieve, or let `skysieve run` make them again."
                    )
                load_weights(self.features.scaling, folder / "scaling.safetensors")
                self.cached_statistics = np.load(folder / "statistics.npy", mmap_mode="r")
            case "projection":
                projection, path = self.features.projection, folder / "estimators.safetensors"
                projection.estimators = read_record(path, list[Estimator])
                self.cached_projection = np.load(folder / "projected.npy", mmap_mode="r")
                if len(projection.groups) > 1:
                    projection.join(read_record(folder / "gram.safetensors", np.ndarray))
            case "compressor":
                load_weights(self.model, folder / "weights.safetensors")
                self._same_part("network", folder)
            case "verdict":
                load_weights(self.evidence, folder / "evidence.safetensors")
                tests = read_record(folder / "tests.safetensors", Tests)
                self.goodness, self.anomaly, self.probes = (
                    tests.goodness,
                    tests.anomaly,
                    tests.probes,
                )
                self.calibration, self.held_out = tests.calibration, tests.held_out
                self.catalogue = read_record(folder / "catalogue.safetensors", Catalogue)

    def cached(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standardised and the projected statistics of simulated fields."""
        return self.cached_z(rows), self.cached_projection[rows]

    def cached_z(self, rows: np.ndarray) -> np.ndarray:
        return self.features.standardiser(self.cached_statistics[rows])

    def summaries(
        self, fields: Fields, rows: np.ndarray, projected: np.ndarray, cuts: np.ndarray
    ) -> Tensor:
        cuts = np.broadcast_to(cuts, (len(rows), *cuts.shape[-2:]))
        t = vmim.summarise(
            self.model, self.features, fields, rows, projected, cuts, label="compressing fields"
        )
        if not self.keeps_entries:
            return t
        x = self.features.read(fields, rows)
        entries = [self.network_input(x, cut).flatten(1).cpu() for cut in cuts.swapaxes(0, 1)]
        return torch.cat([t, torch.stack(entries, 1)], -1)

    def simulated(self, fields: Fields, rows: np.ndarray, cuts: np.ndarray) -> Tensor:
        return self.summaries(fields, rows, self.cached_projection[rows], cuts)

    def learned(self, summaries: Tensor) -> Tensor:
        return summaries[..., : self.model.compressor.summaries]

    def standardised(self, fields: Fields) -> np.ndarray:
        statistics = [
            self.features.statistics(self.features.read(fields, rows)).numpy(force=True)
            for rows in fields.batches("measuring fields", None, self.device)
        ]
        return self.features.standardiser(np.concatenate(statistics))

    def measure(self, fields: Fields) -> Measured:
        z = self.standardised(fields)
        projected, rows = self.features.project(z), np.arange(len(fields))
        return Measured(
            fields, z, projected, self.summaries(fields, rows, projected, self.cuts.rungs)
        )

    def amortised(self, t: Tensor, cut: np.ndarray) -> FlowPosterior:
        """Valid only where the simulations follow the stated prior."""
        flow, code = self.model.flow, self.features.code(cut)
        assert isinstance(flow, PosteriorFlow)
        return FlowPosterior(self.prior, cut, flow, self.learned(t), code, self.design.frame)

    def posterior(
        self, t: Tensor, cut: np.ndarray, prior: Prior | None = None, quoted: bool = False
    ) -> Posterior:
        if prior is None and self.route == "flow":
            return self.amortised(t, cut)
        return self.likelihoods.posterior(t, cut, prior or self.prior, quoted)

    @torch.no_grad()
    def centre(self, summaries: Tensor, j: int) -> np.ndarray:
        """An estimate of u (n, d) at rung j, inside the prior's box, that needs no sampler."""
        code = self.features.code(self.rung(j, len(summaries)))
        framed = self.model.flow.centre(self.learned(summaries[:, j]), code)
        return self._in_prior(framed.nan_to_num().numpy(force=True))

    def alone(self, projected: np.ndarray) -> np.ndarray:
        """Each probe's own estimate of u at each rung (n, n_probes, n_scales, d), by regression."""
        select, d, cuts = self.features.projection.select, len(self.prior.names), self.cuts
        each = [
            [select(projected, np.tile(cut, (len(projected), 1)))[:, -d:] for cut in cuts.alone(k)]
            for k in cuts.ladder
        ]
        return self._in_prior(np.transpose(each, (2, 1, 0, 3)))

    def _in_prior(self, framed: np.ndarray) -> np.ndarray:
        frame, edges = self.design.frame, self.prior.edges
        theta = frame.physical(framed.clip(-frame.edges, frame.edges))
        return np.asarray(self.prior.standardise(theta).clip(-edges, edges))

    @torch.no_grad()
    def log_evidence(self, summaries: Tensor) -> np.ndarray:
        codes = self.features.code(self.cuts.rungs).expand(len(summaries), -1, -1)
        return self.evidence.log_prob(self.learned(summaries), codes).numpy(force=True)

    def scores(self, z: np.ndarray, summaries: Tensor) -> np.ndarray:
        fits = [tests.scores(z, self.centre(summaries, j)) for j, tests in enumerate(self.goodness)]
        scores = [-self.log_evidence(summaries), np.stack(fits, axis=1)]
        if self.probes is not None:
            scores.append(self.probes.scores(z, self.alone(self.features.project(z))))
        return np.dstack(scores)

    def network_input(self, x: Tensor, cut: np.ndarray) -> Tensor:
        return self.features.network_input(x, cut)

    @cached_property
    def local(self) -> LocalStatistics | SkyCells | None:
        return local_statistics(self.cuts.geometry)

    def local_features(self, fields: Fields, rows: np.ndarray) -> np.ndarray:
        assert self.local is not None
        preprocessing = self.features.preprocessing
        batches = (self.features.read(fields, part) for part in fields.batches(None, rows))
        uncut = (self.cuts.geometry.cut(x, x.new_full(x.shape[:2], np.inf)) for x in batches)
        return np.concatenate([self.local(preprocessing(preprocessing.rescale(x))) for x in uncut])

    @property
    def vocabulary(self) -> Vocabulary:
        geometry, features = self.cuts.geometry, self.features
        restore = features.standardiser.restore
        scales, channels = (geometry.symbol, geometry.unit), self.cuts.channels
        names = self.design.channel_names
        return Vocabulary(features.statistics.labels, restore, *scales, channels, names)

    def diagnose(
        self, measured: Measured, verdict: Verdict, row: int, draws: np.ndarray
    ) -> Diagnosis:
        z, t = measured.z[[row]], measured.summaries[[row]]
        failing = [p for p, own in enumerate(verdict.probes.values()) if not own.passes[row]]

        def causes_at(j: int) -> list[Cause]:
            tests, u = self.goodness[j], self.centre(t, j)
            if self.probes and len(failing) == 1 and not verdict.passes[row]:
                # Its fault drags the joint estimate, and would make the other probes look wrong.
                tests = self.probes.goodness[failing[0]][j]
                u = self.alone(measured.projected[[row]])[:, failing[0], j]
            return causes(tests, z, u, draws, self.vocabulary)

        j, found = first_causes(causes_at, range(verdict.decisive_rung[row], len(self.goodness)))
        test = self.tests[self.calibration.standard(self.scores(z, t))[0, j].argmax()]
        anomaly = None
        if self.local is not None:
            features = self.local_features(measured.fields, np.array([row]))
            anomaly = self.local.paint(self.anomaly[0](features, self.centre(t, -1))[0])
        return Diagnosis(
            float(self.cuts.ladder[j]), bool(verdict.passes[row]), test, found, anomaly
        )

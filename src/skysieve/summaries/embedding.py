"""Learned statistics: the features of an ensemble of embedding networks, each trained by VMIM.

A network that is trained only for what the fixed statistics lack finds nothing: their errors are
too faint a signal. So each is trained by itself, and a regression joins its features with them.
"""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.devices import beside
from skysieve.errors import InputError
from skysieve.geometry import Flat, Sphere, Vector
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.grouped import mean_and_error
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.split import FOLDS
from skysieve.simulations.thinning import thin
from skysieve.stage import Job, Notes, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch, stream
from skysieve.summaries.deepsphere import SphereNetwork
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.networks import FlatNetwork, Network, Renormalisation, VectorNetwork
from skysieve.summaries.own import OwnNetwork, check_same_part, network_fingerprint
from skysieve.summaries.preprocessing import Scaling
from skysieve.summaries.regression import excess_error
from skysieve.summaries.targets import modal_columns, moments, targets
from skysieve.summaries.vmim import Phase, VMIMCompressor, VMIMModel
from skysieve.training.loop import Schedule
from skysieve.training.members import MLPs

EPOCHS, MIN_STEPS, MAX_STEPS = 12, 1000, 10000
HIDDEN = 64
LARGE_GAIN, LONGER = 0.1, 4
"""A network that lowers the errors by that share trains this many times as long."""

VALIDATION_FIELDS, SCALING_FIELDS, TRIAL_FIELDS = 400, 200, 5000


def new_network(design: Design, context: int) -> Network:
    """The user's, or else the geometry's."""
    own, cuts = design.own.network, design.cuts
    if own is not None:
        module = copy.deepcopy(own) if isinstance(own, nn.Module) else own()
        if not isinstance(module, nn.Module):
            raise InputError("`network` must be a torch module, or a function that returns one.")
        return OwnNetwork(module, cuts)
    if isinstance(cuts.geometry, Flat):
        return FlatNetwork(cuts.geometry, cuts.channels, context)
    if isinstance(cuts.geometry, Sphere):
        return SphereNetwork(cuts.geometry.pixels, cuts.channels, context)
    return VectorNetwork(math.prod(design.field_shape), context)


class NetworkWithHead(VMIMModel):
    """A network, with a Gaussian posterior for each cut. A batch's fields share one of `contexts`.

    The features differ far more between cuts than between fields, so each cut normalises its own.
    The summaries are the estimates of u and of its products, and then the features.
    """

    contexts: Tensor

    def __init__(self, network: Network, d: int, contexts: Tensor) -> None:
        super().__init__()
        self.network, self.d, size = network, d, network.features
        network.normalise = nn.Identity()
        self.register_buffer("contexts", contexts, persistent=False)
        self.outputs = moments(np.zeros((1, d))).shape[1]
        self.normalise = nn.ModuleList(Renormalisation(size) for _ in contexts)
        self.direct = MLPs(len(contexts), [size, self.outputs])
        self.head = MLPs(len(contexts), [size, HIDDEN, self.outputs])
        # The running covariance of the errors. A learned one would lag, and starve the estimates.
        covariance = torch.eye(self.outputs).repeat(len(contexts), 1, 1)
        self.covariance = nn.Parameter(covariance, requires_grad=False)

    def _cut(self, context: Tensor) -> int:
        return int((self.contexts - context[0].to(self.contexts)).abs().sum(1).argmin())

    def forward(self, linear: Tensor, g: Tensor | None, context: Tensor) -> Tensor:
        j, (context,) = self._cut(context), beside(self, context)
        features = self.normalise[j](self.network(g, context))
        x, own = features.T[None], slice(j, j + 1)
        return torch.cat([(0.3 * self.direct(x, own) + self.head(x, own))[0].T, features], 1)

    def log_prob(self, u: Tensor, t: Tensor, context: Tensor) -> Tensor:
        """Up to a constant. The products together weigh a quarter of one parameter."""
        d, covariance = self.d, self.covariance[self._cut(context)]
        t, truth = beside(self, t, torch.from_numpy(moments(u.numpy())).float())
        errors = t[:, : self.outputs] - truth
        if self.training:
            with torch.no_grad():
                covariance.lerp_((errors.T @ errors / len(errors)).nan_to_num(1, 1, -1), 0.05)
        of_u = covariance[:d, :d] + 1e-4 * covariance.diagonal()[:d].diag()
        root, variances = torch.linalg.cholesky_ex(of_u)[0], covariance.diagonal()[d:].clone()
        white = torch.linalg.solve_triangular(root, errors[:, :d].T, upper=False)
        of_products = (errors[:, d:] ** 2 / variances + variances.log()).mean(1)
        log_q: Tensor = -(white**2).sum(0) / 2 - root.diagonal().log().sum() - of_products / 8
        return log_q


class _Member(VMIMCompressor):
    """One network, and its training at the `cuts` (m, n_probes)."""

    model: NetworkWithHead

    def __init__(self, linear: LinearCompression, cuts: np.ndarray, index: int) -> None:
        super().__init__(linear)
        self.cuts, self.index, self.longer = cuts, index, 1
        with seeded_torch(self.design.seed, f"initial weights {index}"):
            network = new_network(self.design, self.statistics.context_size)
            self.model = NetworkWithHead(network, linear.d, self.context(cuts)).eval()
        self.size = self.model.outputs + network.features

    def linear_input(self, data: FieldSet, cut: np.ndarray) -> Tensor:
        return torch.empty(len(data), 0)

    def draw_cuts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """One for the whole batch. The last, which has the most to learn, takes half the steps."""
        return np.tile(self.cuts[-1] if rng.random() < 0.5 else rng.choice(self.cuts), (n, 1))

    def validation_cuts(self, n: int) -> np.ndarray:
        return np.tile(self.cuts[-1], (n, 1))

    def phases(self, job: Job) -> list[Phase]:
        network, split = self.model.network, job.simulations.split
        batch = job.team.batch(job.config.training.batch or network.batch)
        usual = int(np.clip(EPOCHS * len(split.training) / batch, MIN_STEPS, MAX_STEPS))
        steps = job.steps or self.longer * usual
        schedule = Schedule(steps, 5e-3, 0.02, min(max(steps // 8, 50), network.interval), 4, 0.02)
        name = f"network {self.index + 1}" + " again" * (self.longer > 1 and not self.index)
        size = max(VALIDATION_FIELDS, min(len(split.validation), 12 * batch))
        return [Phase(name, schedule, batch, network.chunk, True, size)]


class Networks(Stage):
    """Member k never sees fold k. The first is a trial: if it adds nothing, it is the last."""

    name, distributed = "networks", True
    scaling: list[Scaling]
    """For each member, of its features (n_cuts, size)."""

    def __init__(self, linear: LinearCompression) -> None:
        super().__init__(linear.design, linear)
        self.linear, ladder, levels = linear, self.design.cuts.ladder, linear.levels
        at = np.searchsorted(levels, ladder, "right") - 1
        used, first = np.unique(at[at >= 0], return_index=True)
        # A vector's level keeps the same entries as its rung, which the networks know better.
        scales = (
            ladder[at >= 0][first]
            if isinstance(self.design.cuts.geometry, Vector)
            else levels[used]
        )
        self.cuts = np.array([np.where(group, k, 0) for group in linear.groups for k in scales])
        """(n_cuts, n_probes) where features are measured: each rung, for each group of probes."""
        rung = np.searchsorted(used, np.arange(len(levels)), "right") - 1
        offsets = len(scales) * np.arange(len(linear.groups))[:, None]
        self.cut_of_node = np.where(rung < 0, -1, rung + offsets).ravel()
        self.members = [_Member(linear, self.cuts, k) for k in range(FOLDS)]

    @property
    def are_kept(self) -> bool:
        return bool(self.notes.get("kept"))

    def trial(self) -> dict[str, Any]:
        """For results.json. Without fixed statistics there is no gain to measure."""
        gain, error = self.notes["gain"] or (None, None)
        return {"kept": self.are_kept, "gain": gain, "gain_error": error}

    def _fingerprint(self) -> np.ndarray:
        return network_fingerprint(self.members[0].model.network, self.design.cuts)

    def settings(self, job: Job) -> list[Any]:
        """Not the stated prior."""
        training = job.config.training.model_dump(exclude={"device"})
        return [bool(self.design.statistics), self._fingerprint().astype("f4"), training]

    @torch.no_grad()
    def _measure(self, data: FieldSet, members: list[int], cuts: np.ndarray) -> np.ndarray:
        """Features (n, members, n_cuts, size), averaged over the geometry's `views`."""
        statistics, geometry = self.linear.statistics, self.design.cuts.geometry
        out = np.empty((len(data), len(members), len(cuts), self.members[0].size), np.float32)
        label = "applying the networks" if data.simulated else None
        for part in data.fields.batches(label, np.arange(len(data)), geometry.device):
            x = data.fields.tensor(data.rows[part], geometry.device)
            for j, cut in enumerate(cuts[:, None].repeat(len(part), 1)):
                views, context = (
                    geometry.views(statistics.preprocessed(x, cut)),
                    statistics.context(cut),
                )
                for i, k in enumerate(members):
                    each = [self.members[k].model(None, g, context) for g in views]
                    out[part, i, j] = torch.stack(each).mean(0).cpu().numpy()
        return np.nan_to_num(out)

    def features(self, data: FieldSet, members: list[int]) -> dict[int, np.ndarray]:
        """Each member's standardised features (n, n_cuts, size)."""
        each = self._measure(data, members, self.cuts).swapaxes(0, 1)
        return {k: self.scaling[k](own) for k, own in zip(members, each, strict=True)}

    def trial_estimates(self, simulations: Simulations) -> tuple[np.ndarray, ...]:
        """Uncut summaries of the first fold, without that member's features and with. Then rows."""
        linear, groups, rng = self.linear, simulations.groups, stream(self.design.seed, "trial")
        rows = thin(linear.fitting_rows(simulations), groups, TRIAL_FIELDS, rng)
        data, held = FieldSet(simulations.fields, rows, True), simulations.fold[rows] == 0
        features = self._measure(data, [0], self.cuts[-1:])[:, 0, 0]
        node = len(linear.allowed) - 1
        x = np.hstack([linear.inputs_of(data, [0])(node, 0)[0], Scaling.fit(features)(features)])
        after = linear.regress(simulations, rows[~held], x[~held], node)[0](x[held])
        return linear(data)[held, node], after, rows[held]

    def _gain(self, simulations: Simulations) -> tuple[float, float]:
        """The share by which the first member lowers the errors on its fold, and its error.

        It is that in the parameters or, if larger, in their products that tell modes apart.
        """
        *estimates, rows = self.trial_estimates(simulations)
        linear, truth = self.linear, targets(self.design.frame.standardise(simulations.theta[rows]))
        before, after = (t - truth for t in estimates)
        found, weights, groups = [], simulations.flat_weights[rows], simulations.groups[rows]
        modal = modal_columns(truth + after, truth[:, : linear.d])
        for part in filter(len, [np.arange(linear.d), modal]):
            old, new = before[:, part], after[:, part]
            for errors in (new, (old + new) / 2):
                found.append(mean_and_error(-excess_error(errors, old), weights, groups))
        gain, error = max(found)
        return float(gain), float(error)

    def _train(self, job: Job, files: StageFiles, member: int, longer: int) -> dict[str, Any]:
        self.members[member].longer = longer
        own = replace(job, simulations=job.simulations.without(member, any_prior=True))
        return self.members[member].train(own, files)

    def fit(self, job: Job, files: StageFiles) -> Notes:
        histories, gain, kept, longer = dict[str, Any](), None, True, LONGER
        if self.design.statistics:
            histories = self._train(job, files, 0, 1)
            gain = job.team.mean(self._gain(job.simulations))
            network = self.members[0].model.network
            kept = gain[0] > max(0, network.least_gain - network.benefit_of_doubt * gain[1])
            longer = LONGER if gain[0] > LARGE_GAIN and not job.steps else 1
        for member in range(int(longer == 1), FOLDS) if kept else ():
            histories |= self._train(job, files, member, longer)
        if job.team.leads:
            models = nn.ModuleList(member.model for member in self.members)
            files.write_weights("weights", models if kept else models[:1])
            files.write("part", self._fingerprint())
        if job.team.leads and kept:
            rows = stream(self.design.seed, "scaling").permutation(job.simulations.split.training)
            data = FieldSet(job.simulations.fields, rows[:SCALING_FIELDS], True)
            each = self._measure(data, [*range(FOLDS)], self.cuts).swapaxes(0, 1)
            files.write("scaling", [*map(Scaling.fit, each)])
        return {"histories": dict([*histories.items()][:1]), "gain": gain, "kept": kept}

    def load(self, files: StageFiles) -> None:
        models = nn.ModuleList(member.model for member in self.members)
        files.read_weights("weights", models if self.are_kept else models[:1])
        check_same_part("network", files.read("part", np.ndarray), self._fingerprint(), 1e-3)
        if self.are_kept:
            self.scaling = files.read("scaling", list[Scaling])

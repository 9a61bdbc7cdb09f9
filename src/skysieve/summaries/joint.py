"""The regression on the fixed statistics and all that the networks learned."""

import numpy as np

from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.grouped import mean_and_error
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.thinning import thin
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream
from skysieve.summaries.embedding import Networks
from skysieve.summaries.field_models import FieldModels
from skysieve.summaries.linear import Inputs, LinearCompression
from skysieve.summaries.regression import Regression, excess_error

MAX_FIELDS = 20000


class JointCompression(LinearCompression):
    """It is blended with the `fixed` regression, which a node with no learned features repeats.

    The embedding `networks` serve every node, if they are kept and their trial gained over
    `least_gain`. The field `models` serve the last: every probe, uncut.
    """

    def __init__(
        self,
        fixed: LinearCompression,
        networks: Networks,
        models: FieldModels | None = None,
        least_gain: float = -np.inf,
    ) -> None:
        uses = fixed.uses if fixed.design.statistics else lambda label: False
        super().__init__(fixed.statistics, fixed.coupling, uses)
        self.name, self.fixed, self.least_gain = "joint_projection", fixed, least_gain
        self.networks, self.models = networks, models
        self.inputs += filter(None, [fixed, networks, models])

    @property
    def _uses_networks(self) -> bool:
        gain = self.networks.notes["gain"] or [1.0]
        return self.networks.are_kept and gain[0] > self.least_gain

    def is_needed(self, job: Job) -> bool:
        return self._uses_networks or self.models is not None

    def fitting_rows(self, simulations: Simulations) -> np.ndarray:
        rows, rng = super().fitting_rows(simulations), stream(self.design.seed, "features")
        return thin(rows, simulations.groups, MAX_FIELDS, rng)

    def regress(
        self, simulations: Simulations, rows: np.ndarray, x: np.ndarray, node: int
    ) -> list[Regression]:
        return super().regress(simulations, rows, x, node) if x.size else []

    def inputs_of(self, data: FieldSet, members: list[int]) -> Inputs:
        statistics, z = super().inputs_of(data, members), self.statistics(data)
        features = self.networks.features(data, members) if self._uses_networks else {}
        without = {k: self.fixed.project(z, k) for k in members if self.design.statistics}

        def inputs(node: int, member: int) -> tuple[np.ndarray, *tuple[np.ndarray, ...]]:
            cut = self.networks.cut_of_node[node]
            learned = [features[member][:, cut] * (cut >= 0)] if features else []
            others = [without[member][:, node]] if without else []
            if self.models and node == len(self.allowed) - 1:
                learned.append(self.models.features(data))
                others.append(
                    np.hstack([self.models.refined(data, member), others[0][:, self.d :]])
                )
            return np.hstack([*statistics(node, member), *learned]) if learned else z[
                :, :0
            ], *others

        return inputs

    def fit(self, job: Job, files: StageFiles) -> Notes:  # type: ignore[override]
        """Notes the share by which the uncut out-of-fold errors fall, and its error."""
        super().fit(job, files)
        if not self.design.statistics:
            return {}
        simulations, rows = job.simulations, self.fitting_rows(job.simulations)
        u = self.design.frame.standardise(simulations.theta[rows])
        tables = files.read_table("projected"), self.fixed.stored
        gain = -excess_error(*(table[rows, -1, : self.d] - u for table in tables))
        return {
            "gain": mean_and_error(gain, simulations.flat_weights[rows], simulations.groups[rows])
        }

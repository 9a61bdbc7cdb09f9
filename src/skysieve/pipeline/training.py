"""Every stage of a run, in order."""

from dataclasses import asdict, replace

from skysieve.io.fields import Fields
from skysieve.pipeline.check_stages import CheckStages
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.hybrid_stages import HybridStages
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.likelihood_stages import LikelihoodStages
from skysieve.pipeline.paper import Paper, PaperStages
from skysieve.pipeline.trained import Trained
from skysieve.store.run_folder import RunFolder


def _networks(inputs: Inputs, folder: RunFolder, trained: Trained, fields: Fields) -> list[str]:
    """The stages up to the last that a team shares. Returns the names that later ones need."""
    if isinstance(trained, Paper):
        return [PaperStages(inputs, folder, trained, fields).fit()]
    assert isinstance(trained, Hybrid)
    stages = HybridStages(inputs, folder, trained, fields)
    return [statistics := stages.measure(), stages.compress(statistics)]


def _hybrid(
    inputs: Inputs,
    folder: RunFolder,
    trained: Hybrid,
    fields: Fields,
    statistics: str,
    compressor: str,
) -> list[str]:
    stages = HybridStages(inputs, folder, trained, fields)
    route: str = inputs.config.inference.route
    names = [LikelihoodStages(inputs, folder, trained, fields).update(compressor, route)]
    stages.judge(names[0])
    if baseline := trained.baseline:
        baseline.folders |= {n: p for n, p in trained.folders.items() if n == "leaks"}
        baseline.cached_statistics = trained.cached_statistics
        compressor = HybridStages(inputs, folder, baseline, fields).compress(statistics)
        route = trained.route  # the same, so that the comparison is of the statistics
        names.append(LikelihoodStages(inputs, folder, baseline, fields).update(compressor, route))
    return names


def train(inputs: Inputs, folder: RunFolder, trained: Trained) -> None:
    """Bring every stage up to date, and then commit them together."""
    fields = inputs.team.in_turn(lambda: inputs.source.fields(folder))
    names = _networks(inputs, folder, trained, fields)
    if not inputs.team.leads:
        return
    inputs = replace(inputs, team=inputs.team.alone())
    if isinstance(trained, Paper):
        model = [PaperStages(inputs, folder, trained, fields).judge(*names)]
    else:
        assert isinstance(trained, Hybrid)
        model = _hybrid(inputs, folder, trained, fields, *names)
    CheckStages(inputs, folder, trained, fields).update(model)
    folder.commit(
        design=asdict(inputs.design),
        seed=inputs.config.seed,
        counts=inputs.counts(),
        configuration=inputs.config.model_dump(exclude_none=True),
    )

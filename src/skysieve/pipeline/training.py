"""Every stage of a run, in order."""

from dataclasses import asdict
from importlib.metadata import version

from skysieve import __version__
from skysieve.data.fields import Fields
from skysieve.pipeline.check_stages import CheckStages
from skysieve.pipeline.folder import RunFolder
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.hybrid_stages import HybridStages
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.likelihood_stages import LikelihoodStages
from skysieve.pipeline.paper import Paper, PaperStages
from skysieve.pipeline.trained import Trained

LIBRARIES = ("torch", "zuko", "numpy", "scipy", "pyccl", "emcee")


def _hybrid(inputs: Inputs, folder: RunFolder, trained: Hybrid, fields: Fields) -> list[str]:
    stages = HybridStages(inputs, folder, trained, fields)
    statistics = stages.measure()
    compressor = stages.compress(statistics)
    route: str = inputs.config.inference.route
    names = [LikelihoodStages(inputs, folder, trained, fields).update(compressor, route)]
    stages.judge(names[0])
    if baseline := trained.baseline:
        baseline.folders["statistics"] = trained.folders["statistics"]
        compressor = HybridStages(inputs, folder, baseline, fields, stages).compress(statistics)
        route = trained.route  # the same, so that the comparison is of the statistics
        names.append(LikelihoodStages(inputs, folder, baseline, fields).update(compressor, route))
    return names


def train(inputs: Inputs, folder: RunFolder, trained: Trained) -> None:
    """Bring every stage up to date, and then commit them together."""
    fields = inputs.source.fields(folder)
    if isinstance(trained, Hybrid):
        model = _hybrid(inputs, folder, trained, fields)
    else:
        assert isinstance(trained, Paper)
        model = [PaperStages(inputs, folder, trained, fields).update()]
    CheckStages(inputs, folder, trained, fields).update(model)
    folder.commit(
        design=asdict(inputs.design),
        seed=inputs.config.seed,
        counts=inputs.counts(),
        configuration=inputs.config.model_dump(exclude_none=True),
        versions={"skysieve": __version__} | {name: version(name) for name in LIBRARIES},
    )

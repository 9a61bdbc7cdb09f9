"""The Python face: run or load an analysis, and ask it about fields."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from skysieve.checks.coverage import Coverage
from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.ranks import Verdict
from skysieve.compression.own import Measure
from skysieve.errors import InputError, UntrustedScaleWarning
from skysieve.geometry import Scale
from skysieve.inference.posterior import Posterior
from skysieve.pipeline import assessment
from skysieve.pipeline.config import read_config
from skysieve.pipeline.design import Design, Parts, Simulator
from skysieve.pipeline.folder import MANIFEST, OutputFolder, RunFolder
from skysieve.pipeline.hybrid import EXAMPLES, Hybrid
from skysieve.pipeline.hybrid_stages import HybridStages
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.judgement import Judgement
from skysieve.pipeline.observations import observe
from skysieve.pipeline.paper import Paper, PaperStages
from skysieve.report.outputs import REPORT, RESULTS, publish
from skysieve.storage import read_json, read_record


def _untrained(design: Design, seed: int, parts: Parts, examples: np.ndarray) -> Hybrid | Paper:
    return Paper(design, seed) if design.preset else Hybrid(design, seed, parts, examples)


class Analysis:
    """A trained run. It needs its folder, and never the simulations.

    `fields` are raw, and laid out as the simulations are: an array (n, ...), one field without
    the first axis, or a path. With `together` they show one universe, and give one result.
    Consecutive fields are taken to share a box as in the simulations, unless `groups` (n,) labels
    each field's box.
    """

    def __init__(self, folder: RunFolder, parts: Parts) -> None:
        self._folder, self.path = folder, folder.path
        design = Design(**folder.manifest["design"])
        if design.parts != parts.trained_with:
            call = "".join(f", {name}=my_{name}" for name in design.parts)
            raise InputError(
                f"{folder.path} was trained with {' and '.join(design.parts) or 'no parts'} of "
                f"your own, and code is never stored. Open it with skysieve.load(run{call})."
            )
        examples = np.empty(0)
        if parts.statistics:
            examples = read_record(folder.finished("statistics") / EXAMPLES, np.ndarray)
        self._trained = _untrained(design, folder.manifest["seed"], parts, examples)
        for stage in folder.manifest["stages"]:
            self._trained.load(stage, folder.finished(stage))

    @property
    def names(self) -> list[str]:
        """The inferred parameters, in the order of every array's last axis."""
        return list(self._trained.prior.names)

    @property
    def scales(self) -> np.ndarray:
        """The ladder (n_scales,)."""
        return self._trained.cuts.ladder.copy()

    @property
    def results(self) -> dict[str, Any]:
        """The run's results.json."""
        return dict(read_json(self.path / RESULTS))

    @property
    def calibration_rows(self) -> np.ndarray:
        """The rows of the simulated fields that nothing was fitted on."""
        return self._trained.held_out.rows.copy()

    def _judge(self, fields: Any, together: bool, groups: Any) -> Judgement:
        if groups is not None and not together:
            raise InputError("`groups` has no effect on fields judged alone. Add together=True.")
        return Judgement(
            self._trained, observe(self._trained.design, fields, None, together, groups)
        )

    def check(self, fields: Any, together: bool = False, groups: Any = None) -> Verdict:
        """Down to which scale the simulations describe each field."""
        return self._judge(fields, together, groups).verdict

    def explain(self, fields: Any, together: bool = False, groups: Any = None) -> Diagnosis:
        """Which statistics of one field, or of several together, are off, and where on the map."""
        judgement = self._judge(fields, together, groups)
        if (n := len(judgement.verdict.p_value)) > 1:
            raise InputError(f"explain takes one field, or several with together=True, not {n}.")
        return judgement.diagnose(0)

    def posterior(
        self, fields: Any, scale: Scale | None = None, together: bool = False, groups: Any = None
    ) -> Posterior:
        """Each field's posterior, from nothing finer than `scale`, or else than its trusted scale.

        `scale` is any number in the geometry's range, `inf`, or a scale or "off" for each probe.
        One beyond the trusted scale gives an `UntrustedScaleWarning`, and sets `trusted` to False.
        """
        cuts = self._trained.cuts
        asked = None if scale is None else cuts.parse(scale)
        judgement = self._judge(fields, together, groups)
        limit = judgement.verdict.trusted_scale
        if asked is None and not limit.all():
            raise InputError(
                f"No scale is trusted for {_which(limit == 0)}: the simulations fail even at "
                f"{cuts.describe(cuts.ladder[0])}. To get a posterior anyway, ask for a scale, "
                f"as in posterior(fields, scale={cuts.ladder[0]:g})."
            )
        cut = np.ones((len(limit), len(cuts.probes))) * (limit[:, None] if asked is None else asked)
        posterior = judgement.posterior(cut)
        posterior.trusted = cut.max(1) <= limit
        if not posterior.trusted.all():
            warnings.warn(
                f"This scale is not trusted for {_which(~posterior.trusted)}, so the posterior "
                "may be biased. See Analysis.check.",
                UntrustedScaleWarning,
                stacklevel=2,
            )
        return posterior

    def coverage(self, parameters: list[str] | None = None) -> Coverage:
        """Coverage on the held-out simulations, of all the parameters or of those named."""
        return assessment.coverage(self._trained, parameters)

    def examine(
        self,
        fields: Any,
        parameters: Any = None,
        reference: Any = None,
        together: bool = False,
        groups: Any = None,
    ) -> assessment.Finding:
        """All that the report says of an observation. `skysieve.figures` draws it.

        `parameters` are the true ones: a table's path, or an array in the order of `names`.
        `reference` are faithful fields at the same fixed parameters, to rank a suite against.
        """
        against = None if reference is None else ("reference", self._judge(reference, False, None))
        observed = observe(self._trained.design, fields, parameters, together, groups)
        subset = self._folder.manifest["configuration"]["coverage"].get("parameters")
        return assessment.examine(Judgement(self._trained, observed), against, subset)

    def apply(
        self,
        fields: Any,
        out: str | Path,
        name: str = "observation",
        parameters: Any = None,
        together: bool = False,
        groups: Any = None,
    ) -> dict[str, Any]:
        """Write the report, results and chains for new fields into `out`. Returns the results."""
        folder = OutputFolder(Path(out))
        observed = observe(self._trained.design, fields, parameters, together, groups)
        with folder.locked():
            return publish(self._trained, self._folder, {name: observed}, None, folder)


def _which(chosen: np.ndarray) -> str:
    if len(chosen) == 1:
        return "this observation"
    return f"{chosen.sum()} of {len(chosen)} fields (the first is field {chosen.argmax()})"


def run(
    config: str | Path,
    out: str | Path,
    *,
    statistics: Measure | None = None,
    network: nn.Module | Callable[[], nn.Module] | None = None,
    simulator: Simulator | None = None,
) -> Analysis:
    """Run every stage of the TOML file `config` in the folder `out`, and write the report.

    A rerun resumes, and redoes only what an edit outdated. Three parts may be your own:
    `statistics(field)` gives numbers that join the fixed statistics; `network` is a torch module,
    or a function that builds one, from preprocessed fields to features; and
    `simulator(parameters, rng)` gives one field, for `kind = "function"`.
    """
    settings, folder = read_config(Path(config)), RunFolder(Path(out))
    folder.check_free([REPORT, RESULTS])
    parts = Parts(statistics, network, simulator)
    inputs = Inputs.open(settings, Path(config).parent, parts)
    examples = inputs.source.examples() if statistics else np.empty(0)
    trained = _untrained(inputs.design, settings.seed, parts, examples)
    with folder.locked():
        if isinstance(trained, Paper):
            PaperStages(inputs, folder, trained).run()
        else:
            HybridStages(inputs, folder, trained).run()
        publish(trained, folder, inputs.observations, settings.comparison.reference, folder)
        return load(out, statistics=statistics, network=network)


def load(
    path: str | Path,
    *,
    statistics: Measure | None = None,
    network: nn.Module | Callable[[], nn.Module] | None = None,
) -> Analysis:
    """Open a finished run. One that was trained with your own parts needs them again."""
    if not (Path(path) / MANIFEST).is_file():
        raise InputError(f"{path} is not a skysieve run: it has no {MANIFEST}.")
    folder = RunFolder(Path(path))
    if "stages" not in folder.manifest:
        raise InputError(f"{path} has not finished training. Run it again to resume.")
    return Analysis(folder, Parts(statistics, network))

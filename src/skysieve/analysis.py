"""The Python face: run or load an analysis, and ask it about fields."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.checks.coverage import Coverage
from skysieve.checks.ranks import Verdict
from skysieve.errors import InputError, UntrustedScaleWarning
from skysieve.geometry import Scale
from skysieve.inference.posterior import Posterior
from skysieve.pipeline import assessment
from skysieve.pipeline.config import read_config
from skysieve.pipeline.design import Design
from skysieve.pipeline.folder import MANIFEST, OutputFolder, RunFolder
from skysieve.pipeline.inputs import Inputs, observe
from skysieve.pipeline.stages import Stages
from skysieve.pipeline.trained import Trained
from skysieve.report.outputs import REPORT, RESULTS, publish
from skysieve.storage import read_json


class Analysis:
    """A trained run. It needs its folder, and never the simulations.

    `fields` are raw, and laid out as the simulations are: an array (n, ...), one field without
    the first axis, or a path.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.path = folder, folder.path
        self._trained = Trained(Design(**folder.manifest["design"]), folder.manifest["seed"])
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
        return self._trained.tests.held_out.rows.copy()

    def check(self, fields: Any, together: bool = False) -> Verdict:
        """Down to which scale the simulations describe each field."""
        observed = observe(self._trained.design, fields, together=together)
        return self._trained.verdict(self._trained.measure(observed.fields))

    def posterior(
        self, fields: Any, scale: Scale | None = None, together: bool = False
    ) -> Posterior:
        """Each field's posterior, from nothing finer than `scale`, or else than its trusted scale.

        `scale` is any number in the geometry's range, `inf`, or a scale or "off" for each probe.
        One beyond the trusted scale gives an `UntrustedScaleWarning`, and sets `trusted` to False.
        """
        trained, cuts = self._trained, self._trained.cuts
        asked = None if scale is None else cuts.parse(scale)
        opened = observe(trained.design, fields, together=together).fields
        measured = trained.measure(opened)
        limit = trained.verdict(measured).trusted_scale
        if asked is None and not limit.all():
            raise InputError(
                f"No scale is trusted for {_which(limit == 0)}: the simulations fail even at "
                f"{cuts.describe(cuts.ladder[0])}. To get a posterior anyway, ask for a scale, "
                f"as in posterior(fields, scale={cuts.ladder[0]:g})."
            )
        shape = (len(limit), len(cuts.probes))
        cut = np.broadcast_to(limit[:, None] if asked is None else asked, shape)
        t = trained.summarise(opened, np.arange(len(opened)), measured.projected, cut[:, None])
        posterior = trained.posterior(t[:, 0], cut)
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
        return assessment.coverage(self._trained, self._trained.tests.held_out, parameters)

    def apply(
        self,
        fields: Any,
        out: str | Path,
        name: str = "observation",
        parameters: str | Path | None = None,
        together: bool = False,
    ) -> dict[str, Any]:
        """Write the report, results and chains for new fields into `out`. Returns the results."""
        folder = OutputFolder(Path(out))
        table = Path(parameters) if parameters else None
        observed = observe(self._trained.design, fields, table, together)
        with folder.locked():
            return publish(self._trained, self._folder, {name: observed}, folder)


def _which(chosen: np.ndarray) -> str:
    if len(chosen) == 1:
        return "this field"
    return f"{chosen.sum()} of {len(chosen)} fields (the first is field {chosen.argmax()})"


def run(config: str | Path, out: str | Path) -> Analysis:
    """Run every stage of the TOML file `config` in the folder `out`, and write the report.

    A rerun resumes, and redoes only what an edit outdated.
    """
    settings, folder = read_config(Path(config)), RunFolder(Path(out))
    folder.check_free([REPORT, RESULTS])
    inputs = Inputs.open(settings, Path(config).parent)
    with folder.locked():
        stages = Stages(inputs, folder)
        stages.run()
        publish(stages.trained, folder, inputs.observations, folder)
        return load(out)


def load(path: str | Path) -> Analysis:
    """Open a finished run."""
    if not (Path(path) / MANIFEST).is_file():
        raise InputError(f"{path} is not a skysieve run: it has no {MANIFEST}.")
    folder = RunFolder(Path(path))
    if "stages" not in folder.manifest:
        raise InputError(f"{path} has not finished training. Run it again to resume.")
    return Analysis(folder)

"""The configuration: one typed tree, read from TOML. Paths in it are relative to its file."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from skysieve.config.cluster import Cluster
from skysieve.config.priors import MAX_PARAMETERS, Experiment, PriorEntry
from skysieve.config.sections import Files, Finite, Location, Name, Positive, Section
from skysieve.config.survey import AnyCatalogue, MapFile, Ordering, SurveySimulations
from skysieve.errors import suggest
from skysieve.geometry.cuts import length_in
from skysieve.parameters.priors import Marginal

MAX_CONTAMINATIONS = 32
MAX_MOCKS, MAX_WIDTH = 1000, 10
DES_PAPER = "des-paper"

Label = Annotated[
    str,
    Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f#!]*$"),
    AfterValidator(lambda label: label.strip().strip("$") or label),
]


def _scale(k: Any) -> Any:
    if k in ("inf", "off"):
        return math.inf if k == "inf" else k
    if isinstance(k, bool) or not isinstance(k, int | float):
        length_in(k if isinstance(k, str) else repr(k))
    return k if isinstance(k, str) else float(str(k))  # too large an integer becomes inf


def _cut(cut: Any) -> Any:
    return {name: _scale(k) for name, k in cut.items()} if isinstance(cut, dict) else _scale(cut)


def _width(value: Any) -> Any:
    if not isinstance(value, bool) and not (
        isinstance(value, int | float) and 0 < value <= MAX_WIDTH
    ):
        raise ValueError(f"give a width above 0 and up to {MAX_WIDTH}, or false, not {value!r}")
    return value


Switch = Annotated[bool | float | None, BeforeValidator(_width)]
Width = Annotated[bool | float, BeforeValidator(_width)]
Rung = Annotated[float | str, BeforeValidator(_scale)]
Cut = Annotated[float | str | dict[str, float | str], BeforeValidator(_cut)]


class Arrays(Section):
    """Fields in your own files."""

    kind: Literal["arrays"]
    fields: Files
    """Raw values `(n, ...)` or `(n, channels, ...)`, in any unit, real dtype and byte order."""
    parameters: Location
    """A table of named columns. `n / rows` consecutive fields belong to each row."""
    columns: list[Name] | None = None
    """The names of the columns, if `parameters` is an array file."""
    groups: Location | None = None
    """Which fields share a box: a column of `parameters`, or a file with a label for each field or
    row. By default they are found from the table."""
    realisations: bool | None = None
    """Whether the second axis of `fields` counts realisations, and not channels. By default it does
    if the table has a row for each pair; otherwise, three or more channels that look alike are
    refused."""
    noise: Positive | None = None
    """The standard deviation of white noise to add to each simulated value."""
    check_independence: bool = True
    """Whether to refuse different simulations whose fields seem to share their random phases."""


class Camels(Section):
    """The CAMELS Multifield Dataset. It supplies the geometry and the priors."""

    kind: Literal["camels"]
    folder: str
    """As downloaded. Up to three levels of subfolders are searched."""
    suite: Name
    """Astrid, IllustrisTNG, SIMBA, Nbody_Astrid, ..."""
    set: Name = "LH"
    """The suite's set of simulations."""
    fields: Annotated[
        list[Name], BeforeValidator(lambda x: [x] if isinstance(x, str) else x), Field(min_length=1)
    ]
    """Such as Mtot or Mgas. Each is a channel."""
    grid: Annotated[int, Field(ge=1)] | None = None
    """Read the 3-D grids with this many cells on a side, in place of the maps."""
    redshift: Finite = 0.0
    """As in the files' names."""
    check_independence: bool = True
    """Whether to refuse different simulations whose fields seem to share their random phases."""


class Function(Section):
    """Fields from the `simulator` that is given to `skysieve.run`."""

    kind: Literal["function"]
    n: int = Field(ge=1, le=10**7)
    """The number of simulations."""
    check_independence: bool = True
    """Whether to refuse different simulations whose fields seem to share their random phases."""


class LognormalBoxes(Section):
    """The built-in slabs of matter. They supply the geometry and the priors."""

    kind: Literal["lognormal"]
    n: int = Field(1500, ge=1, le=10**6)
    """The number of simulations."""
    pixels: int = 128
    """On a side, within the limits of a box."""
    side_mpc_h: float = Field(100.0, ge=5, le=5000)
    """The slab's side."""
    depth_mpc_h: float = Field(200.0, ge=5, le=1000)
    """The depth that is projected."""
    baryons: Finite = 0.0
    """Suppresses P(k) by exp(-0.18 `baryons` k^2 / (k^2 + 1.6^2)). It is 0 to 4: 1 is near BAHAMAS,
    and 2.5 near Illustris."""


class BoxGeometry(Section):
    """Periodic squares or cubes. A scale is k in h/Mpc."""

    kind: Literal["box"]
    side_mpc_h: Positive
    """The box's comoving side."""
    dimensions: Literal[2, 3] = 2
    """2 for maps, and 3 for cubes."""


class PatchGeometry(Section):
    """Flat, rectangular pieces of sky. A scale is a multipole."""

    kind: Literal["patch"]
    pixel_arcmin: Positive
    """A pixel's side. A header that states another is refused."""
    mask: Location | None = None
    """An image that is 1 where the sky is observed, and 0 elsewhere."""


class VectorGeometry(Section):
    """Spectra, profiles and the like."""

    kind: Literal["vector"]
    entry_scales: Location | None = None
    """A file with a positive number for each entry, larger for finer. A cut keeps the entries at or
    below it."""


class SphereGeometry(Section):
    """HEALPix maps. A scale is a multipole, or a comoving length."""

    kind: Literal["sphere"]
    ordering: Ordering | None = None
    """Needed for bare arrays. A FITS file gives its own."""
    mask: MapFile | None = None
    """1 where observed, at the maps' nside."""
    distances_mpc_h: list[Positive] | None = None
    """The comoving distance of each channel, for cuts that are lengths."""


AnyGeometry = BoxGeometry | PatchGeometry | SphereGeometry | VectorGeometry


class Scales(Section):
    """Where the fields are cut."""

    ladder: Annotated[list[Rung], Field(min_length=1)] | None = None
    """The scales that get a verdict: numbers, `inf`, or on the sphere lengths such as `"32 Mpc/h"`.
    By default, octaves up to the resolution, and `inf`."""
    l_min: Annotated[int, Field(ge=0)] | None = None
    """On the sphere, every cut removes the mean and the multipoles below this. By default it is 30
    for a survey from nside 32, and else 0."""
    cut: Cut | None = None
    """The one cut of `des-paper` on the sphere: a length, a last multipole or `"off"`, for all
    probes or by name. By default a survey has the paper's."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    """There, the share of the power that the beam leaves at the last multipole. By default,
    0.01."""


class Compression(Section):
    """The compressor's two halves. At least one must be on."""

    statistics: bool | Literal["own"] = True
    """Whether the fixed statistics inform the posterior. With `"own"`, only those that you give to
    `skysieve.run` do. The verdict tests them all."""
    network: bool = True
    """Whether a network is trained on the fields."""

    @model_validator(mode="after")
    def _not_neither(self) -> Self:
        if not (self.statistics or self.network):
            raise ValueError("statistics and network cannot both be false")
        return self


class Training(Section):
    """How long the networks train, and where."""

    steps: Annotated[int, Field(ge=1, le=10**8)] | None = None
    """The most steps of each phase of training. By default it grows with the data."""
    batch: Annotated[int, Field(ge=2, le=4096)] | None = None
    """Fields in a step of the network. By default 32 maps, or fewer large ones, or 256 vectors. A
    preset has its paper's."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`"auto"` takes a CUDA GPU if torch finds one."""
    precision: Literal["auto", "float32"] = "auto"
    """`"auto"` lets a preset's network learn in lower precision, on hardware that has it."""


class CoverageTest(Section):
    """The test of the posteriors on held-out simulations."""

    parameters: Annotated[list[str], Field(min_length=1)] | None = None
    """Those that coverage, and a suite's bias, are tested on. By default, all."""
    simulations: Annotated[int, Field(ge=1)] | None = None
    """How many to set aside for calibration and coverage, up to half. By default none are: the run
    is cross-fitted, so that every simulation trains and calibrates."""


class Inference(Section):
    """How a single field gets its posterior."""

    route: Literal["auto", "flow", "likelihood"] = "auto"
    """`"auto"` takes NPE (`"flow"`) where that is valid, and validates about as well as NLE."""


class ValidationTests(Section):
    """What the checks measure."""

    plane: Annotated[list[str], Field(min_length=1)] | None = None
    """The parameters, inferred or derived, in which shifts and figures of merit are measured. By
    default all the inferred ones, or for a survey Omega_m and S_8."""
    two_point: bool = True
    """Whether maps get a two-point baseline."""


class Contaminated(Section):
    """Mocks with a known systematic. Give `fields` and `reference`, or a survey's `mock`."""

    fields: Files | None = None
    """The mocks with the systematic."""
    reference: Files | None = None
    """Their clean twins, in the same order."""
    groups: Location | None = None
    """A file with a number for each field's box."""
    mock: str | None = None
    """The survey's contamination to draw at the fiducial point, as `NAME` or `NAME=STRENGTH`."""
    n: Annotated[int, Field(ge=2, le=MAX_MOCKS)] | None = None
    """How many twins of `mock` to draw. By default, 32."""
    detect: bool | None = None
    """Whether the verdict also looks for it, with a matched filter. By default, only for a
    `mock`."""
    width: Width = True
    """The width of the normal prior on its amplitude, which is 1 in these mocks. `true` is 2. With
    `false` it is not marginalised, and only limits the cut."""

    @property
    def looked_for(self) -> bool:
        """A filter takes half the twins, so the default is for those that can be drawn at will."""
        return bool(self.mock) if self.detect is None else self.detect

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        files = [self.fields, self.reference]
        if any([*files, self.groups]) if self.mock else (not all(files) or self.n):
            raise ValueError("give `fields` and `reference`, or for a survey a `mock` and its `n`")
        return self


class MarginalisedSystematics(Section):
    """The built-in systematics. Each takes its prior's width, `true` or `false`."""

    builtin: bool = True
    """Whether those that are not named here are marginalised."""
    power: Switch = None
    """A smooth change of the log power, or of a vector's log entries, at the finest scale. By
    default 0.14 for maps, and 0.2 for vectors."""
    noise: Switch = None
    """For maps, extra noise, in units of the map's standard deviation. By default 0.06."""
    peaks: Switch = None
    """For maps, a change of the densest regions, as its r.m.s. over the map's. By default 0.07."""
    trend: Switch = None
    """For vectors, a smooth shift at the finest scale, in units of each entry's scatter over the
    simulations. By default 0.2."""


class Observation(Section):
    """It is judged, fitted and shown in the report. Give one of `fields`, `suite` and `mock`."""

    fields: Files | None = None
    """One field or several, laid out as the simulations are. Each is judged alone."""
    parameters: Location | None = None
    """A table of the true values, as for the simulations."""
    columns: list[Name] | None = None
    """The names of the columns, if `parameters` is an array file."""
    suite: Name | None = None
    """With `kind = "camels"`, a suite in the same folder."""
    set: Name | None = None
    """That suite's set. By default, CV."""
    together: bool = False
    """Whether the fields show one universe, and so get one verdict and one posterior."""
    groups: Location | None = None
    """A file with a number for each field's box. By default, consecutive fields share one as in the
    simulations."""
    blind: bool = False
    """Whether its parameters are hidden until `skysieve unblind`."""
    mock: str | None = None
    """With `kind = "survey"`, a mock at the fiducial point: `"clean"`, or a contamination."""
    n: Annotated[int, Field(ge=1, le=MAX_MOCKS)] | None = None
    """How many of `mock` to draw. By default, 1."""
    at: dict[Name, Finite] = {}
    """Parameters in which `mock` leaves the fiducial point, as in `{ w = -0.8 }`."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if [self.fields, self.suite, self.mock].count(None) != 2:
            raise ValueError("give either `fields`, or a CAMELS `suite`, or a survey's `mock`")
        if (self.parameters or self.groups) if self.mock else (self.n or self.at):
            raise ValueError("a `mock` takes `n` and `at`, in place of parameters and groups")
        if self.suite is None and self.set is not None:
            raise ValueError("`set` goes with `suite`")
        if self.suite is not None and (self.parameters or self.groups):
            raise ValueError("a CAMELS suite brings its own parameters and groups")
        if self.columns and not self.parameters:
            raise ValueError("`columns` goes with `parameters`")
        if self.blind and (self.parameters or self.suite or self.mock):
            raise ValueError("fields whose true parameters are known cannot be `blind`")
        return self


class Comparison(Section):
    """What suites are ranked against."""

    reference: Name | None = None
    """An observation to rank suites at fixed parameters against. By default, the held-out
    simulations."""


class Config(Section):
    """An analysis."""

    seed: int = Field(0, ge=0)
    """Every random stream derives from it."""
    preset: Literal["camels-paper", "camels-paper-unsmoothed", "des-paper"] | None = None
    """A paper's recipe, in place of the defaults."""
    simulations: Annotated[
        Arrays | Camels | LognormalBoxes | Function | SurveySimulations, Field(discriminator="kind")
    ]
    """Where the simulated fields come from."""
    catalogue: Annotated[AnyCatalogue, Field(discriminator="kind")] | None = None
    """The galaxies that `skysieve maps` turns into a survey's maps."""
    geometry: Annotated[AnyGeometry, Field(discriminator="kind")] | None = None
    """What a scale is. It is required for `arrays` and `function`; other kinds supply it."""
    priors: dict[Name, PriorEntry] = Field({}, max_length=MAX_PARAMETERS)
    """What is inferred or fixed, in order, and any priors on derived parameters. It is required for
    `arrays` and `function`."""
    marginalised: dict[Name, PriorEntry] = Field({}, max_length=MAX_PARAMETERS)
    """Priors of other parameters. By default they are marginalised as they were simulated."""
    constraints: dict[Name, str] = Field({}, max_length=MAX_PARAMETERS)
    """Inequalities that cut off parts of the priors."""
    derived: dict[Name, str] = Field({}, max_length=MAX_PARAMETERS)
    """Formulas of the inferred parameters."""
    external: dict[Name, Experiment] = Field({}, max_length=16)
    """Other experiments, which the quoted posterior is combined with."""
    labels: dict[Name, Label] = {}
    """LaTeX for figures and tables, without `#` or `!`. By default it is guessed from the name."""
    probes: dict[Name, Annotated[list[int], Field(min_length=1)]] = Field({}, max_length=8)
    """Groups of channels, which count from 0. Each can have its own cut and verdict. By default
    there is one."""
    scales: Scales = Scales()
    """Where the fields are cut."""
    compression: Compression = Compression()
    """What summarises a field."""
    training: Training = Training()
    """How long the networks train, and where."""
    cluster: Cluster = Cluster()
    """Where simulations and statistics are computed."""
    coverage: CoverageTest = CoverageTest()
    """The test of the posteriors."""
    inference: Inference = Inference()
    """The route to the posterior."""
    validation: ValidationTests = ValidationTests()
    """The plane of shifts, and the baseline."""
    observations: dict[Name, Observation] = {}
    """The data to judge and fit."""
    contaminations: dict[Name, Contaminated] = Field({}, max_length=MAX_CONTAMINATIONS)
    """Mocks with known systematics. They are marginalised, and limit the default cut."""
    systematics: MarginalisedSystematics = MarginalisedSystematics()
    """What the default posterior allows the simulations to lack."""
    comparison: Comparison = Comparison()
    """What suites are ranked against."""

    @property
    def fixed(self) -> dict[str, float]:
        return {name: e.fixed for name, e in self.priors.items() if e.fixed is not None}

    @property
    def marginals(self) -> dict[str, Marginal]:
        """The priors of the parameters that are neither fixed nor derived."""
        others = {*self.fixed, *self.derived}
        return {name: e.marginal() for name, e in self.priors.items() if name not in others}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if isinstance(self.simulations, Arrays | Function):
            if self.geometry is None:
                raise ValueError(
                    '[geometry] is missing. Its kind is "box", "patch", "sphere" or "vector".'
                )
            if not self.marginals:
                problem = "leaves nothing free" if self.priors else "is missing"
                raise ValueError(f"[priors] {problem}. List each parameter to infer.")
        elif self.geometry is not None:
            raise ValueError(
                f"{self.simulations.kind} simulations supply their own geometry: remove [geometry]."
            )
        if self.catalogue and not isinstance(self.simulations, SurveySimulations):
            raise ValueError('[catalogue] needs simulations of kind = "survey".')
        if both := self.priors.keys() & self.marginalised.keys():
            raise ValueError(f"{min(both)!r} is under both [priors] and [marginalised].")
        for name in (name for name, e in self.marginalised.items() if e.fixed is not None):
            raise ValueError(f"marginalised.{name} is fixed. List it under [priors].")
        if both := self.fixed.keys() & self.derived.keys():
            raise ValueError(
                f"{min(both)!r} is derived, and cannot be fixed. Give it a narrow prior."
            )
        for name, entry in self.observations.items():
            if entry.suite is not None and not isinstance(self.simulations, Camels):
                raise ValueError(f'observations.{name}: `suite` needs kind = "camels".')
        survey = isinstance(self.simulations, SurveySimulations)
        entries: list[Any] = [*self.observations.values(), *self.contaminations.values()]
        if not survey and any(entry.mock for entry in entries):
            raise ValueError('A `mock` needs simulations of kind = "survey".')
        sphere, scales = survey or isinstance(self.geometry, SphereGeometry), self.scales
        if scales.l_min is not None and not sphere:
            raise ValueError("scales.l_min is for the sphere.")
        if (scales.cut is not None or scales.threshold) and not (
            sphere and self.preset == DES_PAPER
        ):
            raise ValueError(f"scales.cut and threshold are for {DES_PAPER} on the sphere.")
        if (name := self.comparison.reference or "") and name not in self.observations:
            known = suggest(name, self.observations)
            raise ValueError(f"comparison.reference: there is no observation {name!r}. {known}")
        if both := self.derived.keys() & self.marginalised.keys():
            raise ValueError(f"{min(both)!r} is under both [derived] and [marginalised].")
        fixed = {"[inference]": self.inference != Inference()}
        fixed["[systematics]"] = self.systematics.model_dump(exclude_none=True).keys() > {"builtin"}
        if self.preset == DES_PAPER and sphere:
            fixed["scales.ladder"] = bool(scales.ladder)
            fixed["[compression]"] = self.compression != Compression()
        if self.preset != DES_PAPER:
            fixed |= {
                "[probes]": bool(self.probes),
                "[compression]": self.compression != Compression(),
                "[constraints]": bool(self.constraints),
                "`detect`": any(entry.detect for entry in self.contaminations.values()),
                "coverage.simulations": bool(self.coverage.simulations),
            }
        for section, given in fixed.items():
            if self.preset and given:
                raise ValueError(f"{self.preset} does not support {section}: remove one of them.")
        return self

"""The configuration: one typed tree, read from TOML. Paths in it are relative to its file."""

import math
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from skysieve.data.cells import read_text
from skysieve.errors import InputError, suggest
from skysieve.geometry.cuts import length_in
from skysieve.inference.priors import Marginal
from skysieve.pipeline.survey_config import AnyCatalogue, MapFile, Ordering, SurveySimulations
from skysieve.sections import Finite, Name, Pair, Positive, Section
from skysieve.workers.cluster_config import Cluster

MAX_PARAMETERS, MAX_CONTAMINATIONS = 64, 32
MAX_MOCKS = 1000
DES_PAPER = "des-paper"

Label = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f#!]*$")]


def _scale(k: Any) -> Any:
    if k in ("inf", "off"):
        return math.inf if k == "inf" else k
    if isinstance(k, bool) or not isinstance(k, int | float):
        length_in(k if isinstance(k, str) else repr(k))
    return k if isinstance(k, str) else float(str(k))  # too large an integer becomes inf


def _cut(cut: Any) -> Any:
    return {name: _scale(k) for name, k in cut.items()} if isinstance(cut, dict) else _scale(cut)


Rung = Annotated[float | str, BeforeValidator(_scale)]
Cut = Annotated[float | str | dict[str, float | str], BeforeValidator(_cut)]


class Arrays(Section):
    kind: Literal["arrays"]
    fields: str
    parameters: str
    columns: list[Name] | None = None
    noise: Positive | None = None


class Camels(Section):
    kind: Literal["camels"]
    folder: str
    suite: Name
    set: Name = "LH"
    fields: Annotated[
        list[Name], BeforeValidator(lambda x: [x] if isinstance(x, str) else x), Field(min_length=1)
    ]
    grid: Annotated[int, Field(ge=1)] | None = None
    redshift: Finite = 0.0


class Function(Section):
    kind: Literal["function"]
    n: int = Field(ge=1, le=10**7)


class LognormalBoxes(Section):
    kind: Literal["lognormal"]
    n: int = Field(1500, ge=1, le=10**6)
    pixels: int = 128
    side_mpc_h: float = Field(100.0, ge=5, le=5000)
    depth_mpc_h: float = Field(200.0, ge=5, le=1000)
    baryons: Finite = 0.0


class BoxGeometry(Section):
    kind: Literal["box"]
    side_mpc_h: Positive
    dimensions: Literal[2, 3] = 2


class PatchGeometry(Section):
    kind: Literal["patch"]
    pixel_arcmin: Positive
    mask: str | None = None


class VectorGeometry(Section):
    kind: Literal["vector"]
    entry_scales: str | None = None


class SphereGeometry(Section):
    kind: Literal["sphere"]
    ordering: Ordering | None = None
    mask: MapFile | None = None
    distances_mpc_h: list[Positive] | None = None


AnyGeometry = BoxGeometry | PatchGeometry | SphereGeometry | VectorGeometry


class PriorEntry(Section):
    uniform: Pair | None = None
    log_uniform: Pair | None = None
    normal: Pair | None = None

    @model_validator(mode="after")
    def _one_valid_kind(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give exactly one of uniform, log_uniform and normal")
        m = self.marginal()
        if m.kind == "normal" and m.b <= 0:
            raise ValueError(f"normal is [mean, sigma], and sigma must be positive, not {m.b:g}")
        if m.kind != "normal" and m.a >= m.b:
            raise ValueError(f"{m.kind} is [low, high], but {m.a:g} is not below {m.b:g}")
        if m.kind == "log_uniform" and m.a <= 0:
            raise ValueError(f"log_uniform needs positive limits, not {m.a:g}")
        return self

    def marginal(self) -> Marginal:
        kinds: dict[Any, list[float]] = self.model_dump(exclude_none=True)
        kind, (a, b) = kinds.popitem()
        return Marginal(kind, a, b)


class Scales(Section):
    ladder: Annotated[list[Rung], Field(min_length=1)] | None = None
    l_min: Annotated[int, Field(ge=0)] | None = None
    cut: Cut | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None


class Compression(Section):
    statistics: bool = True
    network: bool = True

    @model_validator(mode="after")
    def _not_neither(self) -> Self:
        if not (self.statistics or self.network):
            raise ValueError("statistics and network cannot both be false")
        return self


class Training(Section):
    steps: Annotated[int, Field(ge=1, le=10**8)] | None = None
    batch: Annotated[int, Field(ge=2, le=4096)] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32"] = "auto"


class CoverageTest(Section):
    parameters: Annotated[list[str], Field(min_length=1)] | None = None
    simulations: Annotated[int, Field(ge=1)] | None = None


class Inference(Section):
    route: Literal["auto", "flow", "likelihood"] = "auto"


class ValidationTests(Section):
    plane: Annotated[list[str], Field(min_length=1)] | None = None
    two_point: bool = True


class Contaminated(Section):
    fields: str | None = None
    reference: str | None = None
    groups: str | None = None
    mock: str | None = None
    n: Annotated[int, Field(ge=2, le=MAX_MOCKS)] | None = None
    detect: bool | None = None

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


class Observation(Section):
    fields: str | None = None
    parameters: str | None = None
    columns: list[Name] | None = None
    suite: Name | None = None
    set: Name | None = None
    together: bool = False
    groups: str | None = None
    blind: bool = False
    mock: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_MOCKS)] | None = None
    at: dict[Name, Finite] = {}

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
    reference: Name | None = None


class PriorChange(Section):
    """What `Analysis.posterior` takes in place of the run's own."""

    priors: dict[Name, PriorEntry] = {}
    constraints: dict[Name, str] = Field({}, max_length=MAX_PARAMETERS)


class Config(Section):
    seed: int = Field(0, ge=0)
    preset: Literal["camels-paper", "camels-paper-unsmoothed", "des-paper"] | None = None
    simulations: Annotated[
        Arrays | Camels | LognormalBoxes | Function | SurveySimulations, Field(discriminator="kind")
    ]
    catalogue: Annotated[AnyCatalogue, Field(discriminator="kind")] | None = None
    geometry: Annotated[AnyGeometry, Field(discriminator="kind")] | None = None
    priors: dict[Name, PriorEntry] = Field({}, max_length=MAX_PARAMETERS)
    marginalised: dict[Name, PriorEntry] = Field({}, max_length=MAX_PARAMETERS)
    constraints: dict[Name, str] = Field({}, max_length=MAX_PARAMETERS)
    derived: dict[Name, str] = Field({}, max_length=MAX_PARAMETERS)
    labels: dict[Name, Label] = {}
    probes: dict[Name, Annotated[list[int], Field(min_length=1)]] = Field({}, max_length=8)
    scales: Scales = Scales()
    compression: Compression = Compression()
    training: Training = Training()
    cluster: Cluster = Cluster()
    coverage: CoverageTest = CoverageTest()
    inference: Inference = Inference()
    validation: ValidationTests = ValidationTests()
    observations: dict[Name, Observation] = {}
    contaminations: dict[Name, Contaminated] = Field({}, max_length=MAX_CONTAMINATIONS)
    comparison: Comparison = Comparison()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if isinstance(self.simulations, Arrays | Function):
            if self.geometry is None:
                raise ValueError(
                    '[geometry] is missing. Its kind is "box", "patch", "sphere" or "vector".'
                )
            if not self.priors:
                raise ValueError("[priors] is missing. List each parameter to infer.")
        elif self.geometry is not None:
            raise ValueError(
                f"{self.simulations.kind} simulations supply their own geometry: remove [geometry]."
            )
        if self.catalogue and not isinstance(self.simulations, SurveySimulations):
            raise ValueError('[catalogue] needs simulations of kind = "survey".')
        if both := self.priors.keys() & self.marginalised.keys():
            raise ValueError(f"{min(both)!r} is under both [priors] and [marginalised].")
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
                raise ValueError(f"{self.preset} has no place for {section}: remove one of them.")
        return self


S = TypeVar("S", bound=Section)


def _explain(error: Any) -> str:
    where = [str(part) for part in error["loc"]]
    if where[:1] in (["simulations"], ["geometry"], ["catalogue"]):
        del where[1:2]  # the kind, which pydantic adds to the path
    if where[1:2] == ["shells"]:
        del where[2:3]
    match error["type"]:
        case "value_error":
            message = str(error["ctx"]["error"])
        case "missing":
            message = "this key is required"
        case "union_tag_not_found":
            message = "the key 'kind' is required"
        case "union_tag_invalid":
            kinds = error["ctx"]["expected_tags"].replace("'", "").split(", ")
            message = f"unknown kind {error['ctx']['tag']!r}. {suggest(error['ctx']['tag'], kinds)}"
        case "model_type" | "model_attributes_type" | "dict_type":
            examples = {
                "priors": "uniform = [0.1, 0.5]",
                "observations": 'fields = "sky.npy"',
                "contaminations": 'fields = "agn.npy", reference = "clean.npy"',
                "constraints": 'flat = "a + b < 1"',
            }
            example = examples.get(where[0], "key = value")
            message = f"this must be a table, such as {{ {example} }}"
        case "string_pattern_mismatch":
            message = "GetDist cannot take a label with #, ! or a line break; for \\, use 'quotes'"
        case "int_type" | "float_type" | "bool_type" if isinstance(error["input"], str):
            message = f"{error['msg']}, not the text {error['input'][:60]!r}. Leave out the quotes"
        case _:
            message = f"{error['msg']}, not {str(error['input'])[:60]!r}"
    return f"{'.'.join(where)}: {message}" if where else message


def parse_config(data: dict[str, Any], source: Path) -> Config:
    return parse(Config, data, source)


def parse(kind: type[S], data: dict[str, Any], source: Path | str) -> S:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        faults = [_explain(fault) for fault in error.errors()[:4]]
        raise InputError("\n".join(f"{source}: {fault}" for fault in faults)) from None


_SLIPS = {
    r'"[^"]*\\': "Write a path with /, and other text that has a \\ in 'single quotes'.",
    r"[\u2018-\u201e]": "Use straight quotes.",
    r"[\xa0\u202f\u200b\ufeff]": "It holds a no-break or invisible space: retype it.",
    r"=\s*[+-]?\d+,\d": "Use a decimal point.",
    r"\b(True|TRUE|False|FALSE|Inf|INF)\b": "true, false and inf are in lower case.",
}
"""What word processors, Windows and Python lead people to write, and the remedy."""


def _slip(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The line at fault, which tomllib only numbers, and what is likely wrong with it."""
    found = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(found[1]) - 1] if found else text.rstrip().rpartition("\n")[2]
    remedy = next((remedy for slip, remedy in _SLIPS.items() if re.search(slip, line)), "")
    return f"\n    {line.strip()[:100]}\n{remedy}".rstrip()


def read_config(path: Path) -> Config:
    text = read_text(path)
    try:
        return parse_config(tomllib.loads(text), path)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}{_slip(text, error)}") from None

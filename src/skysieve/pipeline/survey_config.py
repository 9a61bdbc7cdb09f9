"""The configuration of a survey's forward model, and of its catalogue."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from skysieve.sections import Finite, Name, Pair, Positive, Section
from skysieve.survey.cosmology import Spectrum

MAX_BINS, MIN_NSIDE, MAX_NSIDE = 20, 16, 1024


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Words = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
PerBin = Annotated[list[Positive], BeforeValidator(_listed), Field(min_length=1)]


Ordering = Annotated[
    Literal["ring", "nested"],
    BeforeValidator(lambda x: {"nest": "nested"}.get(y := str(x).lower(), y)),
]


class MapFile(Section):
    file: str
    ordering: Ordering | None = None
    nside: Annotated[int, Field(ge=1)] | None = None
    column: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_path_will_do(cls, data: Any) -> Any:
        return {"file": data} if isinstance(data, str) else data


class Sample(Section):
    nz: Words | None = None
    bins: Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1)] | None = None
    per_arcmin2: PerBin | None = None


class SourceSample(Sample):
    n_eff: PerBin | None = None
    sigma_e: PerBin | None = None
    shapes: str | None = None
    bias: PerBin | None = None
    counts: str | None = None
    trim: float = Field(default=0.0, ge=0, le=0.25)

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if self.shapes and (self.n_eff or self.sigma_e):
            raise ValueError("`shapes` gives n_eff and sigma_e: remove those")
        if self.counts and self.bias:
            raise ValueError("the bias is fitted to `counts`: remove `bias`")
        return self


class LensSample(Sample):
    weights: Annotated[list[MapFile], BeforeValidator(_listed)] | None = None


class LognormalShells(Section):
    kind: Literal["lognormal"] = "lognormal"
    n: int = Field(default=2500, ge=1, le=10**5)
    narrow: bool = True
    spectrum: Spectrum = "camb"


class CosmoGridShells(Section):
    kind: Literal["cosmogrid"]
    folder: str


class CosmoGridMaps(Section):
    kind: Literal["cosmogrid-maps"]
    folder: str
    maps: str
    sources: Name | None = None
    lenses: Name | None = None


class GowerStreetShells(Section):
    kind: Literal["gower-street"]
    folder: str
    parameters: str
    fiducial: int | None = None


AnyShells = LognormalShells | CosmoGridShells | CosmoGridMaps | GowerStreetShells


class SurveySimulations(Section):
    kind: Literal["survey"]
    survey: Literal["des-y3"] | None = None
    nside: int
    skies: int = Field(1, ge=1, le=1000)
    draws: int = Field(2, ge=1, le=100)
    folder: str | None = None
    baryons: bool = True
    mask: MapFile | None = None
    rotation_rad: Pair | None = None
    sources: SourceSample | None = None
    lenses: LensSample | None = None
    shells: Annotated[
        AnyShells,
        Field(discriminator="kind"),
        BeforeValidator(lambda x: {"kind": "lognormal"} | x if isinstance(x, dict) else x),
    ] = LognormalShells()
    fiducial: dict[Name, Finite] = {}
    fixed: list[Name] = []

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.nside.bit_count() != 1 or not MIN_NSIDE <= self.nside <= MAX_NSIDE:
            raise ValueError(f"nside is a power of 2 from {MIN_NSIDE} to {MAX_NSIDE}")
        if not self.survey and not (self.mask and (self.sources or self.lenses)):
            raise ValueError('give survey = "des-y3", or a `mask` and `sources`, `lenses` or both')
        return self


class Galaxies(Section):
    """A table's file, and the names of its columns."""

    file: str
    ra: str = "ra"
    dec: str = "dec"
    weight: str | None = None
    z: str | None = None
    bin: str
    labels: Annotated[list[int], Field(min_length=1)] | None = None
    edges: Annotated[list[Finite], Field(min_length=2)] | None = None

    @model_validator(mode="after")
    def _binned(self) -> Self:
        if (self.labels is None) == (self.edges is None):
            raise ValueError("say what `bin` holds: labels = [0, 1], or edges = [0.2, 0.4, 0.6]")
        if self.edges and self.edges != sorted(set(self.edges)):
            raise ValueError("`edges` must rise")
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError("`labels` must differ")
        return self


class ShearGalaxies(Galaxies):
    e1: str = "e1"
    e2: str = "e2"
    convention: Literal["des", "buzzard", "iau"]
    response: PerBin | None = None
    response_columns: Words | None = None

    @model_validator(mode="after")
    def _calibrated(self) -> Self:
        if not (self.response or self.response_columns):
            raise ValueError("give `response_columns`, or `response` (1 for calibrated shapes)")
        if self.response and self.response_columns:
            raise ValueError("give `response` or `response_columns`, not both")
        return self


class Tables(Section):
    kind: Literal["tables"]
    sources: ShearGalaxies | None = None
    lenses: Galaxies | None = None


class DesCatalogue(Section):
    kind: Literal["des-y3"]
    index: str
    selection_response: list[Finite] | None = None
    unweighted_lenses: bool = False


class BuzzardColumns(Section):
    ra: str = "RA"
    dec: str = "DEC"
    z: str = "Z"
    gamma1: str = "GAMMA1"
    gamma2: str = "GAMMA2"
    g: str = "LMAG[0]"
    r: str = "LMAG[1]"
    i: str = "LMAG[2]"
    z_band: str = "LMAG[3]"
    convention: Literal["des", "buzzard", "iau"] = "buzzard"


class Buzzard(Section):
    kind: Literal["buzzard"]
    galaxies: str
    injections: str
    photo_z: str
    photo_z_columns: Annotated[list[str], Field(min_length=2, max_length=2)] = ["z_true", "z_photo"]
    columns: BuzzardColumns = BuzzardColumns()


class BuzzardMaps(Section):
    kind: Literal["buzzard-maps"]
    file: str


AnyCatalogue = Tables | DesCatalogue | Buzzard | BuzzardMaps

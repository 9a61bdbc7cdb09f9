"""The configuration of a survey's forward model, and of its catalogue."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from skysieve.config.sections import Finite, Location, Name, Pair, Positive, Section

Spectrum = Literal["camb", "eisenstein_hu"]
MAX_BINS = 20
MIN_NSIDE, MAX_NSIDE = 16, 1024


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Words = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
PerBin = Annotated[list[Positive], BeforeValidator(_listed), Field(min_length=1)]


Ordering = Annotated[
    Literal["ring", "nested"],
    BeforeValidator(lambda x: {"nest": "nested"}.get(y := str(x).lower(), y)),
]


class MapFile(Section):
    """A HEALPix map, or a list of good pixels. A plain path stands for `{ file = PATH }`."""

    file: Location
    """The file, in FITS, `.npy`, HDF5 or text."""
    ordering: Ordering | None = None
    """The order of the pixels, if the file does not state it."""
    nside: Annotated[int, Field(ge=1)] | None = None
    """The resolution, if the file does not state it."""
    column: str | None = None
    """Which column to read, where the file leaves that open."""

    @model_validator(mode="before")
    @classmethod
    def _a_path_will_do(cls, data: Any) -> Any:
        return {"file": data} if isinstance(data, str) else data


class GalaxySample(Section):
    """What the source and lens samples have in common."""

    nz: Words | None = None
    """The files of n(z), in order."""
    bins: Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1)] | None = None
    """The bins to use, which count from 1; by default, all. DES, Buzzard and CosmoGrid files are
    read by these."""
    per_arcmin2: PerBin | None = None
    """The galaxies' density in each bin."""


class SourceSample(GalaxySample):
    """The galaxies whose shapes are measured. Each key overrides the built-in `survey`."""

    n_eff: PerBin | None = None
    """The effective density in each bin, per arcmin^2. By default weights are equal, or have
    des-y3's n_eff / n."""
    sigma_e: PerBin | None = None
    """The shape noise in each bin, for one component, after the response."""
    shapes: str | None = None
    """Real ellipticities and weights, in place of `n_eff` and `sigma_e`: the output of `skysieve
    maps`, or HDF5 with `metacal1/cat`, ... as rows of e1/R, e2/R, weight."""
    bias: PerBin | None = None
    """The source bias in each bin at sigma_8 = 0.84. By default 1, or des-y3's."""
    counts: str | None = None
    """The output of `skysieve maps`. Each sky's bias is then fitted to the histogram of its source
    counts."""
    trim: float = Field(default=0.0, ge=0, le=0.25)
    """The share cut from each end of n(z) in the DES paper's eq. 8. The paper has 0, and its
    authors' later code 0.05."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if self.shapes and (self.n_eff or self.sigma_e):
            raise ValueError("`shapes` gives n_eff and sigma_e: remove those")
        if self.counts and self.bias:
            raise ValueError("the bias is fitted to `counts`: remove `bias`")
        return self


class LensSample(GalaxySample):
    """The galaxies that are counted. Each key overrides the built-in `survey`."""

    weights: Annotated[list[MapFile], BeforeValidator(_listed)] | None = None
    """A map for each bin that multiplies counts, and is 1 where unset. Mocks are thinned by it, and
    weighted back."""


class LognormalShells(Section):
    """Built-in shells, which need no download. They are the default."""

    kind: Literal["lognormal"] = "lognormal"
    n: int = Field(default=2500, ge=1, le=10**5)
    """The number of cosmologies."""
    narrow: bool = True
    """Whether every second cosmology is from the DES paper's narrow prior."""
    spectrum: Spectrum = "camb"
    """`"eisenstein_hu"` is ten times as quick, and has no neutrinos."""


class CosmoGridShells(Section):
    """The N-body shells of CosmoGridV1."""

    kind: Literal["cosmogrid"]
    folder: str
    """The folder with the metainfo file, and `processed/v11/` or `raw/`."""
    version: Annotated[Literal["1.1", "1.0"], BeforeValidator(str)] = "1.1"
    """The baryonified shells' version. The DES paper used 1.1; 1.0 has an older baryon model."""


class CosmoGridMaps(Section):
    """The projected maps of CosmoGridV1."""

    kind: Literal["cosmogrid-maps"]
    folder: str
    """The folder with the metainfo file."""
    maps: str
    """The maps' subfolder, such as `"processed/v11desy3/CosmoGrid/bary"`."""
    sources: Name | None = None
    """The source sample's name in the files, such as `"stage3_lensing"`, if it is not DES's."""
    lenses: Name | None = None
    """The lens sample's name in the files, if it is not DES's."""


class GowerStreetShells(Section):
    """The light cones of the Gower Street simulations."""

    kind: Literal["gower-street"]
    folder: str
    """The folder with the unpacked `simNNNNN`."""
    parameters: str
    """A table of `simulation Omega_m sigma_8 w n_s Omega_b h` and, optionally, `m_nu`: the sum of
    the neutrino masses in eV."""
    fiducial: int | None = None
    """The number of a simulation that is withheld for mocks."""


AnyShells = LognormalShells | CosmoGridShells | CosmoGridMaps | GowerStreetShells


class SurveySimulations(Section):
    """Mocks of a survey's lensing and clustering. They supply the geometry and the priors."""

    kind: Literal["survey"]
    survey: Literal["des-y3"] | None = None
    """A built-in survey. Without it, give `mask` and one or both samples."""
    nside: int
    """A power of 2, from 16 to 1024."""
    skies: int = Field(1, ge=1, le=1000)
    """The number of full skies for each cosmology. The DES paper has 20."""
    draws: int = Field(2, ge=1, le=100)
    """Mocks from each cut-out, each with its own alignment, bias, shear bias and noise."""
    folder: str | None = None
    """Where the shards are, or are to be made; by default, `shards-...` in the run. A run never
    deletes them."""
    baryons: bool = True
    """Whether the shells have baryons."""
    mask: MapFile | None = None
    """An equatorial map of the share observed, or a list of good pixels. UNSEEN and NaN are 0."""
    rotation_rad: Pair | None = None
    """The rotation of the axes, about y and then z. By default des-y3's, or else none."""
    sources: SourceSample | None = None
    """The sample for lensing."""
    lenses: LensSample | None = None
    """The sample for clustering."""
    shells: Annotated[
        AnyShells,
        Field(discriminator="kind"),
        BeforeValidator(lambda x: {"kind": "lognormal"} | x if isinstance(x, dict) else x),
    ] = LognormalShells()
    """Where the matter comes from."""
    fiducial: dict[Name, Finite] = {}
    """Moves the fiducial point, as in `{ b_TA = 0.0 }`."""
    fixed: list[Name] = []
    """Parameters that are held at the fiducial point."""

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
    """FITS, HDF5 or Parquet. A `*` takes several files."""
    ra: str = "ra"
    """The column of right ascension, in degrees."""
    dec: str = "dec"
    """The column of declination, in degrees."""
    weight: str | None = None
    """The column of weights."""
    z: str | None = None
    """The column of redshifts, for the printed summary."""
    bin: str
    """The column that decides each galaxy's bin. Give its `labels` or its `edges`."""
    labels: Annotated[list[int], Field(min_length=1)] | None = None
    """The value of the column `bin` for each bin."""
    edges: Annotated[list[Finite], Field(min_length=2)] | None = None
    """The bins' rising edges in the column `bin`."""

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
    """A table of sources, with their shapes."""

    e1: str = "e1"
    """The column of the first component of ellipticity."""
    e2: str = "e2"
    """The column of the second component."""
    convention: Literal["des", "buzzard", "iau"]
    """Which way e1 and e2 point."""
    response: PerBin | None = None
    """The shear response of each bin, or 1 if calibrated. Give this or `response_columns`."""
    response_columns: Words | None = None
    """Columns whose mean is each galaxy's response."""

    @model_validator(mode="after")
    def _calibrated(self) -> Self:
        if not (self.response or self.response_columns):
            raise ValueError("give `response_columns`, or `response` (1 for calibrated shapes)")
        if self.response and self.response_columns:
            raise ValueError("give `response` or `response_columns`, not both")
        return self


class Tables(Section):
    """Plain tables of galaxies."""

    kind: Literal["tables"]
    sources: ShearGalaxies | None = None
    """The galaxies whose shapes are measured."""
    lenses: Galaxies | None = None
    """The galaxies that are counted."""


class DesCatalogue(Section):
    """The DES Y3 catalogues."""

    kind: Literal["des-y3"]
    index: str
    """`DESY3_indexcat.h5`, with the files that it links to beside it."""
    source_bins: Literal["bhat", "index"] | None = None
    """Whether sources are binned by SOMPZ's `bhat` or by `index/select_bin1` and so on. It is
    needed only if the catalogue has both, and they differ."""
    selection_response: list[Finite] | None = None
    """The selection response of each bin. By default it is measured from the sheared selections."""
    unweighted_lenses: bool = False
    """Whether to leave out Maglim's weights, which correct for observing conditions."""


class BuzzardColumns(Section):
    """The names of the columns of Buzzard's `galaxies`."""

    ra: str = "RA"
    """Right ascension, in degrees."""
    dec: str = "DEC"
    """Declination, in degrees."""
    z: str = "Z"
    """The true redshift."""
    gamma1: str = "GAMMA1"
    """The shear's first component."""
    gamma2: str = "GAMMA2"
    """The shear's second component."""
    g: str = "TMAG[0]"
    """The noise-free magnitude in DES's g."""
    r: str = "TMAG[1]"
    """The same in r."""
    i: str = "TMAG[2]"
    """The same in i."""
    z_band: str = "TMAG[3]"
    """The same in z."""
    convention: Literal["des", "buzzard", "iau"] = "buzzard"
    """Which way the shear's components point."""


class Buzzard(Section):
    """Buzzard's galaxies, to be selected as DES's are."""

    kind: Literal["buzzard"]
    galaxies: str
    """The truth tables of a DES cut-out. A `*` takes several files."""
    injections: str
    """A table of Balrog's injections of deep-field galaxies."""
    photo_z: str
    """A table of galaxies with true and photometric redshifts."""
    photo_z_columns: Annotated[list[str], Field(min_length=2, max_length=2)] = ["z_true", "z_photo"]
    """The names of those two columns."""
    columns: BuzzardColumns = BuzzardColumns()
    """Other names for the columns of `galaxies`."""


class BuzzardMaps(Section):
    """The DES paper's own Buzzard mocks."""

    kind: Literal["buzzard-maps"]
    file: Words
    """One mock's HDF5 files, as a list or with a `*`: that with `metacal/raw_gamma1_bin1` and so
    on, and that with `maglim/galaxy_counts_bin1` and so on."""


AnyCatalogue = Tables | DesCatalogue | Buzzard | BuzzardMaps

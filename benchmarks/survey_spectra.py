"""The lognormal skies' 136 spectra against pyccl, at nside 256. About 15 minutes.

With the DES data in place it uses the released n(z), and compares with CosmoGrid's own spectra.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SHARED, finish
from survey_theory import deviations, in_bands, measured, predicted, write_survey

import skysieve

NSIDE, SKIES, EDGES = 256, 64, np.array([31, 50, 70, 95, 125, 160, 205, 256])
POINTS = {
    "fiducial": {},
    "light": {"Omega_m": 0.15, "sigma_8": 1.2, "w": -0.55, "n_s": 0.9, "H0": 78.0},
    "heavy": {"Omega_m": 0.45, "sigma_8": 0.55, "w": -1.7, "n_s": 1.04, "Omega_b": 0.035},
}
DES = SHARED / "des"
RELEASED = f"""
[simulations.sources]
nz = "{DES}/nz/desy3_nz_metacal_bin*.txt"
[simulations.lenses]
nz = "{DES}/nz/desy3_nz_maglim_bin*.txt"
bins = [1, 2, 3, 4]
"""


def against_pyccl(folder, changes, skies):
    settings = "baryons = false\n" + RELEASED * DES.is_dir()
    model = skysieve.ForwardModel(write_survey(folder, NSIDE, settings))
    point = model.fiducial | changes
    theory = predicted(point, *model.survey.redshifts(point), NSIDE, EDGES)
    each = np.array(
        [deviations(measured(model.sky(i, changes), EDGES), theory) for i in range(skies)]
    )
    mean, error = each.mean(0), each.std(0) / np.sqrt(skies - 1)
    worst = np.unravel_index(np.abs(mean).argmax(), mean.shape)
    autos = np.einsum("iib->ib", mean).reshape(4, -1)
    return {
        "worst": mean[worst],
        "its_error": error[worst],
        "maps_and_band": worst,
        "rms": np.sqrt(np.mean(mean**2)),
        "mean_of_autos": dict(
            zip(("lensing", "alignment", "sources", "lenses"), autos.mean(1), strict=True)
        ),
    }


def against_cosmogrid(folder):
    """Its first stage-3 bin at nside 512: ours over its spectrum, and what baryons do to each."""
    edges, ell, mask = np.array([31, 70, 150, 300, 600, 1000]), np.arange(1536), folder / "mask.npy"
    np.save(mask, np.arange(12 * 16**2) < 500)
    ours, theirs = [], []
    for baryons, name in (("false", "kg"), ("true", "kg_b")):
        (config := folder / "stage3.toml").write_text(
            f'[simulations]\nkind = "survey"\nnside = 512\nbaryons = {baryons}\n'
            'mask = { file = "mask.npy", ordering = "ring" }\n[simulations.sources]\n'
            f'nz = "{DES}/cosmogrid/stage3_nz_DES_1.txt"\nper_arcmin2 = 1\nsigma_e = 0.3'
        )
        model = skysieve.ForwardModel(config)
        ours.append(np.mean([measured(model.sky(i), edges)[0, 0] for i in range(6)], axis=0))
        scaled = np.load(DES / f"cosmogrid/scaled_fid_cls_arrays_{name}.npy").mean(0)
        theirs.append(in_bands(2 * np.pi * scaled / (ell * (ell + 1)).clip(1), edges))
    return {
        "edges": edges,
        "ours_over_cosmogrid": ours[0] / theirs[0],
        "our_baryons": ours[1] / ours[0],
        "its_baryons": theirs[1] / theirs[0],
    }


def main(skies):
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, changes in POINTS.items():
            figures[name] = against_pyccl(Path(folder), changes, skies)
            print(name, figures[name], flush=True)
        worst = max(abs(row["worst"]) for row in figures.values())
        if DES.is_dir():
            figures["cosmogrid"] = against_cosmogrid(Path(folder))
    finish(worst=worst, released_nz=DES.is_dir(), skies=skies, **figures)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else SKIES)
